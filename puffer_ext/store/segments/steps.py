"""How many steps each segment holds."""

import sys

import numpy as np


class StepCounts:
    """Blocks are handled as bytes: each NumPy call would add a tenth to a write of narrow rows."""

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
