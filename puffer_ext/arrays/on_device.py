"""Indexing an array whose store is on a device. Tensors that are there stay there."""

from typing import Any

import torch

from puffer_ext.arrays.layout import Layout, is_everything
from puffer_ext.arrays.selection import select, write_block
from puffer_ext.device.uploads import on_host


def is_there(store: Any, index: Any) -> bool:
    parts = index if type(index) is tuple else (index,)
    return any(isinstance(part, torch.Tensor) and part.device == store.device for part in parts)


def read(array: Any, index: Any) -> torch.Tensor:
    """A `StoredArray` that is indexed by a tensor on its store's device gives a tensor there."""
    batch = whole_rows(array.store, array.layout, index)
    if batch is None:
        return torch.as_tensor(array[on_host(index)], device=array.store.device)
    return batch


def whole_rows(store: Any, layout: Layout, index: Any) -> torch.Tensor | None:
    """With no wait for the device. None for an index that only the host can take apart."""
    parts = index if type(index) is tuple else (index,)
    lead, within = parts[: len(layout.lead)], parts[len(layout.lead) :]
    whole = len(within) <= len(layout.item) and all(map(is_everything, within))
    if not (whole and lead and all(map(_takes_one_axis, lead))):
        return None
    # torch does the indexing, and so the checks, on coordinates that take almost no memory.
    axes = (torch.arange(size, device=store.device) for size in layout.lead)
    slots = layout.places([grid[lead] for grid in torch.meshgrid(*axes, indexing="ij")])
    return store.gather(slots).view(slots.shape + layout.item)


def write(store: Any, layout: Layout, index: Any, value: Any) -> bool:
    """False unless the value is a tensor, and the index names whole rows."""
    if not isinstance(value, torch.Tensor):
        return False
    slots, within, _ = select(layout, index)
    if within is None:
        write_block(store, slots, store.as_tensor(value, slots.shape + layout.item))
    return within is None


def _takes_one_axis(part: Any) -> bool:
    if isinstance(part, torch.Tensor):
        return part.dtype in (torch.int64, torch.int32)
    return type(part) is int or (type(part) is slice and (part.step or 1) > 0)
