"""A rollout held as it is, with each segment in one piece."""

from pathlib import Path

import numpy as np

from puffer_ext.codec.delta import records
from puffer_ext.codec.delta.records import LINE, Bytes
from puffer_ext.codec.delta.workspace import aligned_empty
from puffer_ext.codec.runtime.jit import BYTES, INPUT, INT, kernel
from puffer_ext.codec.runtime.teams import TEAM, Team, team_for, teamwork
from puffer_ext.engines.base import Grid
from puffer_ext.engines.dense import take_rows
from puffer_ext.engines.encoding import Encoding
from puffer_ext.engines.rows import RowType
from puffer_ext.engines.segments.steps import SteppedEngine
from puffer_ext.memory.limits import require_memory
from puffer_ext.memory.region import Region
from puffer_ext.memory.slots import Slots


class DenseSegmentsEngine(SteppedEngine):
    """It takes all its memory at once. Steps that a segment has not reached may hold old bytes."""

    def __init__(
        self, grid: Grid, row: RowType, encoding: Encoding, folder: Path | None = None
    ) -> None:
        require_memory(grid.slots * row.size)
        super().__init__(grid, row, encoding)
        region = Region(np.uint8)
        region.reserve(grid.slots * row.size)
        region.prefer_huge_pages()
        self._bytes = region.array[: grid.slots * row.size]

    @property
    def held_bytes(self) -> int:
        return len(self._bytes)

    def reserve(self, slots: Slots) -> None:
        return

    def _write_step(self, first: int, count: int, step: int, rows: Bytes) -> bool:
        is_next = self.steps.all_are(first, first + count, step)
        if not (is_next or self.steps.all_are(first, first + count, self.grid.steps)):
            return False
        size, stride = self.size, self.grid.steps * self.size
        team = team_for(count * max(size, LINE))  # however narrow, a row costs a cache line
        _scatter.unchecked(
            team, self._bytes, first * stride + step * size, stride, rows, count, size
        )
        if is_next:
            self.steps.set(first, first + count, step + 1)
        return True

    def _rewrite(self, ids: np.ndarray, counts: np.ndarray, segments: np.ndarray) -> None:
        self._bytes.reshape(self.grid.envs, *segments.shape[1:])[ids] = segments
        self.steps.array[ids] = counts

    def read(self, slots: np.ndarray, run: int = 1) -> np.ndarray:
        horizon, size = self.grid.steps, self.size
        out = aligned_empty(slots.size * run, size)
        if run == horizon and self.steps.all_are(0, self.grid.envs, horizon):
            places, size = slots.ravel(), run * size
        else:  # the steps that have not been reached are read as ones past the end
            steps, ids = np.divmod(self.grid.spread(slots, run), self.grid.envs)
            places = np.where(steps < self.steps.array[ids], ids * horizon + steps, self.grid.slots)
        take_rows.unchecked(team_for(out.size), out.ravel(), self._bytes, places, size)
        return out

    def check(self) -> None:
        assert self.steps.array.max() <= self.grid.steps


@teamwork
def _scatter_rows(
    start: int, stop: int, _: int, out: Bytes, first: int, stride: int, rows: Bytes, size: int
) -> int:
    ahead = stride * (1 + 512 // max(size, LINE))
    for i in range(start, stop):
        to = first + i * stride
        records.copy_row(out, to, rows, i * size, size, to + ahead)
    return 0


@kernel(TEAM, BYTES, INT, INT, INPUT, INT, INT)
def _scatter(
    team: Team, out: Bytes, first: int, stride: int, rows: Bytes, count: int, size: int
) -> None:
    _scatter_rows(team, count, (out, first, stride, rows, size))
