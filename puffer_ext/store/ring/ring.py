"""The ring: observations of many envs by row, each frame held once."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from puffer_ext.atomic import StrPath
from puffer_ext.codec import Method, Packed, clock
from puffer_ext.codec.planes import PLANAR, Interleaving
from puffer_ext.store.array.layout import position
from puffer_ext.store.checks import Arrays, Exported, Json
from puffer_ext.store.memory.guard import MOST_CREDIT, Guard, out_of_memory
from puffer_ext.store.memory.mappings import PAGE
from puffer_ext.store.pieces import blocks, rows_a_piece
from puffer_ext.store.policy import PIXELS
from puffer_ext.store.pool.packing import PackedPixels, pack_pixels
from puffer_ext.store.pool.pool import FramePool
from puffer_ext.store.protocol import Slots, as_array, consecutive
from puffer_ext.store.ring import state
from puffer_ext.store.ring.base import Ring
from puffer_ext.store.ring.coded import CodedFrames
from puffer_ext.store.ring.forecast import CURES, Forecast, Size
from puffer_ext.store.ring.intake import Backlog, Intake
from puffer_ext.store.ring.scratch import Scratch, checked_folder
from puffer_ext.store.ring.watcher import Habit, Watcher
from puffer_ext.store.rows import BYTE, NO_BYTES
from puffer_ext.store.stats import Stats, make_stats

T = TypeVar("T")

_MOST_BATCHES_UNREVIEWED = 512


class PackedFrames(NamedTuple):
    """Observations for another decoder."""

    packed: Packed | PackedPixels
    depth: int  # frames in each
    order: Interleaving  # how the observation interleaves their bytes


class FrameRing(Ring):
    """A ring in the host's memory, or with `folder` in files there that the system caches."""

    def __init__(
        self,
        rows: int,
        envs: int,
        shape: Sequence[int],
        dtype: DTypeLike,
        method: str | Method = "auto",
        columns: int = 1,
        habit: Habit | None = None,
        folder: StrPath | None = None,
    ) -> None:
        super().__init__(rows, envs, shape, dtype, method, columns)
        self.changes = 0  # grows with every write, so a copy can tell that it is stale
        self._lap, self._batch_bytes = self.rows * self.columns, self.envs * self.row_type.size
        self._scratch = None if folder is None else Scratch(folder, self._lap)
        self.folder = self._scratch.folder if self._scratch else None
        self._watcher = self._new_watcher(habit, self._scratch)
        self._intake = Intake(self.row_type, self.envs)
        # A read stores the backlog, and a forked reader must not write to its parent's files.
        self._backlog = Backlog(0 if self.folder else self._batch_bytes, self._lap)
        self._guard = Guard(_MOST_BATCHES_UNREVIEWED * self._batch_bytes)
        self._forecast = Forecast(self.rows, self.envs, self.folder)

    def _new_watcher(self, habit: Habit | None, scratch: Scratch | None) -> Watcher:
        grid = self.rows, self.columns, self.envs
        return Watcher(self.method, self.row_type, grid, habit, scratch)

    def successor(self) -> "FrameRing":
        sizes, peak = (self.rows, self.envs, self.shape, self.dtype), self.stats()["peak_bytes"]
        ring = FrameRing(*sizes, self.method, self.columns, self._watcher.habit(), self.folder)
        ring._watcher.peak_bytes, ring._forecast.has_warned = peak, self._forecast.has_warned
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
            self.prepare(row)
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
        began, step = clock(), self._intake.flatten(first, second)
        self.changes += 1
        try:
            self._guard.credit -= count * self._batch_bytes
            if self._guard.credit < 0 or self._scratch:
                self._make_way(batch, batch + count)
            parts = self._watcher.parts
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
        backlog, room = self._backlog, min(room, self._lap - batch)
        self._reserve(batch, batch + room)
        self._guard.credit -= room * self._batch_bytes
        backlog.batches = np.empty((room, *self.batch_shape), self.dtype)
        backlog.start, backlog.room = batch, room

    def prepare(self, row: int) -> None:
        backlog, batch = self._backlog, row * self.columns
        if batch != backlog.start + backlog.count or backlog.count + self.columns > backlog.room:
            self._lock.write(self._prepare, batch)

    def _prepare(self, batch: int) -> None:
        if self._backlog.room or self._backlog.count:
            self._store_backlog()
        self._reserve(batch, min(batch + self.columns + self._backlog.most, self._lap))

    def _reserve(self, first: int, stop: int) -> None:
        """Leave those batches the credit and the room, so that writing them cannot be refused."""
        try:
            if self._guard.credit < (stop - first) * self._batch_bytes:
                self._guard.credit = -1
            self._make_way(first, stop)
            self._watcher.parts.current.reserve(range(first * self.envs, stop * self.envs))
        except MemoryError as error:
            raise self._out_of_memory(error) from None

    def _make_way(self, first: int, stop: int) -> None:
        """Before those batches are written: look after memory, and after forked readers."""
        if self._scratch and self._scratch.inherited_at:
            self._copy_to_own_files(self._scratch)
        if self._guard.credit < 0:
            self._review(first, (stop - first) * self._batch_bytes)
        if self._scratch:
            self._scratch.overwriting(first, min(stop, self._watcher.parts.filled))

    def _review(self, batch: int, incoming: int) -> None:
        # Twice what was written since the last review, so that free pages do not pile up.
        self._watcher.tidy(16 + 2 * (MOST_CREDIT + incoming) // PAGE, batch * self.envs)
        parts = self._watcher.parts
        host = parts.held_bytes - (disk := parts.disk_bytes)
        self._forecast.update(Size(parts.filled // self.columns, host, disk))
        self._guard.check(host, 0 if self._scratch else incoming)
        self._guard.credit += incoming

    def _copy_to_own_files(self, inherited: Scratch) -> None:
        """A forked process must not write to its parent's."""
        scratch, old = Scratch(inherited.folder, self._lap), self._watcher
        new = self._new_watcher(old.habit(), scratch)
        with inherited.reading():
            for batches in blocks(old.parts.filled, rows_a_piece(self._batch_bytes)):
                slots = range(batches.start * self.envs, batches.stop * self.envs)
                new.write(slots, old.parts.read(as_array(slots)))
        self._scratch, self._watcher = scratch, new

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
        began, runs = clock(), consecutive(slots, rows)
        self.changes += 1
        try:
            self._guard.credit -= rows.size
            for run, _ in runs:
                self._make_way(run.start // self.envs, -(-run.stop // self.envs))
            for run, part in runs:
                whole = not (run.start % self.envs or run.stop % self.envs)
                (self._watcher if whole else self._watcher.parts).write(run, part)
        except MemoryError as error:
            raise self._out_of_memory(error) from None
        self._seconds += clock() - began

    def _out_of_memory(self, error: MemoryError) -> MemoryError:
        shape, held = (self.rows, *self.batch_shape), self._watcher.parts.held_bytes
        return out_of_memory(error, shape, self._lap * self._batch_bytes, held, CURES)

    def _settle(self) -> None:
        if self._backlog.count:
            self._lock.write(self._store_backlog)

    def _reading(self, work: Callable[[], T]) -> T:
        self._settle()
        return self._lock.read(work)

    def read(self, slots: np.ndarray, paired: bool = False) -> np.ndarray:
        self._settle()
        began = clock()
        data = self._lock.read(self._read, slots if paired else slots.ravel())
        self._seconds += clock() - began
        return self.row_type.from_bytes(data, slots.shape)

    def _read(self, slots: np.ndarray) -> np.ndarray:
        if self._scratch and self._scratch.inherited_at:
            with self._unchanged(slots):
                return self._watcher.parts.read(slots)
        return self._watcher.parts.read(slots)

    def _unchanged(self, slots: np.ndarray | None) -> AbstractContextManager[None]:
        batches = None if slots is None else slots // self.envs
        return self._scratch.reading(batches) if self._scratch else nullcontext()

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

        def pack_unchanged() -> PackedFrames | None:
            with self._unchanged(slots):
                return pack()

        return self._reading(pack_unchanged)

    def stats(self) -> Stats:
        raw = self.filled * self.columns * self.envs * self.row_type.size
        held, disk = self._reading(
            lambda: (self._watcher.parts.held_bytes, self._watcher.parts.disk_bytes)
        )
        return make_stats(raw, held - disk, self._watcher.peak_bytes, self._seconds, disk=disk)

    def check(self) -> None:
        self._reading(self._watcher.parts.check)

    def export(self) -> tuple[Json, Exported]:
        layout, arrays = state.export(self._watcher.parts, self.envs)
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
    def from_state(cls, meta: Json, arrays: Arrays, folder: StrPath | None = None) -> "FrameRing":
        """The inverse of `export`, for every version. Nothing in the arguments is trusted."""
        folder = None if folder is None else checked_folder(folder)  # or it would pass for damage
        with state.reading(meta):
            dtype = np.lib.format.descr_to_dtype(meta["dtype"])
            ring = cls(
                meta["rows"],
                meta["envs"],
                meta["shape"],
                dtype,
                meta["method"],
                meta["columns"],
                folder=folder,
            )
            try:
                parts = state.restore(meta, arrays, ring.row_type, (ring._lap, ring.envs), folder)
            except MemoryError as error:
                raise MemoryError(
                    f"The observations do not fit in memory: {str(error) or 'allocation failed'}. "
                    "Load them with storage_dir=FOLDER to keep them on a disk."
                ) from None
        ring._watcher.resume(parts)
        ring._guard.start_from(parts.held_bytes - parts.disk_bytes)
        return ring
