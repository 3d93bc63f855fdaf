"""The frames engine's tables.

An entry is one frame. A slot names the entry of its observation's newest frame, and each entry
names the older one beside it, so an observation is a walk of `depth` steps. Entry 0 is a frame of
zeros and its own older one, so blank slots and the blank frames after a reset cost nothing.

Under the pixel codec an entry may be a record against a base entry, and its count is the lines that
the record lists. An alias is a frame that is held already, but beside another older one.

Under the sprite codec a record's base is an atlas, which is an entry but no frame. Its count is the
number of its slab.

An entry's users are the slots and streams whose observation has it, the entries whose base it is,
and a stream whose anchor it is. The open atlas has one more.
"""

from typing import NamedTuple

import numpy as np
from numba import types

from puffer_ext.codec.runtime.jit import INT, INTS, inline, kernel
from puffer_ext.engines import table
from puffer_ext.engines.table import BASE, FIELDS, OLDER, USERS, drop_user, kind_of
from puffer_ext.memory import extents

# Kinds.
RAW, PIXELS, ALIAS, PIXELS_PACKET, RAW_PACKET, INTERLEAVED_PACKET, SPRITES, ATLAS = range(8)
MOST_CHAIN = 255  # entries from any frame to one with no base. A limit of the format.

# In the stream table: the anchors in a row that did not help, or else the sprite encoder's numbers.
FAILED_ANCHORS, ENCODER_STATE = 3, 2

# Counters, after the table's.
COUNTERS = table.COUNTERS + 11
WRITTEN, BUCKETS, INSERTS, HITS, DELTA_SIZE, DELTA_LINES, MADE, WANTED = range(
    table.COUNTERS, COUNTERS - 3
)
OPEN_ATLAS, ATLAS_AGE, ATLAS_RECORD_BYTES = range(COUNTERS - 3, COUNTERS)  # the age is in rows


class Tables(NamedTuple):
    """The engine as kernels see it."""

    log: extents.Log
    entries: np.ndarray
    counters: np.ndarray
    slots: np.ndarray
    depth: int  # frames in an observation
    width: int  # bytes in a frame


TABLES = types.NamedTuple((*FIELDS, types.Array(types.int32, 1, "C"), INT, INT), Tables)


@inline
def newest_of(tables: Tables, slot: int) -> int:
    """Slots past the end of the table have never been written."""
    return tables.slots[slot] if slot < len(tables.slots) else 0


@inline
def target_of(entries: np.ndarray, entry: int) -> int:
    """The entry that has this one's bytes."""
    return entries[entry, BASE] if kind_of(entries, entry) == ALIAS else entry


@inline
def retain(entries: np.ndarray, entry: int, frames: int) -> None:
    """Count one more user of that entry and of its older ones, `frames` in all."""
    while entry and frames:
        entries[entry, USERS] += 1
        entry, frames = entries[entry, OLDER], frames - 1


@inline
def release(tables: Tables, entry: int, frames: int) -> None:
    """Undo `retain`."""
    while entry and frames:
        older = tables.entries[entry, OLDER]
        drop_user(tables, entry)
        entry, frames = older, frames - 1


@inline
def replace(tables: Tables, old: int, new: int, frames: int) -> None:
    if old != new:
        retain(tables.entries, new, frames)
        release(tables, old, frames)


@kernel(TABLES, INTS)
def blank_slots(tables: Tables, slots: np.ndarray) -> None:
    for i in range(len(slots)):
        entry = newest_of(tables, slots[i])
        if entry != 0:
            release(tables, entry, tables.depth)
            tables.slots[slots[i]] = 0


def observed(entries: np.ndarray, newest: np.ndarray, depth: int) -> np.ndarray:
    """The entries of those observations' frames, as often as they occur."""
    found = [newest[newest > 0]]
    for _ in range(depth - 1):
        older = entries[found[-1], OLDER]
        found.append(older[older > 0])
    return np.concatenate(found)


def with_bases(entries: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Those entries and all that they are decoded from, once each and in order."""
    found = [np.unique(ids)]
    while len(found[-1]) and entries.shape[1] > BASE:
        bases = entries[found[-1], BASE]
        # Where the ids are whole chains, as when they are all that there are, this ends at once.
        known = found[0].take(found[0].searchsorted(bases), mode="clip") == bases
        found.append(bases[(bases > 0) & ~known])
    return np.unique(np.concatenate(found)).astype(np.int64)
