"""Stock's sampling code picks the rows, and they are then decoded together, where they are needed.

It would decode obs and next_obs apart, on the host, and copy each once more in `to_torch`. So that
code runs on a `Picker` instead of the buffer. Only stock's own functions ever see one.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.buffers import BaseBuffer

from puffer_ext.arrays.ndarray import StoredArray
from puffer_ext.arrays.selection import batch_slots
from sb3_bridge.observations import ARRAY_NAMES, is_column

_STOCK_TO_TORCH, _STOCK_NORMALIZE = BaseBuffer.to_torch, BaseBuffer._normalize_obs
_HOST = torch.device("cpu")


class _Pick:
    """Stands for an array, or a dict of them, and after that for what an index picked from it."""

    __slots__ = "array", "index"

    def __init__(self, array: Any, index: Any = None) -> None:
        self.array, self.index = array, index

    def __getitem__(self, index: Any) -> "_Pick":
        return _Pick(self.array, index)

    def items(self) -> list[tuple[Any, "_Pick"]]:
        return [(key, _Pick(array)) for key, array in self.array.items()]


class Picker:
    def __init__(self, buffer: Any) -> None:
        own = self.__dict__ = buffer.__dict__.copy()
        own["_buffer"], own["_normalize_reward"] = buffer, buffer._normalize_reward
        own["_is_plain"] = buffer.device == _HOST and has_stock_hooks(buffer)
        for name in ARRAY_NAMES:
            own[name] = _Pick(own.get(name))

    def to_torch(self, array: Any) -> Any:
        if type(array) is _Pick:
            return array
        if self._is_plain and type(array) is np.ndarray and array.flags.carray:
            return torch.from_numpy(array).clone()  # as stock's, in half the time
        return self._buffer.to_torch(array)

    @staticmethod
    def _normalize_obs(picked: Any, env: Any) -> Any:
        return picked

    def __getattr__(self, name: str) -> Any:
        return getattr(self._buffer, name)


def has_stock_hooks(buffer: Any) -> bool:
    """Whether no code of a user's would see the arrays on their way to becoming tensors."""
    return (
        getattr(buffer.to_torch, "__func__", None) is _STOCK_TO_TORCH
        and buffer._normalize_obs is _STOCK_NORMALIZE
    )


def decoded(buffer: Any, samples: Any, env: Any, direct: bool) -> Any:
    """`samples` with tensors for its picks. Unless `direct`, they go through the buffer's hooks."""
    fields, places = list(samples), _places(samples._fields)
    picks = [_by_key(fields[place]) for place in places]
    tensors: Sequence[Any]
    if not direct:
        arrays = (_each(lambda pick: pick.array[pick.index], picked) for picked in picks)
        tensors = [_each(buffer.to_torch, buffer._normalize_obs(batch, env)) for batch in arrays]
    elif type(picks[0]) is _Pick:
        tensors = _tensors(buffer, picks)
    else:
        by_key = {key: _tensors(buffer, [picked[key] for picked in picks]) for key in picks[0]}
        tensors = [{key: own[n] for key, own in by_key.items()} for n in range(len(places))]
    for n, place in enumerate(places):
        fields[place] = tensors[n]
    return tuple.__new__(type(samples), fields)


@cache
def _places(fields: tuple[str, ...]) -> list[int]:
    return [fields.index(name) for name in ARRAY_NAMES if name in fields]


def _by_key(picked: Any) -> Any:
    """Stock's n-step code knows no Dict, and picks from all of its arrays at once."""
    if type(picked) is _Pick and isinstance(picked.array, dict):
        return {key: _Pick(array, picked.index) for key, array in picked.array.items()}
    return picked


def _each(function: Callable[[Any], Any], value: Any) -> Any:
    return (
        {key: function(value[key]) for key in value} if isinstance(value, dict) else function(value)
    )


def _tensors(buffer: Any, picks: list[_Pick]) -> Sequence[Any]:
    if len(picks) == 2 and (slots := _pair_slots(*picks)) is not None:
        return buffer._compression.reader.read_pair(picks[0].array.store, slots, buffer.device)
    return [_tensor(buffer, pick.array, pick.index) for pick in picks]


def _pair_slots(first: _Pick, second: _Pick) -> np.ndarray | None:
    """The slots for stock's usual index, of rows, envs and whole observations, in one store."""
    one, other = first.array, second.array
    if not (is_column(one) and is_column(other) and one.store is other.store):
        return None
    store = one.store
    rows, envs, later = first.index[0], first.index[1], second.index[0]
    if not (type(rows) is np.ndarray and rows.dtype.kind == "i" and rows.ndim == 1):
        return None
    if envs is not second.index[1]:
        return None
    # Stock's code has already refused an env that is out of range, in its other arrays.
    sizes = store.steps, store.columns * store.envs
    try:
        starts = np.ravel_multi_index((rows if later is rows else (rows, later), envs), sizes)
        return starts + _column_starts(one.column, other.column, store.envs)
    except ValueError:  # negative or out of range, which the general way sorts out
        return None


@cache
def _column_starts(one: int, other: int, envs: int) -> np.ndarray:
    return np.array([[one * envs], [other * envs]], np.int64)


def _tensor(buffer: Any, array: Any, index: Any) -> Any:
    parts = index if type(index) is tuple else (index,)
    slots = batch_slots(array.layout, parts) if isinstance(array, StoredArray) else None
    if slots is None or array.layout.item != array.store.shape:
        return buffer.to_torch(array[index])
    return buffer._compression.reader.read(array.store, slots, buffer.device)
