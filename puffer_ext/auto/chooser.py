"""When `auto` looks at the data, and what it then asks for. It owns no storage.

A look reads the engine's tally, and now and then searches a few rows for a frame stack. Unless
deltas do well, a survey follows once the tally has changed or enough time has passed: it measures a
sample for `policy.choose`. Neither does work in proportion to the store.
"""

from collections import deque
from collections.abc import Callable, Set
from typing import NamedTuple

import numpy as np

from puffer_ext.auto import policy
from puffer_ext.auto.policy import Measurement
from puffer_ext.auto.survey import sprite_bytes, stack_in, survey, survey_segments
from puffer_ext.codec.compressors.stages import Stage
from puffer_ext.codec.delta.records import LINE
from puffer_ext.codec.narrowing.base import Narrowing
from puffer_ext.engines import tally
from puffer_ext.engines.base import Grid
from puffer_ext.engines.encoding import DENSE, Codec, Encoding
from puffer_ext.engines.framing import framing_for, is_image
from puffer_ext.engines.rows import RowType
from puffer_ext.engines.stacks import FLAT, Stack, possible_stacks

Sampler = Callable[[int, int], np.ndarray]
"""Up to so many of the latest batches of up to so many envs, as (batches, envs, size) bytes."""

NEVER = 1 << 62
EARLY_BATCHES = 48  # until then a first choice is being made, and needs no second opinion
_EVIDENCE_STEPS, _SEGMENT_EVIDENCE_STEPS = 4, 2  # before a measurement counts
# Waits are in batches, and grow with the store's age up to these limits.
_LONGEST_LOOK_WAIT, _LONGEST_SURVEY_WAIT, _LEAST_LAP_WAIT = 1024, 1 << 15, 256
_LOOKS_A_LAP = 4
_SHORT_FRAME_LOOK_BYTES = 2048  # divided by a frame's bytes, the looks in a lap of short frames
_SURVEYED_BATCHES, _SURVEYED_ENVS, _SURVEYED_BYTES = 64, 8, 1 << 19
_CHANGED = 2  # times the bytes that an observation took at the last survey
_MOST_NEW_FRAMES = 1.3  # new frames a step, beyond which the frames engine may find more of them
_FAILED_SHARE = 0.8  # of an observation's bytes


class Cost(NamedTuple):
    """What the tally says of the observations since the last look."""

    frames: float  # new ones in each
    record: float  # bytes for each of those
    slides: int  # observations that continued the stack of the one before
    breaks: int  # observations that did not

    @property
    def size(self) -> float:
        return self.frames * self.record


