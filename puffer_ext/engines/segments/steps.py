"""What the two engines of a rollout share. A segment is all the steps of one env."""

import sys
from abc import abstractmethod

import numpy as np

from puffer_ext.codec.delta.records import Bytes
from puffer_ext.engines.base import Engine, Grid
from puffer_ext.engines.encoding import Encoding
from puffer_ext.engines.pieces import blocks
from puffer_ext.engines.rows import Rows, RowType, as_matrix, in_planes
from puffer_ext.memory.slots import Slots, as_array

AT_ONCE_BYTES = 1 << 24


class SteppedEngine(Engine):
    """Adding the next step to a block of segments is fast. Any other write codes them again."""

    def __init__(self, grid: Grid, row: RowType, encoding: Encoding) -> None:
        super().__init__(grid, row, encoding)
        self.steps = StepCounts(grid.envs, grid.steps)

    def clear(self) -> None:
        """Make every slot zeros, and keep the memory for the next rollout."""
        self.steps.array[:] = 0

    def write(self, slots: Slots, rows: Rows, are_old: bool = False) -> None:
        envs, count = self.grid.envs, len(slots)
        if isinstance(slots, range) and count and not len(rows[1]):
            step, first = divmod(slots.start, envs)
            if first + count <= envs and self._write_step(first, count, step, in_planes(rows)[0]):
                return
        matrix, horizon = as_matrix(rows, count), self.grid.steps
        steps, owners = np.divmod(as_array(slots), envs)
        every = np.unique(owners)
        for block in blocks(len(every), 1 + AT_ONCE_BYTES // max(1, horizon * self.size)):
            ids = every[block]
            own = np.flatnonzero((owners >= ids[0]) & (owners <= ids[-1]))
            places, counts = ids.searchsorted(owners[own]), self.steps.array[ids].astype(np.int64)
            segments = self.read(ids, horizon).reshape(len(ids), horizon, self.size)
            segments[places, steps[own]] = matrix[own]
            np.maximum.at(counts, places, steps[own] + 1)
            self._rewrite(ids, counts, segments)

    @abstractmethod
    def _write_step(self, first: int, count: int, step: int, rows: Bytes) -> bool:
        """Write that step of `count` segments and count it in `steps`, if there is a quick way."""

    @abstractmethod
    def _rewrite(self, ids: np.ndarray, counts: np.ndarray, segments: np.ndarray) -> None:
        """Replace those segments by so many steps each of (len(ids), horizon, size) bytes."""


class StepCounts:
    """How many steps each segment has reached.

    Blocks are handled as bytes: each NumPy call would add a tenth to a write of narrow rows.
    """

    def __init__(self, segments: int, horizon: int) -> None:
        self._dtype = np.min_scalar_type(horizon)
        self._size = self._dtype.itemsize
        self._bytes = bytearray(segments * self._size)

    @property
    def array(self) -> np.ndarray:
        return np.frombuffer(self._bytes, self._dtype)

    def all_are(self, first: int, stop: int, steps: int) -> bool:
        expected = steps.to_bytes(self._size, sys.byteorder) * (stop - first)
        return self._bytes.startswith(expected, first * self._size)

    def set(self, first: int, stop: int, steps: int) -> None:
        counts = steps.to_bytes(self._size, sys.byteorder) * (stop - first)
        self._bytes[first * self._size : stop * self._size] = counts
