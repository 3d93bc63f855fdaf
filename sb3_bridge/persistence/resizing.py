"""A loaded buffer's rows in a buffer of another size."""

from typing import Any

import numpy as np

from puffer_ext.engines.pieces import row_blocks
from puffer_ext.files.buffer import row_array_names
from puffer_ext.files.progress import progress
from sb3_bridge.base import new_stores
from sb3_bridge.observations import attach, parts_of
from sb3_bridge.persistence.stock import columns_of
from sb3_bridge.persistence.variants import rows_in_use, variant_of


def copy_newest(source: Any, target: Any) -> None:
    """Fill an empty buffer of the same kind with as many as it takes, the oldest first."""
    variant, one_array = variant_of(type(source)), source.optimize_memory_usage
    # In one array, the row at `pos` has the newest next_obs, and so is no transition.
    aged = np.roll(np.arange(rows_in_use(source), dtype=np.int64), -source.pos)
    aged = aged[1:] if one_array and source.full else aged
    rows = aged[max(0, len(aged) - (target.buffer_size - one_array)) :]
    count = len(rows)
    for name in row_array_names(variant):
        getattr(target, name)[:count] = getattr(source, name)[rows]
    target.pos, target.full = count % target.buffer_size, count == target.buffer_size
    if variant == "her":
        _renumber_episodes(source, target, rows)

    del target.observations  # whose stores were made before it had its folder
    attach(target, new_stores(target, 1 if one_array else 2))
    observed = np.append(rows, source.pos) if one_array and count else rows
    for key in parts_of(source.observation_space):
        columns, store = columns_of(source, key), columns_of(target, key)[0].store
        with progress("Resizing", len(observed), " rows") as bar:
            for block in row_blocks(columns[0], len(observed)):
                store.write_steps(block.start, *(column[observed[block]] for column in columns))
                bar.update(block.stop - block.start)


def _renumber_episodes(source: Any, target: Any, rows: np.ndarray) -> None:
    """One that has lost its start is not sampled, as when stock overwrites that."""
    count, places = len(rows), np.full(source.buffer_size, -1, np.int64)
    places[rows] = np.arange(count, dtype=np.int64)
    starts = places[source.ep_start[rows]]
    target.ep_start[:count] = starts.clip(0)
    target.ep_length[:count] *= starts >= 0
    begun = source._current_ep_start
    target._current_ep_start[:] = np.where(begun == source.pos, target.pos, places[begun].clip(0))
    target.her_ratio = source.her_ratio
    if source.copy_info_dict:
        target.infos[:count] = source.infos[rows]
