"""A store's rows as a whole: one part, which is an engine, for each encoding that some are in.

Rows are written to the current part, and then erased from the part that had them. So a change of
encoding need not touch an older row.
"""

from collections import Counter

import numpy as np

from puffer_ext.engines.base import Engine
from puffer_ext.engines.encoding import Encoding
from puffer_ext.engines.pieces import blocks
from puffer_ext.engines.rows import Rows
from puffer_ext.memory.region import SparseRegion
from puffer_ext.memory.slots import Slots, as_index, end_of

_MOST_UNRELEASED_BYTES, _UNRELEASED_SHARE = 1 << 20, 128


class Parts:
    def __init__(self, first: Engine) -> None:
        self.grid, self.size, self._total = first.grid, first.size, first.grid.slots
        self.peak_bytes = 0
        self.filled = 0  # one more than the highest slot that has been written
        self._unreleased = 0  # bytes of the rows that were erased
        self.keep_only(first)

    def keep_only(self, engine: Engine) -> None:
        """Every row that is not zeros must be in it."""
        # While there are several parts: the number of each slot's, and how many slots each has.
        # A Ctrl-C can leave a count too high but never too low, so no part is dropped too early.
        self.current, self._number, self.by_number, self._owners = engine, 0, {0: engine}, None
        self._slots = Counter({0: self._total})
        self._frozen: set[Engine] = set()

    _owners: SparseRegion | None

    @property
    def older(self) -> list[Engine]:
        return [engine for engine in self.by_number.values() if engine is not self.current]

    @property
    def held_bytes(self) -> int:
        if self._owners is None:
            return self.current.held_bytes
        return self._owners.held_bytes + sum(part.held_bytes for part in self.by_number.values())

    @property
    def disk_bytes(self) -> int:
        return sum(engine.disk_bytes for engine in self.by_number.values())

    def release(self) -> None:
        """Give free memory back to the system."""
        self.peak_bytes, self._unreleased = max(self.peak_bytes, self.held_bytes), 0
        for engine in self.by_number.values():
            engine.release(draining=engine is not self.current)

    def adopting(self, encoding: Encoding) -> Engine | None:
        """A part that will code its next rows in that way, if one can."""
        usable = (e for e in self.older if not (e.is_hollow or e in self._frozen))
        return next((engine for engine in (self.current, *usable) if engine.adopt(encoding)), None)

    def switch(self, engine: Engine) -> None:
        """Make a part, new or not, the one that rows go to."""
        numbers = {known: number for number, known in self.by_number.items()}
        number = numbers.get(engine, min({*range(1, len(numbers) + 2)} - {*self.by_number}))
        self._owners = self._owners or SparseRegion(np.uint8)
        self.by_number[number] = engine
        self._number, self.current = number, engine
        self._drop_empty_parts()

    def freeze(self, engine: Engine) -> None:
        """Never change that part's bytes again, as a forked process may read them."""
        self._frozen.add(engine)

    def reserve(self, slots: Slots) -> None:
        if self._owners:
            self._owners.prepare(slots)
        self.current.reserve(slots)

    def write(self, slots: Slots, rows: Rows, aside: bool = False) -> None:
        if self._owners:
            self._owners.prepare(slots)
        self.current.write(slots, rows, aside)
        if self.filled < self._total:
            self.filled = max(self.filled, end_of(slots))
        if self._owners:
            self.take_over(slots)

    def take_over(self, slots: Slots) -> None:
        """Make those slots the current part's, which has their rows."""
        if (owners := self._owners) is None:
            return
        owners.claim(slots)
        old = owners.array[as_index(slots)].tobytes()
        if not (gained := len(old) - old.count(self._number)):
            return
        self._slots[self._number] += gained
        owners.array[as_index(slots)] = self._number
        self._unreleased += gained * self.size
        most = min(_MOST_UNRELEASED_BYTES, self._total * self.size // _UNRELEASED_SHARE)
        is_due = self._unreleased > most
        for number, engine in self.by_number.items():
            if number != self._number and (lost := old.count(number)):
                self._slots[number] -= lost
                is_due |= not self._slots[number]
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
        """As `Engine.read`."""
        if self._owners is None or not slots.size:
            return self.current.read(slots, run)
        every = slots if run == 1 else self.grid.spread(slots, run)
        numbers = self._owners.take(every)
        found = numbers.tobytes()
        # The part that has the most reads them all: slots that it lacks are blank, and so quick.
        main, *others = sorted(filter(found.count, self.by_number), key=found.count, reverse=True)
        out = self.by_number[main].read(slots, run)
        for number in others:
            places = np.flatnonzero(numbers == number)
            own = every.ravel()[places]
            is_paired = every.ndim == 2 and not len(own) % 2
            out[places] = self.by_number[number].read(own.reshape(2, -1) if is_paired else own)
        return out

    def batch_owners(self) -> np.ndarray:
        """(filled batches, envs): the number of each slot's part, until the next write."""
        shape = -(-self.filled // self.grid.envs), self.grid.envs
        if self._owners is None:
            return np.broadcast_to(np.uint8(0), shape)
        return self._owners.array[: shape[0] * shape[1]].reshape(shape)

    def split_batches(self) -> np.ndarray:
        """Those whose slots are in several parts. It must come before `batch_owners`."""
        found = [np.empty(0, np.int64)]
        if self._owners:
            self._owners.reserve(self.filled + self.grid.envs)
            owners = self.batch_owners()
            for block in blocks(len(owners)):
                differs = (owners[block] != owners[block, :1]).any(axis=1)
                found.append(np.flatnonzero(differs) + block.start)
        return np.concatenate(found)

    @classmethod
    def of(cls, engines: list[Engine], owners: np.ndarray) -> "Parts":
        """Loaded parts, of which the last is the current one. `owners` has each batch's."""
        parts, envs = cls(engines[0]), engines[0].grid.envs
        parts.filled = len(owners) * envs
        if len(engines) > 1:
            parts.by_number, parts._owners = dict(enumerate(engines)), SparseRegion(np.uint8)
            for block in blocks(len(owners)):
                numbers = owners[block].repeat(envs)
                parts._owners.put_rows(range(block.start * envs, block.stop * envs), numbers)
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
