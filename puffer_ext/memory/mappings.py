"""The two kinds of mapping that a region can have: private memory, and a scratch file."""

import contextlib
import ctypes
import errno
import mmap
import os
import platform
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from puffer_ext.memory import limits

PAGE = mmap.PAGESIZE

# Without MAP_NORESERVE, Linux refuses a mapping larger than its memory. Python 3.13 has the name.
_NO_RESERVE = (
    0x4000 if sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64") else 0
)
_MOST_DOUBLED_BYTES = 1 << 18
_HUGE_PAGE = 1 << 21  # a mapping that is a multiple of this moves without a look at each page
_ZEROS_AT_ONCE, _COPIED_AT_ONCE = 1 << 20, 1 << 16
_ZEROS = bytes(_COPIED_AT_ONCE)
_WINDOWS_OUT_OF_MEMORY = 8, 1455  # no memory, and no room in the paging file


class PrivateMapping:
    """Most of a `sparse` one may never be written, so its size says nothing of its memory."""

    def __init__(self, sparse: bool) -> None:
        self._sparse = sparse
        with naming_limits(PAGE):
            self.map = private_map(PAGE, sparse)

    def grow(self, needed: int) -> None:
        had = len(self.map)
        if not self._sparse:
            limits.require_memory(needed - had)
        for size in (_with_slack(had, needed), needed):
            with contextlib.suppress(OSError, OverflowError):
                if not _resized(self.map, size):
                    self.map = self._copied(size)
                return
        raise limits.refused_mapping(needed - had)

    def _copied(self, size: int) -> mmap.mmap:
        """A larger copy of the mapping. For a moment, all its bytes but zeros are held twice."""
        old, step = self.map, _COPIED_AT_ONCE
        starts = [
            at for at in range(0, len(old), step) if not _ZEROS.startswith(old[at : at + step])
        ]
        limits.require_memory(len(starts) * step)
        larger = private_map(size, self._sparse)
        for at in starts:
            piece = old[at : at + step]
            larger[at : at + len(piece)] = piece
        return larger


def private_map(size: int, sparse: bool) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE | (_NO_RESERVE if sparse else 0))
    # Where huge pages are always on, Linux would fill the pages that were given back again.
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_NOHUGEPAGE)
    return mapping


class FileMapping:
    """A file with no name, which the system removes however the process ends.

    Touching a page for which the disk has no room is a SIGBUS, so `allocate` comes first.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with naming_folder(folder):
            self._file = scratch_file(folder)
            self.map = self._new_map(PAGE)

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def grow(self, needed: int) -> None:
        with naming_folder(self._folder, needed - len(self.map)):
            try:
                self._resize(_with_slack(len(self.map), needed))
            except OSError:
                self._resize(needed)

    def allocate(self, start: int, stop: int) -> None:
        """Take the disk space for bytes that have never been written."""
        with naming_folder(self._folder):
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self._file.fileno(), start, stop - start)
                return
            self._file.seek(start)
            while start < stop:
                start += self._file.write(bytes(min(stop - start, _ZEROS_AT_ONCE)))

    def _resize(self, size: int) -> None:
        if not _resized(self.map, size):
            self.map = self._new_map(size)

    def _new_map(self, size: int) -> mmap.mmap:
        if sys.platform != "win32":  # on Windows, only mapping may lengthen a mapped file
            self._file.truncate(size)
        return mmap.mmap(self._file.fileno(), size)


def scratch_file(folder: Path | None) -> Any:
    """A new, unbuffered file with no name, there or among the system's temporary files."""
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryFile(prefix="puffer-ext-", dir=folder, buffering=0)


@contextlib.contextmanager
def naming_limits(size: int) -> Iterator[None]:
    """Say which of the process's limits refused a file or a mapping of that size."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise limits.TooManyFilesError(error.errno) from error
        if (
            error.errno == errno.ENOMEM
            or getattr(error, "winerror", None) in _WINDOWS_OUT_OF_MEMORY
        ):
            raise limits.refused_mapping(size) from error
        raise


@contextlib.contextmanager
def naming_folder(folder: Path, size: int = PAGE) -> Iterator[None]:
    try:
        with naming_limits(size):
            yield
    except limits.TooManyFilesError:
        raise
    except OSError as error:
        raise OSError(
            error.errno,
            f"Could not store observations in {folder}: {error.strerror or error}. The buffer "
            "keeps what it holds. Make room there, or load a saved copy with another storage_dir.",
        ) from error


def trim_heap() -> None:
    """glibc keeps the free pages that lie between small objects until it is asked for them."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def _with_slack(had: int, needed: int) -> int:
    """A quarter more than there was, so that growing is rare, but less under a `ulimit`."""
    size = max(needed, had + had // 4, min(2 * had, _MOST_DOUBLED_BYTES))
    size += -size % PAGE
    if size > _HUGE_PAGE:
        spare = (limits.address_room() - limits.RESERVE) // 2
        size = min(size + -size % _HUGE_PAGE, max(needed, had + spare))
    return size


def _resized(mapping: mmap.mmap, size: int) -> bool:
    """Only Linux resizes without a copy. Windows would close a mapping that it fails to resize."""
    if sys.platform == "linux":
        with contextlib.suppress(BufferError):  # a view of it is still alive
            mapping.resize(size)
            return True
    return False
