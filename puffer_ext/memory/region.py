"""Arrays that grow in place, in memory or in a file."""

import contextlib
import math
import mmap
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from puffer_ext.forking import cached_property
from puffer_ext.memory.mappings import PAGE, FileMapping, PrivateMapping
from puffer_ext.memory.slots import Slots, as_array, as_index, end_of, runs

_MOST_ALLOCATED_AHEAD, _ALLOCATED_AHEAD_SHARE = 1 << 20, 64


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
        self.items = 0  # the length of `array`

    @cached_property
    def array(self) -> np.ndarray:
        count = self.items * math.prod(self._item_shape)
        values = np.frombuffer(self._mapping.map, self._dtype, count)
        return values.reshape(self.items, *self._item_shape)

    def reserve(self, items: int) -> None:
        if items <= self.items:
            return
        vars(self).pop("array", None)  # a mapping cannot be resized under a view
        if (needed := items * self.item_bytes) > len(self._mapping.map):
            self._mapping.grow(needed)
        self.items = self._usable(needed) // self.item_bytes if needed else 2 * items

    def put(self, at: int, data: Any) -> None:
        """Copy flat bytes to an offset in bytes."""
        self._mapping.map[at : at + len(data)] = data

    def release(self, first_page: int, pages: int) -> bool:
        """Give pages back to the system. What they hold afterwards depends on the system.

        False if a file cannot free the pages. Freed pages of a file must be allocated before reuse.
        """
        advice = getattr(mmap, "MADV_REMOVE" if self.is_file else "MADV_DONTNEED", None)
        with contextlib.suppress(OSError):
            if advice is not None:
                self._mapping.map.madvise(advice, first_page * PAGE, pages * PAGE)
                return True
        return not self.is_file

    def prefer_huge_pages(self) -> None:
        """For memory that will all be written, as NumPy asks for its own large arrays."""
        with contextlib.suppress(AttributeError, OSError):
            self._mapping.map.madvise(mmap.MADV_HUGEPAGE)

    def _usable(self, needed: int) -> int:
        if isinstance(self._mapping, FileMapping):
            self._mapping.allocate(self.items * self.item_bytes, needed)
            return needed
        return len(self._mapping.map)


