"""Stock's sampling code picks the rows, and they are then decoded together, where they are needed.

It would decode obs and next_obs apart, on the host, and copy each once more in `to_torch`. So that
code runs on a `Picker` instead of the buffer. Only stock's own functions ever see one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from stable_baselines3.common.buffers import BaseBuffer

from puffer_ext.store import StoredArray
from puffer_ext.store.array.selection import batch_slots
from sb3_bridge.arrays import ARRAY_NAMES

_STOCK_HOOKS = {name: getattr(BaseBuffer, name) for name in ("to_torch", "_normalize_obs")}


class _Pick(NamedTuple):
    """What an index of observations gives while rows are being picked."""

    array: Any  # or a dict of them
    index: Any


class _Pickable:
    def __init__(self, array: Any) -> None:
        self._array = array

    def __getitem__(self, index: Any) -> _Pick:
        return _Pick(self._array, index)

    def items(self) -> list[tuple[Any, "_Pickable"]]:
        return [(key, _Pickable(array)) for key, array in self._array.items()]


class Picker:
    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer
        self._normalize_reward = buffer._normalize_reward
        own = self.__dict__ = buffer.__dict__ | self.__dict__
        for name in ARRAY_NAMES:
            own[name] = _Pickable(getattr(buffer, name, None))

    def to_torch(self, array: Any) -> Any:
        return array if type(array) is _Pick else self._buffer.to_torch(array)

    @staticmethod
    def _normalize_obs(picked: Any, env: Any) -> Any:
        return picked

    def __getattr__(self, name: str) -> Any:
        return getattr(self._buffer, name)


def has_stock_hooks(buffer: Any) -> bool:
    """Whether no code of a user's would see the arrays on their way to becoming tensors."""
    kind, own = type(buffer), buffer.__dict__
    return all(getattr(kind, n) is hook and n not in own for n, hook in _STOCK_HOOKS.items())


def decoded(buffer: Any, samples: Any, env: Any, direct: bool) -> Any:
    """`samples` with tensors for its picks. Unless `direct`, they go through the buffer's hooks."""
    names = [name for name in ARRAY_NAMES if name in samples._fields]
    picks = [_by_key(getattr(samples, name)) for name in names]
    if not direct:
        arrays = (_each(lambda pick: pick.array[pick.index], picked) for picked in picks)
        tensors = [_each(buffer.to_torch, buffer._normalize_obs(batch, env)) for batch in arrays]
    elif type(picks[0]) is _Pick:
        tensors = _tensors(buffer, picks)
    else:
        by_key = {key: _tensors(buffer, [picked[key] for picked in picks]) for key in picks[0]}
        tensors = [{key: own[n] for key, own in by_key.items()} for n in range(len(names))]
    return samples._replace(**dict(zip(names, tensors, strict=True)))


def _by_key(picked: Any) -> Any:
    """Stock's n-step code knows no Dict, and picks from all of its arrays at once."""
    if type(picked) is _Pick and isinstance(picked.array, dict):
        return {key: _Pick(array, picked.index) for key, array in picked.array.items()}
    return picked


def _each(function: Callable[[Any], Any], value: Any) -> Any:
    return (
        {key: function(value[key]) for key in value} if isinstance(value, dict) else function(value)
    )


def _tensors(buffer: Any, picks: list[_Pick]) -> list[Any]:
    reader, device = buffer._compression.reader, buffer.device
    wanted = []
    for array, index in picks:
        parts = index if type(index) is tuple else (index,)
        slots = batch_slots(array.layout, parts) if isinstance(array, StoredArray) else None
        if slots is None or array.layout.item != array.store.shape:
            return [buffer.to_torch(array[index]) for array, index in picks]
        wanted.append((array.store, slots))
    if len(wanted) == 2 and wanted[0][0] is wanted[1][0]:
        return reader.read_pair(*wanted[0], wanted[1][1], device)
    return [reader.read(ring, slots, device) for ring, slots in wanted]
