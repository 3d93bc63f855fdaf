"""Finding the arrays among a function's arguments, and in the nests of `compress` and `save`."""

from collections.abc import Callable, Mapping
from typing import Any

from puffer_ext.errors import UsageError
from puffer_ext.files.nests import MOST_DEPTH


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to each value inside plain lists, tuples and dicts."""
    if type(value) in (list, tuple):
        return type(value)(map_nested(function, item) for item in value)
    if type(value) is dict:
        return {key: map_nested(function, item) for key, item in value.items()}
    return function(value)


def is_mapping(value: Any) -> bool:
    """zarr's groups act as mappings, and are none."""
    kind = type(value)
    return isinstance(value, Mapping) or (hasattr(kind, "keys") and hasattr(kind, "__getitem__"))


def keys_of(mapping: Any) -> list[Any]:
    """A zarr group gives its keys in no fixed order."""
    return [*mapping.keys()] if isinstance(mapping, Mapping) else sorted(mapping.keys())


def map_nest(
    leaf: Callable[[Any], Any],
    value: Any,
    join: Callable[[Any], Any] = lambda container: container,
    path: tuple[Any, ...] = (),
    above: tuple[Any, ...] = (),
) -> Any:
    """Apply `leaf` to each value in mappings, lists and tuples, and `join` to each new container.

    It holds one value at a time, as a mapping may read each from a file. Errors name their key.
    """

    def named(function: Callable[[Any], Any], argument: Any) -> Any:
        try:
            return function(argument)
        except UsageError as error:
            raise UsageError(f"At {place()}: {error}") if path else error from None

    def inner(key: Any) -> Any:
        return map_nest(leaf, value[key], join, (*path, key), (*above, value))

    def place() -> str:
        return f"{'/'.join(map(str, path))!r:.200}"

    if not (isinstance(value, list | tuple) or is_mapping(value)):
        return named(leaf, value)
    if any(value is outer for outer in above):
        raise UsageError(f"The nest contains itself at {place()}. Take that entry out.")
    if len(above) >= MOST_DEPTH:
        raise UsageError(
            f"The nest is over {MOST_DEPTH} levels deep at {place()}, or links back to itself. "
            "Flatten it."
        )
    if isinstance(value, list | tuple):
        items = map(inner, range(len(value)))
        return named(join, [*items] if isinstance(value, list) else (*items,))
    return named(join, {key: inner(key) for key in keys_of(value)})
