"""Coding frames: which base each one gets, and decoding one through its bases."""

from typing import NamedTuple

import numpy as np
from numba import types

from puffer_ext.codec.delta.records import Bytes
from puffer_ext.codec.pixel import records
from puffer_ext.codec.pixel.canvas import CANVAS, SPACE, Canvas
from puffer_ext.codec.runtime import simd
from puffer_ext.codec.runtime.jit import INPUT, INTS, inline, out_of_line
from puffer_ext.engines import table
from puffer_ext.engines.encoding import TIME_WEIGHT
from puffer_ext.engines.frames import tables as t
from puffer_ext.engines.frames.tables import Tables
from puffer_ext.memory import extents

NOTHING = -1  # on the canvas

_LONGEST_CHAIN = 64
# Where memory comes first, a chain ends once its first record is this small a share of it.
_SAVING_FIRST_RECORDS = 8
_MOST_FAILED_ANCHORS, _MOST_WASTE = 4, 2**31 - 1
_INDEX_BYTES = 36  # of a frame's entry and slots
# Times, in that of decoding one line: to fetch a record, and for the Python around a sampled item.
_RECORD_TIME, _ITEM_TIME = 6, 250
_MEAN_SHIFT = 4  # the means of the latest deltas are held in sixteenths


class Coder(NamedTuple):
    canvas: Canvas
    space: np.ndarray
    # Kernels cannot call a compressor, so they are handed the packets that they need, opened.
    opened_ids: np.ndarray  # ascending
    opened_edges: np.ndarray
    opened: Bytes


CODER = types.NamedTuple((CANVAS, SPACE, INTS, INTS, INPUT), Coder)


@inline
def _fetch(tables: Tables, coder: Coder, entry: int, space: Bytes, to: int) -> int:
    """Copy the entry's frame or record. Returns its size, or -1 for a packet that is not open."""
    if table.kind_of(tables.entries, entry) < t.PIXELS_PACKET:
        extents.copy_out(tables.log, tables.entries, entry, space, to)
        return tables.entries[entry, extents.SIZE]
    ids, edges = coder.opened_ids, coder.opened_edges
    low, high = 0, len(ids)
    while low < high:
        middle = low + high >> 1
        low, high = (middle + 1, high) if ids[middle] < entry else (low, middle)
    if low == len(ids) or ids[low] != entry:
        return -1
    simd.copy(space, to, coder.opened, edges[low], edges[low + 1] - edges[low])
    return edges[low + 1] - edges[low]


@out_of_line
def draw(tables: Tables, coder: Coder, space: Bytes, entry: int, drawn: int) -> bool:
    """Put an entry's frame on the canvas, which has `drawn`'s. False if a packet is not open."""
    entries, canvas, width = tables.entries, coder.canvas, tables.width
    steps = 0
    while entry and entry != drawn:
        simd.store_position(space, canvas.path + 4 * steps, entry)
        entry, steps = entries[entry, table.BASE], steps + 1
    for step in range(steps - 1, -1, -1):
        entry = simd.load_position(space, canvas.path + 4 * step)
        kind = table.kind_of(entries, entry)
        is_raw = kind == t.RAW or kind >= t.RAW_PACKET
        size = _fetch(tables, coder, entry, space, canvas.frame if is_raw else canvas.record)
        if size < 0:
            return False
        if is_raw:
            simd.copy(space, canvas.base, space, canvas.frame, width)
            continue
        if not entries[entry, table.BASE]:
            simd.fill_zeros(space, canvas.frame, width)
            simd.fill_zeros(space, canvas.base, width)
        records.apply(space, canvas, size)
    return True


@inline
def _is_worth_extending(tables: Tables, base: int, anchor: int, saves_most: bool) -> bool:
    """Whether one more record on that chain saves more memory than it costs its readers time."""
    entries, counters = tables.entries, tables.counters
    count = size = first = time = summed_time = 0
    while base and entries[base, table.FORM] != t.RAW:
        first, lines = entries[base, extents.SIZE], entries[base, table.FORM] >> table.KIND_BITS
        count, size, time = count + 1, size + first + _INDEX_BYTES, time + lines + _RECORD_TIME
        summed_time += count * (lines + _RECORD_TIME)  # the later frames decode it too
        base = entries[base, table.BASE]
    if count == 0 or count >= _LONGEST_CHAIN:
        return count == 0
    if base and base != anchor:  # it began with a whole frame, and so might the next chain
        first, count, size = tables.width, count + 1, size + tables.width + _INDEX_BYTES
    if saves_most:
        return size < _SAVING_FIRST_RECORDS * (first + _INDEX_BYTES)
    next_size = (counters[t.DELTA_SIZE] >> _MEAN_SHIFT) + _INDEX_BYTES
    next_time = (counters[t.DELTA_LINES] >> _MEAN_SHIFT) + _RECORD_TIME
    mean_time = summed_time / count
    item_time = _ITEM_TIME + tables.depth * (next_time + (tables.width >> 7)) + mean_time
    return 1 - next_size * count / size > TIME_WEIGHT * (time + next_time - mean_time) / item_time


@inline
def _note_mean(counters: np.ndarray, mean: int, value: int) -> None:
    counters[mean] += (value << _MEAN_SHIFT) - counters[mean] >> 3


@inline
def store_frame(
    tables: Tables,
    coder: Coder,
    stream: np.ndarray,
    entry: int,
    base: int,
    lane: int,
    saves_most: bool,
) -> None:
    """Give a new entry the canvas's frame. The canvas's base is that of entry `base`.

    If it becomes the stream's anchor, the caller counts that user.
    """
    entries, counters, width = tables.entries, tables.counters, tables.width
    canvas, space = coder.canvas, coder.space[0]
    extends = base != 0 and _is_worth_extending(tables, base, stream[table.ANCHOR], saves_most)
    if not extends:
        base = stream[table.ANCHOR]
        if base:
            extents.copy_out(tables.log, entries, base, space, canvas.base)
        else:
            simd.fill_zeros(space, canvas.base, width)
    size, lines = records.encode(space, canvas, base != 0)

    is_anchor = False
    if extends:
        _note_mean(counters, t.DELTA_SIZE, size)
        _note_mean(counters, t.DELTA_LINES, lines)
    elif not saves_most:
        # Deltas seem ever smaller while none is made, so that one is tried again.
        counters[t.DELTA_SIZE] -= counters[t.DELTA_SIZE] >> 7
        excess = size - 2 * (counters[t.DELTA_SIZE] >> _MEAN_SHIFT) - (width >> 3)
        waste = stream[table.ANCHOR_WASTE] + max(0, excess)
        is_anchor = 2 * waste >= width << stream[t.FAILED_ANCHORS]
        stream[table.ANCHOR_WASTE] = 0 if is_anchor else min(waste, _MOST_WASTE)
        if is_anchor:  # each needs more waste than the last, until one serves
            stream[t.FAILED_ANCHORS] = min(stream[t.FAILED_ANCHORS] + 1, _MOST_FAILED_ANCHORS)
        elif base and excess <= 0:
            stream[t.FAILED_ANCHORS] = 0
    if is_anchor:
        stream[table.ANCHOR] = entry
    if is_anchor or size > width - (width >> 3):
        table.fill(
            tables, entry, extents.ANCHOR_LANE if is_anchor else lane, space, canvas.frame, width
        )
    else:
        table.fill(tables, entry, lane, space, canvas.record, size)
        entries[entry, table.BASE], entries[entry, table.FORM] = (
            base,
            t.PIXELS | lines << table.KIND_BITS,
        )
        t.retain(entries, base, 1)
