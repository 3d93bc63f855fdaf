"""The two ways to hold the ring's observations, by slot: as coded frames, or dense.

Slots are numbered in the order in which they are written, so slot s belongs to env s % envs.
"""

import numpy as np

from puffer_ext.codec import Packed
from puffer_ext.codec.compressors.stages import Stage
from puffer_ext.codec.delta import records
from puffer_ext.codec.delta.chunks import JOB_COLUMNS, SKIP, START
from puffer_ext.codec.delta.workspace import workspace
from puffer_ext.codec.runtime.teams import team_for
from puffer_ext.store import auto
from puffer_ext.store.dense import take
from puffer_ext.store.memory.pages import Pages
from puffer_ext.store.memory.region import Region, require_memory
from puffer_ext.store.ring import groups as g
from puffer_ext.store.ring import reader as frame_reader
from puffer_ext.store.ring import writer as frame_writer
from puffer_ext.store.ring.stacks import Stack
from puffer_ext.store.rows import decode_batch, widened

_NO_GROUPS = np.empty(0, np.int64)
_NO_BYTES = np.empty(0, np.uint8)
_RESERVED_BYTES = 1 << 20  # of frames, so that small writes need not each reserve


class DenseFrames:
    def __init__(self, size: int) -> None:
        self.rows = Region(np.uint8, (size,))
        self.used_slots = 0
        self._touched_slots = 0

    @property
    def held_bytes(self) -> int:
        return max(self._touched_slots, self.used_slots) * self.rows.item_bytes

    def clear(self) -> None:
        self._touched_slots = max(self._touched_slots, self.used_slots)
        self.used_slots = 0

    def write(self, slot: int, rows: np.ndarray) -> None:
        stop = slot + len(rows)
        if stop > self.used_slots:
            self.rows.reserve(stop)
            if self.used_slots < min(slot, self._touched_slots):
                self.rows.array[self.used_slots : min(slot, self._touched_slots)] = 0
            self.used_slots = stop
        self.rows.array[slot:stop] = rows

    def read(self, slots: np.ndarray) -> np.ndarray:
        self.rows.reserve(1)
        slots = slots.ravel()
        out = take(self.rows.array, slots)
        if len(slots) and slots.max() >= self.used_slots:
            out[slots >= self.used_slots] = 0
        return out


