"""A store's `storage_dir`, and what it takes to share the files there with forked processes.

A child has its own copy of the store's tables, but the same files as its parent. A row's bytes stay
where they are until the parent overwrites that row. So the parent stamps a row before it does that,
in memory that both see, and a child reads only rows that have no stamp since it was forked.
A row that is only moved needs none, as the file that it leaves is never written again.
"""

import errno
import mmap
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import ClassVar
from weakref import WeakSet

import numpy as np

from puffer_ext.atomic import StrPath
from puffer_ext.errors import UsageError
from puffer_ext.memory.limits import TooManyFilesError
from puffer_ext.memory.mappings import PAGE, naming_folder, naming_limits, scratch_file
from puffer_ext.memory.slots import Slots, as_array

if sys.platform != "win32":  # which has no fork either
    import fcntl

_NO_LOCKS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL
_MOST_STAMPS = 1 << 20  # in a longer store, neighbours share one


class Scratch:
    forks = 0  # by this process and its ancestors
    _all: ClassVar[WeakSet["Scratch"]] = WeakSet()

    def __init__(self, folder: StrPath, slots: int) -> None:
        self.folder = checked_folder(folder)
        self.inherited_at: int | None = None  # the fork by which this process got it
        self._made_at = Scratch.forks
        self._per_stamp = -(-slots // _MOST_STAMPS)
        size = max(PAGE, 4 * -(-slots // self._per_stamp))
        with naming_folder(self.folder, size):
            self._stamps = np.frombuffer(mmap.mmap(-1, size), np.uint32)
            # Locked so that no stamp lands during a child's read. A dead process's lock is let go.
            self._lock_file = scratch_file(self.folder)
        self._reader, self._lock_depth = threading.RLock(), 0
        Scratch._all.add(self)

    def __del__(self) -> None:
        if hasattr(self, "_lock_file"):
            self._lock_file.close()

    def overwriting(self, slots: Slots, filled: int) -> None:
        """Call this before a write. Slots from `filled` on have no bytes to lose."""
        if Scratch.forks != self._made_at:
            written = as_array(slots)
            places = self._places(written[written < filled])
            if (self._stamps[places] != Scratch.forks).any():
                with self._locked(shared=False):
                    self._stamps[places] = Scratch.forks

    def _places(self, slots: np.ndarray) -> np.ndarray:
        """The index of each slot's stamp. Slots that `grow` added wrap around."""
        return slots // self._per_stamp % len(self._stamps)

    @contextmanager
    def reading(self, slots: np.ndarray | None = None) -> Iterator[None]:
        """In a forked process, keep those slots (or all) as they are, or raise RuntimeError."""
        if self.inherited_at is None:
            yield
            return
        with self._reader, self._locked(shared=True):
            stamps = self._stamps if slots is None else self._stamps[self._places(slots)]
            if stamps.max(initial=0) >= self.inherited_at:
                raise RuntimeError(
                    f"These observations lie in {self.folder}, and the process that this one was "
                    "forked from has overwritten them since. Fork again, or leave storage_dir out."
                )
            yield

    @contextmanager
    def _locked(self, shared: bool) -> Iterator[None]:
        """Where the file system has no locks, no child can be reading, as each is refused."""
        self._lock_depth += 1
        try:
            try:
                fcntl.lockf(self._lock_file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                if shared:
                    raise RuntimeError(
                        f"A forked process cannot use observations in {self.folder}, whose file "
                        "system has no locks. Give a storage_dir on a local disk."
                    ) from error
            yield
        finally:
            self._lock_depth -= 1
            if not self._lock_depth:
                with suppress(OSError):
                    fcntl.lockf(self._lock_file, fcntl.LOCK_UN)


def checked_folder(folder: StrPath) -> Path:
    """Return it as an absolute path, once it is known to take files. It is made if need be."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise UsageError(f"storage_dir={folder!r} must be the path of a folder.")
    path = Path(folder).expanduser().absolute()
    try:
        with naming_limits(0):
            scratch_file(path).close()
    except TooManyFilesError:
        raise
    except OSError as error:
        raise UsageError(
            f"storage_dir={os.fspath(folder)!r} cannot hold files ({error.strerror}). "
            "Give a folder that can be written, on a local disk."
        ) from error
    return path


def _count_fork() -> None:
    Scratch.forks += 1


def _inherit() -> None:
    for scratch in Scratch._all:
        scratch.inherited_at = scratch.inherited_at or Scratch.forks
        scratch._reader, scratch._lock_depth = threading.RLock(), 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_child=_inherit)
