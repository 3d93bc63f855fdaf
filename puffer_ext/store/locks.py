"""A lock for many readers or one writer, which neither a signal nor a fork can leave hanging."""

import os
from collections.abc import Callable, Mapping
from itertools import count
from threading import Lock, RLock, get_ident
from typing import Any, TypeVar
from weakref import WeakSet

T = TypeVar("T")

_INTERRUPTED = (
    "This thread is in the middle of another operation on the same observations, as happens in a "
    "signal handler. Set a flag there, and use the buffer once the interrupted call has returned."
)
_FORKED = (
    "This process was forked while another thread was writing to these observations, so its copy "
    "of them is not whole. Fork before that thread starts, or while it is paused."
)


class ReadWriteLock:
    """Runs functions and is no context manager: Ctrl-C may land inside an `__enter__` that is
    written in Python, but never between a built-in lock and its `with`.

    A reader may read again. Any other nested use raises RuntimeError, as waiting would never end.
    """

    def __init__(self) -> None:
        self._refusal = ""  # why whoever gets through the gate must not go on
        self.serial = next(_serials)  # several locks are taken the oldest first
        self._reset()
        _every_lock.add(self)

    def _reset(self) -> None:
        self._gate = RLock()  # held by the writer throughout, and by a reader while it signs in
        self._readers: dict[int, Any] = {}  # by thread: a lock that it holds while it reads
        self._is_keeping_books = False

    @property
    def is_reading(self) -> bool:
        """Whether this thread holds the lock for a read."""
        own = self._readers.get(get_ident())
        return own is not None and own.locked()

    def read(self, work: Callable[..., T], *arguments: Any) -> T:
        thread, readers = get_ident(), self._readers
        if thread in readers and readers[thread].locked():
            return work(*arguments)
        reading = Lock()
        with reading:
            try:
                with self._gate:
                    if self._refusal:
                        raise RuntimeError(self._refusal)
                    readers[thread] = reading
                return work(*arguments)
            finally:
                readers.pop(thread, None)

    def write(self, work: Callable[..., T], *arguments: Any) -> T:
        if self._readers and self.is_reading:
            raise RuntimeError(_INTERRUPTED)
        with self._gate:
            if self._refusal:
                raise RuntimeError(self._refusal)
            if self._readers:
                for reading in self._readers.copy().values():
                    with reading:
                        pass
            try:
                self._refusal = _INTERRUPTED
                return work(*arguments)
            finally:
                self._refusal = ""

    def alone(self, work: Callable[..., T], *arguments: Any) -> T:
        """No other thread begins to read or write meanwhile, but `work` may do both."""
        if self._readers and self.is_reading:
            raise RuntimeError(_INTERRUPTED)
        with self._gate:
            return work(*arguments)

    def update_loans(self, work: Callable[..., T], *arguments: Any) -> T:
        """`alone`, for work on the loans, which a signal handler must not begin a second time."""
        if self._readers and self.is_reading:
            raise RuntimeError(_INTERRUPTED)
        with self._gate:
            if self._refusal or self._is_keeping_books:
                raise RuntimeError(self._refusal or _INTERRUPTED)
            try:
                self._is_keeping_books = True
                return work(*arguments)
            finally:
                self._is_keeping_books = False

    def keep_books_if_free(self, work: Callable[[], None]) -> None:
        """It never waits, and so is safe whatever other locks this thread holds."""
        gate: Any = self._gate
        if gate._is_owned():
            return
        try:
            if gate.acquire(blocking=False) and not self._readers:
                self.update_loans(work)
        finally:
            try:  # noqa: SIM105 (Ctrl-C could land in a context manager)
                gate.release()
            except RuntimeError:  # another thread has it
                pass


def read_all(locks: Mapping[ReadWriteLock, Callable[[], None]], work: Callable[[], T]) -> T:
    """`read` under any number of locks at once. Each one's function is called just before, and no
    other thread's write comes between.
    """
    thread, reading = get_ident(), Lock()
    fresh = sorted((lock for lock in locks if not lock.is_reading), key=lambda lock: lock.serial)
    with reading:
        try:
            for lock in fresh:
                with lock._gate:
                    if lock._refusal:
                        raise RuntimeError(lock._refusal)
                    locks[lock]()
                    lock._readers[thread] = reading
            return work()
        finally:
            for lock in fresh:
                lock._readers.pop(thread, None)


_every_lock: WeakSet[ReadWriteLock] = WeakSet()
_serials = count()


def _forget_other_threads() -> None:
    """A forked child has none of the threads that held its locks."""
    for lock in _every_lock:
        lock._reset()
        lock._refusal = lock._refusal and _FORKED


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
