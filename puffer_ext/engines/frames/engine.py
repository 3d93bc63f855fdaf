"""The engine that `tables` describes. Its frames have at least 64 bytes."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from puffer_ext.codec.delta.workspace import aligned_empty
from puffer_ext.codec.pixel.canvas import canvas_for, space_for
from puffer_ext.codec.planes import from_planes, is_colour_frame
from puffer_ext.codec.runtime.teams import THREADS, team_for
from puffer_ext.engines import table
from puffer_ext.engines.base import Grid
from puffer_ext.engines.checks import Arrays, Exported, Json
from puffer_ext.engines.encoding import Codec, Encoding
from puffer_ext.engines.frames import atlases, reader, seen, state, writer
from puffer_ext.engines.frames import tables as t
from puffer_ext.engines.frames.atlases import USED, Atlases, atlas_bytes
from puffer_ext.engines.frames.chains import Coder
from puffer_ext.engines.frames.packets import Packets, split_by_sizes
from puffer_ext.engines.framing import Framing, framing_for
from puffer_ext.engines.owned import Owned
from puffer_ext.engines.pieces import blocks
from puffer_ext.engines.rows import NO_BYTES, NO_IDS, Rows, RowType, to_code
from puffer_ext.engines.table import TableEngine, add_users, kinds_of
from puffer_ext.engines.tally import new_tally
from puffer_ext.forking import cached_property
from puffer_ext.memory.region import Region, SparseRegion
from puffer_ext.memory.slots import Slots, as_array

_NO_PACKETS = np.frombuffer(b"", np.uint8)  # read-only, as the kernels' signature says
_STAGED_AT_ONCE_BYTES = 1 << 22
# Frames are found again for this share of the dense size, which is what that may keep alive.
_WINDOW_SHARE, _WIDEST_WINDOW = 1 / 40, 1 << 24


class FramesEngine(TableEngine):
    def __init__(
        self,
        grid: Grid,
        row: RowType,
        encoding: Encoding,
        folder: Path | None = None,
        framing: Framing | None = None,
        largest_atlas: int = 0,
    ) -> None:
        """A loaded engine keeps the `framing` of its frames, and has room for their atlases."""
        is_coded = encoding.codec is Codec.PIXELS
        columns = table.UNCODED_COLUMNS if encoding.codec is Codec.FRAMES else table.COLUMNS
        super().__init__(grid, row, encoding, folder, SparseRegion(np.int32), columns, t.COUNTERS)
        self.framing = framing or framing_for(row, encoding.stack)
        geometry = self.framing.geometry
        self.width = geometry.width
        self._canvas = canvas_for(geometry) if is_coded else None
        self._packets = Packets(self.stage, geometry) if self.stage else None
        self._atlases: Atlases | None = None
        if encoding.codec is Codec.SPRITES:
            capacity = max(atlas_bytes(grid, row.size), largest_atlas)
            self._atlases = Atlases(geometry, capacity, folder)
        is_colour = (
            is_colour_frame(self.framing.order, self.width) and 3 * geometry.plane == self.width
        )
        self._interleaves = is_colour and encoding.codec is not Codec.FRAMES
        self._add_streams()

        window = min(int(grid.slots * self.size * _WINDOW_SHARE), _WIDEST_WINDOW)
        most = max(seen.LEAST_BUCKETS, min(window // (12 * seen.COLUMNS), seen.MOST_BUCKETS))
        buckets = Region(np.int32, (seen.COLUMNS,))
        buckets.reserve(most)
        wanted = min(most, max(seen.LEAST_BUCKETS, 16 * grid.envs * self.depth))
        self._counters[t.BUCKETS] = 1 << wanted.bit_length() - 1
        self._seen, self._window = buckets.array[:most], window

    @cached_property
    def _tables(self) -> t.Tables:
        return t.Tables(*self._table, self.slots.array, self.depth, self.width)

    @property
    def held_bytes(self) -> int:
        held = super().held_bytes + self._counters.item(t.BUCKETS) * 4 * seen.COLUMNS
        return held + self._atlases.held_bytes if self._atlases else held

    @property
    def disk_bytes(self) -> int:
        return super().disk_bytes + (self._atlases.disk_bytes if self._atlases else 0)

    @property
    def idle_bytes(self) -> int:
        return super().idle_bytes + (self._atlases.idle_bytes(self.entries) if self._atlases else 0)

    def release(self, draining: bool) -> None:
        super().release(draining)
        if self._atlases:
            self._atlases.release(self.entries)

    def adopt(self, encoding: Encoding) -> bool:
        """A store that has grown far beyond its atlases is better off with a new part."""
        if self._atlases and 4 * self._atlases.capacity <= atlas_bytes(self.grid, self.size):
            return False
        return super().adopt(encoding)

    @cached_property
    def _streams(self) -> writer.Streams:
        return self._writing(False)

    def _add_streams(self) -> None:
        vars(self).pop("_streams", None)
        super()._add_streams()

    def _writing(self, are_old: bool) -> writer.Streams:
        envs = self.grid.envs
        own = slice(envs, 2 * envs) if are_old else slice(envs)
        return writer.Streams(
            self.streams[own],
            self.latest.reshape(-1, self.size)[own].ravel(),
            self._seen,
            new_tally() if are_old else self.tally,
            np.zeros((self.depth, 2), np.int32),
            self._window,
            self.grid.by_env or bool(self.stage),
        )

    def write(self, slots: Slots, rows: Rows, are_old: bool = False) -> None:
        if are_old and len(self.streams) == self.grid.envs:
            self._add_streams()
        streams = self._writing(True) if are_old else self._streams
        first, second, order = to_code(rows, self.size, self.framing.order)
        self._claim(slots)
        given = as_array(slots), first, second, order, np.empty(self.size + self.width, np.uint8)
        if own := self._atlases:
            add, done, rest = writer.add_sprites.unchecked, 0, (*given, NO_IDS, NO_BYTES)
            while done < len(slots):
                stop = done + self._room_in_atlas(own, len(slots) - done)
                done = add(self._tables, streams, None, own.for_kernels(), done, stop, *rest)
            return
        add = (writer.add_coded if self._canvas else writer.add_uncoded).unchecked
        if not self._packets:
            add(self._tables, streams, self._coder(), None, 0, len(slots), *given, NO_IDS, NO_BYTES)
            return
        for block in blocks(len(slots), 1 + _STAGED_AT_ONCE_BYTES // self.size):
            frames = (block.stop - block.start) * self.depth
            made, pixels = np.empty(frames, np.int64), np.empty((frames, self.width), np.uint8)
            self._counters[t.MADE], done, coder = 0, block.start, self._coder()
            wanted: list[int] = []
            while (
                now := add(
                    self._tables,
                    streams,
                    coder,
                    None,
                    done,
                    block.stop,
                    *given,
                    made,
                    pixels.ravel(),
                )
            ) < block.stop:
                wanted = [*(wanted if now == done else ()), self._counters.item(t.WANTED)]
                done, coder = now, self._coder(needed=np.array(wanted, np.int64))
            self._make_packets(self._packets, made[: self._counters[t.MADE]], pixels)

    def _room_in_atlas(self, own: Atlases, rows: int) -> int:
        """How many of so many rows to write next. First it opens a new atlas, if one is due."""
        counters, lap = self._counters, self.grid.slots
        entry, age, record_bytes = counters[t.OPEN_ATLAS :].tolist()
        slab = self.entries.item(entry, table.FORM) >> table.KIND_BITS
        used = own.slabs.item(slab, USED) if entry else own.capacity
        # While a ring overwrites an atlas's frames, it holds that atlas beside the next one. So an
        # atlas serves for one lap, and for half of one where it is most of what is held.
        is_old = age >= lap or (2 * age >= lap and used > record_bytes and not self.grid.by_env)
        if is_old or used + self.size > own.capacity:
            with suppress(MemoryError, OSError):  # the frames are then stored as they are
                vars(self).pop("_tables", None)
                self._entries.reserve(
                    len(self.entries) + self._reserved_frames + rows * self.depth + 1
                )
                slab = own.free_slab(self.entries)
                atlases.open_atlas(self._tables, own.for_kernels(), slab)
                used = 0
        rows = min(rows, max(1, (own.capacity - used) // self.size))
        counters[t.ATLAS_AGE] += rows
        return rows

    def forget(self) -> None:
        self._seen[: self._counters[t.BUCKETS]] = 0
        self._counters[t.ATLAS_AGE] = self.grid.slots

    def _reserve_frames(self, frames: int, beside: int = 0) -> None:
        self._entries.reserve(self._counters.item(table.TOP) + frames)
        self._extents.reserve(frames * self.width * (2 if self.stage else 1) + beside)

    def _coder(self, threads: int = 1, needed: np.ndarray | None = None) -> Coder | None:
        """With the packets open that it takes to decode the `needed` entries."""
        if self._canvas is None:
            return None
        space = space_for(self._canvas, threads)
        if needed is None or self._packets is None:
            return Coder._make((self._canvas, space, NO_IDS, NO_IDS, _NO_PACKETS))
        ids = t.with_bases(self.entries, needed)
        ids = ids[kinds_of(self.entries, ids) >= t.PIXELS_PACKET]
        packets = split_by_sizes(*self.read_entries(ids))
        opened, edges = self._packets.open(kinds_of(self.entries, ids), packets)
        return Coder(self._canvas, space, ids, edges, opened)

    def _make_packets(self, packets: Packets, ids: np.ndarray, frames: np.ndarray) -> None:
        if not len(ids):
            return
        old_forms = self.entries[ids, table.FORM].tolist()
        kept = list(map(packets.seal, old_forms, split_by_sizes(*self.read_entries(ids)), frames))
        sizes = np.array([len(data) for _, data in kept], np.int64)
        sealed = np.frombuffer(b"".join(data for _, data in kept), np.uint8)
        forms = np.array([form for form, _ in kept], np.int64)
        has_base = forms % (1 << table.KIND_BITS) < t.RAW_PACKET
        self._seal(ids, forms, table.bases_of(self.entries, ids) * has_base, sealed, sizes)

    def _blank_slots(self, slots: Slots) -> None:
        t.blank_slots.unchecked(self._tables, as_array(slots))

    def read(self, slots: np.ndarray, run: int = 1) -> np.ndarray:
        wanted = self.grid.spread(slots, run)
        out = aligned_empty(len(wanted), self.size)
        team = team_for(out.size)
        if not (self._canvas or self._atlases):
            reader.read_uncoded.unchecked(team, self._tables, wanted, out.ravel())
        elif len(wanted):
            if run == 1 and slots.ndim == 2:
                walk = reader.Walk(0, slots.shape[1], len(slots), 1, slots.shape[1])
            else:
                walk = reader.Walk(0, slots.size, run, run, 1)
            if self.stage:
                self._read_packets(walk, wanted, out.ravel())
            else:
                read = (reader.read_sprites if self._atlases else reader.read_coded).unchecked
                threads = team.item(THREADS)
                coders = self._coder(threads), self._atlases and self._atlases.for_kernels(threads)
                read(team, self._tables, *coders, walk, wanted, out.ravel(), self._interleaves)
        return out if self._interleaves else from_planes(out, self.framing.order)

    def _read_packets(self, whole: reader.Walk, slots: np.ndarray, out: np.ndarray) -> None:
        step = 1 + _STAGED_AT_ONCE_BYTES // (whole.members * self.size)
        members = np.arange(whole.members, dtype=np.int64) * whole.member_step
        for first in range(0, whole.items, step):
            walk = whole._replace(first=first, items=min(step, whole.items - first))
            places = np.add.outer(
                np.arange(first, first + walk.items, dtype=np.int64) * walk.item_step, members
            )
            needed = t.observed(self.entries, self.slots.take(slots[places.ravel()]), self.depth)
            team = team_for(places.size * self.size)
            coder = self._coder(team.item(THREADS), needed)
            reader.read_coded(team, self._tables, coder, None, walk, slots, out, self._interleaves)

    def check(self) -> None:
        entries, streams = self.entries, self.streams
        self._extents.check(entries)
        observations = np.concatenate(
            [self.slots.array[: self.slots.top], streams[:, table.NEWEST]]
        )
        users = np.zeros(len(entries), np.int32)
        add_users(entries, users, t.observed(entries, observations, self.depth))
        add_users(entries, users, np.append(streams[:, table.ANCHOR], self._counters[t.OPEN_ATLAS]))
        assert np.array_equal(entries[:, table.USERS], users), "users are miscounted"

    def export(self, owned: Owned) -> tuple[Json, Exported]:
        return state.export(self, self.framing, self._atlases, owned)

    @classmethod
    def restore(
        cls,
        description: Json,
        arrays: Arrays,
        owned: Owned,
        grid: Grid,
        row: RowType,
        folder: Path | None,
    ) -> "FramesEngine":
        kinds, encoding, framing = state.read_description(description, row)
        largest = int(state.atlas_sizes(arrays).max(initial=0)) if t.ATLAS in kinds else 0
        engine = cls(grid, row, encoding, folder, framing, largest)
        state.load(engine, framing, engine._atlases, kinds, arrays, owned)
        return engine
