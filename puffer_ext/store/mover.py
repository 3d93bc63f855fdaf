"""Moving rows, a little at each write: out of an older part, and away from holes.

Laps that are written in order need no moves. They free whole chunks, and empty an older part by
overwriting it. After writes in any other order, one live row can keep a whole chunk, chain or page
alive. The mover reads such rows and writes them again, in the order of their last writes, so that
they take what they would in a new store.

There are four jobs. `_close_holes` counts the holes, and calls `_recode` if they are worth it.
`_recode` goes through coded rows in the journal's order. `_sweep` goes through all rows in the
order of their slots, which is how a dense part takes and frees its pages. `_narrow_older` does
the same for wide rows, each of which may or may not fit the current part's narrowing.
"""

from collections.abc import Callable, Generator
from contextlib import suppress

import numpy as np

from puffer_ext.codec.planes import PLANAR
from puffer_ext.engines import tally
from puffer_ext.engines.base import Engine
from puffer_ext.engines.encoding import DELTA, Encoding
from puffer_ext.engines.pieces import blocks
from puffer_ext.engines.rows import NO_BYTES
from puffer_ext.memory.mappings import PAGE
from puffer_ext.memory.slots import Slots, as_array, compact
from puffer_ext.store.journal import Journal, Runs
from puffer_ext.store.parts import Parts

Job = Generator[int, None, None]  # each step yields the bytes that it has gone through

# One write moves so many bytes, or so many times its own if that is more.
_MOVED_BYTES, _MOVED_TIMES = 1 << 21, 4
# Rows move in pieces, each a share of the dense size, but within these two sizes.
_PIECE_SHARE, _LEAST_PIECE_BYTES, _MOST_PIECE_BYTES = 64, 1 << 13, 1 << 18
# Holes are closed once the rows take this many times what they did with none. That size is only an
# estimate, so holes are also closed once there are this many for each live row.
_MOST_GROWTH, _MOST_HOLES = 1.2, 0.75
_NEGLIGIBLE_SHARE = 16  # holes are ignored while they could be at most this share of the bytes
_SLACK_BYTES = 1 << 13
NEARLY_DENSE = 0.85  # beyond this share of the dense size, holes could pass `auto`'s bound


