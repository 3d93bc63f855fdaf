"""What the two storages that keep their frames in extents have in common."""

from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path

import numpy as np

from puffer_ext.store.memory.extents import Extents
from puffer_ext.store.memory.region import SparseRegion
from puffer_ext.store.pieces import blocks
from puffer_ext.store.stacks import Stack

_RESERVED_BYTES = 1 << 22  # of frames, so that small writes need not each reserve


class InExtents(ABC):
    """A subclass caches `_tables`, its arrays as kernels see them, until one of those grows."""

    stack: Stack
    width: int
    slots: SparseRegion

    def __init__(self, folder: Path | None) -> None:
        self._extents = Extents(folder)
        self._reserved_frames = self._reserved_slots = 0

    @property
    def disk_bytes(self) -> int:
        return self._extents.disk_bytes

    @property
    def is_hollow(self) -> bool:
        return self._extents.is_hollow

    def release(self, pages: int) -> None:
        """Give up to that many free pages back to the system."""
        self._extents.release(pages)

    def reserve(self, slots: range) -> None:
        """Make sure of the room to write those slots. Running out now loses nothing."""
        frames = len(slots) * self.stack.frames
        if frames <= self._reserved_frames and slots[-1] < self._reserved_slots:
            return
        vars(self).pop("_tables", None)
        self._reserved_frames = self._reserved_slots = 0
        self.slots.reserve(slots[-1] + 2)
        with suppress(MemoryError, OSError):  # there may still be room for these alone
            self._reserve_frames(ample := max(frames, _RESERVED_BYTES // self.width))
            self._reserved_frames = ample
        if not self._reserved_frames:
            self._reserve_frames(frames)
            self._reserved_frames = frames
        self._reserved_slots = len(self.slots.array) - 1

    def reserve_bytes(self, size: int) -> None:
        vars(self).pop("_tables", None)
        self._reserved_frames = 0
        self._extents.reserve(size)

    @abstractmethod
    def _reserve_frames(self, frames: int) -> None:
        """Grow the tables and the extents for the worst that so many new frames can need."""


def link_free_rows(users: np.ndarray, following: np.ndarray) -> int:
    """Chain a table's rows that have no users, and return the first. Row 0 ends the chain."""
    first = 0
    for block in blocks(len(users)):
        free = np.flatnonzero(users[block] == 0) + block.start
        if len(free):
            following[free], first = np.append(first, free[:-1]), int(free[-1])
    return first
