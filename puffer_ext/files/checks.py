"""Checked access to what a file claims, and the limits on it. docs/format.md lists the limits."""

import json
import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from puffer_ext.errors import DamagedDataError, UsageError

MAX_HEADER_BYTES = 100_000_000
MAX_AXES = 30
MAX_SPACE_BYTES = 2**28
MAX_TRANSITIONS = 2**32
# Stock HER makes a Python dict for every slot, filled or not.
MAX_HER_TRANSITIONS = 2**26

Json = dict[str, Any]
Arrays = dict[str, Any]  # NumPy's, or ones that come in pieces.
T = TypeVar("T")


@contextmanager
def naming(source: object) -> Iterator[None]:
    """Put the file's name on the errors raised while it is read."""
    try:
        yield
    except DamagedDataError as error:
        raise DamagedDataError(f"{source} is damaged: {error}") from error
    except UsageError as error:
        raise UsageError(f"Cannot read {source}: {error}") from error


def parse_json(text: str | bytes, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DamagedDataError(f"{what} is not valid JSON ({error})") from error


def field(parent: object, name: str, kind: type[T]) -> T:
    """Return `parent[name]`, which must be exactly a `kind`: True is no integer here."""
    value = parent.get(name) if isinstance(parent, dict) else None
    if type(value) is not kind:
        raise DamagedDataError(f"{name!r} should be of type {kind.__name__} but is {value!r:.60}")
    return value


def integer(parent: object, name: str, low: int = 0, high: int = 2**63 - 1) -> int:
    value = field(parent, name, int)
    if not low <= value <= high:
        raise DamagedDataError(f"{name!r} is {value!r:.60}, outside the limits {low} to {high}")
    return value


def choice(parent: object, name: str, known: Collection[str]) -> str:
    value = field(parent, name, str)
    if value not in known:
        raise DamagedDataError(f"{name!r} is {value!r:.60}, not one of {', '.join(known)}")
    return value


def shape(parent: object, max_items: int) -> tuple[int, ...]:
    axes = field(parent, "shape", list)
    if len(axes) > MAX_AXES or any(type(axis) is not int or axis < 0 for axis in axes):
        raise DamagedDataError(f"{axes!r:.60} is not a shape of at most {MAX_AXES} axes")
    if math.prod(max(axis, 1) for axis in axes) > max_items:
        raise DamagedDataError(f"the shape {axes!r:.60} is past the limit of {max_items} values")
    return tuple(axes)
