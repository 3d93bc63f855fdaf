"""Looks now and then at what a ring is given, and sets the encoding of the batches to come.

Under every coded method that is how a frame stack is found. Under `auto` it also takes the
measurements for `policy.choose`. No look does work in proportion to the ring.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from puffer_ext.codec import Method
from puffer_ext.codec.delta.records import LINE
from puffer_ext.store import policy
from puffer_ext.store.dense import DenseRows
from puffer_ext.store.policy import Encoding, Measurement
from puffer_ext.store.ring import groups as g
from puffer_ext.store.ring.coded import CodedFrames
from puffer_ext.store.ring.parts import Part, Parts
from puffer_ext.store.ring.stacks import FLAT, Stack, find_stack
from puffer_ext.store.rows import RowType

# Batches between two looks. A look at dense rows has to code some, and so costs more.
_LONGEST_CODED_WAIT, _LONGEST_DENSE_WAIT = 512, 2048
_NARROW_LOOKS_A_LAP = 16
_NEVER = 1 << 62
_EVIDENCE_ROWS = 4  # before a measurement counts
_TRIAL_BATCHES = 16  # a ring that has no more is still trying the data, and may start over
_SAMPLED_ENVS = 4
_TRIAL_ENVS, _TRIAL_BYTES = 8, 1 << 18  # of one batch
# What coding costs an env whatever the data would outweigh any gain in a smaller ring.
_LEAST_ROWS, _LEAST_ENV_BYTES = 16, 24 << 10


class Habit(NamedTuple):
    """What a ring has learned of its data, from which the next rollout's ring starts."""

    encoding: Encoding
    stack: Stack
    batches: int
    next_look: int


