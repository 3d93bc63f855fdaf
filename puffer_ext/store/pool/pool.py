"""The `Storage` that `tables` describes."""

from functools import cached_property
from pathlib import Path

import numpy as np

from puffer_ext.codec.delta.workspace import aligned_empty
from puffer_ext.codec.pixel.canvas import canvas_for, space_for
from puffer_ext.codec.planes import Interleaving, from_planes
from puffer_ext.codec.runtime.teams import THREADS, team_for
from puffer_ext.store.framing import Framing
from puffer_ext.store.memory import extents
from puffer_ext.store.memory.framed import InExtents, link_free_rows
from puffer_ext.store.memory.limits import require_memory
from puffer_ext.store.memory.mappings import PAGE
from puffer_ext.store.memory.region import Region, SparseRegion
from puffer_ext.store.policy import Codec, Encoding
from puffer_ext.store.pool import reader, seen, writer
from puffer_ext.store.pool import tables as t
from puffer_ext.store.pool.chains import Coder
from puffer_ext.store.pool.packets import Packets, split_by_sizes
from puffer_ext.store.protocol import Slots, consecutive, slots_of
from puffer_ext.store.rows import NO_BYTES
from puffer_ext.store.tally import new_tally

_NO_IDS = np.empty(0, np.int64)
_NO_PACKETS = np.frombuffer(b"", np.uint8)  # read-only, as the kernels' signature says
_STAGED_AT_ONCE_BYTES = 1 << 22
# Frames are found again for this share of the dense size, which is what that may keep alive.
_WINDOW_SHARE, _WIDEST_WINDOW = 1 / 40, 1 << 24


