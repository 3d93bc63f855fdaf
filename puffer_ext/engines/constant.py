"""One row in every slot, as `fill_` leaves them. It takes no time or memory for each slot."""

from pathlib import Path

import numpy as np

from puffer_ext.codec.delta.workspace import aligned_empty
from puffer_ext.engines.base import Grid, ReadOnlyEngine
from puffer_ext.engines.checks import Arrays, Exported, Json, checked_array
from puffer_ext.engines.encoding import DENSE
from puffer_ext.engines.owned import Owned
from puffer_ext.engines.pieces import whole
from puffer_ext.engines.rows import RowType


class ConstantEngine(ReadOnlyEngine):
    def __init__(self, grid: Grid, row: RowType, value: np.ndarray) -> None:
        super().__init__(grid, row, DENSE)
        self.value = value

    @property
    def held_bytes(self) -> int:
        return self.size

    def read(self, slots: np.ndarray, run: int = 1) -> np.ndarray:
        out = aligned_empty(slots.size * run, self.size)
        out[:] = self.value
        return out

    def check(self) -> None:
        assert self.value.shape == (self.size,)

    def export(self, owned: Owned) -> tuple[Json, Exported]:
        return {"layout": "constant"}, {"row": self.value}

    @classmethod
    def restore(
        cls,
        description: Json,
        arrays: Arrays,
        owned: Owned,
        grid: Grid,
        row: RowType,
        folder: Path | None,
    ) -> "ConstantEngine":
        return cls(grid, row, whole(checked_array(arrays, "row", np.uint8, row.size)))
