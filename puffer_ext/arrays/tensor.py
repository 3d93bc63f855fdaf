"""A store's rows as a torch tensor.

Saved pickles call `restore` and `restore_sealed` by module and name, so none of those may change.
"""

import copy
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from typing_extensions import Self

from puffer_ext.arrays import growing, on_device, processes
from puffer_ext.arrays import torch_functions as known
from puffer_ext.arrays.copying import copied_in_pieces
from puffer_ext.arrays.guard import Decoded, eagerly
from puffer_ext.arrays.layout import Layout, Shape
from puffer_ext.arrays.nesting import map_nested
from puffer_ext.arrays.sealing import Sealed
from puffer_ext.arrays.selection import (
    NUMBERING_BYTES,
    Selection,
    along_axis,
    before_decoding,
    change_rows,
    require_room,
    run_to_write,
    select,
    short_run,
)
from puffer_ext.arrays.transfer import TensorRows
from puffer_ext.arrays.views import store_after_reshape, view_of_all, view_of_slots
from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.store import Stats, Store


class StoredTensor(Tensor):
    """A tensor with no memory of its own. An index decodes the rows that it names, and the leading
    axes are rearranged lazily. Everything else runs on a loan of its rows, or on a guarded copy
    where they cannot be lent.

    If its rows have views, integers and slices on the leading axes decode nothing until they are
    used.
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
        torch._C._set_throw_on_mutable_data_ptr(tensor)  # or `to_dlpack` would export no memory
        tensor._rows, tensor._layout, tensor._blank = rows, layout, blank
        return tensor

    @property
    def _store(self) -> Store:
        return self._rows.current_store()

    def stats(self) -> Stats:
        """What is held. The two tensors of a pair give the same figures, which cover both."""
        return self._rows.stats()

    def __getitem__(self, index: Any) -> Tensor:
        if is_dynamo_compiling():
            return eagerly(StoredTensor.__getitem__, self, index)
        rows = self._rows
        if rows.has_views and (view := self._sliced(index)):
            return StoredTensor.of(rows, view, self._blank[index])
        if (segments := rows.read_segments(self._layout, index)) is not None:
            return segments
        if rows.store.device and on_device.is_there(rows.store, index):
            with torch.inference_mode(False):
                if (batch := on_device.whole_rows(self._store, self._layout, index)) is not None:
                    return batch.view(rows.dtype)
        selection = self._select(index)
        within = ... if selection.within is None else _in_torch(selection.within)
        if not selection.is_view:
            block = self._read(selection)
            return block if selection.within is None else block[within]
        if rows.can_lend:
            return self._lent(selection.slots)[within]
        write = partial(self._write_rows, selection.slots)
        decoded = Decoded(rows.store, partial(self._read, selection), write)
        return decoded.guarding(decoded.block[within])

    def __setitem__(self, index: Any, value: Any) -> None:
        if is_dynamo_compiling():
            return eagerly(StoredTensor.__setitem__, self, index, value)
        rows, layout = self._rows, self._layout
        if type(value) is not Tensor:
            is_own = isinstance(value, StoredTensor) and value._rows is rows
            if is_own and value._layout == self._sliced(index):
                return None  # the end of `rows[i] += 1`, which has been stored
            if isinstance(value, StoredTensor) and self._copy_in_pieces(index, value):
                return None
            value = self._as_tensor(value)
        if rows.store.loans and rows.store.loans.out:
            rows.count_write(layout)
        if isinstance(value, Tensor):
            if value.requires_grad and torch.is_grad_enabled():
                raise _needs_detach()
            if value.dtype is not rows.dtype and self._sliced(index):
                value = value.to(rows.dtype)  # torch casts only into a view
            run = value.dtype is rows.dtype and run_to_write(rows.store, layout, index)
            if run and value.shape == run[1] + layout.item:
                return rows.write(run[0], value)
        self._assign(self._select(index, decodes=False), value)

    def _copy_in_pieces(self, index: Any, value: "StoredTensor") -> bool:
        """False if the value has to be decoded at once."""
        if value.dtype is not self.dtype and not self._sliced(index):
            return False  # torch casts only into a view

        def copy(slots: np.ndarray, store: Store, layout: Layout) -> None:
            piece = StoredTensor.of(value._rows.with_store(store), layout)._decoded()
            self._rows.count_write(self._layout)
            self._assign(Selection(slots, None, True), piece.to(self.dtype))

        target = self._rows.store, self._layout, partial(self._select, index, decodes=False)
        return copied_in_pieces(*target, value._store, value._layout, copy) is not None

    def _as_tensor(self, value: Any) -> Any:
        if type(value) in (int, float, bool):
            number, value = value, self._rows.like.new_empty(())
            value[...] = number
        elif type(value) is np.ndarray and self._rows.store.by_env:
            return torch.from_numpy(np.require(value, requirements=["C", "W"]))
        return value._decoded() if isinstance(value, StoredTensor) else value

    def _assign(self, selection: Selection, value: Any) -> None:
        rows, (slots, within, is_view) = self._rows, selection
        shape, block = slots.shape + self._layout.item, None
        if within is not None and is_view and rows.can_lend:
            # On a loan, so that whatever writes the rest of those rows meanwhile is not undone.
            self._lent(slots)[_in_torch(within)] = value
            return rows.store.settle(slots)
        if within is not None:
            return self._change_rows(slots, _in_torch(within), value)
        if isinstance(value, Tensor) and value.dtype is rows.dtype:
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

    def _change_rows(self, slots: np.ndarray, within: tuple[Any, ...], value: Any) -> None:
        def on_host(block: np.ndarray) -> None:
            self._rows.typed(torch.from_numpy(block))[within] = value

        def anywhere() -> None:
            block = self._read(Selection(slots, None, False))
            block[within] = value
            self._rows.write(slots, block)

        if self._rows.can_lend:
            return change_rows(self._store, self._layout, slots, on_host)
        self._store.alone(anywhere)

    def _write_rows(self, slots: np.ndarray, block: Tensor) -> None:
        if block.requires_grad:
            raise _needs_detach()
        self._rows.write(slots, block)

    def copy_(self, other: Any, non_blocking: bool = False) -> Self:
        self[...] = other
        return self

    def fill_(self, value: Any) -> Self:
        return self.copy_(value)

    def resize_(self, *shape: Any, refcheck: bool = True) -> Self:  # type: ignore[override]
        """Along time, as NumPy's `resize` does."""
        vars(self).pop("_pin", None)  # as with a dense tensor, earlier addresses are void
        growing.resize(self, self._rows, shape)
        return self

    def resize(self, *shape: Any, refcheck: bool = True) -> Tensor:  # type: ignore[override]
        """torch's own is a reshape, and refuses any other number of elements."""
        if np.prod(shape, dtype=np.int64) == self._blank.numel():
            return self.reshape(*shape)
        return self.resize_(*shape)

    def zero_(self) -> Self:
        return self.copy_(0)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        is_step = len(self._layout.lead) < 2 and self._blank.numel() < 1 << 24
        if is_step and self._rows.has_views:
            return repr(self._decoded())
        return f"<compressed tensor of shape {self._layout.shape} and dtype {self._blank.dtype}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._rows.is_copied_dense(self._layout):
            return self._decoded().__reduce_ex__(protocol)
        return restore_sealed, (
            self._rows,
            Sealed((self._layout, self._blank.stride(), str(self.dtype))),
        )

    def __copy__(self) -> Tensor:
        """torch's own shares its values too."""
        return StoredTensor.of(self._rows, self._layout, self._blank)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if self._rows.is_copied_dense(self._layout):
            return self._decoded()
        return restore(copy.deepcopy(self._rows, memo), self._layout, self._blank.stride())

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

    def _lent(self, slots: np.ndarray | None = None) -> Tensor:
        """Those rows of a view, or all, on loan."""
        store, layout = self._store, self._layout
        loan = view_of_all(store, layout) if slots is None else view_of_slots(store, layout, slots)
        return self._rows.as_lent(loan, layout)

    def _decoded(self) -> Tensor:
        """A plain copy, with the order of axes in memory that the dense tensor has."""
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
            return eagerly(cls.__torch_function__, function, types, args, kwargs)
        kwargs = kwargs or {}
        if function in known.DESCRIBING:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if function in known.DATA:
            function = Tensor.detach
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
        first, kwargs = args[0] if args else None, kwargs or {}
        view = None
        if isinstance(first, StoredTensor) and function in known.SCRIPTED_CUTTING:
            view = first._cut(function, args[1:], kwargs)
        return _on_dense(function, args, kwargs) if view is None else view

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
            return self._index_select(*args, **_with_dim(kwargs))
        if function in known.GATHER:
            return self._gather(*args, **_with_dim(kwargs))
        if function in known.TAKE_ALONG:
            return self._take_along(*args, **_with_dim(kwargs))
        if function in known.OF_THE_TYPE and not (args or kwargs):
            return function(rows.like)
        if function in known.EXPORTING:
            function(rows.like)  # or it has no such attribute
            raise _unsupported("lend its memory to another library")
        if function in known.ADDRESSING:
            return function(self._pinned(), *args, **kwargs)
        if function in known.OF_THE_STRIDES:
            return function(self._blank)
        if function in known.RESHAPING or function in known.TRANSPOSING:
            return self._rearranged(function, args, kwargs)
        if function in known.MOVING_AXES:
            return self._move_axes(getattr(Tensor, function.__name__[:-1]), args, kwargs)
        if not rows.has_views:
            return None
        if function in known.UNSUPPORTED:
            raise _unsupported(known.UNSUPPORTED[function])
        if function is Tensor.requires_grad_:
            leaf = self._lent() if rows.can_lend else self._decoded()
            return leaf.requires_grad_(*args, **kwargs)
        return self._cut(function, args, kwargs) if function in known.CUTTING else None

    def _pinned(self) -> Tensor:
        """Its rows at an address that stays good for as long as this object lives."""
        if not (self._rows.can_lend or self._rows.store.is_read_only):
            raise _unsupported("lend its memory here, as a write to that would be lost")
        if "_pin" not in vars(self):
            self._pin = self._lent() if self._rows.can_lend else self._decoded()
        return self._pin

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
            if (layout := self._layout.reshaped(tuple(blank.shape))) is None:
                return None
            store = store_after_reshape(self._store, self._layout, layout)
            return StoredTensor.of(self._rows.with_store(store), layout, blank)
        count = blank.ndim  # strides that are the axes' numbers show where each goes
        numbered = torch.empty_strided([1] * count, [*range(count)], device="meta")
        layout = self._layout.transposed(function(numbered, *args, **kwargs).stride())
        return layout and StoredTensor.of(self._rows, layout, blank)

    def _move_axes(self, function: Any, args: Any, kwargs: Any) -> Self:
        """In place, as `unsqueeze_` does."""
        if (moved := self._rearranged(function, args, kwargs)) is None:
            raise _cannot_change_shape()
        self._take_layout(moved._layout, moved._blank)
        return self

    def _take_layout(self, layout: Layout, blank: Tensor | None = None) -> None:
        like = StoredTensor.of(self._rows, layout, blank)
        with torch._C.DisableTorchFunctionSubclass():
            self.data = like
        self._layout, self._blank = layout, like._blank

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
    rows = rows.showing(view)
    return growing.resizable(StoredTensor.of(rows, view, blank), rows, view)


