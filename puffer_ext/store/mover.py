"""Moving rows, a little at each write: out of an encoding that is over, and away from holes.

Laps that are written in order need neither, as they free whole chunks and drain an older part by
themselves. After writes in any other order, one live row can keep a whole chunk, chain or page.
Such rows are read and written again, in the order in which they were first written. They then take
what they would in a new store. A row that the current part's narrowing might not take is written
again in its own part.
"""

from collections.abc import Callable, Generator
from contextlib import suppress

import numpy as np

from puffer_ext.codec.planes import PLANAR
from puffer_ext.engines import tally
from puffer_ext.engines.base import Engine
from puffer_ext.engines.encoding import Encoding
from puffer_ext.engines.pieces import blocks, rows_a_piece
from puffer_ext.engines.rows import NO_BYTES
from puffer_ext.memory.mappings import PAGE
from puffer_ext.memory.slots import Slots, as_array, compact
from puffer_ext.store.journal import Journal, Runs
from puffer_ext.store.parts import Parts

Job = Generator[int, None, None]  # it yields the bytes that it has gone through

# A write moves this much, or so many times its own bytes, in pieces of a share of the dense size.
_MOVED_BYTES, _MOVED_TIMES = 1 << 21, 4
_LEAST_PIECE_BYTES, _MOST_PIECE_BYTES, _PIECE_SHARE = 1 << 13, 1 << 18, 64
# Holes are closed once the rows take this much more than they did with none. Since that is an
# estimate, they also are once there are so many for each row.
_MOST_GROWTH, _MOST_HOLES = 1.2, 0.75
_SLACK_BYTES = 1 << 13
NEARLY_DENSE = 0.85  # beyond this share of the dense size, the holes could pass `auto`'s bound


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
        self._holes = 0  # since they were last closed
        self._live, self._row_bytes = 0, 0.0  # the rows when last counted, and one's size with none

    @property
    def _size(self) -> int:
        return max(1, self._parts.current.size)

    @property
    def _dense(self) -> int:
        return self._parts.grid.slots * self._size

    @property
    def _piece(self) -> int:
        piece = min(max(self._dense // _PIECE_SHARE, _LEAST_PIECE_BYTES), _MOST_PIECE_BYTES)
        return 1 + piece // self._size

    @property
    def is_busy(self) -> bool:
        return self._job is not None

    @property
    def is_scattered(self) -> bool:
        """Whether so many writes were out of order that the pages at their ends count."""
        return self._journal.jumps * 2 * PAGE > self._dense // 100 + 2 * _SLACK_BYTES

    def stop(self) -> None:
        self._job = None

    def drain(self) -> None:
        """Start to move every row of the movable parts to the current one."""
        in_order = all(engine.leaves_holes for engine in self._parts.movable)
        self._job, self.due = self._recode() if in_order else self._sweep(aside=False), 0

    def work(self, incoming: int) -> int:
        """Go on, in proportion to a write of that many bytes. Returns the bytes gone through.

        Should memory or the disk run out, the rows stay where they are.
        """
        job, done = self._job or self._plan(), 0
        self._job = None
        with suppress(StopIteration, MemoryError, OSError):
            while job and done < max(_MOVED_BYTES, _MOVED_TIMES * incoming):
                done += next(job)
            self._job = job
        # Each row that is written out of order can add its whole size.
        wait = max(self._parts.held_bytes // 32, PAGE) // self._size
        if not any(engine.leaves_holes for engine in self._parts.by_number.values()):
            wait = max(4 * self._parts.grid.envs, 256)
        self.due = 0 if self._job else self._journal.possible_holes + 1 + wait
        return done

    def move(self, slots: np.ndarray) -> None:
        """Move those rows to the current part, now."""
        parts = self._parts
        if parts.current.leaves_holes:
            self._journal.list_all(parts.filled)
        slots = slots[~parts.holds(parts.current, slots)]
        for block in blocks(len(slots), rows_a_piece(self._size)):
            self._move(slots[block], aside=False)

    def _plan(self) -> Job | None:
        parts, journal = self._parts, self._journal
        current = parts.current
        leaving = [part.leaves_holes for part in (current, *parts.movable)]
        if not any(part.leaves_holes for part in parts.by_number.values()):
            journal.forget()
            return None
        parts.release()
        # Dense rows take and give back whole pages, so they have to be moved in slot order.
        is_due = current.leaves_holes or parts.held_bytes > NEARLY_DENSE * self._dense
        if self.is_scattered and parts.movable and not all(leaving) and is_due:
            return self._sweep(aside=True)
        if current.leaves_holes and not all(leaving):
            return None
        is_many = journal.possible_holes > self._live // 4
        could_matter = 16 * (self._holes + journal.possible_holes) * self._size > self._coded_bytes
        return self._close_holes() if could_matter and (is_many or self._has_grown) else None

    @property
    def _coded_bytes(self) -> int:
        coded = (engine for engine in self._parts.by_number.values() if engine.leaves_holes)
        return self._journal.held_bytes + sum(e.held_bytes - e.idle_bytes for e in coded)

    @property
    def _has_grown(self) -> bool:
        most = min(_MOST_GROWTH * self._row_bytes, self._size) * self._live
        return self._coded_bytes > most + _SLACK_BYTES

    def _close_holes(self) -> Job:
        parts, journal = self._parts, self._journal
        strays, rewrites, journal.possible_holes, journal.rewrites = (
            journal.possible_holes,
            journal.rewrites,
            0,
            0,
        )
        repeats, parts.current.tally[tally.REPEATS] = parts.current.tally.item(tally.REPEATS), 0
        with journal.watching():
            runs, stale = yield from journal.compact(self._wanted())
        self._holes += min(strays - rewrites, stale) + max(0, rewrites - repeats)
        self.has_found_holes |= self._holes > 0
        self._live = live = max(1, len(runs))
        self._row_bytes = self._row_bytes or self._coded_bytes / live
        matter = 16 * self._holes * self._size > self._coded_bytes
        if matter and (self._has_grown or self._holes > _MOST_HOLES * live):
            # Two parts have two indexes, and the new one may turn out larger.
            if parts.current.leaves_holes and 2 * self._row_bytes < self._size:
                encoding = self._choose(parts, runs)
                if not parts.current.adopt(encoding):
                    parts.switch(self._new_engine(encoding))
            yield from self._recode(aside=True)
        elif matter:
            self._row_bytes = min(self._row_bytes, self._coded_bytes / live)
            return
        self._row_bytes = self._coded_bytes / live

    def _wanted(self) -> Callable[[np.ndarray], np.ndarray] | None:
        """While rows go to a dense part, the journal need not list those."""
        parts, current = self._parts, self._parts.current
        return None if current.leaves_holes else lambda slots: ~parts.holds(current, slots)

    def _recode(self, aside: bool = False) -> Job:
        """Write each coded row again, the oldest first, and to the current part.

        But if that is dense and the rows are only leaving holes, each stays in its own part.
        """
        parts, journal = self._parts, self._journal
        in_place = aside and not parts.current.leaves_holes
        with journal.watching():
            runs, _ = yield from journal.compact(self._wanted() if in_place else None)
            if aside and not in_place:
                parts.current.forget()  # or a row would be found where it is, and stay there
            for block in blocks(len(runs), self._piece):
                slots = runs.slots(block.start, block.stop)
                if in_place:
                    yield self._rewrite_in_place(slots, parts.older)
                    continue
                are_current = parts.holds(parts.current, slots)
                stale = ~are_current | (aside & ~journal.was_rewritten(slots))
                if parts.current.is_shared and (stale & are_current).any():
                    break
                if aside and (unmovable := parts.unmovable):
                    self._rewrite_in_place(slots, unmovable)
                yield self._move(slots[stale], aside)
            else:
                self._holes = 0
                self._finish(in_place)
                return
        # Its file has to stay as it is, so all its rows go to another.
        parts.switch(self._new_engine(parts.current.encoding))
        yield from self._recode(aside)

    def _sweep(self, aside: bool) -> Job:
        """Move all rows to the current part, in the order of their slots."""
        parts, next_recode = self._parts, 0
        if parts.current.leaves_holes:
            self._journal.list_all(parts.filled)
        for block in blocks(parts.filled, self._piece):
            if not parts.movable:
                return
            # Coded rows lie in another order, and so give back little until their holes are closed.
            is_tight = aside and not parts.current.leaves_holes and parts.held_bytes > self._dense
            if is_tight and block.start >= next_recode:
                yield from self._recode(aside)
                next_recode = block.start + (parts.filled - block.start) // 8
            yield self._move(range(block.start, block.stop), aside)
        self._finish(in_place=False)

    def _finish(self, in_place: bool) -> None:
        parts = self._parts
        parts.release()
        if not (in_place or parts.unmovable):  # the older parts have only slots never written
            self._parts.keep_only(self._parts.current)

    def _move(self, slots: Slots, aside: bool) -> int:
        """Write rows to the current part. Of a range, only those that are not there already."""
        parts, wanted, count = self._parts, as_array(slots), len(slots)
        if isinstance(slots, range):
            wanted = wanted[~parts.holds(parts.current, wanted)]
        for engine in parts.unmovable:
            slots = wanted = wanted[~parts.holds(engine, wanted)]
        for engine in parts.movable:
            if engine.is_shared:
                parts.freeze(engine)
        _write_again(wanted, parts.read_as_current(wanted), parts.current, aside)
        parts.take_over(slots)
        return max(len(wanted) * self._size, count, PAGE)

    def _rewrite_in_place(self, slots: np.ndarray, engines: list[Engine]) -> int:
        for engine in engines:
            if engine.leaves_holes and not engine.is_shared:
                own = slots[self._parts.holds(engine, slots)]
                _write_again(own, engine.read(own), engine, aside=True)
        self._parts.release()
        return len(slots) * self._size


def _write_again(slots: np.ndarray, rows: np.ndarray, engine: Engine, aside: bool) -> None:
    """Rows of zeros are only erased, since they would break a stream."""
    if not (has_bytes := rows.max(axis=1, initial=0) > 0).all():
        engine.erase(slots[~has_bytes])
        slots, rows = slots[has_bytes], rows[has_bytes]
    if len(slots):
        engine.write(compact(slots), (rows.ravel(), NO_BYTES, PLANAR), aside)
