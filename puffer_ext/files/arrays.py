"""What a file of `puffer_ext.save` holds, as docs/format.md specifies. It needs no torch."""

import json
import math
import os
from array import array
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from xxhash import xxh3_64_hexdigest

from puffer_ext.atomic import StrPath
from puffer_ext.engines.checks import as_damage, describe_dtype, require, require_version
from puffer_ext.engines.pieces import Pieces, Sliceable, pieces_of
from puffer_ext.files import checks, container
from puffer_ext.files.checks import Json
from puffer_ext.files.spans import OpenFile, Span, sums_size, write_span
from puffer_ext.memory.limits import require_memory
from puffer_ext.memory.region import Region
from puffer_ext.store import Store
from puffer_ext.store.base import holding
from puffer_ext.store.order import Level

KIND, VERSION = "arrays", 2
_ALIGNMENT = 64
_NUMBER = np.dtype("<u8")


class Plain(NamedTuple):
    """An array that is not compressed."""

    values: Sliceable | Pieces


class Writer:
    """Writes each array when it is added, and keeps only a few numbers of it."""

    def __init__(self) -> None:
        self._entries: dict[str, int] = {}  # Each as JSON, with its place. Arrays share them.
        self._arrays, self._spans, self._end = array("Q"), array("Q"), 0
        self._stores: WeakKeyDictionary[Store, tuple[Json, int]] = WeakKeyDictionary()

    def write(self, file: BinaryIO, add_all: Callable[[], Any]) -> None:
        """`add_all` calls `add` for each array, and returns the nest as JSON takes it."""
        index = {}

        def write_data(append: container.Append) -> None:
            self._append = append
            index["nest"] = add_all()
            index["entries"] = [*map(json.loads, self._entries)]

        def write_index(append: container.Append) -> None:
            text = json.dumps(index, ensure_ascii=False, separators=(",", ":"))
            append(text.encode(errors="surrogatepass"))

        streams: dict[str, Any] = {
            "data": write_data,
            "spans": lambda append: append(self._spans.tobytes()),
            "arrays": lambda append: append(self._arrays.tobytes()),
            "index": write_index,
        }
        container.write_streams(file, KIND, {"arrays": VERSION}, streams)

    def add(self, described: Json, source: Store | Plain, advance: Callable[[int], Any]) -> int:
        """Returns the array's number. `advance` is told of the bytes as they are written."""
        if isinstance(source, Plain):
            held = {"shape": source.values.shape, "dtype": describe_dtype(source.values.dtype)}
            first = self._add_span(source.values, advance)
        else:
            if source not in self._stores:
                self._stores[source] = holding([source], lambda: self._add_store(source, advance))
            held, first = self._stores[source]
        entry = json.dumps(described | held, default=int)
        self._arrays.extend((self._entries.setdefault(entry, len(self._entries)), first))
        return len(self._arrays) // 2 - 1

    def _add_store(self, store: Store, advance: Callable[[int], Any]) -> tuple[Json, int]:
        meta, arrays = store.export()
        rows = store.steps, store.columns, store.envs, store.shape, describe_dtype(store.dtype)
        held: Json = {"store": meta, "rows": rows}
        if "episode" not in meta:
            held["spans"] = {name: (own.shape, own.dtype.name) for name, own in arrays.items()}
        if not store.is_read_only:
            held["order"] = store.order.levels
        # A store is known by its first span, so an empty one needs a span too.
        numbers = [self._add_span(own, advance) for own in arrays.values() or [np.empty(0)]]
        return held, numbers[0]

    def _add_span(self, values: Sliceable | Pieces, advance: Callable[[int], Any]) -> int:
        size, checksum = write_span(self._append, pieces_of(values), advance)
        assert size == container.nbytes(values), "an array is not as long as its shape"
        self._spans.extend((self._end, size, checksum))
        self._end += size + sums_size(size)
        return len(self._spans) // 3 - 1


