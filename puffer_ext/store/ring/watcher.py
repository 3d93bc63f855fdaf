"""Looks now and then at what a ring is given, and sets the encoding of the batches to come.

A look is cheap: it checks the frame stack, and reads the writer's tally. Where that shows that the
data has changed, a survey measures the latest batches for `policy.choose`. Neither does work in
proportion to the ring.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from puffer_ext.codec import Method
from puffer_ext.codec.delta.records import LINE
from puffer_ext.store import policy, tally
from puffer_ext.store.dense import DenseRows
from puffer_ext.store.framing import framing_for, is_image
from puffer_ext.store.policy import Codec, Encoding
from puffer_ext.store.pool.pool import FramePool
from puffer_ext.store.ring.coded import CodedFrames
from puffer_ext.store.ring.parts import Part, Parts
from puffer_ext.store.ring.scratch import Scratch
from puffer_ext.store.rows import RowType
from puffer_ext.store.stacks import FLAT, Stack, find_stack
from puffer_ext.store.survey import stack_in, survey

# Batches between two looks, and between two surveys of data that seems not to change. Dense rows
# have no tally, so each look at them is a survey.
_LONGEST_CODED_WAIT, _LONGEST_DENSE_WAIT, _LONGEST_SURVEY_WAIT = 1024, 4096, 1 << 15
_LOOKS_A_LAP, _NARROW_LOOKS_A_LAP, _LEAST_LAP_WAIT = 4, 16, 256
_NEVER = 1 << 62
_EVIDENCE_ROWS = 4  # before a measurement counts
# A ring that has so few batches is still trying the data, and may start over.
_LEAST_TRIAL, _LONGEST_TRIAL, _TRIAL_BYTES = 48, 512, 1 << 23
_MOVED_AT_ONCE_BYTES, _MOVED_A_WRITE_BYTES = 1 << 18, 1 << 21
_STACK_ENVS = 4
_SURVEYED_BATCHES, _SURVEYED_ENVS, _SURVEYED_BYTES = 64, 8, 1 << 19
_COUNTED_ROWS = 8  # the rows before them only show which frames are known
_CHANGED = 2  # times the bytes that an observation took at the last survey
_MOST_FOLLOWED = 1.3  # new frames a row, beyond which a pool may find more of them
# In a smaller ring, the fixed memory that coding takes for each env outweighs any saving.
_LEAST_ROWS, _LEAST_ENV_BYTES = 16, 24 << 10


class Habit(NamedTuple):
    """What a ring has learned of its data, from which the next rollout's ring starts."""

    encoding: Encoding
    stack: Stack
    batches: int
    next_look: int
    next_survey: int = 0
    surveyed_bytes: float = 0


