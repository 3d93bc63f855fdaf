"""The kernels that add observations to their envs' streams.

All are one function. Given None for `coder` or `sprites`, numba leaves that codec out, and never
compiles it.
"""

from typing import NamedTuple

import numpy as np
from numba import types

from puffer_ext.codec.delta import records
from puffer_ext.codec.delta.records import Bytes
from puffer_ext.codec.planes import INTERLEAVING, Interleaving, split
from puffer_ext.codec.runtime import simd
from puffer_ext.codec.runtime.jit import BYTES, INPUT, INT, INTS, Kernel, inline
from puffer_ext.engines import table, tally
from puffer_ext.engines.frames import atlases, chains, seen
from puffer_ext.engines.frames import tables as t
from puffer_ext.engines.frames.atlases import SPRITES, Sprites
from puffer_ext.engines.frames.chains import CODER, Coder
from puffer_ext.engines.frames.tables import TABLES, Tables
from puffer_ext.engines.table import INT32S
from puffer_ext.memory import extents

_NEEDS_PACKETS = -1


class Streams(NamedTuple):
    """What only the writer needs. Slot s belongs to stream s % len(table)."""

    table: np.ndarray
    latest: Bytes  # each stream's latest observation, frame after frame
    seen: np.ndarray
    tally: np.ndarray
    found: np.ndarray  # for each frame of the observation in hand: an equal entry, and its hash
    window: int
    saves_most: bool  # whether memory comes before the time to read one row


STREAMS = types.NamedTuple((INT32S, BYTES, INT32S, INTS, INT32S, INT, types.boolean), Streams)


@inline
def _equal_entry(
    tables: Tables,
    coder: Coder | None,
    sprites: Sprites | None,
    entry: int,
    batch: Bytes,
    at: int,
    spare: Bytes,
) -> int:
    """The entry, if it holds the frame at `at`, and else 0."""
    if coder is None:
        if sprites is None:
            extents.copy_out(tables.log, tables.entries, entry, spare, 0)
        else:
            target = t.target_of(tables.entries, entry)
            atlases.read_frame(tables, sprites, sprites.space[0], target, spare, 0, False)
        return entry if records.same(batch, at, spare, 0, tables.width) else 0
    else:
        target, space = t.target_of(tables.entries, entry), coder.space[0]
        if not chains.draw(tables, coder, space, target, chains.NOTHING):
            tables.counters[t.WANTED] = target
            return _NEEDS_PACKETS
        return entry if records.same(batch, at, space, coder.canvas.frame, tables.width) else 0


@inline
def _place_in_latest(tables: Tables, streams: Streams, number: int, entry: int) -> int:
    """Where `latest` has that entry's frame for that stream, which needs no decoding. Else -1."""
    known, place = streams.table[number, table.NEWEST], -1
    for frame in range(tables.depth - 1, -1, -1):
        if known == entry:
            place = (number * tables.depth + frame) * tables.width
        known = tables.entries[known, table.OLDER]
    return place


@inline
def _find_frames(
    tables: Tables,
    streams: Streams,
    number: int,
    coder: Coder | None,
    sprites: Sprites | None,
    frames: Bytes,
    start: int,
    spare: Bytes,
) -> bool:
    """Fill `found` from frame `start` on. False if it needs packets, and has to be called again.

    The neighbour of a frame that was found comes before the hash's candidate, so that two views of
    one episode, as obs and a later next_obs are, settle on the same entries.
    """
    entries, found, equal = tables.entries, streams.found, 0
    for frame in range(tables.depth - 1, start - 1, -1):
        at, guess, equal = frame * tables.width, entries[equal, table.OLDER], 0
        for by_hash in range(2):
            if by_hash:
                found[frame, 1] = seen.frame_hash(frames, at, tables.width)
                guess = seen.candidate(tables, streams.seen, streams.window, found[frame, 1])
            if entries[guess, table.USERS]:
                place = _place_in_latest(tables, streams, number, guess)
                if place < 0:
                    equal = _equal_entry(tables, coder, sprites, guess, frames, at, spare)
                elif records.same(frames, at, streams.latest, place, tables.width):
                    equal = guess
            if equal:
                break
        if equal == _NEEDS_PACKETS:
            return False
        found[frame, 0] = equal
    return True


