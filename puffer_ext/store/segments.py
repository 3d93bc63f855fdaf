"""The store behind PuffeRL's (segments, horizon, *obs) array."""

from collections.abc import Sequence, Set
from contextlib import suppress

import numpy as np
from numpy.typing import DTypeLike

from puffer_ext.auto import policy
from puffer_ext.codec import Method, Packed, clock
from puffer_ext.engines.encoding import Codec, Encoding
from puffer_ext.engines.pieces import blocks, rows_a_piece
from puffer_ext.engines.rows import RowType, require_positive
from puffer_ext.engines.segments.steps import SteppedEngine
from puffer_ext.memory.slots import Slots
from puffer_ext.store.host import HostStore
from puffer_ext.store.order import Order
from puffer_ext.store.parts import Parts


class SegmentStore(HostStore):
    """A segment takes an env's place. Fast when written step by step and read in whole segments.

    Its encoding mostly changes between rollouts, since a batch from two parts is slow to read.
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
        self._packable = packable
        super().__init__(horizon, segments, shape, dtype, method)
        self._next = self._parts.current.encoding  # the next rollout's
        self._began_at = 0  # the rows that had been written before this one
        self.order = Order([((segments, horizon), (1, segments), 0)])

    def _codecs(self, row: RowType) -> Set[Codec]:
        return policy.segment_codecs(self.method, self.grid, row, self._packable)

    @property
    def is_staged(self) -> bool:
        """Whether `pack` has to unpack a second stage, and so gives more than is held."""
        return self._parts.current.stage is not None

    def clear(self) -> None:
        """Begin a rollout. Every step reads as zeros until it is written, unless it is on loan."""
        self.settle()
        self._change(self._clear)

    def _clear(self) -> None:
        if not self._parts.filled:
            return
        if self.loans:
            self.loans.distrust()
        began, old, held = clock(), self._parts, self._held_bytes()
        self._look_back()
        engine = old.current
        if isinstance(engine, SteppedEngine) and engine.adopt(self._next):
            engine.clear()
        else:
            try:
                engine = self._new_engine(self._next)  # not resident until the old one is gone
            except MemoryError as error:
                raise self._out_of_memory(error, held) from None
        self._backlog.close()
        self._start_with(Parts(engine))
        self._parts.peak_bytes = max(old.peak_bytes, held)
        self._guard.take_as_usual(held)
        self._seconds += clock() - began

    def _look_back(self) -> None:
        """At the end of a rollout."""
        if self._chooser.written >= self._chooser.next_look:
            with suppress(MemoryError):
                self._next = self._choice() or self._next
        self._began_at = self._chooser.written

    def _make_room(self, slots: Slots, ahead: bool = True) -> None:
        is_step = type(slots) is range and len(slots) > 0 and slots.stop <= self.envs
        if is_step and self._chooser.written - self._began_at >= self.grid.slots:
            # A rollout has begun without `clear`. Coding every segment again at every step would
            # take `horizon` times as long, so the last one stays in a part of its own.
            self._look_back()
            current = self._parts.current.encoding
            if current.codec is Codec.DELTA or current != self._next:
                self._mover.stop()
                self._parts.switch(self._new_engine(self._next))
        super()._make_room(slots, ahead)

    def _use(self, encoding: Encoding, slots: Slots) -> None:
        parts, self._next = self._parts, encoding
        is_young = 2 * (self._chooser.written - self._began_at) < self.grid.slots
        # Images that deltas do not shrink may not fit, and so cannot wait for the next rollout.
        as_frames = encoding.codec in (Codec.FRAMES, Codec.PIXELS)
        if as_frames and parts.current.encoding.codec is Codec.DELTA:
            if is_young and not parts.older:
                super()._use(encoding, slots)
        else:
            parts.current.adopt(encoding)

    def best_order(self, slots: np.ndarray) -> np.ndarray:
        """Segment by segment, so that each is coded again only once."""
        return (slots % self.envs).argsort(kind="stable")

    def read_segments(self, ids: np.ndarray) -> np.ndarray:
        self.settle()
        data = self._reading(self._read, ids.ravel(), self.steps)
        return np.ndarray((*ids.shape, self.steps, *self.shape), self.dtype, data)

    def pack_segments(self, ids: np.ndarray) -> Packed | None:
        """Those segments for another decoder, or None unless they are held as deltas.

        Job i fills segment i of the batch. Rows under 64 bytes are padded to that width.
        """
        if self._parts.older:
            self._lock.write(self._unite_parts)
        found = self.pack(ids, self.steps)
        return found.packed if found and isinstance(found.packed, Packed) else None

    def _unite_parts(self) -> None:
        self._tell_followers()
        every = np.arange(self.envs, dtype=np.int64)
        for block in blocks(self.envs, rows_a_piece(self.steps * self.row_type.size)):
            self._mover.move(self.grid.spread(every[block], self.steps))
