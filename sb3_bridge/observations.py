"""A buffer's observation attributes. They are the only record of where its observations are."""

import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer

from puffer_ext.arrays.ndarray import StoredArray, column_of
from puffer_ext.device import on_device
from puffer_ext.engines.pieces import row_blocks
from puffer_ext.errors import warn_caller
from puffer_ext.files.progress import progress
from puffer_ext.store import HostStore, Store
from sb3_bridge.options import Options
from sb3_bridge.versions import ROLLOUTS_ARE_FLOAT32

Key = Any
"""The name of a part of a Dict observation, or None for an observation of one part."""

ARRAY_NAMES = ("observations", "next_observations")


def parts_of(value: Any) -> dict[Key, Any]:
    """The parts of a Dict space or of its arrays by key, or anything else under None."""
    return dict(value.items()) if isinstance(value, dict | spaces.Dict) else {None: value}


def from_parts(parts: Mapping[Key, Any]) -> Any:
    """The inverse of `parts_of`."""
    return parts[None] if list(parts) == [None] else dict(parts)


def arrays_of(buffer: Any) -> list[Any]:
    """Every array of observations that it has, compressed or not."""
    found = (vars(buffer).get(name) for name in ARRAY_NAMES)
    return [array for value in found for array in parts_of(value).values() if array is not None]


def stores_of(buffer: Any) -> list[Any]:
    return [*{array.store: 0 for array in arrays_of(buffer) if isinstance(array, StoredArray)}]


def placed(store: Store, options: Options, device: Any, is_rollout: bool) -> Store:
    """The store, or its copy on the device if the options ask for that."""
    if options["storage"] != "device":
        return store
    return on_device(store, torch.device(device), narrows=is_rollout and ROLLOUTS_ARE_FLOAT32)


def _placed_for(buffer: Any, store: Store) -> Store:
    options = buffer._compression.options
    return placed(store, options, buffer.device, isinstance(buffer, RolloutBuffer))


def attach(buffer: Any, stores: Mapping[Key, Store]) -> None:
    """Put the stores' columns where stock keeps its arrays."""
    stores = {key: _placed_for(buffer, store) for key, store in stores.items()}
    for number, name in enumerate(ARRAY_NAMES[: max(store.columns for store in stores.values())]):
        setattr(
            buffer,
            name,
            from_parts({key: column_of(store, number) for key, store in stores.items()}),
        )


def copy_rows(
    columns: list[Any], rows: int | np.ndarray, store: Store, skips_zeros: bool = False
) -> None:
    """Fill a new store with those rows, or that many, of one array for each of its columns."""
    count = len(rows) if isinstance(rows, np.ndarray) else rows
    with progress("Compressing", count, " rows") as bar:
        for block in row_blocks(columns[0], count):
            index = rows[block] if isinstance(rows, np.ndarray) else block
            batches = [np.ascontiguousarray(column[index]) for column in columns]
            if not skips_zeros or any(batch.view(np.uint8).any() for batch in batches):
                store.write_steps(block.start, *batches)
            bar.update(block.stop - block.start)


def common_store(columns: list[Any]) -> Store | None:
    """The store whose columns these arrays are, all of them and in order."""
    if not all(is_column(array) for array in columns):
        return None
    store = columns[0].store
    own = [(store, number) for number in range(store.columns)]
    return store if [(array.store, array.column) for array in columns] == own else None


def is_column(array: Any) -> bool:
    """Whether it is a store's whole column, as `attach` made it."""
    return type(array) is StoredArray and array.column is not None


