"""A ring whose bytes live on a device, and moving rings there and back."""

import math
from abc import abstractmethod
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from puffer_ext.codec import clock
from puffer_ext.device.storage import self_test
from puffer_ext.device.storage.arrays import DeviceColumn
from puffer_ext.device.storage.log import TileLog
from puffer_ext.device.storage.rows import MOVED_AT_ONCE_BYTES, DeviceRows, DeviceStorage
from puffer_ext.device.uploads import resolved, torch_dtype
from puffer_ext.errors import UsageError
from puffer_ext.store import FrameRing, Stats
from puffer_ext.store.array.layout import position
from puffer_ext.store.checks import Exported, Json
from puffer_ext.store.protocol import Slots, consecutive
from puffer_ext.store.ring.base import Ring, holding
from puffer_ext.store.ring.narrowed import NarrowedRing
from puffer_ext.store.stacks import FLAT, Stack, find_stack, possible_stacks
from puffer_ext.store.stats import make_stats

# A narrower row's index and header would take much of what coding saves.
_LEAST_CODED_BYTES = 256
# A stack is looked for in so many first batches, since finding it means coding them again.
_LAST_LOOK = 4096


def on_device(ring: Ring, device: torch.device) -> Ring:
    """A copy of the ring on that device. If the kernels fail there, it warns and gives the ring."""
    if isinstance(ring, TensorRing):
        return ring
    if isinstance(ring, NarrowedRing):
        narrow, wide = on_device(ring.narrow, device), on_device(ring.wide, device)
        both_moved = isinstance(narrow, DeviceRing) and isinstance(wide, DeviceRing)
        return NarrowedDeviceRing(narrow, wide, ring.is_wide) if both_moved else ring
    if ring.method.stage:
        raise UsageError(f"{ring.method} cannot be stored on a device. Use 'auto' or 'delta'.")
    if not self_test.passes(device, ring.row_type.size, FLAT if _is_coded(ring) else None):
        return ring
    return _copy(ring, DeviceRing(ring, device))


def _is_coded(ring: Ring) -> bool:
    least = {"auto": _LEAST_CODED_BYTES, "delta": 1, "none": math.inf}[ring.method.name]
    return ring.row_type.size >= least


