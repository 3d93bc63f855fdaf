"""The tables of a ring's coded frames, and who keeps what alive.

Each env's frames form a stream, cut into groups. A group is one chunk. While it is open it grows in
pages, and its base is the env's newest frame. When it is closed it moves to the extents and never
changes again. A record that makes its last frame from an anchor then goes in front, so that no read
decodes more than a group. An anchor is a raw frame that many groups share.

A slot names an observation: the group and place of its newest frame, and how many frames it has.
Its older frames come before that one, maybe in earlier groups; any that are missing from the stack
are zeros, as after a reset. A slot of all zeros is therefore an observation of all zeros.

A group's users are the slots and streams whose observation has a frame in it. An anchor's are its
groups and its stream. The last user to go frees the bytes.
"""

from typing import NamedTuple

import numpy as np
from numba import types

from puffer_ext.codec.delta.records import Bytes
from puffer_ext.codec.runtime.jit import BYTES, INPUT, INT, INTS, inline, kernel, table
from puffer_ext.store.memory import extents, pages

# Columns of the group table, after those of its chain or span. Row 0 stands for "no group".
FRAMES = 3
USERS = 4
PREVIOUS = 5  # the group before it in the stream; for a free row, the next free row
ANCHOR = 6
KIND = 7
GROUP_COLUMNS = 8
# A group's kind names its codec. PACKET: closed, under the second stage. TAIL: it was open when it
# was saved, so its anchor is its last frame and it has no record for that.
FREE, OPEN, CLOSED, PACKET, RAW_FRAME, TAIL = range(6)

# Lanes of the extents: groups, which go in the order in which they came; anchors, which may stay
# much longer; and groups that are about to become packets.
GROUP_LANE, ANCHOR_LANE, STAGING_LANE = range(extents.LANES)

# Columns of the stream table, one row an env.
OPEN_GROUP = 0
DEPTH = 1  # frames in its latest observation
STREAM_ANCHOR = 2
ANCHOR_WASTE = 3  # bytes that a closer anchor might have saved
STREAM_COLUMNS = 4

GROUP_TOP, FREE_GROUP = range(2)
COUNTERS = 2

SLOT_COLUMNS = 3  # uint16: the group's low and high halves, and place + 256 * frames


class Tables(NamedTuple):
    """Coded frames as kernels see them."""

    arena: pages.Arena
    log: extents.Log
    groups: np.ndarray
    slots: np.ndarray
    streams: np.ndarray
    counters: np.ndarray
    latest: Bytes  # each env's latest observation, frame after frame
    depth: int  # frames in an observation
    width: int  # bytes in a frame


_INT32S = table(types.int32)
TABLES = types.NamedTuple(
    (pages.ARENA, extents.LOG, _INT32S, table(types.uint16), _INT32S, INTS, BYTES, INT, INT), Tables
)


@inline
def read_slot(slots: np.ndarray, slot: int) -> tuple[int, int, int]:
    """(group, place, frames)"""
    packed = int(slots[slot, 2]) & 0xFFFF
    group = (slots[slot, 0] & 0xFFFF) | (slots[slot, 1] & 0xFFFF) << 16
    return group, packed & 255, packed >> 8


@inline
def write_slot(slots: np.ndarray, slot: int, group: int, place: int, frames: int) -> None:
    slots[slot, 0] = group & 0xFFFF
    slots[slot, 1] = group >> 16
    slots[slot, 2] = place | frames << 8


@inline
def create(groups: np.ndarray, counters: np.ndarray, kind: int, previous: int) -> int:
    group = counters[FREE_GROUP]
    if group:
        counters[FREE_GROUP] = groups[group, PREVIOUS]
    else:
        group = counters[GROUP_TOP]
        counters[GROUP_TOP] += 1
    for column in range(GROUP_COLUMNS):
        groups[group, column] = 0
    groups[group, FRAMES] = 1
    groups[group, PREVIOUS] = previous
    groups[group, KIND] = kind
    return group


@inline
def size_of(tables: Tables, group: int) -> int:
    if tables.groups[group, KIND] == OPEN:
        return pages.size_of(tables.arena, tables.groups, group)
    return tables.groups[group, extents.SIZE]


@inline
def copy_out(tables: Tables, group: int, out: Bytes, to: int) -> None:
    if tables.groups[group, KIND] == OPEN:
        pages.copy_out(tables.arena, tables.groups, group, size_of(tables, group), out, to)
    else:
        extents.copy_out(tables.log, tables.groups, group, out, to)


@inline
def retain(groups: np.ndarray, group: int, place: int, frames: int) -> None:
    """Count one more user of an observation."""
    while frames > 0:
        groups[group, USERS] += 1
        frames -= place + 1
        group = groups[group, PREVIOUS]
        place = groups[group, FRAMES] - 1


@inline
def release(tables: Tables, group: int, place: int, frames: int) -> None:
    """Undo `retain`. An anchor is released as an observation of one frame.

    An open group is never freed here, since its stream uses it.
    """
    groups, counters = tables.groups, tables.counters
    while frames > 0:
        previous = groups[group, PREVIOUS]
        while group:
            groups[group, USERS] -= 1
            if groups[group, USERS]:
                break
            extents.drop(tables.log, groups, group)
            groups[group, KIND] = FREE
            groups[group, PREVIOUS] = counters[FREE_GROUP]
            counters[FREE_GROUP] = group
            group = groups[group, ANCHOR]
        frames -= place + 1
        group = previous
        place = groups[group, FRAMES] - 1


@kernel(TABLES, INT, INT)
def release_slots(tables: Tables, start: int, stop: int) -> None:
    for slot in range(start, stop):
        group, place, frames = read_slot(tables.slots, slot)
        release(tables, group, place, frames)
        write_slot(tables.slots, slot, 0, 0, 0)


@kernel(TABLES, INTS, BYTES)
def read_groups(tables: Tables, ids: np.ndarray, out: Bytes) -> None:
    """Copy those groups' bytes end to end."""
    to = 0
    for i in range(len(ids)):
        copy_out(tables, ids[i], out, to)
        to += size_of(tables, ids[i])


@kernel(TABLES, INTS, INTS, INPUT, INTS, INTS)
def replace_groups(
    tables: Tables,
    ids: np.ndarray,
    kinds: np.ndarray,
    data: Bytes,
    starts: np.ndarray,
    sizes: np.ndarray,
) -> None:
    """Give closed groups new kinds and bytes, in one call so that no Ctrl-C comes between."""
    for i in range(len(ids)):
        lane = ANCHOR_LANE if kinds[i] == RAW_FRAME else GROUP_LANE
        extents.drop(tables.log, tables.groups, ids[i])
        extents.begin(tables.log, lane, tables.groups, ids[i])
        extents.extend(tables.log, lane, tables.groups, ids[i], data, starts[i], sizes[i])
        tables.groups[ids[i], KIND] = kinds[i]
