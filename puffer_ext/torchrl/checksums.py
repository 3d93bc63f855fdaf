"""Checksums for the files of TorchRL's own dump, which it loads without a look at them."""

from functools import partial
from pathlib import Path

import xxhash

from puffer_ext.errors import DamagedDataError

_READ_BYTES = 1 << 20


def checksums_in(folder: Path) -> dict[str, str]:
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {path.relative_to(folder).as_posix(): _checksum(path) for path in files}


def require_unchanged(folder: Path, expected: dict[str, str]) -> None:
    """Other files, such as those that a file manager leaves, do no harm."""
    found = checksums_in(folder)
    for name, checksum in expected.items():
        if found.get(name) != checksum:
            fault = "is not what was written" if name in found else "is missing"
            raise DamagedDataError(f"its file {folder.name}/{name} {fault}")


def _checksum(path: Path) -> str:
    checksum = xxhash.xxh3_64()
    with path.open("rb") as file:
        for block in iter(partial(file.read, _READ_BYTES), b""):
            checksum.update(block)
    return checksum.hexdigest()
