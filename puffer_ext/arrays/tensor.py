"""A store's rows as a torch tensor.

Saved pickles call `restore` by module and name, so neither may change.
"""

import copy
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from typing_extensions import Self

from puffer_ext.arrays import on_device
from puffer_ext.arrays import torch_functions as known
from puffer_ext.arrays.copies import as_copy, map_nested, mark_assigned
from puffer_ext.arrays.layout import Layout, Shape
from puffer_ext.arrays.selection import (
    NUMBERING_BYTES,
    Selection,
    along_axis,
    before_decoding,
    require_room,
    run_to_write,
    select,
    short_run,
)
from puffer_ext.arrays.tensor_copies import Mark, as_copies
from puffer_ext.arrays.transfer import TensorRows
from puffer_ext.errors import UsageError
from puffer_ext.store import Stats


class StoredTensor(Tensor):
    """A tensor with no memory of its own. An index decodes the rows that it names, and the leading
    axes are rearranged lazily. Everything else runs on the decoded tensor, and what it changes
    there is stored.

    If its rows have views, integers and slices on the leading axes decode nothing until the result
    is used, and that writes through.
    """

    _rows: TensorRows
    _layout: Layout
    _blank: Tensor  # on the meta device, with the shape and strides that stock's would have

    def __new__(cls, *_: Any, **__: Any) -> Self:
        raise TypeError("Use StoredTensor.of.")

    @classmethod
    def of(cls, rows: TensorRows, layout: Layout, blank: Tensor | None = None) -> Self:
        if blank is None:
            blank = torch.empty(layout.shape, dtype=rows.dtype, device="meta")
        tensor: Any = Tensor._make_wrapper_subclass(
            cls, layout.shape, blank.stride(), dtype=rows.dtype, device=rows.device
        )
        tensor._rows, tensor._layout, tensor._blank = rows, layout, blank
        return tensor

    def stats(self) -> Stats:
        """What is held. The two tensors of a pair give the same figures, which cover both."""
        return self._rows.stats()

    def __getitem__(self, index: Any) -> Tensor:
        if is_dynamo_compiling():
            return _eagerly(StoredTensor.__getitem__, self, index)
        rows = self._rows
        if rows.has_views and (view := self._sliced(index)):
            return StoredTensor.of(rows, view, self._blank[index])
        if (segments := rows.read_segments(self._layout, index)) is not None:
            return segments
        if rows.store.device and on_device.is_there(rows.store, index):
            with torch.inference_mode(False):
                if (batch := on_device.whole_rows(rows.store, self._layout, index)) is not None:
                    return batch.view(rows.dtype)
        selection = self._select(index)
        block = self._read(selection)
        result = block if selection.within is None else block[_in_torch(selection.within)]
        return as_copies(result, block, rows.store.notices) if selection.is_view else result

    def __setitem__(self, index: Any, value: Any) -> None:
        if is_dynamo_compiling():
            return _eagerly(StoredTensor.__setitem__, self, index, value)
        rows, layout = self._rows, self._layout
        if type(value) is not Tensor:
            mark_assigned(value)
            is_own = isinstance(value, StoredTensor) and value._rows is rows
            if is_own and value._layout == self._sliced(index):
                return None  # the end of `rows[i] += 1`, which has been stored
            value = self._as_tensor(value)
        if isinstance(value, Tensor):
            if value.dtype is not rows.dtype and self._sliced(index):
                value = value.to(rows.dtype)  # torch casts only into a view
            run = value.dtype is rows.dtype and run_to_write(rows.store, layout, index)
            if run and value.shape == run[1] + layout.item:
                return rows.write(run[0], value)
        self._assign(self._select(index, decodes=False), value)

    def _as_tensor(self, value: Any) -> Any:
        if type(value) in (int, float, bool):
            number, value = value, self._rows.like.new_empty(())
            value[...] = number
        elif type(value) is np.ndarray and not self._rows.has_views:
            return torch.from_numpy(np.require(value, requirements=["C", "W"]))
        return dense_of(value)

    def _assign(self, selection: Selection, value: Any) -> None:
        rows, (slots, within, is_view) = self._rows, selection
        shape, block = slots.shape + self._layout.item, None
        if within is not None:
            block = self._read(selection._replace(is_view=False))
            block[_in_torch(within)] = value
        elif isinstance(value, Tensor) and value.dtype is rows.dtype:
            with suppress(RuntimeError):  # the general way takes it, or raises torch's own error
                block = value.expand(shape)
        if block is None:
            require_room(rows.store, self._layout, slots.size)
            block = rows.like.new_empty(shape)
            if is_view:
                block[...] = value
            else:  # where torch does not cast
                block[None][torch.zeros(1, dtype=torch.int64, device=rows.device)] = value
        rows.write(slots, block)

    def copy_(self, other: Any, non_blocking: bool = False) -> Self:
        self[...] = other
        return self

    def fill_(self, value: Any) -> Self:
        return self.copy_(value)

    def zero_(self) -> Self:
        return self.copy_(0)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        is_step = len(self._layout.lead) < 2 and self._blank.numel() < 1 << 24
        if is_step and self._rows.has_views:
            return repr(self._dense())
        return f"<compressed tensor of shape {self._layout.shape} and dtype {self._blank.dtype}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._rows.is_copied_dense(self._layout):
            return self._dense().__reduce_ex__(protocol)
        return restore, (self._rows, tuple(self._layout), self._blank.stride())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if self._rows.is_copied_dense(self._layout):
            return self._dense()
        return StoredTensor.of(copy.deepcopy(self._rows, memo), self._layout, self._blank)

    def _sliced(self, index: Any) -> Layout | None:
        if type(index) is Tensor and index.ndim:  # a batch
            return None
        parts = index if type(index) is tuple else (index,)
        return self._layout.sliced(tuple(map(_as_number, parts)))

    def _select(self, index: Any, decodes: bool = True) -> Selection:
        parts = index if isinstance(index, tuple) else (index,)
        for part in parts:
            if isinstance(part, slice) and part.step is not None and part.step < 1:
                raise ValueError(f"The step of {part} must be greater than zero.")
        row_bytes = self._rows.store.row_type.size if decodes else NUMBERING_BYTES
        return select(self._layout, tuple(map(_in_numpy, parts)), row_bytes)

    def _read(self, selection: Selection) -> Tensor:
        slots, rows = selection.slots, self._rows
        before_decoding(rows.store, self._layout, slots.size, selection.is_view)
        with torch.inference_mode(False):  # where tensors keep no count of their changes
            return rows.read(slots).view(slots.shape + self._layout.item)

    def _dense(self) -> Tensor:
        if run := short_run(self._rows.store, self._layout, ...):
            slots = np.arange(run[0].start, run[0].stop, dtype=np.int64).reshape(run[1])
            dense = self._read(Selection(slots, None, True))
        else:
            dense = self._read(self._select(()))
        if dense.stride() == self._blank.stride() or self._blank.is_contiguous():
            return dense
        with torch.inference_mode(False):  # sums are rounded in the order of memory
            # Not by `empty_like`, which on the meta device imports 40 MB of sympy.
            axes = sorted(range(dense.ndim), key=self._blank.stride().__getitem__, reverse=True)
            return dense.permute(axes).contiguous().permute(*map(axes.index, range(dense.ndim)))

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if is_dynamo_compiling():
            return _eagerly(cls.__torch_function__, function, types, args, kwargs)
        kwargs = kwargs or {}
        if function in known.DESCRIBING:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if function is torch._foreach_copy_:  # as TensorDict copies. It need not decode the target.
            return [target.copy_(source) for target, source in zip(*args[:2], strict=True)]
        first = args[0] if args else None
        if function in known.CONVERTING:  # an empty tensor shows whether there is anything to do
            (like, *rest), named = map_nested(_like_of, (args, kwargs))
            if not isinstance(first, StoredTensor):
                return function(like, *rest, **named)
            if "memory_format" not in kwargs and function(like, *rest, **named) is like:
                return first
        elif isinstance(first, StoredTensor) and "out" not in kwargs:
            result = first._lazily(function, args[1:], kwargs)
            if result is not None:
                return result
        return _on_dense(function, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """For what torch does not offer to `__torch_function__`, such as `torch.tensor`."""
        return function(*map_nested(dense_of, args), **map_nested(dense_of, kwargs or {}))

    def _lazily(self, function: Any, args: Any, kwargs: Any) -> Any:
        """The function's result, or None if it takes the decoded tensor."""
        rows = self._rows
        if function in known.LIKE:
            own = {"device": rows.device} if kwargs.get("device") is None else {}
            return function(self._blank, *args, **kwargs | own)
        if function is Tensor.is_shared:
            return rows.device.type == "cuda"  # as torch answers
        if function is Tensor.contiguous and self._blank.is_contiguous(*args, **kwargs):
            return self
        if function in known.INDEX_SELECT:
            return self._index_select(*args, **kwargs)
        if function in known.GATHER:
            return self._gather(*args, **kwargs)
        if function in known.TAKE_ALONG:
            return self._take_along(*args, **kwargs)
        if function in known.OF_THE_TYPE and not (args or kwargs):
            return function(rows.like)
        if function in known.UNCOUNTED:
            return self.copy_(function(self._dense(), *map(dense_of, args), **kwargs))
        if function in known.EXPORTING:
            function(rows.like)  # or it has no such attribute
            raise _unsupported("lend its memory to another library")
        if function is Tensor.data_ptr:  # not refused, since tensordict compares them
            rows.store.notices.address_taken()
            return None
        if function is Tensor.storage_offset:
            return self._blank.storage_offset()
        if function in known.RESHAPING or function in known.TRANSPOSING:
            return self._rearranged(function, args, kwargs)
        if not rows.has_views:
            return None
        if function in known.UNSUPPORTED:
            raise _unsupported(known.UNSUPPORTED[function])
        if function is Tensor.requires_grad_:
            return self._dense().requires_grad_(*args, **kwargs)
        if function is Tensor.numpy:
            array = self._dense().numpy(**kwargs)
            return as_copy(array, array, rows.store.notices)
        return self._cut(function, args, kwargs) if function in known.CUTTING else None

    def _index_select(self, dim: int, index: Tensor) -> Tensor:
        picked = torch.arange(self._blank.shape[dim], device=index.device).index_select(0, index)
        return self[(*[slice(None)] * (dim % self._blank.ndim), picked)]

    def _gather(self, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor | None:
        return self._along(lambda a, picks: a.gather(dim, picks), dim, index, tuple(index.shape))

    def _take_along(self, indices: Tensor, dim: int | None = None) -> Tensor | None:
        if dim is None:
            return None
        shape = self._layout.shape
        return self._along(lambda a, picks: a.take_along_dim(picks, dim), dim, indices, shape)

    def _along(self, stock: Any, dim: int, index: Tensor, sizes: Shape) -> Tensor | None:
        """`stock(tensor, index)` checks the index, on zeros that take no memory."""
        shape = self._layout.shape
        zeros = self._rows.like.new_zeros(()).expand(shape)
        if not (index.numel() and index.ndim == len(shape) and -index.ndim <= dim < index.ndim):
            return None if index.numel() else stock(zeros, index)
        distinct = index[tuple(slice(None if stride else 1) for stride in index.stride())]
        axis, picks = dim % index.ndim, np.broadcast_to(distinct.numpy(force=True), index.shape)
        parts = [*along_axis(self._layout, axis, picks, sizes)]
        first: Any = (..., *[slice(1)] * (index.ndim - len(parts)))  # item, of whole rows
        stock(zeros[first], index[first])
        parts[axis] = parts[axis] % shape[axis]  # where a torch has let it pass, it wraps around
        return self[tuple(parts)]

    def _rearranged(self, function: Any, args: Any, kwargs: Any) -> "StoredTensor | None":
        """The result of a function that only moves axes, if those are leading ones."""
        args, kwargs = map_nested(_blank_of, (args, kwargs))
        blank = function(self._blank, *args, **kwargs)
        if blank.dtype != self._blank.dtype:
            return None
        if function in known.RESHAPING:
            layout = self._layout.reshaped(tuple(blank.shape))
        else:
            count = blank.ndim  # strides that are the axes' numbers show where each goes
            numbered = torch.empty_strided([1] * count, [*range(count)], device="meta")
            layout = self._layout.transposed(function(numbered, *args, **kwargs).stride())
        return layout and StoredTensor.of(self._rows, layout, blank)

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
            views.append(StoredTensor.of(self._rows, own, blank))
        return views[0] if is_one else tuple(views)


def restore(rows: TensorRows, layout: tuple[Any, ...], strides: Shape) -> StoredTensor:
    view = Layout(*layout)
    blank = torch.empty_strided(view.shape, strides, dtype=rows.dtype, device="meta")
    return StoredTensor.of(rows, view, blank)


def _unsupported(action: str) -> UsageError:
    return UsageError(
        f"A compressed tensor cannot {action}. Use its `clone()`, which is an ordinary tensor."
    )


def _eagerly(function: Any, *arguments: Any) -> Any:
    """Out of `torch.compile`'s sight. As a decorator, this would slow down every other call."""
    return torch.compiler.disable(function)(*arguments)


def _as_number(part: Any) -> Any:
    is_number = isinstance(part, Tensor | np.ndarray) and not part.ndim
    return part.item() if is_number and str(part.dtype).endswith(("int32", "int64")) else part


def _like_of(value: Any) -> Any:
    return value._rows.like if isinstance(value, StoredTensor) else value


def _blank_of(value: Any) -> Any:
    return value._blank if isinstance(value, StoredTensor) else value


def dense_of(value: Any) -> Any:
    return value._dense() if isinstance(value, StoredTensor) else value


def _in_numpy(part: Any) -> Any:
    if not isinstance(part, Tensor):
        return part
    return (part.bool() if part.dtype == torch.uint8 else part).numpy(force=True)


def _in_torch(index: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        torch.from_numpy(part.astype(np.int64)) if isinstance(part, np.ndarray) else part
        for part in index
    )


def _on_dense(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call it with each stored tensor decoded, and store those that it changed."""
    decoded: dict[int, tuple[StoredTensor, Tensor, Mark]] = {}

    def dense(value: Any) -> Any:
        if isinstance(value, StoredTensor) and id(value) not in decoded:
            tensor = value._dense()
            decoded[id(value)] = value, tensor, Mark(tensor)
        return decoded[id(value)][1] if isinstance(value, StoredTensor) else value

    result = function(*map_nested(dense, args), **map_nested(dense, kwargs))
    for stored, tensor, mark in decoded.values():
        if tensor.shape != stored._blank.shape or mark.axes_changed():
            raise RuntimeError(
                "Compressed observations cannot change their shape in place. Use the method of the "
                "same name without the underscore, and keep its result."
            )
        if mark.values_changed():
            stored[...] = tensor
        # As with `contiguous` or `zero_`, stock's result would be the tensor itself.
        result = (
            stored if result is tensor else as_copies(result, tensor, stored._rows.store.notices)
        )
    return result
