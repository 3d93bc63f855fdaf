"""What the storages on a device share, and the one that holds rows as they are."""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch

from puffer_ext.codec.delta.workspace import aligned_empty
from puffer_ext.device.uploads import Uploader
from puffer_ext.store.pieces import blocks
from puffer_ext.store.protocol import Slots, consecutive, slots_of

MOVED_AT_ONCE_BYTES = 1 << 24


class DeviceStorage(ABC):
    """A `Storage` that also takes and gives tensors on its device."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size, self.device, self.uploader = size, device, Uploader(device)

    @property
    @abstractmethod
    def device_bytes(self) -> int: ...

    @property
    def held_bytes(self) -> int:
        return self.device_bytes + self.uploader.held_bytes

    @abstractmethod
    def scatter(self, slots: range, rows: torch.Tensor) -> None:
        """Copy contiguous (len(slots), size) bytes into consecutive slots."""

    @abstractmethod
    def gather(self, slots: torch.Tensor, paired: bool = False) -> torch.Tensor:
        """New (*slots.shape, size) bytes, with no wait. `paired` is as in `Ring.read`."""

    @abstractmethod
    def erase(self, slots: range) -> None: ...

    @abstractmethod
    def check(self) -> None: ...

    def pieces(self, count: int) -> list[slice]:
        """That many rows, cut so that no piece is a large temporary."""
        step = math.ceil(MOVED_AT_ONCE_BYTES / max(1, self.size))
        return list(blocks(count, step))

    def write(self, slots: Slots, rows: np.ndarray) -> None:
        for run, part in consecutive(slots, rows):
            for piece in self.pieces(len(run)):
                self.scatter(run[piece], self.uploader.send(part[piece]))

    def read(self, ids: np.ndarray, run: int = 1) -> np.ndarray:
        slots = slots_of(ids, run).ravel().astype(np.int64)
        out = aligned_empty(len(slots) * self.size).reshape(len(slots), self.size)
        for piece in self.pieces(len(slots)):
            torch.from_numpy(out[piece]).copy_(self.gather(self.uploader.send(slots[piece])))
        return out

    def pack(self, ids: np.ndarray, run: int = 1) -> None:
        return None


class DeviceRows(DeviceStorage):
    def __init__(self, slots: int, size: int, device: torch.device) -> None:
        super().__init__(size, device)
        self._rows = torch.zeros((slots, size), dtype=torch.uint8, device=device)

    @property
    def device_bytes(self) -> int:
        return self._rows.nbytes

    def scatter(self, slots: range, rows: torch.Tensor) -> None:
        self._rows[slots.start : slots.stop] = rows

    def gather(self, slots: torch.Tensor, paired: bool = False) -> torch.Tensor:
        return self._rows[slots]

    def erase(self, slots: range) -> None:
        self._rows[slots.start : slots.stop] = 0

    def check(self) -> None:
        assert self._rows.is_contiguous()
