"""`resize` along time, for the arrays of `zeros` and `zeros_pair`."""

import math
import operator
from collections.abc import Iterable
from typing import Any
from weakref import ref

import numpy as np

from puffer_ext.arrays.layout import Layout
from puffer_ext.arrays.selection import select, write_block
from puffer_ext.arrays.shared import Shared, layouts_of
from puffer_ext.arrays.views import order_of_columns
from puffer_ext.errors import UsageError
from puffer_ext.store import HostStore


def resizable(array: Any, shared: Shared, layout: Layout) -> Any:
    """Return a new or loaded array. It can be resized if it starts a column, with time first."""
    store, lead = shared.store, layout.lead
    if isinstance(store, HostStore) and lead and math.prod(lead[1:]) == store.envs:
        whole = layouts_of(store, (store.steps, *lead[1:]))
        is_time_first = store.order.is_like(
            order_of_columns(store, whole[0].lead, whole[0].strides)
        )
        if is_time_first and layout in [column._replace(lead=lead) for column in whole]:
            shared.resizable += ((ref(array), layout),)
    return array


def resize(array: Any, shared: Shared | None, sizes: tuple[Any, ...]) -> None:
    """The arrays of a pair are resized together. Each is told its layout by `_take_layout`."""
    given = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Iterable) else sizes
    shape, old = tuple(map(operator.index, given)), tuple(array.shape)
    arrays = [(own(), layout) for own, layout in (shared.resizable if shared else ())]
    if not (shared and any(own is array for own, _ in arrays)):
        raise UsageError(
            "Only an array from zeros or zeros_pair can be resized, if it is on the host with time "
            "first, and no view. Make a new one, and write new[:len(old)] = old."
        )
    if shape[1:] != old[1:] or not shape or shape[0] < 0:
        raise UsageError(
            f"An array of shape {old} cannot be resized to {shape}. Change only its first size."
        )
    if any(layout.lead[0] != old[0] for own, layout in arrays if own is not None):
        raise UsageError("A loaded view of this array is in the way of its resizing. Delete it.")
    store: Any = shared.store

    def change() -> None:
        store.grow(shape[0])
        # The steps between the two sizes are zeros from now on, whichever way it goes.
        stop = min(max(shape[0], old[0]), store.filled)
        for column in layouts_of(store, (store.steps, store.envs)):
            slots = select(column, slice(min(shape[0], old[0]), stop)).slots
            zero = np.zeros((), store.dtype)
            if slots.size:
                write_block(store, slots, np.broadcast_to(zero, slots.shape + store.shape))
        shared.resizable = ()
        for own, layout in arrays:
            if own is not None:
                own._take_layout(new := layout._replace(lead=(shape[0], *layout.lead[1:])))
                shared.resizable += ((ref(own), new),)

    store.alone(change)
