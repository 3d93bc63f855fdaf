"""Between a live compressed buffer and the contents of its file."""

import pickle
from collections.abc import Callable
from dataclasses import replace
from numbers import Number
from typing import Any, NamedTuple, TypeVar

import numpy as np
from stable_baselines3.common.preprocessing import get_obs_shape

from puffer_ext.arrays.ndarray import StoredArray
from puffer_ext.engines.pieces import row_blocks, whole
from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.files.buffer import SavedBuffer, row_array_names
from puffer_ext.files.infos import decode_infos, encode_infos
from puffer_ext.files.spaces import rebuilt_space
from puffer_ext.store import Store
from puffer_ext.store.base import holding
from sb3_bridge.observations import ARRAY_NAMES, attach, common_store, parts_of
from sb3_bridge.persistence.stock import columns_of, stores_like
from sb3_bridge.persistence.variants import (
    arguments,
    class_of_variant,
    rows_written,
    stock_settings,
    variant_of,
)

T = TypeVar("T")

_SPACE_NAMES = "observation_space", "action_space"
# Attributes that a file has, or that loading is given, beside the arrays of each row.
_IN_EVERY_FILE = (
    *ARRAY_NAMES,
    *("buffer_size", "n_envs", "pos", "full", "device"),
    *("env", "infos", "her_ratio", "_current_ep_start"),
)


class InfoFormat(NamedTuple):
    """How HER's info dicts become one array of bytes."""

    array_name: str
    encode: Callable[[list[Any]], bytes]
    decode: Callable[[bytes], Any]


JSON_INFOS = InfoFormat("infos.json", encode_infos, decode_infos)
# Only inside a pickle, where any object may stand and whose reader already runs its code.
PICKLED_INFOS = InfoFormat("infos.pickle", pickle.dumps, pickle.loads)


def snapshot(buffer: Any, info_format: InfoFormat, exactly: bool = False) -> SavedBuffer:
    """Describe `buffer`, while its lock is held. The result is good until that is let go.

    Raises UsageError if no file can hold it, or with `exactly`, if it would come back changed.
    """
    variant = variant_of(type(buffer))
    arrays: dict[str, Any] = {}
    for name in row_array_names(variant):
        array: Any = getattr(buffer, name, None)
        is_plain = isinstance(array, np.ndarray) and not isinstance(array, StoredArray)
        if not is_plain or (exactly and len(array) != buffer.buffer_size):
            raise UsageError(f"Its {name} are no NumPy array of stock's shape. Pickle the buffer.")
        arrays[name] = array
    rows = rows_written(buffer, arrays.values())
    arrays = {name: array[:rows] for name, array in arrays.items()}
    if variant == "her":
        arrays["current_ep_start"] = buffer._current_ep_start
        arrays["her_ratio"] = np.array(buffer.her_ratio, np.float64)
        if buffer.copy_info_dict:
            encoded = info_format.encode(buffer.infos[:rows].ravel().tolist())
            arrays[info_format.array_name] = np.frombuffer(encoded, np.uint8)
    return SavedBuffer(
        variant=variant,
        rows=int(buffer.buffer_size),
        envs=int(buffer.n_envs),
        pos=int(buffer.pos),
        full=bool(buffer.full),
        observation_space=buffer.observation_space,
        action_space=buffer.action_space,
        settings=stock_settings(buffer) | buffer._compression.options,
        stores=_stores(buffer, exactly),
        arrays=arrays,
    )


def while_still(buffer: Any, saved: SavedBuffer, work: Callable[[], T]) -> T:
    """Do work that reads a snapshot's arrays. The locks come in the order of sampling."""
    return buffer._compression.timeouts_lock.read(holding, saved.stores, work)


def _stores(buffer: Any, exactly: bool) -> list[Store]:
    """The buffer's own, unless its arrays or its size were changed by hand."""
    stores = []
    for key, part in parts_of(buffer.observation_space).items():
        store = common_store(columns_of(buffer, key))
        sizes = buffer.buffer_size, buffer.n_envs, get_obs_shape(part), np.dtype(part.dtype)
        if store is None or (store.steps, store.envs, store.shape, store.dtype) != sizes:
            if exactly:
                raise UsageError("Its observations are not laid out as a file's.")
            own = buffer._compression
            return [*stores_like(buffer, own.options["compression_method"], own.folder).values()]
        stores.append(store)
    return stores


def beyond_a_file(
    buffer: Any, saved: SavedBuffer, state: dict[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """The attributes in `state` that a file would not bring back, and those that it would add."""
    base = class_of_variant(saved.variant)
    spaces: Any = {name: rebuilt_space(getattr(saved, name)) for name in _SPACE_NAMES}
    like = replace(saved, **spaces)
    on_host = saved.settings | {"storage": "host", "device": "cpu"}
    loaded = vars(base(**arguments(base, like, 1, 1, None), **on_host))
    loaded["options"]["storage"] = saved.settings["storage"]
    del loaded["_compression"]
    in_file = {*_IN_EVERY_FILE, *row_array_names(saved.variant)} & loaded.keys()

    def comes_back(name: str, value: Any) -> bool:
        if name in in_file:
            return value is getattr(buffer, name)
        return name in loaded and _same(value, loaded[name])

    added = {name: value for name, value in state.items() if not comes_back(name, value)}
    return added, [name for name in loaded if name not in state]


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, Number) and isinstance(other, Number):
        return one == other
    return type(one) is type(other) and bool(one == other)


def fill(buffer: Any, saved: SavedBuffer, info_format: InfoFormat) -> None:
    """Move what was saved into a new buffer of the same kind, size and settings."""
    attach(buffer, dict(zip(parts_of(saved.observation_space), saved.stores, strict=True)))
    buffer.pos, buffer.full = saved.pos, saved.full
    rows = saved.arrays["rewards"].shape[0]
    for name in row_array_names(saved.variant):
        for block in row_blocks(saved.arrays[name]):
            getattr(buffer, name)[block] = saved.arrays[name][block]
    if saved.variant != "her":
        return
    buffer._current_ep_start[:] = whole(saved.arrays["current_ep_start"])
    buffer.her_ratio = float(saved.arrays["her_ratio"])
    if buffer.copy_info_dict:
        buffer.infos[:rows] = infos_of(saved, info_format)


def infos_of(saved: SavedBuffer, info_format: InfoFormat) -> np.ndarray:
    """Hindsight replay's info dicts, as (rows, envs)."""
    encoded = saved.arrays.get(info_format.array_name)
    infos = None if encoded is None else info_format.decode(whole(encoded).tobytes())
    if not isinstance(infos, list) or len(infos) != saved.arrays["rewards"].shape[0] * saved.envs:
        raise DamagedDataError("it does not have an info dict for each transition")
    return np.fromiter(infos, object, len(infos)).reshape(-1, saved.envs)
