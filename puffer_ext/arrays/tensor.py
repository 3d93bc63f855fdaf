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
from puffer_ext.device.tensor import StoredTensor, dense_of, named
from puffer_ext.errors import UsageError
from puffer_ext.store import Stats
from puffer_ext.store.array.copies import as_copy, map_nested, mark_assigned
from puffer_ext.store.array.layout import Layout, Shape
from puffer_ext.store.array.selection import Selection, require_room

_CONVERTING = named("to type_as cpu cuda float double half bfloat16 byte int long bool")
_CUTTING = named("narrow select unbind split chunk tensor_split")
_UNSUPPORTED = {
    Tensor.share_memory_: "be shared between processes",
    Tensor.requires_grad.__set__: "have requires_grad set",  # type: ignore[attr-defined]
    Tensor.data.__set__: "have its data replaced",  # type: ignore[attr-defined]
}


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

    @torch.compiler.disable
    def __getitem__(self, index: Any) -> Tensor:
        view = self._sliced(index)
        return super().__getitem__(index) if view is None else self._view(view, self._blank[index])

    @torch.compiler.disable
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
    @torch.compiler.disable
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function is torch._foreach_copy_:  # as TensorDict copies. It need not decode the target.
            return [target.copy_(source) for target, source in zip(*args[:2], strict=True)]
        kwargs = kwargs or {}
        if function in _CONVERTING:  # an empty tensor shows whether there is anything to do
            first, *rest = map_nested(_like_of, args)
            if not isinstance(args[0], RingTensor):
                return function(first, *rest, **kwargs)
            if "memory_format" not in kwargs and function(first, *rest, **kwargs) is first:
                return args[0]
        elif args and isinstance(first := args[0], RingTensor):
            if function in _UNSUPPORTED:
                raise UsageError(
                    f"A compressed tensor cannot {_UNSUPPORTED[function]}. Use its `clone()`, "
                    "which is an ordinary tensor."
                )
            if function is Tensor.contiguous and first._blank.is_contiguous(*args[1:], **kwargs):
                return first
            if function is Tensor.requires_grad_:
                return first._dense().requires_grad_(*args[1:], **kwargs)
            if function is Tensor.numpy:
                array = first._dense().numpy(**kwargs)
                return as_copy(array, array, first._store.notices)
            if (
                function in _CUTTING
                and (views := first._cut(function, args[1:], kwargs)) is not None
            ):
                return views
        return super().__torch_function__(function, types, args, kwargs)

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        is_step = len(self._layout.lead) < 2 and self._blank.numel() < 1 << 24
        return repr(self._dense()) if is_step else super().__repr__()

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._is_small_view():
            return super().__reduce_ex__(protocol)
        return restore, (self._rows, tuple(self._layout), self._blank.stride())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if self._is_small_view():
            return self._dense()
        return RingTensor.of(copy.deepcopy(self._rows, memo), self._layout, self._blank)

    def _is_small_view(self) -> bool:
        """Whether a dense copy of it takes less than all the compressed rows."""
        is_whole = self._rows.is_whole(self._layout)
        return not is_whole and self._blank.nbytes < self.stats()["held_bytes"]

    def _cut(self, function: Any, args: Any, kwargs: Any) -> Any:
        """The views that a function such as `split` makes, or None if it cuts within the rows."""
        layout, inner = self._layout, (0,) * len(self._layout.item)
        # In a stand-in whose strides count slots, each result shows where its rows are.
        slots = torch.empty_strided(layout.shape, layout.strides + inner, device="meta")
        found, blanks = (function(tensor, *args, **kwargs) for tensor in (slots, self._blank))
        is_one, views = isinstance(found, Tensor), []
        for part, blank in [(found, blanks)] if is_one else zip(found, blanks, strict=True):
            shape, strides, lead = tuple(part.shape), part.stride(), part.ndim - len(inner)
            if lead < 0 or (shape[lead:], strides[lead:]) != (layout.item, inner):
                return None
            own = layout.part(shape[:lead], strides[:lead], int(part.storage_offset()))
            views.append(self._view(own, blank))
        return views[0] if is_one else tuple(views)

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
    is_number = isinstance(part, Tensor | np.ndarray) and not part.ndim
    return part.item() if is_number and str(part.dtype).endswith(("int32", "int64")) else part


def _like_of(value: Any) -> Any:
    return value._rows.like if isinstance(value, RingTensor) else value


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
