"""A ring's observations as coded frames, all of one stack.

Slots are numbered in the order in which they are written, so slot s belongs to env s % envs.
"""

from functools import cache, cached_property
from pathlib import Path

import numpy as np

from puffer_ext.codec import Packed
from puffer_ext.codec.compressors.stages import Stage
from puffer_ext.codec.delta.chunks import JOB_COLUMNS, in_chunk_order
from puffer_ext.codec.delta.records import LINE, PADDING
from puffer_ext.codec.delta.workspace import workspace
from puffer_ext.codec.planes import Interleaving, from_planes
from puffer_ext.codec.runtime.teams import team_for
from puffer_ext.store import policy
from puffer_ext.store.memory import extents
from puffer_ext.store.memory.framed import InExtents, link_free_rows
from puffer_ext.store.memory.limits import require_memory
from puffer_ext.store.memory.mappings import PAGE
from puffer_ext.store.memory.pages import Pages
from puffer_ext.store.memory.region import Region, SparseRegion
from puffer_ext.store.policy import Codec, Encoding
from puffer_ext.store.protocol import Slots, consecutive, slots_of
from puffer_ext.store.ring import groups as g
from puffer_ext.store.ring import reader, writer
from puffer_ext.store.ring.census import count_users
from puffer_ext.store.rows import NO_BYTES, decode_batch, widened
from puffer_ext.store.stacks import Stack
from puffer_ext.store.tally import new_tally

MOST_GROUP_FRAMES = 255  # a slot has one byte for its place
_NO_GROUPS = np.empty(0, np.int64)


@cache
def _settings(width: int, staging: bool) -> writer.Settings:
    lane = g.STAGING_LANE if staging else g.GROUP_LANE
    return writer.Settings(policy.record_limit(width, staging), lane)


