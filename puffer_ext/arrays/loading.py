"""`load`: a file that `save` wrote, in memory or opened in place. See docs/episodes.md.

Pickles name `SharedInFile` by module and name, so neither may change.
"""

import os
from functools import partial
from typing import Any

import numpy as np

from puffer_ext.arrays.layout import Layout, dense_strides
from puffer_ext.arrays.ndarray import StoredArray, restore
from puffer_ext.arrays.shared import Shared
from puffer_ext.atomic import StrPath
from puffer_ext.errors import UsageError
from puffer_ext.files import checks, container, nests
from puffer_ext.files.arrays import SavedArrays, Shelf, checked_layout, checked_levels
from puffer_ext.files.checks import Json
from puffer_ext.files.in_place import SavedStore, plain_form, store_of
from puffer_ext.files.progress import progress
from puffer_ext.forking import cached_property, unforked
from puffer_ext.memory.scratch import checked_folder
from puffer_ext.store.order import Order


def load(
    path: StrPath, device: Any = None, storage_dir: StrPath | None = None, *, mmap: bool = False
) -> Any:
    """Read a file that `save` wrote. No code in it is run.

    Args:
        path: The file to read.
        device: Where the tensors go. By default each goes to the device that it was on.
        storage_dir: A folder for all that stays on the host, which may then be larger than RAM.
        mmap: Whether to open the file in place. Every array is then read-only, reads and checks
            only the rows that an index names, and pickles as a reference to the file.

    Returns:
        The same nest. Without `mmap`, arrays from `zeros` can be written again, and a pair still
        shares its frames.

    Raises:
        DamagedDataError: The file is not what was written. With `mmap`, a read raises it.
        UsageError: It is another kind of file, or is from a newer release.
    """
    if mmap and storage_dir is not None:
        raise UsageError("With mmap=True the arrays stay in their file. Leave storage_dir out.")
    folder = None if storage_dir is None else checked_folder(storage_dir)
    with container.opened(path := os.path.expanduser(path)) as file:
        saved = SavedArrays(path, file)
        nest, count = vars(saved).pop("nest"), len(saved.arrays)  # popped, as it may be large
        if mmap:
            _ = saved.file.descriptor  # opened now, in case the file is replaced later
            return nests.decoded(nest, count, _Loader(saved, device, None).opened)
        with progress("Loading", sum(sizes := saved.sizes()), "B") as bar:
            loader = _Loader(saved, device, Shelf(folder, sizes, bar.update))
            try:
                return nests.decoded(nest, count, loader.array)
            finally:
                saved.file.close()


class SharedInFile(Shared):
    """Every view of it pickles as a reference to the file."""

    def is_copied_dense(self, layout: Layout) -> bool:
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedInFile, (self.store, self.has_views)


class _Loader:
    """Makes a file's arrays, on the shelf or else in place."""

    def __init__(self, saved: SavedArrays, device: Any, shelf: Shelf | None) -> None:
        self._saved, self._device, self._shelf = saved, device, shelf
        self._stores: dict[int, Any] = {}  # by their first span
        self._shared: dict[Any, Any] = {}  # what the arrays of one store have in common
        self._layouts: dict[Any, Layout] = {}

    def opened(self, number: int) -> Any:
        entry = self._saved.entries[self._saved.arrays.item(number, 0)]
        return self.array(number) if "torch" in entry else _Unopened(self, number)

    def named_array(self, number: int) -> Any:
        with checks.naming(self._saved.file.path):
            return self.array(number)

    def array(self, number: int) -> Any:
        place, first = self._saved.arrays[number].tolist()
        entry, shelf = self._saved.entries[place], self._shelf
        if shelf and "store" not in entry:
            spans = self._saved.spans(entry, first)
            plain: Any = np.ndarray(*plain_form(entry, spans), shelf.copy_of(spans["bytes"]))
            return self._tensors.plain(entry, plain) if "torch" in entry else plain
        if (store := self._stores.get(first)) is None:
            make = partial(store_of, shelf=shelf) if shelf else SavedStore
            store = self._stores[first] = make(entry, self._saved.spans(entry, first))
        kind = place, store.shape, store.grid.slots
        layout = self._layouts.get(kind) or self._layouts.setdefault(kind, _layout(entry, store))
        if not store.is_read_only and "order" in entry and "order" not in vars(store):
            store.order = Order(checked_levels(entry["order"], store.grid.slots))
        if "torch" in entry:
            return self._tensors.stored(entry, store, layout)
        views = "store" in entry and checks.field(entry, "views", bool)
        new = Shared(store, views) if shelf else SharedInFile(store, views)
        shared = self._shared.setdefault((store, views), new)
        shared.has_order = "order" in entry
        return restore(shared, layout)

    @cached_property
    def _tensors(self) -> Any:
        with unforked:
            from puffer_ext.arrays.saved_tensors import TensorLoader

        return TensorLoader(self._device)


def _layout(entry: Json, store: Any) -> Layout:
    if "store" in entry:
        return Layout(*checked_layout(entry, store.shape, store.grid.slots))
    return Layout(store.lead, store.shape, dense_strides(store.lead))


class _Unopened(StoredArray):
    """It gets its store when it is first used, so a file may have millions of arrays."""

    column = None

    def __init__(self, loader: _Loader, number: int) -> None:
        self._loader, self._number = loader, number

    def __getattr__(self, name: str) -> Any:
        if name not in ("store", "layout", "_shared"):
            raise AttributeError(f"'StoredArray' object has no attribute {name!r}")
        vars(self).update(vars(self._loader.named_array(self._number)))
        return vars(self)[name]
