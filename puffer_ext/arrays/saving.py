"""`save`: a nest of compressed and plain arrays in one file. See docs/episodes.md."""

import os
from collections.abc import Callable, Iterator
from typing import Any

from puffer_ext.arrays.episodes import in_pieces, is_array, is_tensor, readable, worthwhile_episode
from puffer_ext.arrays.ndarray import StoredArray
from puffer_ext.arrays.nesting import MOST_DEPTH, is_mapping, map_nest
from puffer_ext.arrays.shared import Shared
from puffer_ext.atomic import StrPath, atomic_write
from puffer_ext.codec import Method, parse_method
from puffer_ext.errors import UsageError
from puffer_ext.files import nests
from puffer_ext.files.arrays import Plain, Writer
from puffer_ext.files.container import nbytes
from puffer_ext.files.progress import progress
from puffer_ext.forking import unforked
from puffer_ext.store import Store
from puffer_ext.store.base import holding


def save(path: StrPath, arrays: Any, compression: str | None = None) -> None:
    """Write arrays to one checksummed file, which replaces an earlier one only once it is whole.

    Args:
        path: The file to write.
        arrays: A nest of mappings with string keys, lists and tuples, at most 64 deep, that holds
            NumPy arrays, tensors, numbers, strings, bytes and None. An h5py or zarr group is one.
            Compressed arrays stay compressed, except a view that is smaller as a plain array than
            all of its base's compressed rows.
        compression: The name of a method, with which each plain array is compressed as it is
            written, where `compress` would find that worthwhile. Only one is in memory at a time.
            Here `auto` leans further towards a small size than it does in `compress`.

    Raises:
        UsageError: A key is no string, a value is none of those, or the nest contains itself.
        OSError: The file could not be written.
    """
    if not (is_mapping(arrays) or isinstance(arrays, list | tuple)):
        raise UsageError(
            f"save takes a path and a dict, not a {type(arrays).__name__}. "
            'Name each array, as in save(path, {"obs": obs}).'
        )
    method, writer = parse_method(compression or "none"), Writer()
    known = [*_arrays_in(arrays, set())]
    stores = [store for store in map(_store_of, known) if store]
    total = sum(own.stats()["held_bytes"] for own in {*stores})
    total += sum(nbytes(own) for own in known if not _store_of(own) and own.shape)

    with progress("Saving", total, "B") as bar, atomic_write(os.path.expanduser(path)) as file:

        def add(value: Any) -> Any:
            return (
                _add(writer, value, method, bar.update) if is_array(value) else nests.encoded(value)
            )

        holding(stores, lambda: writer.write(file, lambda: map_nest(add, arrays, nests.encoded)))


def _arrays_in(value: Any, seen: set[int], depth: int = 0) -> Iterator[Any]:
    """Those that are there without a read, so that their stores can be locked together."""
    if isinstance(value, dict | list | tuple) and id(value) not in seen and depth < MOST_DEPTH:
        seen.add(id(value))
        for item in value.values() if isinstance(value, dict) else value:
            yield from _arrays_in(item, seen, depth + 1)
    elif is_array(value) and not getattr(value, "is_nested", False):
        yield value


def _store_of(array: Any) -> Store | None:
    """That of a compressed array or tensor."""
    if isinstance(array, StoredArray):
        return array.store
    return getattr(array, "_store", None) if is_tensor(array) else None


def _add(writer: Writer, array: Any, method: Method, advance: Callable[[int], Any]) -> int:
    array = readable(array)
    is_plain = not _stays_compressed(array)
    if is_plain and (episode := worthwhile_episode(array, method, advance=advance)) is not None:
        return writer.add(*_taken_apart(episode), lambda _: None)
    return writer.add(*_taken_apart(array), advance)


def _stays_compressed(array: Any) -> bool:
    if not (store := _store_of(array)) or getattr(store, "is_plain", False):
        return False
    shared, layout = (
        (array._rows, array._layout) if is_tensor(array) else (array._shared, array.layout)
    )
    # A small view of an open file is saved plain too, though its pickle is a reference.
    return not (shared and Shared.is_copied_dense(shared, layout))


def _taken_apart(array: Any) -> tuple[Any, Any]:
    """Its description, and its store or its values."""
    if is_tensor(array):
        with unforked:
            from puffer_ext.arrays import saved_tensors

        return saved_tensors.taken_apart(array, _stays_compressed(array))
    if not _stays_compressed(array):
        return {}, Plain(in_pieces(array))
    views = bool(array._shared and array._shared.has_views)
    return {"layout": array.layout, "views": views}, array.store
