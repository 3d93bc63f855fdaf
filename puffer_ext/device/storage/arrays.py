"""A device ring's arrays. They are NumPy's, but for tensors on that device, which stay there."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from puffer_ext.store import StoredArray
from puffer_ext.store.array.layout import Layout, is_everything
from puffer_ext.store.array.selection import last_writes, select
from puffer_ext.store.ring.base import Column

if TYPE_CHECKING:
    from puffer_ext.device.storage.ring import TensorRing


class DeviceArray(StoredArray):
    store: "TensorRing"

    def __getitem__(self, index: Any) -> Any:
        parts, ring, layout = index if type(index) is tuple else (index,), self.store, self.layout
        if not any(isinstance(part, torch.Tensor) and part.device == ring.device for part in parts):
            return super().__getitem__(index)
        lead, within = parts[: len(layout.lead)], parts[len(layout.lead) :]
        whole = len(within) <= len(layout.item) and all(map(is_everything, within))
        if not (whole and all(map(_takes_one_axis, lead))):
            return torch.as_tensor(super().__getitem__(_on_host(parts)), device=ring.device)
        # torch does the indexing, and so the checks, on coordinates that take almost no memory.
        axes = (torch.arange(size, device=ring.device) for size in layout.lead)
        slots = layout.places([grid[lead] for grid in torch.meshgrid(*axes, indexing="ij")])
        return ring.gather(slots).view(slots.shape + layout.item)

    def __setitem__(self, index: Any, value: Any) -> None:
        ring, index = self.store, _on_host(index)
        if not isinstance(value, torch.Tensor):
            super().__setitem__(index, value)
            return
        slots, within, _ = select(self.layout, index)
        if within is not None:
            super().__setitem__(index, value.numpy(force=True))
            return
        rows = ring.as_rows(value, slots.shape + self.layout.item)
        distinct, last = last_writes(slots)
        if not np.array_equal(distinct, slots.ravel()):
            rows = rows[torch.from_numpy(last)]
        ring.assign(distinct, rows)

    def rearranged(self, layout: Layout) -> "DeviceArray":
        return DeviceArray(self.store, layout)


class DeviceColumn(Column, DeviceArray):
    store: "TensorRing"


def _takes_one_axis(part: Any) -> bool:
    if isinstance(part, torch.Tensor):
        return part.dtype in (torch.int64, torch.int32)
    return type(part) is int or (type(part) is slice and (part.step or 1) > 0)


def _on_host(index: Any) -> Any:
    if type(index) is tuple:
        return tuple(map(_on_host, index))
    return index.numpy(force=True) if isinstance(index, torch.Tensor) else index