class Chooser:
    """The store adds each row to `written`, and calls `observe` once that reaches `next_look`."""

    def __init__(
        self,
        grid: Grid,
        row: RowType,
        codecs: Set[Codec],
        stage: Stage | None,
        narrowing: Narrowing | None = None,
    ) -> None:
        """`row` is as that narrowing leaves it. `codecs` are those to choose among, and a `stage`
        is one that the user asked for.
        """
        self._grid, self._row, self._codecs, self._stage = grid, row, codecs, stage
        first = Encoding(Codec.DELTA, stage) if Codec.DELTA in codecs else DENSE
        self.first = first.under(narrowing)
        self.adapts = Codec.DENSE in codecs and len(codecs) > 1
        stacks = Codec.PIXELS in codecs or not grid.by_env  # a segment of deltas has no stack
        self._stacks = (
            stacks and not self.first.is_dense and bool(possible_stacks(row.shape, row.size))
        )
        self._evidence = _SEGMENT_EVIDENCE_STEPS if grid.by_env else _EVIDENCE_STEPS * grid.columns
        self.written = 0
        self.is_scattered = False  # whether the samples are of all rows, and not of the latest
        self.next_look = (
            (grid.columns + (2 if grid.by_env else 1)) * grid.envs
            if self._stacks or len(codecs) > 1
            else NEVER
        )
        self._next_stack_look = self._next_survey = 0  # in batches
        self._surveyed_size = 0.0
        self._next_sprite_trial = 0  # in rows
        self._sprite_trials = deque[float](maxlen=2)  # the record sizes that the latest ones found
        self._proposed: Encoding | None = None  # by the last survey, and not yet confirmed

    @property
    def is_early(self) -> bool:
        return self.written <= EARLY_BATCHES * self._grid.envs

    def grow(self, grid: Grid, codecs: Set[Codec]) -> bool:
        """False if the larger store has other codecs, and so needs a new chooser."""
        self._grid = grid
        return codecs == self._codecs

    def allows(self, encoding: Encoding) -> bool:
        return encoding.codec in self._codecs and (self.adapts or encoding.stage == self._stage)

    def observe(self, current: Encoding, counts: np.ndarray, sample: Sampler) -> Encoding | None:
        """The encoding for the rows to come, or None if there is no news. It resets the counts."""
        age, cost = self.written // self._grid.envs, self._take_cost(counts)
        self._look_in(wait := min(age // 4, self._longest_look_wait(current)))
        may_fail = self.adapts and not current.stage  # a stage shrinks what the tally counts
        saves_little = bool(cost and may_fail and cost.size >= _FAILED_SHARE * self._row.size)
        stopped_sliding = bool(cost and current.stack != FLAT and 8 * cost.slides < cost.breaks)
        changed = cost and not 1 / _CHANGED < self._surveyed_size / (cost.size + LINE) < _CHANGED
        if changed:  # this tally mixes the data before the change and after it, so look again soon
            self._look_in(self._evidence)
        if cost and (changed or age >= self._next_survey):
            self._surveyed_size = cost.size + LINE

        if stopped_sliding or changed or age >= self._next_stack_look:
            self._next_stack_look = age + min(age // 4, _LONGEST_SURVEY_WAIT)
            if (stack := self._stack_for(current, cost, stopped_sliding, sample)) != current.stack:
                self._next_survey = 0  # the codecs must be weighed again on the new stack's frames
                self._look_in(self._evidence)
                return current._replace(stack=stack)
        if len(self._codecs) == 1 or (cost and self._is_calm(current, cost)):
            self._proposed = None
            return current._replace(stage=self._stage)
        if not (age >= self._next_survey or self._proposed or saves_little or changed):
            return None
        chosen = (
            self._choose(current, cost, sample, saves_little) if cost or current.is_dense else None
        )
        if chosen is None or self._proposed:
            self._next_survey = 0
            self._look_in(max(self._evidence, wait // 2))
            return None
        self._next_survey = age + self._survey_wait(age, chosen)
        return chosen

    def put_off(self, laps: float) -> None:
        """Do not look for so many laps."""
        self._look_in(int(laps * self._grid.batches))

    def choose_for_all(self, current: Encoding, sample: Sampler) -> Encoding:
        """For rows that are all coded again, from a sample of them. It is never dense."""
        if len(self._codecs) == 1 or self._grid.by_env:
            return current
        self.is_scattered = True
        chosen, self._proposed = self._choose(current, None, sample, False), None
        return current if chosen is None or chosen.is_dense else chosen

    def _stack_for(
        self, current: Encoding, cost: Cost | None, stopped_sliding: bool, sample: Sampler
    ) -> Stack:
        slides = cost and cost.slides > cost.breaks
        if not self._stacks or self._grid.by_env or current.is_dense or slides:
            return current.stack
        rows = sample(min(3 * self._evidence, self._sample_sizes()[0]), 1)
        return stack_in(rows, self._row, self._grid.columns) or (
            FLAT if stopped_sliding else current.stack
        )

    def _choose(
        self, current: Encoding, cost: Cost | None, sample: Sampler, saves_little: bool
    ) -> Encoding | None:
        """None if it is too early to tell."""
        grid, row, rows = self._grid, self._row, sample(*self._sample_sizes())
        if len(rows) < min(self._evidence, grid.batches):
            return None
        found = stack_in(rows, row, grid.columns, grid.envs == 1) if self._stacks else None
        stack = found or current.stack
        if grid.by_env:
            delta = cost.record if cost and current.codec is Codec.DELTA else None
            measured = survey_segments(rows, row, stack, delta, Codec.PIXELS in self._codecs)
        else:
            batches = 2 * grid.columns
            envs = min(_SURVEYED_ENVS, grid.envs, 2 * _SURVEYED_BYTES // (batches * row.size))
            across = sample(batches, envs) if envs > 2 * rows.shape[1] else None
            measured = survey(rows, row, stack, grid.columns, across)
        if (
            measured.distinct == 0
            and not saves_little
            and stack == current.stack
            and not current.is_dense
        ):
            self._proposed = None
            return current  # the sample has no new frame, and so says nothing of any codec
        if Codec.SPRITES in self._codecs and len(rows) >= 2 * grid.columns:
            measured = self._with_sprites(measured, current._replace(stack=stack), cost, rows)
        known = None if self.is_early or saves_little else Encoding(current.codec, current.stage)
        access = (
            policy.streamed(row.size)
            if grid.by_env
            else policy.sampled(grid.columns, self.is_scattered)
        )
        chosen = policy.choose(measured, known, access, self._stage).under(current.narrowing)
        if not chosen.is_dense and not (grid.by_env and chosen.codec is Codec.DELTA):
            chosen = chosen._replace(stack=stack)
        if saves_little and chosen == current:
            # The tally covers all envs and the sample only some, so the tally's failure counts.
            chosen = DENSE.under(current.narrowing)
        # Mixed encodings are slow to sample, so a change needs two surveys that agree.
        is_sure = (
            self.is_early or saves_little or grid.by_env or chosen in (current, self._proposed)
        )
        self._proposed = None if is_sure else chosen
        return chosen

    def _with_sprites(
        self, measured: Measurement, current: Encoding, cost: Cost | None, rows: np.ndarray
    ) -> Measurement:
        """A trial takes as long as some dozen writes, so they soon become rare."""
        is_favoured = Codec.SPRITES in (current.codec, self._proposed and self._proposed.codec)
        if not is_favoured and self.written < self._next_sprite_trial:
            return measured
        trials, columns = self._sprite_trials, self._grid.columns

        def at_best() -> float:
            """A trial sees one env at one time, so it takes two in a row to change the codec."""
            size = sprite_bytes(rows, self._row, current.stack, columns)
            trials.append(size)
            wait = self.written // 2 if self.is_early else 5 * self.written
            if measured.pixels and 2 * size < measured.pixels.record_bytes:
                wait = 0  # the next survey may confirm it
            self._next_sprite_trial = self.written + min(wait, self._grid.slots)
            return min(trials) if current.codec is Codec.SPRITES else max(trials)

        is_grey = not framing_for(self._row, current.stack).geometry.plane
        actual = cost.record if cost and not self.is_early else None
        return policy.with_sprites(measured, current.codec, actual, columns, is_grey, at_best)

    def _take_cost(self, counts: np.ndarray) -> Cost | None:
        slides, breaks, observations, frames, records, size = counts[: tally.REPEATS].tolist()
        grid = self._grid
        if observations < max(1, min(self._evidence, grid.batches - 1) * grid.envs):
            return None
        counts[: tally.REPEATS] = 0
        return Cost(frames / observations, size / max(1, records), slides, breaks)

    def _is_calm(self, current: Encoding, cost: Cost) -> bool:
        """Whether deltas do so well that nothing else needs measuring."""
        as_image = Codec.PIXELS in self._codecs and is_image(self._row, current.stack)
        calm = policy.is_calm(self._row.size // current.stack.frames, cost.record, as_image)
        has_few_new_frames = cost.frames * self._grid.columns < _MOST_NEW_FRAMES
        return calm and has_few_new_frames and current.codec is Codec.DELTA

    def _sample_sizes(self) -> tuple[int, int]:
        size, least = self._row.size, self._evidence
        batches = min(_SURVEYED_BATCHES, max(least, 4 * _SURVEYED_BYTES // size))
        if self.is_scattered:  # one stretch must not decide for all rows
            envs = min(_SURVEYED_ENVS, 1 + 8 * _SURVEYED_BYTES // (least * size))
            return max(least, min(batches, 4 * _SURVEYED_BYTES // (envs * size))), envs
        return batches, min(_SURVEYED_ENVS, 1 + _SURVEYED_BYTES // (batches * size))

    def _look_in(self, batches: int) -> None:
        odd = batches | 1  # so that looks fall on obs and next_obs alike
        self.next_look = self.written + odd * self._grid.envs

    def _longest_look_wait(self, current: Encoding) -> int:
        # If short rows turn to noise, their index soon passes `auto`'s bound, so look more often.
        looks, width = _LOOKS_A_LAP, self._row.size // current.stack.frames
        if not current.is_dense and not self._grid.by_env:
            looks = max(looks, _SHORT_FRAME_LOOK_BYTES // max(width, LINE))
        return min(_LONGEST_LOOK_WAIT, self._grid.batches // looks)

    def _survey_wait(self, age: int, chosen: Encoding) -> int:
        """The size of uncoded rows never shows that a codec would now work. Only a survey does, and
        it has to come soon for the next lap to give their memory back.
        """
        wait = min(age // 4 if self.is_early else age, _LONGEST_SURVEY_WAIT)
        if chosen.codec in (Codec.DENSE, Codec.FRAMES):
            lap = self._grid.batches
            return min(
                wait, max(lap // _LOOKS_A_LAP, min(lap, _LEAST_LAP_WAIT)), 4 * _LONGEST_LOOK_WAIT
            )
        return wait