class SparseRegion(Region):
    """A region whose items are filled and erased in any order. Blank pages cost nothing."""

    _is_sparse = True

    def __init__(
        self, dtype: DTypeLike, item_shape: tuple[int, ...] = (), folder: Path | None = None
    ) -> None:
        super().__init__(dtype, item_shape, folder)
        self.reserve(1)
        self.top = 0  # one more than the highest item that was ever claimed. Item `top` is zeros.
        self._end = 0  # the bytes up to here are held, except for the pages that are blank
        self._blank = bytearray()  # for each page, 1 if it is blank
        self._blank_pages = 0

    @property
    def held_bytes(self) -> int:
        return self._end - self._blank_pages * PAGE

    def take(self, items: np.ndarray) -> np.ndarray:
        """Any items, even beyond the array."""
        return self.array[: self.top + 1].take(items, 0, mode="clip")

    def prepare(self, items: Slots) -> None:
        """Make sure that a claim of those items will not fail."""
        self.reserve(end_of(items) + 1)

    def claim(self, items: Slots) -> None:
        """Call this before writing those items."""
        if isinstance(items, range):
            if items.stop > self.top or self._blank_pages or self.is_file:
                self._claim(items.start, items.stop)
        elif self.item_bytes > PAGE or self.is_file:
            for run, _ in runs(np.sort(items)):
                self._claim(run.start, run.stop)
        elif len(items):
            self._claim(last := int(items.max()), last + 1)
            if self._blank_pages:
                self._fill_pages_of(items)

    def put_rows(self, items: Slots, rows: Any) -> None:
        """Claim and write those items."""
        self.claim(items)
        self.array[as_index(items)] = rows

    def erase(self, items: Slots) -> None:
        """Make them zeros, and give back each page that then has nothing else."""
        for run, _ in runs(items):
            start, stop = run.start, min(run.stop, self.top)
            if start < stop:
                self._claim(start, stop)
                self.array[start:stop] = 0
                self.release_zeros(start, stop)

    def release_zeros(self, start: int, stop: int) -> None:
        """Those items are zeros. Give back each page that ends among them and has nothing else."""
        low = start * self.item_bytes
        first, end = low // PAGE, min(stop, self.top) * self.item_bytes // PAGE
        if first < end:
            if np.frombuffer(self._mapping.map, np.uint8, low % PAGE, first * PAGE).any():
                first += 1  # the first page also has bytes of an earlier item
            self._give_back(first, end)

    def _give_back(self, first: int, end: int) -> None:
        if first < end and self.release(first, end - first):
            self._mark(first, end, 1)

    def _claim(self, start: int, stop: int) -> None:
        size = self.item_bytes
        if stop > self.top:
            if stop >= self.items:
                self.reserve(stop + 1)
            self.top = stop
        if stop * size > self._end:
            skipped_from, self._end = self._end, stop * size
            if start * size > skipped_from:
                self._mark(-(-skipped_from // PAGE), start * size // PAGE, 1)
        if self._blank_pages:
            self._mark(start * size // PAGE, -(-stop * size // PAGE), 0)

    def _fill_pages_of(self, items: np.ndarray) -> None:
        """Mark as held the pages of those items, each of which lies on at most two."""
        size, blank = self.item_bytes, np.frombuffer(self._blank, np.uint8)
        pages = np.concatenate([items * size, items * size + size - 1]) // PAGE
        pages = pages[pages < len(blank)]
        pages = np.unique(pages[blank[pages] > 0])
        blank[pages], self._blank_pages = 0, self._blank_pages - len(pages)

    def _mark(self, first: int, end: int, blank: int) -> None:
        if end > first:
            self._blank += bytes(max(0, end - len(self._blank)))
            now_blank = end - first if blank else 0
            self._blank_pages += now_blank - self._blank.count(1, first, end)
            self._blank[first:end] = bytes([blank]) * (end - first)


class SparseFile(SparseRegion):
    """The same in a file. Skipped pages take no disk space, and so must not be read or written."""

    _erased = range(0)  # the latest items that were erased in a row, and not written since

    def prepare(self, items: Slots) -> None:
        self.claim(items)

    def erase(self, items: Slots) -> None:
        held = as_array(items)
        held = held[held < self.top]
        self.array[held[~self.were_skipped(held)]] = 0
        # An item counts as skipped if any of its pages is blank. So a page is given back only if
        # all its items were erased, and never because its bytes happen to be zeros.
        size = self.item_bytes
        for run, _ in runs(held):
            start = self._erased.start if run.start == self._erased.stop else run.start
            self._erased = range(start, run.stop)
            first = max(-(-start * size // PAGE), run.start * size // PAGE)
            self._give_back(first, run.stop * size // PAGE)

    def were_skipped(self, items: np.ndarray) -> np.ndarray:
        if not self._blank_pages:
            return np.zeros(items.shape, bool)
        # Of a skipped item's pages, only the first and the last can be a written neighbour's.
        blank, size = np.frombuffer(self._blank, bool), self.item_bytes
        first, last = items * size // PAGE, ((items + 1) * size - 1) // PAGE
        pages = np.stack([first, np.minimum(first + 1, last), last])
        return (blank.take(pages, mode="clip") & (pages < len(blank))).any(axis=0)

    def _claim(self, start: int, stop: int) -> None:
        assert isinstance(self._mapping, FileMapping)
        self._erased = range(0)
        self.reserve(stop + 1)
        first, end = start * self.item_bytes // PAGE, -(-stop * self.item_bytes // PAGE)
        for run in re.finditer(b"\x01+", self._blank[first:end]):
            self._mapping.allocate((first + run.start()) * PAGE, (first + run.end()) * PAGE)
        allocated = self._end
        if stop * self.item_bytes > allocated:
            ahead = min(self.held_bytes // _ALLOCATED_AHEAD_SHARE, _MOST_ALLOCATED_AHEAD)
            allocated = min((end + ahead // PAGE) * PAGE, len(self._mapping.map))
            self._mapping.allocate(max(self._end, first * PAGE), allocated)
        super()._claim(start, stop)
        self._end = allocated

    def _usable(self, needed: int) -> int:
        return len(self._mapping.map)
