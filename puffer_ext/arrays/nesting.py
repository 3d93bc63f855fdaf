"""Finding the arrays among a function's arguments."""

from collections.abc import Callable
from typing import Any


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to each value inside plain lists, tuples and dicts."""
    if type(value) in (list, tuple):
        return type(value)(map_nested(function, item) for item in value)
    if type(value) is dict:
        return {key: map_nested(function, item) for key, item in value.items()}
    return function(value)
