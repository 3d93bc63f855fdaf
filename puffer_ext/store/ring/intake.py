"""A step's batches on their way to a ring's parts, with as little work as can be."""

from typing import Any

import numpy as np

from puffer_ext.codec.planes import PLANAR, Interleaving
from puffer_ext.store.rows import BYTE, NO_BYTES, RowType

# Up to here, copying a batch costs less than a call into the storage.
_SMALL_BYTES = 4096
_MOST_WAITING, _MOST_WAITING_BYTES, _MOST_WAITING_SHARE = 128, 1 << 16, 1 / 100

Step = tuple[np.ndarray, np.ndarray, Interleaving]


class Backlog:
    """Small consecutive batches, from number `start` on, that wait to be stored in one call.

    The ring stores them before it does anything else, so nobody can tell that they waited.
    """

    __slots__ = "batches", "count", "most", "room", "start"

    def __init__(self, batch_bytes: int, lap: int) -> None:
        self.start = self.count = self.room = self.most = 0
        self.batches = NO_BYTES  # it has memory only while there is room
        if 0 < batch_bytes <= _SMALL_BYTES:
            fitting = min(_MOST_WAITING_BYTES // batch_bytes, int(lap * _MOST_WAITING_SHARE))
            self.most = min(fitting, _MOST_WAITING)


class Intake:
    """It serves one writer at a time."""

    def __init__(self, row: RowType, envs: int) -> None:
        self._row, self._shape = row, (envs, *row.shape)
        self._last_layouts: Any = None
        self._last_order: Interleaving | None = None

    def flatten(self, first: Any, second: Any) -> Step | None:
        """The bytes of one or two batches, and how their channels are interleaved. None if they
        have to be cast or rearranged first.
        """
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

    def _order_of(self, batch: np.ndarray) -> Interleaving | None:
        if not (batch.size and batch.shape == self._shape and batch.dtype == self._row.dtype):
            return None
        return PLANAR if batch.flags.c_contiguous else self._row.interleaving(batch)
