"""Memory that grows in place, and the error for when it cannot."""

import contextlib
import math
import mmap
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

_PRIVATE: dict[str, Any] = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
PAGE = mmap.PAGESIZE
_WORTH_CHECKING = 1 << 24


class Region:
    """A zero-filled array that grows along its first axis.

    It is a mapping of its own, so only the part that was written is resident, Linux grows it
    without a copy, and dropping it gives everything back. `array` changes when it grows.
    """

    def __init__(self, dtype: DTypeLike, item_shape: tuple[int, ...] = ()) -> None:
        self._dtype = np.dtype(dtype)
        self._item_shape = item_shape
        self.item_bytes = self._dtype.itemsize * math.prod(item_shape)
        self._map = mmap.mmap(-1, PAGE, **_PRIVATE)
        self._items = 0

    @cached_property
    def array(self) -> np.ndarray:
        values = np.frombuffer(self._map, self._dtype, self._items * math.prod(self._item_shape))
        return values.reshape(self._items, *self._item_shape)

    def reserve(self, items: int) -> None:
        had = self._items
        if items <= had:
            return
        require_memory((items - had) * self.item_bytes)
        vars(self).pop("array", None)  # a mapping cannot be resized under a view
        for size in (max(items, had + had // 4, (1 << 16) // max(1, self.item_bytes)), items):
            with contextlib.suppress(OSError, OverflowError):
                self._grow(max(size * self.item_bytes, len(self._map)))
                self._items = size
                return
        raise MemoryError(f"could not grow to {size_text(items * self.item_bytes)}")

    def put(self, at: int, data: Any) -> None:
        """Copy flat bytes to an offset in bytes."""
        self._map[at : at + len(data)] = data

    def release(self, first_page: int, pages: int) -> None:
        """Give pages back to the system. What they hold afterwards depends on the system."""
        if pages and hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED, first_page * PAGE, pages * PAGE)

    def prefer_huge_pages(self) -> None:
        """For memory that will all be written, as NumPy asks for its own large arrays."""
        with contextlib.suppress(AttributeError, OSError):
            self._map.madvise(mmap.MADV_HUGEPAGE)

    def _grow(self, size: int) -> None:
        try:
            self._map.resize(size)
        except (AttributeError, BufferError, SystemError):  # no mremap, or a view is still alive
            larger = mmap.mmap(-1, size, **_PRIVATE)
            larger.write(self._map)
            self._map = larger


class SparseRegion(Region):
    """A region whose items are filled and erased in any order. Blank pages cost nothing."""

    def __init__(self, dtype: DTypeLike, item_shape: tuple[int, ...]) -> None:
        super().__init__(dtype, item_shape)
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


def require_memory(size: int) -> None:
    """Refuse what the system would grant now and kill the process for once it is written."""
    if size >= _WORTH_CHECKING and find_spec("psutil"):  # the GPU check runs without it
        import psutil

        available = psutil.virtual_memory().available + psutil.swap_memory().free
        if size > available:
            raise MemoryError(f"needs {size_text(size)} more, and {size_text(available)} is free")


def out_of_memory(error: MemoryError, shape: tuple[int, ...], dense: int, held: int) -> MemoryError:
    return MemoryError(
        f"Out of memory for observations of shape {shape}: {str(error) or 'allocation failed'}. "
        f"The store holds {size_text(held)}; dense storage would take {size_text(dense)}. Use a "
        "smaller batch or buffer, or a stronger method such as zstd1."
    )


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
