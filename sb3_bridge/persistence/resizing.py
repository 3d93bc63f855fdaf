"""A saved buffer's newest transitions, as the contents of a buffer of another size."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from puffer_ext.arrays.ndarray import column_of
from puffer_ext.engines.pieces import Sliceable, row_blocks, whole
from puffer_ext.files.buffer import SavedBuffer, row_array_names
from puffer_ext.files.checks import Arrays
from puffer_ext.files.infos import encode_infos
from puffer_ext.store import HostStore, Store
from sb3_bridge.observations import copy_rows
from sb3_bridge.persistence.snapshots import JSON_INFOS, infos_of


def resized(saved: SavedBuffer, size: int, method: str, folder: Path | None) -> SavedBuffer:
    """`size` is in rows. The oldest row that is kept comes first."""
    rows = saved.newest_rows(size)
    pos, full = len(rows) % size, len(rows) == size
    arrays = {name: _taken(saved.arrays[name], rows) for name in row_array_names(saved.variant)}
    if saved.variant == "her":
        arrays |= _renumbered_episodes(saved, rows, arrays, pos)
    if saved.settings["optimize_memory_usage"] and len(rows):  # The last next_obs lies at `pos`.
        rows = np.append(rows, saved.pos)
    stores = [recoded(old, size, rows, method, folder) for old in saved.stores]
    return replace(saved, rows=size, pos=pos, full=full, stores=stores, arrays=arrays)


def recoded(
    old: Store, size: int, rows: int | np.ndarray, method: str, folder: Path | None
) -> Store:
    """A store of that size and method, which starts with those rows of `old`, or that many."""
    store = HostStore(size, old.envs, old.shape, old.dtype, method, old.columns, folder)
    copy_rows([column_of(old, number) for number in range(old.columns)], rows, store)
    return store


def _taken(array: Sliceable, rows: np.ndarray) -> np.ndarray:
    """Rows of an array in a file, which is never whole in memory."""
    taken = np.empty((len(rows), *array.shape[1:]), array.dtype)
    for block in row_blocks(array):
        if (inside := (rows >= block.start) & (rows < block.stop)).any():
            taken[inside] = array[block][rows[inside] - block.start]
    return taken


def _renumbered_episodes(saved: SavedBuffer, rows: np.ndarray, kept: Arrays, pos: int) -> Arrays:
    """An episode that has lost its start is not sampled, as when stock overwrites that."""
    places = np.full(saved.rows, -1, np.int64)
    places[rows] = np.arange(len(rows), dtype=np.int64)
    starts, begun = places[kept["ep_start"]], whole(saved.arrays["current_ep_start"])
    arrays = {
        "ep_start": starts.clip(0),
        "ep_length": np.where(starts >= 0, kept["ep_length"], 0),
        "current_ep_start": np.where(begun == saved.pos, pos, places[begun].clip(0)),
        "her_ratio": saved.arrays["her_ratio"],
    }
    if saved.settings["copy_info_dict"]:
        encoded = encode_infos(infos_of(saved, JSON_INFOS)[rows].ravel().tolist())
        arrays[JSON_INFOS.array_name] = np.frombuffer(encoded, np.uint8)
    return arrays
