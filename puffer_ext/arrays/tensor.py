"""What `zeros` gives for a torch dtype.

Saved pickles call `restore` by module and name, so neither may change.
"""

import copy
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from puffer_ext.arrays.shared import empty_ring, layouts_of
from puffer_ext.arrays.transfer import TensorRows, held_as
from puffer_ext.atomic import StrPath
from puffer_ext.device.tensor import StoredTensor, dense_of
from puffer_ext.store import Stats
from puffer_ext.store.array.copies import mark_assigned
from puffer_ext.store.array.layout import Layout, Shape
from puffer_ext.store.array.selection import Selection, require_room


class RingTensor(StoredTensor):
    """Integers and slices on its leading axes give true views, which decode nothing until they are
    used, and which write through.
    """

    _rows: TensorRows

    @classmethod
    def of(cls, rows: TensorRows, layout: Layout, blank: Tensor | None = None) -> "RingTensor":
        if blank is None:
            blank = torch.empty(layout.shape, dtype=rows.like.dtype, device="meta")
        tensor = cls.over(rows.ring, layout, blank, rows.like.device, _nothing_waits)
        tensor._rows = rows
        return tensor

    def stats(self) -> Stats:
        """What is held. The two tensors of a pair give the same figures, which cover both."""
        return self._rows.stats()

    def __getitem__(self, index: Any) -> Tensor:
        view = self._sliced(index)
        return super().__getitem__(index) if view is None else self._view(view, self._blank[index])

    def __setitem__(self, index: Any, value: Any) -> None:
        mark_assigned(value)
        view = self._sliced(index)
        if isinstance(value, RingTensor) and (value._rows, value._layout) == (self._rows, view):
            return None  # the end of `rows[i] += 1`, which has been stored
        value, rows = dense_of(value), self._rows
        if type(value) in (int, float, bool):
            number, value = value, rows.like.new_empty(())
            value[...] = number
        elif view is not None and isinstance(value, Tensor):  # torch casts only into a view
            value = value.to(rows.like.dtype)
        if isinstance(value, Tensor) and value.dtype == rows.like.dtype:
            if view is not None and value.shape == view.shape and (step := rows.step_of(view)):
                return rows.write_step(*step, value.reshape(rows.ring.batch_shape))
            slots, within, _ = self._select(index)
            block = None
            with suppress(RuntimeError):  # the general way takes it, or raises torch's own error
                block = value.expand(slots.shape + self._layout.item) if within is None else None
            if block is not None:
                return rows.write(slots, block)
        super().__setitem__(index, value)

    def copy_(self, other: Any, non_blocking: bool = False) -> "RingTensor":
        self[...] = other
        return self

    def fill_(self, value: Any) -> "RingTensor":
        return self.copy_(value)

    def zero_(self) -> "RingTensor":
        return self.copy_(0)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function is torch._foreach_copy_:  # as TensorDict copies. It need not decode the target.
            return [target.copy_(source) for target, source in zip(*args[:2], strict=True)]
        return super().__torch_function__(function, types, args, kwargs)

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        is_step = len(self._layout.lead) < 2 and self._blank.numel() < 1 << 24
        return repr(self._dense()) if is_step else super().__repr__()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A view of only some rows becomes a dense tensor."""
        if not self._rows.is_whole(self._layout):
            return super().__reduce_ex__(protocol)
        return restore, (self._rows, tuple(self._layout), self._blank.stride())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self._rows.is_whole(self._layout):
            return self._dense()
        return RingTensor.of(copy.deepcopy(self._rows, memo), self._layout, self._blank)

    def _sliced(self, index: Any) -> Layout | None:
        if type(index) is Tensor and index.ndim:  # a batch
            return None
        parts = index if type(index) is tuple else (index,)
        return self._layout.sliced(tuple(map(_as_number, parts)))

    def _view(self, layout: Layout, blank: Tensor) -> "RingTensor":
        return RingTensor.of(self._rows, layout, blank)

    def _read(self, selection: Selection) -> Tensor:
        slots = selection.slots
        require_room(self._store, self._layout, slots.size, selection.is_view and slots.size > 1)
        with torch.inference_mode(False):  # where tensors keep no count of their changes
            return self._rows.read(slots.ravel()).view(slots.shape + self._layout.item)

    def _write(self, slots: np.ndarray, block: Tensor) -> None:
        self._rows.write(slots, block)


def _as_number(part: Any) -> Any:
    is_number = isinstance(part, Tensor) and not part.ndim and part.dtype == torch.int64
    return part.item() if is_number else part


def _nothing_waits() -> None:
    pass


def new_tensors(
    columns: int,
    lead: Shape,
    item: Shape,
    dtype: torch.dtype,
    device: Any,
    method: str,
    folder: StrPath | None,
    inner_steps: Shape = (),
) -> list[RingTensor]:
    like = torch.empty(0, dtype=dtype, device=device)
    ring, folder = empty_ring(columns, lead, item, held_as(dtype), method, folder, inner_steps)
    rows = TensorRows(ring, like, folder)
    return [RingTensor.of(rows, layout) for layout in layouts_of(ring, lead, inner_steps)]


def restore(rows: TensorRows, layout: tuple[Any, ...], strides: Shape) -> RingTensor:
    view = Layout(*layout)
    blank = torch.empty_strided(view.shape, strides, dtype=rows.like.dtype, device="meta")
    return RingTensor.of(rows, view, blank)
