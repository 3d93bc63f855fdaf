"""The atlases that sprite records copy from.

New frames are coded against the one open atlas, until that is full or old. An atlas is an entry,
and the base of its records, so the last of those frees it whole. Its bytes must lie in one piece,
and so are in a slab of their own and not in the extents.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numba import types

from puffer_ext.codec.delta.records import DAMAGED, LINE, Bytes
from puffer_ext.codec.pixel.canvas import SPACE, Geometry, space_for
from puffer_ext.codec.runtime import simd
from puffer_ext.codec.runtime.jit import BYTES, INPUT, INT, INTS, inline, kernel
from puffer_ext.codec.sprites import encoder, records
from puffer_ext.codec.sprites.records import MOST_ATLAS_BYTES, PADDING, SHEET, Sheet
from puffer_ext.engines import table
from puffer_ext.engines.base import Grid
from puffer_ext.engines.frames import tables as t
from puffer_ext.engines.frames.tables import TABLES, Tables
from puffer_ext.engines.table import INT32S
from puffer_ext.memory import extents
from puffer_ext.memory.mappings import PAGE
from puffer_ext.memory.region import Region

# Columns of a slab: its atlas's entry, the bytes of that atlas, and the bytes that are resident.
OWNER, USED, RESIDENT = range(3)
# An atlas stays until its last frame has gone, so in a ring it takes a small share of the dense
# size. All frames of a rollout go at once.
_RING_SHARE, _ROLLOUT_SHARE = 32, 8
_HINT_SHARE, _LEAST_HINT_BYTES = 12, 1 << 10  # the index takes at most that share of an atlas


class Sprites(NamedTuple):
    """The atlases as kernels see them."""

    sheet: Sheet
    space: np.ndarray
    data: Bytes
    slabs: np.ndarray
    hints: Bytes  # the encoder's index of the open atlas
    stride: int  # from one slab to the next
    capacity: int


SPRITES = types.NamedTuple((SHEET, SPACE, BYTES, INT32S, BYTES, INT, INT), Sprites)


def atlas_bytes(grid: Grid, size: int) -> int:
    """The most that an atlas should take, in a store whose rows have `size` bytes."""
    share = _ROLLOUT_SHARE if grid.by_env else _RING_SHARE
    return min(max(grid.slots // share, 2) * size, MOST_ATLAS_BYTES)


class Atlases:
    def __init__(self, geometry: Geometry, capacity: int, folder: Path | None) -> None:
        self._sheet, self.capacity = records.sheet_for(geometry), capacity
        self._stride = capacity + PADDING + -(capacity + PADDING) % PAGE
        self._data, self._hints = Region(np.uint8, (), folder), Region(np.uint8)
        self._hint_bytes = 1 << max(capacity // _HINT_SHARE, _LEAST_HINT_BYTES).bit_length() - 1
        self._hints.reserve(self._hint_bytes)
        self.slabs = np.zeros((0, 3), np.int32)

    @property
    def disk_bytes(self) -> int:
        return self._data.items if self._data.is_file else 0

    @property
    def held_bytes(self) -> int:
        return self._hint_bytes + (self.disk_bytes or int(self.slabs[:, RESIDENT].sum()))

    def for_kernels(self, threads: int = 1) -> Sprites:
        space, hints = space_for(self._sheet, threads), self._hints.array[: self._hint_bytes]
        arrays = space, self._data.array, self.slabs, hints
        return Sprites._make((self._sheet, *arrays, self._stride, self.capacity))

    def are_live(self, entries: np.ndarray) -> np.ndarray:
        """For each slab. The entry of an atlas that was freed may be another's by now."""
        forms = np.arange(len(self.slabs), dtype=np.int64) << table.KIND_BITS | t.ATLAS
        return entries[self.slabs[:, OWNER], table.FORM] == forms

    def grow(self, count: int) -> None:
        self._data.reserve(count * self._stride)
        self.slabs = np.pad(self.slabs, ((0, count - len(self.slabs)), (0, 0)))

    def free_slab(self, entries: np.ndarray) -> int:
        if not len(free := np.flatnonzero(~self.are_live(entries))):
            self.grow(len(self.slabs) + 1)
            return len(self.slabs) - 1
        return free.item(0)

    def release(self, entries: np.ndarray) -> None:
        """A file keeps its space for the next atlases."""
        kept = np.where(self.are_live(entries), self.slabs[:, USED], 0)
        for slab in np.flatnonzero(kept < self.slabs[:, RESIDENT]).tolist():
            first, end = (
                -(-own // PAGE) for own in (kept.item(slab), self.slabs.item(slab, RESIDENT))
            )
            if first < end and not self._data.is_file:
                self._data.release(slab * self._stride // PAGE + first, end - first)
            self.slabs[slab, RESIDENT] = kept[slab]

    def idle_bytes(self, entries: np.ndarray) -> int:
        used = int(self.slabs[self.are_live(entries), USED].sum())
        return self.held_bytes - self._hint_bytes - used

    def bytes_of(self, slab: int) -> np.ndarray:
        return self._data.array[slab * self._stride :][: self.slabs[slab, USED]]


@kernel(TABLES, SPRITES, INT)
def open_atlas(tables: Tables, sprites: Sprites, slab: int) -> None:
    """In one call, so that no Ctrl-C comes between. Being open counts as one user."""
    entry, counters = table.create(tables, 0), tables.counters
    tables.entries[entry, table.FORM] = t.ATLAS | slab << table.KIND_BITS
    sprites.slabs[slab, OWNER], sprites.slabs[slab, USED] = entry, 0
    t.replace(tables, counters[t.OPEN_ATLAS], entry, 1)
    counters[t.OPEN_ATLAS], counters[t.ATLAS_AGE], counters[t.ATLAS_RECORD_BYTES] = entry, 0, 0
    simd.fill_zeros(sprites.hints, 0, len(sprites.hints))


@inline
def store_frame(
    tables: Tables, sprites: Sprites, stream: np.ndarray, entry: int, frame: Bytes, lane: int
) -> int:
    """Give a new entry that frame. Returns the bytes that the atlas has grown by.

    The atlas becomes the stream's anchor, and the caller counts that user.
    """
    entries, width, atlas = tables.entries, tables.width, tables.counters[t.OPEN_ATLAS]
    slab, space, sheet = table.count_of(entries, atlas), sprites.space[0], sprites.sheet
    if not atlas or sprites.slabs[slab, USED] + width > sprites.capacity:  # memory ran out
        table.fill(tables, entry, lane, frame, 0, width)
        return 0
    own = stream[t.ENCODER_STATE :]
    if stream[table.ANCHOR] != atlas:
        stream[table.ANCHOR] = atlas
        own[encoder.KEY] = own[encoder.LEAST] = own[encoder.DEBT] = 0
    data, used, grown = sprites.data[slab * sprites.stride :], sprites.slabs[slab, USED], 0
    simd.copy(space, 0, frame, 0, width)
    size, joins = encoder.encode(space, sheet, data, used, sprites.hints, own)
    if joins:
        size, grown = encoder.join(space, sheet, size, data, used, sprites.hints, own), width
        sprites.slabs[slab, USED] = used + width
        sprites.slabs[slab, RESIDENT] = max(sprites.slabs[slab, RESIDENT], used + width)
    table.fill(tables, entry, lane, space, sheet.record, size)
    entries[entry, table.BASE], entries[entry, table.FORM] = atlas, t.SPRITES
    t.retain(entries, atlas, 1)
    tables.counters[t.ATLAS_RECORD_BYTES] += size
    return grown


@inline
def _draw(entries: np.ndarray, sprites: Sprites, space: Bytes, entry: int, size: int) -> int:
    slab = table.count_of(entries, entries[entry, table.BASE])
    data = sprites.data[slab * sprites.stride :]
    return records.draw(space, sprites.sheet, size, data, sprites.slabs[slab, USED])


@inline
def read_frame(
    tables: Tables,
    sprites: Sprites,
    space: Bytes,
    entry: int,
    out: Bytes,
    to: int,
    interleaves: bool,
) -> None:
    entries, sheet = tables.entries, sprites.sheet
    extents.copy_out(tables.log, entries, entry, space, sheet.record)
    if table.kind_of(entries, entry) == t.RAW:
        for plane in range(sheet.planes):
            at = plane * sheet.pixels
            simd.copy(space, at + plane * LINE, space, sheet.record + at, sheet.pixels)
    else:
        _draw(entries, sprites, space, entry, entries[entry, extents.SIZE])
    records.copy_frame(space, sheet, out, to, interleaves)


@kernel(INT32S, SPRITES, INTS, INPUT, INTS, INTS)
def all_decode(
    entries: np.ndarray,
    sprites: Sprites,
    ids: np.ndarray,
    data: Bytes,
    starts: np.ndarray,
    sizes: np.ndarray,
) -> bool:
    """Whether those entries' records, which are no longer than a frame, are sound."""
    space = sprites.space[0]
    for i in range(len(ids)):
        simd.copy(space, sprites.sheet.record, data, starts[i], sizes[i])
        if _draw(entries, sprites, space, ids[i], sizes[i]) == DAMAGED:
            return False
    return True
