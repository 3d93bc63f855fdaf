"""Byte strings that never change, laid end to end in extents that are freed whole.

A span is the first three columns of a row in its owner's table. It may run on from one extent into
the next of its lane. Each extent counts its live bytes, and is reused or given back to the system
when the last of them is dropped. Strings that will be dropped at about the same time belong in the
same lane, since one that stays keeps its whole extent.
"""

from pathlib import Path
from typing import Any

import numpy as np
from numba import types

from puffer_ext.codec.delta.records import LINE, Bytes
from puffer_ext.codec.runtime import simd
from puffer_ext.codec.runtime.jit import BYTES, INTS, inline, kernel, table
from puffer_ext.memory.mappings import PAGE
from puffer_ext.memory.region import Region
from puffer_ext.memory.slots import runs

FIRST, OFFSET, SIZE = range(3)  # a span: its first extent, where it starts there, and its bytes
# Lanes: strings that go in the order in which they came; anchors, which may stay much longer; and
# strings that are about to become packets.
MAIN_LANE, ANCHOR_LANE, STAGING_LANE = range(LANES := 3)
MOST_EXTENTS = 2**31 - 1

_LEAST_HOLLOW_BYTES = 1 << 20
_IDLE_SHARE_ON_DISK, _LEAST_IDLE_ON_DISK = 16, 4  # a file keeps 1/16 of its used extents, plus 4
_NEXT, _LIVE = range(2)  # an extent: the one after it in its lane or free list, and its live bytes
# Counters. The two free lists hold extents that are still resident, and those that are not.
_EXTENT_BYTES, _TOP, _IDLE, _RELEASED, _RELEASED_COUNT, _IDLE_COUNT = range(6)
_HEADS = 6  # for each lane: the extent that it is filling,
_FILLED = _HEADS + LANES  # and the bytes in that

# The log as kernels see it: its bytes, a row for each extent, and the counters.
Log = tuple[Any, Any, Any]
LOG = types.Tuple([BYTES, table(types.int32), INTS])


class Extents:
    """With a `folder`, the bytes are in a file there.

    An extent whose disk space has been given back is never used again, as a kernel could not get
    that space anew.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self._data = Region(np.uint8, (), folder)
        self.is_file = folder is not None
        self._table = Region(np.int32, (2,))
        self._counters = np.array([PAGE, 0, -1, -1, 0, 0, *[-1] * LANES, *[PAGE] * LANES], np.int64)

    @property
    def held_bytes(self) -> int:
        top, released = self._counters.item(_TOP), self._counters.item(_RELEASED_COUNT)
        size = self._data.items if self.is_file else top * PAGE
        return size - released * PAGE + top * self._table.item_bytes

    @property
    def disk_bytes(self) -> int:
        released = self._counters.item(_RELEASED_COUNT)
        return self._data.items - released * PAGE if self.is_file else 0

    @property
    def idle_bytes(self) -> int:
        """Held, but free."""
        return self._counters.item(_IDLE_COUNT) * PAGE

    @property
    def is_hollow(self) -> bool:
        """Whether it once held several times as much. Its table never shrinks."""
        top, free = self._counters.item(_TOP), self._free_count
        return free > 3 * (top - free) + _LEAST_HOLLOW_BYTES // PAGE

    @property
    def _free_count(self) -> int:
        return self._counters.item(_IDLE_COUNT) + self._counters.item(_RELEASED_COUNT)

    def reserve(self, size: int) -> None:
        """Make room for that many more bytes."""
        usable = self._counters.item(_IDLE_COUNT) if self.is_file else self._free_count
        extents = self._counters.item(_TOP) - usable + size // PAGE + LANES
        if extents > MOST_EXTENTS:
            raise MemoryError(f"a store has at most {MOST_EXTENTS:,} extents")
        self._data.reserve(extents * PAGE)
        self._table.reserve(extents)

    def log(self) -> Log:
        """For kernels, until the next `reserve`. While it is kept, growth has to copy."""
        return self._data.array, self._table.array, self._counters

    def release(self, draining: bool) -> bool:
        """Give free extents back to the system. True if that took room which was reserved."""
        idle = self._counters.item(_IDLE_COUNT)
        if self.is_file and not draining:
            used = self._counters.item(_TOP) - self._free_count
            idle -= used // _IDLE_SHARE_ON_DISK + _LEAST_IDLE_ON_DISK
        # Trying one page shows whether the file system can do it.
        if idle <= 0 or not self._data.release(self._counters.item(_IDLE), 1):
            return False
        released = np.empty(idle, np.int64)
        _release(self.log(), released, not self.is_file)
        for run, _ in runs(np.sort(released)):
            self._data.release(run.start, len(run))
        return self.is_file

    def check(self, spans: np.ndarray) -> None:
        """Assert that every extent counts just the bytes that it holds, or is in a free list."""
        following, counted = self._table.array[: self._counters[_TOP]].T
        live = np.zeros_like(counted)
        for extent, offset, size in spans[:, : SIZE + 1].tolist():
            while size:
                part = min(size, PAGE - offset)
                live[extent] += part
                extent, offset, size = following[extent], 0, size - part
        heads = self._counters[_HEADS:_FILLED]
        live[heads[heads >= 0]] += 1
        assert np.array_equal(live, counted), "an extent's bytes are miscounted"
        free: list[int] = []
        for extent in self._counters[[_IDLE, _RELEASED]].tolist():
            while extent >= 0 and len(free) <= len(live):
                free.append(extent)
                extent = following[extent]
        assert len(free) == len({*free}) and not live[free].any(), "a free extent is in use"
        assert np.count_nonzero(live == 0) == self._free_count, "an extent is lost"


@inline
def _forget(log: Log, extent: int, size: int) -> None:
    _, extents, counters = log
    extents[extent, _LIVE] -= size
    if extents[extent, _LIVE] == 0:
        extents[extent, _NEXT] = counters[_IDLE]
        counters[_IDLE] = extent
        counters[_IDLE_COUNT] += 1


@inline
def _make_room(log: Log, lane: int) -> None:
    """Give the lane a new extent if its own is full. One live byte keeps that from being freed."""
    _, extents, counters = log
    if counters[_FILLED + lane] < counters[_EXTENT_BYTES]:
        return
    source = _IDLE if counters[_IDLE] >= 0 else _RELEASED
    fresh, full = counters[source], counters[_HEADS + lane]
    if fresh >= 0:
        counters[source] = extents[fresh, _NEXT]
        counters[_IDLE_COUNT if source == _IDLE else _RELEASED_COUNT] -= 1
    else:
        fresh = counters[_TOP]
        counters[_TOP] += 1
    extents[fresh, _LIVE] = 1
    counters[_HEADS + lane], counters[_FILLED + lane] = fresh, 0
    if full >= 0:
        extents[full, _NEXT] = fresh
        _forget(log, full, 1)


@inline
def begin(log: Log, lane: int, spans: np.ndarray, span: int) -> None:
    """Start `spans[span]` as an empty span at the lane's end."""
    _make_room(log, lane)
    spans[span, FIRST], spans[span, OFFSET] = log[2][_HEADS + lane], log[2][_FILLED + lane]
    spans[span, SIZE] = 0


