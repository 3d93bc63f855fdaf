"""When a store chooses another encoding, narrows its numbers, and moves its rows.

The store calls `before_write` while `is_due`, and passes each write through `admit`. Either may
make another part the current one. Neither takes a lock, as the store holds its own.

| What changes | When |
|---|---|
| the codec, stage or stack | the chooser's look is due, and it names another |
| the narrowing | a write does not fit it, or the narrower's look is due and finds a narrower one, |
| | or scattered rows in several narrowings take nearly their dense size |
| where rows lie | a young store has changed its encoding, a crowded one has been narrowed, or |
| | writes out of order have left holes |
"""

import copy
from contextlib import suppress
from functools import partial
from pathlib import Path

from puffer_ext.auto import policy
from puffer_ext.auto.chooser import EARLY_BATCHES, Chooser
from puffer_ext.auto.narrower import Narrower
from puffer_ext.codec import Method
from puffer_ext.codec.narrowing.base import Narrowing
from puffer_ext.codec.planes import PLANAR
from puffer_ext.engines import compiling
from puffer_ext.engines.base import Engine, Grid
from puffer_ext.engines.encoding import DENSE, Encoding
from puffer_ext.engines.framing import is_image
from puffer_ext.engines.registry import new_engine
from puffer_ext.engines.rows import Rows, RowType, as_matrix, narrowed
from puffer_ext.engines.stacks import FLAT
from puffer_ext.memory.mappings import PAGE
from puffer_ext.memory.slots import Slots
from puffer_ext.store import samples
from puffer_ext.store.journal import Journal, Runs
from puffer_ext.store.mover import NEARLY_DENSE, Mover
from puffer_ext.store.parts import Parts

# A store with so few batches or bytes is young: it moves all its rows when it finds a better way.
_MOST_YOUNG_BATCHES, _MOST_YOUNG_BYTES = 512, 1 << 23

Choosers = dict[Narrowing | None, Chooser]  # each measures the rows of its own narrowing


