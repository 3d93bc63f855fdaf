"""A store's rows as a torch tensor."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from puffer_ext.device.copies import Mark, as_copies
from puffer_ext.store.array.copies import map_nested, mark_assigned
from puffer_ext.store.array.layout import Layout
from puffer_ext.store.array.selection import (
    Selection,
    Store,
    read_block,
    require_room,
    select,
    write_block,
)


def named(names: str) -> set[Any]:
    """Those methods and properties of a tensor, and torch's functions of the same names."""
    found = {getattr(owner, name, None) for name in names.split() for owner in (Tensor, torch)}
    return {
        getattr(member, "__get__", None) if _is_property(member) else member for member in found
    }


def _is_property(member: Any) -> bool:
    return hasattr(member, "__set__")


# These look at no value. The tensor answers them itself.
_DESCRIBING = named(
    "shape size dim ndim ndimension numel nelement __len__ dtype element_size itemsize nbytes "
    "device get_device is_cpu is_cuda is_meta is_sparse is_nested is_quantized layout stride "
    "is_mps is_xpu is_mkldnn is_conj is_neg is_signed "
    "is_contiguous is_floating_point is_complex requires_grad grad grad_fn is_leaf names"
)
_LIKE = named(
    "empty_like zeros_like ones_like full_like rand_like randn_like randint_like "
    "new_empty new_zeros new_ones new_full new_tensor"
)
_RESHAPING = named("reshape reshape_as view view_as flatten unflatten squeeze unsqueeze detach")
_TRANSPOSING = named("transpose swapaxes swapdims permute movedim moveaxis")
_INDEX_SELECT = named("index_select")


class StoredTensor(Tensor):
    """A tensor with no memory of its own. An index decodes the rows that it names, and the leading
    axes are rearranged lazily. Everything else runs on the decoded tensor, and what it changes
    there is stored.
    """

    _store: Store
    _layout: Layout
    _blank: Tensor  # on the meta device, with the shape and strides that stock's would have
    _device: torch.device
    _settle: Callable[[], None]  # waits for a write that another thread has in hand

    def __new__(cls, *_: Any, **__: Any) -> Self:
        raise TypeError("Use StoredTensor.over.")

    @classmethod
    def over(
        cls,
        store: Store,
        layout: Layout,
        blank: Tensor,
        device: torch.device,
        settle: Callable[[], None],
    ) -> Self:
        tensor: Any = Tensor._make_wrapper_subclass(
            cls, blank.shape, blank.stride(), dtype=blank.dtype, device=device
        )
        tensor._store, tensor._layout, tensor._blank = store, layout, blank
        tensor._device, tensor._settle = device, settle
        return tensor

    def __getitem__(self, index: Any) -> Tensor:
        selection = self._select(index)
        block = self._read(selection)
        result = block if selection.within is None else block[_in_torch(selection.within)]
        return as_copies(result, block, self._store.notices) if selection.is_view else result

    def __setitem__(self, index: Any, value: Any) -> None:
        mark_assigned(value)
        slots, within, _ = selection = self._select(index)
        if within is None:
            require_room(self._store, self._layout, slots.size)
            block = self._blank.new_empty(slots.shape + self._layout.item, device=self._device)
        else:
            block = self._read(selection._replace(is_view=False))
        if within is None and not selection.is_view:  # torch casts only where it has a view
            block[None][torch.zeros(1, dtype=torch.int64, device=self._device)] = value
        else:
            block[... if within is None else _in_torch(within)] = value
        self._write(slots, block)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return f"<compressed tensor of shape {self._layout.shape} and dtype {self._blank.dtype}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is pickled and copied as the dense tensor."""
        return self._dense().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._dense()

    def _select(self, index: Any) -> Selection:
        self._settle()
        parts = index if isinstance(index, tuple) else (index,)
        for part in parts:
            if isinstance(part, slice) and part.step is not None and part.step < 1:
                raise ValueError(f"The step of {part} must be greater than zero.")
        return select(self._layout, tuple(map(_in_numpy, parts)), self._store.row_type.size)

    def _read(self, selection: Selection) -> Tensor:
        block = read_block(self._store, self._layout, selection)
        with torch.inference_mode(False):  # where tensors keep no count of their changes
            return torch.from_numpy(block).to(self._device)

    def _write(self, slots: np.ndarray, block: Tensor) -> None:
        write_block(self._store, slots, block.numpy(force=True))

    def _view(self, layout: Layout, blank: Tensor) -> "StoredTensor":
        return StoredTensor.over(self._store, layout, blank, self._device, self._settle)

    def _dense(self) -> Tensor:
        dense = self._read(self._select(()))
        if dense.stride() == self._blank.stride() or self._blank.is_contiguous():
            return dense
        with torch.inference_mode(False):  # sums are rounded in the order of memory
            return torch.empty_like(self._blank, device=self._device).copy_(dense)

    def _rearranged(self, function: Any, args: Any, kwargs: Any) -> "StoredTensor | None":
        """The result of a function that only moves axes, if those are leading ones."""
        args, kwargs = map_nested(_blank_of, (args, kwargs))
        blank = function(self._blank, *args, **kwargs)
        if blank.dtype != self._blank.dtype:
            return None
        if function in _RESHAPING:
            layout = self._layout.reshaped(tuple(blank.shape))
        else:
            count = blank.ndim  # strides that are the axes' numbers show where each goes
            numbered = torch.empty_strided([1] * count, [*range(count)], device="meta")
            layout = self._layout.transposed(function(numbered, *args, **kwargs).stride())
        return layout and self._view(layout, blank)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _DESCRIBING:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if args and isinstance(first := args[0], StoredTensor) and "out" not in kwargs:
            if function in _LIKE:
                return function(first._blank, *args[1:], **{"device": first._device} | kwargs)
            if function is Tensor.is_shared:
                return first._device.type == "cuda"  # as torch answers
            if function in _INDEX_SELECT:
                return first._index_select(*args[1:], **kwargs)
            if function in _RESHAPING or function in _TRANSPOSING:
                lazy = first._rearranged(function, args[1:], kwargs)
                if lazy is not None:
                    return lazy
        return _on_dense(function, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """For what torch does not offer to `__torch_function__`, such as `torch.tensor`."""
        return function(*map_nested(dense_of, args), **map_nested(dense_of, kwargs or {}))

    def _index_select(self, dim: int, index: Tensor) -> Tensor:
        picked = torch.arange(self._blank.shape[dim], device=index.device).index_select(0, index)
        return self[(*[slice(None)] * (dim % self._blank.ndim), picked)]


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
        if tensor.shape != stored._blank.shape:
            raise RuntimeError(
                "Compressed observations cannot change their shape in place. Use the method of the "
                "same name without the underscore, and keep its result."
            )
        if mark.values_changed():
            stored[...] = tensor
        # As with `contiguous` or `zero_`, stock's result would be the tensor itself.
        result = stored if result is tensor else as_copies(result, tensor, stored._store.notices)
    return result
