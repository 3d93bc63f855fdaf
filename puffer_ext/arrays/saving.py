"""`save` and `load`: a dict of compressed and plain arrays in one file. See docs/episodes.md."""

import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from puffer_ext.arrays.layout import Layout
from puffer_ext.arrays.ndarray import StoredArray, restore
from puffer_ext.arrays.shared import Shared
from puffer_ext.atomic import StrPath, atomic_write
from puffer_ext.engines.pieces import Pieces, row_blocks
from puffer_ext.errors import UsageError
from puffer_ext.files import arrays as stored
from puffer_ext.files import checks, container
from puffer_ext.files.checks import Json
from puffer_ext.forking import unforked
from puffer_ext.memory.scratch import checked_folder
from puffer_ext.store import Store
from puffer_ext.store.order import Order


def save(path: StrPath, arrays: Mapping[str, Any]) -> None:
    """Write arrays to one checksummed file, which replaces an earlier one only once it is whole.

    Args:
        path: The file to write.
        arrays: NumPy arrays and tensors by name. Compressed ones stay compressed, except a view
            that is smaller as a plain array than all of its base's compressed rows.

    Raises:
        UsageError: A key is no string, or a value is no array of numbers.
        OSError: The file could not be written.
    """
    if not isinstance(arrays, Mapping):
        raise UsageError(
            f"save takes a path and a dict, not a {type(arrays).__name__}. "
            'Name each array, as in save(path, {"obs": obs}).'
        )
    parts = {name: _taken_apart(name, array) for name, array in arrays.items()}
    described, sources = ({name: part[n] for name, part in parts.items()} for n in range(2))
    with atomic_write(os.path.expanduser(path)) as file:
        stored.write(file, described, sources, [*filter(None, map(_store_of, arrays.values()))])


def _store_of(array: Any) -> Store | None:
    """That of a compressed array or tensor."""
    return array.store if isinstance(array, StoredArray) else getattr(array, "_store", None)


def _taken_apart(name: Any, array: Any) -> tuple[Any, Any]:
    """Its description, and its store or its values."""
    if not isinstance(name, str):
        raise UsageError(f"The key {name!r:.60} is no string. Use str({name!r:.60}).")
    if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        with unforked:
            from puffer_ext.arrays import saved_tensors

        return saved_tensors.taken_apart(name, array)
    if isinstance(array, StoredArray):
        shared = array._shared
        if shared and shared.is_copied_dense(array.layout):
            return {}, stored.Plain(_in_pieces(array))
        return {"layout": array.layout, "views": bool(shared and shared.has_views)}, array.store
    is_plain = isinstance(array, np.ndarray | np.generic) and not np.ma.isMaskedArray(array)
    if not is_plain or array.dtype.hasobject:
        kind = f"{type(array).__name__} of {array.dtype}" if is_plain else type(array).__name__
        raise UsageError(
            f"{name!r} is a {kind}, which a file cannot hold. Give each array of numbers a key of "
            "its own."
        )
    return {}, stored.Plain(np.asarray(array))


def _in_pieces(array: StoredArray) -> Any:
    if not array.layout.lead:
        return array.decoded()
    layouts = (array.layout.sliced((at,)) for at in row_blocks(array))
    pieces = [array.rearranged(layout) for layout in layouts if layout]
    return Pieces(array.shape, array.dtype, lambda: (piece.decoded() for piece in pieces))


def load(path: StrPath, device: Any = None, storage_dir: StrPath | None = None) -> dict[str, Any]:
    """Read a file that `save` wrote. No code in it is run.

    Args:
        path: The file to read.
        device: Where the tensors go. By default each goes to the device that it was on.
        storage_dir: A folder for all that stays on the host, which may then be larger than RAM.

    Returns:
        The same dict. Arrays from `zeros` can be written again, and a pair still shares its frames.

    Raises:
        DamagedDataError: The file is not what was written.
        UsageError: It is another kind of file, or is from a newer release.
    """
    folder = None if storage_dir is None else checked_folder(storage_dir)
    with container.opened(os.path.expanduser(path)) as file:
        saved = stored.SavedArrays(file)
        shelf = stored.Shelf(folder, saved.sizes())
        stores = [*saved.stores(shelf)]
        plain: dict[str, Any] = {
            name: np.ndarray(shape, dtype, shelf.copy_of(values))
            for name, values, shape, dtype in saved.plain()
        }
        shared: dict[Any, Any] = {}
        return {
            name: _put_together(entry, plain.get(name), stores, shared, device)
            for name, entry in saved.entries.items()
        }


def _put_together(
    entry: Json, plain: np.ndarray | None, stores: list[Store], shared: dict[Any, Any], device: Any
) -> Any:
    """`shared` keeps what the arrays of one store have in common."""
    store = stores[entry["store"]] if plain is None else None
    layout = Layout(*stored.checked_layout(entry, store.shape, store.grid.slots)) if store else None
    if store and "order" in entry and "order" not in vars(store):
        store.order = Order(stored.checked_levels(entry["order"], store.grid.slots))
    if "torch" in entry:
        with unforked:
            from puffer_ext.arrays import saved_tensors

        return saved_tensors.put_together(entry, plain, store, layout, shared, device)
    if not (store and layout):
        return plain
    views = checks.field(entry, "views", bool)
    own = shared.setdefault((store, views), Shared(store, views))
    own.has_order = "order" in entry
    return restore(own, layout)
