"""A run holds a lock while it trains. However it ends, the system lets go of that."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

# An empty file that nothing reads or writes. On an SMB mount a lock blocks everyone else's access
# to the file, even that of another descriptor in the same process.
LOCK_NAME = ".lock"


class RunningMark:
    def __init__(self) -> None:
        self._file: BinaryIO | None = None

    def set(self, run_dir: Path) -> None:
        """Call this again at each log, since someone may just have been asking `is_running`."""
        if sys.platform != "win32":
            with suppress(OSError):  # as on a file system with no locks
                self._file = self._file or open(run_dir / LOCK_NAME, "ab")  # noqa: SIM115
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def clear(self) -> None:
        if self._file and sys.platform != "win32":
            with self._file, suppress(OSError):
                fcntl.flock(self._file, fcntl.LOCK_UN)  # for forked children too
        self._file = None


def is_running(run_dir: Path) -> bool:
    if sys.platform != "win32":
        try:
            with open(run_dir / LOCK_NAME, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False
