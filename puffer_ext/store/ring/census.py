"""Counting each group's users from scratch, and checking on the way that all their frames exist.

The groups' own fields must be in range. Nothing in the slots is trusted.
"""

import numpy as np

from puffer_ext.store.checks import require
from puffer_ext.store.pieces import blocks
from puffer_ext.store.ring import groups as g

_ONE = np.int32(1)


def count_users(
    groups: np.ndarray, slots: np.ndarray, depth: int, streams: np.ndarray
) -> np.ndarray:
    users, open_groups = np.zeros(len(groups), np.int32), streams[:, g.OPEN_GROUP]
    _walk(groups, users, open_groups, groups[open_groups, g.FRAMES] - 1, streams[:, g.DEPTH])
    add_slot_users(groups, users, slots, depth)
    np.add.at(users, streams[:, g.STREAM_ANCHOR], _ONE)
    add_anchor_users(groups, users)
    return users


def add_slot_users(groups: np.ndarray, users: np.ndarray, slots: np.ndarray, depth: int) -> None:
    low, high, packed = slots.T.astype(np.int64)
    require((packed >= 256) | (low | high | packed == 0), "a blank slot is not empty")
    require(packed >> 8 <= depth, "an observation has too many frames")
    _walk(groups, users, low | high << 16, packed & 255, packed >> 8)


def add_anchor_users(groups: np.ndarray, users: np.ndarray) -> None:
    for block in blocks(len(groups)):
        np.add.at(users, groups[block, g.ANCHOR][users[block] > 0], _ONE)
        users[0] = 0


def _walk(
    groups: np.ndarray, users: np.ndarray, group: np.ndarray, place: np.ndarray, frames: np.ndarray
) -> None:
    while (left := frames > 0).any():
        group, place, frames = group[left], place[left], frames[left]
        require(group < len(groups), "an observation points outside the table")
        kind = groups[group, g.KIND]
        has_frames = (kind != g.FREE) & (kind != g.RAW_FRAME)
        require(has_frames & (place < groups[group, g.FRAMES]), "a frame is missing")
        np.add.at(users, group, _ONE)
        frames, group = frames - place - 1, groups[group, g.PREVIOUS]
        place = groups[group, g.FRAMES] - 1
