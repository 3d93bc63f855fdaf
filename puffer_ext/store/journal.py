"""The order in which a store's slots were written, so that rows can be moved in that order.

It is a list of runs of consecutive slots, which go on from the last slot to the first. Laps that
are written in order are thus one run, and cost nothing. It lists every slot that an engine which
leaves holes has a row in.
"""

from array import array
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager

import numpy as np

from puffer_ext.engines.base import Grid
from puffer_ext.engines.pieces import blocks
from puffer_ext.memory.region import SparseRegion
from puffer_ext.memory.slots import Slots, as_array, last_of_each

_STRAY_BATCHES = 128  # a run leaves holes only near its ends, however long it is
_KEPT_RUNS = 256  # to find a sample in
_LISTED, _REWRITTEN = 1, 2
_SLOT_WORK = 32  # listing one takes as long as moving that many bytes


class Runs:
    """Slots in the order of (runs, 2) numbers: each run's first slot, and its length."""

    def __init__(self, table: np.ndarray, total: int) -> None:
        self._ends, self._total = np.cumsum(table[:, 1], dtype=np.int64), total
        self._offsets = table[:, 0] + (table[:, 1] - self._ends)

    def __len__(self) -> int:
        return self._ends.item(-1)

    def slots(self, start: int, stop: int) -> np.ndarray:
        places = np.arange(start, stop, dtype=np.int64)
        return (self._offsets[self._ends.searchsorted(places, "right")] + places) % self._total


class Journal:
    def __init__(self, grid: Grid, filled: int = 0) -> None:
        """The `filled` slots of a loaded store are taken to have been written in order."""
        self._total, self._envs = grid.slots, grid.envs
        self._closed = array("I" if grid.slots < 1 << 32 else "q", [0, filled] if filled else [])
        self._closed_slots = filled
        self.next = self._count = 0  # the open run: the slot after it, and its length
        self._is_partial = False
        self._marks: SparseRegion | None = None
        self.jumps = 0  # since a whole lap was last written in order
        # Slots that may have left a hole: those that were written out of order, and those that
        # were written twice in a row. The mover resets both.
        self.possible_holes = self.rewrites = 0

    @property
    def held_bytes(self) -> int:
        marks = self._marks.held_bytes if self._marks else 0
        return len(self._closed) * self._closed.itemsize + marks

    @property
    def length(self) -> int:
        """At least as many as the slots that it lists."""
        return min(self._total, self._closed_slots + self._count)

    def note(self, slots: Slots) -> None:
        """Call this before the write, so that a Ctrl-C leaves no written slot out."""
        if self._marks:
            self._marks.put_rows(slots, self._marks.take(as_array(slots)) | _REWRITTEN)
        if not isinstance(slots, range):
            self._note_array(slots)
        elif slots.start == self.next:
            self._extend(len(slots))
        elif slots.stop % self._total == self.next and len(slots) <= self._count:
            self.rewrites += len(slots)
            self.possible_holes += len(slots)
        else:
            self._jump_to(slots.start)
            self._extend(len(slots))

    def _note_array(self, slots: np.ndarray) -> None:
        runs = self._runs_of(slots)
        if len(runs) and runs[0, 0] == self.next:
            self._extend(runs.item(0, 1))
            runs = runs[1:]
        if len(runs):
            self._jump_to(runs.item(-1, 0))
            self._closed.frombytes(runs[:-1].tobytes())
            self._closed_slots += int(runs[:-1, 1].sum())
            self.possible_holes += int(np.minimum(runs[:-1, 1], _STRAY_BATCHES * self._envs).sum())
            self.jumps += len(runs) - 1
            self._extend(runs.item(-1, 1))

    def _extend(self, count: int) -> None:
        self.next, self._count = (self.next + count) % self._total, self._count + count
        if self._count >= self._total and (self._closed_slots or self.jumps):
            self._closed, self._closed_slots = array(self._closed.typecode), 0
            self.jumps, self._is_partial = 0, False

    def _jump_to(self, slot: int) -> None:
        if self._count:
            first, count = self.open_run
            self._closed.extend((first, count))
            self._closed_slots += count
            self.possible_holes += min(count, _STRAY_BATCHES * self._envs)
            self.jumps += 1
        self._count, self.next = 0, slot

    @property
    def open_run(self) -> tuple[int, int]:
        count = min(self._count, self._total)
        return (self.next - count) % self._total, count

    def runs(self, most: int | None = None) -> Runs:
        """The last `most` closed ones, or all, and then the open one."""
        closed = np.array(self._closed[-2 * most :] if most else self._closed, np.int64)
        return Runs(np.append(closed, self.open_run).reshape(-1, 2), self._total)

    def _runs_of(self, slots: np.ndarray) -> np.ndarray:
        follows = np.diff(slots) % self._total == 1
        starts = np.flatnonzero(np.append(len(slots) > 0, ~follows))
        runs = np.column_stack([slots[starts], np.diff(starts, append=len(slots))])
        return runs.astype(self._closed.typecode)

    def forget(self) -> None:
        """Keep only the last runs, while no engine leaves holes."""
        if len(self._closed) > 4 * _KEPT_RUNS:
            self._is_partial = True
            self._replace_closed(len(self._closed) - 2 * _KEPT_RUNS, [])

    def list_all(self, filled: int) -> None:
        """Make up for what it forgot, before those rows go to an engine that leaves holes."""
        if self._is_partial:
            self._replace_closed(0, [np.array([[0, filled]], self._closed.typecode)])
            self._is_partial = False

    def _replace_closed(self, stop: int, runs: list[np.ndarray]) -> None:
        closed = array(self._closed.typecode, b"".join(part.tobytes() for part in runs))
        closed += self._closed[stop:]
        self._closed_slots = int(np.array(closed)[1::2].sum(dtype=np.int64))
        self._closed = closed

    @contextmanager
    def watching(self) -> Iterator[None]:
        """While rows are being moved, a little at each write."""
        self._marks = marks = SparseRegion(np.uint8)
        try:
            yield
        finally:
            if self._marks is marks:
                self._marks = None

    def was_rewritten(self, slots: np.ndarray) -> np.ndarray:
        """Since `watching` began."""
        assert self._marks
        return self._marks.take(slots) >= _REWRITTEN

    def compact(
        self, wanted: Callable[[np.ndarray], np.ndarray] | None = None
    ) -> Generator[int, None, tuple[Runs, int]]:
        """Once within `watching`, keep only each slot's last write, if that slot is `wanted`.

        It yields the work that it does, and returns the runs and how many writes were stale.
        """
        marks, closed, runs, open_run = self._marks, self._closed, self.runs(), self.open_run
        assert marks
        stop, stale, kept = len(closed), 0, list[np.ndarray]()
        for end, length, is_closed in (
            (len(runs), open_run[1], False),
            (len(runs) - open_run[1], len(runs) - open_run[1], True),
        ):
            for block in blocks(length):  # from the newest back
                live = last_of_each(runs.slots(end - block.stop, end - block.start))
                live = live[marks.take(live) & _LISTED == 0]
                marks.put_rows(live, marks.take(live) | _LISTED)
                stale += block.stop - block.start - len(live)
                if is_closed:
                    kept.insert(0, self._runs_of(live[wanted(live)] if wanted else live))
                yield (block.stop - block.start) * _SLOT_WORK
        if self._closed is closed:  # else a whole lap has been written since
            self._is_partial |= wanted is not None
            self._replace_closed(stop, kept)
        return Runs(np.concatenate([*kept, np.array([open_run], np.int64)]), self._total), stale
