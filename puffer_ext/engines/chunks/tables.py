"""The chunks engine's tables.

Each env's frames form a stream, cut into chunks. While a chunk is open it grows in pages, and its
base is the stream's newest frame. When it is closed it moves to the extents and never changes
again. A record that makes its last frame from an anchor then goes in front, so that no read decodes
more than a chunk. An anchor is a raw frame that many chunks share. Both are entries of the table,
and their count is their frames.

A slot names an observation: the chunk and place of its newest frame, and how many frames it has.
Its older frames come before that one, maybe in earlier chunks; any that are missing from the stack
are zeros, as after a reset. A slot of all zeros is therefore an observation of all zeros.

A chunk's users are the slots and streams whose observation has a frame in it. An anchor's are its
chunks and its stream.
"""

from typing import NamedTuple

import numpy as np
from numba import types

from puffer_ext.codec.delta.records import Bytes
from puffer_ext.codec.runtime.jit import BYTES, INT, INTS, inline, kernel, table
from puffer_ext.engines.table import (
    FIELDS,
    INT32S,
    NEWEST,
    OLDER,
    USERS,
    count_of,
    drop_user,
    kind_of,
)
from puffer_ext.memory import extents, pages

# Kinds. PACKET: closed, under the second stage. TAIL: it was open when it was saved, so its anchor
# is its last frame and it has no record for that.
UNUSED, OPEN, CLOSED, PACKET, RAW_FRAME, TAIL = range(6)
MOST_FRAMES = 255  # in a chunk, as a slot has one byte for its place

DEPTH = 3  # in the stream table: the frames in its latest observation

SLOT_COLUMNS = 3  # uint16: the chunk's low and high halves, and place + 256 * frames
SLOTS = table(types.uint16)


class Tables(NamedTuple):
    """The engine as kernels see it."""

    log: extents.Log
    entries: np.ndarray
    counters: np.ndarray
    arena: pages.Arena
    slots: np.ndarray
    streams: np.ndarray
    latest: Bytes  # each stream's latest observation, frame after frame
    envs: int
    depth: int  # frames in an observation
    width: int  # bytes in a frame


TABLES = types.NamedTuple((*FIELDS, pages.ARENA, SLOTS, INT32S, BYTES, INT, INT, INT), Tables)


@inline
def read_slot(slots: np.ndarray, slot: int) -> tuple[int, int, int]:
    """(chunk, place, frames). Slots past the end of the table have never been written."""
    if slot >= len(slots):
        return 0, 0, 0
    packed = int(slots[slot, 2]) & 0xFFFF
    chunk = (slots[slot, 0] & 0xFFFF) | (slots[slot, 1] & 0xFFFF) << 16
    return chunk, packed & 255, packed >> 8


@inline
def write_slot(slots: np.ndarray, slot: int, chunk: int, place: int, frames: int) -> None:
    slots[slot, 0] = chunk & 0xFFFF
    slots[slot, 1] = chunk >> 16
    slots[slot, 2] = place | frames << 8


@inline
def size_of(tables: Tables, chunk: int) -> int:
    if kind_of(tables.entries, chunk) == OPEN:
        return pages.size_of(tables.arena, tables.entries, chunk)
    return tables.entries[chunk, extents.SIZE]


@inline
def copy_out(tables: Tables, chunk: int, out: Bytes, to: int) -> None:
    if kind_of(tables.entries, chunk) == OPEN:
        pages.copy_out(tables.arena, tables.entries, chunk, size_of(tables, chunk), out, to)
    else:
        extents.copy_out(tables.log, tables.entries, chunk, out, to)


@inline
def newest_frame_of(tables: Tables, chunk: int, slot: int) -> int:
    """Where `latest` has the base of an open chunk, which holds a frame of that slot."""
    stream = slot % tables.envs
    if tables.streams[stream, NEWEST] != chunk:
        stream += tables.envs
    return ((stream + 1) * tables.depth - 1) * tables.width


@inline
def retain(entries: np.ndarray, chunk: int, place: int, frames: int) -> None:
    """Count one more user of an observation."""
    while frames > 0:
        entries[chunk, USERS] += 1
        frames -= place + 1
        chunk = entries[chunk, OLDER]
        place = count_of(entries, chunk) - 1


@inline
def release(tables: Tables, chunk: int, place: int, frames: int) -> None:
    """Undo `retain`. An open chunk is never freed here, since its stream uses it."""
    while frames > 0:
        older = tables.entries[chunk, OLDER]
        drop_user(tables, chunk)
        frames -= place + 1
        chunk = older
        place = count_of(tables.entries, chunk) - 1


@kernel(TABLES, INTS)
def blank_slots(tables: Tables, slots: np.ndarray) -> None:
    for i in range(len(slots)):
        chunk, place, frames = read_slot(tables.slots, slots[i])
        if frames:
            release(tables, chunk, place, frames)
            write_slot(tables.slots, slots[i], 0, 0, 0)


@kernel(TABLES, INTS, BYTES)
def read_chunks(tables: Tables, ids: np.ndarray, out: Bytes) -> None:
    """Copy their bytes end to end, whether they are open or closed."""
    to = 0
    for i in range(len(ids)):
        copy_out(tables, ids[i], out, to)
        to += size_of(tables, ids[i])
