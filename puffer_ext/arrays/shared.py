"""The ring behind an array, its twin and their views. Arrays pickled together still share it.

Saved pickles call `restore` by module and name, so neither may change.
"""

import math
from pathlib import Path
from typing import Any

from numpy.typing import DTypeLike

from puffer_ext.atomic import StrPath
from puffer_ext.files.rings import dump_rings, load_rings
from puffer_ext.store import Ring, Stats
from puffer_ext.store.array.layout import Layout, Shape, dense_strides
from puffer_ext.store.ring.narrowed import new_ring
from puffer_ext.store.ring.scratch import checked_folder


class SharedRing:
    def __init__(self, ring: Ring, folder: Path | None = None) -> None:
        self.ring, self.folder = ring, folder

    def step_of(self, layout: Layout) -> tuple[int, int] | None:
        """The row and the column, if that view is one step of all envs."""
        ring, lead = self.ring, layout.lead
        batch, env = divmod(layout.offset, ring.envs)
        if env or layout.earlier or math.prod(lead) != ring.envs:
            return None
        return divmod(batch, ring.columns) if layout.strides == dense_strides(lead) else None

    def column_of(self, layout: Layout) -> int | None:
        """The column, if that view's first axis is all the ring's rows in their order."""
        ring = self.ring
        if not layout.lead or layout.lead[0] != ring.rows or not self.is_whole(layout):
            return None
        columns = [whole._replace(item=layout.item) for whole in layouts_of(ring, layout.lead)]
        return columns.index(layout) if layout in columns else None

    def is_whole(self, layout: Layout) -> bool:
        return math.prod(layout.lead) == self.ring.rows * self.ring.envs

    def stats(self) -> Stats:
        return self.ring.stats()

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (dump_rings([self.ring], self.folder),)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy stays in the original's folder, which a pickle leaves out."""
        function, arguments = self.__reduce__()
        return function(*arguments, self.folder)


def restore(payload: Any, folder: Path | None = None) -> SharedRing:
    return SharedRing(load_rings(payload, folder)[0], folder)


def empty_ring(
    columns: int,
    lead: Shape,
    item: Shape,
    dtype: DTypeLike,
    method: str,
    folder: StrPath | None,
    inner_steps: Shape = (),
) -> tuple[Ring, Path | None]:
    """One for arrays of shape (steps, *envs, *inner_steps, *item), and its folder."""
    folder = None if folder is None else checked_folder(folder)
    rows, envs = lead[0] * math.prod(inner_steps), math.prod(lead[1:])
    return new_ring(rows, envs, item, dtype, method, columns, folder), folder


def layouts_of(ring: Ring, lead: Shape, inner_steps: Shape = ()) -> list[Layout]:
    """Those arrays' layouts, one for each column."""
    step = ring.columns * ring.envs
    outer, *inner = (step * stride for stride in dense_strides((lead[0], *inner_steps)))
    strides = outer, *dense_strides(lead[1:]), *inner
    return [
        Layout(lead + inner_steps, ring.shape, strides, column * ring.envs)
        for column in range(ring.columns)
    ]
