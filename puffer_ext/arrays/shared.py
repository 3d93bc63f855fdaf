"""What the arrays of one `zeros` or `zeros_pair` share. Pickled together, they still share it.

Saved pickles call the two `restore` functions by module and name, so none of those may change.
"""

import math
from pathlib import Path
from typing import Any

from numpy.typing import DTypeLike

from puffer_ext.arrays.layout import Layout, Shape, dense_strides
from puffer_ext.arrays.stepping import Stepping
from puffer_ext.atomic import StrPath
from puffer_ext.codec.delta.records import LINE
from puffer_ext.forking import unforked
from puffer_ext.store import HostStore, Stats, Store
from puffer_ext.store.episodes import MAGIC, EpisodeStore


class Shared:
    def __init__(self, store: Store, has_views: bool = False) -> None:
        """`has_views`: whether integers and slices give true views, and not copies."""
        self.store, self.has_views = store, has_views
        self.stepping: Stepping | None = None

    def watch_axes(self) -> None:
        """For arrays whose user chose the axis of time, and so can choose another."""
        store = self.store
        if store.envs > 1 and store.method.name != "none" and store.row_type.size >= LINE:
            self.stepping = Stepping(store)

    def stats(self) -> Stats:
        return self.store.stats()

    def is_copied_dense(self, layout: Layout) -> bool:
        """A view is, if it takes less when it is decoded than all the compressed rows do."""
        rows, store = math.prod(layout.lead), self.store
        is_part = rows != store.steps * store.envs
        return is_part and rows * store.row_type.size < self.stats()["held_bytes"]

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_with_views if self.has_views else restore, (self._payload(),)

    def _payload(self) -> Any:
        if isinstance(self.store, EpisodeStore):
            return bytes(self.store.data)
        with unforked:
            from puffer_ext.files.stores import dump_stores  # as in `loaded`

        return dump_stores([self.store], self.store.folder)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy stays in the original's folder, which a pickle leaves out."""
        if self.store.is_read_only:
            return self
        function, arguments = self.__reduce__()
        return function(*arguments, self.store.folder)


def restore(payload: Any, folder: Path | None = None) -> Shared:
    return Shared(loaded(payload, folder))


def restore_with_views(payload: Any, folder: Path | None = None) -> Shared:
    return Shared(loaded(payload, folder), has_views=True)


def loaded(payload: Any, folder: Path | None) -> Store:
    if isinstance(payload, bytes) and payload.startswith(MAGIC):
        return EpisodeStore(payload)
    with unforked:
        from puffer_ext.files.stores import load_stores  # which needs packages that arrays do not

    return load_stores(payload, folder)[0]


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
