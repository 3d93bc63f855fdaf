"""Address space for a dense array, of which only the parts in use take memory.

Each byte has one place, so two parts that overlap share their memory as two views would.
"""

import ctypes
import errno
import mmap
import os
import sys
from contextlib import suppress
from typing import Any, ClassVar
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import numpy as np

from puffer_ext.forking import unforked
from puffer_ext.memory import limits
from puffer_ext.memory.mappings import PAGE, naming_limits, private_map, scratch_file

_SHARE_OF_LIMIT = (
    8  # under `ulimit -v`, all windows together take at most this share of what is left
)
_MOST_ON_WINDOWS = 1 << 25  # Windows charges a whole mapping to the paging file at once
_GRANULE, _FREE_MARGIN = mmap.ALLOCATIONGRANULARITY, 1 << 20
_LEAST_HUGE = 1 << 22
_MAP_FIXED, _MADV_POPULATE_WRITE, _FSCTL_SET_SPARSE = (
    0x10,
    23,
    0x900C4,
)  # which Python does not name


def new_window(size: int) -> "Window":
    with unforked:
        taken = sum(map(len, Window.maps.values()))
    most = (limits.address_room() + taken) // _SHARE_OF_LIMIT - taken
    if size <= (_MOST_ON_WINDOWS if sys.platform == "win32" else most):
        with suppress(OSError, OverflowError):  # as where the system never overcommits
            return Window(size)
    return FileWindow(size)


class Window:
    """One private mapping of the whole size."""

    maps: ClassVar[WeakValueDictionary[int, mmap.mmap]] = WeakValueDictionary()  # of all, by id

    def __init__(self, size: int) -> None:
        self._map = private_map(size, sparse=True)
        with unforked:
            Window.maps[id(self._map)] = self._map
        self._view = memoryview(self._map)

    def mapping_for(self, start: int, stop: int, overlaps: bool) -> tuple[mmap.mmap, int]:
        """A mapping that has those bytes, and where in it they start."""
        return self._map, start

    def view(self, start: int, stop: int) -> memoryview:
        return self._view[start:stop]

    def put(self, start: int, data: memoryview) -> None:
        self._view[start : start + len(data)] = data

    def expect(self, start: int, stop: int) -> None:
        """All those bytes are about to be written. Linux makes their pages faster in one call."""
        start -= start % PAGE
        if stop - start > 2 * PAGE and sys.platform == "linux":
            # Huge pages only for now, or each small loan that comes here later would take one.
            for_huge_pages = mmap.MADV_HUGEPAGE, _MADV_POPULATE_WRITE, mmap.MADV_NOHUGEPAGE
            for advice in for_huge_pages if stop - start > _LEAST_HUGE else [_MADV_POPULATE_WRITE]:
                with suppress(OSError):
                    self._map.madvise(advice, start, stop - start)

    def release(self, start: int, stop: int | None) -> None:
        """Give back the pages that lie wholly among those bytes, or after `start`."""
        start, stop = _whole_pages(start, len(self._map) if stop is None else stop)
        if start < stop and hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED, start, stop - start)

    def contains(self, array: np.ndarray) -> bool:
        return np.may_share_memory(array, self._view)


