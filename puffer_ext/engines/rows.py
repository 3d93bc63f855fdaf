"""Observations as rows of bytes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from puffer_ext.codec import Packed
from puffer_ext.codec.delta.chunks import DEST
from puffer_ext.codec.delta.records import LINE, MAX_WIDTH
from puffer_ext.codec.delta.workspace import aligned_empty
from puffer_ext.codec.narrowing.base import Narrowing
from puffer_ext.codec.planes import PLANAR, Interleaving, to_planes
from puffer_ext.errors import UsageError

# Batches are decoded in pieces of this size, so that a piece's compressed bytes stay in the cache.
_PIECE_BYTES = 1 << 24
BYTE = np.dtype(np.uint8)
NO_BYTES, NO_IDS = np.empty(0, BYTE), np.empty(0, np.int64)

# What an engine is given: the flat bytes of two blocks of observations, of which the second may be
# empty, and how their channels are interleaved. So obs and next_obs come in one call, with no copy.
Rows = tuple[np.ndarray, np.ndarray, Interleaving]


class RowType:
    """The shape and dtype of one observation."""

    def __init__(self, shape: Sequence[int], dtype: DTypeLike) -> None:
        self.shape = tuple(int(size) for size in shape)
        self.dtype = np.dtype(dtype)
        if self.dtype.hasobject or not self.dtype.itemsize or self.dtype.shape:
            raise UsageError(f"Observations of dtype {self.dtype} cannot be stored. Use numbers.")
        self.size = math.prod(self.shape) * self.dtype.itemsize
        if min(self.shape, default=0) < 0:
            raise UsageError(f"The shape {self.shape} has a negative size. Use sizes of 0 or more.")
        if self.size > MAX_WIDTH:
            raise UsageError(
                f"An observation of shape {self.shape} takes {self.size:,} bytes. "
                f"Use observations of at most {MAX_WIDTH:,} bytes."
            )
        pixels, channels = math.prod(self.shape[1:]), math.prod(self.shape[:1])
        self._channels_last = Interleaving(pixels, channels, self.dtype.itemsize)

    def under(self, narrowing: Narrowing | None) -> "RowType":
        """That of the rows which an engine holds."""
        return RowType(self.shape, narrowing.narrow) if narrowing else self

    def rows(self, values: Sequence[Any], count: int) -> Rows:
        """One or two values of `count` observations in all, each cast and broadcast as NumPy would
        assign it. They are copied only if they must be.
        """
        shape = (count // len(values), *self.shape)
        first, order = self._flat(values[0], shape)
        if len(values) == 1:
            return first, NO_BYTES, order
        second, other = self._flat(values[1], shape)
        if order is other:
            return first, second, order
        return to_planes(first, order), to_planes(second, other), PLANAR

    def _flat(self, value: Any, shape: tuple[int, ...]) -> tuple[np.ndarray, Interleaving]:
        if not (type(value) is np.ndarray and value.shape == shape and value.dtype == self.dtype):
            given, value = value, np.empty(shape, self.dtype)
            value[...] = given
        order = PLANAR
        # Images that a view made channel-first, which NumPy would copy far more slowly.
        is_strided = len(shape) == 4 and not value.flags.c_contiguous
        if is_strided and (last := value.transpose(0, 2, 3, 1)).flags.c_contiguous:
            value, order = last, self._channels_last
        return value.ravel() if self.dtype is BYTE else value.ravel().view(BYTE), order


def in_planes(rows: Rows) -> Rows:
    first, second, order = rows
    if order.pixels == 1:
        return rows
    return to_planes(first, order), to_planes(second, order), PLANAR


def narrowed(rows: Rows, narrowing: Narrowing | None) -> Rows | None:
    """None if they do not fit."""
    if narrowing is None:
        return rows
    first, second, order = rows if narrowing.takes(rows[2]) else in_planes(rows)
    if (small := narrowing.narrowed(first, order)) is None:
        return None
    if (other := narrowing.narrowed(second, order) if len(second) else second) is None:
        return None
    if order.pixels > 1:
        order = order._replace(cell=narrowing.narrow.itemsize)
    return small, other, order


def as_matrix(rows: Rows, count: int) -> np.ndarray:
    """(count, size) bytes."""
    first, second, _ = in_planes(rows)
    both = np.concatenate([first, second]) if len(second) else first
    return both.reshape(count, len(both) // max(1, count))


def to_code(rows: Rows, size: int, own: Interleaving) -> Rows:
    """The rows as a writer takes them, which undoes one interleaving: theirs, or else its `own`."""
    if size < LINE:
        return padded(as_matrix(rows, (len(rows[0]) + len(rows[1])) // size)), NO_BYTES, PLANAR
    return rows if own.pixels == 1 else (*in_planes(rows)[:2], own)


def padded(rows: np.ndarray) -> np.ndarray:
    """(count, size) bytes as one flat array, with short rows padded to the codec's least width."""
    if rows.shape[1] < LINE:
        wide = np.zeros((len(rows), LINE), np.uint8)
        wide[:, : rows.shape[1]] = rows
        rows = wide
    return rows.ravel()


def trimmed(rows: np.ndarray, size: int) -> np.ndarray:
    """Rows of `size` bytes without that padding."""
    if rows.shape[1] == size:
        return rows
    narrow = aligned_empty(len(rows), size)
    narrow[...] = rows[:, :size]
    return narrow


def decode_batch(
    pack: Callable[[int, int], Packed], items: int, rows: int, size: int, lanes: int = 1
) -> np.ndarray:
    """(lanes * items * rows, size) bytes, lane after lane.

    `pack(start, stop)` gives the chunks of those items of every lane, also lane after lane.
    """
    width = max(size, LINE)
    out = aligned_empty(lanes * items * rows, width)

    step = max(1, _PIECE_BYTES // max(1, lanes * rows * width))
    for start in range(0, items, step):
        stop = min(start + step, items)
        packed = pack(start, stop)
        if lanes > 1 and stop - start < items:
            dest, lane_rows = packed.jobs[:, DEST], (stop - start) * rows
            dest += dest // lane_rows * (items * rows - lane_rows)
        packed.decode(out[start * rows :].ravel())
    return trimmed(out, size)


def require_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int | np.integer) or size < 1:
            raise UsageError(f"{name} is {size!r}. Use a whole number of at least 1.")