class Upkeep:
    def __init__(
        self,
        grid: Grid,
        row: RowType,
        method: Method,
        folder: Path | None,
        start: Parts | Encoding | None = None,
    ) -> None:
        """`start` is the parts of a loaded store, or the encoding of an empty one."""
        self._grid, self._row, self._method, self._folder = grid, row, method, folder
        self._new_engine = partial(new_engine, grid, row, folder=folder)
        self._narrower = Narrower(row, grid.slots, method.name != "none")
        self._choosers: Choosers = {}
        if not isinstance(start, Parts):
            start = Parts(self._new_engine(start or self._chooser_for(None).first))
        self.parts = start
        self._start_journal(start.filled)
        self._chooser_for(start.current.narrowing)

    def _start_journal(self, loaded_slots: int) -> None:
        journal = Journal(self._grid, loaded_slots)
        choose_for_all = partial(_choose_for_all, self._choosers)  # a method would make a cycle
        self.journal, self.mover = (
            journal,
            Mover(self.parts, journal, self._new_engine, choose_for_all),
        )

    @property
    def chooser(self) -> Chooser:
        return self._choosers[self.parts.current.narrowing]

    def _chooser_for(self, narrowing: Narrowing | None) -> Chooser:
        if narrowing not in self._choosers:
            row = self._row.under(narrowing)
            codecs = policy.sampled_codecs(self._method, self._grid, row)
            chooser = Chooser(self._grid, row, codecs, self._method.stage, narrowing)
            self._choosers[narrowing] = chooser
            compiling.expect(codecs, is_image(row, FLAT), is_colour=3 in row.shape)
        return self._choosers[narrowing]

    @property
    def held_bytes(self) -> int:
        return self.parts.held_bytes + self.journal.held_bytes

    @property
    def _dense_bytes(self) -> int:
        return self._grid.slots * self._row.size

    @property
    def _written_rows(self) -> int:
        """At least the number of slots that have a row."""
        return self.parts.filled if self.journal.is_partial else self.journal.length

    def follow(self, earlier: "Upkeep") -> None:
        """Go on with the schedule of the last rollout's store, and not from the first look."""
        self._narrower = earlier._narrower.copy()
        chooser = copy.copy(earlier.chooser)
        chooser.first = chooser.first.under(self.parts.current.narrowing)
        self._choosers[self.parts.current.narrowing] = chooser

    def grow(self, grid: Grid) -> None:
        """The store has more steps, and so may now be worth coding or a table."""
        parts, was_moving, was_narrowing = self.parts, self.mover.is_busy, self.mover.is_narrowing
        parts.grow(grid)
        self._grid, self._new_engine = (
            grid,
            partial(new_engine, grid, self._row, folder=self._folder),
        )
        self._narrower.grow(grid.slots)
        for narrowing, chooser in [*self._choosers.items()]:
            codecs = policy.sampled_codecs(self._method, grid, self._row.under(narrowing))
            if not chooser.grow(grid, codecs):
                del self._choosers[narrowing]
                self._chooser_for(narrowing)
        self._start_journal(0)
        self.journal.note(range(parts.filled))  # anew, as the old runs wrap at the old size
        if was_narrowing:
            self.mover.narrow_older_rows()
        elif was_moving and parts.movable:
            self._drain_if_young()

    def review_loaded(self) -> None:
        """Count the loaded rows as written, and leave an encoding that the method lacks."""
        chooser, loaded = self.chooser, self.parts.current.encoding
        chooser.written = min(self.parts.filled, (self._young_batches + 1) * self._grid.envs)
        if not chooser.allows(loaded):
            stack = FLAT if chooser.first.is_dense else loaded.stack
            with suppress(MemoryError, OSError):
                self._use(chooser.first._replace(stack=stack), range(self._grid.envs))

    # The narrowing.

    def admit(self, slots: Slots, rows: Rows) -> Rows:
        """Note a write, and return its rows as the current part takes them afterwards."""
        narrower = self._narrower
        if narrower.note_write(len(slots)):
            narrower.glance(self._evidence(slots, rows))
        is_due = narrower.writes >= narrower.next_look
        if is_due or self.parts.current.narrowing:
            rows = self._narrowed(slots, rows, is_due)
        self.journal.note(slots)
        self._choosers[self.parts.current.narrowing].written += len(slots)
        return rows

    def _narrowed(self, slots: Slots, rows: Rows, is_due: bool) -> Rows:
        parts, narrower, current = self.parts, self._narrower, self.parts.current.narrowing
        as_current = narrowed(rows, current)  # None if they do not fit
        if as_current and not is_due:
            return as_current
        must_move_rows = as_current is not None and self._is_crowded
        evidence = self._evidence(slots, rows) if as_current else rows
        chosen = narrower.choose(evidence, current, as_current is not None, parts.narrowings)
        if chosen is current:
            # A young store moves its rows to a new narrowing only once a look has confirmed that.
            # Else one write that did not fit would widen them all.
            if parts.movable and not (narrower.proposed or self.mover.is_busy):
                self._drain_if_young()
            assert as_current
            return as_current
        try:
            as_chosen = narrowed(rows, chosen)
            self._narrow_to(chosen, slots)
        except (MemoryError, OSError):
            if as_current is None:
                raise
            narrower.put_off()
            return as_current  # the new part would only have saved memory
        if must_move_rows:
            self.mover.narrow_older_rows()
        assert as_chosen
        return as_chosen

    @property
    def _is_crowded(self) -> bool:
        """Scattered writes free no page of the wide rows. So where those take much, a narrower part
        would only add to them, unless the wide rows fit it too and are moved there.
        """
        return self.mover.is_scattered and 3 * self.parts.held_bytes > self._dense_bytes

    def _evidence(self, slots: Slots, rows: Rows) -> Rows:
        """What a narrower narrowing has to fit: this write, and if crowded some stored rows too."""
        if not self._is_crowded:
            return rows
        stored = samples.anywhere(self.parts, self._narrower.writes)
        return stored.ravel(), as_matrix(rows, len(slots)).ravel(), PLANAR

    def _narrow_to(self, narrowing: Narrowing | None, slots: Slots) -> None:
        parts, chooser = self.parts, self._chooser_for(narrowing)
        engine = next(iter(parts.usable(narrowing)), None) or self._new_engine(chooser.first)
        self._switch_to(engine, slots)
        for unused in self._choosers.keys() - {part.narrowing for part in parts.by_number.values()}:
            del self._choosers[unused]

    def _switch_to(self, engine: Engine, slots: Slots) -> None:
        engine.reserve(slots)  # first, so that running out of room changes nothing
        self.mover.stop()
        if self.parts.filled:
            self.parts.switch(engine)
        else:
            self.parts.keep_only(engine)

    # The codec, and moving rows.

    @property
    def is_due(self) -> bool:
        return self.rows_until_look <= 0 or self.journal.possible_holes >= self.mover.due

    @property
    def rows_until_look(self) -> int:
        chooser = self._choosers[self.parts.current.narrowing]
        return chooser.next_look - chooser.written

    def before_write(self, slots: Slots) -> int:
        """Returns the bytes that were moved. If memory or the disk runs out, nothing changes."""
        mover, moved = self.mover, 0
        with suppress(MemoryError, OSError):
            if self.rows_until_look <= 0 and (encoding := self._choice()):
                self._use(encoding, slots)
            if self.journal.possible_holes >= mover.due:
                moved = mover.work(len(slots) * self._row.size)
                if mover.is_scattered and not mover.is_narrowing and self._is_nearly_dense():
                    self._widen_or_turn_dense(slots)
        return moved

    def _choice(self) -> Encoding | None:
        parts, chooser, current = self.parts, self.chooser, self.parts.current
        is_scattered = self.mover.is_scattered
        sample = partial(samples.latest, parts, self.journal, chooser.written // self._grid.envs)
        chooser.is_scattered = is_scattered and current.encoding.is_dense
        if chooser.is_scattered:
            sample = partial(samples.neighbours, parts, chooser.written)
        elif is_scattered and self.mover.has_found_holes:
            # The mover chooses when it closes the holes, and then for all rows at once.
            chooser.put_off(laps=1 / 4)
            return None
        encoding = chooser.observe(current.encoding, current.tally, sample)
        if encoding and encoding.is_dense and is_scattered and not chooser.is_early:
            return None  # `_widen_or_turn_dense` decides that
        return encoding

    def _is_nearly_dense(self) -> bool:
        size = max(engine.size for engine in self.parts.by_number.values())
        overhead = self._grid.envs * (4 * size + PAGE) + 4 * PAGE
        return self.held_bytes > NEARLY_DENSE * self._written_rows * size + overhead

    def _widen_or_turn_dense(self, slots: Slots) -> None:
        """Scattered writes to a dense part soon touch every page. So a scattered store turns dense
        when all its rows together save little, and never for the sake of its latest rows.
        """
        parts, chooser = self.parts, self.chooser
        if parts.unmovable:
            self._narrow_to(None, slots)  # only rows of one narrowing can share their pages
            self._narrower.put_off()
            return
        is_coded = all(engine.leaves_holes for engine in parts.by_number.values())
        if chooser.adapts and is_coded and not self.mover.is_busy:
            self._use(DENSE.under(parts.current.narrowing), slots)
            # The last sample wrongly favoured coding, so wait two laps before trusting another.
            chooser.put_off(laps=2)

    def _use(self, encoding: Encoding, slots: Slots) -> None:
        adopting = (part for part in self.parts.usable(encoding.narrowing) if part.adopt(encoding))
        engine = next(adopting, None) or self._new_engine(encoding)
        if engine is not self.parts.current:
            self._switch_to(engine, slots)
            self._drain_if_young()
            self.mover.due = 0

    def _drain_if_young(self) -> None:
        """Move a young store's rows to the current part, or their old one would stay for a lap."""
        parts, written = self.parts, self._written_rows
        fits = parts.held_bytes + written * parts.current.size <= self._dense_bytes
        if written <= self._young_batches * self._grid.envs and fits:
            self.mover.drain()

    @property
    def _young_batches(self) -> int:
        batches = _MOST_YOUNG_BYTES // max(1, self._grid.envs * self.parts.current.size)
        return max(EARLY_BATCHES, min(batches, _MOST_YOUNG_BATCHES))

    def release(self) -> None:
        """Give free memory back. A part whose tables have become far too large for its rows gives
        way to a new one, and is gone a lap later.
        """
        parts = self.parts
        parts.bytes_outside_parts = self.journal.held_bytes
        parts.release()
        is_settled = parts.filled == self._grid.slots and not (parts.older or self.mover.is_busy)
        if is_settled and parts.current.is_hollow:
            with suppress(MemoryError, OSError):
                parts.switch(self._new_engine(parts.current.encoding))


def _choose_for_all(choosers: Choosers, parts: Parts, runs: Runs) -> Encoding:
    chooser = choosers[parts.current.narrowing]
    sample = partial(samples.of_all_ages, parts, runs, chooser.written)
    return chooser.choose_for_all(parts.current.encoding, sample)
