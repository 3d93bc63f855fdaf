"""A ring's storage as a whole: one part for each encoding that some of its rows are in.

A batch is the `envs` slots of one row and column. Whole batches are written to the current part,
and then erased from the part that had them, so a change of encoding never touches an older row.
"""

from collections import Counter

import numpy as np

from puffer_ext.codec import Packed
from puffer_ext.store.dense import DenseRows
from puffer_ext.store.memory.region import Region
from puffer_ext.store.pieces import blocks
from puffer_ext.store.pool.pool import FramePool
from puffer_ext.store.protocol import Slots, consecutive, slots_of
from puffer_ext.store.ring.coded import CodedFrames

Part = CodedFrames | FramePool | DenseRows


class Parts:
    """The `Storage` that sends each slot to the part that owns its batch."""

    def __init__(self, envs: int, first: Part) -> None:
        self._envs = envs
        self.current = first
        self.by_number = {0: first}
        self.filled = 0  # one more than the highest batch that has been written
        self._number = 0  # the current part's
        # While there are several parts: the number of each filled batch's, and how many each has.
        # A Ctrl-C can leave a count too high but never too low, so no part is dropped too early.
        self._owners: Region | None = None
        self._batches: Counter[int] = Counter()

    @property
    def held_bytes(self) -> int:
        index = self.filled if self._owners else 0
        return index + sum(part.held_bytes for part in self.by_number.values())

    @property
    def disk_bytes(self) -> int:
        return sum(part.disk_bytes for part in self.by_number.values())

    def owners(self) -> np.ndarray:
        """The number of each filled batch's part, until the next write."""
        if self._owners is None:
            return np.broadcast_to(np.uint8(self._number), self.filled)
        return self._owners.array[: self.filled]

    def switch(self, part: Part) -> None:
        """Make a part, new or not, the one that whole batches go to."""
        numbers = {id(known): number for number, known in self.by_number.items()}
        number = numbers.get(id(part), min({*range(len(numbers) + 1)} - {*self.by_number}))
        if self._owners is None:
            self._batches = Counter({self._number: self.filled})
            self._keep_owners(self.owners())
        self.by_number[number] = part
        self._number, self.current = number, part
        self._drop_empty_parts()

    def adopt(self, parts: list[Part], owners: np.ndarray) -> None:
        """Take loaded parts, of which the last is the current one."""
        self.by_number, self.filled = dict(enumerate(parts)), len(owners)
        if len(parts) > 1:
            self._keep_owners(owners)
            for block in blocks(len(owners)):
                self._batches.update(dict(enumerate(np.bincount(owners[block]).tolist())))
            self.switch(parts[-1])

    def _keep_owners(self, owners: np.ndarray) -> None:
        region = Region(np.uint8)
        region.reserve(len(owners) + 1)
        region.array[: len(owners)] = owners
        self._owners = region

    def write(self, slots: Slots, rows: np.ndarray) -> None:
        envs = self._envs
        for run, part in consecutive(slots, rows):
            if not (run.start % envs or run.stop % envs):
                self.current.write(run, part)
                self.take_over(run.start // envs, run.stop // envs)
                continue
            self._fill_up_to(-(-run.stop // envs))
            for piece in self._by_batch(run):
                own = part[piece.start - run.start : piece.stop - run.start]
                self._owner_of(piece.start).write(piece, own)

    def take_over(self, first: int, stop: int) -> None:
        """Note that those batches have just been written to the current part."""
        if self._owners is None:
            if stop > self.filled:
                self.filled = stop
            return
        self._fill_up_to(stop)
        owners = self._owners.array
        for batch, old in enumerate(owners[first:stop].tolist(), first):
            if old != self._number:
                self._batches[self._number] += 1
                owners[batch] = self._number
                self._batches[old] -= 1
                self.by_number[old].erase(range(batch * self._envs, (batch + 1) * self._envs))
                if not self._batches[old]:
                    self._drop_empty_parts()

    def erase(self, slots: range) -> None:
        for piece in self._by_batch(slots):
            self._owner_of(piece.start).erase(piece)

    def read(self, ids: np.ndarray, run: int = 1) -> np.ndarray:
        if (part := self.holder(ids, run)) is not None:
            return part.read(ids, run)
        # The part that has the most reads them all: slots that it lacks are blank, and so quick.
        slots = slots_of(ids, run).ravel()
        numbers = self._numbers_of(slots)
        counts = np.bincount(numbers)
        main = int(counts.argmax())
        out = self.by_number[main].read(ids, run)
        for number in {*np.flatnonzero(counts).tolist()} - {main}:
            own = numbers == number
            out[own] = self.by_number[number].read(slots[own])
        return out

    def pack(self, ids: np.ndarray, run: int = 1) -> Packed | None:
        part = self.holder(ids, run)
        return None if part is None else part.pack(ids, run)

    def holder(self, ids: np.ndarray, run: int = 1) -> Part | None:
        """The part that has all of those slots, if one does."""
        if self._owners is None or not ids.size:
            return self.current
        numbers = self._numbers_of(slots_of(ids, run).ravel())
        return self.by_number[numbers.item(0)] if (numbers == numbers[0]).all() else None

    def check(self) -> None:
        for part in self.by_number.values():
            part.check()
        assert {*self.owners().tolist()} <= self.by_number.keys(), "a batch has no part"

    def _numbers_of(self, slots: np.ndarray) -> np.ndarray:
        assert self._owners is not None
        batches = slots // self._envs
        owners = self._owners.array.take(batches, mode="clip")
        return np.where(batches < self.filled, owners, self._number)

    def _owner_of(self, slot: int) -> Part:
        return self.holder(np.array([slot], np.int64)) or self.current

    def _by_batch(self, slots: range) -> list[range]:
        starts = range(slots.start - slots.start % self._envs, slots.stop, self._envs)
        return [range(max(at, slots.start), min(at + self._envs, slots.stop)) for at in starts]

    def _fill_up_to(self, stop: int) -> None:
        if self._owners and stop > self.filled:
            self._owners.reserve(stop)
            self._batches[self._number] += stop - self.filled
            self._owners.array[self.filled : stop] = self._number
        self.filled = max(self.filled, stop)

    def _drop_empty_parts(self) -> None:
        self.by_number = {
            number: part
            for number, part in self.by_number.items()
            if self._batches[number] or number == self._number
        }
        if len(self.by_number) == 1:
            self._owners = None
