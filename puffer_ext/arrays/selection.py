"""Splitting any index into the rows that it names, and what it then takes from those.

The second half is left to NumPy or torch, so each gives its own result and its own errors.
"""

import math
import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from puffer_ext.arrays.layout import Layout, Shape, is_everything, position, positions
from puffer_ext.engines.pieces import blocks
from puffer_ext.memory.limits import require_memory, size_text
from puffer_ext.memory.slots import compact
from puffer_ext.store import Store
from puffer_ext.store.base import AT_ONCE_BYTES
from puffer_ext.store.loans import Loans

_ALL = slice(None)
_INDEX_TYPES = np.dtype(np.int64), np.dtype(np.int32)  # the latter is NumPy 1's on Windows
_LEAST_FILL_BYTES = 1 << 26  # less is quickly written row by row, and then needs no further part
NUMBERING_BYTES = 32  # what it takes to find and sort one row's slot


class Selection(NamedTuple):
    slots: np.ndarray  # the rows to decode. They make a block of shape slots.shape + layout.item
    within: tuple[Any, ...] | None  # the index into that block; None: the block is the result
    is_view: bool  # whether the index of a dense array would have given a view


def select(layout: Layout, index: Any, row_bytes: int = NUMBERING_BYTES) -> Selection:
    """Where `within` is not None, no slot is named twice. Slices are refused at once if
    `row_bytes` for each of their rows do not fit.
    """
    parts, lead = index if isinstance(index, tuple) else (index,), layout.lead
    if type(index) is list:
        parts = (_plain(index),)
    if (slots := batch_slots(layout, parts)) is not None:
        return Selection(slots, None, False)
    within, axes = _by_axis(parts, layout.shape)
    is_view = not any(isinstance(part, np.ndarray | bool) for part in within)
    # Moved axes, new axes and parts of rows need the library's own rules.
    picking = [n for n, part in enumerate(within) if isinstance(part, np.ndarray | int)]
    whole_rows = all(
        is_everything(part)
        if axis is not None and axis >= len(lead)
        else axis is not None or (part is Ellipsis and n == len(within) - 1)
        for n, (part, axis) in enumerate(zip(within, axes, strict=True))
    ) and (is_view or not picking or picking[-1] - picking[0] < len(picking))

    coordinates = [np.arange(0, dtype=np.int64)] * len(lead)
    places = {axis: n for n, axis in enumerate(axes) if axis is not None}
    by_axis = [within[places[axis]] if axis in places else _ALL for axis in range(len(lead))]
    sliced = (range(size)[at] for size, at in zip(lead, by_axis, strict=True) if type(at) is slice)
    _require_room(layout, math.prod(map(len, sliced)), row_bytes)
    arrays = {}
    for axis, (size, part) in enumerate(zip(lead, by_axis, strict=True)):
        if isinstance(part, np.ndarray):
            arrays[axis] = positions(part, size)
            continue
        picked = range(size)[part] if isinstance(part, slice) else [position(part, size)]
        ends = (picked.start, picked.stop, picked.step) if isinstance(picked, range) else None
        values = np.arange(*ends, dtype=np.int64) if ends else np.array(picked, np.int64)
        coordinates[axis] = _along(axis, len(lead), values)
        if axis in places:
            within[places[axis]] = _ALL if ends else 0
    if arrays:
        # Together the arrays name a list of rows, which goes along the first of their axes.
        sizes, first = [lead[axis] for axis in arrays], min(arrays)
        try:
            named = np.asarray(np.ravel_multi_index(tuple(arrays.values()), sizes))
        except ValueError as error:
            shapes = " ".join(str(array.shape) for array in arrays.values())
            raise IndexError(f"Index arrays of shapes {shapes} do not broadcast.") from error
        distinct, repeats = np.unique(named, return_inverse=True)
        for axis, values in zip(arrays, np.unravel_index(distinct, sizes), strict=True):
            coordinates[axis] = _along(first, len(lead), values.astype(np.int64))
            within[places[axis]] = np.zeros((1,) * named.ndim, np.int64)
        within[places[first]] = repeats.reshape(named.shape).astype(np.int64)
    slots = layout.slots(coordinates)
    if whole_rows:
        leading = [
            part for part, axis in zip(within, axes, strict=True) if axis in range(len(lead))
        ]
        ends_open = is_view and not layout.item and any(part is Ellipsis for part in within)
        if not ends_open:  # else NumPy gives an array of no axes, where it would give a scalar
            return Selection(np.asarray(slots[tuple(leading)]), None, is_view)
    return Selection(slots, tuple(within), is_view)


