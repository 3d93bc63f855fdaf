"""The store in the host's memory, or in files that the system caches."""

import copy
from collections.abc import Callable, Sequence, Set
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from puffer_ext.atomic import StrPath
from puffer_ext.auto import policy
from puffer_ext.auto.chooser import EARLY_BATCHES, Chooser
from puffer_ext.auto.narrower import Narrower
from puffer_ext.codec import Method, clock
from puffer_ext.codec.narrowing.base import Narrowing
from puffer_ext.codec.planes import PLANAR
from puffer_ext.engines import compiling
from puffer_ext.engines.base import PackedFrames
from puffer_ext.engines.checks import Arrays, Exported, Json, describe_dtype, dtype_from
from puffer_ext.engines.constant import ConstantEngine
from puffer_ext.engines.encoding import DENSE, Codec, Encoding
from puffer_ext.engines.framing import is_image
from puffer_ext.engines.pieces import blocks, rows_a_piece, whole
from puffer_ext.engines.registry import new_engine
from puffer_ext.engines.rows import NO_BYTES, Rows, RowType, as_matrix, narrowed
from puffer_ext.engines.stacks import FLAT
from puffer_ext.memory.forecast import Forecast, Size
from puffer_ext.memory.guard import MOST_CREDIT, Guard, out_of_memory
from puffer_ext.memory.mappings import PAGE
from puffer_ext.memory.scratch import Scratch, checked_folder
from puffer_ext.memory.slots import Slots, as_array
from puffer_ext.store import samples, state
from puffer_ext.store.backlog import Backlog
from puffer_ext.store.base import AT_ONCE_BYTES, Store
from puffer_ext.store.journal import Journal, Runs
from puffer_ext.store.mover import NEARLY_DENSE, Mover
from puffer_ext.store.parts import Parts
from puffer_ext.store.stats import Stats, make_stats

T = TypeVar("T")

_MOST_BATCHES_UNREVIEWED = 1024
_MOST_FILLS = 8  # each is a part, for as long as one of its rows is left
# A store that has so few rows is still trying the data, and moves them when it finds better.
_LONGEST_TRIAL, _TRIAL_BYTES = 512, 1 << 23
_LEAST_PIECE_BYTES, _PIECE_SHARE = 1 << 14, 128  # of a long write, and of the dense size


