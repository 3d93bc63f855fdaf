"""Counting each entry's users from scratch, and checking on the way that all their frames exist.

The entries' own fields must be in range. Nothing in the slots is trusted.
"""

import numpy as np

from puffer_ext.engines import table
from puffer_ext.engines.checks import require
from puffer_ext.engines.chunks import tables as t
from puffer_ext.engines.table import add_users, counts_of, kinds_of


def count_users(
    entries: np.ndarray, slots: np.ndarray, depth: int, streams: np.ndarray
) -> np.ndarray:
    users, newest = np.zeros(len(entries), np.int32), streams[:, table.NEWEST]
    _walk(entries, users, newest, counts_of(entries, newest) - 1, streams[:, t.DEPTH])
    add_slot_users(entries, users, slots, depth)
    add_users(entries, users, streams[:, table.ANCHOR])
    return users


def add_slot_users(entries: np.ndarray, users: np.ndarray, slots: np.ndarray, depth: int) -> None:
    low, high, packed = slots.T.astype(np.int64)
    require((packed >= 256) | (low | high | packed == 0), "a blank slot is not empty")
    require(packed >> 8 <= depth, "an observation has too many frames")
    _walk(entries, users, low | high << 16, packed & 255, packed >> 8)


def _walk(
    entries: np.ndarray, users: np.ndarray, chunk: np.ndarray, place: np.ndarray, frames: np.ndarray
) -> None:
    while (left := frames > 0).any():
        chunk, place, frames = chunk[left], place[left], frames[left]
        require(chunk < len(entries), "an observation points outside the table")
        kind = kinds_of(entries, chunk)
        has_frames = (kind != t.UNUSED) & (kind != t.RAW_FRAME)
        require(has_frames & (place < counts_of(entries, chunk)), "a frame is missing")
        add_users(entries, users, chunk)
        frames, chunk = frames - place - 1, entries[chunk, table.OLDER]
        place = counts_of(entries, chunk) - 1
