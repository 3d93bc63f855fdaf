"""tqdm's bar, set up so that it shows only for long work and is safe across a fork."""

import sys
import threading
from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace
from typing import Any

from puffer_ext.forking import unforked

QUIET_SECONDS = 2.0
_SLOW_BYTES_A_SECOND = 5_000_000


def progress(label: str, total: int, unit: str) -> Any:
    """A bar on stderr, to use in a `with` block and advance with `update(count)`."""
    # Pickling a small array should not pay for importing tqdm or for making a bar.
    if unit == "B" and total < QUIET_SECONDS * _SLOW_BYTES_A_SECOND:
        return nullcontext(SimpleNamespace(update=lambda count: None))
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    return _bar_class()(
        desc=label,
        total=total,
        unit=unit,
        unit_scale=total > 999,
        delay=QUIET_SECONDS,
        mininterval=0.1 if is_terminal else 5 * QUIET_SECONDS,  # A log file keeps every redraw.
        miniters=0,
        disable=sys.stderr is None,
    )


@cache
def _bar_class() -> Any:
    with unforked:
        from tqdm import tqdm
    # No background thread, as the process may fork env workers later. And a lock of its own, as
    # tqdm's is shared with forked processes, where a killed one would hold it for ever.
    return type("Bar", (tqdm,), {"monitor_interval": 0, "_lock": threading.RLock()})
