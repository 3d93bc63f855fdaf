"""A store's rows as a NumPy array.

It is no subclass of `ndarray`: compiled code would take that for real memory, and read nonsense.
Saved pickles call `restore` by module and name, so neither may change.
"""

import copy
import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from puffer_ext.arrays.copies import ArrayCopy, as_copy, map_nested, mark_assigned, undispatched
from puffer_ext.arrays.layout import Layout, Shape, dense_strides
from puffer_ext.arrays.selection import (
    along_axis,
    before_decoding,
    read_block,
    run_to_write,
    select,
    short_run,
    write_block,
)
from puffer_ext.arrays.shared import Shared, layouts_of
from puffer_ext.forking import unforked
from puffer_ext.memory.slots import Slots
from puffer_ext.store import Stats, Store

# These look at no value.
_SHAPE_FUNCTIONS = {
    *(np.shape, np.ndim, np.size, np.result_type, np.can_cast, np.iscomplexobj, np.isrealobj),
    *(np.empty_like, np.zeros_like, np.ones_like, np.full_like),
}
# These only call the array's own methods.
_METHOD_FUNCTIONS = {np.reshape, np.swapaxes, np.transpose, np.moveaxis, np.take}


class StoredArray(NDArrayOperatorsMixin):
    """An index decodes the rows that it names, and the leading axes are rearranged lazily.
    Everything else runs on the decoded array, and what it changes there is stored.

    If it has views, integers and slices on the leading axes decode nothing until the result is
    used, and that writes through.
    """

    def __init__(
        self, store: Store, layout: Layout, shared: Shared | None = None, column: int | None = None
    ) -> None:
        """With `shared`, it is pickled compressed. `column` says that it is all of that column."""
        self.store, self.layout, self._shared, self.column = store, layout, shared, column

    def stats(self) -> Stats:
        """What is held. The two arrays of a pair give the same figures, which cover both."""
        return self.store.stats()

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def dtype(self) -> np.dtype:
        return self.store.row_type.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """What the dense array takes. `stats` says what is held."""
        return self.size * self.itemsize

    @property
    def strides(self) -> Shape:
        """Those of the decoded array."""
        return tuple(self.itemsize * stride for stride in dense_strides(self.shape))

    @property
    def flags(self) -> Any:
        """Those of the decoded array, from a small one."""
        small = np.empty([min(size, 2) for size in self.shape], self.dtype)
        small.flags.writeable = not self.store.is_read_only
        return small.flags

    @property
    def device(self) -> str:
        return "cpu"

    @property
    def flat(self) -> Any:
        return self.reshape(-1)  # NumPy's iterator would write to a copy without a word

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"<compressed array of shape {self.shape} and dtype {self.dtype}>"

    def __getitem__(self, index: Any) -> Any:
        store, layout = self.store, self.layout
        if store.device and (helper := _on_device()).is_there(store, index):
            return helper.read(self, index)
        if self._shared and self._shared.has_views and (view := self._view(index)):
            return self.rearranged(view)
        run = short_run(store, layout, index)
        if run and (shape := run[1] + layout.item):
            if len(run[0]) >= store.steps * store.envs:
                before_decoding(store, layout, len(run[0]), True)
            rows = ArrayCopy(shape, store.dtype, store.read_run(run[0]))
            rows._notices = store.notices
            return rows
        selection = select(layout, index, store.row_type.size)
        block = read_block(store, layout, selection)
        if selection.within is not None:
            result = block[selection.within]
        else:
            result = block if block.ndim else block[()]
        return as_copy(result, block, self.store.notices) if selection.is_view else result

    def _view(self, index: Any) -> Layout | None:
        view = self.layout.sliced(index if type(index) is tuple else (index,))
        return view if view and view.shape else None  # NumPy gives a single number as a copy

    def __setitem__(self, index: Any, value: Any) -> None:
        slots = self._assign(index, value)
        if slots is not None and self._shared and self._shared.stepping:
            self._shared.stepping.note(slots)

    def _assign(self, index: Any, value: Any) -> Slots | None:
        """Returns the slots, unless only a device knows them."""
        store = self.store
        if type(value) is not np.ndarray:
            mark_assigned(value)
            if isinstance(value, StoredArray):
                if value.store is store and value.layout == self._view(index):
                    return None  # the end of `rows[i] += 1`, which has been stored
                value = np.asarray(value)
        if store.takes(value) and (run := run_to_write(store, self.layout, index)):
            shape = run[1] + self.layout.item
            if value.shape == shape or value.shape == (1, *shape):
                store.write(run[0], value.reshape(len(run[0]), *store.shape))
                return run[0]
        if store.device:
            helper = _on_device()
            index = helper.on_host(index)
            if helper.write(store, self.layout, index, value):
                return None
            value = helper.on_host(value)
        slots, within, _ = selection = select(self.layout, index)
        if within is None and slots.size > 1:
            block = self._broadcast(value, slots.shape + self.layout.item)
        else:
            block = read_block(self.store, self.layout, selection._replace(is_view=False))
            block[... if within is None else within] = value
        write_block(self.store, slots, block)
        return slots

    def _broadcast(self, value: Any, shape: Shape) -> np.ndarray:
        """The value as NumPy would assign it, but never spread out or cast in one piece."""
        if not (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
            given, value = value, np.empty(np.shape(value), self.dtype)
            value[...] = given
        extra = max(0, value.ndim - len(shape))
        try:
            return np.broadcast_to(np.squeeze(np.asarray(value), tuple(range(extra))), shape)
        except ValueError:
            raise ValueError(
                f"Could not broadcast a value of shape {value.shape} into shape {shape}."
            ) from None

    def fill(self, value: Any) -> None:
        number = np.empty((), self.dtype)
        number.fill(value)
        self[...] = number

    def reshape(self, *shape: Any, order: str = "C", **options: Any) -> Any:
        layout = None
        if order == "C" and not options.get("copy"):
            layout = self.layout.reshaped(self._blank().reshape(*shape).shape)
        return self._lazily(layout, "reshape", *shape, order=order, **options)

    def transpose(self, *axes: Any) -> Any:
        order = _numbered_axes(self.ndim).transpose(*axes).strides
        return self._lazily(self.layout.transposed(order), "transpose", *axes)

    def swapaxes(self, axis1: int, axis2: int) -> Any:
        return self.transpose(_numbered_axes(self.ndim).swapaxes(axis1, axis2).strides)

    def view(self, *args: Any, **kwargs: Any) -> Any:
        return self._lazily(None if args or kwargs else self.layout, "view", *args, **kwargs)

    def take(self, indices: Any, axis: Any = None, out: Any = None, mode: Any = "raise") -> Any:
        if axis is None or out is not None:
            return self._lazily(None, "take", indices, axis, out, mode)
        axis = _numbered_axes(self.ndim).swapaxes(0, axis).strides[0]
        picked = np.arange(self.shape[axis], dtype=np.int64).take(indices, mode=mode)
        return self[(*[slice(None)] * axis, np.reshape(picked, (1, *picked.shape)))].squeeze(axis)

    def _take_along(self, indices: Any, axis: int | None = -1) -> Any:
        is_usual = isinstance(indices, np.ndarray) and indices.dtype.kind in "iu"
        if axis is None or not (is_usual and indices.ndim == self.ndim):
            return undispatched(np.take_along_axis)(self, indices, axis)
        axis = _numbered_axes(self.ndim).swapaxes(0, axis).strides[0]
        return self[along_axis(self.layout, axis, indices, self.shape)]

    def _lazily(self, layout: Layout | None, method: str, *args: Any, **kwargs: Any) -> Any:
        if layout is None:
            return _on_dense(getattr(np.ndarray, method), self, *args, **kwargs)
        return self.rearranged(layout)

    def rearranged(self, layout: Layout) -> "StoredArray":
        return StoredArray(self.store, layout, self._shared)

    def _blank(self) -> np.ndarray:
        """An array of the same shape and dtype that takes no memory."""
        return np.broadcast_to(np.zeros((), self.dtype), self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        everything = select(self.layout, (), self.store.row_type.size)
        return np.asarray(read_block(self.store, self.layout, everything), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        result = _on_dense(getattr(ufunc, method), *args, **kwargs)
        out = kwargs.get("out", ())
        return out[0] if len(out) == 1 else result

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in _SHAPE_FUNCTIONS and args and args[0] is self:
            return function(self._blank(), *args[1:], **kwargs)
        if function is np.copyto and len(args) == 2 and args[0] is self and not kwargs:
            return self._copy_from(args[1])
        if function is np.take_along_axis and args and args[0] is self:
            return self._take_along(*args[1:], **kwargs)
        if function in _METHOD_FUNCTIONS and args and args[0] is self:
            return undispatched(function)(*args, **kwargs)
        return _on_dense(undispatched(function), *args, **kwargs)

    def _copy_from(self, source: Any) -> None:
        """`np.copyto`, without decoding the rows that it replaces."""
        if not (type(source) is np.ndarray and source.dtype == self.dtype):
            given, source = source, np.empty(np.shape(source), self.dtype)
            np.copyto(source, given)  # which refuses some casts that an assignment makes
        self[...] = source

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._is_copied_dense():
            return np.asarray(self).__reduce_ex__(protocol)
        return restore, (self._shared, tuple(self.layout))

    def __copy__(self) -> Any:
        """NumPy's own has values of its own too."""
        return np.asarray(self) if self._is_copied_dense() else copy.deepcopy(self)

    def _is_copied_dense(self) -> bool:
        """A buffer's array is, apart from its buffer, and so is a small view."""
        return self._shared is None or self._shared.is_copied_dense(self.layout)


def restore(shared: Shared, layout: tuple[Any, ...]) -> StoredArray:
    return StoredArray(shared.store, Layout(*layout), shared)


def column_of(store: Store, number: int) -> StoredArray:
    """One of its (steps, envs, *obs) arrays, as a buffer has them."""
    layout = layouts_of(store, (store.steps, store.envs))[number]
    return StoredArray(store, layout, column=number)


@cache
def _on_device() -> Any:
    with unforked:
        from puffer_ext.arrays import on_device  # which imports torch

    return on_device


def _numbered_axes(count: int) -> np.ndarray:
    """An array whose strides are its axes' numbers, so NumPy shows where it moves each."""
    return np.lib.stride_tricks.as_strided(np.zeros(1, np.uint8), (1,) * count, range(count))


def _on_dense(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call it with each stored array decoded, and store those that it changed."""
    with unforked:
        from xxhash import xxh3_128_digest  # benchmarks/gpu runs without this package

    def digest(array: np.ndarray) -> bytes:
        return xxh3_128_digest(array.reshape(-1).view(np.uint8).data)

    decoded: dict[int, tuple[StoredArray, np.ndarray, bytes]] = {}

    def dense(value: Any) -> Any:
        if isinstance(value, StoredArray) and id(value) not in decoded:
            array = np.asarray(value)
            decoded[id(value)] = value, array, digest(array)
        return decoded[id(value)][1] if isinstance(value, StoredArray) else value

    result = function(*map_nested(dense, args), **map_nested(dense, kwargs))
    for stored, array, before in decoded.values():
        if digest(array) != before:
            stored[...] = array
        result = map_nested(partial(as_copy, source=array, notices=stored.store.notices), result)
    return result


def _forwarding(name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: _on_dense(getattr(np.ndarray, name), *args, **kwargs)


def _attribute(name: str) -> property:
    return property(lambda array: _on_dense(getattr, array, name))


for _name in ("bool", "int", "float", "complex", "contains", "dlpack"):
    setattr(StoredArray, f"__{_name}__", _forwarding(f"__{_name}__"))
# Not by `__getattr__`, which would slow down every other attribute.
for _name in {name for name in dir(np.ndarray) if name[0] != "_"} - {*dir(StoredArray), "setflags"}:
    if callable(getattr(np.ndarray, _name, None)):
        setattr(StoredArray, _name, _forwarding(_name))
    else:
        setattr(StoredArray, _name, _attribute(_name))
StoredArray.__dlpack_device__ = lambda _: np.empty(0).__dlpack_device__()  # type: ignore[attr-defined]
