"""The kernels that turn slots into observations, frame after frame."""

from typing import NamedTuple

import numpy as np
from numba import types

from puffer_ext.codec.delta.records import Bytes
from puffer_ext.codec.planes import join_colours
from puffer_ext.codec.runtime import simd
from puffer_ext.codec.runtime.jit import BYTES, INT, INTS, Kernel, inline, kernel
from puffer_ext.codec.runtime.teams import TEAM, Team, teamwork
from puffer_ext.engines import table
from puffer_ext.engines.frames import atlases, chains
from puffer_ext.engines.frames import tables as t
from puffer_ext.engines.frames.atlases import SPRITES, Sprites
from puffer_ext.engines.frames.chains import CODER, Coder
from puffer_ext.engines.frames.tables import TABLES, Tables
from puffer_ext.engines.stacks import MOST_FRAMES
from puffer_ext.memory import extents

_LIST_BYTES = 4 * MOST_FRAMES
_AHEAD = 6


class Walk(NamedTuple):
    """The order in which to read a batch. Each item is some observations that share frames, and
    member m of item i is observation i * item_step + m * member_step of the batch.
    """

    first: int
    items: int
    members: int
    item_step: int
    member_step: int


@inline
def _prefetch(tables: Tables, wanted: np.ndarray, place: int, step: int) -> None:
    """Each step to a frame misses the cache, so later observations take theirs meanwhile."""
    entries, last = tables.entries, len(wanted) - 1
    simd.prefetch(tables.slots, 4 * wanted[min(place + 3 * step, last)])
    later = t.newest_of(tables, wanted[min(place + 2 * step, last)])
    simd.prefetch(entries, entries.strides[0] * later)
    extents.prefetch(tables.log, entries, t.newest_of(tables, wanted[min(place + step, last)]), 256)


@teamwork
def _copy_frames(
    start: int, stop: int, _: int, tables: Tables, wanted: np.ndarray, out: Bytes
) -> int:
    depth, width, entries = tables.depth, tables.width, tables.entries
    for i in range(start, stop):
        _prefetch(tables, wanted, i, _AHEAD)
        entry = t.newest_of(tables, wanted[i])
        for frame in range((i + 1) * depth - 1, i * depth - 1, -1):
            if entry:
                extents.copy_out(tables.log, entries, entry, out, frame * width)
            else:
                simd.fill_zeros(out, frame * width, width)
            entry = entries[entry, table.OLDER]
    return 0


@kernel(TEAM, TABLES, INTS, BYTES)
def read_uncoded(team: Team, tables: Tables, wanted: np.ndarray, out: Bytes) -> None:
    _copy_frames(team, len(wanted), (tables, wanted, out))


@teamwork
def _decode_items(
    start: int,
    stop: int,
    thread: int,
    tables: Tables,
    coder: Coder | None,
    sprites: Sprites | None,
    walk: Walk,
    wanted: np.ndarray,
    out: Bytes,
    interleaves: bool,
) -> int:
    """With `interleaves`, each frame's colours leave their planes while it is in the cache."""
    depth, width, entries = tables.depth, tables.width, tables.entries
    if coder is not None:
        space, path = coder.space[thread], coder.canvas.path
    if sprites is not None:
        space, path = sprites.space[thread], sprites.sheet.path
    # The entries of this observation and of the one before, which is at `last` in the output.
    listed = path + 4 * (t.MOST_CHAIN + 1)
    earlier, last, drawn = listed + _LIST_BYTES, -1, chains.NOTHING
    for item in range(walk.first + start, walk.first + stop):
        for member in range(walk.members):
            place = item * walk.item_step + member * walk.member_step
            _prefetch(tables, wanted, place, walk.item_step)
            entry = t.newest_of(tables, wanted[place])
            for frame in range(depth - 1, -1, -1):
                simd.store_position(space, listed + 4 * frame, t.target_of(entries, entry))
                entry = entries[entry, table.OLDER]
            for frame in range(depth):
                entry, to = simd.load_position(space, listed + 4 * frame), place * depth + frame
                shared = depth - 1 if last >= 0 else -1
                while shared >= 0 and simd.load_position(space, earlier + 4 * shared) != entry:
                    shared -= 1
                if not entry:
                    simd.fill_zeros(out, to * width, width)
                elif shared >= 0:
                    simd.copy(out, to * width, out, (last * depth + shared) * width, width)
                elif sprites is not None:
                    atlases.read_frame(tables, sprites, space, entry, out, to * width, interleaves)
                elif coder is not None:
                    chains.draw(tables, coder, space, entry, drawn)
                    at, drawn = coder.canvas.frame, entry
                    if interleaves:
                        join_colours(out, to * width, space, at, width // 3, width // 3)
                    else:
                        simd.copy(out, to * width, space, at, width)
            listed, earlier, last = earlier, listed, place
    return 0


def _read(
    team: Team,
    tables: Tables,
    coder: Coder | None,
    sprites: Sprites | None,
    walk: Walk,
    wanted: np.ndarray,
    out: Bytes,
    interleaves: bool,
) -> None:
    _decode_items(team, walk.items, (tables, coder, sprites, walk, wanted, out, interleaves))


_REST = types.NamedUniTuple(INT, 5, Walk), INTS, BYTES, types.boolean
read_coded = Kernel(_read, (TEAM, TABLES, CODER, types.none, *_REST))
read_sprites = Kernel(_read, (TEAM, TABLES, types.none, SPRITES, *_REST))