def _copy(source: Ring, target: Ring) -> Ring:
    row_slots = source.columns * source.envs
    step = row_slots * (1 + MOVED_AT_ONCE_BYTES // max(1, row_slots * source.row_type.size))
    stop = source.filled * row_slots
    for at in range(0, stop, step):
        slots = range(at, min(at + step, stop))
        rows = source.read(np.arange(slots.start, slots.stop, dtype=np.int64))
        target.assign(slots, source.row_type.rows(rows, len(slots)))
    return target


class TensorRing(Ring):
    """A ring on a device. It takes NumPy arrays or tensors, and gives either."""

    device: torch.device

    @abstractmethod
    def gather(self, slots: np.ndarray | torch.Tensor, paired: bool = False) -> torch.Tensor:
        """`read` as a tensor, for slots that are in range."""

    def column(self, index: int) -> DeviceColumn:
        return DeviceColumn(self, position(index, self.columns))

    def takes(self, batch: Any) -> bool:
        return (type(batch) is np.ndarray or isinstance(batch, torch.Tensor)) and (
            batch.shape == self.batch_shape
        )

    def as_rows(self, value: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        """Rows of bytes on the device, cast and broadcast to that shape as torch would assign."""
        dtype, block = torch_dtype(self.dtype), value.detach()
        if not (block.shape == shape and block.dtype == dtype and block.device == self.device):
            block = torch.empty(shape, dtype=dtype, device=self.device)
            block[...] = value.detach()
        flat = block.resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)
        return flat.view(len(flat) // max(1, self.row_type.size), self.row_type.size)

    def _rows(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self.as_rows(value, self.batch_shape)
        return super()._rows(value)


class DeviceRing(TensorRing):
    """`on_device` makes one."""

    def __init__(self, like: Ring, device: torch.device, stack: Stack = FLAT) -> None:
        """An empty ring with the sizes and method of another."""
        super().__init__(like.rows, like.envs, like.shape, like.dtype, like.method, like.columns)
        self.device = resolved(device)
        self._stack, self._storage = stack, self._new_storage(stack)
        self._filled_slots = self._batches = self._peak = 0
        stackable = _is_coded(self) and possible_stacks(self.shape, self.row_type.size)
        self._next_look = 2 if stackable and stack == FLAT else math.inf

    def _new_storage(self, stack: Stack) -> DeviceStorage:
        slots, size = self.rows * self.columns * self.envs, self.row_type.size
        if _is_coded(self):
            return TileLog(slots, self.envs, size, stack, self.device)
        return DeviceRows(slots, size, self.device)

    def successor(self) -> "DeviceRing":
        ring = DeviceRing(self, self.device, self._stack)
        ring._batches, ring._next_look = self._batches, self._next_look
        ring._peak, ring._seconds, ring.notices = self._peak, self._seconds, self.notices
        return ring

    @property
    def filled(self) -> int:
        return -(-self._filled_slots // (self.columns * self.envs))

    def write_pair(self, row: int, obs: Any, next_obs: Any) -> None:
        start, both = 2 * position(row, self.rows) * self.envs, [*map(self._rows, (obs, next_obs))]
        if type(both[0]) is type(both[1]) is np.ndarray:  # one upload and one launch
            self.assign(range(start, start + 2 * self.envs), np.concatenate(both))
            return
        self.assign(range(start, start + self.envs), both[0])
        self.assign(range(start + self.envs, start + 2 * self.envs), both[1])

    def assign(self, slots: Slots, rows: Any) -> None:
        if len(slots) and self.row_type.size:
            self._lock.write(self._assign, slots, rows)

    def _assign(self, slots: Slots, rows: Any) -> None:
        began, storage = clock(), self._storage
        self._filled_slots = max(self._filled_slots, int(slots[-1]) + 1)
        for run, part in consecutive(slots, rows):
            (storage.scatter if isinstance(part, torch.Tensor) else storage.write)(run, part)
        self._batches += len(slots) // self.envs
        self._peak = max(self._peak, storage.held_bytes)
        if self._batches >= self._next_look:
            self._look_for_stack(int(slots[-1]) // self.envs)
        self._seconds += clock() - began

    def _look_for_stack(self, batch: int) -> None:
        """The host reads three observations of one env, ever more rarely."""
        self._next_look = self._batches * 3 // 2 + 1 if self._batches < _LAST_LOOK else math.inf
        batches = np.arange(max(0, batch - 2), batch + 1, dtype=np.int64)
        rows = self._storage.read(batches * self.envs + self._batches % self.envs)
        found = (find_stack(self.shape, *pair) for pair in pairwise(rows))
        stack = next(filter(None, found), None)
        if stack and self_test.passes(self.device, self.row_type.size, stack):
            old, new = self._storage, self._new_storage(stack)
            for piece in old.pieces(self._filled_slots):
                slots = torch.arange(piece.start, piece.stop, device=self.device)
                new.scatter(range(piece.start, piece.stop), old.gather(slots))
            self._peak = max(self._peak, old.held_bytes + new.held_bytes)
            self._stack, self._storage, self._next_look = stack, new, math.inf

    def gather(self, slots: np.ndarray | torch.Tensor, paired: bool = False) -> torch.Tensor:
        """`read` as a tensor, without waiting for the device."""
        began = clock()
        rows = self._lock.read(self._gather, slots, paired)
        self._seconds += clock() - began
        return rows.view(-1).view(torch_dtype(self.dtype)).view((*slots.shape, *self.shape))

    def _gather(self, slots: Any, paired: bool) -> torch.Tensor:
        if not isinstance(slots, torch.Tensor):
            slots = self._storage.uploader.send(slots.astype(np.int64, copy=False))
        return self._storage.gather(slots, paired)

    def read(self, slots: np.ndarray, paired: bool = False) -> np.ndarray:
        rows = self._lock.read(lambda: self._storage.read(slots))
        return self.row_type.from_bytes(rows, slots.shape)

    def stats(self) -> Stats:
        held, device = self._lock.read(
            lambda: (self._storage.held_bytes, self._storage.device_bytes)
        )
        raw = self.filled * self.columns * self.envs * self.row_type.size
        return make_stats(raw, held - device, self._peak, self._seconds, device)

    def check(self) -> None:
        self._lock.read(lambda: self._storage.check())

    def export(self) -> tuple[Json, Exported]:
        """Export a copy made on the host, so that it loads on any machine."""
        host = FrameRing(self.rows, self.envs, self.shape, self.dtype, self.method, self.columns)
        self._lock.read(_copy, self, host)
        return holding([host], host.export)  # nobody else can write to it


class NarrowedDeviceRing(TensorRing, NarrowedRing):
    """Each write of a tensor waits for the device, to learn whether its values fit in bytes."""

    narrow: DeviceRing

    def __init__(self, narrow: Ring, wide: Ring, is_wide: np.ndarray | None = None) -> None:
        super().__init__(narrow, wide, is_wide)
        self.device = self.narrow.device

    def _narrowed(self, rows: Any) -> Any:
        if not isinstance(rows, torch.Tensor):
            return super()._narrowed(rows)
        small = rows.view(torch.float32).to(torch.uint8)
        return (
            small if torch.equal(small.float().view(torch.int32), rows.view(torch.int32)) else None
        )

    def gather(self, slots: np.ndarray | torch.Tensor, paired: bool = False) -> torch.Tensor:
        if self.is_wide is not None and isinstance(slots, torch.Tensor):
            slots = slots.numpy(force=True)
        return self.merged(slots, paired, DeviceRing.gather, torch.Tensor.float)
