"""The ring: observations of many envs by row, each frame held once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from puffer_ext.codec import Method, Packed, clock
from puffer_ext.codec.planes import PLANAR, Interleaving
from puffer_ext.store.array.layout import position
from puffer_ext.store.memory.region import out_of_memory
from puffer_ext.store.policy import PIXELS
from puffer_ext.store.pool.packing import PackedPixels, pack_pixels
from puffer_ext.store.pool.pool import FramePool
from puffer_ext.store.protocol import Slots, consecutive
from puffer_ext.store.ring import state
from puffer_ext.store.ring.base import Ring
from puffer_ext.store.ring.coded import CodedFrames
from puffer_ext.store.ring.intake import Backlog, Intake
from puffer_ext.store.ring.watcher import Habit, Watcher
from puffer_ext.store.rows import BYTE, NO_BYTES
from puffer_ext.store.stats import Stats, make_stats

T = TypeVar("T")


class PackedFrames(NamedTuple):
    """Observations for another decoder."""

    packed: Packed | PackedPixels
    depth: int  # frames in each
    order: Interleaving  # how the observation interleaves their bytes


class FrameRing(Ring):
    """A ring in the host's memory."""

    def __init__(
        self,
        rows: int,
        envs: int,
        shape: Sequence[int],
        dtype: DTypeLike,
        method: str | Method = "auto",
        columns: int = 1,
        habit: Habit | None = None,
    ) -> None:
        super().__init__(rows, envs, shape, dtype, method, columns)
        grid = self.rows, self.columns, self.envs
        self._watcher = Watcher(self.method, self.row_type, grid, habit)
        self._intake = Intake(self.row_type, self.envs)
        self._backlog = Backlog(self.envs * self.row_type.size, self.rows * self.columns)

    def successor(self) -> "FrameRing":
        sizes, peak = (self.rows, self.envs, self.shape, self.dtype), self.stats()["peak_bytes"]
        ring = FrameRing(*sizes, self.method, self.columns, self._watcher.habit())
        ring._watcher.peak_bytes = peak
        ring._seconds, ring.notices = self._seconds, self.notices
        return ring

    @property
    def filled(self) -> int:
        return -(-self._reading(lambda: self._watcher.parts.filled) // self.columns)

    def write(self, row: int, column: int, value: Any) -> None:
        batch = row * self.columns + column
        if not self._lock.write(self._add, batch, value, None):
            slots = range(batch * self.envs, (batch + 1) * self.envs)
            self.assign(slots, self.row_type.rows(value, self.envs))

    def write_pair(self, row: int, obs: Any, next_obs: Any) -> None:
        backlog = self._backlog
        with self._lock.gate:  # readers never look at the backlog, so they need not finish first
            at = backlog.count
            if 2 * row == backlog.start + at and at + 2 <= backlog.room:
                batches = backlog.batches
                batches[at], batches[at + 1] = obs, next_obs
                backlog.count, self.changes = at + 2, self.changes + 1
                return
        row = position(row, self.rows)
        if not self._lock.write(self._add, 2 * row, obs, next_obs):
            self.write(row, 0, obs)
            self.write(row, 1, next_obs)

    def _add(self, batch: int, first: Any, second: Any) -> bool:
        """Write one batch or two the short way, unless it is time to look at them."""
        backlog, count = self._backlog, 1 if second is None else 2
        at = backlog.count
        if batch != backlog.start + at or at + count > backlog.room:
            if backlog.room or at:
                self._store_backlog()
            watcher, at = self._watcher, 0
            until_look = watcher.next_look - watcher.batches
            if count > until_look:
                return False
            if count > backlog.most:
                return self._add_now(batch, count, first, second)
            self._open_backlog(batch, min(backlog.most, until_look))
        backlog.batches[at] = first
        if second is not None:
            backlog.batches[at + 1] = second
        backlog.count, self.changes = at + count, self.changes + 1
        return True

    def _add_now(self, batch: int, count: int, first: Any, second: Any) -> bool:
        began, parts, step = clock(), self._watcher.parts, self._intake.flatten(first, second)
        self.changes += 1
        try:
            if not (step and parts.current.add(batch * self.envs, *step)):
                return False
            parts.take_over(batch, batch + count)
        except MemoryError as error:
            raise self._out_of_memory(error) from None
        self._watcher.batches += count
        self._seconds += clock() - began
        return True

    def _open_backlog(self, batch: int, room: int) -> None:
        """Memory is reserved now, so that it runs out in a write and never in a later read."""
        backlog, room = self._backlog, min(room, self.rows * self.columns - batch)
        try:
            self._watcher.parts.current.reserve(
                range(batch * self.envs, (batch + room) * self.envs)
            )
        except MemoryError as error:
            raise self._out_of_memory(error) from None
        backlog.batches = np.empty((room, *self.batch_shape), self.dtype)
        backlog.start, backlog.room = batch, room

    def _store_backlog(self) -> None:
        began, backlog = clock(), self._backlog
        backlog.room, start, slots = 0, backlog.start * self.envs, backlog.count * self.envs
        if slots:
            parts = self._watcher.parts
            rows: np.ndarray = np.ndarray((slots, self.row_type.size), BYTE, backlog.batches)
            if not parts.current.add(start, rows.ravel(), NO_BYTES, PLANAR):
                parts.current.write(range(start, start + slots), rows)
            parts.take_over(backlog.start, backlog.start + backlog.count)
        self._watcher.batches, backlog.count = self._watcher.batches + backlog.count, 0
        backlog.batches = NO_BYTES
        self._seconds += clock() - began

    def assign(self, slots: Slots, rows: np.ndarray) -> None:
        self._lock.write(self._assign, slots, rows)

    def _assign(self, slots: Slots, rows: np.ndarray) -> None:
        self._store_backlog()
        began, watcher = clock(), self._watcher
        self.changes += 1
        try:
            for run, part in consecutive(slots, rows):
                whole = not (run.start % self.envs or run.stop % self.envs)
                (watcher if whole else watcher.parts).write(run, part)
        except MemoryError as error:
            raise self._out_of_memory(error) from None
        self._seconds += clock() - began

    def _out_of_memory(self, error: MemoryError) -> MemoryError:
        dense = self.rows * self.columns * self.envs * self.row_type.size
        shape = (self.rows, *self.batch_shape)
        return out_of_memory(error, shape, dense, self._watcher.parts.held_bytes)

    def _reading(self, work: Callable[[], T]) -> T:
        if self._backlog.count:
            self._lock.write(self._store_backlog)
        return self._lock.read(work)

    def read(self, slots: np.ndarray, paired: bool = False) -> np.ndarray:
        if self._backlog.count:
            self._lock.write(self._store_backlog)
        began = clock()
        data = self._lock.read(self._watcher.parts.read, slots if paired else slots.ravel())
        self._seconds += clock() - began
        return self.row_type.from_bytes(data, slots.shape)

    def pack(self, slots: np.ndarray, most_bytes: int | None = None) -> PackedFrames | None:
        """None unless one coded part has all those slots. With `most_bytes`, that part must hold
        deltas with no second stage, and take at most so much.
        """

        def pack() -> PackedFrames | None:
            part = self._watcher.parts.holder(slots)
            if isinstance(part, CodedFrames):
                if most_bytes is None or (not part.stage and part.held_bytes <= most_bytes):
                    return PackedFrames(part.pack(slots), part.stack.frames, part.order)
            elif isinstance(part, FramePool) and part.encoding == PIXELS and most_bytes is None:
                packed = pack_pixels(part, slots)
                return packed and PackedFrames(packed, part.stack.frames, part.framing.order)
            return None

        return self._reading(pack)

    def stats(self) -> Stats:
        raw = self.filled * self.columns * self.envs * self.row_type.size
        held = self._reading(lambda: self._watcher.parts.held_bytes)
        return make_stats(raw, held, self._watcher.peak_bytes, self._seconds)

    def check(self) -> None:
        self._reading(self._watcher.parts.check)

    def state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        layout, arrays = self._reading(lambda: state.export(self._watcher.parts, self.envs))
        return {
            "version": state.VERSION,
            "rows": self.rows,
            "envs": self.envs,
            "columns": self.columns,
            "shape": list(self.shape),
            "dtype": np.lib.format.dtype_to_descr(self.dtype),
            "method": str(self.method),
            **layout,
        }, arrays

    @classmethod
    def from_state(cls, meta: dict[str, Any], arrays: dict[str, np.ndarray]) -> "FrameRing":
        """The inverse of `state`, for every version. Nothing in the arguments is trusted."""
        with state.reading(meta):
            dtype = np.lib.format.descr_to_dtype(meta["dtype"])
            ring = cls(
                meta["rows"], meta["envs"], meta["shape"], dtype, meta["method"], meta["columns"]
            )
            parts = state.restore(meta, arrays, ring.row_type, ring.envs, ring.rows * ring.columns)
        ring._watcher.resume(parts)
        return ring