class Watcher:
    def __init__(
        self,
        method: Method,
        row: RowType,
        grid: tuple[int, int, int],
        habit: Habit | None = None,
    ) -> None:
        """`grid` is the ring's rows, columns and envs."""
        rows, self._columns, self._envs = grid
        self._method, self._row, self._lap = method, row, rows * self._columns
        roomy = row.size >= LINE and rows >= _LEAST_ROWS
        self._adapts = method.name == "auto" and roomy and self._lap * row.size >= _LEAST_ENV_BYTES
        coded = self._adapts or (method.name not in ("auto", "none") and row.size > 0)
        habit = habit or Habit(Encoding(coded, method.stage), FLAT, 0, 1 if coded else _NEVER)
        self.parts = Parts(self._envs, row.size, self._new_part(habit.encoding, habit.stack))
        self.peak_bytes = 0
        self.batches, self.next_look = habit.batches, habit.next_look
        self._last_slot = 0  # where the batch that is being looked at will go

    def habit(self) -> Habit:
        return Habit(*_encoding_of(self.parts.current), self.batches, self.next_look)

    def resume(self, parts: Parts) -> None:
        """Go on with loaded parts."""
        encoding, self.parts = self.habit().encoding, parts
        if not self._adapts:
            self._use(encoding, self.habit().stack)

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
        part = self.parts.current
        encoding, stack = _encoding_of(part)
        wait = min(
            self.batches // 4, _LONGEST_CODED_WAIT if encoding.coded else _LONGEST_DENSE_WAIT
        )
        if isinstance(part, CodedFrames) and self._adapts and part.width < policy.WIDE_FRAME:
            # Should narrow rows turn to noise, their index soon outweighs `auto`'s bound.
            wait = min(wait, self._lap // _NARROW_LOOKS_A_LAP)
        self.next_look = self.batches + (wait | 1)  # odd, to fall on obs and next_obs alike
        if isinstance(part, CodedFrames):
            if (better := self._better_stack(part, incoming)) != stack:
                self._use(encoding, better)
                return
            measured = self._measure(part, incoming) if self._adapts else None
        else:
            stack, measured = self._trial() if self._adapts else (stack, None)
        if measured:
            self._use(policy.choose(measured, encoding), stack)
        elif self._adapts:
            self.next_look = min(self.next_look, self.batches + _EVIDENCE_ROWS * self._columns + 1)

    def _better_stack(self, part: CodedFrames, incoming: np.ndarray) -> Stack:
        slides, breaks = part.counters[[g.SLIDES, g.BREAKS]].tolist()
        enough = slides + breaks >= 16
        if enough:
            part.counters[[g.SLIDES, g.BREAKS]] = 0
        if slides > breaks or self._row.size < 2 * LINE:
            return part.stack
        tries = _SAMPLED_ENVS if self.batches < _TRIAL_BATCHES else 1
        for env in self._spread(tries).tolist():
            if stack := find_stack(self._row.shape, part.latest_row(env), incoming[env]):
                return stack
        return FLAT if enough and slides < breaks / 8 else part.stack

    def _measure(self, part: CodedFrames, batch: np.ndarray) -> Measurement | None:
        """From the kernel's counts since the last measurement, if there are enough of them."""
        observations, new_frames, deltas, delta_bytes = part.counters[g.OBSERVATIONS :].tolist()
        if observations < _EVIDENCE_ROWS * self._columns * len(part.streams):
            return None
        part.counters[g.OBSERVATIONS :] = 0
        frames = part.stack.split(batch[:_SAMPLED_ENVS])[:, -part.width :]
        new_share = new_frames / (observations * part.stack.frames)
        return policy.measure(frames, delta_bytes / max(1, deltas), new_share)

    def _trial(self) -> tuple[Stack, Measurement | None]:
        """Code the latest batches of a few envs on the side, and measure that."""
        size, count = self._row.size, _EVIDENCE_ROWS * self._columns + 1
        first = self._last_slot - count * self._envs
        if first < 0:
            return FLAT, None
        envs = self._spread(min(_TRIAL_ENVS, 1 + _TRIAL_BYTES // size))
        slots = np.add.outer(np.arange(first, self._last_slot, self._envs), envs)
        sample = self.parts.read(slots.ravel()).reshape(count, len(envs), size)
        pairs = zip(sample[: self._columns, 0], sample[1:, 0], strict=False)
        stacks = (find_stack(self._row.shape, before, after) for before, after in pairs)
        trial = CodedFrames(len(envs), size, next(filter(None, stacks), FLAT))
        trial.write(range(slots.size), sample.reshape(slots.size, size))
        return trial.stack, self._measure(trial, sample[-1])

    def _spread(self, count: int) -> np.ndarray:
        """Up to that many envs, evenly apart, and other ones at each look."""
        count = min(count, self._envs)
        return (self.batches + np.arange(count, dtype=np.int64) * self._envs // count) % self._envs

    def _new_part(self, encoding: Encoding, stack: Stack) -> Part:
        if encoding.coded:
            return CodedFrames(self._envs, self._row.size, stack, encoding.stage)
        return DenseRows(self._row.size)

    def _use(self, encoding: Encoding, stack: Stack) -> None:
        """Should memory run out, the encoding stays as it is."""
        parts, wanted = self.parts, stack if encoding.coded else None
        alike = (part for part in parts.by_number.values() if _stack_of(part) == wanted)
        with suppress(MemoryError):
            part = next(alike, None) or self._new_part(encoding, stack)
            if isinstance(part, CodedFrames):
                part.stage, part.staging = part.stage or encoding.stage, bool(encoding.stage)
            else:  # its rows lie by slot, so it needs addresses for all that come before
                part.rows.reserve(self._last_slot + self._envs)
            if part is not parts.current:
                parts.switch(part)
                self._start_over_if_early()

    def _start_over_if_early(self) -> None:
        """Move the first few batches too, or a whole lap would hold a part for their sake."""
        parts, envs, size = self.parts, self._envs, self._row.size
        both = parts.held_bytes + parts.filled * envs * size
        if parts.filled <= _TRIAL_BATCHES and both <= self._lap * envs * size:
            for start in range(0, parts.filled * envs, envs):
                rows = parts.read(np.arange(start, start + envs, dtype=np.int64))
                parts.current.write(range(start, start + envs), rows)
                self.peak_bytes = max(self.peak_bytes, parts.held_bytes)
                parts.take_over(start // envs, start // envs + 1)


def _stack_of(part: Part) -> Stack | None:
    return part.stack if isinstance(part, CodedFrames) else None


def _encoding_of(part: Part) -> tuple[Encoding, Stack]:
    if isinstance(part, CodedFrames):
        return Encoding(True, part.stage if part.staging else None), part.stack
    return policy.DENSE, FLAT
