"""The order in which a store's slots were written, so that rows can be moved in that order.

The journal is a list of runs of consecutive slots, and a run may go on from the last slot to the
first. Laps that are written in order are thus one run, and cost nothing. Every slot that has a row
in a coded part is listed. Runs lie in pages, so that no step of any job handles all of them.
"""

from array import array
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from puffer_ext.engines.base import Grid
from puffer_ext.engines.pieces import blocks
from puffer_ext.memory.region import SparseRegion
from puffer_ext.memory.slots import Slots, as_array, last_of_each

_BATCHES_WITH_HOLES = 128  # a run leaves holes only near its ends, however long it is
_PAGE_RUNS = 4096
_KEPT_RUNS = 256  # by `forget`, for the chooser to find a sample in
_LISTED, _REWRITTEN = 1, 2  # a slot's marks: `compact` has listed it; it was written meanwhile
_SLOT_WORK = 32  # listing one slot takes as long as moving that many bytes


class Page(NamedTuple):
    runs: np.ndarray  # (count, 2): each run's first slot, and its length
    slots: int  # in all of them


def _paged(runs: np.ndarray) -> list[Page]:
    pieces = (runs[block].copy() for block in blocks(len(runs), _PAGE_RUNS))
    return [Page(piece, int(piece[:, 1].sum(dtype=np.int64))) for piece in pieces]


class Runs:
    """The slots of some pages, in order."""

    def __init__(self, pages: list[Page], total: int) -> None:
        self._pages, self._total = pages, total
        self._starts = np.cumsum([0, *(page.slots for page in pages)], dtype=np.int64)

    def __len__(self) -> int:
        return self._starts.item(-1)

    def slots(self, start: int, stop: int) -> np.ndarray:
        if start >= stop:
            return np.empty(0, np.int64)
        first, last = (self._starts.searchsorted([start, stop - 1], "right") - 1).tolist()
        runs = np.concatenate([page.runs for page in self._pages[first : last + 1]], dtype=np.int64)
        ends = np.cumsum(runs[:, 1], dtype=np.int64) + self._starts[first]
        places = np.arange(start, stop, dtype=np.int64)
        own = ends.searchsorted(places, "right")
        return (runs[own, 0] + runs[own, 1] - ends[own] + places) % self._total


