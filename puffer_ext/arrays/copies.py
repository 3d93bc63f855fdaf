"""What a read gives where a dense array would give a view: a copy that warns when it is changed."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import ref

import numpy as np

from puffer_ext.store.notices import Notices

_CHANGING_METHODS = {"__setitem__", "fill", "itemset", "partition", "put", "setfield", "sort"}
_CHANGING_FUNCTIONS = {np.copyto, np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask}
_OPERATORS = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor"
IN_PLACE_OPERATORS = [f"__i{name}__" for name in _OPERATORS.split()]


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to each value inside plain lists, tuples and dicts."""
    if type(value) in (list, tuple):
        return type(value)(map_nested(function, item) for item in value)
    if type(value) is dict:
        return {key: map_nested(function, item) for key, item in value.items()}
    return function(value)


def undispatched(function: Any) -> Any:
    """NumPy's own code for a function. The function itself would find arrays in sequences that
    `map_nested` does not open, such as a deque, and hand them back to their class for ever.
    """
    return getattr(function, "__wrapped__", function)


class Copy:
    """The part that NumPy's and torch's copies share.

    `rows[i] += 1` changes a copy and then assigns it, which is right. `x = rows[i]; x += 1` does
    the same and never assigns it. Only when the copy goes is it known which of the two it was.
    """

    _notices: Notices
    _unassigned: "ref[Any] | None" = None

    def _expect_assignment(self) -> None:
        # Not by `__del__`, which would run for every copy, and swallow a Ctrl-C that came then.
        if not self._unassigned:
            self._unassigned = ref(self, partial(_never_assigned, self._notices))
            _expected[id(self._unassigned)] = self._unassigned


_expected: dict[int, "ref[Any]"] = {}  # a reference calls back only if it outlives its object


def _never_assigned(notices: Notices, reference: "ref[Any]") -> None:
    del _expected[id(reference)]
    notices.copy_changed()


def mark_assigned(value: Any) -> None:
    if isinstance(value, Copy) and value._unassigned:
        del _expected[id(value._unassigned)]
        value._unassigned = None


class ArrayCopy(Copy, np.ndarray):
    """Its views are copies in this sense too. Whatever else is made from it is a plain array."""

    @staticmethod
    def of(array: np.ndarray, notices: Notices) -> "ArrayCopy":
        copy = array.view(ArrayCopy)
        copy._notices = notices
        return copy

    def __array_finalize__(self, source: Any) -> None:
        if isinstance(source, ArrayCopy):
            self._notices = source._notices

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == "at":
            _warn_of(args[0])
        return _on_plain(getattr(ufunc, method), args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in _CHANGING_FUNCTIONS and args:
            _warn_of(args[0])
        if not all(issubclass(kind, np.ndarray) for kind in types):
            return NotImplemented
        return _on_plain(undispatched(function), args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.view(np.ndarray).__reduce_ex__(protocol)


def as_copy(result: Any, source: np.ndarray, notices: Notices) -> Any:
    """`result`, as an `ArrayCopy` if it is a view of `source`."""
    if type(result) is not np.ndarray or not np.may_share_memory(result, source):
        return result
    return ArrayCopy.of(result, notices)


def _warn_of(changed: Any) -> None:
    for array in changed if isinstance(changed, tuple) else (changed,):
        if isinstance(array, ArrayCopy):
            array._notices.copy_changed()


def _on_plain(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    _warn_of(kwargs.get("out"))
    copies: list[tuple[np.ndarray, Notices]] = []

    def plain(value: Any) -> Any:
        if not isinstance(value, ArrayCopy):
            return value
        copies.append((np.ndarray.view(value, np.ndarray), value._notices))
        return copies[-1][0]

    result = function(*map_nested(plain, args), **map_nested(plain, kwargs))
    for source, notices in copies:
        result = map_nested(partial(as_copy, source=source, notices=notices), result)
    return result


def _forwarding(name: str) -> Callable[..., Any]:
    method = getattr(np.ndarray, name)

    def forward(self: ArrayCopy, *args: Any, **kwargs: Any) -> Any:
        if name in _CHANGING_METHODS:
            self._notices.copy_changed()
        result = _on_plain(method, (self, *args), kwargs)
        if name not in IN_PLACE_OPERATORS or result is NotImplemented:
            return result
        self._expect_assignment()
        return self

    return forward


_PUBLIC = {name for name in dir(np.ndarray) if name[0] != "_"} - {"resize", "setflags", "view"}
_SPECIAL = ["__getitem__", "__setitem__", "__copy__", "__deepcopy__", "__repr__"]
for _name in [*_PUBLIC, *_SPECIAL, *IN_PLACE_OPERATORS]:
    if callable(getattr(np.ndarray, _name, None)):
        setattr(ArrayCopy, _name, _forwarding(_name))
