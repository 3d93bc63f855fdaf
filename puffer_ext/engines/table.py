"""The table that the chunks and the frames engine keep, and who keeps what alive in it.

An entry is a string of bytes in the extents, which never changes. It may be coded against a base
entry, and counts as one user of that. The last user to go frees an entry, and its row is used
again. Entry 0 stands for none.
"""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numba import types

from puffer_ext.codec.delta.records import Bytes
from puffer_ext.codec.runtime.jit import BYTES, INPUT, INTS, inline, kernel, table
from puffer_ext.engines.base import Engine, Grid
from puffer_ext.engines.encoding import Encoding
from puffer_ext.engines.pieces import Sliceable, blocks, sizes_and_runs
from puffer_ext.engines.rows import BYTE, NO_BYTES, RowType
from puffer_ext.forking import cached_property
from puffer_ext.memory import extents
from puffer_ext.memory.extents import SIZE, Extents
from puffer_ext.memory.limits import require_memory
from puffer_ext.memory.mappings import PAGE
from puffer_ext.memory.region import Region, SparseRegion
from puffer_ext.memory.slots import Slots, end_of, runs

# Columns, after those of the entry's span. Frames that are held as they are need only two.
USERS = 3
OLDER = 4  # the entry that has the frame before this one's; for a free row, the next free row
BASE = 5
FORM = 6  # a kind that names its codec, plus 8 times a count that its engine defines
UNCODED_COLUMNS, COLUMNS = 5, 7
KIND_BITS = 3

# Columns of the stream table, before two of the engine's own. It has a row for each env, and once
# old rows are moved, another.
NEWEST = 0  # the entry that has its newest frame
ANCHOR = 1  # a raw frame that its records start from
ANCHOR_WASTE = 2  # bytes that a closer anchor might have saved
STREAM_COLUMNS = 5

# Counters. An engine's own come after these.
TOP, FREE = range(COUNTERS := 2)

# Room is reserved for many small writes at once: a share of the dense size, or of a file's.
_MOST_RESERVED_BYTES, _RESERVED_SHARE, _RESERVED_SHARE_ON_DISK = 1 << 22, 8, 64

INT32S = table(types.int32)


class Table(NamedTuple):
    """As kernels see it. The functions below take any tuple that has these fields."""

    log: extents.Log
    entries: np.ndarray
    counters: np.ndarray


FIELDS = extents.LOG, INT32S, INTS
TABLE = types.NamedTuple(FIELDS, Table)