def restore_sealed(rows: TensorRows, described: tuple[Any, ...]) -> StoredTensor:
    layout, strides, dtype = described
    if dtype != str(rows.dtype):
        raise DamagedDataError(f"The pickle is damaged: a tensor of {dtype} has {rows.dtype} rows.")
    return restore(rows, layout, strides)


def _reduce_for_process(tensor: StoredTensor) -> Any:
    rows, layout, strides = tensor._rows, tensor._layout, tensor._blank.stride()
    if rows.store.is_read_only:
        return tensor.__reduce_ex__(2)
    flag = processes.flag_for(rows)
    if rows.is_copied_dense(layout):
        values = tensor._decoded().contiguous()
        (rows, layout), strides = processes.rows_of_own(rows, layout, values), values.stride()
    return restore, (processes.sending(rows, flag), tuple(layout), strides)


ForkingPickler.register(StoredTensor, _reduce_for_process)


def _cannot_change_shape() -> RuntimeError:
    return RuntimeError(
        "Compressed observations cannot change their shape in place in this way. Use the method "
        "of the same name without the underscore, and keep its result."
    )


def _needs_detach() -> UsageError:
    return UsageError(
        "Compressed observations keep no gradient, and this value needs one. Write its detach(), "
        "or write within torch.no_grad()."
    )


