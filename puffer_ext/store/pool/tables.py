"""The tables of a frame pool, and who keeps what alive.

An entry is one frame. A slot names the entry of its observation's newest frame, and each entry
names the older one beside it, so an observation is a walk of `depth` steps. Entry 0 is a frame of
zeros and its own older one, so blank slots and the blank frames after a reset cost nothing.

In a coded pool an entry may be a record against a base entry. An alias is a frame that is held
already, but beside another older one.

An entry's users are the slots and streams whose observation has it, the entries whose base it is,
and a stream whose key it is. The last user to go frees it.
"""

from typing import NamedTuple

import numpy as np
from numba import types

from puffer_ext.codec.delta.records import Bytes
from puffer_ext.codec.runtime.jit import BYTES, INPUT, INT, INTS, inline, kernel, table
from puffer_ext.store.memory import extents

# Columns of the entry table, after those of its span. An uncoded pool has only the first two.
USERS = 3
OLDER = 4  # for a free row, the next free row
BASE = 5
FORM = 6  # its kind, plus 8 times the lines that its record lists
UNCODED_COLUMNS, CODED_COLUMNS = 5, 7
RAW, PIXELS, ALIAS, PIXELS_PACKET, RAW_PACKET, INTERLEAVED_PACKET = range(6)
KIND_BITS = 3
MOST_CHAIN = 255  # entries from any frame to one with no base. A limit of the format.

# Lanes of the extents: frames, which go in the order in which they came; keys, which may stay much
# longer; and frames that are about to become packets.
FRAME_LANE, KEY_LANE, STAGING_LANE = range(extents.LANES)

# Columns of the stream table.
NEWEST = 0  # the entry of its latest observation
KEY = 1  # a raw frame from which its chains start
KEY_WASTE = 2  # bytes that a closer key might have saved
KEY_DOUBT = 3  # keys in a row that did not help
STREAM_COLUMNS = 4

# Counters.
TOP, FREE, WRITTEN, BUCKETS, INSERTS, HITS, DELTA_SIZE, DELTA_LINES, MADE, WANTED = range(10)
COUNTERS = 10


class Tables(NamedTuple):
    """A pool as kernels see it."""

    log: extents.Log
    entries: np.ndarray
    slots: np.ndarray
    counters: np.ndarray
    depth: int  # frames in an observation
    width: int  # bytes in a frame


INT32S = table(types.int32)
TABLES = types.NamedTuple(
    (extents.LOG, INT32S, types.Array(types.int32, 1, "C"), INTS, INT, INT), Tables
)


@inline
def kind_of(entries: np.ndarray, entry: int) -> int:
    return entries[entry, FORM] & (1 << KIND_BITS) - 1


@inline
def target_of(entries: np.ndarray, entry: int) -> int:
    """The entry that has this one's bytes."""
    return entries[entry, BASE] if kind_of(entries, entry) == ALIAS else entry


@inline
def create(tables: Tables, older: int) -> int:
    entries, counters = tables.entries, tables.counters
    entry = counters[FREE]
    if entry:
        counters[FREE] = entries[entry, OLDER]
    else:
        entry = counters[TOP]
        counters[TOP] += 1
    for column in range(entries.shape[1]):
        entries[entry, column] = 0
    entries[entry, OLDER] = older
    return entry


@inline
def fill(tables: Tables, entry: int, lane: int, source: Bytes, at: int, size: int) -> None:
    extents.begin(tables.log, lane, tables.entries, entry)
    extents.extend(tables.log, lane, tables.entries, entry, source, at, size)


@inline
def retain(entries: np.ndarray, entry: int, frames: int) -> None:
    """Count one more user of that entry and of its older ones, `frames` in all."""
    while entry and frames:
        entries[entry, USERS] += 1
        entry, frames = entries[entry, OLDER], frames - 1


@inline
def release(tables: Tables, entry: int, frames: int) -> None:
    """Undo `retain`."""
    entries, counters = tables.entries, tables.counters
    while entry and frames:
        older = entries[entry, OLDER]
        while entry:
            entries[entry, USERS] -= 1
            if entries[entry, USERS]:
                break
            extents.drop(tables.log, entries, entry)
            entries[entry, OLDER], counters[FREE] = counters[FREE], entry
            entry = entries[entry, BASE] if entries.shape[1] > BASE else 0
        entry, frames = older, frames - 1


@inline
def replace(tables: Tables, old: int, new: int, frames: int) -> None:
    if old != new:
        retain(tables.entries, new, frames)
        release(tables, old, frames)


@kernel(TABLES, INT, INT, INTS)
def retire_slots(tables: Tables, start: int, stop: int, retired: np.ndarray) -> int:
    """Blank the slots, and zero free entries for good. Returns how many it lists in `retired`."""
    entries, counters = tables.entries, tables.counters
    for slot in range(start, stop):
        release(tables, tables.slots[slot], tables.depth)
        tables.slots[slot] = 0
    count = 0
    while counters[FREE] and count < len(retired):
        entry = retired[count] = counters[FREE]
        counters[FREE], count = entries[entry, OLDER], count + 1
        for column in range(entries.shape[1]):
            entries[entry, column] = 0
    return count


@kernel(TABLES, INTS, BYTES)
def read_entries(tables: Tables, ids: np.ndarray, out: Bytes) -> None:
    """Copy those entries' bytes end to end."""
    to = 0
    for i in range(len(ids)):
        extents.copy_out(tables.log, tables.entries, ids[i], out, to)
        to += tables.entries[ids[i], extents.SIZE]


@kernel(TABLES, INTS, INTS, INPUT, INTS, INTS)
def replace_entries(
    tables: Tables,
    ids: np.ndarray,
    forms: np.ndarray,
    data: Bytes,
    starts: np.ndarray,
    sizes: np.ndarray,
) -> None:
    """Give entries new forms and bytes, in one call so that no Ctrl-C comes between."""
    entries = tables.entries
    for i in range(len(ids)):
        extents.drop(tables.log, entries, ids[i])
        fill(tables, ids[i], FRAME_LANE, data, starts[i], sizes[i])
        if entries.shape[1] > BASE:
            entries[ids[i], FORM] = forms[i]
            if kind_of(entries, ids[i]) >= RAW_PACKET:
                release(tables, entries[ids[i], BASE], 1)
                entries[ids[i], BASE] = 0


def kinds_of(entries: np.ndarray, ids: np.ndarray | slice) -> np.ndarray:
    return entries[ids, FORM] % (1 << KIND_BITS)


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
        # Where the ids are whole chains, as when they are all that a pool has, this ends at once.
        known = found[0].take(found[0].searchsorted(bases), mode="clip") == bases
        found.append(bases[(bases > 0) & ~known])
    return np.unique(np.concatenate(found)).astype(np.int64)


def add_users(entries: np.ndarray, users: np.ndarray, ids: np.ndarray) -> None:
    """Count a user for each id, and for the base of each entry that so gets its first.

    Every number in the arguments must be in range, and no chain a circle.
    """
    while len(ids := ids[ids > 0]):
        first_used = np.unique(ids[users[ids] == 0])
        np.add.at(users, ids, np.int32(1))
        ids = entries[first_used, BASE] if entries.shape[1] > BASE else ids[:0]
