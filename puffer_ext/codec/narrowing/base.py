"""What casts and value tables have in common."""

from abc import ABC, abstractmethod

import numpy as np

from puffer_ext.codec.delta.workspace import aligned_empty
from puffer_ext.codec.planes import Interleaving


class Narrowing(ABC):
    """Turns rows of `wide` numbers into as many `narrow` ones, and back. Zeros stay zeros, so that
    an engine's blank slots read as they should.
    """

    name: str  # as files have it

    def __init__(self, wide: np.dtype, narrow: np.dtype) -> None:
        self.wide, self.narrow = wide, narrow

    @property
    def held_bytes(self) -> int:
        return 0

    @abstractmethod
    def narrowed(self, data: np.ndarray, order: Interleaving) -> np.ndarray | None:
        """The flat bytes of whole rows, or None unless they widen to the very same bits."""

    def widened(self, rows: np.ndarray) -> np.ndarray:
        """New, aligned bytes for (count, size) bytes."""
        out = aligned_empty(len(rows), rows.shape[1] // self.narrow.itemsize * self.wide.itemsize)
        self._widen(rows.ravel(), out.ravel())
        return out

    @abstractmethod
    def _widen(self, data: np.ndarray, out: np.ndarray) -> None: ...

    def takes(self, order: Interleaving) -> bool:
        """Whether `narrowed` takes rows that are interleaved in that way."""
        return True

    def covers(self, other: "Narrowing | None") -> bool:
        """Whether it is sure to take all the rows that the other does."""
        return other is self

    def copy(self) -> "Narrowing":
        """For another store."""
        return self


def aligned_view(data: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Bytes as numbers that a kernel may read."""
    numbers = data.view(dtype)
    return numbers if numbers.flags.aligned else numbers.copy()
