"""A checksum for the few numbers that stand beside a store in a pickle, such as a layout.

Saved pickles call `unsealed` by module and name, so neither may change.
"""

import json
import zlib
from typing import Any

from puffer_ext.errors import DamagedDataError


class Sealed:
    """Is unpickled as its value, which is made of tuples, integers and strings."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return unsealed, sealed(self.value)


def sealed(value: Any) -> tuple[str, int]:
    text = json.dumps(value, separators=(",", ":"), default=int)
    return text, zlib.crc32(text.encode())


def unsealed(text: str, checksum: int) -> Any:
    if zlib.crc32(text.encode()) != checksum:
        raise DamagedDataError("The pickle is damaged: a layout does not match its checksum.")
    return _as_tuples(json.loads(text))


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
