"""The kernel that adds observations to the ring's streams, holding each frame once."""

from typing import NamedTuple

import numpy as np
from numba import types

from puffer_ext.codec.delta import records
from puffer_ext.codec.delta.records import LINE, Bytes
from puffer_ext.codec.delta.workspace import RECORD, ROW, WORK, WORKSPACE
from puffer_ext.codec.planes import INTERLEAVING, Interleaving, split
from puffer_ext.codec.runtime import simd
from puffer_ext.codec.runtime.jit import BYTES, INPUT, INT, INTS, inline, kernel
from puffer_ext.store import tally
from puffer_ext.store.memory import extents, pages
from puffer_ext.store.ring import groups as g
from puffer_ext.store.ring.groups import TABLES, Tables

# Longer groups spread the cost of their first record, and make each read decode more.
GROUP_FRAMES = 32
GROUP_BYTES = 4096
# An anchor costs a raw frame, so it is renewed only once it has wasted this many.
_ANCHOR_PATIENCE = 4


class Settings(NamedTuple):
    limit: int  # the largest delta record to keep
    lane: int  # where closed groups go


@inline
def _has_room(tables: Tables, group: int) -> bool:
    small = g.size_of(tables, group) < max(2 * tables.width, GROUP_BYTES)
    return small and tables.groups[group, g.FRAMES] < GROUP_FRAMES


@inline
def _close(
    tables: Tables, settings: Settings, stream: np.ndarray, newest: Bytes, space: np.ndarray
) -> None:
    """Move the open group to the extents, behind the record for its last frame, `newest`."""
    arena, log, groups, width = tables.arena, tables.log, tables.groups, tables.width
    frame, record, work = space[0, ROW], space[0, RECORD], space[0, WORK]
    group, anchor = stream[g.OPEN_GROUP], stream[g.STREAM_ANCHOR]
    frames, size = groups[group, g.FRAMES], g.size_of(tables, group)
    alike = frames > 4 and size < frames * width // 4  # else no anchor would help
    if alike and (anchor == 0 or stream[g.ANCHOR_WASTE] >= _ANCHOR_PATIENCE * width):
        if anchor:
            g.release(tables, anchor, 0, 1)
        anchor = g.create(groups, tables.counters, g.RAW_FRAME, 0)
        groups[anchor, g.USERS] = 1
        extents.begin(log, g.ANCHOR_LANE, groups, anchor)
        extents.extend(log, g.ANCHOR_LANE, groups, anchor, newest, 0, width)
        stream[g.STREAM_ANCHOR] = anchor
        stream[g.ANCHOR_WASTE] = 0
    if anchor:
        extents.copy_out(log, groups, anchor, frame, 0)
    else:
        simd.fill_zeros(frame, 0, width)
    first = records.encode(newest, 0, frame, 0, width, settings.limit, record, work)[0]
    if anchor:
        waste = stream[g.ANCHOR_WASTE] + max(0, first - width // 8)
        stream[g.ANCHOR_WASTE] = min(_ANCHOR_PATIENCE * width, waste)
        if first <= width:
            groups[group, g.ANCHOR] = anchor
            groups[anchor, g.USERS] += 1

    # The chain and the span share their columns, so the span is built in the unused row 0.
    extents.begin(log, settings.lane, groups, 0)
    extents.extend(log, settings.lane, groups, 0, record, 0, first)
    while size > 0:
        part = min(size, pages.front_bytes(arena, groups, group))
        front = pages.front_of(arena, groups, group)
        extents.extend(log, settings.lane, groups, 0, arena[0], front, part)
        pages.drop(arena, groups, group, part)
        size -= part
    for column in range(extents.SIZE + 1):
        groups[group, column], groups[0, column] = groups[0, column], 0
    groups[group, g.KIND] = g.CLOSED


@kernel(
    TABLES,
    types.NamedUniTuple(INT, 2, Settings),
    INTERLEAVING,
    INTS,
    INT,
    INPUT,
    INPUT,
    BYTES,
    WORKSPACE,
    INTS,
)
def add(
    tables: Tables,
    settings: Settings,
    order: Interleaving,
    counts: np.ndarray,
    first_slot: int,
    first: Bytes,
    second: Bytes,
    planes: Bytes,
    space: np.ndarray,
    closed: np.ndarray,
) -> int:
    """Write the observations in `first` and then `second` to the slots from `first_slot` on.

    Interleaved ones go through `planes`. Lists the groups that it closes in `closed`, as far as
    that has room, and returns how many it listed.
    """
    groups, counters, latest = tables.groups, tables.counters, tables.latest
    depth, width = tables.depth, tables.width
    record, work = space[0, RECORD], space[0, WORK]
    size = depth * width
    older = size - width
    listed = 0
    env = first_slot % len(tables.streams)
    for i in range((len(first) + len(second)) // size):
        batch, at = first, i * size
        if at >= len(first):
            batch, at = second, at - len(first)
        if order.pixels > 1:
            split(batch, at, size, order, planes)
            batch, at = planes, 0
        stream, own = tables.streams[env], env * size
        newest = latest[own + older : own + size]
        group, frames = stream[g.OPEN_GROUP], stream[g.DEPTH]
        begun, fresh = group != 0, 0
        if not records.same(batch, at, latest, own, size):
            old_group, old_place, old_frames = group, groups[group, g.FRAMES] - 1, frames
            if older >= LINE and records.same(batch, at, latest, own + width, older):
                counts[tally.SLIDES] += 1
                fresh, frames = 1, min(frames + 1, depth)
            else:
                counts[tally.BREAKS] += 1
                fresh = frames = depth - records.blank_rows(batch, at, width, depth - 1)

            for start in range(at + size - fresh * width, at + size, width):
                if group and _has_room(tables, group):
                    length, delta, changed = records.encode(
                        newest, 0, batch, start, width, settings.limit, record, work
                    )
                    records.adopt(newest, 0, batch, start, width, changed, work)
                    pages.push(tables.arena, groups, group, record, 0, length)
                    groups[group, g.FRAMES] += 1
                    counts[tally.RECORDS] += 1
                    counts[tally.RECORD_BYTES] += min(delta, width)
                    continue
                if group:
                    _close(tables, settings, stream, newest, space)
                    if listed < len(closed):
                        closed[listed] = group
                        listed += 1
                group = g.create(groups, counters, g.OPEN, group)
                stream[g.OPEN_GROUP] = group
                simd.copy(newest, 0, batch, start, width)

            simd.copy(latest, own, batch, at, older)
            stream[g.DEPTH] = frames
            g.retain(groups, group, groups[group, g.FRAMES] - 1, frames)
            g.release(tables, old_group, old_place, old_frames)

        place = groups[group, g.FRAMES] - 1 if group else 0
        old_group, old_place, old_frames = g.read_slot(tables.slots, first_slot + i)
        # Neither a stream's first observation nor a slot's own says how much is shared.
        if begun == (group != 0) and not (begun and old_group == group and old_place == place):
            counts[tally.OBSERVATIONS] += 1
            counts[tally.NEW_FRAMES] += fresh
        g.retain(groups, group, place, frames)
        g.release(tables, old_group, old_place, old_frames)
        g.write_slot(tables.slots, first_slot + i, group, place, frames)
        env = env + 1 if env + 1 < len(tables.streams) else 0
    return listed
