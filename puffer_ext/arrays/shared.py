"""What the arrays of one `zeros` or `zeros_pair` share. Pickled together, they still share it.

Saved pickles call the two `restore` functions by module and name, so none of those may change.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numpy.typing import DTypeLike

from puffer_ext.arrays.layout import Layout, Shape, dense_strides
from puffer_ext.arrays.sealing import Sealed
from puffer_ext.arrays.stepping import Stepping
from puffer_ext.atomic import StrPath
from puffer_ext.codec.delta.records import LINE
from puffer_ext.forking import unforked
from puffer_ext.legacy.orders import store_without_order
from puffer_ext.store import HostStore, Stats, Store
from puffer_ext.store.episodes import MAGIC, EpisodeStore
from puffer_ext.store.order import Level, Order

Levels = Sequence[Level] | None  # of a store's order


class Shared:
    has_order = True  # unless it was loaded from data that lacks its store's order
    resizable: tuple[tuple[Any, Layout], ...] = ()  # weak references to such arrays

    def __init__(self, store: Store, has_views: bool = False) -> None:
        """`has_views`: whether integers and slices stay compressed until they are used."""
        self.store, self.has_views = store, has_views
        self.stepping: Stepping | None = None

    def watch_axes(self) -> None:
        """For arrays whose user chose the axis of time, and so can choose another."""
        store = self.store
        if store.envs > 1 and store.method.name != "none" and store.row_type.size >= LINE:
            self.stepping = Stepping(store)

    def with_store(self, store: Store) -> Any:
        """The same for a twin of its store."""
        return self if store is self.store else Shared(store, self.has_views)

    def current_store(self) -> Store:
        """The store, for a use that goes past this object."""
        return self.store

    def showing(self, layout: Layout) -> Any:
        """What a loaded array with that layout shares."""
        return self if self.has_order else self.with_store(store_without_order(self.store, layout))

    def stats(self) -> Stats:
        return self.store.stats()

    def is_copied_dense(self, layout: Layout) -> bool:
        """A view is, if it takes less when it is decoded than all the compressed rows do."""
        rows, store = math.prod(layout.lead), self.store
        is_part = rows != store.steps * store.envs
        if store.by_env:  # a trainer's segments have no stored form
            return True
        return is_part and rows * store.row_type.size < self.stats()["held_bytes"]

    def __reduce__(self) -> tuple[Any, ...]:
        function = restore_with_views if self.has_views else restore
        return function, (self.payload(), None, self._sealed_order())

    def payload(self) -> Any:
        store = self.current_store()
        if isinstance(store, EpisodeStore):
            return bytes(store.data)
        with unforked:
            from puffer_ext.files.stores import dump_stores  # as in `loaded`

        return dump_stores([store], store.folder)

    def _sealed_order(self) -> Sealed | None:
        return None if self.store.is_read_only else Sealed(self.store.order.levels)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy stays in the original's folder, which a pickle leaves out."""
        if self.store.is_read_only:
            return self
        function, arguments = self.__reduce__()
        return function(*arguments[:-2], self.store.folder, self.store.order.levels)


def restore(payload: Any, folder: Path | None = None, levels: Levels = None) -> Shared:
    shared = Shared(loaded(payload, folder, levels))
    shared.has_order = levels is not None
    return shared


def restore_with_views(payload: Any, folder: Path | None = None, levels: Levels = None) -> Shared:
    shared = restore(payload, folder, levels)
    shared.has_views = True
    return shared


def loaded(payload: Any, folder: Path | None, levels: Levels) -> Store:
    if isinstance(payload, bytes) and payload.startswith(MAGIC):
        return EpisodeStore(payload)
    with unforked:
        from puffer_ext.files.stores import load_stores  # which needs packages that arrays do not

    store = load_stores(payload, folder)[0]
    if levels is not None:
        store.order = Order(levels)
    return store


def empty_store(
    columns: int,
    lead: Shape,
    item: Shape,
    dtype: DTypeLike,
    method: str,
    folder: StrPath | None,
    inner_steps: Shape = (),
) -> Store:
    """One for arrays of shape (steps, *envs, *inner_steps, *item)."""
    steps, envs = lead[0] * math.prod(inner_steps), math.prod(lead[1:])
    return HostStore(steps, envs, item, dtype, method, columns, folder)


def layouts_of(store: Store, lead: Shape, inner_steps: Shape = ()) -> list[Layout]:
    """Those arrays' layouts, one for each column."""
    step = store.columns * store.envs
    outer, *inner = (step * stride for stride in dense_strides((lead[0], *inner_steps)))
    strides = outer, *dense_strides(lead[1:]), *inner
    return [
        Layout(lead + inner_steps, store.shape, strides, column * store.envs)
        for column in range(store.columns)
    ]
