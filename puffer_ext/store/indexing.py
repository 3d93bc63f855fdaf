"""The index forms that stores accept, and the base of every array stand-in."""

import operator
from typing import Any, NoReturn

import numpy as np


class StandIn:
    """Looks like an array to code that only indexes it."""

    shape: tuple[int, ...]
    dtype: Any  # NumPy's or torch's

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"Converting compressed observations of shape {self.shape} to an array would "
            "decompress all of them. Index the rows that you need."
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, dtype={self.dtype})"


def position(index: Any, size: int) -> int:
    """One index, counted from the start."""
    try:
        number = operator.index(index)
    except TypeError:
        raise IndexError(f"Expected one integer as the index, not {index!r}.") from None
    if not -size <= number < size:
        raise IndexError(f"Index {number} is out of range for an axis of size {size}.")
    return number % size


def positions(index: Any, size: int) -> np.ndarray:
    """Integers of any shape, or a slice with an end, as a new int64 array counted from 0."""
    if isinstance(index, slice) and index.stop is not None:
        return np.arange(*index.indices(size))
    array = np.asarray(index)
    if isinstance(index, tuple) or (array.dtype.kind not in "iu" and array.shape != (0,)):
        raise IndexError(
            f"Compressed observations cannot be indexed by {index!r}. Use an integer, an array of "
            "integers or a slice with an end."
        )
    picked = array.astype(np.int64)
    # Seen as unsigned, a negative index is too large, so one pass finds both kinds.
    if np.maximum.reduce(picked.view(np.uint64), None, initial=0) >= size:
        position(int(array.min()), size)
        position(int(array.max()), size)
        picked %= size
    return picked


def span(index: Any, size: int) -> tuple[int, int]:
    """The start and stop of an integer or a contiguous slice."""
    if not isinstance(index, slice):
        start = position(index, size)
        return start, start + 1
    start, stop, step = index.indices(size)
    if step != 1:
        raise IndexError(f"Rows are written in contiguous blocks; {index} has a step.")
    return start, max(start, stop)