class ObservationArrays:
    """The descriptor that compresses a NumPy array which is assigned to the attribute.

    That gets a store of its own, since whoever holds the old array expects it to stay as it was.
    The assigned array becomes read-only, as the buffer would not see a later write to it.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, buffer: Any, owner: type | None = None) -> Any:
        if buffer is None:
            return self
        try:
            value = buffer.__dict__[self._name]
        except KeyError:
            raise AttributeError(f"{type(buffer).__name__} has no {self._name}") from None
        if type(value) is dict:  # as unpickling leaves it
            value = buffer.__dict__[self._name] = ArraysByKey(value, buffer, self)
        elif type(value) is ArraysByKey and value.buffer() is None:
            value.buffer = weakref.ref(buffer)
        return value

    def __set__(self, buffer: Any, value: Any) -> None:
        given = parts_of(value)
        stored = {key: self.compressed(buffer, array) for key, array in given.items()}
        changed = any(stored[key] is not given[key] for key in given)
        buffer.__dict__[self._name] = from_parts(stored) if changed else value
        self.__get__(buffer)

    def __delete__(self, buffer: Any) -> None:
        self.__get__(buffer)
        del buffer.__dict__[self._name]

    def compressed(self, buffer: Any, array: Any) -> Any:
        if array is None or isinstance(array, StoredArray) or 0 in getattr(array, "shape", ()):
            return array
        plain = isinstance(array, np.ndarray) and not isinstance(
            array, np.memmap | np.ma.MaskedArray
        )
        if not plain or array.dtype.kind not in "biufc" or array.shape[1:2] != (buffer.n_envs,):
            if not buffer._compression.said_dense:
                buffer._compression.said_dense = True
                warn_caller(
                    f"{type(buffer).__name__}.{self._name} was given a {type(array).__name__} that "
                    "is no plain NumPy array of shape (rows, envs, ...), so it stays uncompressed."
                )
            return array
        options, sizes = buffer._compression.options, (len(array), buffer.n_envs, array.shape[2:])
        empty = HostStore(
            *sizes, array.dtype, options["compression_method"], folder=buffer._compression.folder
        )
        store = _placed_for(buffer, empty)
        copy_rows([array], len(array), store, skips_zeros=True)
        _lock_while_alive(array, store)
        return column_of(store, 0)


class ArraysByKey(dict[str, Any]):
    """A Dict buffer's arrays. One that is assigned to a key is compressed too."""

    def __init__(
        self, arrays: Mapping[str, Any], buffer: Any, attribute: ObservationArrays
    ) -> None:
        super().__init__(arrays)
        self.buffer, self._attribute = weakref.ref(buffer), attribute

    def __setitem__(self, key: str, array: Any) -> None:
        buffer = self.buffer()
        super().__setitem__(
            key, array if buffer is None else self._attribute.compressed(buffer, array)
        )

    def update(self, *others: Any, **arrays: Any) -> None:
        for key, array in dict(*others, **arrays).items():
            self[key] = array

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


DICTS = {dict, ArraysByKey}  # but no subclass of a user's, whose methods a fast path would skip


def _lock_while_alive(array: np.ndarray, store: Store) -> None:
    """Make an array read-only, and the one that it is a view of, until the store is dropped."""
    both = (own for own in (array.base, array) if isinstance(own, np.ndarray))
    locks = [_Lock.all.get(id(own)) or _Lock(own) for own in both]
    weakref.finalize(store, _drop_in_order, locks)


def _drop_in_order(locks: list["_Lock"]) -> None:
    while locks:  # a view cannot be unlocked before its base
        del locks[0]


class _Lock:
    """Keeps an array read-only. All the stores that were filled from that array share it."""

    all: ClassVar[weakref.WeakValueDictionary[int, "_Lock"]] = weakref.WeakValueDictionary()

    def __init__(self, array: np.ndarray) -> None:
        self._was_writable, key = array.flags.writeable, id(array)
        self._array = weakref.ref(array, lambda _: _Lock.all.pop(key, None))
        _Lock.all[key], array.flags.writeable = self, False

    def __del__(self) -> None:
        if self._was_writable and (array := self._array()) is not None:
            with suppress(ValueError):  # its base is still locked
                array.flags.writeable = True
