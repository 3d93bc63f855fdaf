"""A progress bar that appears only when the work turns out to be long."""

import sys
import threading
from functools import cache
from time import monotonic
from typing import Any

from puffer_ext.forking import unforked

QUIET_SECONDS = 2.0


class progress:
    """A bar on stderr, to use in a `with` block and advance with `update(count)`.

    tqdm is imported only once there is a bar to draw.
    """

    def __init__(self, label: str, total: int, unit: str) -> None:
        self._what, self._due, self._done = (label, total, unit), monotonic() + QUIET_SECONDS, 0
        self._bar: Any = None

    def __enter__(self) -> "progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def update(self, count: int = 1) -> None:
        self._done += count
        if self._bar is not None:
            self._bar.update(count)
        elif monotonic() > self._due:
            self._bar = new_bar(*self._what, initial=self._done)


def new_bar(label: str, total: int, unit: str, **options: Any) -> Any:
    """tqdm's own."""
    to_terminal = sys.stderr is not None and sys.stderr.isatty()
    return _bar_class()(
        desc=label,
        total=total,
        unit=unit,
        unit_scale=total > 999,
        mininterval=0.1 if to_terminal else 5 * QUIET_SECONDS,  # A log file keeps every redraw.
        miniters=0,
        disable=sys.stderr is None,
        **options,
    )


@cache
def _bar_class() -> Any:
    with unforked:
        from tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # No background thread: the process may fork env workers later.

    # tqdm's own lock is shared with forked processes, and a killed one would hold it for ever.
    Bar.set_lock(threading.RLock())
    return Bar
