"""What a file of `puffer_ext.save` holds. It needs no torch to be read."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from puffer_ext.engines.checks import (
    as_damage,
    describe_dtype,
    dtype_from,
    require,
    require_version,
    under,
)
from puffer_ext.engines.pieces import Pieces, Sliceable, pieces_of
from puffer_ext.errors import DamagedDataError
from puffer_ext.files import checks, container
from puffer_ext.files.checks import Json
from puffer_ext.files.stores import restored, write_stores
from puffer_ext.memory.limits import require_memory
from puffer_ext.memory.region import Region
from puffer_ext.store import Store
from puffer_ext.store.base import holding
from puffer_ext.store.episodes import EpisodeStore
from puffer_ext.store.order import Level

KIND, VERSION = "arrays", 1
_ALIGNMENT = 64


class Plain(NamedTuple):
    """An array that is not compressed."""

    values: Sliceable | Pieces


def write(
    file: BinaryIO, described: dict[str, Json], sources: dict[str, Store | Plain], read: list[Store]
) -> None:
    """Each array's description gets the number of its store, or else its shape and dtype.

    `read` has all the stores that are read, for small views too, so that they are locked together.
    """
    numbers: dict[Store, int] = {}
    entries, plain = {}, {}
    for place, (name, source) in enumerate(sources.items()):
        if isinstance(source, Plain):
            values = source.values
            dtype = describe_dtype(values.dtype)
            entries[name] = described[name] | {"shape": [*values.shape], "dtype": dtype}
            plain[f"plain.{place}"] = _storable(values)
        else:
            entries[name] = described[name] | {"store": numbers.setdefault(source, len(numbers))}
            if not source.is_read_only:
                entries[name]["order"] = source.order.levels
    meta = {"arrays": VERSION, "entries": entries}
    holding(read, lambda: write_stores(file, numbers, meta, KIND, plain))


def _storable(values: Sliceable | Pieces) -> Sliceable | Pieces:
    """As bytes, unless safetensors has its dtype."""
    if values.dtype in container.DTYPES.values():
        return values
    return Pieces(
        (container.nbytes(values),),
        np.dtype(np.uint8),
        lambda: (np.ascontiguousarray(own).reshape(-1).view(np.uint8) for own in pieces_of(values)),
    )


class SavedArrays:
    """A checked file, whose arrays are read one by one while it is open."""

    def __init__(self, file: BinaryIO) -> None:
        _, meta, self._arrays = container.verify(file, KIND, "Checking")
        require_version(meta.get("arrays"), VERSION, "its arrays have")
        self.entries: dict[str, Json] = checks.field(meta, "entries", dict)
        self._stores = checks.field(meta, "observations", list)
        for name in self.entries:
            if "store" in checks.field(self.entries, name, dict):
                checks.integer(self.entries[name], "store", 0, len(self._stores) - 1)
        self._by_store: dict[str, dict[str, Any]] = {}
        for name, array in self._arrays.items():
            self._by_store.setdefault(name.partition("/")[0], {})[name] = array

    def stores(self, shelf: "Shelf") -> Iterator[Store]:
        for number, meta in enumerate(self._stores):
            prefix = f"observations.{number}"
            arrays = under(prefix, self._by_store.get(prefix, {}))
            if _is_episode(meta):
                if (data := arrays.get("bytes")) is None or data.dtype != np.uint8:
                    raise DamagedDataError("an episode has no bytes")
                yield EpisodeStore(shelf.copy_of(data).reshape(-1), shelf.folder)
            else:
                yield restored(meta, arrays, shelf.folder)

    def plain(self) -> Iterator[tuple[str, Sliceable, tuple[int, ...], np.dtype]]:
        """Each plain array's name, stored form, shape and dtype."""
        for place, (name, entry) in enumerate(self.entries.items()):
            if "store" not in entry:
                with as_damage():
                    dtype = dtype_from(entry["dtype"])
                    stored, shape = self._arrays[f"plain.{place}"], checks.shape(entry, 2**56)
                size = math.prod(shape) * dtype.itemsize
                if dtype.hasobject or dtype.shape or container.nbytes(stored) != size:
                    raise DamagedDataError(f"the array {name!r:.60} does not fit its description")
                yield name, stored, shape, dtype

    def sizes(self) -> Sequence[int]:
        """Of all that `Shelf.copy_of` may be given."""
        own = (name for name in self._arrays if name.startswith("plain."))
        episodes = (
            f"observations.{number}/bytes"
            for number, meta in enumerate(self._stores)
            if _is_episode(meta)
        )
        return [container.nbytes(self._arrays[n]) for n in (*own, *episodes) if n in self._arrays]


def _is_episode(meta: Any) -> bool:
    return isinstance(meta, dict) and "episode" in meta


def checked_layout(entry: Json, item: tuple[int, ...], slots: int) -> tuple[Any, ...]:
    """The fields of its `Layout`, for a store of so many slots with that shape."""
    with as_damage():
        lead, own, strides, offset, earlier, start = entry["layout"]
        require(_are_sizes([*own, offset]), "a view has no sizes")
        require(math.prod(own) == math.prod(item), "a view's rows are not its store's")
        given = [(lead, strides, start), *((a, b, sum(rest)) for a, b, *rest in earlier)]
        (lead, strides, start), *before = checked_levels(given, slots - offset)
        return lead, tuple(own), strides, offset, tuple(before), start


def checked_levels(given: Any, slots: int) -> list[Level]:
    """Those of an `Order`, for a store of so many slots."""
    with as_damage():
        levels = [(tuple(sizes), tuple(strides), start) for sizes, strides, start in given]
        require(all(_are_sizes([*a, *b, c]) for a, b, c in levels), "a view has no sizes")
        ends = [*(math.prod(sizes) for sizes, _, _ in levels[1:]), slots]
        for (sizes, steps, first), end in zip(levels, ends, strict=True):
            last = first + sum((size - 1) * step for size, step in zip(sizes, steps, strict=True))
            require(last < end or 0 in levels[0][0], "a view lies outside its store")
        return levels


def _are_sizes(numbers: list[Any]) -> bool:
    return all(type(number) is int and 0 <= number < 1 << 62 for number in numbers)


class Shelf:
    """Where episodes and plain arrays go: into memory, or all into one file in a folder."""

    def __init__(self, folder: Path | None, sizes: Sequence[int]) -> None:
        self.folder, self._taken = folder, 0
        self._region = Region(np.uint8, (), folder) if folder else None
        if self._region:
            self._region.reserve(sum(sizes) + _ALIGNMENT * (len(sizes) + 1))

    def copy_of(self, stored: Sliceable) -> np.ndarray:
        """Its flat bytes."""
        size = container.nbytes(stored)
        if self._region:
            out = self._region.array[self._taken : self._taken + size]
            self._taken += size + -size % _ALIGNMENT
        else:
            try:
                require_memory(size, is_routine=True)
                out = np.empty(size, np.uint8)
            except MemoryError as error:
                raise MemoryError(
                    f"The arrays do not fit in memory: {error}. Load them with storage_dir=FOLDER "
                    "to keep them on a disk."
                ) from None
        at = 0
        for piece in pieces_of(stored):
            out[at : at + piece.nbytes] = piece.reshape(-1).view(np.uint8)
            at += piece.nbytes
        return out
