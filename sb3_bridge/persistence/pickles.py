"""Pickles of buffers. Their observations are a file's bytes, with its version and checksums.

A replay buffer that a file can describe is pickled as that file, and whatever was added to it.
Any other buffer is pickled as its attributes, with only its stores in a file. Either way
`__getstate__` and `__setstate__` see all the attributes, as they do on any other object.

Saved pickles call `blank`, `from_file`, `from_rings` and `restore` by module and name, so none of
these may change.
"""

import copy
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from puffer_ext.arrays.layout import Layout
from puffer_ext.arrays.ndarray import StoredArray, column_of
from puffer_ext.arrays.sealing import sealed, unsealed
from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.files import checks, container, payloads
from puffer_ext.files.buffer import SavedBuffer
from puffer_ext.files.stores import dump_stores, load_stores
from puffer_ext.legacy.orders import store_without_order
from sb3_bridge.base import Compression
from sb3_bridge.observations import DICTS, from_parts, parts_of, placed
from sb3_bridge.options import Options
from sb3_bridge.persistence.snapshots import (
    PICKLED_INFOS,
    beyond_a_file,
    fill,
    snapshot,
    while_still,
)
from sb3_bridge.persistence.variants import arguments, class_of_variant

State = dict[str, Any]

# Stock's arrays that `add` writes. They are copied, as pickle reads them after the lock is let go.
_STEP_ARRAYS = {
    *("actions", "rewards", "dones", "timeouts"),
    *("infos", "ep_start", "ep_length", "_current_ep_start"),
    *("episode_starts", "values", "log_probs", "action_masks"),
    *("hidden_states_pi", "cell_states_pi", "hidden_states_vf", "cell_states_vf"),
}


class _Call(payloads.Call):
    """A buffer's state. A copy of it stays in the original's folder, which a pickle leaves out."""

    def __init__(self, buffer: Any, function: Callable[..., Any], *arguments: Any) -> None:
        super().__init__(function, *arguments)
        self._folder = buffer._compression.folder

    def result(self, arguments: tuple[Any, ...]) -> State:
        with payloads.unpickling_into(self._folder):
            return self.function(*arguments)

    def __deepcopy__(self, memo: dict[int, Any]) -> State:
        return self.result(copy.deepcopy(self.arguments, memo))


def reduce(buffer: Any) -> tuple[Any, ...]:
    return blank, (type(buffer),), buffer._compression.lock.read(_state, buffer)


def copied(buffer: Any) -> Any:
    """For `copy.copy`: a buffer with rows of its own, which shares whatever was added to it."""
    _, _, call = reduce(buffer)
    state = call.result(call.arguments) if isinstance(call, _Call) else call
    twin = blank(type(buffer))
    getattr(twin, "__setstate__", vars(twin).update)(state)
    return twin


def _state(buffer: Any) -> Any:
    state = getattr(buffer, "__getstate__", vars(buffer).copy)()  # objects have it from Python 3.11
    if not isinstance(state, dict):  # a class's own form, in which arrays are pickled dense
        return state
    state = {name: value for name, value in state.items() if name != "_compression"}
    if isinstance(buffer, ReplayBuffer):
        with suppress(UsageError):
            return _as_file(buffer, state)
    return _as_stores(buffer, state)


def _as_file(buffer: Any, state: State) -> _Call:
    saved = snapshot(buffer, PICKLED_INFOS, exactly=True)
    added, dropped = beyond_a_file(buffer, saved, state)
    if any(_stored_parts(value) for value in added.values()):
        raise UsageError("it has observations beyond stock's")

    def dump() -> Any:
        contents = saved.contents()
        contents.meta["device"] = str(buffer.device)
        return payloads.dump(contents, "Pickling a replay buffer", buffer._compression.folder)

    return _Call(buffer, from_file, while_still(buffer, saved, dump), added, dropped)


