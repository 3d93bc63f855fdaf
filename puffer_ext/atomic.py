"""Write a file so that a reader sees the old one or the whole new one, and nothing between."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from puffer_ext.errors import UsageError

StrPath = str | os.PathLike[str]
PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic_write(path: StrPath) -> Iterator[BinaryIO]:
    """Yield a binary file that takes the place of `path` once the block ends without an error.

    Missing folders are made. Only a killed process leaves its hidden `.partial` file behind.
    """
    target = Path(os.path.realpath(path))  # Replace what a link points at, not the link.
    if target.exists() and not target.is_file():
        raise UsageError(f"Cannot write {path}: it is a folder or a device. Give a file name.")
    partial = target.with_name(f".{target.name[:48]}.{os.urandom(4).hex()}{PARTIAL_SUFFIX}")
    try:
        if target.exists() and not os.access(target, os.W_OK):  # A rename would not ask.
            raise PermissionError(errno.EACCES, "it is read-only")
        target.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "xb") as file:
            with suppress(OSError):  # There may be no earlier file, or no modes on this disk.
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    except OSError as error:
        kept = " The earlier file is unchanged." if target.exists() else ""
        message = f"Could not write {path}: {error.strerror or error}.{kept}"
        raise (OSError(error.errno, message) if error.errno else OSError(message)) from error
    finally:
        with suppress(OSError):
            partial.unlink()
    _sync_folder(target.parent)


def _sync_folder(folder: Path) -> None:
    """Make a rename outlast a power cut, where the file system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
