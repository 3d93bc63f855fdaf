"""A store's rows as a NumPy array.

It is no subclass of `ndarray`: compiled code would take that for real memory, and read nonsense.
Only its `__class__` says that it is one, which `isinstance` believes and compiled code does not.
Saved pickles call `restore` by module and name, so neither may change.
"""

import copy
import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from puffer_ext.arrays import growing
from puffer_ext.arrays.copying import copied_in_pieces
from puffer_ext.arrays.layout import Layout, Shape, dense_strides
from puffer_ext.arrays.nesting import map_nested
from puffer_ext.arrays.sealing import Sealed
from puffer_ext.arrays.selection import (
    along_axis,
    change_rows,
    read_block,
    run_to_write,
    select,
    write_block,
)
from puffer_ext.arrays.shared import Shared, layouts_of
from puffer_ext.arrays.shuffling import Swaps
from puffer_ext.arrays.views import (
    row_strides,
    store_after_reshape,
    view_of_all,
    view_of_run,
    view_of_slots,
)
from puffer_ext.errors import UsageError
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
    Integers and slices give rows on loan, and everything else runs on a loan of the whole array.

    If it has views, integers and slices on the leading axes decode nothing until they are used.
    """

    _swaps: Swaps | None = None

    def __init__(
        self, store: Store, layout: Layout, shared: Shared | None = None, column: int | None = None
    ) -> None:
        """With `shared`, it is pickled compressed. `column` says that it is all of that column."""
        self.store, self.layout, self._shared, self.column = store, layout, shared, column

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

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
        """Those of the dense array."""
        size = self.store.row_type.size
        rows = (size * stride for stride in row_strides(self.store, self.layout))
        return *rows, *(self.itemsize * stride for stride in dense_strides(self.layout.item))

    @property
    def flags(self) -> Any:
        """Those of the dense array, from one whose memory is never touched."""
        blank, is_writable = np.empty(1, self.dtype), not self.store.is_read_only
        like = np.lib.stride_tricks.as_strided(blank, self.shape, self.strides, False, is_writable)
        return _Flags(like.flags, self.setflags)

    def setflags(self, write: bool | None = None) -> None:
        if write is not None and bool(write) == self.store.is_read_only:
            raise UsageError(
                f"A compressed array cannot take setflags(write={write}). Use compress(array) for "
                "a read-only copy, and np.array(array) for one that can be written."
            )

    @property
    def ctypes(self) -> Any:
        """An address must stay good, so the rows stay on loan for as long as this object lives."""
        self._pinned = np.asarray(self)
        return self._pinned.ctypes

    @property
    def device(self) -> str:
        return "cpu"

    def __len__(self) -> int:
        return self.shape[0]

    def __index__(self) -> int:
        """As for a number in a file. NumPy asks every index this, and only those are decoded."""
        return (self._blank() if self.shape else self.decoded()).__index__()

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"<compressed array of shape {self.shape} and dtype {self.dtype}>"

    def __getitem__(self, index: Any) -> Any:
        store, layout = self.store, self.layout
        if store.device and (helper := _on_device()).is_there(store, index):
            return helper.read(self, index)
        result: Any
        if self._shared and self._shared.has_views and (view := self._view(index)):
            result = self.rearranged(view)
        elif (run := layout.run(index)) and (run[1] or layout.item):
            result = view_of_run(store, layout, *run)
        else:
            result = self._pick(index)
        if type(index) is int and not store.is_read_only:
            self._swaps = self._swaps or Swaps()
            self._swaps.note(index, result)
        return result

    def _pick(self, index: Any) -> Any:
        store, layout = self.store, self.layout
        if isinstance(index, str):  # a field of each record
            return np.asarray(self)[index]
        slots, within, is_view = selection = select(layout, index, store.row_type.size)
        is_number = within is None and not (slots.ndim or layout.item or store.dtype.names)
        parts = index if type(index) is tuple else (index,)
        # NumPy copies for an array of no axes too, where torch takes that for an integer.
        if is_view and not (is_number or any(type(part) is np.ndarray for part in parts)):
            block = view_of_slots(store, layout, slots)
        else:
            block = read_block(store, layout, selection)
        if within is not None:
            return block[within]
        return block if block.ndim else block[()]

    def _view(self, index: Any) -> Layout | None:
        view = self.layout.sliced(index if type(index) is tuple else (index,))
        return view if view and view.shape else None  # NumPy gives a single number as a copy

    def __setitem__(self, index: Any, value: Any) -> None:
        if self._swaps:
            value = self._swaps.value_for(index, value)
        slots = self._assign(index, value)
        if slots is not None and self._shared and self._shared.stepping:
            self._shared.stepping.note(slots)

    def _assign(self, index: Any, value: Any) -> Slots | None:
        """Returns the slots, unless only a device knows them."""
        store = self.store
        if type(value) is not np.ndarray and isinstance(value, StoredArray):
            if value.store is store and value.layout == self._view(index):
                return None  # the end of `rows[i] += 1`, which has been stored
            if (slots := self._copy_in_pieces(index, value)) is not None:
                return slots
            value = value.decoded()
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
        if isinstance(index, str):
            np.asarray(self)[index] = value
            return None
        slots, within, is_view = select(self.layout, index)
        if within is None and slots.size > 1:
            write_block(store, slots, self._broadcast(value, slots.shape + self.layout.item))
        elif within is not None and is_view and not store.is_read_only:
            # On a loan, so that whatever writes the rest of those rows meanwhile is not undone.
            view_of_slots(store, self.layout, slots)[within] = value
            store.settle(slots)
        else:
            within = (...,) if within is None else within
            change_rows(store, self.layout, slots, lambda block: block.__setitem__(within, value))
        return slots

    def _copy_in_pieces(self, index: Any, value: "StoredArray") -> Slots | None:
        """Returns the slots, or None if the value has to be decoded at once."""
        if isinstance(index, str) or (
            self.store.device and _on_device().is_there(self.store, index)
        ):
            return None

        def copy(slots: np.ndarray, store: Store, layout: Layout) -> None:
            piece = StoredArray(store, layout).decoded()
            write_block(self.store, slots, self._broadcast(piece, slots.shape + self.layout.item))

        selected = partial(select, self.layout, index)
        return copied_in_pieces(self.store, self.layout, selected, value.store, value.layout, copy)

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

    def resize(self, *shape: Any, refcheck: bool = True) -> None:
        """Along time. Rows on loan are in the way, whatever `refcheck` says."""
        vars(self).pop("_pinned", None)  # as with a dense array, earlier addresses are void
        growing.resize(self, self._shared, shape)

    def _take_layout(self, layout: Layout) -> None:
        self.layout = layout

    def reshape(self, *shape: Any, order: str = "C", **options: Any) -> Any:
        layout = None
        if order == "C" and not options.get("copy"):
            layout = self.layout.reshaped(self._blank().reshape(*shape).shape)
        if layout is None:
            return self._lazily(None, "reshape", *shape, order=order, **options)
        store = store_after_reshape(self.store, self.layout, layout)
        return StoredArray(store, layout, self._shared and self._shared.with_store(store))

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
        is_cast = dtype is not None and np.dtype(dtype) != self.dtype
        if copy is False and is_cast:
            raise ValueError(f"Unable to avoid a copy while making {self.dtype} into {dtype}.")
        if copy or is_cast:
            return np.asarray(self.decoded(), dtype)
        return view_of_all(self.store, self.layout)

    def decoded(self) -> np.ndarray:
        """A plain copy, which needs no loan."""
        return read_block(
            self.store, self.layout, select(self.layout, (), self.store.row_type.size)
        )

    def __dlpack__(self, **options: Any) -> Any:
        """Older NumPy exports nothing that is read-only, so an episode gives a copy of its own."""
        rows = self.decoded() if self.store.is_read_only else np.asarray(self)
        return rows.__dlpack__(**options)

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
        if not (source.__class__ is np.ndarray and source.dtype == self.dtype):
            given, source = source, np.empty(np.shape(source), self.dtype)
            np.copyto(source, given)  # which refuses some casts that an assignment makes
        self[...] = source

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._is_copied_dense():
            return self.decoded().__reduce_ex__(protocol)
        return restore, (self._shared, Sealed(self.layout))

    def __copy__(self) -> Any:
        """NumPy's own has values of its own too."""
        return self.decoded() if self._is_copied_dense() else copy.deepcopy(self)

    def _is_copied_dense(self) -> bool:
        """A buffer's array is, apart from its buffer, and so is a small view."""
        return self._shared is None or self._shared.is_copied_dense(self.layout)


