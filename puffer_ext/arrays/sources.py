"""An HDF5, zarr or .npz dataset, with its attributes, as a nest that `save` takes."""

import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from puffer_ext.arrays.episodes import is_array, readable
from puffer_ext.arrays.nesting import MOST_DEPTH, is_mapping, keys_of
from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.forking import unforked

_ZARR_MARKS = {"zarr.json", ".zgroup", ".zarray"}


@contextmanager
def opened(path: Path) -> Iterator[dict[str, Any]]:
    """Read-only. The arrays in the nest are read as they are sliced."""
    with ExitStack() as stack:
        with _reading(path):
            nest = _nest_in(path, stack)
        yield nest


@contextmanager
def _reading(source: object) -> Iterator[None]:
    """Each library and each of its codecs has errors of its own."""
    try:
        yield
    except (DamagedDataError, MemoryError):
        raise
    except UsageError as error:
        raise UsageError(f"Cannot convert {source}: {error}") from None
    except Exception as error:
        raise DamagedDataError(f"Cannot read {source}: {type(error).__name__}: {error}") from error


def _nest_in(path: Path, stack: ExitStack) -> dict[str, Any]:
    if path.is_dir():
        if not any((path / mark).exists() for mark in _ZARR_MARKS):
            raise UsageError("this folder is no zarr dataset. Give one, or an HDF5 or .npz file.")
        root = _library("zarr", "zarr").open(str(path), mode="r")
    elif not path.is_file():
        raise UsageError("it is a pipe or a device. Give a file.")
    elif zipfile.is_zipfile(path) or path.suffix in (".npz", ".zip"):
        archive = stack.enter_context(zipfile.ZipFile(path))
        if _ZARR_MARKS.isdisjoint(names := archive.namelist()):
            members = {name.removesuffix(".npy"): name for name in names}
            return _described(members, "", _opener(partial(_npy, archive, members)))
        zarr = _library("zarr", "zarr")
        store = stack.enter_context(zarr.storage.ZipStore(str(path), mode="r"))
        root = zarr.open(store, mode="r")
    else:
        h5py = _library("h5py", "hdf5")
        if not h5py.is_hdf5(path):
            raise UsageError("it is no HDF5, zarr or .npz dataset.")
        root = stack.enter_context(h5py.File(path, "r"))
    group = root if is_mapping(root) else {"data": root}
    return _described(group, "", _opener(group.__getitem__))


def _library(name: str, extra: str) -> Any:
    try:
        with unforked:
            return import_module(name)
    except ImportError:
        raise UsageError(
            f"reading it needs {name}. Run `pip install {name}`, or install the extra [{extra}]."
        ) from None


def _opener(member: Callable[[str], Any]) -> Callable[[str], Any]:
    """Only one array is open at a time, as each keeps a cache of megabytes."""
    return lru_cache(maxsize=1)(member)


def _described(group: Any, prefix: str, member: Callable[[str], Any]) -> dict[str, Any]:
    if prefix.count("/") >= MOST_DEPTH:
        raise UsageError(f"it is over {MOST_DEPTH} levels deep, or links back to itself.")
    nest: dict[str, Any] = {}
    attributes = {".attrs": _attributes(group)}
    for key in keys_of(group):
        with _reading(repr(name := prefix + key)):
            item = member(name)
            if is_array(item):
                attributes[f"{key}.attrs"], values = _attributes(item), readable(item)
                nest[key] = (
                    _Array(member, name) if values is item and item.shape else np.array(values)
                )
        if is_mapping(item):
            nest[key] = _described(item, f"{name}/", member)
    attributes = {key: own for key, own in attributes.items() if own}
    if taken := attributes.keys() & nest.keys():
        raise UsageError(f"{prefix + taken.pop()!r} is where attributes would go. Rename it.")
    return nest | attributes


def _attributes(item: Any) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if is_array(value) and value.shape is None:  # HDF5's attribute with no value
            return None
        return value.tolist() if is_array(value) and value.dtype.hasobject else value

    return {key: plain(value) for key, value in getattr(item, "attrs", {}).items()}


class _Array:
    def __init__(self, member: Callable[[str], Any], name: str) -> None:
        self._member, self._name = member, name
        self.shape, dtype = member(name).shape, member(name).dtype
        self.dtype = dtype if dtype.names else np.dtype(dtype.str)  # without h5py's own notes

    def __getitem__(self, rows: slice) -> np.ndarray:
        with _reading(repr(self._name)):
            return self._member(self._name)[rows]


def _npy(archive: zipfile.ZipFile, members: dict[str, str], name: str) -> Any:
    """`np.load` would read it whole."""
    file = archive.open(members[name])
    if np.lib.format.read_magic(file) == (1, 0):
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
        if dtype.hasobject:
            return np.empty(1, object)  # to be refused, without running its pickle
        if shape and not is_fortran:
            return _NpyRows(file, shape, dtype)
    file.seek(0)
    return np.lib.format.read_array(file)


class _NpyRows:
    def __init__(self, file: Any, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._file, self._start, self.shape, self.dtype = file, file.tell(), shape, dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        count, size = rows.stop - rows.start, math.prod(self.shape[1:]) * self.dtype.itemsize
        self._file.seek(self._start + rows.start * size)
        return np.ndarray((count, *self.shape[1:]), self.dtype, self._file.read(count * size))
