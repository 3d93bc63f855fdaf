"""Counting each group's users from scratch, and checking on the way that all their frames exist."""

import numpy as np

from puffer_ext.store.checks import require
from puffer_ext.store.ring import groups as g

_PART = 1 << 16  # slots that are walked at a time
_NO_STREAMS = np.empty((0, g.STREAM_COLUMNS), np.int32)


def count_users(
    groups: np.ndarray, slots: np.ndarray, depth: int, streams: np.ndarray = _NO_STREAMS
) -> np.ndarray:
    """The groups' own fields must be in range. Nothing in the slots is trusted."""
    kind = groups[:, g.KIND]
    users = np.zeros(len(groups), np.int64)

    def walk(group: np.ndarray, place: np.ndarray, frames: np.ndarray) -> None:
        require(frames <= depth, "an observation has too many frames")
        while (left := frames > 0).any():
            group, place, frames = group[left], place[left], frames[left]
            require(group < len(groups), "an observation points outside the table")
            has_frames = (kind[group] != g.FREE) & (kind[group] != g.RAW_FRAME)
            require(has_frames & (place < groups[group, g.FRAMES]), "a frame is missing")
            np.add.at(users, group, 1)
            frames, group = frames - place - 1, groups[group, g.PREVIOUS]
            place = groups[group, g.FRAMES] - 1

    open_groups = streams[:, g.OPEN_GROUP]
    walk(open_groups, groups[open_groups, g.FRAMES] - 1, streams[:, g.DEPTH])
    for start in range(0, len(slots), _PART):
        low, high, packed = slots[start : start + _PART].T.astype(np.int64)
        require((packed >= 256) | (low | high | packed == 0), "a blank slot is not empty")
        walk(low | high << 16, packed & 255, packed >> 8)
    np.add.at(users, np.concatenate([streams[:, g.STREAM_ANCHOR], groups[users > 0, g.ANCHOR]]), 1)
    users[0] = 0
    return users
