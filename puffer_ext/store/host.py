"""The store for rows that are sampled, in the host's memory or in files that the system caches.

It writes and reads under the lock. Its `Upkeep` decides how the rows are held.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from puffer_ext.atomic import StrPath
from puffer_ext.codec import Method, clock
from puffer_ext.codec.planes import PLANAR
from puffer_ext.engines.checks import Arrays, Exported, Json, describe_dtype, dtype_from
from puffer_ext.engines.constant import ConstantEngine
from puffer_ext.engines.encoding import Encoding
from puffer_ext.engines.owned import Wanted
from puffer_ext.engines.pieces import whole
from puffer_ext.engines.rows import NO_BYTES, Rows, as_matrix
from puffer_ext.errors import UsageError
from puffer_ext.memory.forecast import Forecast, Size
from puffer_ext.memory.guard import MOST_CREDIT, Guard
from puffer_ext.memory.scratch import Scratch, checked_folder
from puffer_ext.memory.slots import Slots, compact
from puffer_ext.store import state
from puffer_ext.store.backlog import Backlog
from puffer_ext.store.base import AT_ONCE_BYTES, MOST_SLOTS, Store, order_by_step
from puffer_ext.store.order import Order
from puffer_ext.store.parted import PartedStore
from puffer_ext.store.parts import Parts
from puffer_ext.store.stats import Stats, make_stats
from puffer_ext.store.upkeep import Upkeep

T = TypeVar("T")

_MOST_BATCHES_UNREVIEWED = 1024
_MOST_PARTS_FOR_FILL = 8  # each fill is a part, for as long as one of its rows is left
_WAITING_SHARE = 16  # of all rows, the most that may wait for their other column
_LEAST_PIECE_BYTES, _PIECE_SHARE = 1 << 14, 128  # a long write's pieces are a share of the whole


class HostStore(PartedStore):
    """A write makes room, and then puts its rows in the parts. docs/architecture.md follows one."""

    cures = (
        "Use a smaller buffer_size, compression_method='zstd1', or storage_dir=FOLDER to keep them "
        "on a disk."
    )

    def __init__(
        self,
        steps: int,
        envs: int,
        shape: Sequence[int],
        dtype: DTypeLike,
        method: str | Method = "auto",
        columns: int = 1,
        folder: StrPath | None = None,
        encoding: Encoding | None = None,
    ) -> None:
        super().__init__(steps, envs, shape, dtype, method, columns)
        grid, row = self.grid, self.row_type
        self._scratch = None if folder is None else Scratch(folder, grid.slots)
        self.folder = self._scratch.folder if self._scratch else None
        self._backlog, self._was_read = Backlog(row, grid.slots), False
        self._guard = Guard(min(_MOST_BATCHES_UNREVIEWED * grid.envs * row.size, MOST_CREDIT))
        self._forecast = Forecast(self.steps, self.envs, self.folder, self.cures)
        try:
            self._start_with(encoding)
        except MemoryError as error:
            raise self._out_of_memory(error, 0) from None

    def _start_with(self, start: Parts | Encoding | None) -> None:
        upkeep = Upkeep(self.grid, self.row_type, self.method, self.folder, start)
        self._upkeep, self._parts = upkeep, upkeep.parts

    def _empty_like(self) -> "HostStore":
        """An empty store with the same sizes, whose first rows get this one's current encoding."""
        encoding = self._parts.current.encoding.for_another_store()
        sizes = self.steps, self.envs, self.shape, self.dtype
        return HostStore(*sizes, self.method, self.columns, self.folder, encoding)

    def successor(self) -> "HostStore":
        stats, store = self.stats(), self._empty_like()
        store._upkeep.follow(self._upkeep)
        store._parts.peak_bytes = stats["peak_bytes"]
        store._guard.take_as_usual(stats["host_bytes"])
        store._forecast.has_warned = self._forecast.has_warned
        store._seconds, store.notices = self._seconds, self.notices
        return store

    # Writing.

    def _write(self, slots: Slots, values: tuple[Any, ...]) -> None:
        backlog, count = self._backlog, len(slots)
        if not count:
            return
        if self._scratch and self._scratch.inherited_at:
            backlog.close()  # the room that was made ahead is in the parent's files
        try:
            if type(slots) is not range or slots.start != backlog.next or slots.stop > backlog.stop:
                if self.columns == 2 and type(slots) is not range and self._is_one_column(slots):
                    self._write_column(slots, self.row_type.rows(values, count))
                    return
                if count > self.columns * self.envs:
                    self._write_in_pieces(slots, self.row_type.rows(values, count))
                    return
                self._make_room(slots)
            if (waiting := backlog.rows) is None:
                self._put(slots, self.row_type.rows(values, count))
            elif len(values) == 1:
                at = backlog.next - backlog.start
                waiting[at : at + count] = values[0]
            else:
                at, half = backlog.next - backlog.start, count >> 1
                waiting[at : at + half], waiting[at + half : at + count] = values
            backlog.next += count
        except MemoryError as error:
            raise self._out_of_memory(error, self._upkeep.held_bytes) from None

    def _is_one_column(self, slots: np.ndarray) -> bool:
        """Whether the slots are of several steps, and all of obs or all of next_obs."""
        batches = slots // self.envs - slots[0] // self.envs
        return self.method.name != "none" and batches.any() and not (batches % 2).any()

    def _write_column(self, slots: np.ndarray, rows: Rows) -> None:
        """Frames are shared only if each step's obs and next_obs are coded one after the other. So
        a small block of one column waits for the other's. If that does not come, a block of
        next_obs takes its obs from the store, which codes those a second time.
        """
        backlog, matrix = self._backlog, as_matrix(rows, len(slots))
        partners, most = self._partners(slots), 2 * AT_ONCE_BYTES
        if backlog.unpaired is not None and np.array_equal(backlog.unpaired, partners):
            self._put(*self._paired(slots, matrix, backlog.rows))
            backlog.close()
        elif self._scratch or matrix.size > most or _WAITING_SHARE * len(slots) > self.grid.slots:
            self._flush()
            self._write_in_pieces(*self._paired(slots, matrix, None))
        else:
            self._make_room(np.concatenate([slots, partners]), ahead=False)
            backlog.unpaired, backlog.rows = slots.copy(), matrix.copy()

    def _partners(self, slots: np.ndarray) -> np.ndarray:
        """The same steps' slots in the other column."""
        return slots - self.envs if slots[0] // self.envs % 2 else slots + self.envs

    def _paired(
        self, slots: np.ndarray, rows: np.ndarray, others: np.ndarray | None
    ) -> tuple[Slots, Rows]:
        """One column's rows and the other's, step by step. A block of obs may go alone."""
        partners = self._partners(slots)
        if slots[0] > partners[0]:
            obs = self._read(partners, 1) if others is None else others
            slots, partners, rows, others = partners, slots, obs, rows
        if others is None:
            return slots, (rows.ravel(), NO_BYTES, PLANAR)
        order = order_by_step(slots, self.envs)
        both = np.concatenate([rows, others])[order].ravel()
        return compact(np.concatenate([slots, partners])[order]), (both, NO_BYTES, PLANAR)

    def _write_in_pieces(self, slots: Slots, rows: Rows) -> None:
        """Whole steps at a time, so that a long write gets the upkeep that short ones do."""
        matrix, step, size = (
            as_matrix(rows, len(slots)),
            self.columns * self.envs,
            self.row_type.size,
        )
        piece = max(self.grid.slots * size // _PIECE_SHARE, _LEAST_PIECE_BYTES)
        while len(slots):
            self._flush()
            # Until an older part has erased them, a piece's rows are held twice.
            most = min(piece if self._parts.older else 4 * piece, AT_ONCE_BYTES)
            count = min(most // max(1, size), self._upkeep.rows_until_look)
            count = max(step, count - count % step)
            self._make_room(slots[:count], ahead=False)
            self._put(slots[:count], (matrix[:count].ravel(), NO_BYTES, PLANAR))
            slots, matrix = slots[count:], matrix[count:]
        self._backlog.close()

    def fill(self, slots: Slots, row: np.ndarray) -> bool:
        if self.method.name == "none" or len(self._parts.by_number) > _MOST_PARTS_FOR_FILL:
            return False
        value = as_matrix(self.row_type.rows([row], 1), 1)[0].copy()
        engine = ConstantEngine(self.grid, self.row_type, value)
        self.ledger().overwrite(slots, partial(self._change, self._fill, slots, engine))
        return True

    def _fill(self, slots: Slots, engine: ConstantEngine) -> None:
        self._flush()
        if self._scratch and self._scratch.inherited_at:
            self._copy_bytes()
        if self._scratch:
            self._scratch.overwriting(slots, self._parts.filled)
        self._upkeep.mover.stop()
        self._upkeep.journal.note(slots)
        self._parts.give(engine, slots)

    def prepare(self, slots: range) -> None:
        backlog = self._backlog
        if slots.start != backlog.next or slots.stop > backlog.stop:
            try:
                self._change(self._make_room, slots)
            except MemoryError as error:
                raise self._out_of_memory(error, self._upkeep.held_bytes) from None

    def _make_room(self, slots: Slots, ahead: bool = True) -> None:
        """Do all that can refuse a write. Where writes follow each other, do it `ahead` for the
        next ones too.
        """
        self._flush()
        if self._scratch and self._scratch.inherited_at:
            self._copy_bytes()  # a forked process must not write to its parent's files
        upkeep, guard, size = self._upkeep, self._guard, self.row_type.size
        if upkeep.is_due:
            began = clock()
            guard.credit -= upkeep.before_write(slots)
            self._seconds += clock() - began

        room, waits = slots, False
        # Room in a file takes disk space at once, and a busy mover needs a turn at every write.
        ahead = ahead and not (self._scratch or upkeep.mover.is_busy)
        if ahead and type(slots) is range and slots.start == upkeep.journal.next:
            most = min(self.grid.slots - slots.start, upkeep.rows_until_look + len(slots) - 1)
            # Each read stores the backlog. Where reads and writes take turns, it only adds a copy.
            room, waits = self._backlog.room_for(slots, most, guard.credit, not self._was_read)
        self._was_read = False
        guard.credit -= len(room) * size
        if guard.credit < 0:
            self._check_memory(len(room) * size)
        self._parts.reserve(room)
        if type(room) is range:
            self._backlog.open(room, waits)

    def _check_memory(self, incoming: int) -> None:
        self._upkeep.release()
        steps, disk = self._parts.filled // (self.columns * self.envs), self._parts.disk_bytes
        host = self._upkeep.held_bytes - disk
        self._forecast.update(Size(steps, host, disk))
        self._guard.check(host, 0 if self._scratch else incoming)

    def _flush(self) -> None:
        backlog = self._backlog
        if backlog.rows is not None and backlog.unpaired is not None:
            self._put(*self._paired(backlog.unpaired, backlog.rows, None))
        elif backlog.rows is not None and (slots := range(backlog.start, backlog.next)):
            self._put(slots, self.row_type.rows([backlog.rows[: len(slots)]], len(slots)))
        backlog.close()

    def _put(self, slots: Slots, rows: Rows) -> None:
        began, parts = clock(), self._parts
        engine, rows = parts.current, self._upkeep.admit(slots, rows)
        if parts.current is not engine:
            self._backlog.stop = 0  # the room that was made ahead is in the old part
        if self._scratch:
            self._scratch.overwriting(slots, parts.filled)
        parts.write(slots, rows)
        self._seconds += clock() - began

    def grow(self, steps: int) -> None:
        """Have at least so many steps, in the default order. It refuses while rows are on loan."""
        if steps * self.columns * self.envs > MOST_SLOTS:
            raise UsageError(f"{steps:,} steps are too many. The limit is {MOST_SLOTS:,} rows.")
        self.ledger().reorder(partial(self._change, self._grow, steps))

    def _grow(self, steps: int) -> None:
        if steps > self.steps:
            self._flush()
            grid = self.grid._replace(steps=steps)
            self._upkeep.grow(grid)
            self._backlog, self._forecast.steps = Backlog(self.row_type, grid.slots), steps
            self.steps, self.grid = steps, grid
            vars(self).pop("order", None)

    def twin(self, order: Order) -> Store:
        twin: Any = super().twin(order)
        twin._backlog = Backlog(self.row_type, self.grid.slots)
        return twin

    def _copy_bytes(self) -> None:
        if self._scratch:  # a store on disk may exceed RAM, so its rows are copied in pieces
            fresh = self._empty_like()
            with self._unchanged(None):
                fresh.copy_rows(partial(self._read, run=1), self._parts.filled)
            fresh._flush()
        else:
            meta, arrays = self.export()
            fresh = self.from_state(meta, {name: whole(array) for name, array in arrays.items()})
        self._take_bytes(fresh)

    def take_rows_of(self, other: "HostStore") -> None:
        """Have the rows of a loaded store of the same sizes, which must not be used afterwards."""

        def take() -> None:
            self._backlog.close()
            self.method = other.method
            self._take_bytes(other)

        self.ledger().overwrite(range(self.grid.slots), partial(self._change, take))

    def _take_bytes(self, other: "HostStore") -> None:
        names = "_scratch", "_upkeep", "_parts", "_guard", "_forecast"
        vars(self).update({name: vars(other)[name] for name in names})

    # Reading.

    def _reading(self, work: Callable[..., T], *arguments: Any) -> T:
        if self._backlog.rows is not None:
            self._lock.write(self._flush)
        self._was_read = True
        return self._lock.read(work, *arguments)

    def read_bytes(self, slots: np.ndarray) -> np.ndarray:
        if self._backlog.rows is not None:
            self._lock.write(self._flush)
        self._was_read = True
        return self._read(slots, 1)

    def _read(self, slots: np.ndarray, run: int) -> np.ndarray:
        began = clock()
        if self._scratch and self._scratch.inherited_at:
            with self._scratch.reading(slots):
                data = self._parts.read(slots, run)
        else:
            data = self._parts.read(slots, run)
        self._seconds += clock() - began
        return data

    def _unchanged(self, slots: np.ndarray | None) -> AbstractContextManager[None]:
        return self._scratch.reading(slots) if self._scratch else nullcontext()

    def best_order(self, slots: np.ndarray) -> np.ndarray | slice:
        """A write that wraps around the ring goes on from where the last write ended."""
        is_waiting = self._backlog.rows is not None and self._backlog.unpaired is None
        following = self._backlog.next if is_waiting else self._upkeep.journal.next
        at = int(slots.searchsorted(following))
        if 0 < at < len(slots) and slots[at] - following in (0, (self.columns - 1) * self.envs):
            return np.roll(np.arange(len(slots), dtype=np.int64), -at)
        return slice(None)

    def stats(self) -> Stats:
        raw = self.filled * self.columns * self.envs * self.row_type.size
        held, disk = self._reading(lambda: (self._upkeep.held_bytes, self._parts.disk_bytes))
        return make_stats(raw, held - disk, self._parts.peak_bytes, self._seconds, disk=disk)

    # Saving and loading.

    def _settle_for_export(self) -> None:
        super()._settle_for_export()
        if self._backlog.rows is not None:
            self._lock.write(self._flush)

    def export(self) -> tuple[Json, Exported]:
        layout, arrays = state.export(self._parts)
        return {
            "version": state.VERSION,
            "rows": self.steps,
            "envs": self.envs,
            "columns": self.columns,
            "shape": list(self.shape),
            "dtype": describe_dtype(self.dtype),
            "method": str(self.method),
            **layout,
        }, arrays

    @classmethod
    def from_state(
        cls, meta: Json, arrays: Arrays, folder: StrPath | None = None, wanted: Wanted = None
    ) -> "HostStore":
        """The inverse of `export`, for every version. Nothing in the arguments is trusted."""
        # The folder is checked first, or its error would be reported as damaged data.
        folder = None if folder is None else checked_folder(folder)
        with state.reading(meta):
            dtype = dtype_from(meta["dtype"])
            sizes = meta["rows"], meta["envs"], meta["shape"], dtype
            store = cls(*sizes, meta["method"], meta["columns"], folder)
            try:
                parts = state.restore(meta, arrays, store.grid, store.row_type, folder, wanted)
            except MemoryError as error:
                raise MemoryError(
                    f"The observations do not fit in memory: {str(error) or 'allocation failed'}. "
                    "Load them with storage_dir=FOLDER to keep them on a disk."
                ) from None
        store._start_with(parts)
        store._guard.take_as_usual(parts.held_bytes - parts.disk_bytes)
        store._upkeep.review_loaded()
        return store
