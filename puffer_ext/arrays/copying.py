"""`new[:] = old` between compressed arrays, a few megabytes at a time."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from puffer_ext.arrays.layout import Layout, dense_strides
from puffer_ext.arrays.selection import Selection
from puffer_ext.engines.pieces import blocks
from puffer_ext.store import Store
from puffer_ext.store.base import AT_ONCE_BYTES


def copied_in_pieces(
    store: Store,
    layout: Layout,
    select: Callable[[], Selection],
    source: Store,
    value: Layout,
    copy: Callable[[np.ndarray, Store, Layout], None],
) -> np.ndarray | None:
    """Assign `value`, a view of `source`, to what `select` picks from `layout`, a view of `store`.

    `copy` writes a smaller view to some slots. Returns all the slots, or None and writes nothing if
    the value is small, is for parts of rows, or has a shape that its library must judge.
    """
    if math.prod(value.lead) * source.row_type.size <= AT_ONCE_BYTES:
        return None
    slots, within, is_view = select()
    shape = slots.shape + layout.item
    missing = len(shape) - len(value.shape)
    if within is not None or missing < 0:
        return None
    value = value._replace(lead=(1,) * missing + value.lead, strides=(0,) * missing + value.strides)
    if not all(own in (1, size) for own, size in zip(value.shape, shape, strict=True)):
        return None
    if (
        source is store and not store.is_read_only
    ):  # the write may change rows that are yet to be read
        source = store.twin(store.order)
    axes = [axis for axis, size in enumerate(value.lead[: slots.ndim]) if size > 1]
    if is_view and slots.size:  # Time first, as rows share frames only when written in that order.
        gaps = [
            abs(slots.item(step % slots.size) - slots.item(0))
            for step in dense_strides(slots.shape)
        ]
        axes.sort(key=gaps.__getitem__, reverse=True)
    for own_slots, piece in _pieces(slots, value, source.row_type.size, axes):
        copy(own_slots, source, piece)
    return slots


def _pieces(
    slots: np.ndarray, value: Layout, row_bytes: int, axes: list[int]
) -> Iterator[tuple[np.ndarray, Layout]]:
    """Cut along the first of those axes, and along the next if that is not enough."""
    if (size := math.prod(value.lead) * row_bytes) <= AT_ONCE_BYTES or not axes:
        yield slots, value
        return
    count = value.lead[axes[0]]
    for block in blocks(count, max(1, count * AT_ONCE_BYTES // size)):
        index = *[slice(None)] * axes[0], block
        piece = value.sliced(index)
        assert piece
        yield from _pieces(slots[index], piece, row_bytes, axes[1:])
