"""Making NumPy's `shuffle` give what it gives on a dense array.

On anything but a true `ndarray` it runs `a[i], a[j] = a[j], a[i]`. With views that copies one row
over both, as the statement does in Python on a dense array too. So when compiled code overwrites
the row that it has just been given, and next assigns that very object, it gets the old values.
"""

import sys
from dis import opmap
from typing import Any
from weakref import ref

import numpy as np


class Swaps:
    _given: "tuple[int, ref[Any]] | None" = None  # the row that an integer gave last
    _overwritten: "tuple[ref[Any], np.ndarray] | None" = None  # such a row, and its old values

    def note(self, index: int, row: Any) -> None:
        if type(row) is np.ndarray:
            self._given = index, ref(row)
        elif type(row) is np.void or not isinstance(row, np.generic):
            self._given = index, ref(_holder(row))

    def value_for(self, index: Any, value: Any) -> Any:
        """Call this from `__setitem__` itself."""
        given, overwritten = self._given, self._overwritten
        self._given = self._overwritten = None
        if overwritten and overwritten[0]() is _holder(value) and _is_from_compiled_code():
            return overwritten[1]
        row = given[1]() if given and type(index) is int and index == given[0] else None
        if row is not None and _is_from_compiled_code():
            self._overwritten = ref(row), np.array(row)
        return value


def _holder(row: Any) -> Any:
    """A record is a view too, but has no weak references."""
    return row.base if type(row) is np.void and row.base is not None else row


def _is_from_compiled_code() -> bool:
    """Then the nearest line of Python is in the middle of a call, and not of an assignment."""
    frame = sys._getframe(2).f_back
    return frame is None or frame.f_code.co_code[frame.f_lasti] != opmap["STORE_SUBSCR"]
