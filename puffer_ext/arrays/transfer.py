"""Moving a ring's rows to and from tensors on one device.

Saved pickles call `restore` by module and name, so neither may change.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from puffer_ext.arrays.shared import SharedRing
from puffer_ext.device import TensorReader, on_device
from puffer_ext.device.storage.ring import TensorRing
from puffer_ext.device.uploads import torch_dtype
from puffer_ext.files.rings import dump_rings, load_rings
from puffer_ext.store import Ring, Stats, sum_stats
from puffer_ext.store.array.selection import last_writes

_AT_ONCE_BYTES = 1 << 22
_STORING_DEVICES = ("cuda",)

_Waiting = dict["TensorRows", tuple[np.ndarray, Tensor]]
_unwritten: ContextVar[_Waiting | None] = ContextVar("unwritten", default=None)
_read_ahead: ContextVar[_Waiting | None] = ContextVar("read_ahead", default=None)


@contextmanager
def writing_pairs() -> Iterator[None]:
    """A write to a pair waits for its twin's, as frames are shared only in the order of time."""
    waiting: _Waiting = {}
    token = _unwritten.set(waiting)
    try:
        yield
    finally:
        _unwritten.reset(token)
        for rows, (slots, block) in waiting.items():
            rows.write(slots, block)


@contextmanager
def reading_pairs() -> Iterator[None]:
    """A read of a pair decodes its twin's rows too, which takes less than doing so apart."""
    token = _read_ahead.set({})
    try:
        yield
    finally:
        _read_ahead.reset(token)


class TensorRows(SharedRing):
    """`like` is an empty tensor of the dtype and device, so `torch.load` can map that device."""

    def __init__(self, ring: Ring, like: Tensor, folder: Path | None = None) -> None:
        stays_on_host = folder or ring.method.stage or like.device.type not in _STORING_DEVICES
        super().__init__(ring if stays_on_host else on_device(ring, like.device))
        self.like, self.folder, self._reader = like, folder, TensorReader()
        self._held_as, self._device = torch_dtype(ring.dtype), like.device

    def read(self, slots: np.ndarray) -> Tensor:
        """(len(slots), *obs), for slots of one column."""
        ring, ahead = self.ring, _read_ahead.get()
        if ahead is None or ring.columns == 1 or not len(slots):
            return self._reader.read(ring, slots, self._device).view(self.like.dtype)
        if (kept := ahead.pop(self, None)) and np.array_equal(kept[0], slots):
            return kept[1].view(self.like.dtype)
        column = slots.item(0) // ring.envs % 2
        both = np.add.outer([-column * ring.envs, (1 - column) * ring.envs], slots)
        blocks = self._reader.read_pair(ring, both, self._device)
        ahead[self] = both[1 - column], blocks[1 - column]
        return blocks[column].view(self.like.dtype)

    def write_step(self, row: int, column: int, block: Tensor) -> None:
        """`block` is (envs, *obs), of the right dtype."""
        ring = self.ring
        if _unwritten.get() is None or ring.columns == 1:
            ring.write(row, column, self._for_ring(block))
        else:
            start = (row * ring.columns + column) * ring.envs
            self.write(np.arange(start, start + ring.envs, dtype=np.int64), block)

    def write(self, slots: np.ndarray, block: Tensor) -> None:
        """`block` has the shape of `slots` in front, and the right dtype. A slot's last wins."""
        waiting = _unwritten.get() if self.ring.columns == 2 else None
        if waiting is None:
            self._write(slots[None], [block[None]])
        elif (first := waiting.pop(self, None)) is None:
            waiting[self] = slots, block
        elif first[0].shape == slots.shape and (abs(first[0] - slots) == self.ring.envs).all():
            self._write(np.stack([first[0], slots]), [first[1][None], block[None]])
        else:
            self._write(first[0][None], [first[1][None]])
            waiting[self] = slots, block

    def _write(self, slots: np.ndarray, blocks: list[Tensor]) -> None:
        """One block for each of `slots`, all of them in ascending order and a part at a time."""
        ring, (distinct, last) = self.ring, last_writes(slots)
        batches = max(1, _AT_ONCE_BYTES // max(1, 2 * ring.envs * ring.row_type.size))
        step, sources = 2 * ring.envs * batches, [self._for_ring(block) for block in blocks]
        for at in range(0, len(distinct), step):
            numbers, *places = np.unravel_index(last[at : at + step], slots.shape)
            rows = self._new_rows(len(numbers))
            for number, source in enumerate(sources):
                own = np.flatnonzero(numbers == number)
                picked = source[(np.zeros_like(own), *(axis[own] for axis in places))]
                rows[own] = picked.reshape(len(own), *ring.shape)
            if isinstance(ring, TensorRing):
                ring.assign(distinct[at : at + step], ring.as_rows(rows, rows.shape))
            else:
                ring.assign(distinct[at : at + step], ring.row_type.rows(rows, len(rows)))

    def _for_ring(self, block: Tensor) -> Any:
        block = block.detach().resolve_conj().resolve_neg().view(self._held_as)
        ring = self.ring
        return block.to(ring.device) if isinstance(ring, TensorRing) else block.numpy(force=True)

    def _new_rows(self, count: int) -> Any:
        ring = self.ring
        if isinstance(ring, TensorRing):
            return torch.empty((count, *ring.shape), dtype=self._held_as, device=ring.device)
        return np.empty((count, *ring.shape), ring.dtype)

    def stats(self) -> Stats:
        return sum_stats([self.ring.stats(), self._reader.stats()])

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (dump_rings([self.ring], self.folder), self.like)


def restore(payload: Any, like: Tensor, folder: Path | None = None) -> TensorRows:
    return TensorRows(load_rings(payload, folder)[0], like, folder)


def held_as(dtype: torch.dtype) -> np.dtype:
    """NumPy's type, or for one that it lacks, such as bfloat16, integers of the same size."""
    try:
        return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    except TypeError:
        return np.dtype(f"i{dtype.itemsize}")
