"""The store of a saved array, in memory or left in its file.

Pickles name `SavedStore` by module and name, so neither may change.
"""

import math
import operator
from typing import Any

import numpy as np

from puffer_ext.codec.delta.workspace import aligned_empty
from puffer_ext.engines.checks import Exported, as_damage, dtype_from, require
from puffer_ext.engines.pieces import pieces_of
from puffer_ext.engines.rows import RowType
from puffer_ext.files import checks
from puffer_ext.files.arrays import Shelf
from puffer_ext.files.checks import Json
from puffer_ext.files.container import nbytes
from puffer_ext.files.spans import Span
from puffer_ext.files.stores import restored
from puffer_ext.forking import cached_property
from puffer_ext.store import Store
from puffer_ext.store.base import AT_ONCE_BYTES, MOST_SLOTS
from puffer_ext.store.episodes import EpisodeStore, ReadOnlyStore
from puffer_ext.store.notices import Notices
from puffer_ext.store.stats import Stats, make_stats


def store_of(entry: Json, spans: dict[str, Span], shelf: Shelf | None) -> Store:
    """That of a compressed array. Without a shelf, an episode stays in its file."""
    if "spans" in entry:
        store = restored(entry["store"], spans, shelf.folder if shelf else None)
        if shelf:
            shelf.advance(sum(map(nbytes, spans.values())))
        return store
    data = spans["bytes"]
    return EpisodeStore(shelf.copy_of(data), shelf.folder) if shelf else EpisodeStore(data)


def plain_form(entry: Json, spans: dict[str, Span]) -> tuple[tuple[int, ...], np.dtype]:
    """A plain array's shape and dtype."""
    with as_damage():
        shape, dtype = checks.shape(entry, 2**56), dtype_from(entry["dtype"])
        fits = math.prod(shape) * dtype.itemsize == len(spans["bytes"])
    require(fits and not (dtype.hasobject or dtype.shape), "an array does not fit its description")
    return shape, dtype


class SavedStore(ReadOnlyStore):
    """It reads nothing until its rows are wanted, so damage to them spoils no other array."""

    _REFUSAL = (
        "An array that was loaded with mmap=True cannot be changed. Change a copy, such as "
        "np.array(array) or tensor.clone(), or load the file without mmap."
    )

    def __init__(self, entry: Json, spans: dict[str, Span]) -> None:
        self._entry, self._spans, self.notices = entry, spans, Notices()
        self.is_plain = "store" not in entry
        if self.is_plain:
            shape, dtype = plain_form(entry, spans)
            # A row is read whole, so it should be no large part of the array.
            axes = min(1, len(shape))
            while axes < len(shape) and math.prod(shape[axes:]) * dtype.itemsize > AT_ONCE_BYTES:
                axes += 1
            self.lead = shape[:axes]
            self.steps, self.row_type = math.prod(self.lead), RowType(shape[axes:], dtype)
        elif "rows" in entry:
            with as_damage():
                *sizes, shape, dtype = entry["rows"]
                self.steps, self.columns, self.envs = map(operator.index, sizes)
                require(self.steps >= 0 < min(self.columns, self.envs), "it has no rows")
                require(self.grid.slots <= MOST_SLOTS, "it has too many rows")
                self.row_type = RowType(shape, dtype_from(dtype))
        else:  # Version 1 has them only in the store itself.
            self._store = store = store_of(entry, spans, None)
            self.steps, self.columns, self.envs = store.steps, store.columns, store.envs
            self.row_type = store.row_type
        self.shape, self.dtype = self.row_type.shape, self.row_type.dtype

    def __reduce__(self) -> tuple[Any, ...]:
        return SavedStore, (self._entry, self._spans)

    @cached_property
    def _store(self) -> Store:
        store = store_of(self._entry, self._spans, None)
        is_alike = (store.grid, store.shape, store.dtype) == (self.grid, self.shape, self.dtype)
        require(is_alike, "an array does not fit its description")
        return store

    def read_stored(self, slots: np.ndarray, paired: bool = False) -> np.ndarray:
        return np.ndarray(slots.shape + self.shape, self.dtype, self._read(slots.ravel()))

    def read_run(self, slots: range) -> np.ndarray:
        return self._read(slots)

    def _read(self, slots: Any) -> np.ndarray:
        try:
            if not self.is_plain:
                store = self._store
                return store.read_run(slots) if isinstance(slots, range) else store.read(slots)
            out = aligned_empty(len(slots), self.row_type.size)
            if out.size:
                self._spans["bytes"].gather(0, slots, out)
            return out
        except ValueError:
            # Entered only now, as it would add a tenth to the time of a short read.
            with checks.naming(next(iter(self._spans.values())).file.path):
                raise

    def stats(self) -> Stats:
        disk = sum(map(nbytes, self._spans.values()))
        loaded = vars(self).get("_store") if "spans" in self._entry else None
        host = loaded.stats()["host_bytes"] if loaded else 0
        return make_stats(self.grid.slots * self.row_type.size, host, 0, 0.0, disk=disk)

    def check(self) -> None:
        for span in self._spans.values():
            for _ in pieces_of(span):
                pass
        if not self.is_plain:
            self._store.check()

    def export(self) -> tuple[Json, Exported]:
        return self._entry["store"], {**self._spans}