def _as_stores(buffer: Any, state: State) -> _Call:
    stores: dict[Any, int] = {}
    views = []
    for name, value in state.items():
        if stored := _stored_parts(value):
            state[name] = from_parts(parts_of(value) | dict.fromkeys(stored))
        elif name in _STEP_ARRAYS and isinstance(value, np.ndarray):
            state[name] = buffer._compression.timeouts_lock.read(value.copy)
        for key, array in stored.items():
            form = sealed(array.layout if array.column is None else array.column)
            views.append((name, key, stores.setdefault(array.store, len(stores)), form))
    own = buffer._compression
    is_rollout = not isinstance(buffer, ReplayBuffer)
    return _Call(
        buffer,
        from_rings,
        dump_stores(stores, own.folder),
        state,
        views,
        own.options,
        is_rollout,
        own.multi_step,
    )


def _stored_parts(value: Any) -> dict[Any, StoredArray]:
    parts = parts_of(value) if type(value) in DICTS else {None: value}
    return {key: part for key, part in parts.items() if isinstance(part, StoredArray)}


def blank(buffer_class: Any) -> Any:
    """As with any pickle, no constructor runs."""
    return buffer_class.__new__(buffer_class)


def from_file(payload: payloads.Payload, added: State, dropped: list[str]) -> State:
    folder = payloads.FOLDER.get()
    with checks.naming("The pickled replay buffer"), payloads.opened(payload) as file:
        device = checks.field(container.read_header(file).meta, "device", str)
        saved = SavedBuffer.read(file, folder)
        base = class_of_variant(saved.variant)
        size = arguments(base, saved, saved.rows, saved.envs, None)
        settings = saved.settings | ({"storage": "host", "storage_dir": folder} if folder else {})
        buffer = base(**size, **settings, device=device)
        fill(buffer, saved, PICKLED_INFOS)
    return {name: value for name, value in vars(buffer).items() if name not in dropped} | added


def from_rings(
    payload: payloads.Payload,
    state: State,
    views: list[tuple[str, Any, int, Any]],
    options: Options,
    is_rollout: bool,
    multi_step: bool,
) -> State:
    """Each view is an attribute, a key in it, a store, and a column's number or a layout."""
    if folder := payloads.FOLDER.get():
        options = options | {"storage": "host"}
    compression, state = Compression(options, is_rollout, multi_step, folder), dict(state)
    device = state.get("device", "cpu")
    loaded = load_stores(payload, folder)
    stores = [placed(store, compression.options, device, is_rollout) for store in loaded]
    for name, key, number, given in views:
        is_sealed = not isinstance(given, int) and isinstance(given[0], str)
        form = unsealed(*given) if is_sealed else given  # the first pickles have no checksum
        if isinstance(form, int):
            array = column_of(stores[number], form)
        else:
            array = StoredArray(store_without_order(stores[number], Layout(*form)), Layout(*form))
        state[name] = from_parts(parts_of(state[name]) | {key: array})
    return state | {"_compression": compression}


def restore(buffer_class: Any, payload: bytes) -> Any:
    """What the first release's pickles of replay buffers call."""
    buffer = blank(buffer_class)
    vars(buffer).update(from_file(payload, {}, []))
    return buffer


def upgraded_rollout(state: State) -> State:
    """The first release pickled a rollout buffer with a file's bytes as its `observations`."""
    if not isinstance(state.get("observations"), bytes):
        return state
    arrays: list[Any] = [column_of(store, 0) for store in load_stores(state["observations"])]
    if state["generator_ready"]:  # `get` had flattened them
        arrays = [ReplayBuffer.swap_and_flatten(array) for array in arrays]
    observations = from_parts(dict(zip(parts_of(state["observation_space"]), arrays, strict=True)))
    return state | {
        "observations": observations,
        "_compression": Compression(state["options"], True),
    }


@contextmanager
def reading_pickle(path: object) -> Iterator[None]:
    """Name `path` when it turns out damaged, which nothing that pickle calls is able to do."""
    try:
        yield
    except DamagedDataError as error:
        raise DamagedDataError(f"{path} is damaged: {error.__cause__ or error}") from error
    except (pickle.UnpicklingError, EOFError) as error:
        raise DamagedDataError(
            f"{path} is damaged: it is cut off, or is no pickle or saved buffer ({error})."
        ) from error
