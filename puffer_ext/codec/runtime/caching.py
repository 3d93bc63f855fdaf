"""Compiled kernels on disk, each in one file that has a checksum.

numba's own cache runs whatever a damaged file holds, passes over a folder that it cannot write to,
and lets processes race for its index. A cache that fails only costs a compilation.
"""

import contextlib
import os
import pickle
import sys
import time
import zlib
from collections.abc import Iterator
from errno import EACCES, EAGAIN
from pathlib import Path
from typing import Any

import numba

if sys.platform != "win32":
    import fcntl

_LONGEST_WAIT = 180  # seconds, for a process that may have been stopped


def chosen_folder() -> str:
    return numba.config.CACHE_DIR  # type: ignore[attr-defined]


def folders() -> list[Path]:
    """Those to read from, in order. The last is the first one that takes files, if any does."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    places = [Path(__file__).parents[2] / "__pycache__", Path(home, "puffer-ext")]
    if chosen := chosen_folder():
        places.insert(0, Path(chosen))
    places = [place / "kernels" for place in places]
    last = next((n for n, place in enumerate(places) if is_writable(place)), len(places))
    return places[: last + 1]


def is_writable(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK) and folder.is_dir()


class KernelFile:
    """It stands in for a dispatcher's cache."""

    cache_path = None

    def __init__(self, name: str) -> None:
        self._paths = [folder / f"{name}.nbc" for folder in folders()]

    def read(self) -> bytes | None:
        for path in self._paths:
            with contextlib.suppress(OSError):
                data = path.read_bytes()
                if len(data) > 4 and data[:4] == _checksum(data[4:]):
                    return data[4:]
        return None

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Without first importing all that numba can compile, which takes longer than everything
        else at start-up. Kernels call nothing that those imports provide.
        """
        with contextlib.suppress(Exception):
            if data := self.read():
                return numba.core.compiler.CompileResult._rebuild(context, *pickle.loads(data))
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        path = self._paths[-1]
        partial = path.with_suffix(f".{os.urandom(4).hex()}")
        with contextlib.suppress(Exception):  # as on a full disk
            if not compiled.library.has_dynamic_globals:
                data = numba.core.serialize.dumps(compiled._reduce())
                partial.write_bytes(_checksum(data) + data)
                partial.replace(path)
        with contextlib.suppress(OSError):
            partial.unlink()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Wait while another process has its turn, where the file system has locks."""
        with contextlib.ExitStack() as held:
            with contextlib.suppress(OSError):
                file = held.enter_context(self._paths[-1].with_suffix(".lock").open("ab"))
                until = time.monotonic() + _LONGEST_WAIT
                while _is_taken(file) and time.monotonic() < until:
                    time.sleep(0.05)
            yield


def _is_taken(file: Any) -> bool:
    """Else this process has it now. A forked child does not inherit such a lock."""
    try:
        if sys.platform != "win32":
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno in (EACCES, EAGAIN)
    return False


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")
