"""The kernel that adds observations to their envs' streams, holding each frame once."""

from typing import NamedTuple

import numpy as np
from numba import types

from puffer_ext.codec.delta import records
from puffer_ext.codec.delta.records import LINE, Bytes
from puffer_ext.codec.delta.workspace import RECORD, ROW, WORK, WORKSPACE
from puffer_ext.codec.planes import INTERLEAVING, Interleaving, split
from puffer_ext.codec.runtime import simd
from puffer_ext.codec.runtime.jit import BYTES, INPUT, INT, INTS, inline, kernel
from puffer_ext.engines import table, tally
from puffer_ext.engines.chunks import tables as t
from puffer_ext.engines.chunks.tables import TABLES, Tables
from puffer_ext.engines.table import BASE, FORM, KIND_BITS, USERS, count_of
from puffer_ext.memory import extents, pages

# Longer chunks spread the cost of their first record, and make each read decode more.
CHUNK_FRAMES = 32
CHUNK_BYTES = 4096
LEAST_ANCHORED_FRAMES = 5
# An anchor costs a raw frame, so it is renewed only once it has wasted this many.
_ANCHOR_PATIENCE = 4
_ONE_FRAME = 1 << KIND_BITS


class Settings(NamedTuple):
    limit: int  # the largest delta record to keep
    lane: int  # where closed chunks go
    first_stream: int


def longest_chunk(width: int) -> int:
    """The most bytes in one: it has room for a last record, and then gets one in front."""
    return max(2 * width, CHUNK_BYTES) + 2 * (width + 1)


@inline
def _has_room(tables: Tables, chunk: int) -> bool:
    small = t.size_of(tables, chunk) < max(2 * tables.width, CHUNK_BYTES)
    return small and count_of(tables.entries, chunk) < CHUNK_FRAMES


