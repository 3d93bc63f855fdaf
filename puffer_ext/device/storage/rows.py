"""What the engines on a device share, and the one that holds rows as they are."""

import math
from abc import abstractmethod
from collections.abc import Iterator

import numpy as np
import torch

from puffer_ext.codec.delta.workspace import aligned_empty
from puffer_ext.device.uploads import Uploader
from puffer_ext.engines.base import Engine, Grid
from puffer_ext.engines.encoding import Encoding
from puffer_ext.engines.pieces import blocks
from puffer_ext.engines.rows import Rows, RowType, as_matrix
from puffer_ext.memory.slots import Slots, runs

MOVED_AT_ONCE_BYTES = 1 << 24


class DeviceEngine(Engine):
    """An engine that also takes and gives tensors on its device."""

    def __init__(self, grid: Grid, row: RowType, encoding: Encoding, device: torch.device) -> None:
        super().__init__(grid, row, encoding)
        self.device, self.uploader = device, Uploader(device)
        self._spare = torch.empty((0, row.size), dtype=torch.uint8, device=device)

    def tensors(self) -> Iterator[torch.Tensor]:
        """All that it keeps on the device."""
        yield self._spare

    @property
    def device_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    @property
    def held_bytes(self) -> int:
        return self.device_bytes + self.uploader.held_bytes

    @abstractmethod
    def scatter(self, slots: range, rows: torch.Tensor) -> None:
        """Copy contiguous (len(slots), size) bytes into consecutive slots."""

    @abstractmethod
    def gather(self, slots: torch.Tensor, paired: bool = False) -> torch.Tensor:
        """New (*slots.shape, size) bytes, with no wait. `paired` is as in `Store.read`."""

    def reserve(self, slots: Slots) -> None:
        """After this, the writes to those slots allocate nothing that they could not do without."""
        if len(self._spare) < len(slots):
            self._spare = self.new_rows(len(slots))

    def new_rows(self, count: int) -> torch.Tensor:
        """Room for the rows of one write, which is good until the next."""
        if count <= len(self._spare):
            return self._spare[:count]
        return self._spare.new_empty((count, self.size))

    def pieces(self, count: int) -> list[slice]:
        """That many rows, cut so that no piece is a large temporary."""
        step = math.ceil(MOVED_AT_ONCE_BYTES / max(1, self.size))
        return list(blocks(count, step))

    def write(self, slots: Slots, rows: Rows, are_old: bool = False) -> None:
        matrix = as_matrix(rows, len(slots))
        for run, places in runs(slots):
            for piece in self.pieces(len(run)):
                sent = self.new_rows(len(run[piece]))
                self.uploader.send_into(sent.view(-1), matrix[places][piece])
                self.scatter(run[piece], sent)

    def read(self, slots: np.ndarray, run: int = 1) -> np.ndarray:
        slots = self.grid.spread(slots, run).astype(np.int64)
        out = aligned_empty(len(slots), self.size)
        for piece in self.pieces(len(slots)):
            torch.from_numpy(out[piece]).copy_(self.gather(self.uploader.send(slots[piece])))
        return out


class DeviceRows(DeviceEngine):
    def __init__(self, grid: Grid, row: RowType, encoding: Encoding, device: torch.device) -> None:
        super().__init__(grid, row, encoding, device)
        self._rows = torch.zeros((grid.slots, row.size), dtype=torch.uint8, device=device)

    def tensors(self) -> Iterator[torch.Tensor]:
        yield from (*super().tensors(), self._rows)

    def scatter(self, slots: range, rows: torch.Tensor) -> None:
        self._rows[slots.start : slots.stop] = rows

    def gather(self, slots: torch.Tensor, paired: bool = False) -> torch.Tensor:
        return self._rows[slots]

    def check(self) -> None:
        assert self._rows.is_contiguous()
