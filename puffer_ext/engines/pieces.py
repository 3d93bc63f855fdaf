"""Arrays that are too large to hold a second time, and so are made or read a piece at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np

PIECE_BYTES = 1 << 21
BLOCK_ROWS = 1 << 15  # of a table, whose checks take some hundred bytes a row


class Sliceable(Protocol):
    """A NumPy array, or one in a file."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


@dataclass(frozen=True)
class Pieces:
    """An array whose rows `make` yields in order."""

    shape: tuple[int, ...]
    dtype: np.dtype
    make: Callable[[], Iterable[np.ndarray]]


def pieces_of(array: Sliceable | Pieces) -> Iterable[np.ndarray]:
    if isinstance(array, Pieces):
        return array.make()
    if not array.shape:
        return [np.asarray(array)]
    return (array[rows] for rows in row_blocks(array))


def whole(array: Sliceable | Pieces) -> np.ndarray:
    if not array.shape:
        return np.asarray(array)
    out, at = np.empty(array.shape, array.dtype), 0
    for piece in pieces_of(array):
        out[at : at + len(piece)] = piece
        at += len(piece)
    return out


def blocks(count: int, step: int | None = None) -> Iterator[slice]:
    step = step or BLOCK_ROWS
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def rows_a_piece(row_bytes: int) -> int:
    return max(1, PIECE_BYTES // row_bytes) if row_bytes else 1 << 62


def row_blocks(array: Sliceable, count: int | None = None) -> Iterator[slice]:
    """All of its rows, or the first `count`, a piece at a time."""
    step = rows_a_piece(math.prod(array.shape[1:]) * array.dtype.itemsize)
    return blocks(array.shape[0] if count is None else count, step)


def runs_of(sizes: np.ndarray) -> Iterator[slice]:
    """Cut strings of those sizes into runs of about a piece each."""
    cuts = np.flatnonzero(np.diff(np.cumsum(sizes, dtype=np.int64) // PIECE_BYTES)) + 1
    return (slice(*ends) for ends in pairwise([0, *cuts.tolist(), len(sizes)]) if len(sizes))


def sizes_and_runs(
    count: int, sizes_of: Callable[[slice], np.ndarray]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The ids and the sizes of a table's strings, in order and in runs of about a piece."""
    for block in blocks(count):
        sizes = sizes_of(block).astype(np.int64)
        ids = np.arange(block.start, block.stop, dtype=np.int64)
        yield from ((ids[run], sizes[run]) for run in runs_of(sizes))