@inline
def _close(
    tables: Tables, settings: Settings, stream: np.ndarray, newest: Bytes, space: np.ndarray
) -> None:
    """Move the open chunk to the extents, behind the record for its last frame, `newest`."""
    arena, log, entries, width = tables.arena, tables.log, tables.entries, tables.width
    frame, record, work = space[0, ROW], space[0, RECORD], space[0, WORK]
    chunk, anchor = stream[table.NEWEST], stream[table.ANCHOR]
    frames, size = count_of(entries, chunk), t.size_of(tables, chunk)
    alike = frames >= LEAST_ANCHORED_FRAMES and size < frames * width // 4  # else none would help
    if alike and (anchor == 0 or stream[table.ANCHOR_WASTE] >= _ANCHOR_PATIENCE * width):
        table.drop_user(tables, anchor)
        anchor = table.create(tables, 0)
        entries[anchor, FORM], entries[anchor, USERS] = t.RAW_FRAME + _ONE_FRAME, 1
        table.fill(tables, anchor, extents.ANCHOR_LANE, newest, 0, width)
        stream[table.ANCHOR] = anchor
        stream[table.ANCHOR_WASTE] = 0
    if anchor:
        extents.copy_out(log, entries, anchor, frame, 0)
    else:
        simd.fill_zeros(frame, 0, width)
    first = records.encode(newest, 0, frame, 0, width, settings.limit, record, work)[0]
    if anchor:
        waste = stream[table.ANCHOR_WASTE] + max(0, first - width // 8)
        stream[table.ANCHOR_WASTE] = min(_ANCHOR_PATIENCE * width, waste)
        if first <= width:
            entries[chunk, BASE] = anchor
            entries[anchor, USERS] += 1

    # The chain and the span share their columns, so the span is built in the unused row 0.
    table.fill(tables, 0, settings.lane, record, 0, first)
    while size > 0:
        part = min(size, pages.front_bytes(arena, entries, chunk))
        front = pages.front_of(arena, entries, chunk)
        extents.extend(log, settings.lane, entries, 0, arena[0], front, part)
        pages.drop(arena, entries, chunk, part)
        size -= part
    for column in range(extents.SIZE + 1):
        entries[chunk, column], entries[0, column] = entries[0, column], 0
    entries[chunk, FORM] += t.CLOSED - t.OPEN


@kernel(
    TABLES,
    types.NamedUniTuple(INT, 3, Settings),
    INTS,
    INTS,
    INPUT,
    INPUT,
    INTERLEAVING,
    BYTES,
    WORKSPACE,
    INTS,
)
def add(
    tables: Tables,
    settings: Settings,
    counts: np.ndarray,
    slots: np.ndarray,
    first: Bytes,
    second: Bytes,
    order: Interleaving,
    planes: Bytes,
    space: np.ndarray,
    closed: np.ndarray,
) -> int:
    """Write the observations in `first` and then `second` to those slots.

    Interleaved ones go through `planes`. Lists the chunks that it closes in `closed`, as far as
    that has room, and returns how many it listed.
    """
    entries, latest, depth, width = tables.entries, tables.latest, tables.depth, tables.width
    record, work = space[0, RECORD], space[0, WORK]
    size = depth * width
    older = size - width
    listed = 0
    for i in range(len(slots)):
        batch, at = first, i * size
        if at >= len(first):
            batch, at = second, at - len(first)
        if order.pixels > 1:
            split(batch, at, size, order, planes)
            batch, at = planes, 0
        number = settings.first_stream + slots[i] % tables.envs
        stream, own = tables.streams[number], number * size
        newest = latest[own + older : own + size]
        chunk, frames = stream[table.NEWEST], stream[t.DEPTH]
        begun, fresh = chunk != 0, 0
        if not records.same(batch, at, latest, own, size):
            old_chunk, old_place, old_frames = chunk, count_of(entries, chunk) - 1, frames
            if older >= LINE and records.same(batch, at, latest, own + width, older):
                counts[tally.SLIDES] += 1
                fresh, frames = 1, min(frames + 1, depth)
            else:
                counts[tally.BREAKS] += 1
                fresh = frames = depth - records.blank_rows(batch, at, width, depth - 1)

            for start in range(at + size - fresh * width, at + size, width):
                if chunk and _has_room(tables, chunk):
                    length, delta, changed = records.encode(
                        newest, 0, batch, start, width, settings.limit, record, work
                    )
                    records.adopt(newest, 0, batch, start, width, changed, work)
                    pages.push(tables.arena, entries, chunk, record, 0, length)
                    entries[chunk, FORM] += _ONE_FRAME
                    counts[tally.RECORDS] += 1
                    counts[tally.RECORD_BYTES] += min(delta, width)
                    continue
                if chunk:
                    _close(tables, settings, stream, newest, space)
                    if listed < len(closed):
                        closed[listed] = chunk
                        listed += 1
                chunk = table.create(tables, chunk)
                entries[chunk, FORM] = t.OPEN + _ONE_FRAME
                stream[table.NEWEST] = chunk
                simd.copy(newest, 0, batch, start, width)

            simd.copy(latest, own, batch, at, older)
            stream[t.DEPTH] = frames
            t.retain(entries, chunk, count_of(entries, chunk) - 1, frames)
            t.release(tables, old_chunk, old_place, old_frames)

        place = count_of(entries, chunk) - 1 if chunk else 0
        old_chunk, old_place, old_frames = t.read_slot(tables.slots, slots[i])
        # Neither a slot's own observation nor a stream's first says how much is shared.
        if begun and old_chunk == chunk and old_place == place:
            counts[tally.REPEATS] += 1
        elif begun == (chunk != 0):
            counts[tally.OBSERVATIONS] += 1
            counts[tally.NEW_FRAMES] += fresh
        t.retain(entries, chunk, place, frames)
        t.release(tables, old_chunk, old_place, old_frames)
        t.write_slot(tables.slots, slots[i], chunk, place, frames)
    return listed