class Journal:
    def __init__(self, grid: Grid, filled: int = 0) -> None:
        """The `filled` slots of a loaded store are taken to have been written in order."""
        self._total, self._envs = grid.slots, grid.envs
        self._type = "I" if grid.slots < 1 << 32 else "q"
        self._pages: list[Page] = []
        self._unpaged = array(self._type, [0, filled] if filled else [])  # the latest closed runs
        self._closed_slots = filled
        self.next = self._count = 0  # the open run: the slot after it, and its length
        self.is_partial = False  # whether slots of a dense part have been left out
        self._marks: SparseRegion | None = None
        self.jumps = 0  # writes that did not follow the one before, since the last lap in order
        # `rewrites` counts the slots that were written twice in a row. `possible_holes` counts
        # those, and the slots that were written out of order. The mover resets both.
        self.possible_holes = self.rewrites = 0

    @property
    def held_bytes(self) -> int:
        marks = self._marks.held_bytes if self._marks else 0
        paged = sum(page.runs.nbytes for page in self._pages) if self._pages else 0
        return paged + len(self._unpaged) * self._unpaged.itemsize + marks

    @property
    def length(self) -> int:
        """At least the number of slots that are listed."""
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
            self._unpaged.frombytes(runs[:-1].tobytes())
            self._closed_slots += int(runs[:-1, 1].sum())
            most = _BATCHES_WITH_HOLES * self._envs
            self.possible_holes += int(np.minimum(runs[:-1, 1], most).sum())
            self.jumps += len(runs) - 1
            self._extend(runs.item(-1, 1))

    def _extend(self, count: int) -> None:
        self.next, self._count = (self.next + count) % self._total, self._count + count
        if self._count >= self._total and (self._closed_slots or self.jumps):
            self._pages, self._unpaged, self._closed_slots = [], array(self._type), 0
            self.jumps, self.is_partial = 0, False

    def _jump_to(self, slot: int) -> None:
        if self._count:
            first, count = self.open_run
            self._unpaged.extend((first, count))
            self._closed_slots += count
            self.possible_holes += min(count, _BATCHES_WITH_HOLES * self._envs)
            self.jumps += 1
        self._count, self.next = 0, slot
        if len(self._unpaged) >= 2 * _PAGE_RUNS:
            self._turn_page()

    def _turn_page(self) -> None:
        self._pages += _paged(np.array(self._unpaged).reshape(-1, 2))
        self._unpaged = array(self._type)

    @property
    def open_run(self) -> tuple[int, int]:
        count = min(self._count, self._total)
        return (self.next - count) % self._total, count

    def latest(self, runs: int) -> Runs:
        """At least so many of the last closed runs, if there are so many, and then the open one."""
        last = np.append(np.array(self._unpaged[-2 * runs :], np.int64), self.open_run)
        pages, count = _paged(last.reshape(-1, 2)), len(self._unpaged) // 2
        for page in reversed(self._pages):
            if count >= runs:
                break
            pages.insert(0, page)
            count += len(page.runs)
        return Runs(pages, self._total)

    def _runs_of(self, slots: np.ndarray) -> np.ndarray:
        follows = np.diff(slots) % self._total == 1
        starts = np.flatnonzero(np.append(True, ~follows)[: len(slots)])
        runs = np.column_stack([slots[starts], np.diff(starts, append=len(slots))])
        return runs.astype(self._type)

    def forget(self) -> None:
        """Keep only the last runs. Call this only while no part is coded."""
        if len(self._unpaged) > 4 * _KEPT_RUNS or (self._pages and len(self._unpaged) > _KEPT_RUNS):
            self.is_partial = True
            self._pages, self._unpaged = [], self._unpaged[-2 * _KEPT_RUNS :]
            self._count_closed_slots()

    def list_all(self, filled: int) -> None:
        """List the slots that were left out, before their rows go to a coded part."""
        if self.is_partial:
            self._pages = _paged(np.array([[0, filled]], self._type)) + self._pages
            self._count_closed_slots()
            self.is_partial = False

    def _count_closed_slots(self) -> None:
        self._closed_slots = sum(page.slots for page in self._pages) + sum(self._unpaged[1::2])

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Mark the slots that are written while a job of the mover's is under way."""
        self._marks = marks = SparseRegion(np.uint8)
        try:
            yield
        finally:
            if self._marks is marks:
                self._marks = None

    def was_rewritten(self, slots: np.ndarray) -> np.ndarray:
        """Which of those slots have been written since `watching` began."""
        assert self._marks
        return self._marks.take(slots) >= _REWRITTEN

    def compact(
        self, wanted: Callable[[np.ndarray], np.ndarray] | None = None
    ) -> Generator[int, None, tuple[Runs, int]]:
        """Keep only each slot's last write, if that slot is `wanted`. Call it once in `watching`.

        It yields the work that it does, and returns the runs and the number of writes that had been
        overwritten. It goes from the newest page back, and frees each as soon as it is through.
        """
        self._turn_page()
        pages, end, overwritten = self._pages, len(self._pages), 0
        kept = _paged(np.array([self.open_run], self._type))  # the compacted pages, and this run
        for live, dropped in self._last_writes(kept[0]):
            overwritten += dropped
            yield (len(live) + dropped) * _SLOT_WORK
        if wanted:
            self.is_partial = True
        full, rest = list[Page](), np.empty((0, 2), self._type)  # to replace pages[first:end]
        for first in reversed(range(end)):
            for live, dropped in self._last_writes(pages[first]):
                overwritten += dropped
                rest = np.concatenate([self._runs_of(live[wanted(live)] if wanted else live), rest])
                if len(rest) >= _PAGE_RUNS:
                    full[:0], rest = _paged(rest), rest[:0]
                yield (len(live) + dropped) * _SLOT_WORK
            if full or not first:
                pages[first:end] = kept[:0] = _paged(rest) + full
                full, rest, end = [], rest[:0], first
        self._count_closed_slots()
        return Runs(kept, self._total), overwritten

    def _last_writes(self, page: Page) -> Iterator[tuple[np.ndarray, int]]:
        """From the end of a page back, a block at a time: the slots that no later write lists, and
        how many others there were.
        """
        marks, runs = self._marks, Runs([page], self._total)
        assert marks
        for block in blocks(page.slots):
            live = last_of_each(runs.slots(page.slots - block.stop, page.slots - block.start))
            live = live[marks.take(live) & _LISTED == 0]
            marks.put_rows(live, marks.take(live) | _LISTED)
            yield live, block.stop - block.start - len(live)
