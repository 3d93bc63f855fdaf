"""Copies between stock and compressed replay buffers, a few megabytes at a time."""

import copy
import math
from collections.abc import Iterator
from typing import Any

from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer

from puffer_ext.errors import UsageError
from puffer_ext.files.buffer import row_array_names
from puffer_ext.files.progress import progress
from sb3_bridge.options import parse_options
from sb3_bridge.persistence.variants import (
    arguments,
    class_to_build,
    rows_in_use,
    stock_settings,
    variant_of,
)

BATCH_BYTES = 2**22


def compress(called_on: type, source: Any, options: dict[str, Any]) -> Any:
    if not isinstance(source, ReplayBuffer):
        raise UsageError(
            f"from_buffer takes a Stable-Baselines3 replay buffer, such as model.replay_buffer, "
            f"not a {type(source).__name__}."
        )
    buffer_class = class_to_build(called_on, variant_of(type(source)))
    target = _empty_twin(buffer_class, source, stock_settings(source) | parse_options(options))
    for key, ring in target._rings.items():
        columns = _columns(source, key)
        for column in columns:
            _require_same_layout(column, ring.column(0))
        for rows in _batches(source, columns[0], "Compressing"):
            ring.write_rows(rows.start, *(column[rows] for column in columns))
    _copy_the_rest(source, target)
    return target


def decompress(source: Any) -> Any:
    stock_class, settings = source.stock_class, stock_settings(source)
    if source.n_steps > 1:
        if None not in source._rings:
            raise UsageError(
                f"Stable-Baselines3 has no buffer for Dict observations with n_steps="
                f"{source.n_steps}. Set buffer.n_steps = 1 first to get its single steps."
            )
        stock_class = NStepReplayBuffer
    if stock_class is not NStepReplayBuffer:
        del settings["n_steps"], settings["gamma"]
    target = _empty_twin(stock_class, source, settings)
    for key in source._rings:
        for column, array in zip(_columns(source, key), _columns(target, key), strict=True):
            for rows in _batches(source, column, "Decompressing"):
                array[rows] = column[rows]
    _copy_the_rest(source, target)
    return target


def _empty_twin(buffer_class: Any, source: Any, settings: dict[str, Any]) -> Any:
    env = getattr(source, "env", None)
    size = arguments(buffer_class, source, source.buffer_size, source.n_envs, env)
    return buffer_class(**size, **settings, device=source.device)


def _columns(buffer: Any, key: str | None) -> list[Any]:
    arrays = [buffer.observations]
    if not buffer.optimize_memory_usage:
        arrays.append(buffer.next_observations)
    return arrays if key is None else [array[key] for array in arrays]


def _require_same_layout(found: Any, expected: Any) -> None:
    layout = getattr(found, "dtype", None), getattr(found, "shape", None)
    if layout != (expected.dtype, expected.shape):
        raise UsageError(
            f"The buffer's observations have dtype and shape {layout}, but its space calls for "
            f"{(expected.dtype, expected.shape)}. Only buffers laid out as stock's can be imported."
        )


def _batches(buffer: Any, column: Any, label: str) -> Iterator[slice]:
    count = rows_in_use(buffer)
    if buffer.optimize_memory_usage and count:  # The last next_obs lies one row further on.
        count = min(count + 1, buffer.buffer_size)
    step = max(BATCH_BYTES // max(math.prod(column.shape[1:]) * column.dtype.itemsize, 1), 1)
    with progress(label, count, " rows") as bar:
        for start in range(0, count, step):
            yield slice(start, min(start + step, count))
            bar.update(min(step, count - start))


def _copy_the_rest(source: Any, target: Any) -> None:
    variant, rows = variant_of(type(source)), rows_in_use(source)
    target.pos, target.full = source.pos, source.full
    for name in row_array_names(variant):
        getattr(target, name)[:rows] = getattr(source, name)[:rows]
    if variant == "her":
        target._current_ep_start[:] = source._current_ep_start
        target.her_ratio = source.her_ratio
        if source.copy_info_dict:
            target.infos[:rows] = copy.deepcopy(source.infos[:rows])
