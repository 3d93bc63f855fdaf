"""Gymnasium spaces as JSON, so that a file needs no pickle to describe them."""

import base64
import math
from typing import Any

import numpy as np
from gymnasium import spaces

from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.files import checks
from puffer_ext.files.checks import Json
from puffer_ext.files.container import DTYPES_BY_NAME

_ARRAY_SPACES = ("Box", "Discrete", "MultiDiscrete", "MultiBinary")


def describe_space(space: Any) -> Json:
    """Describe a space of Gymnasium's, or of the older Gym's, which PufferLib envs may use."""
    is_dict = isinstance(space, spaces.Dict)
    leaves = list(space.spaces.values()) if is_dict else [space]
    descriptions = [_describe_leaf(leaf) for leaf in leaves]
    if (size := sum(map(_nbytes, descriptions))) > checks.MAX_SPACE_BYTES:
        raise UsageError(
            f"One value of {space} takes {size} bytes, past the limit of "
            f"{checks.MAX_SPACE_BYTES} for a file. Use smaller observations."
        )
    if not is_dict:
        return descriptions[0]
    if not all(isinstance(key, str) for key in space.spaces):
        raise UsageError(
            f"A file needs string keys in a Dict space, not {list(space.spaces)}. Rename them, or "
            "pickle the buffer."
        )
    return {"type": "Dict", "spaces": dict(zip(space.spaces, descriptions, strict=True))}


def build_space(parent: object, name: str, allow_dict: bool = False) -> spaces.Space:
    """Build the space that `parent[name]` describes."""
    description = checks.field(parent, name, dict)
    is_dict = allow_dict and description.get("type") == "Dict"
    leaves = checks.field(description, "spaces", dict) if is_dict else {"": description}
    if (size := sum(map(_nbytes, leaves.values()))) > checks.MAX_SPACE_BYTES:
        raise DamagedDataError(
            f"one value of its {name} takes {size} bytes, past the limit {checks.MAX_SPACE_BYTES}"
        )
    try:
        built = [(key, _build_leaf(leaf)) for key, leaf in leaves.items()]
    except (ValueError, TypeError, AssertionError, OverflowError) as error:  # Gymnasium's refusals.
        raise DamagedDataError(f"its {name} is not valid ({error!s:.200})") from error
    return spaces.Dict(built) if is_dict else built[0][1]


def rebuilt_space(space: Any) -> spaces.Space:
    """The space as a file brings it back."""
    return build_space({"space": describe_space(space)}, "space", allow_dict=True)


def _describe_leaf(space: Any) -> Json:
    kind = next((c.__name__ for c in type(space).__mro__ if c.__name__ in _ARRAY_SPACES), None)
    dtype = np.dtype(space.dtype)  # some programs set it to a type, such as np.float32
    if kind is None or dtype not in DTYPES_BY_NAME.values():
        raise UsageError(
            f"A file cannot describe the space {space}. Use {', '.join(_ARRAY_SPACES)} or a flat "
            "Dict of them, with booleans, integers or floats of up to 64 bits."
        )
    description = {"type": kind, "shape": list(map(int, space.shape)), "dtype": dtype.name}
    if kind == "Box":
        parameters = {"low": space.low, "high": space.high}
    elif kind == "MultiBinary":
        return description | {"flat": isinstance(space.n, int)}
    else:
        count = space.n if kind == "Discrete" else space.nvec
        parameters = {"count": count, "start": getattr(space, "start", 0)}
    return description | {name: _pack(value, dtype) for name, value in parameters.items()}


def _nbytes(description: object) -> int:
    dtype = np.dtype(checks.choice(description, "dtype", DTYPES_BY_NAME))
    return math.prod(checks.shape(description, checks.MAX_SPACE_BYTES)) * dtype.itemsize


def _build_leaf(description: Json) -> spaces.Space:
    kind = checks.choice(description, "type", _ARRAY_SPACES)
    shape, dtype = tuple(description["shape"]), np.dtype(description["dtype"])

    def unpack(name: str) -> np.ndarray:
        raw = base64.b64decode(checks.field(description, name, str), validate=True)
        values = np.frombuffer(raw, dtype)
        return np.full(shape, values[0]) if values.size == 1 else values.reshape(shape)

    if kind == "Box":
        return spaces.Box(unpack("low"), unpack("high"), shape, dtype.type)
    if kind == "MultiBinary":
        flat = checks.field(description, "flat", bool)
        return spaces.MultiBinary(math.prod(shape) if flat else shape)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(unpack("count"), dtype.type, start=unpack("start"))
    discrete = spaces.Discrete(unpack("count").item(), start=unpack("start").item())
    discrete.dtype = dtype  # Only newer Gymnasium takes it as an argument.
    return discrete


def _pack(values: Any, dtype: np.dtype) -> str:
    """Return the values' bytes in base64; only the first when all are the same, as is usual."""
    raw = np.asarray(values, dtype).tobytes()
    first = raw[: dtype.itemsize]
    return base64.b64encode(first if raw == first * np.size(values) else raw).decode()
