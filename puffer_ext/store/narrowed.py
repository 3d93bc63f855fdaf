"""A store of float32 images that holds them as uint8 wherever that loses nothing."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from puffer_ext.atomic import StrPath
from puffer_ext.codec import Method, parse_method
from puffer_ext.codec.whole_numbers import as_bytes
from puffer_ext.engines.checks import Arrays, Exported, Json
from puffer_ext.engines.framing import is_image
from puffer_ext.engines.pieces import whole
from puffer_ext.engines.rows import RowType, as_matrix
from puffer_ext.engines.stacks import FLAT
from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.memory.slots import Slots, as_array, compact
from puffer_ext.store.base import Store
from puffer_ext.store.host import HostStore
from puffer_ext.store.stats import Stats, make_stats, sum_stats

VERSION = 1
FLOAT = np.dtype(np.float32)


def new_store(
    steps: int,
    envs: int,
    shape: Sequence[int],
    dtype: DTypeLike,
    method: str | Method,
    columns: int = 1,
    folder: StrPath | None = None,
) -> Store:
    """An empty store, narrowed if it is for float32 images."""
    wide = HostStore(steps, envs, shape, dtype, method, columns, folder=folder)
    if wide.dtype != FLOAT or parse_method(method).name == "none":
        return wide
    if not is_image(RowType(shape, np.uint8), FLAT):
        return wide
    return NarrowedStore(
        HostStore(steps, envs, shape, np.uint8, method, columns, folder=folder), wide
    )


class NarrowedStore(Store):
    """Each write goes to `narrow` if all its values are whole numbers up to 255, else to `wide`."""

    def __init__(self, narrow: Store, wide: Store, is_wide: np.ndarray | None = None) -> None:
        super().__init__(wide.steps, wide.envs, wide.shape, FLOAT, wide.method, wide.columns)
        self.narrow, self.wide = narrow, wide
        self.folder, self.device = wide.folder, wide.device
        self.is_wide = is_wide  # for each slot, from the first write that did not fit

    def successor(self) -> "NarrowedStore":
        store = type(self)(self.narrow.successor(), self.wide.successor())
        store.notices = self.notices
        return store

    @property
    def filled(self) -> int:
        return max(self.narrow.filled, self.wide.filled)

    def _write(self, slots: Slots, values: tuple[Any, ...]) -> None:
        if not len(slots):
            return
        count, numbers = len(slots) // len(values), as_array(slots)
        smalls = [self._narrowed(value, count) for value in values]
        fits = all(small is not None for small in smalls)
        if self.is_wide is None and not fits:
            self.is_wide = np.zeros(self.grid.slots, bool)
        target, other = (self.narrow, self.wide) if fits else (self.wide, self.narrow)
        target.write(slots, *(smalls if fits else values))
        if self.is_wide is not None:
            moved = numbers[self.is_wide[numbers] == fits]
            self.is_wide[numbers] = not fits
            # Zeros take almost no memory.
            if len(moved := moved[moved < other.filled * self.columns * self.envs]):
                other.write(compact(moved), 0)

    def _narrowed(self, value: Any, count: int) -> Any:
        rows = as_matrix(self.row_type.rows([value], count), count)
        return as_bytes(rows.view(FLOAT).reshape(count, *self.shape))

    def best_order(self, slots: np.ndarray) -> np.ndarray | slice:
        return (self.narrow if self.is_wide is None else self.wide).best_order(slots)

    def read(self, slots: np.ndarray, paired: bool = False) -> np.ndarray:
        return self.merged(slots, paired, lambda store, *where: store.read(*where), _as_floats)

    def merged(
        self, slots: Any, paired: bool, read: Callable[..., Any], widen: Callable[[Any], Any]
    ) -> Any:
        """`read(store, slots, paired)` of each one's own slots, as a float32 array or tensor."""

        def merge() -> Any:
            own = None if self.is_wide is None else self.is_wide[slots]
            if own is None or not own.any():
                return widen(read(self.narrow, slots, paired))
            batch = read(self.wide, slots, paired)
            if not own.all():
                batch[~own] = widen(read(self.narrow, slots[~own], False))
            return batch

        return self._lock.read(merge)

    def stats(self) -> Stats:
        both = sum_stats([self.narrow.stats(), self.wide.stats()])
        slots = self.filled * self.columns * self.envs
        return make_stats(
            slots * self.row_type.size,
            both["host_bytes"] + (0 if self.is_wide is None else slots),
            both["peak_bytes"],
            both["codec_seconds"],
            both["device_bytes"],
            both["disk_bytes"],
        )

    def check(self) -> None:
        self.narrow.check()
        self.wide.check()

    def _with_inner_stores(self) -> list[Store]:
        return [self, self.narrow, self.wide]

    def export(self) -> tuple[Json, Exported]:
        meta: Json = {"narrowed": VERSION}
        arrays: Exported = {}
        for name, store in (("narrow", self.narrow), ("wide", self.wide)):
            meta[name], own = store.export()
            arrays |= {f"{name}/{key}": array for key, array in own.items()}
        if self.is_wide is not None:
            arrays["is_wide"] = self.is_wide[: self.filled * self.columns * self.envs]
        return meta, arrays

    @classmethod
    def from_parts(cls, meta: Json, arrays: Arrays, narrow: Store, wide: Store) -> "NarrowedStore":
        """The inverse of `export`, given the two stores that it describes."""
        if meta["narrowed"] != VERSION:
            raise UsageError(
                f"its float32 images have format version {meta['narrowed']!r:.20}, and this "
                f"puffer-ext reads version {VERSION}. Upgrade puffer-ext."
            )
        store, sizes = cls(narrow, wide), ("steps", "envs", "columns", "shape")
        alike = all(getattr(narrow, name) == getattr(wide, name) for name in sizes)
        if not alike or (narrow.dtype, wide.dtype) != (np.uint8, FLOAT):
            raise DamagedDataError("the two stores of its float32 images do not match")
        if (flags := arrays.get("is_wide")) is not None:
            step_slots = store.columns * store.envs
            if (flags.dtype, flags.shape) != (bool, (store.filled * step_slots,)):
                raise DamagedDataError("it does not say which store has each image")
            store.is_wide = np.zeros(store.steps * step_slots, bool)
            store.is_wide[: flags.shape[0]] = whole(flags)
        return store


def _as_floats(batch: np.ndarray) -> np.ndarray:
    return batch.astype(FLOAT)
