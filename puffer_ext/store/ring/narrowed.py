"""A ring of float32 images that holds them as uint8 wherever that loses nothing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from puffer_ext.atomic import StrPath
from puffer_ext.codec import Method, parse_method
from puffer_ext.codec.whole_numbers import as_bytes
from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.store.checks import Arrays, Exported, Json
from puffer_ext.store.framing import is_image
from puffer_ext.store.pieces import whole
from puffer_ext.store.protocol import Slots, as_array
from puffer_ext.store.ring.base import Ring
from puffer_ext.store.ring.ring import FrameRing
from puffer_ext.store.rows import RowType
from puffer_ext.store.stacks import FLAT
from puffer_ext.store.stats import Stats, make_stats, sum_stats

VERSION = 1
FLOAT = np.dtype(np.float32)


def new_ring(
    rows: int,
    envs: int,
    shape: Sequence[int],
    dtype: DTypeLike,
    method: str | Method,
    columns: int = 1,
    folder: StrPath | None = None,
) -> Ring:
    """An empty ring, narrowed if it is for float32 images."""
    wide = FrameRing(rows, envs, shape, dtype, method, columns, folder=folder)
    if wide.dtype != FLOAT or parse_method(method).name == "none":
        return wide
    if not is_image(RowType(shape, np.uint8), FLAT):
        return wide
    return NarrowedRing(
        FrameRing(rows, envs, shape, np.uint8, method, columns, folder=folder), wide
    )


class NarrowedRing(Ring):
    """Each write goes to `narrow` if all its values are whole numbers up to 255, else to `wide`."""

    def __init__(self, narrow: Ring, wide: Ring, is_wide: np.ndarray | None = None) -> None:
        super().__init__(wide.rows, wide.envs, wide.shape, FLOAT, wide.method, wide.columns)
        self.narrow, self.wide = narrow, wide
        self.is_wide = is_wide  # for each slot, from the first write that did not fit

    def successor(self) -> "NarrowedRing":
        ring = type(self)(self.narrow.successor(), self.wide.successor())
        ring.notices = self.notices
        return ring

    @property
    def filled(self) -> int:
        return max(self.narrow.filled, self.wide.filled)

    def write_pair(self, row: int, obs: Any, next_obs: Any) -> None:
        self.write(row, 0, obs)
        self.write(row, 1, next_obs)

    def assign(self, slots: Slots, rows: Any) -> None:
        if len(slots):
            self._lock.write(self._assign, slots, rows, self._narrowed(rows))

    def _narrowed(self, rows: Any) -> Any:
        return as_bytes(rows.view(FLOAT))

    def _assign(self, slots: Slots, rows: Any, small: Any) -> None:
        fits, numbers = small is not None, as_array(slots)
        if self.is_wide is None and not fits:
            self.is_wide = np.zeros(self.rows * self.columns * self.envs, bool)
        target, other = (self.narrow, self.wide) if fits else (self.wide, self.narrow)
        target.assign(slots, small if fits else rows)
        if self.is_wide is not None:
            moved = numbers[self.is_wide[numbers] == fits]
            self.is_wide[numbers] = not fits
            # Zeros take almost no memory.
            if len(moved := moved[moved < other.filled * self.columns * self.envs]):
                other.assign(moved, np.zeros((len(moved), other.row_type.size), np.uint8))

    def read(self, slots: np.ndarray, paired: bool = False) -> np.ndarray:
        return self.merged(slots, paired, lambda ring, *where: ring.read(*where), _as_floats)

    def merged(
        self, slots: Any, paired: bool, read: Callable[..., Any], widen: Callable[[Any], Any]
    ) -> Any:
        """`read(ring, slots, paired)` of each ring's own slots, as one float32 array or tensor."""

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

    @contextmanager
    def _unchanged(self, slots: np.ndarray | None) -> Iterator[None]:
        self.narrow._settle()  # here, since this ring's lock now keeps further writes out
        self.wide._settle()
        with self.narrow._unchanged(slots), self.wide._unchanged(slots):
            yield

    def export(self) -> tuple[Json, Exported]:
        meta: Json = {"narrowed": VERSION}
        arrays: Exported = {}
        for name, ring in (("narrow", self.narrow), ("wide", self.wide)):
            meta[name], own = ring.export()
            arrays |= {f"{name}/{key}": array for key, array in own.items()}
        if self.is_wide is not None:
            arrays["is_wide"] = self.is_wide[: self.filled * self.columns * self.envs]
        return meta, arrays

    @classmethod
    def from_parts(cls, meta: Json, arrays: Arrays, narrow: Ring, wide: Ring) -> "NarrowedRing":
        """The inverse of `export`, given the two rings that it describes."""
        if meta["narrowed"] != VERSION:
            raise UsageError(
                f"its float32 images have format version {meta['narrowed']!r:.20}, and this "
                f"puffer-ext reads version {VERSION}. Upgrade puffer-ext."
            )
        ring, sizes = cls(narrow, wide), ("rows", "envs", "columns", "shape")
        alike = all(getattr(narrow, name) == getattr(wide, name) for name in sizes)
        if not alike or (narrow.dtype, wide.dtype) != (np.uint8, FLOAT):
            raise DamagedDataError("the two rings of its float32 images do not match")
        if (flags := arrays.get("is_wide")) is not None:
            row_slots = ring.columns * ring.envs
            if (flags.dtype, flags.shape) != (bool, (ring.filled * row_slots,)):
                raise DamagedDataError("it does not say which ring has each image")
            ring.is_wide = np.zeros(ring.rows * row_slots, bool)
            ring.is_wide[: flags.shape[0]] = whole(flags)
        return ring


def _as_floats(batch: np.ndarray) -> np.ndarray:
    return batch.astype(FLOAT)