class FramePool(InExtents):
    """Slot s belongs to stream s // run % streams, and is compared with that stream's last write.

    A `run` above 1 says that slots are read in such runs. Frames have at least 64 bytes.
    """

    def __init__(
        self,
        slots: int,
        streams: int,
        framing: Framing,
        encoding: Encoding,
        run: int = 1,
        folder: Path | None = None,
    ) -> None:
        super().__init__(folder)
        self.framing, self.stack, self.encoding = framing, framing.stack, encoding
        self.stage, self.width = encoding.stage, framing.geometry.width
        self.size = self.stack.frames * self.width
        self._canvas = canvas_for(framing.geometry) if encoding.codec is Codec.PIXELS else None
        self._packets = Packets(self.stage, framing.geometry) if self.stage else None
        require_memory(streams * self.size)
        self._entries = Region(np.int32, (t.CODED_COLUMNS if self._canvas else t.UNCODED_COLUMNS,))
        self._entries.reserve(1)
        self._released_pages = 0  # of the entries
        self.slots = SparseRegion(np.int32, ())

        window = min(int(slots * self.size * _WINDOW_SHARE), _WIDEST_WINDOW)
        most = max(seen.LEAST_BUCKETS, min(window // (12 * seen.COLUMNS), seen.MOST_BUCKETS))
        buckets = Region(np.int32, (seen.COLUMNS,))
        buckets.reserve(most)
        self._counters = np.zeros(t.COUNTERS, np.int64)
        self._counters[t.TOP] = 1
        wanted = min(most, max(seen.LEAST_BUCKETS, 16 * streams * self.stack.frames))
        self._counters[t.BUCKETS] = 1 << wanted.bit_length() - 1
        self.tally = new_tally()
        self._streams = writer.Streams(
            np.zeros((streams, t.STREAM_COLUMNS), np.int32),
            np.zeros(streams * self.size, np.uint8),
            buckets.array[:most],
            self.tally,
            np.zeros((self.stack.frames, 2), np.int32),
            run,
            window,
        )

    @cached_property
    def _tables(self) -> t.Tables:
        arrays = self._extents.log(), self._entries.array, self.slots.array, self._counters
        return t.Tables(*arrays, self.stack.frames, self.width)

    @property
    def entries(self) -> np.ndarray:
        return self._entries.array[: self._counters[t.TOP]]

    @property
    def held_bytes(self) -> int:
        index = self.entries.nbytes - self._released_pages * PAGE + self.slots.held_bytes
        streams = self._streams.table.nbytes + self._streams.latest.nbytes
        buckets = self._counters.item(t.BUCKETS) * 4 * seen.COLUMNS
        return self._extents.held_bytes + index + streams + buckets

    def write(self, slots: Slots, rows: np.ndarray) -> None:
        runs = [(slots, rows)] if isinstance(slots, range) and slots else consecutive(slots, rows)
        at_once = 1 + _STAGED_AT_ONCE_BYTES // self.size if self.stage else len(rows)
        for run, part in runs:
            for at in range(0, len(run), at_once):
                batch = part[at : at + at_once].ravel()
                self._add(run[at], run.step, batch, NO_BYTES, self.framing.order)

    def add(self, slot: int, first: np.ndarray, second: np.ndarray, order: Interleaving) -> bool:
        """Write the flat bytes of two batches, whose channels `order` interleaves, if it can."""
        if order.pixels == 1:
            order = self.framing.order
        elif self.framing.order.pixels > 1:
            return False
        self._add(slot, 1, first, second, order)
        return True

    def _reserve_frames(self, frames: int) -> None:
        self._entries.reserve(self._counters.item(t.TOP) + frames)
        self._extents.reserve(frames * self.width * (2 if self.stage else 1))

    def _add(
        self, slot: int, step: int, first: np.ndarray, second: np.ndarray, order: Interleaving
    ) -> None:
        count = (len(first) + len(second)) // self.size
        frames, slots = count * self.stack.frames, range(slot, slot + count * step, step)
        self.reserve(slots)
        self._reserved_frames -= frames
        self.slots.claim(slot, slots[-1] + 1)
        kernel = writer.add_coded if self._canvas else writer.add_uncoded
        add, spare = kernel.unchecked, np.empty(self.size + self.width, np.uint8)
        if not self._packets:
            data = first, second, spare, _NO_IDS, NO_BYTES
            add(self._tables, self._streams, self._coder(), order, slot, step, 0, *data)
            return
        made, pixels = np.empty(frames, np.int64), np.empty((frames, self.width), np.uint8)
        data, coder = (first, second, spare, made, pixels.ravel()), self._coder()
        self._counters[t.MADE] = done = 0
        wanted: list[int] = []
        while (
            now := add(self._tables, self._streams, coder, order, slot, step, done, *data)
        ) < count:
            wanted = [*(wanted if now == done else ()), self._counters.item(t.WANTED)]
            done, coder = now, self._coder(needed=np.array(wanted, np.int64))
        self._make_packets(self._packets, made[: self._counters[t.MADE]], pixels)

    def _coder(self, threads: int = 1, needed: np.ndarray | None = None) -> Coder | None:
        """With the packets open that it takes to decode the `needed` entries."""
        if self._canvas is None:
            return None
        space = space_for(self._canvas, threads)
        if needed is None or self._packets is None:
            return Coder(self._canvas, space, _NO_IDS, _NO_IDS, _NO_PACKETS)
        ids = t.with_bases(self.entries, needed)
        ids = ids[t.kinds_of(self.entries, ids) >= t.PIXELS_PACKET]
        packets = split_by_sizes(*self.read_entries(ids))
        opened, edges = self._packets.open(t.kinds_of(self.entries, ids), packets)
        return Coder(self._canvas, space, ids, edges, opened)

    def _make_packets(self, packets: Packets, ids: np.ndarray, frames: np.ndarray) -> None:
        if not len(ids):
            return
        forms = self.entries[ids, t.FORM].tolist()
        kept = list(map(packets.seal, forms, split_by_sizes(*self.read_entries(ids)), frames))
        sizes = np.array([len(data) for _, data in kept], np.int64)
        sealed = np.frombuffer(b"".join(data for _, data in kept), np.uint8)
        new_forms = np.array([form for form, _ in kept], np.int64)
        self.replace_entries(
            ids, new_forms, sealed, np.cumsum(sizes, dtype=np.int64) - sizes, sizes
        )

    def read_entries(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their bytes end to end, and their sizes."""
        sizes = self.entries[ids, extents.SIZE].astype(np.int64)
        data = np.empty(int(sizes.sum()), np.uint8)
        t.read_entries(self._tables, ids, data)
        return data, sizes

    def replace_entries(
        self,
        ids: np.ndarray,
        forms: np.ndarray,
        data: np.ndarray,
        starts: np.ndarray,
        sizes: np.ndarray,
    ) -> None:
        self.reserve_bytes(int(sizes.sum()))
        t.replace_entries(self._tables, ids, forms, data, starts, sizes)

    def blank_entries(self, count: int) -> np.ndarray:
        """Return a new pool's table, for a loader to fill. `link_free_entries` ends that."""
        self._entries.reserve(count)
        self._counters[t.TOP] = count
        return self.entries

    def link_free_entries(self) -> None:
        entries = self.entries
        self._counters[t.FREE] = link_free_rows(entries[:, t.USERS], entries[:, t.OLDER])

    def erase(self, slots: range) -> None:
        """It gives back more than those rows take dense, and the entries' own pages too."""
        retired = np.empty(64 + 2 * len(slots) * self.stack.frames, np.int64)
        count = t.retire_slots(self._tables, slots.start, min(slots.stop, self.slots.top), retired)
        self.slots.erase(slots.start, slots.stop)
        self._extents.release(16 + 2 * len(slots) * self.size // PAGE)
        table = self.entries.reshape(-1).view(np.uint8)
        for page in np.unique(retired[:count] * self._entries.item_bytes // PAGE).tolist():
            if (page + 1) * PAGE <= len(table) and not table[page * PAGE :][:PAGE].any():
                self._entries.release(page, 1)
                self._released_pages += 1

    def read(self, ids: np.ndarray, run: int = 1) -> np.ndarray:
        slots = slots_of(ids, run).ravel().astype(np.int64, copy=False)
        out = aligned_empty(len(slots) * self.size)
        team = team_for(len(out))
        if self._canvas is None:
            reader.read_uncoded.unchecked(team, self._tables, slots, out)
        elif len(slots):
            if run == 1 and ids.ndim == 2:
                walk = reader.Walk(0, ids.shape[1], len(ids), 1, ids.shape[1])
            else:
                walk = reader.Walk(0, ids.size, run, run, 1)
            if self.stage:
                self._read_packets(walk, slots, out)
            else:
                coder = self._coder(team.item(THREADS))
                reader.read_coded.unchecked(team, self._tables, coder, walk, slots, out)
        return from_planes(out.reshape(len(slots), self.size), self.framing.order)

    def _read_packets(self, whole: reader.Walk, slots: np.ndarray, out: np.ndarray) -> None:
        step = 1 + _STAGED_AT_ONCE_BYTES // (whole.members * self.size)
        members = np.arange(whole.members, dtype=np.int64) * whole.member_step
        for first in range(0, whole.items, step):
            walk = whole._replace(first=first, items=min(step, whole.items - first))
            places = np.add.outer(
                np.arange(first, first + walk.items, dtype=np.int64) * walk.item_step, members
            )
            needed = t.observed(self.entries, self.newest(slots[places.ravel()]), self.stack.frames)
            team = team_for(places.size * self.size)
            coder = self._coder(team.item(THREADS), needed)
            reader.read_coded(team, self._tables, coder, walk, slots, out)

    def newest(self, slots: np.ndarray) -> np.ndarray:
        """The entries that those slots name."""
        return self.slots.array[: self.slots.top + 1].take(slots, mode="clip")

    def pack(self, ids: np.ndarray, run: int = 1) -> None:
        return None

    def latest_row(self, stream: int) -> np.ndarray:
        """The bytes of that stream's latest observation."""
        planes = self._streams.latest[stream * self.size :][: self.size]
        return from_planes(planes.copy(), self.framing.order)

    def check(self) -> None:
        entries, streams = self.entries, self._streams.table
        self._extents.check(entries)
        observations = np.concatenate([self.slots.array[: self.slots.top], streams[:, t.NEWEST]])
        users = np.zeros(len(entries), np.int32)
        t.add_users(entries, users, t.observed(entries, observations, self.stack.frames))
        t.add_users(entries, users, streams[:, t.KEY])
        assert np.array_equal(entries[:, t.USERS], users), "users are miscounted"
