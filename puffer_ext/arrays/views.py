"""What a dense array gives as a view: rows on loan, and the reshapes that it would have to copy."""

import operator
from itertools import accumulate

import numpy as np

from puffer_ext.arrays.layout import Layout, Shape, dense_strides
from puffer_ext.arrays.selection import before_decoding, select
from puffer_ext.store import Store
from puffer_ext.store.base import AT_ONCE_BYTES
from puffer_ext.store.order import Order, merged_axes


def view_of_run(store: Store, layout: Layout, run: range, lead: Shape) -> np.ndarray:
    """Consecutive slots as plain memory. Those of an episode are a read-only copy."""
    count, size = len(run), store.row_type.size
    if count * size > AT_ONCE_BYTES or count >= store.steps * store.envs:
        before_decoding(store, layout, count, True)
    if store.is_read_only or not size:
        return _copy(store, store.read_run(run), lead + layout.item)
    first = store.order.places(run.start)
    if count == 1 or store.order.is_run(first, count):
        return (store.loans or store.ledger()).lend_run(first, run, lead + layout.item)
    following = [run.start + step for step in dense_strides(lead)]
    return _lend(store, run.start, following, lead, layout.item)


def view_of_slots(store: Store, layout: Layout, slots: np.ndarray) -> np.ndarray:
    """The same for any slots that integers and slices have picked."""
    before_decoding(store, layout, slots.size, True)
    if store.is_read_only or not (store.row_type.size and slots.size):
        return _copy(store, store.read(slots), slots.shape + layout.item)
    following = [slots.item(step % slots.size) for step in dense_strides(slots.shape)]
    return _lend(store, slots.item(0), following, slots.shape, layout.item)


def view_of_all(store: Store, layout: Layout) -> np.ndarray:
    if run := layout.run(...):
        return view_of_run(store, layout, *run)
    return view_of_slots(store, layout, select(layout, (), store.row_type.size).slots)


def _copy(store: Store, data: np.ndarray, shape: Shape) -> np.ndarray:
    rows: np.ndarray = np.ndarray(shape, store.dtype, data)
    rows.setflags(not store.is_read_only)
    return rows


def _lend(store: Store, slot: int, following: list[int], lead: Shape, item: Shape) -> np.ndarray:
    """`following` has the slot that comes after the first along each axis."""
    first, strides = _places(store.order, slot, following, lead)
    return store.ledger().lend(first, lead, strides, item)


def _places(order: Order, slot: int, following: list[int], lead: Shape) -> tuple[int, Shape]:
    """The first row's place, and the strides in places. An axis of one row gets a dense stride."""
    first, strides, passed = order.places(slot), [], 1
    for size, neighbour in zip(lead[::-1], following[::-1], strict=True):
        strides.append(order.places(neighbour) - first if size > 1 else passed)
        passed *= size
    return first, tuple(strides[::-1])


def row_strides(store: Store, layout: Layout) -> Shape:
    """The strides, in rows, that the leading axes would have on a dense array."""
    axes = range(len(layout.lead))
    following = [layout.places([int(axis == moved) for axis in axes]) for moved in axes]
    return _places(store.order, layout.places([0] * len(axes)), following, layout.lead)[1]


def store_after_reshape(store: Store, old: Layout, new: Layout) -> Store:
    """The store itself where a dense reshape is a view, and else a twin of it.

    It is a view unless a new axis runs across a break in the strides.
    """
    if store.is_read_only or new.lead == old.lead or 0 in old.lead:
        return store
    if store.order.is_as_slots and new.earlier == old.earlier:  # as for `reshape(-1, *shape)`
        return store
    runs = [size for size, _ in merged_axes(old.lead, row_strides(store, old))]
    if {*accumulate(runs, operator.mul)} <= {*accumulate(new.lead[::-1], operator.mul)}:
        return store
    return store.twin(Order(new.levels))


def order_of_columns(store: Store, lead: Shape, strides: Shape) -> Order:
    """Each column is a dense array with those leading axes, whose strides count slots."""
    return Order([((store.columns, *lead), (store.envs, *strides), 0)])
