"""A saved nest as JSON. An object is a dict, an integer is an array's number, and a list starts
with the name of a type that JSON lacks.
"""

import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from puffer_ext.engines.checks import as_damage, describe_dtype, dtype_from, require
from puffer_ext.errors import UsageError

MOST_DEPTH = 64  # part of the format
_PAIR = struct.Struct("<dd")
_DECODERS: dict[str, Callable[..., Any]] = {
    "int": lambda digits: int(digits, 16),
    "float": lambda digits: _PAIR.unpack(bytes.fromhex(digits))[0],
    "complex": lambda digits: complex(*_PAIR.unpack(bytes.fromhex(digits))),
    "bytes": bytes.fromhex,
    "scalar": lambda digits, dtype: np.frombuffer(bytearray.fromhex(digits), dtype_from(dtype))[0],
}


def encoded(value: Any) -> Any:
    """A value that is no array, or a container whose items have been encoded."""
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise UsageError(f"The key {key!r:.60} is no string. Use str({key!r:.60}).")
        return value
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, np.generic) and not value.dtype.hasobject:
        return ["scalar", value.tobytes().hex(), describe_dtype(value.dtype)]
    if isinstance(value, int):
        return ["int", f"{value:x}"]
    if isinstance(value, float | complex):
        kind = "float" if isinstance(value, float) else "complex"
        return [kind, _PAIR.pack(value.real, value.imag).hex()]
    if isinstance(value, list | tuple):
        return [type(value).__name__, *value]
    raise UsageError(
        f"A file cannot hold a {type(value).__name__}. Use arrays, numbers, strings and None, in "
        "dicts, lists and tuples."
    )


def decoded(node: Any, arrays: int, array: Callable[[int], Any], depth: int = 0) -> Any:
    """`array` gives each of the file's `arrays` by its number."""
    if type(node) is int and 0 <= node < arrays:
        return array(node)
    if node is None or type(node) in (bool, str):
        return node
    require(depth <= MOST_DEPTH, "its nest is too deep")
    if type(node) is dict:
        return {key: decoded(item, arrays, array, depth + 1) for key, item in node.items()}
    with as_damage():
        kind, *rest = node
        if kind not in ("list", "tuple"):
            return _DECODERS[kind](*rest)
    items = [decoded(item, arrays, array, depth + 1) for item in rest]
    return items if kind == "list" else tuple(items)


def arrays_by_name(nest: Any, *path: Any) -> Iterator[tuple[str, Any]]:
    """The arrays in dicts, lists and tuples, with names such as data/demo_0/obs."""
    if hasattr(nest, "shape") and not isinstance(nest, np.generic):
        yield "/".join(map(str, path)), nest
    elif isinstance(nest, dict | list | tuple):
        for key, item in nest.items() if isinstance(nest, dict) else enumerate(nest):
            yield from arrays_by_name(item, *path, key)