class SavedArrays:
    """A file's checked index. `arrays` has each array's place in `entries`, and its first span."""

    def __init__(self, path: StrPath, file: BinaryIO) -> None:
        header = container.read_header(file, KIND)
        self._start = file.tell()
        file.seek(0)
        self.file = OpenFile(os.path.realpath(path), file.read(container.PREAMBLE_BYTES))
        self.version = checks.integer(header.meta, "arrays")
        if self.version != 1:
            require_version(self.version, VERSION, "its arrays have")
        with as_damage():
            stored = {entry.name: entry for entry in header.entries}
            if self.version == 1:
                self._index_version_1(header.meta, stored)
            else:
                self._read_index(stored)

    def _read_index(self, stored: dict[str, container.Entry]) -> None:
        def read(name: str) -> bytes:
            own = stored[name]
            data = self.file.read(self._start + own.start, own.stop - own.start)
            require(
                xxh3_64_hexdigest(data) == own.checksum, "its index does not match its checksum"
            )
            return data

        index = checks.parse_json(read("index"), "its index")
        self.nest, self.entries = index["nest"], checks.field(index, "entries", list)
        self.arrays = np.frombuffer(read("arrays"), _NUMBER).reshape(-1, 2)
        self._spans = np.frombuffer(read("spans"), _NUMBER).reshape(-1, 3)
        data, (starts, sizes, _) = stored["data"], self._spans.T
        require(data.start == 0 and (self._spans[:, :2] <= data.stop).all(), "a span is too long")
        require(starts + sizes + sums_size(sizes) <= data.stop, "a span is too long")
        require(self.arrays < (len(self.entries), len(self._spans)), "an array has no span")
        require(all(type(entry) is dict for entry in self.entries), "an array has no description")

    def _index_version_1(self, meta: Json, stored: dict[str, container.Entry]) -> None:
        """It is one flat dict, and each span is an array of the container."""
        groups: dict[str, list[container.Entry]] = {}
        for own in stored.values():
            groups.setdefault(own.name.partition("/")[0], []).append(own)
        spans = [own for group in groups.values() for own in group]
        places = {own.name: place for place, own in enumerate(spans)}
        entries, stores = checks.field(meta, "entries", dict), meta["observations"]
        self.nest, self.entries = {name: n for n, name in enumerate(entries)}, []
        firsts = []
        for number, name in enumerate(entries):
            entry, group = checks.field(entries, name, dict), f"plain.{number}"
            if "store" in entry:
                store = checks.integer(entry, "store", 0, len(stores) - 1)
                entry["store"], group = stores[store], f"observations.{store}"
                if "episode" not in entry["store"]:
                    entry["spans"] = {
                        own.name.partition("/")[2]: ([*own.shape], own.dtype.name)
                        for own in groups[group]
                    }
            self.entries.append(entry)
            firsts.append((number, places[groups[group][0].name]))
        self.arrays = np.array(firsts, _NUMBER).reshape(-1, 2)
        found = [(own.start, own.stop - own.start, int(own.checksum, 16)) for own in spans]
        self._spans = np.array(found, _NUMBER).reshape(-1, 3)

    def sizes(self) -> list[int]:
        return self._spans[:, 1].tolist()

    def spans(self, entry: Json, first: int) -> dict[str, Span]:
        """A plain array and an episode have one, of flat bytes."""
        if "spans" not in entry:
            return {"bytes": self._span(first)}
        with as_damage():
            return {
                name: self._span(first + n, checks.shape({"shape": shape}, 2**56), dtype)
                for n, (name, (shape, dtype)) in enumerate(
                    checks.field(entry, "spans", dict).items()
                )
            }

    def _span(self, number: int, shape: tuple[int, ...] | None = None, name: str = "uint8") -> Span:
        (start, size, checksum), dtype = (
            self._spans[number].tolist(),
            container.DTYPES_BY_NAME[name],
        )
        shape = (size,) if shape is None else shape
        require(math.prod(shape) * dtype.itemsize == size, "an array does not fit its description")
        return Span(self.file, self._start + start, shape, dtype, checksum, self.version > 1)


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

    def __init__(
        self, folder: Path | None, sizes: Sequence[int], advance: Callable[[int], Any]
    ) -> None:
        """`advance` is told of the bytes as they are read."""
        self.folder, self._taken, self.advance = folder, 0, advance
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
                    "to keep them on a disk, or with mmap=True."
                ) from None
        at = 0
        for piece in pieces_of(stored):
            out[at : at + piece.nbytes] = piece.reshape(-1).view(np.uint8)
            at += piece.nbytes
            self.advance(piece.nbytes)
        return out