@inline
def _new_entry(
    tables: Tables,
    coder: Coder | None,
    sprites: Sprites | None,
    stream: np.ndarray,
    older: int,
    frame: Bytes,
    base: int,
    base_frame: Bytes,
    lane: int,
    saves_most: bool,
) -> tuple[int, int]:
    """Returns the entry, and the bytes that it has added."""
    entry, added = table.create(tables, older), 0
    if sprites is not None:
        added = atlases.store_frame(tables, sprites, stream, entry, frame, lane)
    elif coder is None:
        table.fill(tables, entry, lane, frame, 0, tables.width)
    else:
        simd.copy(coder.space[0], coder.canvas.frame, frame, 0, tables.width)
        simd.copy(coder.space[0], coder.canvas.base, base_frame, 0, tables.width)
        base = t.target_of(tables.entries, base)
        chains.store_frame(tables, coder, stream, entry, base, lane, saves_most)
    return entry, added + tables.entries[entry, extents.SIZE]


def _add(
    tables: Tables,
    streams: Streams,
    coder: Coder | None,
    sprites: Sprites | None,
    done: int,
    stop: int,
    slots: np.ndarray,
    first: Bytes,
    second: Bytes,
    order: Interleaving,
    spare: Bytes,
    made: np.ndarray,
    made_frames: Bytes,
) -> int:
    """Write the observations in `first` and then `second`, from number `done` to `stop`.

    `spare` has room for an observation and a frame. If `made` has room, the new entries are about
    to become packets, and are listed there with their frames. Returns how many are done. That is
    not all if it needs the packets of the entry in counter WANTED.
    """
    entries, counters, counts = tables.entries, tables.counters, streams.tally
    depth, width, latest, found = tables.depth, tables.width, streams.latest, streams.found
    size = depth * width
    older = size - width
    lane = extents.STAGING_LANE if len(made) else extents.MAIN_LANE
    saves_most = streams.saves_most
    for i in range(done, stop):
        batch, at, slot = first, i * size, slots[i]
        if at >= len(first):
            batch, at = second, at - len(first)
        if order.pixels > 1:
            split(batch, at, size, order, spare[width:])
            batch, at = spare, width
        number = slot % len(streams.table)
        stream, own = streams.table[number], number * size
        before, anchor = stream[table.NEWEST], stream[table.ANCHOR]
        newest, fresh = before, 0
        if not records.same(batch, at, latest, own, size):
            slid = depth > 1 and records.same(batch, at, latest, own + width, older)
            start = depth - 1 if slid else records.blank_rows(batch, at, width, depth)
            if not _find_frames(tables, streams, number, coder, sprites, batch[at:], start, spare):
                return i

            newest = before if slid else 0
            for frame in range(start, depth):
                equal, pixels = found[frame, 0], batch[at + frame * width :]
                counters[t.HITS] += equal != 0
                if equal and (frame == 0 or entries[equal, table.OLDER] == newest):
                    newest = equal
                elif equal and entries.shape[1] > table.BASE:
                    equal, newest = t.target_of(entries, equal), table.create(tables, newest)
                    entries[newest, table.BASE], entries[newest, table.FORM] = equal, t.ALIAS
                    t.retain(entries, equal, 1)
                else:
                    base, source, base_at = before, latest, own + older
                    if frame > start:
                        base, source, base_at = newest, batch, at + (frame - 1) * width
                    newest, added = _new_entry(
                        tables,
                        coder,
                        sprites,
                        stream,
                        newest,
                        pixels,
                        base,
                        source[base_at:],
                        lane,
                        saves_most,
                    )
                    if not equal:  # else it is a second copy, as uncoded frames have no aliases
                        seen.remember(tables, streams.seen, found[frame, 1], newest)
                    counters[t.WRITTEN] += added
                    counts[tally.RECORD_BYTES] += added
                    counts[tally.RECORDS] += 1
                    fresh += 1
                    if len(made):
                        simd.copy(made_frames, counters[t.MADE] * width, pixels, 0, width)
                        made[counters[t.MADE]] = newest
                        counters[t.MADE] += 1
            counts[tally.SLIDES if fresh < depth - start or slid else tally.BREAKS] += 1
            simd.copy(latest, own, batch, at, size)
            stream[table.NEWEST] = newest

        if before or not newest:  # a stream's first observation does not say how much is shared
            counts[tally.OBSERVATIONS] += 1
            counts[tally.NEW_FRAMES] += fresh
        counts[tally.REPEATS] += newest != 0 and tables.slots[slot] == newest
        t.replace(tables, tables.slots[slot], newest, depth)
        t.replace(tables, before, newest, depth)
        t.replace(tables, anchor, stream[table.ANCHOR], 1)
        tables.slots[slot] = newest
    return stop


_REST = INT, INT, INTS, INPUT, INPUT, INTERLEAVING, BYTES, INTS, BYTES
add_uncoded = Kernel(_add, (TABLES, STREAMS, types.none, types.none, *_REST))
add_coded = Kernel(_add, (TABLES, STREAMS, CODER, types.none, *_REST))
add_sprites = Kernel(_add, (TABLES, STREAMS, types.none, SPRITES, *_REST))