class TableEngine(Engine):
    """A subclass caches `_tables`, its arrays as kernels see them, until one of those grows."""

    leaves_holes = True
    width: int  # bytes in a frame

    def __init__(
        self,
        grid: Grid,
        row: RowType,
        encoding: Encoding,
        folder: Path | None,
        slots: SparseRegion,
        columns: int = COLUMNS,
        counters: int = COUNTERS,
    ) -> None:
        super().__init__(grid, row, encoding, folder)
        self.slots, self.depth = slots, encoding.stack.frames
        self._extents = Extents(folder)
        self._entries = Region(np.int32, (columns,))
        self._entries.reserve(1)
        self._counters = np.zeros(counters, np.int64)
        self._counters[TOP] = 1
        # A row for each stream, and its latest observation, frame after frame.
        self.streams, self.latest = np.zeros((0, STREAM_COLUMNS), np.int32), NO_BYTES
        self._reserved_frames = self._reserved_slots = 0
        self._released_pages = 0  # of the entries

    @cached_property
    def _tables(self) -> Any:
        raise NotImplementedError

    @property
    def _table(self) -> Table:
        return Table(self._extents.log(), self._entries.array, self._counters)

    @property
    def entries(self) -> np.ndarray:
        return self._entries.array[: self._counters.item(TOP)]

    @property
    def held_bytes(self) -> int:
        entries = self._counters.item(TOP) * self._entries.item_bytes - self._released_pages * PAGE
        streams = self.streams.nbytes + self.latest.nbytes
        return self._extents.held_bytes + entries + self.slots.held_bytes + streams

    @property
    def disk_bytes(self) -> int:
        return self._extents.disk_bytes

    @property
    def idle_bytes(self) -> int:
        return self._extents.idle_bytes

    @property
    def is_hollow(self) -> bool:
        return self._extents.is_hollow

    def _add_streams(self) -> None:
        """One for each env. The second time, these are for old rows that are moved."""
        count, size = len(self.streams) + self.grid.envs, self.depth * self.width
        require_memory(count * size)
        streams, latest = np.zeros((count, STREAM_COLUMNS), np.int32), np.zeros(count * size, BYTE)
        streams[: len(self.streams)], latest[: len(self.latest)] = self.streams, self.latest
        vars(self).pop("_tables", None)
        self.streams, self.latest = streams, latest

    def reserve(self, slots: Slots) -> None:
        frames, end = len(slots) * self.depth, slots.stop if type(slots) is range else end_of(slots)
        if frames <= self._reserved_frames and end <= self._reserved_slots:
            return
        vars(self).pop("_tables", None)
        self._reserved_frames = self._reserved_slots = 0
        self.slots.reserve(end + 1)
        ahead = self.disk_bytes // _RESERVED_SHARE_ON_DISK
        if not self._extents.is_file:
            ahead = self.grid.slots * self.size // _RESERVED_SHARE
        ample = max(frames, min(ahead, _MOST_RESERVED_BYTES) // self.width)
        try:
            self._reserve_frames(ample)
        except (MemoryError, OSError):  # there may still be room for these alone
            self._reserve_frames(ample := frames)
        self._reserved_frames, self._reserved_slots = ample, self.slots.items - 1

    @abstractmethod
    def _reserve_frames(self, frames: int, beside: int = 0) -> None:
        """Grow for the worst that so many new frames can need, and `beside` bytes more."""

    def _claim(self, slots: Slots) -> None:
        """Call this before a kernel writes those slots."""
        self.reserve(slots)
        self._reserved_frames -= len(slots) * self.depth
        self.slots.claim(slots)

    def erase(self, slots: Slots) -> None:
        self._blank_slots(slots)
        if isinstance(slots, range):
            self.slots.release_zeros(slots.start, slots.stop)

    @abstractmethod
    def _blank_slots(self, slots: Slots) -> None: ...

    def release(self, draining: bool) -> None:
        reserved, self._reserved_frames = self._reserved_frames, 0
        if not self._extents.release(draining):
            self._reserved_frames = reserved
        if draining and self._counters.item(FREE):
            self._release_entries()

    def _release_entries(self) -> None:
        """Give up the free rows for good, and each page of the table that has no others."""
        retired, size = np.empty(1 << 15, np.int64), self._entries.item_bytes
        retired = retired[: _retire(self._table, retired)]
        data = self.entries.reshape(-1).view(np.uint8)
        whole = data[: len(data) // PAGE * PAGE].reshape(-1, PAGE)
        pages = np.unique(retired * size // PAGE)
        pages = pages[pages < len(whole)]
        for run, _ in runs(pages[~whole[pages].any(axis=1)]):
            self._entries.release(run.start, len(run))
            self._released_pages += len(run)

    def sizes(self, ids: np.ndarray | slice) -> np.ndarray:
        return self.entries[ids, SIZE].astype(np.int64)

    def read_entries(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their bytes end to end, and their sizes."""
        sizes = self.sizes(ids)
        data = np.empty(int(sizes.sum()), np.uint8)
        _read_entries(self._table, ids, data)
        return data, sizes

    def _seal(
        self,
        ids: np.ndarray,
        forms: np.ndarray,
        bases: np.ndarray,
        data: np.ndarray,
        sizes: np.ndarray,
    ) -> None:
        """Give entries the packets that lie end to end. With no room, they stay as they are."""
        with suppress(MemoryError, OSError):
            vars(self).pop("_tables", None)
            self._reserve_frames(self._reserved_frames, len(data))
            starts = np.cumsum(sizes, dtype=np.int64) - sizes
            _replace_entries(self._table, ids, forms, bases, data, starts, sizes)

    def blank_entries(self, count: int) -> np.ndarray:
        """Return a new engine's table, for a loader to fill. `load_bytes` ends that."""
        self._entries.reserve(count)
        self._counters[TOP] = count
        return self.entries

    def load_bytes(
        self,
        data: Sliceable,
        padding: int,
        checked_forms: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray],
    ) -> None:
        """Give the entries their bytes, whose sizes stand in their spans until then.

        `checked_forms(ids, bytes, spans)` decodes some of them, and returns their forms.
        """
        entries, at = self.entries, 0
        self._extents.reserve(
            int(entries[:, SIZE].sum(dtype=np.int64, where=entries[:, USERS] > 0))
        )
        for ids, sizes in sizes_and_runs(len(entries), lambda block: entries[block, SIZE]):
            ends = np.cumsum(sizes, dtype=np.int64)
            run = np.ascontiguousarray(data[at : at + int(ends[-1]) + padding])
            at += int(ends[-1])
            forms = checked_forms(ids, run, np.column_stack([ends - sizes, ends]))
            used = entries[ids, USERS] > 0
            entries[ids, SIZE] = 0
            entries[ids[~used]] = 0  # what only the writer still needed
            kept = ids[used], forms[used], bases_of(entries, ids[used])
            _replace_entries(self._table, *kept, run, (ends - sizes)[used], sizes[used])
        first = 0
        for block in blocks(len(entries)):
            free = np.flatnonzero(entries[block, USERS] == 0) + block.start
            if len(free):
                entries[free, OLDER], first = np.append(first, free[:-1]), int(free[-1])
        self._counters[FREE] = first


def kinds_of(entries: np.ndarray, ids: np.ndarray | slice) -> np.ndarray:
    return entries[ids, FORM] % (1 << KIND_BITS)


def counts_of(entries: np.ndarray, ids: np.ndarray | slice) -> np.ndarray:
    return entries[ids, FORM] >> KIND_BITS


def bases_of(entries: np.ndarray, ids: np.ndarray) -> np.ndarray:
    is_coded = entries.shape[1] > BASE
    return entries[ids, BASE].astype(np.int64) if is_coded else np.zeros(len(ids), np.int64)


def add_users(entries: np.ndarray, users: np.ndarray, ids: np.ndarray) -> None:
    """Count a user for each id, and for the base of each entry that so gets its first.

    Every number in the arguments must be in range, and no chain of bases a circle.
    """
    while len(ids := ids[ids > 0]):
        first_used = np.unique(ids[users[ids] == 0])
        np.add.at(users, ids, np.int32(1))
        ids = bases_of(entries, first_used)


@inline
def kind_of(entries: np.ndarray, entry: int) -> int:
    return entries[entry, FORM] & (1 << KIND_BITS) - 1


@inline
def count_of(entries: np.ndarray, entry: int) -> int:
    return entries[entry, FORM] >> KIND_BITS


@inline
def create(table: Any, older: int) -> int:
    entries, counters = table.entries, table.counters
    entry = counters[FREE]
    if entry:
        counters[FREE] = entries[entry, OLDER]
    else:
        entry = counters[TOP]
        counters[TOP] += 1
    for column in range(entries.shape[1]):
        entries[entry, column] = 0
    entries[entry, OLDER] = older
    return entry


@inline
def fill(table: Any, entry: int, lane: int, source: Bytes, at: int, size: int) -> None:
    extents.begin(table.log, lane, table.entries, entry)
    extents.extend(table.log, lane, table.entries, entry, source, at, size)


@inline
def drop_user(table: Any, entry: int) -> None:
    entries, counters = table.entries, table.counters
    while entry:
        entries[entry, USERS] -= 1
        if entries[entry, USERS]:
            break
        extents.drop(table.log, entries, entry)
        entries[entry, OLDER], counters[FREE] = counters[FREE], entry
        if entries.shape[1] <= BASE:
            break
        entries[entry, FORM] = 0
        entry = entries[entry, BASE]


@kernel(TABLE, INTS)
def _retire(table: Table, retired: np.ndarray) -> int:
    """Zero free entries, and take them off the list. Returns how many it lists in `retired`."""
    entries, counters = table.entries, table.counters
    count = 0
    while counters[FREE] and count < len(retired):
        entry = retired[count] = counters[FREE]
        counters[FREE], count = entries[entry, OLDER], count + 1
        for column in range(entries.shape[1]):
            entries[entry, column] = 0
    return count


@kernel(TABLE, INTS, BYTES)
def _read_entries(table: Table, ids: np.ndarray, out: Bytes) -> None:
    to = 0
    for i in range(len(ids)):
        extents.copy_out(table.log, table.entries, ids[i], out, to)
        to += table.entries[ids[i], SIZE]


@kernel(TABLE, INTS, INTS, INTS, INPUT, INTS, INTS)
def _replace_entries(
    table: Table,
    ids: np.ndarray,
    forms: np.ndarray,
    bases: np.ndarray,
    data: Bytes,
    starts: np.ndarray,
    sizes: np.ndarray,
) -> None:
    """In one call, so that no Ctrl-C comes between. A new base is the old one or none."""
    entries = table.entries
    for i in range(len(ids)):
        extents.drop(table.log, entries, ids[i])
        fill(table, ids[i], extents.MAIN_LANE, data, starts[i], sizes[i])
        if entries.shape[1] > BASE:
            entries[ids[i], FORM] = forms[i]
            if not bases[i]:
                drop_user(table, entries[ids[i], BASE])
                entries[ids[i], BASE] = 0
