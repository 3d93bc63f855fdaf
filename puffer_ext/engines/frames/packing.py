"""Pixel records, for a decoder that makes many frames at once."""

from typing import NamedTuple

import numpy as np

from puffer_ext.codec.pixel.canvas import Geometry
from puffer_ext.engines import table
from puffer_ext.engines.frames import tables as t
from puffer_ext.engines.table import TableEngine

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


def pack_pixels(engine: TableEngine, slots: np.ndarray, geometry: Geometry) -> PackedPixels | None:
    """For a frames engine with the pixel codec and no second stage."""
    entries, stacks = engine.entries, [engine.slots.take(slots)]
    while len(stacks) < engine.depth:
        stacks.insert(0, entries[stacks[0], table.OLDER])
    wanted = np.column_stack(stacks).ravel()
    wanted = np.where(
        table.kinds_of(entries, wanted) == t.ALIAS, entries[wanted, table.BASE], wanted
    )
    ids = t.with_bases(entries, np.append(wanted, 0))
    if len(ids) > _MOST_JOBS_A_FRAME * len(wanted):
        return None

    bases = ids.searchsorted(entries[ids, table.BASE])
    level, reached = np.zeros(len(ids), np.int64), np.arange(len(ids), dtype=np.int64)
    while reached.any():
        level, reached = level + (reached > 0), bases[reached]
    order = level.argsort(kind="stable")
    numbers, forms = order.argsort(), entries[ids[order], table.FORM]
    data, sizes = engine.read_entries(ids[order[1:]])
    starts = np.append(0, np.cumsum(sizes, dtype=np.int64) - sizes)
    listed = np.where(forms == t.RAW, RAW, forms >> table.KIND_BITS)
    return PackedPixels(
        data,
        np.column_stack([starts, listed, numbers[bases[order]]]).astype(np.int64),
        np.cumsum(np.bincount(level), dtype=np.int64).tolist(),
        numbers[ids.searchsorted(wanted)],
        geometry,
    )