@inline
def extend(
    log: Log, lane: int, spans: np.ndarray, span: int, source: Bytes, at: int, size: int
) -> None:
    """Add bytes to the lane's last span."""
    data, extents, counters = log
    spans[span, SIZE] += size
    while size > 0:
        _make_room(log, lane)
        extent, filled = counters[_HEADS + lane], counters[_FILLED + lane]
        part = min(size, counters[_EXTENT_BYTES] - filled)
        simd.copy(data, extent * counters[_EXTENT_BYTES] + filled, source, at, part)
        extents[extent, _LIVE] += part
        counters[_FILLED + lane] += part
        at += part
        size -= part


@inline
def drop(log: Log, spans: np.ndarray, span: int) -> None:
    extent, offset, size = int(spans[span, FIRST]), int(spans[span, OFFSET]), int(spans[span, SIZE])
    while size > 0:
        part, following = min(size, log[2][_EXTENT_BYTES] - offset), log[1][extent, _NEXT]
        _forget(log, extent, part)
        extent, offset, size = following, 0, size - part
    spans[span, SIZE] = 0


@inline
def copy_out(log: Log, spans: np.ndarray, span: int, out: Bytes, to: int) -> None:
    data, extents, counters = log
    extent, offset, size = int(spans[span, FIRST]), int(spans[span, OFFSET]), int(spans[span, SIZE])
    while size > 0:
        part = min(size, counters[_EXTENT_BYTES] - offset)
        simd.copy(out, to, data, extent * counters[_EXTENT_BYTES] + offset, part)
        extent, offset, size = extents[extent, _NEXT], 0, size - part
        to += part


@inline
def prefetch(log: Log, spans: np.ndarray, span: int, most: int) -> None:
    """Start to fetch up to that many of its first bytes."""
    start = spans[span, FIRST] * log[2][_EXTENT_BYTES] + spans[span, OFFSET]
    for at in range(start & -LINE, start + min(spans[span, SIZE], most), LINE):
        simd.prefetch(log[0], at)


@kernel(LOG, INTS, types.boolean)
def _release(log: Log, out: np.ndarray, reusable: bool) -> None:
    _, extents, counters = log
    for i in range(len(out)):
        extent = out[i] = counters[_IDLE]
        counters[_IDLE] = extents[extent, _NEXT]
        if reusable:
            extents[extent, _NEXT], counters[_RELEASED] = counters[_RELEASED], extent
    counters[_IDLE_COUNT] -= len(out)
    counters[_RELEASED_COUNT] += len(out)
