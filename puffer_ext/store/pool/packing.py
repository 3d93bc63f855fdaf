"""A pool's pixel records, for a decoder that makes many frames at once."""

from typing import NamedTuple

import numpy as np

from puffer_ext.codec.pixel.canvas import Geometry
from puffer_ext.store.pool import tables as t
from puffer_ext.store.pool.pool import FramePool

START, LISTED, BASE = range(3)
JOB_COLUMNS = 3
RAW = -1  # in place of the listed lines, for bytes that are the frame itself
# Every base is decoded into memory of its own, so long chains are left to the host.
_MOST_JOBS_A_FRAME = 16


class PackedPixels(NamedTuple):
    """Job j makes frame j, and frame 0 is zeros. A level's jobs need only earlier levels."""

    data: np.ndarray
    jobs: np.ndarray
    levels: list[int]  # the first job of each, and then the number of jobs
    picks: np.ndarray  # the batch's frames, in order
    geometry: Geometry


def pack_pixels(pool: FramePool, slots: np.ndarray) -> PackedPixels | None:
    """For a coded pool with no second stage."""
    entries, stacks = pool.entries, [pool.newest(slots.ravel())]
    while len(stacks) < pool.stack.frames:
        stacks.insert(0, entries[stacks[0], t.OLDER])
    wanted = np.column_stack(stacks).ravel()
    wanted = np.where(t.kinds_of(entries, wanted) == t.ALIAS, entries[wanted, t.BASE], wanted)
    ids = t.with_bases(entries, np.append(wanted, 0))
    if len(ids) > _MOST_JOBS_A_FRAME * len(wanted):
        return None

    bases = ids.searchsorted(entries[ids, t.BASE])
    level, reached = np.zeros(len(ids), np.int64), np.arange(len(ids), dtype=np.int64)
    while reached.any():
        level, reached = level + (reached > 0), bases[reached]
    order = level.argsort(kind="stable")
    numbers, forms = order.argsort(), entries[ids[order], t.FORM]
    data, sizes = pool.read_entries(ids[order[1:]])
    starts = np.append(0, np.cumsum(sizes, dtype=np.int64) - sizes)
    listed = np.where(forms == t.RAW, RAW, forms >> t.KIND_BITS)
    return PackedPixels(
        data,
        np.column_stack([starts, listed, numbers[bases[order]]]).astype(np.int64),
        np.cumsum(np.bincount(level), dtype=np.int64).tolist(),
        numbers[ids.searchsorted(wanted)],
        pool.framing.geometry,
    )
