"""Arrays that grow in place, in memory or in a file."""

import contextlib
import math
import mmap
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from puffer_ext.store.memory.mappings import PAGE, FileMapping, PrivateMapping
from puffer_ext.store.protocol import consecutive

_ALLOCATED_AHEAD = 1 << 20


class Region:
    """A zero-filled array that grows along its first axis.

    It is a mapping of its own, so only the part that was written is resident, Linux grows it
    without a copy, and dropping it gives everything back. `array` changes when it grows. With a
    `folder`, it maps a file there, and everything in `array` has its disk space.
    """

    _is_sparse = False

    def __init__(
        self, dtype: DTypeLike, item_shape: tuple[int, ...] = (), folder: Path | None = None
    ) -> None:
        self._dtype = np.dtype(dtype)
        self._item_shape = item_shape
        self.item_bytes = self._dtype.itemsize * math.prod(item_shape)
        self.is_file = folder is not None
        self._mapping = FileMapping(folder) if folder else PrivateMapping(self._is_sparse)
        self._items = 0

    @cached_property
    def array(self) -> np.ndarray:
        count = self._items * math.prod(self._item_shape)
        values = np.frombuffer(self._mapping.map, self._dtype, count)
        return values.reshape(self._items, *self._item_shape)

    def reserve(self, items: int) -> None:
        if items <= self._items:
            return
        vars(self).pop("array", None)  # a mapping cannot be resized under a view
        if (needed := items * self.item_bytes) > len(self._mapping.map):
            self._mapping.grow(needed)
        self._items = self._usable(needed) // self.item_bytes if needed else 2 * items

    def put(self, at: int, data: Any) -> None:
        """Copy flat bytes to an offset in bytes."""
        self._mapping.map[at : at + len(data)] = data

    def release(self, first_page: int, pages: int) -> None:
        """Give pages back to the system. What they hold afterwards depends on the system."""
        if pages and hasattr(mmap, "MADV_DONTNEED") and not self.is_file:
            self._mapping.map.madvise(mmap.MADV_DONTNEED, first_page * PAGE, pages * PAGE)

    def prefer_huge_pages(self) -> None:
        """For memory that will all be written, as NumPy asks for its own large arrays."""
        with contextlib.suppress(AttributeError, OSError):
            self._mapping.map.madvise(mmap.MADV_HUGEPAGE)

    def _usable(self, needed: int) -> int:
        if isinstance(self._mapping, FileMapping):
            self._mapping.allocate(self._items * self.item_bytes, needed)
            return needed
        return len(self._mapping.map)


class SparseRegion(Region):
    """A region whose items are filled and erased in any order. Blank pages cost nothing."""

    _is_sparse = True

    def __init__(
        self, dtype: DTypeLike, item_shape: tuple[int, ...], folder: Path | None = None
    ) -> None:
        super().__init__(dtype, item_shape, folder)
        self.reserve(1)
        self.top = 0  # one more than the highest item that was ever claimed. That item is zeros.
        self._blank = bytearray()  # 1 for each page below the top that is not resident
        self._blank_pages = 0

    @property
    def held_bytes(self) -> int:
        return self.top * self.item_bytes - self._blank_pages * PAGE

    def claim(self, start: int, stop: int) -> None:
        """Call this before writing those items."""
        size = self.item_bytes
        if stop > self.top:
            if stop >= self._items:
                self.reserve(stop + 1)
            skipped_from, self.top = self.top, stop
            if start > skipped_from:
                self._mark(-(-skipped_from * size // PAGE), start * size // PAGE, 1)
        if self._blank_pages:
            self._mark(start * size // PAGE, -(-stop * size // PAGE), 0)

    def prepare(self, start: int, stop: int) -> None:
        """Make sure that a claim of those items will not fail."""
        self.reserve(stop + 1)

    def put_rows(self, items: Any, rows: np.ndarray) -> None:
        """Claim and write ascending items."""
        for run, part in consecutive(items, rows):
            self.claim(run.start, run.stop)
            self.array[run.start : run.stop] = part

    def erase(self, start: int, stop: int) -> None:
        stop, size = min(stop, self.top), self.item_bytes
        if start >= stop:
            return
        self.claim(start, stop)
        self.array[start:stop] = 0
        # The pages at either end go too, once their other items are zeros as well.
        data, low, high = self.array.reshape(-1).view(np.uint8), start * size, stop * size
        first = low // PAGE + bool(data[low - low % PAGE : low].any())
        end = -(-high // PAGE) - bool(data[high : high + -high % PAGE].any())
        end = min(end, self.top * size // PAGE)
        self.release(first, max(0, end - first))
        self._mark(first, end, 1)

    def _mark(self, first: int, end: int, blank: int) -> None:
        if end > first:
            self._blank += bytes(max(0, end - len(self._blank)))
            self._blank_pages += blank * (end - first) - self._blank.count(1, first, end)
            self._blank[first:end] = bytes([blank]) * (end - first)


class SparseFile(SparseRegion):
    """The same in a file. Skipped pages take no disk space, and so must not be read or written."""

    def __init__(self, dtype: DTypeLike, item_shape: tuple[int, ...], folder: Path) -> None:
        self._allocated = 0  # the bytes up to here have their disk space, but for blank pages
        super().__init__(dtype, item_shape, folder)

    def claim(self, start: int, stop: int) -> None:
        assert isinstance(self._mapping, FileMapping)
        self.reserve(stop + 1)
        first, end = start * self.item_bytes // PAGE, -(-stop * self.item_bytes // PAGE)
        for run in re.finditer(b"\x01+", self._blank[first:end]):
            self._mapping.allocate((first + run.start()) * PAGE, (first + run.end()) * PAGE)
        if stop * self.item_bytes > self._allocated:
            ahead = min(end * PAGE + _ALLOCATED_AHEAD, len(self._mapping.map))
            self._mapping.allocate(max(self._allocated, first * PAGE), ahead)
            self._allocated = ahead
        super().claim(start, stop)

    def prepare(self, start: int, stop: int) -> None:
        self.claim(start, stop)

    def erase(self, start: int, stop: int) -> None:
        items = np.arange(start, min(stop, self.top), dtype=np.int64)
        self.array[items[~self.were_skipped(items)]] = 0

    def were_skipped(self, items: np.ndarray) -> np.ndarray:
        if not self._blank_pages:
            return np.zeros(items.shape, bool)
        # Of a skipped item's pages, only the first and the last can be a written neighbour's.
        blank, size = np.frombuffer(self._blank, bool), self.item_bytes
        first, last = items * size // PAGE, ((items + 1) * size - 1) // PAGE
        pages = np.stack([first, np.minimum(first + 1, last), last])
        return (blank.take(pages, mode="clip") & (pages < len(blank))).any(axis=0)

    def _usable(self, needed: int) -> int:
        return len(self._mapping.map)
