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
from puffer_ext.codec.planes import Interleaving, to_planes
from puffer_ext.errors import UsageError

# Batches are decoded in parts of this size, so that a part's compressed bytes stay in the cache.
_PART_BYTES = 1 << 24
BYTE = np.dtype(np.uint8)
NO_BYTES = np.empty(0, BYTE)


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

    def rows(self, value: Any, count: int) -> np.ndarray:
        """`count` observations as (count, size) bytes, cast and broadcast as NumPy would assign."""
        shape = (count, *self.shape)
        if not (type(value) is np.ndarray and value.shape == shape and value.dtype == self.dtype):
            given, value = value, np.empty(shape, self.dtype)
            value[...] = given
        if value.flags.c_contiguous:
            return np.ndarray((count, self.size), BYTE, value)
        # NumPy would copy a transposed view far more slowly.
        order = self.interleaving(value)
        rows = value.ravel("K" if order else "C").view(BYTE).reshape(count, self.size)
        return to_planes(rows, order) if order else rows

    def interleaving(self, batch: np.ndarray) -> Interleaving | None:
        """For images that a view made channel-first: how their channels lie in memory."""
        if batch.ndim == 4 and batch.transpose(0, 2, 3, 1).flags.c_contiguous:
            return self._channels_last
        return None

    def from_bytes(self, data: np.ndarray, leading: tuple[int, ...]) -> np.ndarray:
        return np.ndarray(leading + self.shape, self.dtype, data)


def widened(rows: np.ndarray) -> np.ndarray:
    """(count, size) bytes as one flat array, with narrow rows padded to the codec's least width."""
    if rows.shape[1] < LINE:
        padded = np.zeros((len(rows), LINE), np.uint8)
        padded[:, : rows.shape[1]] = rows
        rows = padded
    return rows.ravel()


def decode_batch(
    pack: Callable[[int, int], Packed], items: int, rows: int, size: int, lanes: int = 1
) -> np.ndarray:
    """(lanes * items, rows, size) bytes, lane after lane.

    `pack(start, stop)` gives the chunks of those items of every lane, also lane after lane.
    """
    width = max(size, LINE)
    out = aligned_empty(lanes * items * rows * width)

    step = max(1, _PART_BYTES // max(1, lanes * rows * width))
    for start in range(0, items, step):
        stop = min(start + step, items)
        packed = pack(start, stop)
        if lanes > 1 and stop - start < items:
            dest, lane_rows = packed.jobs[:, DEST], (stop - start) * rows
            dest += dest // lane_rows * (items * rows - lane_rows)
        packed.decode(out[start * rows * width :])
    decoded = out.reshape(lanes * items, rows, width)
    if width == size:
        return decoded
    narrow = aligned_empty(len(decoded) * rows * size).reshape(len(decoded), rows, size)
    narrow[...] = decoded[..., :size]
    return narrow


def require_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int | np.integer) or size < 1:
            raise UsageError(f"{name} is {size!r}. Use a whole number of at least 1.")
