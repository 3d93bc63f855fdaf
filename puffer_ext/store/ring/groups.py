"""The tables of the replay ring, and who keeps what alive.

Each env's frames form a stream, cut into groups. A group is one chunk. While it is open its base is
the env's newest frame. When it is sealed, a record that makes its last frame from an anchor goes in
front, so that no read decodes more than a group. An anchor is a raw frame that many groups share.

A slot names an observation: the group and place of its newest frame, and how many frames it has.
Its older frames come before that one, maybe in earlier groups; any that are missing from the stack
are zeros, as after a reset. A slot of all zeros is therefore an observation of all zeros.

A group's users are the slots and streams whose observation has a frame in it. An anchor's are its
groups and its stream. The last user to go frees the pages.
"""

import numpy as np
from numba import types

from puffer_ext.codec.runtime.jit import inline, table
from puffer_ext.store.memory import pages
from puffer_ext.store.memory.pages import Arena

# Columns of the group table, after those of its chain. Row 0 stands for "no group".
FRAMES = 3
USERS = 4
PREVIOUS = 5  # the group before it in the stream; for a free row, the next free row
ANCHOR = 6
KIND = 7
GROUP_COLUMNS = 8
FREE, OPEN, SEALED, STAGED, RAW_FRAME = range(5)  # STAGED: sealed, and then made a packet

# Columns of the stream table, one row an env.
OPEN_GROUP = 0
DEPTH = 1  # frames in its latest observation
STREAM_ANCHOR = 2
REGRET = 3  # bytes that a closer anchor might have saved
STREAM_COLUMNS = 4

# Counters. The last four are since `auto` last looked.
GROUP_TOP, FREE_GROUP, SLIDES, BREAKS, DELTAS, DELTA_BYTES = range(6)
COUNTERS = 6

SLOT_COLUMNS = 3  # uint16: the group's low and high halves, and place + 256 * frames
SLOTS = table(types.uint16)
STREAMS = table(types.int32)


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
def retain(groups: np.ndarray, group: int, place: int, frames: int) -> None:
    """Count one more user of an observation."""
    while frames > 0:
        groups[group, USERS] += 1
        frames -= place + 1
        group = groups[group, PREVIOUS]
        place = groups[group, FRAMES] - 1


@inline
def release(
    arena: Arena, groups: np.ndarray, counters: np.ndarray, group: int, place: int, frames: int
) -> None:
    """Undo `retain`. An anchor is released as an observation of one frame."""
    while frames > 0:
        previous = groups[group, PREVIOUS]
        while group:
            groups[group, USERS] -= 1
            if groups[group, USERS]:
                break
            pages.drop(arena, groups, group, pages.size_of(arena, groups, group))
            groups[group, KIND] = FREE
            groups[group, PREVIOUS] = counters[FREE_GROUP]
            counters[FREE_GROUP] = group
            group = groups[group, ANCHOR]
        frames -= place + 1
        group = previous
        place = groups[group, FRAMES] - 1