class Watcher:
    def __init__(
        self,
        method: Method,
        row: RowType,
        grid: tuple[int, int, int],
        habit: Habit | None = None,
        scratch: Scratch | None = None,
    ) -> None:
        """`grid` is the ring's rows, columns and envs."""
        rows, self._columns, self._envs = grid
        self._method, self._row, self._lap = method, row, rows * self._columns
        self._scratch = scratch
        cheap = _TRIAL_BYTES // max(1, self._envs * row.size)
        self._trial = max(_LEAST_TRIAL, min(cheap, _LONGEST_TRIAL))
        roomy = row.size >= LINE and rows >= _LEAST_ROWS
        self._adapts = method.name == "auto" and roomy and self._lap * row.size >= _LEAST_ENV_BYTES
        self._surveys = self._adapts or (roomy and method.stage is not None)
        if self._adapts or (method.name not in ("auto", "none") and row.size > 0):
            habit = habit or Habit(Encoding(Codec.DELTA, method.stage), FLAT, 0, 1)
        habit = habit or Habit(policy.DENSE, FLAT, 0, _NEVER)
        self.parts = Parts(self._envs, self._new_part(habit.encoding, habit.stack))
        self.peak_bytes = 0
        self.batches, self.next_look, self._next_survey, self._surveyed_bytes = habit[2:]
        self._proposed: Encoding | None = None  # by the last survey, and not yet taken up
        self._next_stack_look = 0
        self._unmoved = range(0)  # early batches that are still in the encoding before
        self._last_slot = 0  # where the batch that is being looked at will go

    def habit(self) -> Habit:
        part, survey = self.parts.current, (self._next_survey, self._surveyed_bytes)
        return Habit(part.encoding, part.stack, self.batches, self.next_look, *survey)

    def resume(self, parts: Parts) -> None:
        """Go on with loaded parts."""
        encoding, self.parts = self.parts.current.encoding, parts
        loaded = parts.current.encoding
        if not (self._adapts or (self._surveys and loaded.stage == encoding.stage)):
            self._use(encoding, parts.current.stack)
        if self._surveys and parts.filled > _LEAST_TRIAL:
            self.batches = self.next_look = min(parts.filled, self._trial + 1)

    def write(self, slots: range, rows: np.ndarray) -> None:
        """Store whole batches."""
        envs = self._envs
        while slots:
            if self.batches >= self.next_look:
                self._last_slot = slots.start
                self._look(rows[:envs])
            count = min(len(slots), (self.next_look - self.batches) * envs)
            self.parts.write(slots[:count], rows[:count])
            self.batches += count // envs
            slots, rows = slots[count:], rows[count:]

    def _look(self, incoming: np.ndarray) -> None:
        self.peak_bytes = max(self.peak_bytes, self.parts.held_bytes)
        part, dense = self.parts.current, isinstance(self.parts.current, DenseRows)
        wait = min(self.batches // 4, _LONGEST_DENSE_WAIT if dense else _LONGEST_CODED_WAIT)
        if not isinstance(part, DenseRows) and self._adapts and part.width < policy.WIDE_FRAME:
            # Should narrow rows turn to noise, their index soon outweighs `auto`'s bound.
            wait = min(wait, self._lap // _NARROW_LOOKS_A_LAP)
        wait = self._within_a_lap(wait)
        self.next_look = self.batches + (wait | 1)  # odd, to fall on obs and next_obs alike
        settled = True
        if isinstance(part, DenseRows):
            settled = not self._adapts or self._survey(False)
        elif (stack := self._better_stack(part, incoming)) != part.stack:
            self._use(part.encoding, stack)
            self._next_survey, settled = 0, not self._surveys
        elif self._surveys:
            settled = self._weigh(part)
        if not settled:
            self.next_look = min(self.next_look, self.batches + _EVIDENCE_ROWS * self._columns + 1)

    def _within_a_lap(self, wait: int) -> int:
        """A ring that is overwritten must notice quieter data soon, to give its memory back."""
        if self._columns == 1 and self.parts.filled < self._lap:  # as each of a rollout's rings is
            return wait
        return min(wait, max(self._lap // _LOOKS_A_LAP, _LEAST_LAP_WAIT))

    def _better_stack(self, part: CodedFrames | FramePool, incoming: np.ndarray) -> Stack:
        slides, breaks = part.tally[[tally.SLIDES, tally.BREAKS]].tolist()
        enough = slides + breaks >= 16
        if enough:
            part.tally[[tally.SLIDES, tally.BREAKS]] = 0
        if part.stack != FLAT and slides + breaks >= 256 and slides < 8 * breaks:
            self.next_look = self.batches + 16 * self._columns + 1  # has it only just ended?
        too_soon = self.batches < self._next_stack_look and (part.stack == FLAT or not enough)
        if slides > breaks or self._row.size < 2 * LINE or too_soon:
            return part.stack
        self._next_stack_look = self.batches + min(self.batches // 4, _LONGEST_CODED_WAIT)
        for env in self._spread(_STACK_ENVS if self.batches < _LEAST_TRIAL else 1).tolist():
            if stack := find_stack(self._row.shape, part.latest_row(env), incoming[env]):
                return stack
        return FLAT if enough and slides < breaks / 8 else part.stack

    def _weigh(self, part: CodedFrames | FramePool) -> bool:
        """Survey the data if the tally calls for that. False if it is too early to tell."""
        observations, frames, records, record_bytes = part.tally[tally.OBSERVATIONS :].tolist()
        if observations < _EVIDENCE_ROWS * self._columns * self._envs:
            return False
        part.tally[tally.OBSERVATIONS :] = 0
        record, followed = record_bytes / max(1, records), frames / observations
        size = followed * record + LINE
        if self.batches > _LEAST_TRIAL and not self._proposed:
            calm = policy.is_calm(part.width, record, is_image(self._row, part.stack))
            if calm and part.encoding == policy.DELTA and followed * self._columns < _MOST_FOLLOWED:
                return True
            steady = size / _CHANGED < self._surveyed_bytes < size * _CHANGED
            if (
                steady
                and self._trial < self.batches < self._next_survey
                and size - LINE < self._most_bytes
            ):
                return True
        self._surveyed_bytes = size
        wait = min(self.batches, _LONGEST_SURVEY_WAIT)
        is_blind = part.encoding.codec is Codec.FRAMES  # its tally is the same for quiet frames
        self._next_survey = self.batches + (self._within_a_lap(wait) if is_blind else wait)
        return self._survey(size - LINE >= self._most_bytes)

    @property
    def _most_bytes(self) -> float:
        """For an observation, beyond which its encoding has failed."""
        return 0.8 * self._row.size if self._adapts else _NEVER

    def _survey(self, failed: bool) -> bool:
        """False if it is too early to tell, or the choice has to be confirmed."""
        if (sample := self._sample()) is None:
            return False
        part, columns, early = self.parts.current, self._columns, self.batches <= _LEAST_TRIAL
        stack = stack_in(sample, self._row, columns) or part.stack
        counted = min(len(sample) // (2 * columns), _COUNTED_ROWS) * columns
        measured = survey(sample, self._row, stack, counted)
        if (
            not (measured.distinct or failed or stack != part.stack)
            and part.encoding != policy.DENSE
        ):
            return True  # nothing new was seen, which says nothing of how to code what is
        current = None if early or failed else part.encoding
        chosen = policy.choose(measured, current, policy.sampled(columns), self._method.stage)
        if failed and (chosen, stack) == (part.encoding, part.stack):
            chosen = policy.DENSE  # the tally is of all envs, and the sample only of some
        # Rows in several encodings are read more slowly, so one odd sample must not cause that.
        confirmed = early or failed or chosen in (part.encoding, self._proposed)
        self._proposed = None if confirmed else chosen
        if confirmed:
            self._use(chosen, stack)
        return confirmed

    def _sample(self) -> np.ndarray | None:
        """The latest batches of a few envs, as (batches, envs, size) bytes."""
        size, least = self._row.size, _EVIDENCE_ROWS * self._columns
        stop = self._last_slot // self._envs
        known = min(self.batches, self._lap if self.parts.filled == self._lap else stop)
        count = min(known, _SURVEYED_BATCHES, max(least, 4 * _SURVEYED_BYTES // size))
        if count < least:
            return None
        envs = self._spread(min(_SURVEYED_ENVS, 1 + _SURVEYED_BYTES // (count * size)))
        batches = np.arange(stop - count, stop, dtype=np.int64) % self._lap
        slots = np.add.outer(envs, batches * self._envs)
        sample = self.parts.read(slots.ravel()).reshape(len(envs), count, size)
        return np.ascontiguousarray(sample.swapaxes(0, 1))

    def _spread(self, count: int) -> np.ndarray:
        """Up to that many envs, evenly apart, and other ones at each look."""
        count = min(count, self._envs)
        return (self.batches + np.arange(count, dtype=np.int64) * self._envs // count) % self._envs

    def _new_part(self, encoding: Encoding, stack: Stack) -> Part:
        folder = self._scratch.folder if self._scratch else None
        if encoding.codec is Codec.DENSE:
            return DenseRows(self._row.size, folder=folder)
        if encoding.codec is Codec.DELTA:
            return CodedFrames(self._envs, self._row.size, stack, encoding.stage, folder)
        return FramePool(
            self._lap * self._envs,
            self._envs,
            framing_for(self._row, stack),
            encoding,
            folder=folder,
        )

    def _use(self, encoding: Encoding, stack: Stack) -> None:
        """Should memory or the disk run out, the encoding stays as it is."""
        parts = self.parts
        sound = [parts.current, *(part for part in parts.by_number.values() if not part.is_hollow)]
        alike = (part for part in sound if _can_be(part, encoding, stack))
        with suppress(MemoryError, OSError):
            part = next(alike, None) or self._new_part(encoding, stack)
            if isinstance(part, CodedFrames):
                part.stage, part.staging = part.stage or encoding.stage, bool(encoding.stage)
            if part is not parts.current:
                self._switch(part, self._last_slot)
                self._start_over_if_early()

    def _switch(self, part: Part, slot: int) -> None:
        part.reserve(range(slot, slot + self._columns * self._envs))  # the write is half done
        self.parts.switch(part)

    def tidy(self, pages: int, slot: int) -> None:
        """Give back that many free pages. A part that has become far too large for its rows gives
        way to a new one, and so is gone a lap after `slot`.
        """
        self.peak_bytes = max(self.peak_bytes, self.parts.held_bytes)
        part = self.parts.current
        part.release(pages)
        if self._unmoved:
            with suppress(MemoryError, OSError):
                self._move_some()
        if part.is_hollow and self.parts.filled == self._lap and len(self.parts.by_number) == 1:
            with suppress(MemoryError, OSError):
                self._switch(self._new_part(part.encoding, part.stack), slot)

    def _start_over_if_early(self) -> None:
        """Move the first few batches too, or a whole lap would hold a part for their sake."""
        parts, envs, size = self.parts, self._envs, self._row.size
        both = parts.held_bytes + parts.filled * envs * size
        if parts.filled <= self._trial and both <= self._lap * envs * size:
            self._unmoved = range(parts.filled)
            self._move_some()
            if not isinstance(parts.current, DenseRows):
                parts.current.tally[:] = 0

    def _move_some(self) -> None:
        """Only so many that no one write is slow. `tidy` goes on with the rest."""
        parts, envs, size = self.parts, self._envs, self._row.size
        count = max(_LEAST_TRIAL, _MOVED_A_WRITE_BYTES // (envs * size))
        moving, self._unmoved = self._unmoved[:count], self._unmoved[count:]
        if self._scratch:
            self._scratch.overwriting(moving.start, moving.stop)
        step = 1 + min(_MOVED_AT_ONCE_BYTES // (envs * size), self._lap // 100)
        for first in moving[::step]:
            stop = min(first + step, moving.stop)
            rows = parts.read(np.arange(first * envs, stop * envs, dtype=np.int64))
            parts.current.write(range(first * envs, stop * envs), rows)
            self.peak_bytes = max(self.peak_bytes, parts.held_bytes)
            parts.take_over(first, stop)


def _can_be(part: Part, encoding: Encoding, stack: Stack) -> bool:
    if isinstance(part, CodedFrames):  # its stage comes and goes chunk by chunk
        return encoding.codec is Codec.DELTA and part.stack == stack
    return part.encoding == encoding and (part.stack == stack or isinstance(part, DenseRows))
