"""Moving a store's rows to and from tensors on one device.

Saved pickles call `restore` by module and name, so neither may change.
"""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from puffer_ext.arrays.layout import Layout
from puffer_ext.arrays.selection import write_block
from puffer_ext.arrays.shared import Levels, Shared, loaded
from puffer_ext.device import TensorReader, on_device
from puffer_ext.device.uploads import torch_dtype
from puffer_ext.forking import cached_property
from puffer_ext.store import Stats, Store, sum_stats

_STORING_DEVICES = ("cuda",)
_ON_HOST = TensorReader("host")


class TensorRows(Shared):
    """`like` is an empty tensor of the dtype and device, so `torch.load` can map that device."""

    stale_flag: Any = None  # once it has been sent to another process

    def __init__(self, store: Store, like: Tensor, has_views: bool = True) -> None:
        super().__init__(store, has_views)
        self.like, self.dtype, self.device = like, like.dtype, like.device
        self._held_as = torch_dtype(store.dtype)
        self._reader = _ON_HOST if store.is_read_only else TensorReader()
        self.can_lend = like.is_cpu and not (store.is_read_only or store.device)

    def with_store(self, store: Store) -> "TensorRows":
        return self if store is self.store else TensorRows(store, self.like)

    def as_lent(self, loan: np.ndarray, layout: Layout) -> Tensor:
        """Rows on loan as a tensor that autograd treats as a view of a dense one."""
        with torch.inference_mode(False), torch.no_grad(), torch._C._DisableFuncTorch():
            tensor = self._counter(layout).detach()
            tensor.data = self.typed(torch.from_numpy(loan))
            # torch refuses to write a value that needs a gradient to a view that was made so.
            return tensor.view_as(tensor)

    def count_write(self, layout: Layout) -> None:
        """So that `backward` refuses a loan that has changed since it was used."""
        torch.autograd.graph.increment_version(self._counter(layout))

    def _counter(self, layout: Layout) -> Tensor:
        """An empty tensor, whose count of changes the loans of that array's column share."""
        column = layout.offset // self.store.envs % self.store.columns
        return self._counters[column]

    @cached_property
    def _counters(self) -> list[Tensor]:
        with torch.inference_mode(False):
            return [self.like.new_empty(0) for _ in range(self.store.columns)]

    def read(self, slots: np.ndarray) -> Tensor:
        """(*slots.shape, *obs)"""
        return self.typed(self._reader.read(self.current_store(), slots, self.device))

    def read_pair(self, slots: np.ndarray) -> list[Tensor]:
        """The batches in (2, count) slots, obs above next_obs."""
        return [*map(self.typed, self._reader.read_pair(self.store, slots, self.device))]

    def read_segments(self, layout: Layout, index: Any) -> Tensor | None:
        """The whole segments that an index picks, for rows that have any."""
        return None

    def write(self, slots: range | np.ndarray, *blocks: Tensor) -> None:
        """Blocks of the right dtype, with the shape of `slots` in front, one for each column.

        A range takes only one.
        """
        if isinstance(slots, range):
            rows, shape = self._for_store(blocks[0]), (len(slots), *self.store.shape)
            self.store.write(slots, rows if rows.shape == shape else rows.reshape(shape))
        else:
            write_block(self.store, slots, *map(self._for_store, blocks))
        if self.stepping:
            self.stepping.note(slots)

    def typed(self, batch: Tensor) -> Tensor:
        return batch if self.dtype is self._held_as else batch.view(self.dtype)

    def _for_store(self, block: Tensor) -> Any:
        if self.dtype is not self._held_as:
            block = block.detach().resolve_neg().view(self._held_as)
        return block.detach() if self.store.device else block.numpy(force=True)

    def stats(self) -> Stats:
        return sum_stats([self.store.stats(), self._reader.stats()])

    def __reduce__(self) -> tuple[Any, ...]:
        call = restore, (self.payload(), self.like, None, self._sealed_order())
        is_episode_with_views = self.has_views and self.store.is_read_only
        return (*call, {"has_views": True}) if is_episode_with_views else call


def placed(store: Store, device: torch.device) -> Store:
    """The store, or its copy on a device that can hold it."""
    stays_on_host = store.folder or store.method.stage or device.type not in _STORING_DEVICES
    return store if stays_on_host else on_device(store, device, narrows=True)


def rows_for(store: Store, like: Tensor) -> TensorRows:
    """An episode stays on the host, and its reads are guarded copies."""
    if store.is_read_only:
        return TensorRows(store, _shared_like(like.dtype, like.device), has_views=False)
    return TensorRows(placed(store, like.device), like)


@cache
def _shared_like(dtype: torch.dtype, device: torch.device) -> Tensor:
    """One of its own would be a quarter of what a short episode takes."""
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=device)


def restore(
    payload: Any, like: Tensor, folder: Path | None = None, levels: Levels = None
) -> TensorRows:
    rows = rows_for(loaded(payload, folder, levels), like)
    rows.has_order = levels is not None
    return rows


def as_held(tensor: Tensor) -> np.ndarray:
    """Its values on the host, in the dtype that `held_as` names."""
    if type(tensor) is not Tensor:  # a copy of a compressed one needs no loan
        tensor = tensor.clone()
    dense = tensor.detach().resolve_conj().resolve_neg()
    return np.asarray(dense.view(torch_dtype(held_as(dense.dtype))).numpy(force=True))


def held_as(dtype: torch.dtype) -> np.dtype:
    """NumPy's type, or for one that it lacks, such as bfloat16, integers of the same size."""
    try:
        return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    except TypeError:
        return np.dtype(f"i{dtype.itemsize}")
