"""The store behind PuffeRL's (segments, horizon, *obs) array.

A rollout overwrites every row, so no row is ever moved for the sake of a hole. The encoding changes
between rollouts, since a batch from two parts is slow to read. Within a rollout, all rows so far
are coded again if a write does not fit the narrowing. In its first half, they also are for a
narrower narrowing, and for images that deltas do not shrink.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from puffer_ext.auto import policy
from puffer_ext.auto.chooser import Chooser
from puffer_ext.auto.narrower import Narrower
from puffer_ext.codec import Method, clock
from puffer_ext.codec.narrowing.base import Narrowing
from puffer_ext.codec.planes import PLANAR
from puffer_ext.engines.base import Engine, PackedFrames
from puffer_ext.engines.encoding import Codec, Encoding
from puffer_ext.engines.pieces import blocks, rows_a_piece
from puffer_ext.engines.registry import new_engine
from puffer_ext.engines.rows import NO_BYTES, Rows, narrowed, require_positive
from puffer_ext.engines.segments.steps import SteppedEngine
from puffer_ext.memory.guard import Guard
from puffer_ext.memory.slots import Slots
from puffer_ext.store import samples
from puffer_ext.store.order import Order
from puffer_ext.store.parted import PartedStore
from puffer_ext.store.parts import Parts
from puffer_ext.store.stats import Stats, make_stats

# Shorter rows come from envs that are so quick that narrowing would slow a rollout by a third.
_LEAST_NARROWED_NUMBERS = 1024
_FOR_IMAGES = Codec.FRAMES, Codec.PIXELS, Codec.SPRITES


class SegmentStore(PartedStore):
    """A segment takes an env's place. Fast when written step by step and read in whole segments.

    With `packable`, it keeps to the encodings that `pack` can hand to any decoder.
    """

    by_env = True
    cures = "Use a smaller batch, or a stronger method such as zstd1."

    def __init__(
        self,
        segments: int,
        horizon: int,
        shape: Sequence[int],
        dtype: DTypeLike,
        method: str | Method = "auto",
        packable: bool = False,
    ) -> None:
        require_positive(segments=segments, horizon=horizon)
        super().__init__(horizon, segments, shape, dtype, method, 1)
        self.order = Order([((self.envs, self.steps), (1, self.envs), 0)])
        self._packable, self._guard = packable, Guard()
        self._new_engine = partial(new_engine, self.grid, self.row_type)
        narrows = self.method.name != "none" and math.prod(self.shape) >= _LEAST_NARROWED_NUMBERS
        self._narrower = Narrower(self.row_type, self.grid.slots, narrows)
        self._chooser = self._new_chooser(None)
        self._next = self._chooser.first  # the next rollout's encoding
        self._rows_in_rollout = 0
        self._latest = range(0)  # the slots of the last step that was written
        try:
            self._parts = Parts(self._new_engine(self._next))
        except MemoryError as error:
            raise self._out_of_memory(error, 0) from None

    def _new_chooser(self, narrowing: Narrowing | None) -> Chooser:
        row = self.row_type.under(narrowing)
        codecs = policy.segment_codecs(self.method, self.grid, row, self._packable)
        return Chooser(self.grid, row, codecs, self.method.stage, narrowing)

    @property
    def is_staged(self) -> bool:
        """Whether `pack` has to unpack a second stage, and so gives more than is held."""
        return self._parts.current.stage is not None

    @property
    def narrowing(self) -> Narrowing | None:
        return self._parts.current.narrowing

    # Writing.

    def _write(self, slots: Slots, values: tuple[Any, ...]) -> None:
        count, guard, narrower = len(slots), self._guard, self._narrower
        if not count:
            return
        began, rows = clock(), self.row_type.rows(values, count)
        is_step = type(slots) is range and slots.start % self.envs + count <= self.envs
        try:
            if is_step and slots[0] < self.envs and self._rows_in_rollout >= self.grid.slots:
                self._begin_without_clear()
            if self._chooser.written >= self._chooser.next_look:
                self._choose(is_between_rollouts=False)
            guard.credit -= count * self.row_type.size
            if guard.credit < 0:
                self._parts.release()
                guard.check(self._parts.held_bytes, count * self.row_type.size)
            if narrower.note_write(count):
                narrower.glance(rows)
            is_due = narrower.writes >= narrower.next_look and self._is_early
            if is_due or self._parts.current.narrowing:
                rows = self._narrowed(rows, is_due)
            self._parts.write(slots, rows)
        except MemoryError as error:
            raise self._out_of_memory(error, self._parts.held_bytes) from None
        if is_step:
            self._latest = slots  # type: ignore[assignment]
        self._chooser.written += count
        self._rows_in_rollout += count
        self._seconds += clock() - began

    @property
    def _is_early(self) -> bool:
        """Whether so little of the rollout is written that coding it again is worth the time."""
        return 2 * self._rows_in_rollout < self.grid.slots

    def _narrowed(self, rows: Rows, is_due: bool) -> Rows:
        """The rows as the current part takes them afterwards."""
        current = self._parts.current.narrowing
        as_current = narrowed(rows, current)  # None if they do not fit
        if as_current and not is_due:
            return as_current
        chosen = self._narrower.choose(rows, current, bool(as_current), self._parts.narrowings)
        try:
            is_done = chosen is current or self._narrow_to(chosen)
        except MemoryError:
            if as_current is None:
                raise
            is_done = False  # the new part would only have saved memory
        if not is_done:
            self._narrower.put_off()  # the rollout's earlier rows do not fit, so look again later
            if as_current is None:
                self._narrow_to(None)
        as_chosen = narrowed(rows, self._parts.current.narrowing)
        assert as_chosen
        return as_chosen

    def _narrow_to(self, narrowing: Narrowing | None) -> bool:
        chooser = self._new_chooser(narrowing)
        if (engine := self._coded_again(self._parts.current.read_wide, chooser.first)) is None:
            return False
        self._chooser, self._next = chooser, chooser.first
        self._parts.replace_current(engine)
        return True

    def best_order(self, slots: np.ndarray) -> np.ndarray:
        """Segment by segment, so that each is coded again only once."""
        return (slots % self.envs).argsort(kind="stable")

    def clear(self) -> None:
        """Begin a rollout. Every step reads as zeros until it is written, unless it is on loan."""
        self.settle()
        self._change(self._clear)

    def _clear(self) -> None:
        if not self._parts.filled:
            return
        began, old, held = clock(), self._parts, self._parts.held_bytes
        self._end_rollout()
        if self.loans:
            self.loans.distrust()
        engine = old.current
        if isinstance(engine, SteppedEngine) and engine.adopt(self._next):
            engine.clear()
        else:
            try:
                engine = self._new_engine(self._next)  # not resident until the old one is gone
            except MemoryError as error:
                raise self._out_of_memory(error, held) from None
        self._parts = Parts(engine)
        self._parts.peak_bytes = max(old.peak_bytes, held)
        self._guard.take_as_usual(held)
        self._seconds += clock() - began

    def _begin_without_clear(self) -> None:
        """A rollout has begun without `clear`, so the last one must stay until it is overwritten.

        Each step would code a segment of deltas all over again, so the new rollout gets a new part.
        So it does under sprites, whose atlas would else serve two rollouts.
        """
        if self._parts.older:  # some segments were left out, and a third part would stay as well
            self._unite_parts()
        self._end_rollout()
        current = self._parts.current.encoding
        if current.codec in (Codec.DELTA, Codec.SPRITES) or current != self._next:
            self._parts.switch(self._new_engine(self._next))

    def _end_rollout(self) -> None:
        if self._chooser.written >= self._chooser.next_look:
            self._choose(is_between_rollouts=True)
        self._rows_in_rollout = 0

    def _choose(self, is_between_rollouts: bool) -> None:
        """Should memory run out, the encoding stays as it is."""
        parts, current = self._parts, self._parts.current
        if self._chooser.first.narrowing is not current.narrowing:  # after a Ctrl-C in `_narrow_to`
            self._chooser = self._new_chooser(current.narrowing)
        chooser = self._chooser
        sample = partial(samples.before_step, parts, self._latest, chooser.written // self.envs)
        with suppress(MemoryError):
            if not (encoding := chooser.observe(current.encoding, current.tally, sample)):
                return
            self._next = encoding
            if is_between_rollouts or current.adopt(encoding):
                return
            # Images that deltas do not shrink could exhaust the memory before the next rollout.
            is_urgent = current.encoding.codec is Codec.DELTA and encoding.codec in _FOR_IMAGES
            if (
                is_urgent
                and self._is_early
                and (new := self._coded_again(current.read_wide, encoding))
            ):
                parts.replace_current(new)

    def _coded_again(
        self, read: Callable[[np.ndarray], np.ndarray], encoding: Encoding
    ) -> Engine | None:
        """A new part with the rows that `read` gives, or None if its narrowing cannot take them."""
        engine, steps = self._new_engine(encoding), -(-self._parts.filled // self.envs)
        every = np.arange(self.envs if steps else 0, dtype=np.int64)
        for block in blocks(len(every), rows_a_piece(steps * self.row_type.size)):
            slots = self.grid.spread(every[block], steps)
            wide = read(slots)
            # Steps that a segment has not reached stay unwritten, so that adding them is quick.
            has_bytes = wide.max(axis=1, initial=0) > 0
            rows = narrowed((wide[has_bytes].ravel(), NO_BYTES, PLANAR), encoding.narrowing)
            if rows is None:
                return None
            if has_bytes.any():
                engine.write(slots[has_bytes], rows)
        return engine

    def _unite_parts(self) -> None:
        """Put all rows in one new part. That leaves the old ones as they are, for any twin."""
        old, encoding = self._parts, self._parts.current.encoding.for_another_store()
        chooser = self._new_chooser(encoding.narrowing)
        if (engine := self._coded_again(old.read, encoding)) is None:
            chooser = self._new_chooser(None)
            engine = self._coded_again(old.read, chooser.first)
            self._narrower.put_off()  # later rollouts may fit a narrowing again
        assert engine
        new = Parts(engine)
        new.filled, new.peak_bytes = (
            old.filled,
            max(old.peak_bytes, old.held_bytes + new.held_bytes),
        )
        self._parts, self._chooser, self._next = new, chooser, engine.encoding

    def _copy_bytes(self) -> None:
        self._narrower, self._guard = self._narrower.copy(), Guard()
        self._unite_parts()

    # Reading.

    def read_segments(self, ids: np.ndarray) -> np.ndarray:
        self.settle()
        data = self._lock.read(self._read, ids.ravel(), self.steps)
        return np.ndarray((*ids.shape, self.steps, *self.shape), self.dtype, data)

    def pack_segments(self, ids: np.ndarray) -> PackedFrames | None:
        """Those segments for another decoder, or None unless they are held as deltas.

        Job i fills segment i of the batch. Rows under 64 bytes are padded to that width.
        """
        if self._parts.older:
            self._lock.write(self._unite_parts)
        is_delta = self._parts.current.encoding.codec is Codec.DELTA
        return self.pack(ids, self.steps) if is_delta else None

    def stats(self) -> Stats:
        self.settle()
        held, raw = (
            self._lock.read(lambda: self._parts.held_bytes),
            self.grid.slots * self.row_type.size,
        )
        return make_stats(raw, held, self._parts.peak_bytes, self._seconds)
