"""Rows held as they are, and copied on as many threads as torch would use."""

from pathlib import Path

import numpy as np

from puffer_ext.codec.delta.records import Bytes
from puffer_ext.codec.delta.workspace import aligned_empty
from puffer_ext.codec.runtime import simd
from puffer_ext.codec.runtime.jit import BYTES, INPUT, INT, INTS, kernel
from puffer_ext.codec.runtime.teams import ALONE, TEAM, Team, team_for, teamwork
from puffer_ext.engines.base import Engine, Grid
from puffer_ext.engines.checks import Arrays, Json, checked_array
from puffer_ext.engines.encoding import DENSE, Encoding
from puffer_ext.engines.owned import Owned
from puffer_ext.engines.rows import Rows, RowType, as_matrix, in_planes
from puffer_ext.memory.limits import require_memory
from puffer_ext.memory.region import SparseFile, SparseRegion
from puffer_ext.memory.slots import Slots, compact


class DenseEngine(Engine):
    """For data that does not compress. Only the pages that have been written take memory."""

    def __init__(
        self, grid: Grid, row: RowType, encoding: Encoding = DENSE, folder: Path | None = None
    ) -> None:
        super().__init__(grid, row, encoding, folder)
        self._rows = (SparseFile if folder else SparseRegion)(np.uint8, (row.size,), folder)

    @property
    def held_bytes(self) -> int:
        return self._rows.held_bytes

    @property
    def disk_bytes(self) -> int:
        return self._rows.held_bytes if self._rows.is_file else 0

    def reserve(self, slots: Slots) -> None:
        self._rows.prepare(slots)

    def write(self, slots: Slots, rows: Rows, are_old: bool = False) -> None:
        if not isinstance(slots, range):
            self._rows.put_rows(slots, as_matrix(rows, len(slots)))
            return
        first, second, _ = in_planes(rows)
        self._rows.claim(slots)
        self._rows.put(slots.start * self.size, first)
        if len(second):
            self._rows.put(slots.start * self.size + len(first), second)

    def erase(self, slots: Slots) -> None:
        self._rows.erase(slots)

    def read(self, slots: np.ndarray, run: int = 1) -> np.ndarray:
        held, size, slots = self._rows, self.size, self.grid.spread(slots, run)
        out = aligned_empty(len(slots), size)
        team = team_for(out.size)
        if isinstance(held, SparseFile):  # skipped rows are read as ones past the top
            slots = np.where(held.were_skipped(slots), held.top, slots)
        if team is not ALONE or held.is_file:
            take_rows.unchecked(team, out.ravel(), held.array[: held.top].ravel(), slots, size)
        elif size:  # with no kernel, which a buffer of small observations thus never needs
            held.array[: held.top + 1].take(slots, 0, out, "clip")
        return out

    def check(self) -> None:
        assert not self._rows.array[self._rows.top :].any(), "a row was written without a claim"

    @classmethod
    def restore(
        cls,
        description: Json,
        arrays: Arrays,
        owned: Owned,
        grid: Grid,
        row: RowType,
        folder: Path | None,
    ) -> "DenseEngine":
        stored = checked_array(arrays, "rows", np.uint8, owned.count, row.size)
        engine = cls(grid, row, DENSE, folder)
        if not folder:
            require_memory(owned.count * row.size)
        engine._rows.reserve(owned.count + 1)
        for slots, rows in owned.paired_with(stored):
            engine._rows.put_rows(compact(slots), rows)
        return engine


@teamwork
def _take_some(
    start: int, stop: int, _: int, out: Bytes, source: Bytes, ids: np.ndarray, size: int
) -> int:
    for i in range(start, stop):
        if (ids[i] + 1) * size <= len(source):
            simd.copy(out, i * size, source, ids[i] * size, size)
        else:
            simd.fill_zeros(out, i * size, size)
    return 0


@kernel(TEAM, BYTES, INPUT, INTS, INT)
def take_rows(team: Team, out: Bytes, source: Bytes, ids: np.ndarray, size: int) -> None:
    """Those past the end of the source are zeros."""
    _take_some(team, len(ids), (out, source, ids, size))
