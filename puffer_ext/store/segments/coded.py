"""A rollout's segments, coded in pages. Step t of segment i is slot i * horizon + t."""

import math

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
from puffer_ext.codec.delta.records import LINE, PADDING
from puffer_ext.codec.delta.workspace import workspace
from puffer_ext.codec.runtime.teams import THREADS, team_for
from puffer_ext.store import policy
from puffer_ext.store.memory.pages import CHAIN_COLUMNS, LINK_BYTES, Pages
from puffer_ext.store.memory.region import Region
from puffer_ext.store.protocol import Slots, as_array, slots_of
from puffer_ext.store.rows import decode_batch, widened
from puffer_ext.store.segments import kernels
from puffer_ext.store.segments.steps import StepCounts

# A segment's plain records become a packet once there are this many bytes, and when it is full.
_PACKET_BYTES = 1024
_AT_ONCE_BYTES = 1 << 24


def bounded_page_bytes(horizon: int, size: int) -> int | None:
    """A page size that keeps even noise within `auto`'s bound, if there is one."""
    if size < LINE or horizon < 2:
        return None
    worst = (horizon - 1) * (size + 1 + 8 * (size >= policy.WIDE_FRAME))
    fixed = size + 4 * CHAIN_COLUMNS + 16
    # Pages near the square root of the dense size balance slack against links and speed.
    most_pages = max(3, worst // min(4096, max(128, math.isqrt(horizon * size))))
    for count in range(most_pages, max(2, most_pages - 64), -1):
        page_bytes = -(-worst // count)
        if fixed + count * (page_bytes + LINK_BYTES) <= policy.MOST_OVERHEAD * horizon * size:
            return page_bytes
    return None


class CodedSegments:
    """The `Storage` in which a segment is its newest row and one chunk that leads back to step 0.

    Adding the next step to a block of segments is fast. Any other write codes its segments again.
    """

    def __init__(self, segments: int, horizon: int, size: int, stage: Stage | None = None) -> None:
        self._horizon, self._size = horizon, size
        self._width = max(size, LINE)
        self._newest = Region(np.uint8)
        self._newest.reserve(segments * self._width)
        self._chains = np.zeros((segments, CHAIN_COLUMNS), np.int32)
        self._pages = Pages(bounded_page_bytes(horizon, size) or 64)
        self.steps = StepCounts(segments, horizon)
        self.stage = stage
        # Bytes at the end of each chain that are packets. Empty until there is one.
        self._packed = np.zeros(0, np.int64)
        self._delta_bytes = self._deltas = 0

    @property
    def held_bytes(self) -> int:
        index = self._chains.nbytes + self._packed.nbytes + self.steps.array.nbytes
        return len(self._chains) * self._width + index + self._pages.held_bytes

    @property
    def mean_delta_bytes(self) -> float:
        return self._delta_bytes / max(1, self._deltas)

    def erase(self, slots: range) -> None:
        if len(slots) < len(self._chains) * self._horizon:
            self.write(slots, np.zeros((len(slots), self._size), np.uint8))
            return
        self.steps.array[:] = 0
        self._chains[:] = 0
        self._packed = np.zeros(0, np.int64)
        self._delta_bytes = self._deltas = 0
        if self._pages.used_bytes < self._pages.held_bytes // 2:
            self._pages = Pages(self._pages.page_bytes)
        self._pages.clear()

    def appends(self, slots: Slots) -> bool:
        """Whether those slots are the next step of a block of segments."""
        if not (isinstance(slots, range) and slots.step == self._horizon):
            return False
        first, step = divmod(slots.start, self._horizon)
        return self.steps.all_are(first, first + len(slots), step)

    def write(self, slots: Slots, rows: np.ndarray) -> None:
        if self.appends(slots) and len(slots):
            first, step = divmod(slots[0], self._horizon)
            self._append(first, step, rows)
            return
        ids, steps = np.divmod(as_array(slots), self._horizon)
        pieces = ids // max(1, _AT_ONCE_BYTES // (self._horizon * self._width))
        edges = np.flatnonzero(np.diff(pieces, prepend=-1)).tolist()
        for start, stop in zip(edges, [*edges[1:], len(ids)], strict=False):
            self._rewrite(ids[start:stop], steps[start:stop], rows[start:stop])

    def _append(self, first: int, step: int, rows: np.ndarray) -> None:
        width, count, batch = self._width, len(rows), widened(rows)
        if step == 0:
            self._newest.array[first * width : (first + count) * width] = batch
            self.steps.set(first, first + count, 1)
            return
        self._pages.reserve(count, count * (width + 1))
        team = team_for(len(batch))
        self._delta_bytes += kernels.append_step(
            team,
            self._pages.arena(),
            self._chains,
            self._newest.array,
            batch,
            first,
            width,
            policy.record_limit(width, self.stage is not None),
            workspace(width, team.item(THREADS)),
        )
        self.steps.set(first, first + count, step + 1)
        self._deltas += count
        if self.stage:
            least = 1 if step + 1 == self._horizon else _PACKET_BYTES
            self._make_packets(self.stage, np.arange(first, first + count, dtype=np.int64), least)

    def _rewrite(self, owners: np.ndarray, steps: np.ndarray, rows: np.ndarray) -> None:
        width, horizon = self._width, self._horizon
        ids, places = np.unique(owners.astype(np.int64), return_inverse=True)
        segments = self.read(ids, horizon)
        segments[places * horizon + steps] = rows
        counts = self.steps.array[ids].astype(np.int64)
        np.maximum.at(counts, places, steps + 1)
        self._pages.reserve(len(ids), len(segments) * (width + 1))
        kernels.rewrite(
            self._pages.arena(),
            self._chains,
            self._newest.array,
            ids,
            counts,
            widened(segments),
            width,
            policy.record_limit(width, self.stage is not None),
            workspace(width),
        )
        self.steps.array[ids] = counts
        if len(self._packed):
            self._packed[ids] = 0
        if self.stage:
            self._make_packets(self.stage, ids, 1)

    def _make_packets(self, stage: Stage, ids: np.ndarray, least: int) -> None:
        if not len(self._packed):
            self._packed = np.zeros(len(self._chains), np.int64)
        plain = self._pages.sizes(self._chains[ids]) - self._packed[ids]
        due = np.flatnonzero(plain >= least)
        parts = 1 + int(plain[due].sum()) // _AT_ONCE_BYTES
        for part in np.array_split(due, parts) if len(due) else ():
            self._pages.seal(stage, self._chains, ids[part], plain[part])
            self._packed[ids[part]] = self._pages.sizes(self._chains[ids[part]])

    def read(self, ids: np.ndarray, run: int = 1) -> np.ndarray:
        ids = ids.ravel()

        def pack(start: int, stop: int) -> Packed:
            packed = self.pack(ids[start:stop], run)
            return packed if run == self._horizon else in_chunk_order(packed)

        return decode_batch(pack, len(ids), run, self._size).reshape(len(ids) * run, self._size)

    def pack(self, ids: np.ndarray, run: int = 1) -> Packed:
        """For whole segments, job i decodes segment ids[i]. Later jobs zero unwritten steps."""
        if run == self._horizon:
            return self._pack_segments(ids.ravel())
        owners, steps = np.divmod(slots_of(ids, run).ravel(), self._horizon)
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
