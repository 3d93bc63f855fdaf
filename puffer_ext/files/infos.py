"""Info dicts and attributes as JSON that keeps their types, so that a file needs no pickle.

JSON's own values stand for themselves. Anything else is an object with one key, which is its type.
"""

import base64
import json
from typing import Any

import numpy as np

from puffer_ext.engines.checks import require_version
from puffer_ext.engines.pieces import whole
from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.files import checks
from puffer_ext.files.checks import Arrays
from puffer_ext.files.container import DTYPES_BY_NAME

ATTRIBUTES_VERSION = 1
ATTRIBUTES_NAME = "attributes.json"
_MOST_INLINE_BYTES = 4096  # a larger array among the attributes is an array of the file
_EXACT_TYPES = np.ndarray, type(None), bool, int, float, str, list, tuple, dict
_DECODING_ERRORS = ValueError, TypeError, KeyError, OverflowError, RecursionError


def encode_infos(infos: list[Any]) -> bytes:
    return json.dumps([_encode(info, "info") for info in infos], separators=(",", ":")).encode()


def decode_infos(text: bytes) -> Any:
    try:
        return _decode(checks.parse_json(text, "the text"), {})
    except _DECODING_ERRORS as error:
        raise DamagedDataError(f"its info dicts are not valid ({error!r:.200})") from error


def encode_attributes(attributes: dict[str, Any]) -> Arrays:
    """Return a file's arrays for them, or raise UsageError if one would come back changed."""
    if not attributes:
        return {}
    arrays: Arrays = {}
    values = {}
    for name, value in attributes.items():
        try:
            values[name] = _encode(value, f"buffer.{name}", arrays)
        except RecursionError:
            raise _not_plain(f"buffer.{name}", "value that contains itself") from None
    text = json.dumps({"version": ATTRIBUTES_VERSION, "values": values}, separators=(",", ":"))
    return arrays | {ATTRIBUTES_NAME: np.frombuffer(text.encode(), np.uint8)}


def decode_attributes(arrays: Arrays) -> dict[str, Any]:
    """The inverse of `encode_attributes`. The result shares no memory with `arrays`."""
    if ATTRIBUTES_NAME not in arrays:
        return {}
    stored = checks.parse_json(whole(arrays[ATTRIBUTES_NAME]).tobytes(), ATTRIBUTES_NAME)
    require_version(checks.integer(stored, "version"), ATTRIBUTES_VERSION, "its attributes have")
    values = checks.field(stored, "values", dict)
    unread = dict(arrays)
    try:
        return {name: _decode(value, unread) for name, value in values.items()}
    except _DECODING_ERRORS as error:
        raise DamagedDataError(f"its attributes are not valid ({error!r:.200})") from error


def _encode(value: Any, where: str, arrays: Arrays | None = None) -> Any:
    """Attributes come with `arrays`, which takes their large ones. They must keep their exact type,
    as a class's code depends on it, where an info may come back as its base class.
    """
    if arrays is not None and type(value) not in _EXACT_TYPES and not isinstance(value, np.generic):
        raise _not_plain(where, type(value).__name__)
    if isinstance(value, np.ndarray | np.generic) and value.dtype in DTYPES_BY_NAME.values():
        if arrays is not None and value.nbytes > _MOST_INLINE_BYTES:
            name = f"attributes.{len(arrays)}"
            arrays[name] = value
            return {"stored": name}
        tag = "array" if isinstance(value, np.ndarray) else "scalar"
        return {tag: [value.dtype.name, value.shape, base64.b64encode(value.tobytes()).decode()]}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        items = [_encode(item, f"{where}[{number}]", arrays) for number, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, dict):
        pairs = [
            [_encode(key, where, arrays), _encode(item, f"{where}[{key!r}]", arrays)]
            for key, item in value.items()
        ]
        return {"dict": pairs}
    is_array = isinstance(value, np.ndarray)
    raise _not_plain(where, f"NumPy array of {value.dtype}" if is_array else type(value).__name__)


def _not_plain(where: str, kind: str) -> UsageError:
    return UsageError(
        f"{where} holds a {kind}, which cannot be kept without pickle. Put only numbers, strings, "
        "NumPy arrays, lists, tuples and dicts there, or use save_replay_buffer with a .pkl file."
    )


def _decode(value: Any, arrays: Arrays) -> Any:
    if isinstance(value, list):
        return [_decode(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, body),) = value.items()
    if tag == "tuple":
        return tuple(_decode(body, arrays))
    if tag == "dict":
        return dict(_decode(body, arrays))
    if tag == "stored":
        return whole(arrays.pop(body))  # once only, or a small file could fill the memory
    dtype, shape, data = body
    array = np.frombuffer(base64.b64decode(data), DTYPES_BY_NAME[dtype]).reshape(shape).copy()
    return {"array": array, "scalar": array[()]}[tag]
