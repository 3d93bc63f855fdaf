"""A step's batches as the flat bytes that a ring's parts take, with as little work as can be."""

from typing import Any

import numpy as np

from puffer_ext.store.ring.stacks import FLAT, Stack
from puffer_ext.store.rows import BYTE, NO_BYTES, RowType

# Up to here, copying a batch costs less than finding out whether it has to be copied.
_COPIED_BYTES = 4096

Step = tuple[np.ndarray, np.ndarray, Stack]


class Intake:
    """It serves one writer at a time, and what it returns is good until its next call."""

    def __init__(self, row: RowType, envs: int) -> None:
        self._row, self._shape = row, (envs, *row.shape)
        self._copies = 0 < envs * row.size <= _COPIED_BYTES
        if self._copies:
            self._batches = np.empty((2, *self._shape), row.dtype)
            self._both = self._batches.reshape(-1).view(BYTE)
            self._first = self._both[: envs * row.size]
        self._last_layouts: Any = None
        self._last_order: Stack | None = None

    def flatten(self, first: Any, second: Any) -> Step | None:
        """The bytes of one or two batches, and how their channels are interleaved. None if they
        have to be cast or rearranged first.
        """
        if self._copies:
            self._batches[0] = first
            if second is None:
                return self._first, NO_BYTES, FLAT
            self._batches[1] = second
            return self._both, NO_BYTES, FLAT
        other = first if second is None else second
        if not (type(first) is type(other) is np.ndarray):
            return None
        layouts = first.shape, first.strides, first.dtype, other.shape, other.strides, other.dtype
        if layouts != self._last_layouts:
            order = self._order_of(first) if layouts[:3] == layouts[3:] else None
            self._last_layouts, self._last_order = layouts, order
        if (order := self._last_order) is None:
            return None
        first, second = first.ravel("K"), NO_BYTES if second is None else second.ravel("K")
        if self._row.dtype is not BYTE:
            first, second = first.view(BYTE), second.view(BYTE)
        return first, second, order

    def _order_of(self, batch: np.ndarray) -> Stack | None:
        if not (batch.size and batch.shape == self._shape and batch.dtype == self._row.dtype):
            return None
        return FLAT if batch.flags.c_contiguous else self._row.interleaving(batch)
