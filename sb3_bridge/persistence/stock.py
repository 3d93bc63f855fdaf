"""Copies between stock and compressed replay buffers, a few megabytes at a time."""

import copy
from pathlib import Path
from typing import Any

from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.preprocessing import get_obs_shape

from puffer_ext.arrays.ndarray import column_of
from puffer_ext.engines.pieces import row_blocks
from puffer_ext.errors import UsageError
from puffer_ext.files.buffer import row_array_names
from puffer_ext.files.infos import decode_attributes, encode_attributes
from puffer_ext.files.progress import progress
from puffer_ext.store import HostStore
from sb3_bridge.base import Compression
from sb3_bridge.observations import ARRAY_NAMES, Key, attach, copy_rows, parts_of
from sb3_bridge.options import Options, folder_of, parse_options
from sb3_bridge.persistence.attributes import own_attributes, set_own_attributes
from sb3_bridge.persistence.variants import (
    STOCK_CLASSES,
    arguments,
    build,
    class_to_build,
    rows_in_use,
    rows_written,
    stock_settings,
    variant_of,
)
from sb3_bridge.versions import NStepReplayBuffer


def compress(called_on: type, source: Any, options: dict[str, Any]) -> Any:
    if not isinstance(source, ReplayBuffer):
        raise UsageError(
            f"from_buffer takes a Stable-Baselines3 replay buffer, such as model.replay_buffer, "
            f"not a {type(source).__name__}."
        )
    buffer_class, parsed = (
        class_to_build(called_on, variant_of(type(source))),
        parse_options(options),
    )
    # By way of a file's form, which copies them and refuses what `save` would.
    attributes = decode_attributes(encode_attributes(own_attributes(source)))
    target = _empty_twin(buffer_class, source, stock_settings(source) | parsed, bool(attributes))
    target._compression.folder = folder_of(options)
    attach(target, stores_like(source, parsed["compression_method"], target._compression.folder))
    _copy_the_rest(source, target)
    set_own_attributes(target, attributes)
    return target


def compressed_as(buffer_class: Any, source: Any, options: Options, folder: Path | None) -> Any:
    """`source` with all its attributes, as an instance of its class's compressed counterpart."""
    target = buffer_class.__new__(buffer_class)
    vars(target).update({"options": options, "n_steps": 1, "gamma": 0.99} | vars(source))
    target._compression = Compression(options, resident=False, folder=folder)
    _store_anew(source, target)
    return target


def change_options(buffer: Any, options: Options) -> None:
    """Give a loaded buffer other options. Another method or storage applies to its rows too."""
    old = buffer._compression
    buffer._compression = Compression(options, False, old.multi_step, old.folder)
    if vars(buffer).get("options") == old.options:  # else it is a subclass's own attribute
        buffer.options = options
    kept = "compression_method", "storage"
    if any(dict(options)[name] != old.options[name] for name in kept):
        _store_anew(buffer, buffer)


def _store_anew(source: Any, target: Any) -> None:
    own = target._compression
    try:
        attach(target, stores_like(source, own.options["compression_method"], own.folder))
    except UsageError:  # they are not laid out as stock's, so each is taken as if it were assigned
        for name in vars(source).keys() & ARRAY_NAMES:
            setattr(target, name, getattr(source, name))


def stores_like(buffer: Any, method: str, folder: Path | None) -> dict[Key, HostStore]:
    """New stores that hold the written rows, of the sizes that its settings and space call for."""
    stores = {}
    for key, part in parts_of(buffer.observation_space).items():
        columns = columns_of(buffer, key)
        shape: Any = get_obs_shape(part)
        sizes = buffer.buffer_size, buffer.n_envs, shape, part.dtype
        store = HostStore(*sizes, method, len(columns), folder)
        for column in columns:
            _require_same_layout(column, column_of(store, 0))
        copy_rows(columns, _rows_to_copy(buffer, columns), store)
        stores[key] = store
    return stores


def decompress(source: Any) -> Any:
    stock_class, settings = STOCK_CLASSES[variant_of(type(source))], stock_settings(source)
    if settings["n_steps"] > 1:
        if isinstance(source, DictReplayBuffer):
            raise UsageError(
                f"Stable-Baselines3 has no buffer for Dict observations with n_steps="
                f"{settings['n_steps']}. Set buffer.n_steps = 1 first to get its single steps."
            )
        stock_class = NStepReplayBuffer
    if stock_class is not NStepReplayBuffer:
        del settings["n_steps"], settings["gamma"]
    target = _empty_twin(stock_class, source, settings)
    for key in parts_of(source.observation_space):
        for column, array in zip(columns_of(source, key), columns_of(target, key), strict=True):
            count = _rows_to_copy(source, [column])
            with progress("Decompressing", count, " rows") as bar:
                for rows in row_blocks(column, count):
                    array[rows] = column[rows]
                    bar.update(rows.stop - rows.start)
    _copy_the_rest(source, target)
    return target


def _empty_twin(
    buffer_class: Any, source: Any, settings: dict[str, Any], gets_attributes: bool = False
) -> Any:
    env = getattr(source, "env", None)
    size = arguments(buffer_class, source, source.buffer_size, source.n_envs, env)
    return build(buffer_class, size | settings | {"device": source.device}, gets_attributes)


def columns_of(buffer: Any, key: Key) -> list[Any]:
    names = ARRAY_NAMES[:1] if buffer.optimize_memory_usage else ARRAY_NAMES
    return [parts_of(getattr(buffer, name, None)).get(key) for name in names]


def _require_same_layout(found: Any, expected: Any) -> None:
    dtype, shape = getattr(found, "dtype", None), tuple(getattr(found, "shape", ()))
    if (dtype, shape[1:]) != (expected.dtype, expected.shape[1:]) or shape < expected.shape:
        raise UsageError(
            f"The buffer's observations have dtype and shape {(dtype, shape)}, but its space and "
            f"size call for {(expected.dtype, expected.shape)}. Only a buffer that is laid out as "
            "stock's can be imported or saved as a file. Any buffer can be pickled."
        )


def _rows_to_copy(buffer: Any, columns: list[Any]) -> int:
    count = rows_in_use(buffer)
    if buffer.optimize_memory_usage and count:  # The last next_obs lies one row further on.
        count += 1
    return min(max(count, rows_written(buffer, columns)), buffer.buffer_size)


def _copy_the_rest(source: Any, target: Any) -> None:
    variant = variant_of(type(source))
    rows = rows_written(source, (getattr(source, name) for name in row_array_names(variant)))
    target.pos, target.full = source.pos, source.full
    for name in row_array_names(variant):
        getattr(target, name)[:rows] = getattr(source, name)[:rows]
    if variant == "her":
        target._current_ep_start[:] = source._current_ep_start
        target.her_ratio = source.her_ratio
        if source.copy_info_dict:
            target.infos[:rows] = copy.deepcopy(source.infos[:rows])
