"""What `zeros` gives for a NumPy dtype.

Saved pickles call `restore` by module and name, so neither may change.
"""

import copy
from typing import Any

import numpy as np

from puffer_ext.arrays.shared import SharedRing
from puffer_ext.store import Stats, StoredArray
from puffer_ext.store.array.layout import Layout, position


class RingArray(StoredArray):
    def __init__(self, shared: SharedRing, layout: Layout) -> None:
        super().__init__(shared.ring, layout)
        self._shared, self._column = shared, shared.column_of(layout)

    def stats(self) -> Stats:
        """What is held. The two arrays of a pair give the same figures, which cover both."""
        return self._shared.stats()

    def __setitem__(self, index: Any, value: Any) -> None:
        is_step = type(index) is int or isinstance(index, np.integer)
        if is_step and self._column is not None and type(value) is np.ndarray:
            ring, step = self._shared.ring, self.shape[1:]
            if value.shape in (step, (1, *step)):
                row = position(index, ring.rows)
                return ring.write(row, self._column, value.reshape(ring.batch_shape))
        super().__setitem__(index, value)

    def rearranged(self, layout: Layout) -> "RingArray":
        return RingArray(self._shared, layout)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return restore, (self._shared, tuple(self.layout))

    def __copy__(self) -> "RingArray":
        return copy.deepcopy(self)  # NumPy's own has values of its own too


def restore(shared: SharedRing, layout: tuple[Any, ...]) -> RingArray:
    return RingArray(shared, Layout(*layout))
