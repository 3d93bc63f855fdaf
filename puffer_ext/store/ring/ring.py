"""The ring: observations of many envs by row, each frame held once."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from puffer_ext.codec import Method, Packed, clock, parse_method
from puffer_ext.codec.planes import PLANAR
from puffer_ext.errors import UsageError
from puffer_ext.store.array.layout import Layout, position
from puffer_ext.store.array.ndarray import StoredArray
from puffer_ext.store.array.notices import Notices
from puffer_ext.store.locks import ReadWriteLock
from puffer_ext.store.memory.region import out_of_memory
from puffer_ext.store.protocol import Slots, consecutive
from puffer_ext.store.ring import state
from puffer_ext.store.ring.coded import CodedFrames
from puffer_ext.store.ring.intake import Backlog, Intake
from puffer_ext.store.ring.watcher import Habit, Watcher
from puffer_ext.store.rows import BYTE, NO_BYTES, RowType, require_positive
from puffer_ext.store.stacks import Stack
from puffer_ext.store.stats import Stats, make_stats

T = TypeVar("T")

MOST_SLOTS = 1 << 48
_BULK_BYTES = 1 << 22


class FrameRing:
    """Stands behind `columns` arrays of shape (rows, envs, *shape), such as obs and next_obs.

    Observation (row, column, env) is in slot (row * columns + column) * envs + env. Any may be
    written at any time, from any thread. Each write is compared with the same env's write before
    it, whatever its column, so writing in time order is what saves memory.
    """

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
        require_positive(rows=rows, envs=envs, columns=columns)
        self.rows, self.envs, self.columns = int(rows), int(envs), int(columns)
        if self.rows * self.envs * self.columns > MOST_SLOTS:
            raise UsageError(
                f"{rows} rows of {envs} envs are too many. The limit is {MOST_SLOTS:,}."
            )
        self.method = parse_method(method)
        self.row_type = RowType(shape, dtype)
        self.shape, self.dtype = self.row_type.shape, self.row_type.dtype
        self.batch_shape = (self.envs, *self.shape)
        self.notices = Notices()
        self.changes = 0  # grows with every write, so a copy can tell that it is stale
        grid = self.rows, self.columns, self.envs
        self._watcher = Watcher(self.method, self.row_type, grid, habit)
        self._lock = ReadWriteLock()
        self._intake = Intake(self.row_type, self.envs)
        self._backlog = Backlog(self.envs * self.row_type.size, self.rows * self.columns)
        self._seconds = 0.0

    def successor(self) -> "FrameRing":
        """An empty ring for the next rollout. It goes on with this one's encoding and figures."""
        sizes, peak = (self.rows, self.envs, self.shape, self.dtype), self.stats()["peak_bytes"]
        ring = FrameRing(*sizes, self.method, self.columns, self._watcher.habit())
        ring._watcher.peak_bytes = peak
        ring._seconds, ring.notices = self._seconds, self.notices
        return ring

    @property
    def filled(self) -> int:
        """One more than the highest row that has been written."""
        return -(-self._reading(lambda: self._watcher.parts.filled) // self.columns)

    def column(self, index: int) -> "Column":
        return Column(self, position(index, self.columns))

    def write(self, row: int, column: int, value: Any) -> None:
        batch = row * self.columns + column
        if not self._lock.write(self._add, batch, value, None):
            slots = range(batch * self.envs, (batch + 1) * self.envs)
            self.assign(slots, self.row_type.rows(value, self.envs))

    def write_pair(self, row: int, obs: Any, next_obs: Any) -> None:
        """Write both columns of a row."""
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
        """Write (len(slots), size) bytes to ascending slots."""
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

    def write_rows(self, start: int, *columns: np.ndarray) -> None:
        """Write many rows at once, from one (count, envs, *shape) array a column."""
        count = len(columns[0])
        if [part.shape for part in columns] != [(count, *self.batch_shape)] * self.columns:
            raise ValueError(
                f"Expected {self.columns} arrays of shape {(count, *self.batch_shape)}, "
                f"not {[part.shape for part in columns]}."
            )
        if not 0 <= start <= self.rows - count:
            raise IndexError(f"Rows {start} to {start + count} do not fit in {self.rows}.")
        row_slots = self.columns * self.envs
        step = max(1, _BULK_BYTES // max(1, row_slots * self.row_type.size))
        for at in range(0, count, step):
            block = np.stack([part[at : at + step] for part in columns], axis=1)
            first, slots = (start + at) * row_slots, len(block) * row_slots
            data = self.row_type.rows(block.reshape(slots, *self.shape), slots)
            self.assign(range(first, first + slots), data)

    def _out_of_memory(self, error: MemoryError) -> MemoryError:
        dense = self.rows * self.columns * self.envs * self.row_type.size
        shape = (self.rows, *self.batch_shape)
        return out_of_memory(error, shape, dense, self._watcher.parts.held_bytes)

    def _reading(self, work: Callable[[], T]) -> T:
        if self._backlog.count:
            self._lock.write(self._store_backlog)
        return self._lock.read(work)

    def read(self, slots: np.ndarray, paired: bool = False) -> np.ndarray:
        """The observations in those slots.

        `paired` says that they are (2, count), obs above next_obs, which decode faster together.
        """
        if self._backlog.count:
            self._lock.write(self._store_backlog)
        began = clock()
        data = self._lock.read(self._watcher.parts.read, slots if paired else slots.ravel())
        self._seconds += clock() - began
        return self.row_type.from_bytes(data, slots.shape)

    def pack(self, slots: np.ndarray, most_bytes: int | None = None) -> tuple[Packed, Stack] | None:
        """Those slots' frames for another decoder, and their stack. None unless one coded part has
        them all, and that part is known to take at most `most_bytes` with no second stage.
        """

        def pack() -> tuple[Packed, Stack] | None:
            part = self._watcher.parts.holder(slots)
            if not isinstance(part, CodedFrames):
                return None
            if most_bytes is not None and (part.stage or part.held_bytes > most_bytes):
                return None
            return part.pack(slots), part.stack

        return self._reading(pack)

    def stats(self) -> Stats:
        raw = self.filled * self.columns * self.envs * self.row_type.size
        held = self._reading(lambda: self._watcher.parts.held_bytes)
        return make_stats(raw, held, self._watcher.peak_bytes, self._seconds)

    def check(self) -> None:
        """Assert the ring's invariants."""
        self._reading(self._watcher.parts.check)

    def state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """A description that fits in JSON, and arrays that hold the filled rows as they are."""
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


class Column(StoredArray):
    """One of a ring's (rows, envs, *obs) arrays."""

    store: FrameRing

    def __init__(self, ring: FrameRing, number: int) -> None:
        strides = ring.columns * ring.envs, 1
        layout = Layout((ring.rows, ring.envs), ring.shape, strides, number * ring.envs)
        super().__init__(ring, layout)
        self.number = number

    def __setitem__(self, index: Any, value: Any) -> None:
        if type(index) is int and type(value) is np.ndarray:  # a step, as buffers write it
            self.store.write(position(index, self.store.rows), self.number, value)
        else:
            super().__setitem__(index, value)