class FileWindow(Window):
    """The same where address space is short: a sparse file, whose parts are mapped as needed."""

    _all: ClassVar[WeakSet["FileWindow"]] = WeakSet()

    def __init__(self, size: int) -> None:
        self._size = size + -size % _GRANULE
        self._file, self._child_file = _sparse_file(self._size), None
        self._starts: WeakKeyDictionary[mmap.mmap, int] = WeakKeyDictionary()
        self._latest: mmap.mmap | None = None
        with unforked:
            FileWindow._all.add(self)

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def mapping_for(self, start: int, stop: int, overlaps: bool) -> tuple[mmap.mmap, int]:
        """`overlaps` says that some of those bytes are in use already.

        NumPy tells by their addresses that the two sides of `a[1:] += a[:-1]` overlap. So a mapping
        leaves room on each side for a second part of the same size, which then shares it.
        """
        margin = stop - start
        if margin > _FREE_MARGIN:
            margin = min(margin, limits.address_room() // (2 * _SHARE_OF_LIMIT))
        wide = max(0, start - margin), min(self._size, stop + margin)
        if overlaps:
            with unforked:  # the earliest, which all later parts within it have been given too
                live = self._starts.items()
                covering = (own for own, at in live if at <= start and stop <= at + len(own))
                self._latest = next(covering, self._latest)
        if not (self._latest_has(*wide) or (overlaps and self._latest_has(start, stop))):
            self._latest = None
            try:
                self._latest = self._mapped(*wide)
            except MemoryError:
                self._latest = self._mapped(start, stop)
        assert self._latest
        return self._latest, start - self._starts[self._latest]

    def view(self, start: int, stop: int) -> memoryview:
        mapping = self._latest_has(start, stop) or self._mapped(start, stop)
        first = self._starts[mapping]
        return memoryview(mapping)[start - first : stop - first]

    def put(self, start: int, data: memoryview) -> None:
        with unforked:  # or this write could land after a child's copy, and before the fork
            self.view(start, start + len(data))[:] = data

    def expect(self, start: int, stop: int) -> None:
        return

    def release(self, start: int, stop: int | None) -> None:
        self._latest = None
        start, stop = _whole_pages(start, self._size if stop is None else stop)
        if start < stop and sys.platform == "linux":
            punch_hole_and_keep_size, span = 3, map(ctypes.c_int64, (start, stop - start))
            ctypes.CDLL(None).fallocate(self._file.fileno(), punch_hole_and_keep_size, *span)

    def contains(self, array: np.ndarray) -> bool:
        with unforked:
            return any(np.may_share_memory(array, memoryview(own)) for own in self._starts)

    def _latest_has(self, start: int, stop: int) -> mmap.mmap | None:
        if (latest := self._latest) is None:
            return None
        first = self._starts[latest]
        return latest if first <= start and stop <= first + len(latest) else None

    def _mapped(self, start: int, stop: int) -> mmap.mmap:
        start, stop = start - start % _GRANULE, stop + -stop % _GRANULE
        with unforked, naming_limits(stop - start):
            if sys.platform == "win32":
                mapping = mmap.mmap(self._file.fileno(), stop - start, offset=start)
            else:  # Python's own mapping of a file would keep a descriptor open for each
                mapping = mmap.mmap(-1, stop - start, mmap.MAP_PRIVATE, mmap.PROT_WRITE)
                self._map_over(mapping, start)
            self._starts[mapping] = start
        return mapping

    def _map_over(self, mapping: mmap.mmap, start: int) -> None:
        """Put the file's bytes from `start` on at the mapping's address."""
        system_mmap = ctypes.CDLL(None, use_errno=True).mmap
        system_mmap.restype = ctypes.c_void_p
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        place = ctypes.c_void_p(address), ctypes.c_size_t(len(mapping))
        modes = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        if system_mmap(*place, *modes, self._file.fileno(), ctypes.c_int64(start)) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def _copy_for_child(self) -> None:
        """A forked process would share the file, where it has its own copy of a dense array."""
        own, stop = self._file.fileno(), 0
        try:
            self._child_file = _sparse_file(self._size)
            while True:
                start = os.lseek(own, stop, os.SEEK_DATA)
                stop = min(os.lseek(own, start, os.SEEK_HOLE), start + (1 << 20))
                stop = start + os.pwrite(
                    self._child_file.fileno(), os.pread(own, stop - start, start), start
                )
        except (OSError, MemoryError) as error:
            if getattr(error, "errno", None) != errno.ENXIO:  # which means that no data is left
                self._child_file = None

    def _after_fork(self, in_child: bool) -> None:
        spare, self._child_file = self._child_file, None
        if in_child and not spare:  # no error can be raised here, and its rows would be wrong
            os.write(2, b"puffer-ext: no memory to give this forked process the rows on loan.\n")
            os._exit(1)
        if spare and in_child:
            self._file, spare = spare, self._file
            for mapping, start in [*self._starts.items()]:
                self._map_over(mapping, start)
        if spare:
            spare.close()


def _sparse_file(size: int) -> Any:
    with naming_limits(PAGE):
        if hasattr(os, "memfd_create"):  # which some builds of Python for Linux lack too
            file = open(os.memfd_create("puffer-ext"), "r+b", buffering=0)  # noqa: SIM115
        else:
            file = scratch_file(None)
    if sys.platform == "win32":
        import msvcrt

        handle, unused = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno())), ctypes.c_ulong()
        control = _FSCTL_SET_SPARSE, None, 0, None, 0, ctypes.byref(unused), None
        ctypes.windll.kernel32.DeviceIoControl(handle, *control)
        file.seek(size - 1)  # `truncate` would write all the zeros
        file.write(b"\0")
    else:
        file.truncate(size)
    return file


def _whole_pages(start: int, stop: int) -> tuple[int, int]:
    return start + -start % PAGE, stop - stop % PAGE


def _before_fork() -> None:
    unforked.acquire()
    for window in [*FileWindow._all]:
        window._copy_for_child()


def _after_fork(in_child: bool) -> None:
    try:
        for window in [*FileWindow._all]:
            window._after_fork(in_child)
    finally:
        unforked.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(in_child=False),
        after_in_child=lambda: _after_fork(in_child=True),
    )
