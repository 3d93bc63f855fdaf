"""The engine of streams, chunks and slots that `tables` describes."""

from functools import cache
from pathlib import Path

import numpy as np

from puffer_ext.codec import Packed
from puffer_ext.codec.compressors.stages import Stage
from puffer_ext.codec.delta.chunks import JOB_COLUMNS, in_chunk_order
from puffer_ext.codec.delta.records import LINE, PADDING
from puffer_ext.codec.delta.workspace import aligned_empty, workspace
from puffer_ext.codec.planes import from_planes
from puffer_ext.codec.runtime.teams import THREADS, team_for
from puffer_ext.engines import table
from puffer_ext.engines.base import Grid, PackedFrames
from puffer_ext.engines.checks import Arrays, Exported, Json, require
from puffer_ext.engines.chunks import packing, reader, state, writer
from puffer_ext.engines.chunks import tables as t
from puffer_ext.engines.chunks.census import count_users
from puffer_ext.engines.encoding import Encoding, record_limit
from puffer_ext.engines.owned import Owned
from puffer_ext.engines.rows import NO_BYTES, NO_IDS, Rows, RowType, decode_batch, to_code, trimmed
from puffer_ext.engines.table import TableEngine, kinds_of
from puffer_ext.engines.tally import new_tally
from puffer_ext.forking import cached_property
from puffer_ext.memory import extents
from puffer_ext.memory.pages import Pages
from puffer_ext.memory.region import SparseRegion
from puffer_ext.memory.slots import Slots, as_array


@cache
def _settings(width: int, staging: bool, first_stream: int) -> writer.Settings:
    lane = extents.STAGING_LANE if staging else extents.MAIN_LANE
    return writer.Settings(record_limit(width, staging), lane, first_stream)


