"""The slots that one part of a store owns, a block at a time."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from puffer_ext.engines import pieces
from puffer_ext.engines.pieces import Pieces, Sliceable, blocks

Wanted = Callable[[np.ndarray], np.ndarray] | None
"""Marks the slots to load, if not all. The others may stay zeros."""


class Owned:
    def __init__(
        self, owners: np.ndarray, number: int, run: int = 1, wanted: Wanted = None
    ) -> None:
        """`owners` has the number of a part for each `run` of slots."""
        self.wanted = wanted
        self._owners, self._number, self._run = owners, number, run
        self.count = run * sum(
            int(np.count_nonzero(owners[at] == number)) for at in blocks(len(owners))
        )

    def blocks(self, row_bytes: int) -> Iterator[np.ndarray]:
        """Ascending slots, few enough at a time for that many bytes each."""
        most = min(pieces.BLOCK_ROWS, pieces.rows_a_piece(row_bytes))
        for at in blocks(len(self._owners), max(1, pieces.BLOCK_ROWS // self._run)):
            runs = np.flatnonzero(self._owners[at] == self._number).astype(np.int64) + at.start
            slots = np.add.outer(runs * self._run, np.arange(self._run, dtype=np.int64)).ravel()
            yield from (slots[part] for part in blocks(len(slots), most))

    def exported(self, read: Callable[[np.ndarray], np.ndarray], dtype: type, *item: int) -> Pieces:
        """The array that has a row for each slot, which `read` gives."""
        row_bytes = math.prod(item) * np.dtype(dtype).itemsize
        return Pieces(
            (self.count, *item), np.dtype(dtype), lambda: map(read, self.blocks(row_bytes))
        )

    def paired_with(self, array: Sliceable) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The slots and their rows of such an array."""
        at = 0
        for slots in self.blocks(math.prod(array.shape[1:]) * array.dtype.itemsize):
            kept = self.wanted(slots) if self.wanted else slice(None)
            if len(slots[kept]):
                yield slots[kept], np.ascontiguousarray(array[at : at + len(slots)][kept])
            at += len(slots)
