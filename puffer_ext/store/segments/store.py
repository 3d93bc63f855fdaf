"""The store behind a rollout's (segments, horizon, *obs) array."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from puffer_ext.codec import Method, Packed, clock, parse_method
from puffer_ext.codec.delta.chunks import delta_bytes
from puffer_ext.store import policy
from puffer_ext.store.array.layout import Layout
from puffer_ext.store.array.notices import Notices
from puffer_ext.store.dense import DenseRows
from puffer_ext.store.framing import framing_for, is_image
from puffer_ext.store.locks import ReadWriteLock
from puffer_ext.store.memory.guard import Guard, out_of_memory
from puffer_ext.store.policy import Codec, Encoding, Measurement
from puffer_ext.store.pool.pool import FramePool
from puffer_ext.store.protocol import Slots, Storage, as_array, slots_of
from puffer_ext.store.rows import RowType, require_positive
from puffer_ext.store.segments.coded import CodedSegments, bounded_page_bytes
from puffer_ext.store.stacks import FLAT
from puffer_ext.store.stats import Stats, make_stats
from puffer_ext.store.survey import packed_bytes, stack_in, survey

T = TypeVar("T")

_SAMPLED_SEGMENTS, _SAMPLED_BYTES = 16, 1 << 18
_STEPS_BETWEEN_LOOKS, _FIRST_LOOK = 16, 2
_SURVEYED_STEPS = 16
_LEAST_POOLED_HORIZON, _POOL_INDEX_BYTES = 16, 128
_POOLED = Codec.FRAMES, Codec.PIXELS
_MERGED_AT_ONCE_BYTES = 1 << 24
_CURES = "Use a smaller batch, or a stronger method such as zstd1."


class SegmentStore:
    """Fast when written step by step and read in whole segments. Step t of segment i is slot
    i * horizon + t, and any slot may be written at any time, from any thread.

    With `packable`, it keeps to the encodings that `pack` can hand to another decoder.
    """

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
        self.method = parse_method(method)
        self.row_type = RowType(shape, dtype)
        self.segments, self.horizon = int(segments), int(horizon)
        self.layout = Layout((self.segments, self.horizon), self.row_type.shape, (self.horizon, 1))
        self.notices = Notices()
        self.changes = 0  # grows with every write and clear, so a copy can tell that it is stale
        self._raw_bytes = self.segments * self.horizon * self.row_type.size
        self._lock, self._guard = ReadWriteLock(), Guard()
        self._cleared_at = self._peak = 0
        self._ended_at = -1  # `changes` when dense segments last got their final step
        self._seconds = 0.0
        is_auto, size = self.method.name == "auto", self.row_type.size
        self._adapts = is_auto and bounded_page_bytes(self.horizon, size) is not None
        coded = self._adapts if is_auto else self.method.name != "none"
        self._encoding = Encoding(Codec.DELTA, self.method.stage) if coded else policy.DENSE
        self._stack = FLAT  # that a pool would use
        pools = is_image(self.row_type, FLAT) and horizon >= _LEAST_POOLED_HORIZON and not packable
        # A pool holds each segment's latest observation twice, and noise must fit `auto`'s bound.
        bounded = pools and 1 + 1 / horizon + _POOL_INDEX_BYTES / size < policy.MOST_OVERHEAD
        self._pools = (self._adapts and bounded) or (pools and self.method.stage is not None)
        # The rollout before, while one that began without `clear` has not yet overwritten it all.
        self._older: Storage | None = None
        self._storage = self._new_storage(self._encoding)

    def write(self, first: int, stop: int, step: int, value: Any) -> None:
        """Write one step of segments `first` to `stop`."""
        slots = range(first * self.horizon + step, stop * self.horizon, self.horizon)
        self._lock.write(self._assign, slots, self.row_type.rows(value, len(slots)))

    def assign(self, slots: Slots, rows: np.ndarray) -> None:
        """Write (len(slots), size) bytes to ascending slots."""
        self._lock.write(self._assign, slots, rows)

    def _assign(self, slots: Slots, rows: np.ndarray) -> None:
        began = clock()
        self.changes += 1
        try:
            self._guard.credit -= rows.size
            if self._guard.credit < 0:
                self._guard.check(self._held_bytes(), rows.size)
            is_step = isinstance(slots, range) and len(slots) > 0
            if is_step and self._encoding.codec is Codec.DENSE:
                self._note_dense_step(slots)
            if is_step and self._encoding.codec is Codec.DELTA:
                self._write_coded_step(slots, rows)
            else:
                self._merge()
                self._storage.write(slots, rows)
        except MemoryError as error:
            raise self._out_of_memory(error, self._held_bytes()) from None
        self._seconds += clock() - began

    def _note_dense_step(self, slots: Any) -> None:
        """A rollout that begins without `clear` may be worth coding again, too."""
        if slots.start == 0 and self._adapts and self._ended_at == self.changes - 1:
            self._merge()
            if (encoding := self._next_encoding()).codec is not Codec.DENSE:
                storage = self._new_storage(encoding)
                self._older, self._storage, self._encoding = self._storage, storage, encoding
        elif slots[-1] % self.horizon == self.horizon - 1:
            self._ended_at = self.changes

    def _write_coded_step(self, slots: Any, rows: np.ndarray) -> None:
        step = slots.start % self.horizon
        if step == 0 and self._is_full():
            # Coding every segment again at every step would take `horizon` times as long.
            encoding = self._next_encoding()
            older, storage = self._storage, self._new_storage(encoding)
            self._older, self._storage, self._encoding = older, storage, encoding
        coded = self._coded
        if self._older and not (coded and coded.appends(slots)):
            self._merge()
        self._storage.write(slots, rows)
        if self._older and step + 1 == self.horizon and self._is_full():
            self._drop_older()
        if coded and step % _STEPS_BETWEEN_LOOKS == _FIRST_LOOK and not self._older:
            self._look(coded, slots)

    def _look(self, coded: CodedSegments, slots: range) -> None:
        """A rollout that needs another encoding to fit cannot wait for the next one to get it."""
        begun = int(coded.steps.array.sum())
        may_pool = self._pools and begun <= (_FIRST_LOOK + 1) * self.segments
        if not (may_pool or (self._adapts and not coded.stage)) or self._is_calm(coded):
            return
        latest = np.add.outer(
            as_array(slots[: _SAMPLED_SEGMENTS // 4]), np.arange(-_FIRST_LOOK, 1, dtype=np.int64)
        )
        sample = coded.read(latest.ravel()).reshape(*latest.shape, -1)
        encoding = self._choose(sample, may_pool)
        if encoding.codec not in _POOLED:
            coded.stage = encoding.stage
            return
        pool, steps = self._new_storage(encoding), coded.steps.array
        for segment in np.flatnonzero(steps).tolist():
            own = range(segment * self.horizon, segment * self.horizon + int(steps[segment]))
            pool.write(own, coded.read(as_array(own)))
        self._peak = max(self._peak, coded.held_bytes + pool.held_bytes)
        self._storage, self._encoding = pool, encoding

    def read(self, slots: np.ndarray) -> np.ndarray:
        return self.row_type.from_bytes(self._reading(self._read, slots.ravel(), 1), slots.shape)

    def read_segments(self, ids: np.ndarray) -> np.ndarray:
        data = self._reading(self._read, ids, self.horizon)
        return self.row_type.from_bytes(data, (*ids.shape, self.horizon))

    def pack(self, ids: np.ndarray) -> Packed | None:
        """Those segments for another decoder, or None while they are held dense.

        Job i fills segment i of the batch. Rows under 64 bytes are padded to that width.
        """
        return self._reading(lambda: self._storage.pack(ids, self.horizon))

    def clear(self) -> None:
        """Begin a rollout. Coded segments give up the last one's steps, and read as zeros."""
        self._lock.write(self._clear)

    def stats(self) -> Stats:
        held = self._lock.read(self._held_bytes)
        return make_stats(self._raw_bytes, held, self._peak, self._seconds)

    def check(self) -> None:
        """Assert the store's invariants."""
        self._storage.check()

    @property
    def is_staged(self) -> bool:
        """Whether `pack` has to unpack a second stage, and so gives more than is held."""
        return bool(self._coded and self._coded.stage)

    @property
    def _coded(self) -> CodedSegments | None:
        return self._storage if isinstance(self._storage, CodedSegments) else None

    def _is_full(self) -> bool:
        return bool(self._coded and self._coded.steps.all_are(0, self.segments, self.horizon))

    def _reading(self, work: Callable[..., T], *arguments: Any) -> T:
        while True:
            done = self._lock.read(lambda: None if self._older else [work(*arguments)])
            if done:
                return done[0]
            self._lock.write(self._merge)

    def _read(self, ids: np.ndarray, run: int) -> np.ndarray:
        began = clock()
        data = self._storage.read(ids, run)
        self._seconds += clock() - began
        return data

    def _merge(self) -> None:
        """Take from the older rollout every step that has not been overwritten."""
        if self._older is None:
            return
        written = self._coded.steps.array if self._coded else np.zeros(self.segments, np.int64)
        ids = np.flatnonzero(written < self.horizon).astype(np.int64)
        parts = 1 + len(ids) * self.horizon * self.row_type.size // _MERGED_AT_ONCE_BYTES
        for part in np.array_split(ids, parts):
            stale = (np.arange(self.horizon, dtype=np.int64) >= written[part, None]).ravel()
            slots = slots_of(part, self.horizon)[stale]
            self._storage.write(slots, self._older.read(part, self.horizon)[stale])
        self._drop_older()

    def _drop_older(self) -> None:
        self._peak = max(self._peak, self._held_bytes())
        self._older = None

    def _clear(self) -> None:
        if self.changes == self._cleared_at:
            return
        began = clock()
        self._drop_older()
        self._cleared_at = self.changes = self.changes + 1
        encoding, coded = self._next_encoding(), self._coded
        if encoding.codec is not self._encoding.codec or encoding.codec in _POOLED:
            self._storage = self._new_storage(encoding)  # not resident until the old one is gone
        elif coded:
            coded.erase(range(self.segments * self.horizon))
            coded.stage = encoding.stage
        self._encoding = encoding
        self._seconds += clock() - began

    def _next_encoding(self) -> Encoding:
        """The next rollout's, from the one that is ending."""
        if not (self._adapts or self._pools):
            return self._encoding
        size, coded = self.row_type.size, self._coded
        full = np.arange(self.segments, dtype=np.int64)
        if coded:
            if self._is_calm(coded):
                return Encoding(Codec.DELTA, self.method.stage)
            full = full[coded.steps.array == self.horizon]
        if not len(full):
            return self._encoding
        count = min(_SAMPLED_SEGMENTS, len(full), 1 + _SAMPLED_BYTES // (self.horizon * size))
        sample = self._storage.read(full[:: len(full) // count][:count].copy(), self.horizon)
        return self._choose(sample.reshape(count, self.horizon, size), self._pools)

    def _is_calm(self, coded: CodedSegments) -> bool:
        return policy.is_calm(self.row_type.size, coded.mean_delta_bytes, self._pools)

    def _choose(self, segments: np.ndarray, may_pool: bool) -> Encoding:
        """From (segments, steps, size) bytes."""
        row, coded, steps = self.row_type, self._coded, segments.shape[1]
        if coded:
            delta = coded.mean_delta_bytes
        else:
            delta = sum(map(delta_bytes, segments)) / (len(segments) * (steps - 1))
        if may_pool:
            sample = np.ascontiguousarray(segments[:, -_SURVEYED_STEPS:].swapaxes(0, 1))
            self._stack = stack_in(sample, row, 1) or self._stack
            measured = survey(sample, row, self._stack, max(2, len(sample) // 2))
            # Segments of deltas know no stack: each step is one record of all its frames.
            measured = measured._replace(
                followed=measured.depth, delta_bytes=delta / measured.depth
            )
        else:
            packed = packed_bytes(segments[:, -1], delta)
            measured = Measurement(row.size, 1, 1, None, delta, None, packed)
        return policy.choose(measured, self._encoding, policy.streamed(row.size), self.method.stage)

    def _new_storage(self, encoding: Encoding) -> Storage:
        size, slots = self.row_type.size, self.segments * self.horizon
        try:
            if encoding.codec is Codec.DENSE:
                return DenseRows(size, slots)
            if encoding.codec is Codec.DELTA:
                return CodedSegments(self.segments, self.horizon, size, encoding.stage)
            framing = framing_for(self.row_type, self._stack)
            return FramePool(slots, self.segments, framing, encoding, self.horizon)
        except MemoryError as error:
            raise self._out_of_memory(error, 0) from None

    def _held_bytes(self) -> int:
        return self._storage.held_bytes + (self._older.held_bytes if self._older else 0)

    def _out_of_memory(self, error: MemoryError, held: int) -> MemoryError:
        return out_of_memory(error, self.layout.shape, self._raw_bytes, held, _CURES)
