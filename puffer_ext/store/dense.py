"""Rows held as they are, and copied on as many threads as torch would use."""

import numpy as np

from puffer_ext.codec.delta import records
from puffer_ext.codec.delta.records import LINE, Bytes
from puffer_ext.codec.delta.workspace import aligned_empty
from puffer_ext.codec.runtime import simd
from puffer_ext.codec.runtime.jit import BYTES, INPUT, INPUT_ROWS, INT, INTS, kernel
from puffer_ext.codec.runtime.teams import ALONE, TEAM, Team, team_for, teamwork
from puffer_ext.store.memory.region import SparseRegion
from puffer_ext.store.protocol import Slots, consecutive, slots_of


class DenseRows:
    """The `Storage` for data that does not compress. It takes `claimed` slots from the start."""

    def __init__(self, size: int, claimed: int = 0) -> None:
        self.rows, self._size, self._claimed = SparseRegion(np.uint8, (size,)), size, claimed
        if claimed:
            self.rows.claim(0, claimed)
            self.rows.prefer_huge_pages()

    @property
    def held_bytes(self) -> int:
        return self.rows.held_bytes

    def write(self, slots: Slots, rows: np.ndarray) -> None:
        if isinstance(slots, range) and slots and slots[-1] < self._claimed:
            # A row costs a cache line, however narrow it is.
            size, team = self._size, team_for(len(slots) * max(self._size, LINE))
            _scatter(team, self.rows.array.ravel(), slots.start * size, slots.step * size, rows)
            return
        for run, part in consecutive(slots, rows):
            self.rows.claim(run.start, run.stop)
            self.rows.array[run.start : run.stop] = part

    def erase(self, slots: range) -> None:
        self._claimed = min(self._claimed, slots.start)
        self.rows.erase(slots.start, slots.stop)

    def read(self, ids: np.ndarray, run: int = 1) -> np.ndarray:
        ids, array, top, size = ids.ravel(), self.rows.array, self.rows.top, self._size
        if not len(ids) or ids.max() < top // run:
            runs = array[: top - top % run].reshape(top // run, run * size)
            return _taken(runs, ids).reshape(len(ids) * run, size)
        slots = slots_of(ids, run)
        out = _taken(array, np.minimum(slots, len(array) - 1))
        out[slots >= top] = 0
        return out

    def pack(self, ids: np.ndarray, run: int = 1) -> None:
        return None

    def check(self) -> None:
        assert not self.rows.array[self.rows.top :].any(), "a row was written without a claim"


def _taken(source: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """`source[ids]`, for rows of bytes and ids that are in range."""
    size = source.shape[1]
    out = aligned_empty(len(ids) * size)
    shaped, team = out.reshape(len(ids), size), team_for(len(out))
    if team is not ALONE:
        _take(team, out, source.reshape(-1), ids, size)
    elif len(out):  # so a buffer of small observations needs no kernel at all
        source.take(ids, axis=0, out=shaped, mode="clip")
    return shaped


@teamwork
def _take_items(
    start: int, stop: int, _: int, out: Bytes, source: Bytes, ids: np.ndarray, size: int
) -> int:
    for i in range(start, stop):
        simd.copy(out, i * size, source, ids[i] * size, size)
    return 0


@kernel(TEAM, BYTES, INPUT, INTS, INT)
def _take(team: Team, out: Bytes, source: Bytes, ids: np.ndarray, size: int) -> None:
    _take_items(team, len(ids), (out, source, ids, size))


@teamwork
def _scatter_rows(
    start: int, stop: int, _: int, out: Bytes, first: int, stride: int, rows: np.ndarray
) -> int:
    size = rows.shape[1]
    ahead = stride * (1 + 512 // max(size, LINE))
    for i in range(start, stop):
        to = first + i * stride
        records.copy_row(out, to, rows, i * size, size, to + ahead)
    return 0


@kernel(TEAM, BYTES, INT, INT, INPUT_ROWS)
def _scatter(team: Team, out: Bytes, first: int, stride: int, rows: np.ndarray) -> None:
    _scatter_rows(team, len(rows), (out, first, stride, rows))