def batch_slots(layout: Layout, parts: tuple[Any, ...]) -> np.ndarray | None:
    """The slots of a training batch's index: an array for each leading axis, and whole rows."""
    count = len(layout.lead)
    if not count <= len(parts) <= count + len(layout.item):
        return None
    for part in parts[:count]:
        if type(part) is not np.ndarray or part.dtype not in _INDEX_TYPES or not part.ndim:
            return None
    for part in parts[count:]:
        if type(part) is not slice or part != _ALL:
            return None
    with suppress(ValueError):  # negative or out of range, which the general way sorts out
        np.ravel_multi_index(parts[:count], layout.lead)
        return layout.slots([part.astype(np.int64, copy=False) for part in parts[:count]])
    return None


def along_axis(layout: Layout, axis: int, picks: np.ndarray, sizes: Shape) -> tuple[Any, ...]:
    """The index that takes `picks` along one axis, and so many places along each of the others.

    Where the picks are the same all over each row, it names only those rows.
    """
    count, axes = len(layout.lead), len(sizes)
    index = [_along(n, axes, np.arange(size, dtype=np.int64)) for n, size in enumerate(sizes)]
    index[axis] = picks
    spans = all(
        own in (1, size) for own, size in zip(picks.shape[count:], layout.item, strict=True)
    )
    if not (axis < count and picks.size and spans and sizes[count:] == layout.item):
        return tuple(index)
    # An axis that was expanded has only one value to compare.
    distinct = picks[tuple(_ALL if stride else slice(1) for stride in picks.strides)]
    if (distinct != distinct[(..., *[slice(1)] * (axes - count))]).any():
        return tuple(index)
    return tuple(part[(..., *[0] * (axes - count))] for part in index[:count])


def _along(axis: int, axes: int, values: np.ndarray) -> np.ndarray:
    return values.reshape([len(values) if n == axis else 1 for n in range(axes)])


def _by_axis(parts: tuple[Any, ...], shape: tuple[int, ...]) -> tuple[list[Any], list[int | None]]:
    """The index with masks as positions, and the axis that each of its parts takes, if any."""
    plain = [_plain(part) for part in parts]
    taken = sum(map(_axes_taken, plain))
    if taken > len(shape):
        raise IndexError(f"Too many indices: the array has {len(shape)} axes, and got {taken}.")
    if sum(part is Ellipsis for part in plain) > 1:
        raise IndexError("An index can have only a single ellipsis ('...').")
    within: list[Any] = []
    axes: list[int | None] = []
    axis = 0
    for part in plain:
        count, own = _axes_taken(part), [part]
        if isinstance(part, np.ndarray) and part.dtype == bool:
            if part.shape != shape[axis : axis + count]:
                raise IndexError(
                    f"A mask of shape {part.shape} does not match the axes "
                    f"{shape[axis : axis + count]} that it indexes."
                )
            own = list(part.nonzero())
        within += own
        axes += range(axis, axis + count) if count else [None]
        axis += len(shape) - taken if part is Ellipsis else count
    return within, axes


def _plain(part: Any) -> Any:
    """None, an ellipsis, a slice, a bool, an int, or an array of bools or integers with axes."""
    if part is None or part is Ellipsis or isinstance(part, slice | bool):
        return part
    array = np.asarray(part)
    if array.size == 0 and not isinstance(part, np.ndarray):
        array = array.astype(np.int64)
    if array.dtype.kind in "biu":
        return array if array.ndim else array.item()
    with suppress(TypeError):
        return operator.index(part)
    raise IndexError(
        f"{part!r:.60} is no index. Use integers, slices, `...`, None, and arrays of integers or "
        "booleans."
    )


def _axes_taken(part: Any) -> int:
    if part is None or part is Ellipsis or isinstance(part, bool):
        return 0
    return part.ndim if isinstance(part, np.ndarray) and part.dtype == bool else 1


def require_room(store: Store, layout: Layout, rows: int) -> None:
    """Refuse to decode more than fits."""
    _require_room(layout, rows, store.row_type.size)


def before_decoding(store: Store, layout: Layout, rows: int, is_view: bool) -> None:
    """The same, and warn if it is all of an array, where a dense one would be cheap."""
    require_room(store, layout, rows)
    if rows > 1 and rows == math.prod(layout.lead):
        # A batch of all rows is a copy for dense arrays too, and a part may be all that is needed.
        adds_up = is_view and rows == store.steps * store.envs
        store.notices.decoding_everything(layout.shape, rows * store.row_type.size, adds_up)


def _require_room(layout: Layout, rows: int, row_bytes: int) -> None:
    size = rows * row_bytes
    try:
        require_memory(size, is_routine=True)
    except MemoryError as error:
        raise MemoryError(
            f"Decoding {rows:,} observations of shape {layout.item} takes {size_text(size)}, which "
            f"does not fit ({error}). Index fewer rows at a time."
        ) from None


