"""A progress bar that appears only when the work turns out to be long."""

import sys
import threading

from tqdm import tqdm

QUIET_SECONDS = 2.0


class _Bar(tqdm):
    monitor_interval = 0  # No background thread: the process may fork env workers later.


# tqdm's own lock is shared with forked processes, and one that is killed would hold it for ever.
_Bar.set_lock(threading.RLock())


def progress(label: str, total: int, unit: str) -> tqdm:
    """Return a bar on stderr, to use in a `with` block and advance with `update(count)`."""
    to_terminal = sys.stderr is not None and sys.stderr.isatty()
    return _Bar(
        desc=label,
        total=total,
        unit=unit,
        unit_scale=True,
        delay=QUIET_SECONDS,
        mininterval=0.1 if to_terminal else 5 * QUIET_SECONDS,  # A log file keeps every redraw.
        miniters=0,
        disable=sys.stderr is None,
    )
