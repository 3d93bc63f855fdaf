"""Rows held as they are, and copied on as many threads as torch would use."""

from pathlib import Path

import numpy as np

from puffer_ext.codec.delta import records
from puffer_ext.codec.delta.records import LINE, Bytes
from puffer_ext.codec.delta.workspace import aligned_empty
from puffer_ext.codec.planes import Interleaving
from puffer_ext.codec.runtime import simd
from puffer_ext.codec.runtime.jit import BYTES, INPUT, INPUT_ROWS, INT, INTS, kernel
from puffer_ext.codec.runtime.teams import ALONE, TEAM, Team, team_for, teamwork
from puffer_ext.store.memory.limits import require_memory
from puffer_ext.store.memory.region import SparseFile, SparseRegion
from puffer_ext.store.policy import DENSE
from puffer_ext.store.protocol import Slots, slots_of
from puffer_ext.store.stacks import FLAT


class DenseRows:
    """The `Storage` for data that does not compress. It takes `claimed` slots from the start."""

    encoding, stack = DENSE, FLAT
    is_hollow = False

    def __init__(self, size: int, claimed: int = 0, folder: Path | None = None) -> None:
        self.size, self._claimed = size, claimed
        self.rows = (
            SparseFile(np.uint8, (size,), folder) if folder else SparseRegion(np.uint8, (size,))
        )
        if claimed:
            require_memory(claimed * size)
            self.rows.claim(0, claimed)
            self.rows.prefer_huge_pages()

    @property
    def held_bytes(self) -> int:
        return self.rows.held_bytes

    @property
    def disk_bytes(self) -> int:
        return self.rows.held_bytes if self.rows.is_file else 0

    def release(self, pages: int) -> None:
        """It has no free pages: `erase` gives them back."""

    def write(self, slots: Slots, rows: np.ndarray) -> None:
        if isinstance(slots, range) and slots and slots[-1] < self._claimed:
            size = self.size
            team = team_for(len(rows) * max(size, LINE))  # however narrow, a row costs a cache line
            place = self.rows.array.ravel(), slots.start * size, slots.step * size
            _scatter.unchecked(team, *place, np.ascontiguousarray(rows))
            return
        self.rows.put_rows(slots, rows)

    def add(self, slot: int, first: np.ndarray, second: np.ndarray, order: Interleaving) -> bool:
        """Write the flat bytes of two batches, unless `order` interleaves their channels."""
        if order.pixels > 1:
            return False
        rows, at = self.rows, slot * self.size
        rows.claim(slot, slot + (len(first) + len(second)) // self.size)
        rows.put(at, first)
        if len(second):
            rows.put(at + len(first), second)
        return True

    def reserve(self, slots: range) -> None:
        """Make sure of the memory to write those slots."""
        self.rows.prepare(slots.start, slots.stop)

    def erase(self, slots: range) -> None:
        self._claimed = min(self._claimed, slots.start)
        self.rows.erase(slots.start, slots.stop)

    def read(self, ids: np.ndarray, run: int = 1) -> np.ndarray:
        array, top, size = self.rows.array, self.rows.top, self.size
        team = team_for(ids.size * run * size)
        out = aligned_empty(ids.size * run * size)
        rows = out.reshape(ids.size * run, size)
        if isinstance(self.rows, SparseFile):  # skipped rows are read as ones past the top
            ids, run = slots_of(ids, run), 1
            ids = np.where(self.rows.were_skipped(ids), top, ids)
        if team is not ALONE or run > 1 or self.rows.is_file:
            ids = ids.ravel().astype(np.int64, copy=False)
            _take.unchecked(team, out, array[:top].ravel(), ids, run * size)
        elif len(out):  # with no kernel, which a buffer of small observations thus never needs
            array[: top + 1].take(ids.ravel(), 0, rows, "clip")
        return rows

    def pack(self, ids: np.ndarray, run: int = 1) -> None:
        return None

    def check(self) -> None:
        assert not self.rows.array[self.rows.top :].any(), "a row was written without a claim"


@teamwork
def _take_items(
    start: int, stop: int, _: int, out: Bytes, source: Bytes, ids: np.ndarray, size: int
) -> int:
    for i in range(start, stop):
        held = max(0, min(size, len(source) - ids[i] * size))
        if held:
            simd.copy(out, i * size, source, ids[i] * size, held)
        if held < size:
            simd.fill_zeros(out, i * size + held, size - held)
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