class CodedFrames:
    """Streams, groups and slots, as `groups` describes them."""

    def __init__(self, envs: int, size: int, stack: Stack, stage: Stage | None) -> None:
        self.size, self.stack = size, stack
        self.width = max(size // stack.frames, records.LINE)
        self.stage = stage  # opens the packets that are held
        self.sealing = stage is not None  # whether new groups become packets
        require_memory(envs * stack.frames * self.width)
        self.latest = np.zeros(envs * stack.frames * self.width, np.uint8)
        self.streams = np.zeros((envs, g.STREAM_COLUMNS), np.int32)
        self.counters = np.zeros(g.COUNTERS, np.int64)
        self.counters[g.GROUP_TOP] = 1
        self.groups = Region(np.int32, (g.GROUP_COLUMNS,))
        self.groups.reserve(1)
        self.slots = Region(np.uint16, (g.SLOT_COLUMNS,))
        self.used_slots = 0
        self.pages = Pages(min(4096, max(192, self.width // 64)))
        self._touched_index = 0
        self._reserved_frames = 0

    @property
    def held_bytes(self) -> int:
        index = max(self._touched_index, self._index_bytes())
        return self.pages.held_bytes + index + self.latest.nbytes + self.streams.nbytes

    @property
    def used_bytes(self) -> int:
        """What it would hold had it never been cleared."""
        return self.pages.used_bytes + self._index_bytes() + self.latest.nbytes

    def _index_bytes(self) -> int:
        groups = self.counters.item(g.GROUP_TOP) * self.groups.item_bytes
        return groups + self.used_slots * self.slots.item_bytes

    def clear(self) -> None:
        self._touched_index = max(self._touched_index, self._index_bytes())
        self.pages.clear()
        self.slots.array[: self.used_slots] = 0
        self.used_slots = 0
        self.latest[:] = 0
        self.streams[:] = 0
        self.counters[[g.GROUP_TOP, g.FREE_GROUP]] = 1, 0

    def write(self, slot: int, rows: np.ndarray) -> None:
        self.add(slot, widened(rows), _NO_BYTES, self.stack)

    def add(self, slot: int, first: np.ndarray, second: np.ndarray, order: Stack) -> None:
        """Write two flat batches, whose rows `order.split` would put in frame order."""
        width, depth = self.width, self.stack.frames
        frames = (len(first) + len(second)) // width
        stop = slot + frames // depth
        if stop > len(self.slots.array):
            self.slots.reserve(stop)
        if frames > self._reserved_frames:
            self._reserve(max(frames, _RESERVED_BYTES // width))
        self._reserved_frames -= frames
        if stop > self.used_slots:  # now, as a Ctrl-C is raised as soon as the kernel returns
            self.used_slots = stop
        sealed = np.empty(frames, np.int64) if self.sealing else _NO_GROUPS
        count = frame_writer.add(
            self.pages.arena(),
            self.groups.array,
            self.counters,
            self.streams,
            self.latest,
            self.slots.array,
            slot,
            depth,
            width,
            auto.record_limit(width, self.sealing),
            order.pixels,
            order.frames,
            first,
            second,
            np.empty(self.size, np.uint8) if order.pixels > 1 else _NO_BYTES,
            workspace(width),
            sealed,
        )
        if count and self.stage:
            self._make_packets(self.stage, np.unique(sealed[:count]))

    def _reserve(self, frames: int) -> None:
        # At worst every frame seals a group and makes an anchor. Memory that is reserved but not
        # written costs nothing, and running out now leaves the ring as it was.
        self.groups.reserve(self.counters.item(g.GROUP_TOP) + 2 * frames)
        self.pages.reserve(2 * frames, 2 * frames * (self.width + 1))
        self._reserved_frames = frames

    def _make_packets(self, stage: Stage, ids: np.ndarray) -> None:
        self._reserved_frames = 0  # a packet may be a little larger than its records
        groups = self.groups.array
        ids = ids[groups[ids, g.KIND] == g.SEALED]  # the same write may have freed some
        self.pages.seal(stage, groups, ids, self.pages.sizes(groups[ids]), (g.KIND, g.STAGED))

    def read(self, slots: np.ndarray) -> np.ndarray:
        """(slots.size, size) bytes. Slots that share frames belong in one column of a 2-D array."""
        depth, lanes = self.stack.frames, slots if slots.ndim == 2 else slots[None]

        def pack(start: int, stop: int) -> Packed:
            packed = self.pack(lanes[:, start:stop].ravel())
            jobs = packed.jobs  # in this order, the decoder goes through each chunk once
            jobs[:] = jobs.take(np.lexsort((jobs[:, SKIP], jobs[:, START])), axis=0)
            return packed

        frames = decode_batch(pack, lanes.shape[1], depth, self.size // depth, len(lanes))
        return self.stack.join(frames.reshape(slots.size, self.size))

    def pack(self, slots: np.ndarray) -> Packed:
        width, depth = self.width, self.stack.frames
        arena, groups = self.pages.arena(), self.groups.array
        places = frame_reader.new_places(len(slots), depth)
        jobs = np.empty((len(slots) * depth, JOB_COLUMNS), np.int64)
        staged = np.empty(len(jobs), np.int64)
        count, size = frame_reader.plan(
            arena,
            groups,
            self.slots.array,
            slots,
            len(self.streams),
            depth,
            width,
            places,
            jobs,
            staged,
        )
        data = np.empty(size + records.PADDING, np.uint8)
        frame_reader.gather(team_for(size), arena, groups, self.latest, depth, width, places, data)
        packed = Packed(data, jobs[:count], width)
        if self.stage:
            return packed.unsealed(self.stage, staged[:count], most_group_bytes(width))
        return packed

    def latest_rows(self, envs: int) -> np.ndarray:
        """(envs, size) bytes: the latest observation of each of the first envs."""
        rows = self.latest.reshape(len(self.streams), -1)
        return self.stack.join(rows[:envs, : self.size].copy())


def most_group_bytes(width: int) -> int:
    """A group takes no record once it has 2 * width or 4096 bytes, and then gets its first."""
    return 4 * (width + 1) + frame_writer.GROUP_BYTES
