"""A run holds a lock on its log while it trains. However it ends, the system lets go of that."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from puffer_ext.runs.names import METRICS_NAME

if sys.platform != "win32":
    import fcntl


class RunningMark:
    def __init__(self) -> None:
        self._file: BinaryIO | None = None

    def set(self, run_dir: Path) -> None:
        """Call this again at each log, since someone may just have been asking `is_running`."""
        if sys.platform != "win32":
            with suppress(OSError):  # as on a file system with no locks
                self._file = self._file or open(run_dir / METRICS_NAME, "ab")  # noqa: SIM115
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def clear(self) -> None:
        if self._file and sys.platform != "win32":
            with self._file, suppress(OSError):
                fcntl.flock(self._file, fcntl.LOCK_UN)  # for forked children too
        self._file = None


def is_running(run_dir: Path) -> bool:
    if sys.platform != "win32":
        try:
            with open(run_dir / METRICS_NAME, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False
