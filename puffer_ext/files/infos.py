"""Envs' info dicts as JSON that keeps their types, so that a file needs no pickle for them.

JSON's own values stand for themselves. Anything else is an object with one key, which is its type.
"""

import base64
import json
from typing import Any

import numpy as np

from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.files import checks
from puffer_ext.files.container import DTYPES_BY_NAME


def encode_infos(infos: list[Any]) -> bytes:
    return json.dumps([_encode(info, "info") for info in infos], separators=(",", ":")).encode()


def decode_infos(text: bytes) -> Any:
    try:
        return _decode(checks.parse_json(text, "the text"))
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise DamagedDataError(f"its info dicts are not valid ({error!r:.200})") from error


def _encode(value: Any, where: str) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype in DTYPES_BY_NAME.values():
        tag = "array" if isinstance(value, np.ndarray) else "scalar"
        return {tag: [value.dtype.name, value.shape, base64.b64encode(value.tobytes()).decode()]}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        items = [_encode(item, f"{where}[{number}]") for number, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, dict):
        pairs = value.items()
        return {"dict": [[_encode(k, where), _encode(v, f"{where}[{k!r}]")] for k, v in pairs]}
    raise UsageError(
        f"{where} holds a {type(value).__name__}, which a file cannot keep without pickle. Put "
        "only numbers, strings, arrays, lists, tuples and dicts there, or use save_replay_buffer."
    )


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, body),) = value.items()
    if tag == "tuple":
        return tuple(_decode(body))
    if tag == "dict":
        return dict(_decode(body))
    dtype, shape, data = body
    array = np.frombuffer(base64.b64decode(data), DTYPES_BY_NAME[dtype]).reshape(shape).copy()
    return {"array": array, "scalar": array[()]}[tag]