class CodedFrames(InExtents):
    """The `Storage` of streams, groups and slots that `groups` describes."""

    def __init__(
        self,
        envs: int,
        size: int,
        stack: Stack,
        stage: Stage | None = None,
        folder: Path | None = None,
    ) -> None:
        super().__init__(folder)
        self.size, self.stack, self.order = size, stack, stack.order(size)
        self.width = max(size // stack.frames, LINE)
        self.stage = stage  # of all the packets that it holds
        self.staging = stage is not None  # whether new groups become packets
        require_memory(envs * stack.frames * self.width)
        self.latest = np.zeros(envs * stack.frames * self.width, np.uint8)
        self.streams = np.zeros((envs, g.STREAM_COLUMNS), np.int32)
        self.counters = np.zeros(g.COUNTERS, np.int64)
        self.counters[g.GROUP_TOP] = 1
        self.tally = new_tally()
        self._groups = Region(np.int32, (g.GROUP_COLUMNS,))
        self._groups.reserve(1)
        self.slots = SparseRegion(np.uint16, (g.SLOT_COLUMNS,))
        self._pages = Pages(min(4096, max(192, self.width // 64)))

    @cached_property
    def _tables(self) -> g.Tables:
        return g.Tables(
            self._pages.arena(),
            self._extents.log(),
            self._groups.array,
            self.slots.array,
            self.streams,
            self.counters,
            self.latest,
            self.stack.frames,
            self.width,
        )

    @property
    def encoding(self) -> Encoding:
        return Encoding(Codec.DELTA, self.stage if self.staging else None)

    @property
    def groups(self) -> np.ndarray:
        return self._groups.array[: self.counters[g.GROUP_TOP]]

    @property
    def held_bytes(self) -> int:
        index = self.groups.nbytes + self.slots.held_bytes + self.streams.nbytes
        return self._pages.held_bytes + self._extents.held_bytes + index + self.latest.nbytes

    def write(self, slots: Slots, rows: np.ndarray) -> None:
        for run, part in consecutive(slots, rows):
            self._add(run.start, widened(part), NO_BYTES, self.order)

    def add(self, slot: int, first: np.ndarray, second: np.ndarray, order: Interleaving) -> bool:
        """Write the flat bytes of two batches, whose channels `order` interleaves, if it can."""
        if self.size < LINE or (order.pixels > 1 and self.stack.pixels > 1):
            return False  # the kernel can neither pad rows nor undo two interleavings
        self._add(slot, first, second, order if order.pixels > 1 else self.order)
        return True

    def _add(self, slot: int, first: np.ndarray, second: np.ndarray, order: Interleaving) -> None:
        width, staging = self.width, self.staging
        frames = (len(first) + len(second)) // width
        stop = slot + frames // self.stack.frames
        self.reserve(range(slot, stop))
        self._reserved_frames -= frames
        self.slots.claim(slot, stop)
        closed = np.empty(frames, np.int64) if staging else _NO_GROUPS
        count = writer.add.unchecked(
            self._tables,
            _settings(width, staging),
            order,
            self.tally,
            slot,
            first,
            second,
            np.empty(self.size, np.uint8) if order.pixels > 1 else NO_BYTES,
            workspace(width),
            closed,
        )
        if count and self.stage:
            self._make_packets(self.stage, np.unique(closed[:count]))

    def _reserve_frames(self, frames: int) -> None:
        # At worst every frame closes a group and makes an anchor, and every open group is closed.
        self._groups.reserve(self.counters.item(g.GROUP_TOP) + 2 * frames)
        self._pages.reserve(frames, frames * (self.width + 1))
        self._extents.reserve(self._pages.held_bytes + 3 * frames * (self.width + 1))

    def _make_packets(self, stage: Stage, ids: np.ndarray) -> None:
        ids = ids[self.groups[ids, g.KIND] == g.CLOSED]  # the same write may have freed some
        packets, sizes = stage.seal_each(*self.read_groups(ids))
        kinds = np.full(len(ids), g.PACKET, np.int64)
        self.replace_groups(ids, kinds, packets, np.cumsum(sizes, dtype=np.int64) - sizes, sizes)

    def group_sizes(self, ids: np.ndarray | slice) -> np.ndarray:
        rows = self.groups[ids]
        closed_sizes = rows[:, extents.SIZE].astype(np.int64)
        return np.where(rows[:, g.KIND] == g.OPEN, self._pages.sizes(rows), closed_sizes)

    def read_groups(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their bytes end to end, and their sizes."""
        sizes = self.group_sizes(ids)
        data = np.empty(int(sizes.sum()), np.uint8)
        g.read_groups(self._tables, ids, data)
        return data, sizes

    def replace_groups(
        self,
        ids: np.ndarray,
        kinds: np.ndarray,
        data: np.ndarray,
        starts: np.ndarray,
        sizes: np.ndarray,
    ) -> None:
        self.reserve_bytes(int(sizes.sum()))
        g.replace_groups(self._tables, ids, kinds, data, starts, sizes)

    def blank_groups(self, count: int) -> np.ndarray:
        """Return a new storage's table, for a loader to fill. `link_free_groups` ends that."""
        self._groups.reserve(count)
        self.counters[g.GROUP_TOP] = count
        return self.groups

    def link_free_groups(self) -> None:
        groups = self.groups
        self.counters[g.FREE_GROUP] = link_free_rows(groups[:, g.USERS], groups[:, g.PREVIOUS])

    def erase(self, slots: range) -> None:
        g.release_slots(self._tables, slots.start, min(slots.stop, self.slots.top))
        self.slots.erase(slots.start, slots.stop)
        # Twice what these rows take dense, so that memory goes faster than any storage grows.
        self._extents.release(16 + 2 * len(slots) * self.size // PAGE)

    def read(self, ids: np.ndarray, run: int = 1) -> np.ndarray:
        slots, depth = slots_of(ids, run), self.stack.frames
        lanes = slots if slots.ndim == 2 else slots[None]

        def pack(start: int, stop: int) -> Packed:
            return in_chunk_order(self.pack(lanes[:, start:stop]))

        frames = decode_batch(pack, lanes.shape[1], depth, self.size // depth, len(lanes))
        return from_planes(frames.reshape(slots.size, self.size), self.order)

    def pack(self, ids: np.ndarray, run: int = 1) -> Packed:
        """Its rows are frames, which the stack may interleave. Jobs are in the order of slots."""
        slots, tables = slots_of(ids, run).ravel().astype(np.int64, copy=False), self._tables
        places = reader.new_places(len(slots), tables.depth)
        jobs = np.empty((len(slots) * tables.depth, JOB_COLUMNS), np.int64)
        staged = np.empty(len(jobs), np.int64)
        count, size = reader.plan.unchecked(tables, slots, places, jobs, staged)
        data = np.empty(size + PADDING, np.uint8)
        reader.gather.unchecked(team_for(size), tables, places, data)
        packed = Packed(data, jobs[:count], self.width)
        if self.stage:
            return packed.unsealed(self.stage, staged[:count], MOST_GROUP_FRAMES * (self.width + 1))
        return packed

    def latest_row(self, env: int) -> np.ndarray:
        """The bytes of that env's latest observation."""
        rows = self.latest.reshape(len(self.streams), -1)
        return from_planes(rows[env, : self.size].copy(), self.order)

    def check(self) -> None:
        groups, streams = self.groups, self.streams[self.streams[:, g.OPEN_GROUP] > 0]
        is_open = groups[:, g.KIND] == g.OPEN
        self._pages.check(groups[is_open])
        self._extents.check(groups[~is_open])
        users = count_users(groups, self.slots.array[: self.slots.top], self.stack.frames, streams)
        assert np.array_equal(groups[:, g.USERS], users), "users are miscounted"
