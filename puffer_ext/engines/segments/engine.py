"""A rollout's segments, coded in pages."""

import math
from pathlib import Path

import numpy as np

from puffer_ext.codec import Packed
from puffer_ext.codec.compressors.stages import Stage
from puffer_ext.codec.delta.chunks import (
    BASE,
    COUNT,
    DEST,
    END,
    JOB_COLUMNS,
    SKIP,
    START,
    ZEROS,
    in_chunk_order,
)
from puffer_ext.codec.delta.records import LINE, PADDING, Bytes
from puffer_ext.codec.delta.workspace import aligned_empty, workspace
from puffer_ext.codec.planes import PLANAR
from puffer_ext.codec.runtime.teams import THREADS, team_for
from puffer_ext.engines.base import Grid, PackedFrames
from puffer_ext.engines.encoding import MOST_OVERHEAD, WIDE_FRAME, Encoding, record_limit
from puffer_ext.engines.rows import NO_IDS, RowType, decode_batch, padded, trimmed
from puffer_ext.engines.segments import kernels
from puffer_ext.engines.segments.steps import AT_ONCE_BYTES, SteppedEngine
from puffer_ext.memory.pages import CHAIN_COLUMNS, LINK_BYTES, Pages
from puffer_ext.memory.region import Region
from puffer_ext.memory.slots import Slots

# A segment's plain records become a packet once there are this many bytes, and when it is full.
_PACKET_BYTES = 1024