class _Flags:
    """NumPy's flags, except that `writeable` is set on the array itself, which may refuse."""

    def __init__(self, flags: Any, set_writable: Callable[[bool], None]) -> None:
        vars(self).update(_flags=flags, _set_writable=set_writable)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._flags, name)

    def __getitem__(self, name: str) -> Any:
        return self._flags[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("writeable", "WRITEABLE", "W"):
            raise UsageError(f"A compressed array cannot have its flag {name!r} set. Use a copy.")
        self._set_writable(value)

    __setitem__ = __setattr__

    def __eq__(self, other: object) -> bool:
        return self._flags == getattr(other, "_flags", other)

    def __dir__(self) -> list[str]:
        return dir(self._flags)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._flags.__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(self._flags)


def restore(shared: Shared, layout: tuple[Any, ...]) -> StoredArray:
    shared = shared.showing(view := Layout(*layout))
    return growing.resizable(StoredArray(shared.store, view, shared), shared, view)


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


def undispatched(function: Any) -> Any:
    """NumPy's own code for a function. The function itself would find arrays in sequences that
    `map_nested` does not open, such as a deque, and hand them back to their class for ever.
    """
    return getattr(function, "__wrapped__", function)


def _on_dense(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call it with each stored array on loan."""

    def lent(value: Any) -> Any:
        return np.asarray(value) if isinstance(value, StoredArray) else value

    return function(*map_nested(lent, args), **map_nested(lent, kwargs))


def _forwarding(name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: _on_dense(getattr(np.ndarray, name), *args, **kwargs)


def _attribute(name: str) -> property:
    return property(
        lambda array: _on_dense(getattr, array, name),
        lambda array, value: _on_dense(setattr, array, name, value),
    )


for _name in ("bool", "int", "float", "complex", "contains"):
    setattr(StoredArray, f"__{_name}__", _forwarding(f"__{_name}__"))
# Not by `__getattr__`, which would slow down every other attribute.
for _name in {name for name in dir(np.ndarray) if name[0] != "_"} - {*dir(StoredArray)}:
    if callable(getattr(np.ndarray, _name, None)):
        setattr(StoredArray, _name, _forwarding(_name))
    else:
        setattr(StoredArray, _name, _attribute(_name))
StoredArray.__dlpack_device__ = lambda _: np.empty(0).__dlpack_device__()  # type: ignore[attr-defined]