class ChunksEngine(TableEngine):
    def __init__(
        self, grid: Grid, row: RowType, encoding: Encoding, folder: Path | None = None
    ) -> None:
        super().__init__(grid, row, encoding, folder, SparseRegion(np.uint16, (t.SLOT_COLUMNS,)))
        self.order = encoding.stack.order(row.size)
        self.width = max(row.size // self.depth, LINE)
        self.longest = writer.longest_chunk(self.width)  # a loaded one may be longer
        self._pages = Pages(min(4096, max(192, self.width // 64)))
        self._add_streams()

    @cached_property
    def _tables(self) -> t.Tables:
        own = self._pages.arena(), self.slots.array, self.streams, self.latest
        return t.Tables._make((*self._table, *own, self.grid.envs, self.depth, self.width))

    @property
    def held_bytes(self) -> int:
        return super().held_bytes + self._pages.held_bytes

    def write(self, slots: Slots, rows: Rows, are_old: bool = False) -> None:
        stage, envs = self.encoding.stage, self.grid.envs
        if are_old and len(self.streams) == envs:
            self._add_streams()
        first, second, order = to_code(rows, self.size, self.order)
        self._claim(slots)
        closed = np.empty(len(slots) * self.depth, np.int64) if stage else NO_IDS
        count = writer.add.unchecked(
            self._tables,
            _settings(self.width, stage is not None, envs if are_old else 0),
            new_tally() if are_old else self.tally,
            as_array(slots),
            first,
            second,
            order,
            np.empty(self.size, np.uint8) if order.pixels > 1 else NO_BYTES,
            workspace(self.width),
            closed,
        )
        if count and stage:
            self._make_packets(stage, np.unique(closed[:count]))

    def _reserve_frames(self, frames: int, beside: int = 0) -> None:
        # Each frame makes one record, and at worst every open chunk is closed and gets an anchor.
        anchors = frames // writer.LEAST_ANCHORED_FRAMES + min(frames, 2 * self.grid.envs)
        size = frames * (self.width + 1)
        self._entries.reserve(self._counters.item(table.TOP) + frames + anchors)
        self._pages.reserve(frames, size)
        self._extents.reserve(self._pages.held_bytes + size + anchors * self.width + beside)

    def _make_packets(self, stage: Stage, ids: np.ndarray) -> None:
        ids = ids[kinds_of(self.entries, ids) == t.CLOSED]  # the same write may have freed some
        forms = self.entries[ids, table.FORM].astype(np.int64) + t.PACKET - t.CLOSED
        bases = table.bases_of(self.entries, ids)
        self._seal(ids, forms, bases, *stage.seal_each(*self.read_entries(ids)))

    def sizes(self, ids: np.ndarray | slice) -> np.ndarray:
        rows, is_open = self.entries[ids], kinds_of(self.entries, ids) == t.OPEN
        return np.where(is_open, self._pages.sizes(rows), rows[:, extents.SIZE])

    def read_entries(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sizes = self.sizes(ids)
        data = np.empty(int(sizes.sum()), np.uint8)
        t.read_chunks(self._tables, ids, data)
        return data, sizes

    def _blank_slots(self, slots: Slots) -> None:
        t.blank_slots.unchecked(self._tables, as_array(slots))

    def read(self, slots: np.ndarray, run: int = 1) -> np.ndarray:
        wanted, depth = self.grid.spread(slots, run), self.depth
        if self.stage or len(wanted) > reader.MOST_ROWS:  # kernels cannot open packets
            frames = self._read_packed(slots if run == 1 and slots.ndim == 2 else wanted[None])
            return from_planes(frames.reshape(len(wanted), self.size), self.order)
        tables, keys = self._tables, np.empty(len(wanted), np.int64)
        reader.make_keys.unchecked(tables.slots, wanted, keys)
        keys.sort()
        out = aligned_empty(len(wanted), depth * self.width)
        team = team_for(out.size)
        space = workspace(self.longest, team.item(THREADS))
        if reader.decode.unchecked(team, tables, wanted, keys, out.ravel(), space):
            require(False, "a chunk does not decode")
        return from_planes(trimmed(out, self.size), self.order)

    def _read_packed(self, lanes: np.ndarray) -> np.ndarray:
        def pack(start: int, stop: int) -> Packed:
            return in_chunk_order(self._pack(lanes[:, start:stop].ravel()))

        return decode_batch(pack, lanes.shape[1], self.depth, self.size // self.depth, len(lanes))

    def pack(self, slots: np.ndarray, run: int = 1) -> PackedFrames:
        """Jobs are in the order of the slots."""
        return PackedFrames(self._pack(self.grid.spread(slots, run)), self.depth, self.order)

    def _pack(self, slots: np.ndarray) -> Packed:
        tables, places = self._tables, packing.new_places(len(slots), self.depth)
        jobs = np.empty((len(slots) * self.depth, JOB_COLUMNS), np.int64)
        staged = np.empty(len(jobs), np.int64)
        count, size = packing.plan.unchecked(tables, slots, places, jobs, staged)
        data = np.empty(size + PADDING, np.uint8)
        packing.gather.unchecked(team_for(size), tables, places, data)
        packed = Packed(data, jobs[:count], self.width)
        if self.stage:
            return packed.unsealed(self.stage, staged[:count], t.MOST_FRAMES * (self.width + 1))
        return packed

    def check(self) -> None:
        entries, streams = self.entries, self.streams[self.streams[:, table.NEWEST] > 0]
        is_open = kinds_of(entries, slice(None)) == t.OPEN
        self._pages.check(entries[is_open])
        self._extents.check(entries[~is_open])
        users = count_users(entries, self.slots.array[: self.slots.top], self.depth, streams)
        assert np.array_equal(entries[:, table.USERS], users), "users are miscounted"

    def export(self, owned: Owned) -> tuple[Json, Exported]:
        return state.export(self, owned)

    @classmethod
    def restore(
        cls,
        description: Json,
        arrays: Arrays,
        owned: Owned,
        grid: Grid,
        row: RowType,
        folder: Path | None,
    ) -> "ChunksEngine":
        kinds, encoding = state.read_description(description, row)
        engine = cls(grid, row, encoding, folder)
        state.load(engine, kinds, arrays, owned)
        engine.longest = max(engine.longest, int(engine.entries[:, extents.SIZE].max()))
        return engine