def read_block(store: Store, layout: Layout, selection: Selection) -> np.ndarray:
    slots = selection.slots
    before_decoding(store, layout, slots.size, selection.is_view)
    return store.read(slots).reshape(slots.shape + layout.item)


def short_run(store: Store, layout: Layout, index: Any) -> tuple[range, Shape] | None:
    """`layout.run`, if it is a step at most or else so small that a copy of it is of no account."""
    if found := layout.run(index):
        count = len(found[0])
        return (
            found if count <= store.envs or count * store.row_type.size <= AT_ONCE_BYTES else None
        )
    return None


def run_to_write(store: Store, layout: Layout, index: Any) -> tuple[range, Shape] | None:
    """`short_run`, where one array may stand for a slice, as for envs that lie in blocks."""
    if found := short_run(store, layout, index):
        return found
    parts = index if type(index) is tuple else (index,)
    places = [n for n, part in enumerate(parts) if type(part) is not int]
    if len(places) != 1 or (at := places[0]) >= len(layout.lead):
        return None
    # To look at an index on a device would be to wait for it.
    is_here = type(parts[at]) is np.ndarray or getattr(parts[at], "is_cpu", False)
    if not is_here or parts[at].ndim != 1 or not 1 < len(parts[at]) <= store.envs:
        return None
    picks = parts[at].tolist()
    is_plain = type(picks[0]) is int and parts[at].itemsize >= 4  # torch takes no smaller ones
    if not (is_plain and 0 <= picks[0] < picks[1] and picks[-1] < layout.lead[at]):
        return None
    ends = picks[0], picks[-1] + 1, picks[1] - picks[0]
    sliced = *parts[:at], slice(*ends), *parts[at + 1 :]
    return short_run(store, layout, sliced) if picks == [*range(*ends)] else None


def write_block(store: Store, slots: np.ndarray, *columns: Any) -> None:
    """Write arrays or tensors with the shape of `slots` in front. The last of a slot's rows wins.

    They may be broadcast, as they are copied only a few megabytes at a time.
    """
    is_step = len(columns) == 1 and slots.size <= store.envs
    if is_step and isinstance(run := compact(slots.ravel()), range):
        store.write(run, columns[0].reshape(len(run), *store.shape))
        return
    if len(columns) == 1 and _is_large_fill(store, slots, columns[0]):
        row = columns[0][(0,) * slots.ndim].reshape(1, *store.shape)
        if store.fill(compact(np.unique(slots)), row):
            return
    if store.loans:
        columns = tuple(_apart_from(store.loans, column) for column in columns)
    distinct, from_end = np.unique(slots.ravel()[::-1], return_index=True)
    order = store.best_order(distinct)
    distinct, last = distinct[order], slots.size - 1 - from_end[order]
    steps = 1 + AT_ONCE_BYTES // max(1, len(columns) * store.envs * store.row_type.size)
    for part in blocks(len(distinct), steps * store.envs):
        places, count = np.unravel_index(last[part], (1, *slots.shape)), part.stop - part.start
        rows = (column[None][places].reshape(count, *store.shape) for column in columns)
        if len(columns) == 2:
            store.write_pairs(distinct[part], *rows)
        else:
            store.write(compact(distinct[part]), *rows)


def change_rows(
    store: Store, layout: Layout, slots: np.ndarray, change: Callable[[np.ndarray], object]
) -> None:
    """Let `change` write to a copy of the rows in those distinct slots, and store it."""

    def read_and_write() -> None:
        block = read_block(store, layout, Selection(slots, None, False))
        before = block.copy() if store.loans and store.loans.out else None
        change(block)
        if before is None or not (store.loans and block.size):
            return write_block(store, slots, block)
        old, new = (own.reshape(slots.size, -1).view(np.uint8) for own in (before, block))
        is_left = ~store.loans.patch(slots.ravel(), old, new)
        if is_left.any():
            write_block(store, slots.ravel()[is_left], block.reshape(-1, *layout.item)[is_left])

    store.alone(read_and_write)


def _apart_from(loans: Loans, block: Any) -> Any:
    """A copy of a value that is on loan, as in `a[1:] = a[:-1]`, since each piece changes loans."""
    if type(block) is not np.ndarray or not loans.contains(block):
        return block
    distinct = block[tuple(_ALL if stride else slice(1) for stride in block.strides)]
    return np.broadcast_to(distinct.copy(), block.shape)


def _is_large_fill(store: Store, slots: np.ndarray, block: Any) -> bool:
    if type(block) is not np.ndarray or slots.size * store.row_type.size < _LEAST_FILL_BYTES:
        return False
    steps = zip(slots.shape, block.strides, strict=False)
    return slots.size > store.envs and not any(stride for size, stride in steps if size > 1)
