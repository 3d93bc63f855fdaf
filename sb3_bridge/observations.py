"""A buffer's observation attributes. They are the only record of where its observations are."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from puffer_ext.device import on_device
from puffer_ext.store import FrameRing, Ring, StoredArray
from puffer_ext.store.array.notices import warn_caller
from puffer_ext.store.pieces import blocks
from puffer_ext.store.ring.base import Column
from sb3_bridge.options import Options

Key = Any
"""The name of a part of a Dict observation, or None for an observation of one part."""

ARRAY_NAMES = ("observations", "next_observations")
BATCH_BYTES = 2**22


def parts_of(value: Any) -> dict[Key, Any]:
    """The parts of a Dict space or of its arrays by key, or anything else under None."""
    return dict(value.items()) if isinstance(value, dict | spaces.Dict) else {None: value}


def joined(parts: Mapping[Key, Any]) -> Any:
    """The inverse of `parts_of`."""
    return parts[None] if list(parts) == [None] else dict(parts)


def arrays_of(buffer: Any) -> list[Any]:
    """Every array of observations that it has, compressed or not."""
    found = (vars(buffer).get(name) for name in ARRAY_NAMES)
    return [array for value in found for array in parts_of(value).values() if array is not None]


def rings_of(buffer: Any) -> list[Any]:
    return [*{array.store: 0 for array in arrays_of(buffer) if isinstance(array, StoredArray)}]


def placed(ring: Ring, options: Options, device: Any) -> Ring:
    """The ring, or its copy on the device if the options ask for that."""
    return on_device(ring, torch.device(device)) if options["storage"] == "device" else ring


def attach(buffer: Any, rings: Mapping[Key, Ring]) -> None:
    """Put the rings' columns where stock keeps its arrays."""
    options = buffer._compression.options
    rings = {key: placed(ring, options, buffer.device) for key, ring in rings.items()}
    for number, name in enumerate(ARRAY_NAMES[: max(ring.columns for ring in rings.values())]):
        setattr(buffer, name, joined({key: ring.column(number) for key, ring in rings.items()}))


def common_ring(columns: list[Any]) -> Ring | None:
    """The ring whose columns these arrays are, all of them and in order."""
    ring = columns[0].store if isinstance(columns[0], Column) else None
    if ring is None or ring.columns != len(columns):
        return None
    own = (
        isinstance(c, Column) and c.store is ring and c.number == n for n, c in enumerate(columns)
    )
    return ring if all(own) else None


def row_batches(array: Any, rows: int) -> Iterator[slice]:
    """Its first rows, a few megabytes at a time."""
    step = max(BATCH_BYTES // max(math.prod(array.shape[1:]) * array.dtype.itemsize, 1), 1)
    return blocks(rows, step)


class ObservationArrays:
    """The descriptor that compresses a NumPy array which is assigned to the attribute.

    That gets a ring of its own, since whoever holds the old array expects it to stay as it was.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, buffer: Any, owner: type | None = None) -> Any:
        if buffer is None:
            return self
        try:
            return buffer.__dict__[self._name]
        except KeyError:
            raise AttributeError(f"{type(buffer).__name__} has no {self._name}") from None

    def __set__(self, buffer: Any, value: Any) -> None:
        given = parts_of(value)
        stored = {key: self._compressed(buffer, array) for key, array in given.items()}
        changed = any(stored[key] is not given[key] for key in given)
        buffer.__dict__[self._name] = joined(stored) if changed else value

    def __delete__(self, buffer: Any) -> None:
        self.__get__(buffer)
        del buffer.__dict__[self._name]

    def _compressed(self, buffer: Any, array: Any) -> Any:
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
        empty = FrameRing(
            *sizes, array.dtype, options["compression_method"], folder=buffer._compression.folder
        )
        ring = placed(empty, options, buffer.device)
        for rows in row_batches(array, len(array)):
            batch = np.ascontiguousarray(array[rows])
            if batch.view(np.uint8).any():  # a ring starts as zeros
                ring.write_rows(rows.start, batch)
        return ring.column(0)
