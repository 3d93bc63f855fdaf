"""Writing and reading a key together with its twin, although TorchRL goes through them one by one.

Frames are shared only if obs and next_obs are written step by step, and decode faster together.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
from torch import Tensor

from puffer_ext.arrays.transfer import TensorRows
from puffer_ext.memory.slots import as_array

_Halves = dict["PairedRows", tuple[np.ndarray, Tensor]]
# While TorchRL is at it: the blocks that wait to be written, and those that were read ahead.
_waiting: ContextVar[tuple[_Halves, _Halves] | None] = ContextVar("waiting", default=None)


@contextmanager
def in_pairs() -> Iterator[None]:
    unwritten: _Halves = {}
    token = _waiting.set((unwritten, {}))
    try:
        yield
    finally:
        _waiting.reset(token)
        for rows, (slots, block) in unwritten.items():
            rows.write(slots, block)


class PairedRows(TensorRows):
    def read(self, slots: np.ndarray) -> Tensor:
        if (waiting := _waiting.get()) is None or self.store.columns == 1 or not slots.size:
            return super().read(slots)
        kept, envs = waiting[1].pop(self, None), self.store.envs
        if not (kept and np.array_equal(kept[0], slots.ravel())):
            column = slots.item(0) // envs % 2
            both = np.add.outer([-column * envs, (1 - column) * envs], slots.ravel())
            halves = [*zip(both, self.read_pair(both), strict=True)]
            kept, waiting[1][self] = halves[column], halves[1 - column]
        return kept[1].view(slots.shape + self.store.shape)

    def write(self, slots: range | np.ndarray, *blocks: Tensor) -> None:
        if (waiting := _waiting.get()) is None or self.store.columns == 1:
            return super().write(slots, *blocks)
        own = as_array(slots)
        halves = [(own, blocks[0].reshape(own.shape + self.store.shape))]
        if (other := waiting[0].pop(self, None)) is not None:
            first, second = sorted([other, *halves], key=lambda half: half[0].max(initial=0))
            if np.array_equal(first[0] + self.store.envs, second[0]):
                return super().write(first[0], first[1], second[1])
            super().write(*other)
        waiting[0][self] = halves[0]