class HostStore(Store):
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
        narrowing: Narrowing | None = None,
    ) -> None:
        super().__init__(steps, envs, shape, dtype, method, columns)
        grid, row = self.grid, self.row_type
        self._dense_bytes = grid.slots * row.size
        self._scratch = None if folder is None else Scratch(folder, grid.slots)
        self.folder = self._scratch.folder if self._scratch else None
        self._new_engine = partial(new_engine, grid, row, folder=self.folder)
        self._narrower = Narrower(row, grid.slots, self.method.name != "none" and not self.by_env)
        self._choosers: dict[Narrowing | None, Chooser] = {}  # each measures its own parts' rows
        first = self._chooser_for(narrowing).first
        self._backlog, self._was_read = Backlog(row, grid.slots), False
        self._guard = Guard(min(_MOST_BATCHES_UNREVIEWED * grid.envs * row.size, MOST_CREDIT))
        self._forecast = Forecast(self.steps, self.envs, self.folder, self.cures)
        try:
            self._start_with(Parts(self._new_engine(encoding or first, narrowing)))
        except MemoryError as error:
            raise self._out_of_memory(error, 0) from None

    def _codecs(self, row: RowType) -> Set[Codec]:
        return policy.sampled_codecs(self.method, self.grid, row)

    @property
    def _chooser(self) -> Chooser:
        return self._choosers[self._parts.current.narrowing]

    def _chooser_for(self, narrowing: Narrowing | None) -> Chooser:
        if narrowing not in self._choosers:
            row = self.row_type.under(narrowing)
            codecs = self._codecs(row)
            self._choosers[narrowing] = Chooser(self.grid, row, codecs, self.method.stage)
            if not self.by_env:
                compiling.expect(codecs, is_image(row, FLAT))
        return self._choosers[narrowing]

    def _start_with(self, parts: Parts) -> None:
        self._parts, self._journal = parts, Journal(self.grid, parts.filled)
        self._mover = Mover(
            parts, self._journal, self._new_engine, partial(_for_all, self._choosers)
        )

    def successor(self) -> "HostStore":
        sizes, stats = (self.steps, self.envs, self.shape, self.dtype), self.stats()
        current = self._parts.current
        form = current.encoding, current.narrowing and current.narrowing.copy()
        store = HostStore(*sizes, self.method, self.columns, self.folder, *form)
        store._narrower = self._narrower.copy()
        vars(store._chooser).update(vars(self._chooser))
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
            raise self._out_of_memory(error, self._held_bytes()) from None

    def _write_in_pieces(self, slots: Slots, rows: Rows) -> None:
        """Whole steps at a time, so that a long write is looked after as short ones are."""
        matrix, step = as_matrix(rows, len(slots)), self.columns * self.envs
        piece = max(self._dense_bytes // _PIECE_SHARE, _LEAST_PIECE_BYTES)
        while len(slots):
            self._flush()
            chooser = self._chooser  # which a new narrowing replaces
            # Until an older part has erased them, a piece's rows are held twice.
            most = min(piece if self._parts.older else 4 * piece, AT_ONCE_BYTES)
            count = min(most // max(1, self.row_type.size), chooser.next_look - chooser.written)
            count = len(slots) if self.by_env else max(step, count - count % step)
            self._make_room(slots[:count], ahead=False)
            self._put(slots[:count], (matrix[:count].ravel(), NO_BYTES, PLANAR))
            slots, matrix = slots[count:], matrix[count:]
        self._backlog.close()

    def fill(self, slots: Slots, row: np.ndarray) -> bool:
        if self.method.name == "none" or self.by_env or len(self._parts.by_number) > _MOST_FILLS:
            return False
        value = as_matrix(self.row_type.rows([row], 1), 1)[0].copy()
        engine = ConstantEngine(self.grid, self.row_type, value)
        self.ledger().overwrite(slots, partial(self._change, self._fill, slots, engine))
        return True

    def _fill(self, slots: Slots, engine: ConstantEngine) -> None:
        self._flush()
        if self._scratch and self._scratch.inherited_at:
            self._code_again()
        if self._scratch:
            self._scratch.overwriting(slots, self._parts.filled)
        self._mover.stop()
        self._journal.note(slots)
        self._parts.give(engine, slots)

    def prepare(self, slots: range) -> None:
        backlog = self._backlog
        if slots.start != backlog.next or slots.stop > backlog.stop:
            try:
                self._change(self._make_room, slots)
            except MemoryError as error:
                raise self._out_of_memory(error, self._held_bytes()) from None

    def _make_room(self, slots: Slots, ahead: bool = True) -> None:
        """All that comes before a write, and all that can refuse one. Where writes follow each
        other, it is done `ahead` for several.
        """
        self._flush()
        chooser, size = self._chooser, self.row_type.size
        if self._scratch and self._scratch.inherited_at:
            self._code_again()
        if chooser.written >= chooser.next_look or self._journal.strays >= self._mover.due:
            self._look_after(slots)

        room, waits = slots, False
        ahead = ahead and not (self._scratch or self._mover.is_busy)  # disk counts once it is taken
        if ahead and type(slots) is range and slots.start == self._journal.next:
            until_look = chooser.next_look - chooser.written + len(slots) - 1
            most = min(self.grid.slots - slots.start, until_look)
            # A read stores the backlog, so between reads it would only add a copy.
            may_wait = not (self._was_read or self.by_env)
            room, waits = self._backlog.room_for(slots, most, self._guard.credit, may_wait)
        self._was_read = False
        self._guard.credit -= len(room) * size
        if self._guard.credit < 0:
            self._review(len(room) * size)
        self._parts.reserve(room)
        if type(room) is range:
            self._backlog.open(room, waits)

    def _flush(self) -> None:
        backlog = self._backlog
        if backlog.rows is not None and (slots := range(backlog.start, backlog.next)):
            self._put(slots, self.row_type.rows([backlog.rows[: len(slots)]], len(slots)))
        backlog.close()

    def _put(self, slots: Slots, rows: Rows) -> None:
        began, narrower = clock(), self._narrower
        narrower.writes += 1
        if narrower.writes >= narrower.next_look or self._parts.current.narrowing:
            rows = self._narrowed(slots, rows)
        if self._scratch:
            self._scratch.overwriting(slots, self._parts.filled)
        self._journal.note(slots)
        self._parts.write(slots, rows)
        self._chooser.written += len(slots)
        self._seconds += clock() - began

    # Looking after the narrowing, the encoding, the holes and the memory.

    def _narrowed(self, slots: Slots, rows: Rows) -> Rows:
        """The rows as the current part takes them, which may be another one afterwards."""
        parts, narrower, current = self._parts, self._narrower, self._parts.current.narrowing
        own = narrowed(rows, current)
        is_due = narrower.writes >= narrower.next_look
        if own and is_due and self._mover.is_scattered and 3 * parts.held_bytes > self._dense_bytes:
            narrower.put_off()  # the wide rows would keep their pages, beside the narrow ones
        elif own is None or is_due:
            chosen = narrower.choose(rows, current, own is not None, parts.narrowings)
            if chosen is not current:
                with suppress(*((MemoryError, OSError) if own else ())):  # they fit where they are
                    narrower_rows = narrowed(rows, chosen)
                    self._narrow_to(chosen, slots)
                    own = narrower_rows
            elif parts.movable and not (narrower.proposed or self._mover.is_busy):
                self._drain_if_young()  # only now, since a single misfit must not widen them all
        assert own
        return own

    def _narrow_to(self, narrowing: Narrowing | None, slots: Slots) -> None:
        parts, chooser = self._parts, self._chooser_for(narrowing)
        engine = next(iter(parts.usable(narrowing)), None)
        engine = engine or self._new_engine(chooser.first, narrowing)
        engine.reserve(slots)
        self._mover.stop()
        self._backlog.stop = 0  # the room that was made ahead is in another part
        if parts.filled:
            parts.switch(engine)
        else:
            parts.keep_only(engine)
        for gone in self._choosers.keys() - {e.narrowing for e in parts.by_number.values()}:
            del self._choosers[gone]

    def _look_after(self, slots: Slots) -> None:
        """Should memory or the disk run out, the encoding stays as it is."""
        began, chooser, mover = clock(), self._chooser, self._mover
        with suppress(MemoryError, OSError):
            if chooser.written >= chooser.next_look and (encoding := self._choice()):
                self._use(encoding, slots)
            if self._journal.strays >= mover.due:
                self._guard.credit -= mover.work(len(slots) * self.row_type.size)
                if mover.is_scattered and mover.staying and self._is_nearly_dense():
                    self._narrow_to(None, slots)  # so that all rows can share their pages
                    self._narrower.put_off()
                elif self._is_judged_whole() and self._is_nearly_dense():
                    self._use(DENSE, slots)
                    chooser.put_off(laps=2)  # a sample said otherwise, and might again
        self._seconds += clock() - began

    def _choice(self) -> Encoding | None:
        parts, chooser, current = self._parts, self._chooser, self._parts.current
        is_scattered = self._mover.is_scattered and not self.by_env
        sample = partial(samples.latest, parts, self._journal, chooser.written // self.envs)
        chooser.is_scattered = is_scattered and current.encoding == DENSE
        if chooser.is_scattered:
            sample = partial(samples.neighbours, parts, chooser.written)
        elif is_scattered and self._mover.has_found_holes:  # the mover asks, for all rows at once
            chooser.put_off(laps=1 / 4)
            return None
        encoding = chooser.observe(current.encoding, current.tally, sample)
        return None if encoding == DENSE and is_scattered and not chooser.is_early else encoding

    def _is_judged_whole(self) -> bool:
        """Under scattered writes, dense rows would soon take every page. So the store turns dense
        not when its latest rows call for that, but when all of them together do.
        """
        is_coded = all(engine.leaves_holes for engine in self._parts.by_number.values())
        is_idle = self._mover.is_scattered and not self._mover.is_busy
        return self._chooser.adapts and is_coded and is_idle and not self.by_env

    def _is_nearly_dense(self) -> bool:
        size = max(engine.size for engine in self._parts.by_number.values())
        streams = self.envs * (4 * size + PAGE) + 4 * PAGE
        return self._held_bytes() > NEARLY_DENSE * self._journal.length * size + streams

    def _use(self, encoding: Encoding, slots: Slots) -> None:
        parts, narrowing = self._parts, self._parts.current.narrowing
        adopting = (engine for engine in parts.usable(narrowing) if engine.adopt(encoding))
        engine = next(adopting, None) or self._new_engine(encoding, narrowing)
        if engine is parts.current:
            return
        engine.reserve(slots)
        self._mover.stop()
        parts.switch(engine)
        self._drain_if_young()
        self._mover.due = 0

    def _drain_if_young(self) -> None:
        """The first few rows are moved too, or a whole lap would hold a part for their sake."""
        parts, written = self._parts, self._journal.length
        fits = parts.held_bytes + written * parts.current.size <= self._dense_bytes
        if written <= self._trial_batches * self.envs and fits:
            self._mover.drain()

    @property
    def _trial_batches(self) -> int:
        cheap = _TRIAL_BYTES // max(1, self.envs * self._parts.current.size)
        return max(EARLY_BATCHES, min(cheap, _LONGEST_TRIAL))

    def _review(self, incoming: int) -> None:
        parts = self._parts
        parts.release()
        # A part that has become far too large gives way to a new one, and is gone a lap later.
        is_settled = parts.filled == self.grid.slots and not (parts.older or self._mover.is_busy)
        if is_settled and parts.current.is_hollow:
            with suppress(MemoryError, OSError):
                parts.switch(self._new_engine(parts.current.encoding, parts.current.narrowing))
        host = self._held_bytes() - (disk := parts.disk_bytes)
        self._forecast.update(Size(parts.filled // (self.columns * self.envs), host, disk))
        self._guard.check(host, 0 if self._scratch else incoming)

    def _copy_bytes(self) -> None:
        self._backlog, self._narrower = (
            Backlog(self.row_type, self.grid.slots),
            self._narrower.copy(),
        )
        self._guard, self._forecast = Guard(), copy.copy(self._forecast)
        self._choosers = {key: copy.copy(chooser) for key, chooser in self._choosers.items()}
        if self._scratch or self.by_env:
            self._code_again()
            return
        meta, arrays = self.export()
        arrays = {name: whole(array) for name, array in arrays.items()}
        self._take_over(state.restore(meta, arrays, self.grid, self.row_type, None))

    def _code_again(self) -> None:
        """Copy all rows to new parts, as a forked process must not write to its parent's files."""
        old, scratch = self._parts, self.folder and Scratch(self.folder, self.grid.slots)
        is_alike = old.movable == old.older
        narrowing = old.current.narrowing and old.current.narrowing.copy() if is_alike else None
        chooser = self._chooser_for(narrowing)
        new = Parts(
            self._new_engine(old.current.encoding if is_alike else chooser.first, narrowing)
        )
        read = old.read_as_current if is_alike else old.read
        with self._unchanged(None):
            for block in blocks(old.filled, rows_a_piece(self.row_type.size)):
                slots = range(block.start, block.stop)
                new.write(slots, (read(as_array(slots)).ravel(), NO_BYTES, PLANAR))
        self._start_with(new)
        self._scratch = scratch

    def _held_bytes(self) -> int:
        return self._parts.held_bytes + self._journal.held_bytes

    def _out_of_memory(self, error: MemoryError, held: int) -> MemoryError:
        lead = (self.envs, self.steps) if self.by_env else (self.steps, self.envs)
        return out_of_memory(error, lead + self.shape, self._dense_bytes, held, self.cures)

    # Reading.

    def _reading(self, work: Callable[..., T], *arguments: Any) -> T:
        if self._backlog.rows is not None:
            self._lock.write(self._flush)
        self._was_read = True
        return self._lock.read(work, *arguments)

    def read_stored(self, slots: np.ndarray, paired: bool = False) -> np.ndarray:
        data = self._reading(self._read, slots if paired else slots.ravel(), 1)
        return np.ndarray(slots.shape + self.shape, self.dtype, data)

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

    def read_narrow(self, slots: np.ndarray, paired: bool) -> tuple[np.ndarray, Narrowing] | None:
        """The bytes of the rows before they are widened, if one narrowed part has them all."""

        def read() -> tuple[np.ndarray, Narrowing] | None:
            engine = self._parts.holder(slots)
            if not (engine and engine.narrowing):
                return None
            with self._unchanged(slots):
                return engine.read(slots if paired else slots.ravel()), engine.narrowing

        self.settle(slots)
        return self._reading(read)

    def _unchanged(self, slots: np.ndarray | None) -> AbstractContextManager[None]:
        return self._scratch.reading(slots) if self._scratch else nullcontext()

    def pack(
        self, slots: np.ndarray, run: int = 1, most_bytes: int | None = None
    ) -> PackedFrames | None:
        """None unless one coded part has all those rows. With `most_bytes`, that part must hold
        deltas with no second stage, and take at most so much.
        """

        def pack() -> PackedFrames | None:
            if (engine := self._parts.holder(slots, run)) is None:
                return None
            is_plain = engine.encoding.codec is Codec.DELTA and not engine.stage
            if most_bytes is not None and not (is_plain and engine.held_bytes <= most_bytes):
                return None
            with self._unchanged(slots):
                found = engine.pack(slots, run)
            return found and found._replace(narrowing=engine.narrowing)

        self.settle(slots if run == 1 else None)
        return self._reading(pack)

    @property
    def filled(self) -> int:
        self.settle()
        return -(-self._reading(lambda: self._parts.filled) // (self.columns * self.envs))

    def best_order(self, slots: np.ndarray) -> np.ndarray | slice:
        """A write that wraps around goes on from where the last one ended."""
        at = int(slots.searchsorted(self._reading(lambda: self._journal.next)))
        if 0 < at < len(slots) and slots[at] == self._journal.next:
            return np.roll(np.arange(len(slots), dtype=np.int64), -at)
        return slice(None)

    def stats(self) -> Stats:
        self.settle()
        steps = self.steps if self.by_env else self.filled
        raw = steps * self.columns * self.envs * self.row_type.size
        held, disk = self._reading(lambda: (self._held_bytes(), self._parts.disk_bytes))
        return make_stats(raw, held - disk, self._parts.peak_bytes, self._seconds, disk=disk)

    def check(self) -> None:
        self._reading(lambda: self._parts.check())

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
    def from_state(cls, meta: Json, arrays: Arrays, folder: StrPath | None = None) -> "HostStore":
        """The inverse of `export`, for every version. Nothing in the arguments is trusted."""
        folder = None if folder is None else checked_folder(folder)  # or it would pass for damage
        with state.reading(meta):
            dtype = dtype_from(meta["dtype"])
            sizes = meta["rows"], meta["envs"], meta["shape"], dtype
            store = cls(*sizes, meta["method"], meta["columns"], folder)
            try:
                parts = state.restore(meta, arrays, store.grid, store.row_type, folder)
            except MemoryError as error:
                raise MemoryError(
                    f"The observations do not fit in memory: {str(error) or 'allocation failed'}. "
                    "Load them with storage_dir=FOLDER to keep them on a disk."
                ) from None
        store._take_over(parts)
        return store

    def _take_over(self, parts: Parts) -> None:
        """Go on from parts that were restored."""
        chooser = self._chooser_for(parts.current.narrowing)
        self._start_with(parts)
        self._guard.take_as_usual(parts.held_bytes - parts.disk_bytes)
        loaded = parts.current.encoding
        chooser.written = min(parts.filled, (self._trial_batches + 1) * self.envs)
        if not chooser.allows(loaded):
            stack = DENSE.stack if chooser.first == DENSE else loaded.stack
            with suppress(MemoryError, OSError):
                self._use(chooser.first._replace(stack=stack), self.batch(0))


def _for_all(choosers: dict[Narrowing | None, Chooser], parts: Parts, runs: Runs) -> Encoding:
    chooser = choosers[parts.current.narrowing]
    sample = partial(samples.of_all_ages, parts, runs, chooser.written)
    return chooser.choose_for_all(parts.current.encoding, sample)
