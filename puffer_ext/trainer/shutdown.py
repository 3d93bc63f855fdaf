"""How a run ends: on a signal, at a point where it can be saved; on an error, without hanging."""

import atexit
import multiprocessing.util  # so that its exit handler, which joins workers, runs after ours
import signal
import threading
import time
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any
from weakref import WeakSet

from puffer_ext.trainer.upstream.library import stock

# `timeout` and some launchers deliver one Ctrl-C twice in a row.
_ECHO_SECONDS = 0.5

_workers: WeakSet[BaseProcess] = WeakSet()


class StopRequested(Exception):
    """Ends a rollout early, because this rank or another has had a signal."""


@contextmanager
def deferred_signals(on_signal: Callable[[int], None]) -> Iterator[None]:
    """Report Ctrl-C and SIGTERM to `on_signal`, and go on. A later Ctrl-C interrupts as usual."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    first = None

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal first
        if first is None:
            first = time.monotonic()
            on_signal(number)
        elif number == signal.SIGINT and time.monotonic() > first + _ECHO_SECONDS:
            raise KeyboardInterrupt

    earlier = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def signal_exit(number: int) -> BaseException:
    """Return the exception that ends a Python program as the signal would have."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


class BackgroundUtilization(stock.Utilization):
    """Upstream's CPU and GPU monitor, on a thread that Python does not wait for at exit."""

    def start(self) -> None:
        self.daemon = True
        super().start()


def end_workers_at_exit(vecenv: Any) -> None:
    """Keep Python from waiting for ever at exit on the workers of a vecenv that was not closed."""
    _workers.update(getattr(vecenv, "processes", ()))


def close_envs(vecenv: Any) -> None:
    """Close a vecenv, and leave none of its workers even if Ctrl-C cuts that short."""
    try:
        vecenv.close()
    except BaseException:
        _kill(getattr(vecenv, "processes", ()))
        raise


@atexit.register
def _end_workers() -> None:
    _kill(_workers)


def _kill(workers: Container[BaseProcess]) -> None:
    for worker in multiprocessing.active_children():  # a forked child must not end its parent's
        if worker in workers:
            worker.kill()
