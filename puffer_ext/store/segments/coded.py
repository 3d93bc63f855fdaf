"""The two ways to hold (segments, horizon, size) bytes: coded in pages, or dense."""

import math

import numpy as np

from puffer_ext.codec import Packed
from puffer_ext.codec.compressors.stages import Stage
from puffer_ext.codec.delta import records
from puffer_ext.codec.delta.chunks import BASE, COUNT, DEST, END, JOB_COLUMNS, START, ZEROS
from puffer_ext.codec.delta.workspace import aligned_empty, workspace
from puffer_ext.codec.runtime.teams import THREADS, team_for
from puffer_ext.store import auto, dense
from puffer_ext.store.memory.pages import CHAIN_COLUMNS, LINK_BYTES, Pages
from puffer_ext.store.memory.region import Region, require_memory
from puffer_ext.store.rows import decode_batch, widened
from puffer_ext.store.segments import kernels as segment_kernels

# A segment's open records are sealed once there are this many bytes of them, and when it is full.
_PACKET_BYTES = 1024
_SEALED_AT_ONCE_BYTES = 1 << 24


def bounded_page_bytes(horizon: int, size: int) -> int | None:
    """A page size that keeps even noise within `auto`'s bound, if there is one."""
    if size < records.LINE or horizon < 2:
        return None
    worst = (horizon - 1) * (size + 1 + 8 * (size >= auto.STAGED_WIDTH))
    fixed = size + 4 * CHAIN_COLUMNS + 16
    # Pages near the square root of the dense size balance slack against links and speed.
    most_pages = max(3, worst // min(4096, max(128, math.isqrt(horizon * size))))
    for count in range(most_pages, max(2, most_pages - 64), -1):
        page_bytes = -(-worst // count)
        if fixed + count * (page_bytes + LINK_BYTES) <= auto.MOST_OVERHEAD * horizon * size:
            return page_bytes
    return None


class DenseSegments:
    def __init__(self, segments: int, horizon: int, size: int) -> None:
        require_memory(segments * horizon * size)
        self._data = aligned_empty(segments * horizon * size).reshape(segments, horizon, size)
        self.held_bytes = self._data.nbytes

    def clear(self) -> None:
        pass

    def write(self, first: int, step: int, rows: np.ndarray) -> None:
        _, horizon, size = self._data.shape
        dense.scatter(self._data.ravel(), (first * horizon + step) * size, horizon * size, rows)

    def read(self, ids: np.ndarray, steps: np.ndarray) -> np.ndarray:
        out = dense.take(self._data, ids)
        horizon = out.shape[1]
        if np.count_nonzero(steps < horizon):
            out[np.arange(horizon) >= steps[:, None]] = 0
        return out


class CodedSegments:
    """A segment is its newest row and one chunk that leads back from there to step 0."""

    def __init__(self, segments: int, horizon: int, size: int, stage: Stage | None) -> None:
        self._horizon, self._size = horizon, size
        self._width = max(size, records.LINE)
        self._newest = Region(np.uint8)
        self._newest.reserve(segments * self._width)
        self._chains = np.zeros((segments, CHAIN_COLUMNS), np.int32)
        self._pages = Pages(bounded_page_bytes(horizon, size) or 64)
        self.stage = stage
        # Bytes at the end of each chain that are packets. Empty until there is one.
        self._sealed = np.zeros(0, np.int64)
        self._delta_bytes = self._deltas = 0

    @property
    def held_bytes(self) -> int:
        index = self._chains.nbytes + self._sealed.nbytes
        return len(self._chains) * self._width + index + self._pages.held_bytes

    @property
    def mean_delta_bytes(self) -> float:
        return self._delta_bytes / max(1, self._deltas)

    def clear(self) -> None:
        self._chains[:] = 0
        self._sealed = np.zeros(0, np.int64)
        self._delta_bytes = self._deltas = 0
        if self._pages.used_bytes < self._pages.held_bytes // 2:
            self._pages = Pages(self._pages.page_bytes)
        self._pages.clear()

    def write(self, first: int, step: int, rows: np.ndarray) -> None:
        width, count, batch = self._width, len(rows), widened(rows)
        if step == 0:
            if self._chains[first : first + count].any():
                self._pages.drop(self._chains, np.arange(first, first + count))
                self._sealed[first : first + count] = 0
            self._newest.array[first * width : (first + count) * width] = batch
            return
        self._append(first, count, batch)
        if self.stage:
            self._seal(self.stage, first, count, 1 if step + 1 == self._horizon else _PACKET_BYTES)

    def _append(self, first: int, count: int, batch: np.ndarray) -> None:
        width = self._width
        self._pages.reserve(count, count * (width + 1))
        limit = auto.record_limit(width, self.stage is not None)
        team = team_for(len(batch))
        self._delta_bytes += segment_kernels.append_step(
            team,
            self._pages.arena(),
            self._chains,
            self._newest.array,
            batch,
            first,
            width,
            limit,
            workspace(width, team.item(THREADS)),
        )
        self._deltas += count

    def _seal(self, stage: Stage, first: int, count: int, least: int) -> None:
        if not len(self._sealed):
            self._sealed = np.zeros(len(self._chains), np.int64)
        block = slice(first, first + count)
        unsealed = self._pages.sizes(self._chains[block]) - self._sealed[block]
        due = np.flatnonzero(unsealed >= least)
        parts = 1 + int(unsealed[due].sum()) // _SEALED_AT_ONCE_BYTES
        for part in np.array_split(due, parts) if len(due) else ():
            ids = first + part
            self._pages.seal(stage, self._chains, ids, unsealed[part])
            self._sealed[ids] = self._pages.sizes(self._chains[ids])

    def read(self, ids: np.ndarray, steps: np.ndarray) -> np.ndarray:
        def pack(start: int, stop: int) -> Packed:
            return self.pack(ids[start:stop], steps[start:stop])

        return decode_batch(pack, len(ids), self._horizon, self._size)

    def pack(self, ids: np.ndarray, steps: np.ndarray) -> Packed:
        """Job i decodes segment ids[i]. Any jobs after those zero the steps not yet written."""
        width, horizon, count = self._width, self._horizon, len(ids)
        sizes = self._pages.sizes(self._chains[ids])
        unwritten = count * horizon - int(steps.sum())
        jobs = np.zeros((count + unwritten, JOB_COLUMNS), np.int64)
        ends = np.cumsum(sizes + width)
        jobs[:count, BASE] = ends - sizes - width
        jobs[:count, START] = ends - sizes
        jobs[:count, END] = ends
        jobs[:count, COUNT] = steps
        jobs[:count, DEST] = np.arange(count) * horizon + np.maximum(steps, 1) - 1
        if unwritten:
            jobs[count:, BASE] = ZEROS
            jobs[count:, COUNT] = 1
            jobs[count:, DEST] = np.flatnonzero(np.arange(horizon) >= steps[:, None])
        data = np.empty((ends[-1] if count else 0) + records.PADDING, np.uint8)
        segment_kernels.gather(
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
        if self.stage and len(self._sealed):
            return packed.unsealed(self.stage, self._sealed[ids], horizon * (width + 1))
        return packed

    def check(self) -> None:
        self._pages.check(self._chains)