def _with_dim(kwargs: dict[str, Any]) -> dict[str, Any]:
    """torch takes NumPy's name for it too."""
    return {"dim" if name == "axis" else name: value for name, value in kwargs.items()}


def _unsupported(action: str) -> UsageError:
    return UsageError(
        f"A compressed tensor cannot {action}. Use its `clone()`, which is an ordinary tensor."
    )


def _as_number(part: Any) -> Any:
    is_number = isinstance(part, Tensor | np.ndarray) and not part.ndim
    return part.item() if is_number and str(part.dtype).endswith(("int32", "int64")) else part


def _like_of(value: Any) -> Any:
    return value._rows.like if isinstance(value, StoredTensor) else value


def _blank_of(value: Any) -> Any:
    return value._blank if isinstance(value, StoredTensor) else value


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
    """Call it with each stored tensor on loan, or else decoded, and then store what it changed."""
    only_reads = function in known.COPYING and "out" not in kwargs
    given: dict[int, tuple[StoredTensor, Tensor, Decoded | None]] = {}

    def dense(value: Any) -> Any:
        if not isinstance(value, StoredTensor):
            return value
        if id(value) not in given:
            if only_reads:
                given[id(value)] = value, value._decoded(), None
            elif value._rows.can_lend:
                given[id(value)] = value, value._lent(), None
            else:
                decoded = Decoded(value._rows.store, value._decoded, value.copy_)
                decoded.watch(function, kwargs)
                given[id(value)] = value, decoded.block, decoded
        return given[id(value)][1]

    try:
        result = function(*map_nested(dense, args), **map_nested(dense, kwargs))
    except RuntimeError as error:
        if "view was created in no_grad mode" in str(error):
            raise _needs_detach() from None
        raise
    for stored, tensor, decoded in given.values():
        if tensor.shape != stored._blank.shape:
            raise _cannot_change_shape()
        if decoded and decoded.has_changed():
            decoded.store_change(is_part=False)
        if result is tensor:  # as with `contiguous` or `zero_`, stock's is the tensor itself
            result = stored
        elif decoded:
            result = decoded.guarding(result)
    return result
