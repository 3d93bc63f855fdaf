"""A store on a device that holds float32 images as uint8 wherever that loses nothing."""

import copy
from typing import Any

import numpy as np
import torch

from puffer_ext.codec.narrowing.casts import casts_for
from puffer_ext.device import streams
from puffer_ext.device.storage.store import DeviceStore, TensorStore
from puffer_ext.engines.rows import in_planes, narrowed
from puffer_ext.memory.slots import Slots, as_array, compact
from puffer_ext.store.base import Store, holding
from puffer_ext.store.order import Order
from puffer_ext.store.stats import Stats, make_stats, sum_stats


class NarrowedDeviceStore(TensorStore):
    """Each write goes to `narrow` if all its values are whole numbers up to 255, else to `wide`.

    A write of a tensor waits for the device, to learn which it is.
    """

    def __init__(self, narrow: DeviceStore, wide: DeviceStore) -> None:
        super().__init__(wide.steps, wide.envs, wide.shape, wide.dtype, wide.method, wide.columns)
        self.narrow, self.wide, self.device = narrow, wide, wide.device
        self._is_wide: np.ndarray | None = None  # for each slot, from the first that did not fit

    def successor(self) -> "NarrowedDeviceStore":
        store = NarrowedDeviceStore(self.narrow.successor(), self.wide.successor())
        store.notices = self.notices
        return store

    def twin(self, order: Order) -> Store:
        def make() -> Store:
            twin = NarrowedDeviceStore(self.narrow.twin(order), self.wide.twin(order))  # type: ignore[arg-type]
            twin.order, twin.notices, twin._is_wide = order, self.notices, copy.copy(self._is_wide)
            return twin

        return holding([self], make)

    @property
    def filled(self) -> int:
        self.settle()
        return max(self.narrow.filled, self.wide.filled)

    def _write(self, slots: Slots, values: tuple[Any, ...]) -> None:
        if not len(slots):
            return
        self._require_no_capture()
        count, numbers = len(slots) // len(values), as_array(slots)
        smalls = [self._narrowed(value, count) for value in values]
        fits = all(small is not None for small in smalls)
        if self._is_wide is None and not fits:
            self._is_wide = np.zeros(self.grid.slots, bool)
        target, other = (self.narrow, self.wide) if fits else (self.wide, self.narrow)
        target.write(slots, *(smalls if fits else values))
        if self._is_wide is not None:
            moved = numbers[self._is_wide[numbers] == fits]
            self._is_wide[numbers] = not fits
            # Zeros take almost no memory.
            if len(moved := moved[moved < other.filled * self.columns * self.envs]):
                other.write(compact(moved), 0)

    def _narrowed(self, value: Any, count: int) -> Any:
        if not isinstance(value, torch.Tensor):
            rows = narrowed(self.row_type.rows([value], count), casts_for(self.dtype)["uint8"])
            return rows and in_planes(rows)[0].reshape(count, *self.shape)
        floats = self.as_tensor(value, (count, *self.shape)).contiguous()
        small = floats.to(torch.uint8)
        is_same = torch.equal(small.float().view(torch.int32), floats.view(torch.int32))
        return small if is_same else None

    def gather_stored(self, slots: np.ndarray | torch.Tensor, paired: bool) -> torch.Tensor:
        return self._lock.read(self._gather, slots, paired)

    def _gather(self, slots: Any, paired: bool) -> torch.Tensor:
        if streams.is_capturing(self.device):
            # A later write may move a row to the other store. Each row is zeros in one of the two.
            both = self.narrow.gather(slots, paired).float(), self.wide.gather(slots, paired)
            return (both[0].view(torch.int32) | both[1].view(torch.int32)).view(torch.float32)
        if self._is_wide is not None and isinstance(slots, torch.Tensor):
            slots = slots.numpy(force=True)
        own = None if self._is_wide is None else self._is_wide[slots]
        if own is None or not own.any():
            return self.narrow.gather(slots, paired).float()
        batch = self.wide.gather(slots, paired)
        if not own.all():
            batch[~own] = self.narrow.gather(slots[~own]).float()
        return batch

    def read_stored(self, slots: np.ndarray, paired: bool = False) -> np.ndarray:
        return self.gather_stored(slots, paired).numpy(force=True)

    def stats(self) -> Stats:
        self.settle()
        both = sum_stats([self.narrow.stats(), self.wide.stats()])
        slots = self.filled * self.columns * self.envs
        return make_stats(
            slots * self.row_type.size,
            both["host_bytes"] + (0 if self._is_wide is None else slots),
            both["peak_bytes"],
            both["codec_seconds"],
            both["device_bytes"],
        )

    def check(self) -> None:
        self.narrow.check()
        self.wide.check()
