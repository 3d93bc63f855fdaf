"""Between a live compressed buffer and the contents of its file."""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from puffer_ext.errors import DamagedDataError
from puffer_ext.files.buffer import SavedBuffer, row_array_names
from puffer_ext.files.infos import decode_infos, encode_infos
from sb3_bridge.persistence.variants import rows_in_use, stock_settings, variant_of


class InfoFormat(NamedTuple):
    """How HER's info dicts become one array of bytes."""

    array_name: str
    encode: Callable[[list[Any]], bytes]
    decode: Callable[[bytes], Any]


JSON_INFOS = InfoFormat("infos.json", encode_infos, decode_infos)
# Only inside a pickle, where any object may stand and whose reader already runs its code.
PICKLED_INFOS = InfoFormat("infos.pickle", pickle.dumps, pickle.loads)


def snapshot(buffer: Any, info_format: InfoFormat) -> SavedBuffer:
    """Describe `buffer` without copying it. The result is good until the buffer next changes."""
    variant, rows = variant_of(type(buffer)), rows_in_use(buffer)
    arrays = {name: getattr(buffer, name)[:rows] for name in row_array_names(variant)}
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
        settings=stock_settings(buffer) | buffer.options,
        rings=list(buffer._rings.values()),
        arrays=arrays,
    )


def fill(buffer: Any, saved: SavedBuffer, info_format: InfoFormat) -> None:
    """Move what was saved into a new buffer of the same kind, size and settings."""
    buffer._attach(dict(zip(buffer._rings, saved.rings, strict=True)))
    buffer.pos, buffer.full = saved.pos, saved.full
    rows = len(saved.arrays["rewards"])
    for name in row_array_names(saved.variant):
        getattr(buffer, name)[:rows] = saved.arrays[name]
    if saved.variant != "her":
        return
    buffer._current_ep_start[:] = saved.arrays["current_ep_start"]
    buffer.her_ratio = float(saved.arrays["her_ratio"])
    if buffer.copy_info_dict:
        encoded = saved.arrays.get(info_format.array_name)
        infos = None if encoded is None else info_format.decode(encoded.tobytes())
        if not isinstance(infos, list) or len(infos) != rows * saved.envs:
            raise DamagedDataError("it does not have an info dict for each transition")
        buffer.infos[:rows] = np.fromiter(infos, object, len(infos)).reshape(rows, saved.envs)
