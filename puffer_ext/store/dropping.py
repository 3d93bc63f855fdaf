"""Work that is done when an object is dropped, and that swallows no Ctrl-C.

Python ignores an exception in a finalizer. A signal's handler runs at the first line of Python that
comes, so its KeyboardInterrupt or SystemExit would be lost there.
"""

import ctypes
import sys
from collections.abc import Callable, Generator
from functools import partial
from threading import get_ident
from typing import Any
from weakref import ref

_waiting: dict[int, "ref[Any]"] = {}  # a reference calls back only if it outlives its object
_latest_failed: list[object] = []


def when_dropped(target: object, work: Callable[[], None]) -> None:
    """What `work` raises is raised in the code that dropped the object."""
    # A function could be interrupted before its `try` begins. A generator can wait inside it.
    waiter = _wait_and_do(work, lambda: weak())
    weak: ref[Any] = ref(waiter)
    next(waiter)
    reference = ref(target, waiter.send)
    _waiting[id(reference)] = reference


def _wait_and_do(
    work: Callable[[], None], itself: Callable[[], Any]
) -> Generator[object, Any, None]:
    try:
        del _waiting[id((yield None))]
        if not sys.is_finalizing():
            work()
    except GeneratorExit:
        return
    except BaseException as error:
        # Under Python 3.10, closing this generator would take the error. So it is kept for now.
        _latest_failed[:] = [itself()]
        yield _raising_when_freed(error)
    yield None  # to end here would raise StopIteration


def _raising_when_freed(error: BaseException) -> object:
    """Python frees a finalizer's result once the finalizer is over, and no Python code runs in
    the result's `__del__`. That can only name a class to raise, so we make a class whose call
    returns the error.
    """
    same_error = type(type(error).__name__, (type(error),), {"__new__": lambda _: error})
    arguments = ctypes.c_ulong(get_ident()), ctypes.py_object(same_error)
    raise_later = partial(ctypes.pythonapi.PyThreadState_SetAsyncExc, *arguments)
    return type("RaisingWhenFreed", (), {"__del__": staticmethod(raise_later)})()