class Mover:
    """`work` is called at each write while the journal's `possible_holes` are at least `due`."""

    def __init__(
        self,
        parts: Parts,
        journal: Journal,
        new_engine: Callable[[Encoding], Engine],
        choose: Callable[[Parts, Runs], Encoding],
    ) -> None:
        """`choose` gives the encoding for rows that are about to be written again."""
        self._choose = choose
        self.has_found_holes = False
        self._parts, self._journal, self._new_engine = parts, journal, new_engine
        self._job: Job | None = None
        self.due = 1
        self._holes = 0  # those that have been counted since holes were last closed
        self._live_rows = 0  # at the last count
        self._narrowed_slots: int | None = None  # `_narrow_older`'s next slot, or None if idle
        self._row_bytes = 0.0  # what a row takes when there are no holes

    @property
    def _size(self) -> int:
        return max(1, self._parts.current.size)

    @property
    def _dense_bytes(self) -> int:
        return self._parts.grid.slots * self._size

    @property
    def _piece_rows(self) -> int:
        piece = min(max(self._dense_bytes // _PIECE_SHARE, _LEAST_PIECE_BYTES), _MOST_PIECE_BYTES)
        return 1 + piece // self._size

    @property
    def is_busy(self) -> bool:
        return self._job is not None

    @property
    def is_scattered(self) -> bool:
        """Whether so many writes were out of order that the partly used pages at their ends come to
        a hundredth of the dense size.
        """
        return self._journal.jumps * 2 * PAGE > self._dense_bytes // 100 + 2 * _SLACK_BYTES

    def stop(self) -> None:
        self._job = None

    def drain(self) -> None:
        """Start to move every row of the movable parts to the current one."""
        in_order = all(engine.leaves_holes for engine in self._parts.movable)
        self._job, self.due = self._recode() if in_order else self._sweep(are_old=False), 0

    def narrow_older_rows(self) -> None:
        """Start to move every older row that fits the current part's narrowing."""
        self._narrowed_slots, self._job, self.due = 0, None, 0

    @property
    def is_narrowing(self) -> bool:
        return self._narrowed_slots is not None

    def work(self, incoming: int) -> int:
        """Go on, in proportion to a write of that many bytes. Returns the bytes gone through.

        Should memory or the disk run out, the rows stay where they are.
        """
        self._parts.bytes_outside_parts = self._journal.held_bytes
        job, done = self._job or self._plan(), 0
        self._job = None
        with suppress(StopIteration, MemoryError, OSError):
            while job and done < max(_MOVED_BYTES, _MOVED_TIMES * incoming):
                done += next(job)
            self._job = job
        # A row that is written out of order can add its whole size, so look again before such rows
        # could have added a small share of what is held.
        wait = max(self._parts.held_bytes // 32, PAGE) // self._size
        if not any(engine.leaves_holes for engine in self._parts.by_number.values()):
            wait = max(4 * self._parts.grid.envs, 256)
        self.due = 0 if self._job else self._journal.possible_holes + 1 + wait
        return done

    def _plan(self) -> Job | None:
        parts, journal, current = self._parts, self._journal, self._parts.current
        if self._narrowed_slots is not None:  # resume it, after `stop` or a lack of memory
            return self._narrow_older(self._narrowed_slots)
        if not any(part.leaves_holes for part in parts.by_number.values()):
            journal.forget()
            return None
        parts.release()
        has_dense_part = not all(part.leaves_holes for part in (current, *parts.movable))
        is_nearly_dense = parts.held_bytes > NEARLY_DENSE * self._dense_bytes
        # Scattered writes never empty a dense part's pages, and soon fill those of a new one.
        if (
            self.is_scattered
            and parts.movable
            and has_dense_part
            and (current.leaves_holes or is_nearly_dense)
        ):
            return self._sweep(are_old=True)
        if current.leaves_holes and has_dense_part:
            return None  # writes in order are emptying the dense part
        if self._are_negligible(self._holes + journal.possible_holes):
            return None
        are_many = journal.possible_holes > self._live_rows // 4
        return self._close_holes() if are_many or self._has_grown else None

    def _are_negligible(self, holes: int) -> bool:
        return _NEGLIGIBLE_SHARE * holes * self._size <= self._coded_bytes

    @property
    def _coded_bytes(self) -> int:
        coded = (engine for engine in self._parts.by_number.values() if engine.leaves_holes)
        return self._journal.held_bytes + sum(e.held_bytes - e.idle_bytes for e in coded)

    @property
    def _has_grown(self) -> bool:
        most = min(_MOST_GROWTH * self._row_bytes, self._size) * self._live_rows
        return self._coded_bytes > most + _SLACK_BYTES

    def _close_holes(self) -> Job:
        parts, journal = self._parts, self._journal
        possible, rewrites = journal.possible_holes, journal.rewrites
        journal.possible_holes = journal.rewrites = 0
        # A slot that was given the row that it already had has left no hole.
        repeats, parts.current.tally[tally.REPEATS] = parts.current.tally.item(tally.REPEATS), 0
        with journal.watching():
            runs, overwritten = yield from journal.compact(self._wanted())
        self._holes += min(possible - rewrites, overwritten) + max(0, rewrites - repeats)
        if self._holes:
            self.has_found_holes = True
        self._live_rows = live = max(1, len(runs))
        self._row_bytes = self._row_bytes or self._coded_bytes / live
        if self._are_negligible(self._holes):
            self._row_bytes = self._coded_bytes / live
        elif self._has_grown or self._holes > _MOST_HOLES * live:
            # A second part has an index of its own, and may turn out larger. So the encoding is
            # chosen anew only while the rows take less than half of their dense size.
            if parts.current.leaves_holes and 2 * self._row_bytes < self._size:
                encoding = self._choose(parts, runs)
                if not parts.current.adopt(encoding):
                    parts.switch(self._new_engine(encoding))
            del runs  # `_recode` compacts the journal again, which then frees these pages
            yield from self._recode(are_old=True)
            self._row_bytes = self._coded_bytes / live
        else:
            self._row_bytes = min(self._row_bytes, self._coded_bytes / live)

    def _wanted(self) -> Callable[[np.ndarray], np.ndarray] | None:
        """Which slots the journal should keep. It need not list those of a dense current part."""
        parts, current = self._parts, self._parts.current
        return None if current.leaves_holes else lambda slots: ~parts.holds(current, slots)

    def _recode(self, are_old: bool = False) -> Job:
        """Write each coded row again, the oldest first, and to the current part.

        `are_old` says that the rows move because of holes, and must not be compared with new ones.
        If the current part is dense, such rows are written again in their own parts.
        """
        parts, journal = self._parts, self._journal
        in_place = are_old and not parts.current.leaves_holes
        with journal.watching():
            runs, _ = yield from journal.compact(self._wanted() if in_place else None)
            if are_old and not in_place:
                parts.current.forget()  # or each row would match its old copy, and not move
            for block in blocks(len(runs), self._piece_rows):
                slots = runs.slots(block.start, block.stop)
                if in_place:
                    yield self._rewrite_in_place(slots, parts.older)
                    continue
                are_current = parts.holds(parts.current, slots)
                moving = ~are_current
                if are_old:  # a row that was written since this job began has no holes around it
                    moving |= ~journal.was_rewritten(slots)
                if parts.current.is_shared and (moving & are_current).any():
                    break
                if are_old and (unmovable := parts.unmovable):
                    self._rewrite_in_place(slots, unmovable)
                yield self._move(slots[moving], are_old)
            else:
                self._holes = 0
                self._finish(in_place)
                return
        # A forked process may be reading the current part's file, so its rows go to a new file.
        parts.switch(self._new_engine(parts.current.encoding))
        yield from self._recode(are_old)

    def _sweep(self, are_old: bool) -> Job:
        """Move all rows to the current part, in the order of their slots."""
        parts, next_recode = self._parts, 0
        if parts.current.leaves_holes:
            self._journal.list_all(parts.filled)
        for block in blocks(parts.filled, self._piece_rows):
            if not parts.movable:
                return
            # Coded rows lie in the order of their writes, so a sweep only leaves holes among them.
            # Close those now and then, or the two parts together would pass the dense size.
            exceeds_dense = (
                are_old and not parts.current.leaves_holes and parts.held_bytes > self._dense_bytes
            )
            if exceeds_dense and block.start >= next_recode:
                yield from self._recode(are_old)
                next_recode = block.start + (parts.filled - block.start) // 8
            yield self._move(range(block.start, block.stop), are_old)
        self._finish(in_place=False)

    def _narrow_older(self, start: int) -> Job:
        """The few rows that do not fit go to a coded part, as each would keep a dense page."""
        parts, leftovers = self._parts, self._new_engine(DELTA)
        self._journal.list_all(parts.filled)
        while (narrowing := parts.current.narrowing) and parts.older and start < parts.filled:
            slots = np.arange(start, min(start + self._piece_rows, parts.filled), dtype=np.int64)
            start, slots = start + len(slots), slots[~parts.holds(parts.current, slots)]
            wide = parts.read(slots)
            for engine in parts.older:
                if engine.is_shared:
                    parts.freeze(engine)
            if (rows := narrowing.narrowed(wide.ravel(), PLANAR)) is None:
                each = [narrowing.narrowed(row, PLANAR) for row in wide]
                fit = np.array([row is not None for row in each])
                _write_again(slots[~fit], wide[~fit], leftovers, are_old=True)
                parts.give(leftovers, slots[~fit])
                slots = slots[fit]
                rows = np.concatenate([NO_BYTES, *(row for row in each if row is not None)])
            _write_again(slots, rows.reshape(len(slots), self._size), parts.current, are_old=True)
            parts.take_over(slots)
            self._narrowed_slots = start
            yield max(wide.size, PAGE)
        self._narrowed_slots = None

    def _finish(self, in_place: bool) -> None:
        parts = self._parts
        parts.release()
        if not (in_place or parts.unmovable):  # every row is in the current part now
            self._parts.keep_only(self._parts.current)

    def _move(self, slots: Slots, are_old: bool) -> int:
        """Write rows to the current part. Of a range, only those that are not there already."""
        parts, wanted, count = self._parts, as_array(slots), len(slots)
        if isinstance(slots, range):
            wanted = wanted[~parts.holds(parts.current, wanted)]
        for engine in parts.unmovable:
            slots = wanted = wanted[~parts.holds(engine, wanted)]
        for engine in parts.movable:
            if engine.is_shared:
                parts.freeze(engine)
        _write_again(wanted, parts.read_as_current(wanted), parts.current, are_old)
        parts.take_over(slots)
        return max(len(wanted) * self._size, count, PAGE)

    def _rewrite_in_place(self, slots: np.ndarray, engines: list[Engine]) -> int:
        for engine in engines:
            if engine.leaves_holes and not engine.is_shared:
                own = slots[self._parts.holds(engine, slots)]
                _write_again(own, engine.read(own), engine, are_old=True)
        self._parts.release()
        return len(slots) * self._size


def _write_again(slots: np.ndarray, rows: np.ndarray, engine: Engine, are_old: bool) -> None:
    """Rows of zeros are only erased, since they would break a stream."""
    if not (has_bytes := rows.max(axis=1, initial=0) > 0).all():
        engine.erase(slots[~has_bytes])
        slots, rows = slots[has_bytes], rows[has_bytes]
    if len(slots):
        engine.write(compact(slots), (rows.ravel(), NO_BYTES, PLANAR), are_old)
