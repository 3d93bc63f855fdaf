"""A store's rows as a whole: one part, which is an engine, for each encoding and narrowing.

Rows are written to the current part, and then erased from the part that had them. So a change of
encoding or of narrowing need not touch an older row.
"""

from collections import Counter

import numpy as np

from puffer_ext.codec.narrowing.base import Narrowing
from puffer_ext.codec.planes import PLANAR
from puffer_ext.engines.base import Engine, Grid, ReadOnlyEngine
from puffer_ext.engines.pieces import blocks
from puffer_ext.engines.rows import Rows
from puffer_ext.memory.region import SparseRegion
from puffer_ext.memory.slots import Slots, as_index, end_of

_MOST_UNRELEASED_BYTES, _UNRELEASED_SHARE = 1 << 20, 128


class Parts:
    _owners: SparseRegion | None  # for each slot, its part's number. None while there is one part.
    # For each part's number, the slots that it has. A Ctrl-C can leave a count too high but never
    # too low, so no part is dropped too early.
    _slots: Counter[int]

    def __init__(self, first: Engine) -> None:
        self.grid, self._total = first.grid, first.grid.slots
        self.size = first.size  # of a row that is not narrowed
        if narrowing := first.narrowing:
            self.size = first.size // narrowing.narrow.itemsize * narrowing.wide.itemsize
        self.peak_bytes = 0
        self.bytes_outside_parts = (
            0  # what the store holds outside its parts, which counts in the peak
        )
        self.filled = 0  # one more than the highest slot that has been written
        self._unreleased = 0  # bytes of the rows that were erased since the last `release`
        self.keep_only(first)

    def grow(self, grid: Grid) -> None:
        """The new slots are part 0's, like all unwritten ones, unless that part is gone."""
        added, number = range(self._total, grid.slots), 0 if 0 in self.by_number else self._number
        if self._owners and number:
            self._owners.put_rows(added, number)
        self._slots[number] += len(added)
        self.grid, self._total = grid, grid.slots
        for engine in self.by_number.values():
            engine.grid = grid

    def keep_only(self, engine: Engine) -> None:
        """Drop all other parts. That engine must have every row that is not zeros."""
        # One assignment, so that a Ctrl-C cannot leave the counts of the other parts behind.
        alone = engine, 0, {0: engine}, None, Counter({0: self._total})
        self.current, self._number, self.by_number, self._owners, self._slots = alone
        self._frozen: set[Engine] = set()

    @property
    def older(self) -> list[Engine]:
        return [engine for engine in self.by_number.values() if engine is not self.current]

    @property
    def movable(self) -> list[Engine]:
        """The older parts whose every row the current one would take."""
        own = self.current.narrowing
        return [engine for engine in self.older if own is None or own.covers(engine.narrowing)]

    @property
    def unmovable(self) -> list[Engine]:
        """The other older parts."""
        movable = self.movable
        return [engine for engine in self.older if engine not in movable]

    @property
    def narrowings(self) -> list[Narrowing]:
        return [*{part.narrowing: 0 for part in self.by_number.values() if part.narrowing}]

    @property
    def held_bytes(self) -> int:
        if self._owners is None and self.current.narrowing is None:
            return self.current.held_bytes
        holders = [self._owners, *self.by_number.values(), *self.narrowings]
        return sum(holder.held_bytes for holder in holders if holder)

    @property
    def disk_bytes(self) -> int:
        return sum(engine.disk_bytes for engine in self.by_number.values())

    def release(self) -> None:
        """Give free memory back to the system."""
        self.peak_bytes = max(self.peak_bytes, self.held_bytes + self.bytes_outside_parts)
        self._unreleased = 0
        for engine in self.by_number.values():
            engine.release(draining=engine is not self.current)

    def usable(self, narrowing: Narrowing | None) -> list[Engine]:
        """The parts that could take more rows with that narrowing, the current one first."""
        older = (e for e in reversed(self.older) if not (e.is_hollow or e in self._frozen))
        older = (engine for engine in older if not isinstance(engine, ReadOnlyEngine))
        return [engine for engine in (self.current, *older) if engine.narrowing is narrowing]

    def switch(self, engine: Engine) -> None:
        """Make a part, new or not, the one that rows go to."""
        self._number, self.current = self._register(engine), engine
        self._drop_empty_parts()

    def replace_current(self, engine: Engine) -> None:
        """Replace the current part with an engine that has the same rows."""
        self.peak_bytes = max(self.peak_bytes, self.held_bytes + engine.held_bytes)
        self.by_number[self._number] = self.current = engine

    def _register(self, engine: Engine) -> int:
        numbers = {known: number for number, known in self.by_number.items()}
        number = numbers.get(engine, min({*range(1, len(numbers) + 2)} - {*self.by_number}))
        self._owners = self._owners or SparseRegion(np.uint8)
        self._owners.reserve(self.filled)
        self.by_number[number] = engine
        return number

    def give(self, engine: Engine, slots: Slots) -> None:
        """Hand those slots to an engine that already has their rows, as a constant one does."""
        self.filled = max(self.filled, end_of(slots))
        self.take_over(slots, self._register(engine))

    def freeze(self, engine: Engine) -> None:
        """Never change that part's bytes again, as a forked process may read them."""
        self._frozen.add(engine)

    def reserve(self, slots: Slots) -> None:
        if self._owners:
            self._owners.prepare(slots)
        self.current.reserve(slots)

    def write(self, slots: Slots, rows: Rows, are_old: bool = False) -> None:
        """Rows that have the current part's narrowing."""
        if self._owners:
            self._owners.prepare(slots)
        if self.filled < self._total:  # first, so that a Ctrl-C leaves no row beyond it
            self.filled = max(self.filled, end_of(slots))
        self.current.write(slots, rows, are_old)
        if self._owners:
            self.take_over(slots)

    def take_over(self, slots: Slots, taker: int | None = None) -> None:
        """Hand those slots to the current part, or to part number `taker`, which has their rows."""
        if (owners := self._owners) is None:
            return
        taker = self._number if taker is None else taker
        owners.claim(slots)
        old = owners.array[as_index(slots)].tobytes()
        if not (gained := len(old) - old.count(taker)):
            return
        self._slots[taker] += gained
        owners.array[as_index(slots)] = taker
        if not self.grid.by_env:  # an earlier rollout is freed whole
            self._unreleased += gained * self.size
        most = min(_MOST_UNRELEASED_BYTES, self._total * self.size // _UNRELEASED_SHARE)
        is_due = self._unreleased > most
        for number, engine in self.by_number.items():
            if number != taker and (lost := old.count(number)):
                self._slots[number] -= lost
                is_due = is_due or not self._slots[number]
                if engine not in self._frozen:
                    engine.erase(slots)
        if is_due:
            self.release()
            self._drop_empty_parts()

    def holds(self, engine: Engine, slots: np.ndarray) -> np.ndarray:
        """Which of those slots are that part's."""
        if self._owners is None:
            return np.full(slots.shape, engine is self.current)
        numbers = [number for number, known in self.by_number.items() if known is engine]
        return self._owners.take(slots) == (numbers[0] if numbers else -1)

    def holder(self, slots: np.ndarray, run: int = 1) -> Engine | None:
        """The part that has all of those rows, if one does."""
        if self._owners is None or not slots.size:
            return self.current
        numbers = self._owners.take(self.grid.spread(slots, run)).tobytes()
        return self.by_number[numbers[0]] if numbers.count(numbers[0]) == len(numbers) else None

    def read(self, slots: np.ndarray, run: int = 1) -> np.ndarray:
        """As `Engine.read_wide`."""
        if self._owners is None or not slots.size:
            return self.current.read_wide(slots, run)
        every = slots if run == 1 else self.grid.spread(slots, run)
        numbers = self._owners.take(every)
        found = numbers.tobytes()
        # The part with the most of these rows reads all the slots. Those that it lacks are blank
        # there, which is quick, and the other parts then fill them in.
        main, *others = sorted(filter(found.count, self.by_number), key=found.count, reverse=True)
        out = self.by_number[main].read_wide(slots, run)
        for number in others:
            places = np.flatnonzero(numbers == number)
            own = every.ravel()[places]
            is_paired = every.ndim == 2 and not len(own) % 2
            out[places] = self.by_number[number].read_wide(own.reshape(2, -1) if is_paired else own)
        return out

    def read_as_current(self, slots: np.ndarray) -> np.ndarray:
        """The rows under the current part's narrowing. Those of an unmovable part are zeros."""
        narrowing = self.current.narrowing
        if narrowing is None:
            return self.read(slots)
        out = self.current.read(slots)
        for engine in self.older:
            if not (places := self.holds(engine, slots)).any():
                continue
            if engine.narrowing is narrowing:
                out[places] = engine.read(slots[places])
            elif narrowing.covers(engine.narrowing):
                rows = narrowing.narrowed(engine.read_wide(slots[places]).ravel(), PLANAR)
                assert rows is not None, "a narrowing does not cover what it says"
                out[places] = rows.reshape(-1, out.shape[1])
            else:
                out[places] = 0
        return out

    def owners(self) -> np.ndarray:
        """The number of each filled slot's part, until the next write."""
        if self._owners is None:
            return np.broadcast_to(np.uint8(0), self.filled)
        return self._owners.array[: self.filled]

    @classmethod
    def of(cls, engines: list[Engine], owners: np.ndarray, run: int) -> "Parts":
        """Loaded parts, of which the last is the current one. `owners` is as for `Owned`."""
        parts = cls(engines[-1])  # as number 0, so that it has the slots that were never written
        parts.filled = len(owners) * run
        if len(engines) > 1:
            parts.by_number |= dict(enumerate(engines[:-1], 1))
            parts._owners = SparseRegion(np.uint8)
            for block in blocks(len(owners)):
                numbers = ((owners[block] + 1) % len(engines)).repeat(run)
                parts._owners.put_rows(range(block.start * run, block.stop * run), numbers)
                parts._slots.update(dict(enumerate(np.bincount(numbers).tolist())))
            parts._slots[0] -= parts.filled
            parts.switch(engines[-1])
        return parts

    def check(self) -> None:
        for engine in self.by_number.values():
            engine.check()
        if self._owners:
            numbers = np.unique(self._owners.array[: self._owners.top])
            assert {*numbers.tolist()} <= self.by_number.keys(), "a slot has no part"

    def _drop_empty_parts(self) -> None:
        self.by_number = {
            number: engine
            for number, engine in self.by_number.items()
            if self._slots[number] or number == self._number
        }
        self._frozen &= {*self.by_number.values()}
        if len(self.by_number) == 1:
            self.keep_only(self.current)
