"""Arrays that were saved without the order in which their dense twin has its rows."""

import math

from puffer_ext.arrays.layout import Layout
from puffer_ext.arrays.views import order_of_columns
from puffer_ext.store import Store
from puffer_ext.store.order import Order


def store_without_order(store: Store, layout: Layout) -> Store:
    """The store for an array that was saved without its store's order.

    The first array that has all of a column sets the order. One that may be no view gets a twin.
    """
    if store.is_read_only or 0 in layout.lead:
        return store
    lead, strides, _ = layout.levels[-1]
    if math.prod(lead) == store.steps * store.envs and len(layout.earlier) < 2:
        own = order_of_columns(store, lead, strides)
        if vars(store).setdefault("order", own).is_like(own):
            return store
    time_first = order_of_columns(store, (store.steps, store.envs), (store.columns * store.envs, 1))
    if store.order.is_like(time_first) and not layout.earlier:
        return store
    return store.twin(Order(layout.levels))