def bounded_page_bytes(horizon: int, size: int) -> int | None:
    """A page size that keeps even noise within `auto`'s bound, if there is one."""
    if size < LINE or horizon < 2:
        return None
    worst = (horizon - 1) * (size + 1 + 8 * (size >= WIDE_FRAME))
    fixed = size + 4 * CHAIN_COLUMNS + 16
    # Pages near the square root of the dense size balance slack against links and speed.
    most_pages = max(3, worst // min(4096, max(128, math.isqrt(horizon * size))))
    for count in range(most_pages, max(2, most_pages - 64), -1):
        page_bytes = -(-worst // count)
        if fixed + count * (page_bytes + LINK_BYTES) <= MOST_OVERHEAD * horizon * size:
            return page_bytes
    return None


class SegmentsEngine(SteppedEngine):
    """A segment is its newest row and one chunk that leads back to step 0."""

    def __init__(
        self, grid: Grid, row: RowType, encoding: Encoding, folder: Path | None = None
    ) -> None:
        super().__init__(grid, row, encoding)
        self._horizon, self._width = grid.steps, max(row.size, LINE)
        self._newest = Region(np.uint8)
        self._newest.reserve(grid.envs * self._width)
        self._chains = np.zeros((grid.envs, CHAIN_COLUMNS), np.int32)
        self._pages = Pages(bounded_page_bytes(grid.steps, row.size) or 64)
        # Bytes at the end of each chain that are packets. Empty until there is one.
        self._packed = NO_IDS

    @property
    def held_bytes(self) -> int:
        index = self._chains.nbytes + self._packed.nbytes + self.steps.array.nbytes
        return len(self._chains) * self._width + index + self._pages.held_bytes

    def clear(self) -> None:
        super().clear()
        self._chains[:] = 0
        self._packed, self.stage = NO_IDS, self.encoding.stage
        if self._pages.used_bytes < self._pages.held_bytes // 2:
            self._pages = Pages(self._pages.page_bytes)
        self._pages.clear()

    def reserve(self, slots: Slots) -> None:
        self._pages.reserve(len(slots), len(slots) * (self._width + 1))

    def _write_step(self, first: int, count: int, step: int, rows: Bytes) -> bool:
        if not self.steps.all_are(first, first + count, step):
            return False
        width, stage = self._width, self.encoding.stage
        batch = rows if self.size == width else padded(rows.reshape(count, self.size))
        if step == 0:
            self._newest.put(first * width, batch)
            self.steps.set(first, first + count, 1)
            return True
        self._pages.reserve(count, count * (width + 1))
        team = team_for(len(batch))
        kernels.append_step.unchecked(
            team,
            self._pages.arena(),
            self._chains,
            self._newest.array,
            batch,
            first,
            width,
            record_limit(width, stage is not None),
            workspace(width, team.item(THREADS)),
            self.tally,
        )
        self.steps.set(first, first + count, step + 1)
        if stage:
            least = 1 if step + 1 == self._horizon else _PACKET_BYTES
            self._make_packets(stage, np.arange(first, first + count, dtype=np.int64), least)
        return True

    def _rewrite(self, ids: np.ndarray, counts: np.ndarray, segments: np.ndarray) -> None:
        width, stage, rows = self._width, self.encoding.stage, len(ids) * self._horizon
        self._pages.reserve(len(ids), rows * (width + 1))
        kernels.rewrite(
            self._pages.arena(),
            self._chains,
            self._newest.array,
            ids,
            counts,
            padded(segments.reshape(rows, self.size)),
            width,
            record_limit(width, stage is not None),
            workspace(width),
        )
        self.steps.array[ids] = counts
        if len(self._packed):
            self._packed[ids] = 0
        if stage:
            self._make_packets(stage, ids, 1)

    def _make_packets(self, stage: Stage, ids: np.ndarray, least: int) -> None:
        if not len(self._packed):
            self._packed = np.zeros(len(self._chains), np.int64)
        plain = self._pages.sizes(self._chains[ids]) - self._packed[ids]
        due = np.flatnonzero(plain >= least)
        parts = 1 + int(plain[due].sum()) // AT_ONCE_BYTES
        for part in np.array_split(due, parts) if len(due) else ():
            self._pages.seal(stage, self._chains, ids[part], plain[part])
            self._packed[ids[part]] = self._pages.sizes(self._chains[ids[part]])

    def read(self, slots: np.ndarray, run: int = 1) -> np.ndarray:
        slots = slots.ravel()
        if run != self._horizon and not self.stage:
            return self._read_steps(self.grid.spread(slots, run))

        def pack(start: int, stop: int) -> Packed:
            packed = self._pack(slots[start:stop], run)
            return packed if run == self._horizon else in_chunk_order(packed)

        return decode_batch(pack, len(slots), run, self.size)

    def _read_steps(self, slots: np.ndarray) -> np.ndarray:
        """Any rows, going back through each segment only as far as its earliest one."""
        width, out = self._width, aligned_empty(len(slots), self._width)
        team = team_for(max(out.size, min(len(slots), self.grid.envs) * self._horizon * LINE))
        threads = team.item(THREADS)
        kernels.read_steps.unchecked(
            team,
            self._pages.arena(),
            self._chains,
            self._newest.array,
            self.steps.array.astype(np.int64),
            slots,
            np.full(self.grid.envs, -1, np.int64),
            np.empty((len(slots), 2), np.int64),
            np.full((threads, self._horizon + LINE), -1, np.int64),
            width,
            out.ravel(),
            workspace(self._horizon * (width + 1), threads),
        )
        return trimmed(out, self.size)

    def pack(self, slots: np.ndarray, run: int = 1) -> PackedFrames:
        """For whole segments, job i decodes segment slots[i]. Later jobs zero unwritten steps."""
        return PackedFrames(self._pack(slots.ravel(), run), 1, PLANAR)

    def _pack(self, slots: np.ndarray, run: int) -> Packed:
        if run == self._horizon:
            return self._pack_segments(slots)
        steps, owners = np.divmod(self.grid.spread(slots, run), self.grid.envs)
        segments, places = np.unique(owners, return_inverse=True)
        whole = self._pack_segments(segments)
        jobs = whole.jobs[places]
        jobs[:, SKIP] = jobs[:, COUNT] - 1 - steps
        jobs[jobs[:, SKIP] < 0, : SKIP + 1] = ZEROS, 0, 0, 0
        jobs[:, COUNT], jobs[:, DEST] = 1, np.arange(len(jobs), dtype=np.int64)
        return Packed(whole.data, jobs, self._width)

    def _pack_segments(self, ids: np.ndarray) -> Packed:
        ids = ids.astype(np.int64, copy=False)
        width, horizon, count = self._width, self._horizon, len(ids)
        steps = self.steps.array[ids].astype(np.int64)
        sizes = self._pages.sizes(self._chains[ids])
        unwritten = count * horizon - int(steps.sum())
        jobs = np.zeros((count + unwritten, JOB_COLUMNS), np.int64)
        ends = np.cumsum(sizes + width, dtype=np.int64)
        jobs[:count, BASE] = ends - sizes - width
        jobs[:count, START] = ends - sizes
        jobs[:count, END] = ends
        jobs[:count, COUNT] = steps
        jobs[:count, DEST] = np.arange(count, dtype=np.int64) * horizon + np.maximum(steps, 1) - 1
        if unwritten:
            jobs[count:, BASE] = ZEROS
            jobs[count:, COUNT] = 1
            jobs[count:, DEST] = np.flatnonzero(
                np.arange(horizon, dtype=np.int64) >= steps[:, None]
            )
        data = np.empty((ends[-1] if count else 0) + PADDING, np.uint8)
        kernels.gather(
            team_for(len(data)),
            self._pages.arena(),
            self._chains,
            self._newest.array,
            ids,
            jobs,
            width,
            data,
        )
        packed = Packed(data, jobs, width)
        if self.stage and len(self._packed):
            return packed.unsealed(self.stage, self._packed[ids], horizon * (width + 1))
        return packed

    def check(self) -> None:
        self._pages.check(self._chains)
