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
from puffer_ext.store.locks import ReadWriteLock
from puffer_ext.store.memory.region import out_of_memory
from puffer_ext.store.policy import Encoding
from puffer_ext.store.protocol import Slots, Storage, slots_of
from puffer_ext.store.rows import RowType, require_positive
from puffer_ext.store.segments.coded import CodedSegments, bounded_page_bytes
from puffer_ext.store.stats import Stats, make_stats

T = TypeVar("T")

_SAMPLED_SEGMENTS, _SAMPLED_BYTES = 16, 1 << 18
_STEPS_BETWEEN_LOOKS = 16
_MERGED_AT_ONCE_BYTES = 1 << 24


class SegmentStore:
    """Fast when written step by step and read in whole segments. Step t of segment i is slot
    i * horizon + t, and any slot may be written at any time, from any thread.
    """

    def __init__(
        self,
        segments: int,
        horizon: int,
        shape: Sequence[int],
        dtype: DTypeLike,
        method: str | Method = "auto",
    ) -> None:
        require_positive(segments=segments, horizon=horizon)
        self.method = parse_method(method)
        self.row_type = RowType(shape, dtype)
        self.segments, self.horizon = int(segments), int(horizon)
        self.layout = Layout((self.segments, self.horizon), self.row_type.shape, (self.horizon, 1))
        self.notices = Notices()
        self.changes = 0  # grows with every write and clear, so a copy can tell that it is stale
        self._raw_bytes = self.segments * self.horizon * self.row_type.size
        self._lock = ReadWriteLock()
        self._cleared_at = self._peak = 0
        self._seconds = 0.0
        is_auto = self.method.name == "auto"
        self._adapts = is_auto and bounded_page_bytes(self.horizon, self.row_type.size) is not None
        coded = self._adapts if is_auto else self.method.name != "none"
        self._encoding = Encoding(coded, self.method.stage)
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
            if self._encoding.coded and isinstance(slots, range) and slots:
                self._write_coded_step(slots, rows)
            else:
                self._merge()
                self._storage.write(slots, rows)
        except MemoryError as error:
            raise self._out_of_memory(error, self._held_bytes()) from None
        self._seconds += clock() - began

    def _write_coded_step(self, slots: range, rows: np.ndarray) -> None:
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
        # A rollout that needs zstd to fit cannot wait for the next one to get it.
        if self._adapts and step % _STEPS_BETWEEN_LOOKS == 2 and coded and not coded.stage:
            measured = policy.measure(rows[:4], coded.mean_delta_bytes)
            coded.stage = policy.choose(measured, self._encoding).stage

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
            stale = (np.arange(self.horizon) >= written[part, None]).ravel()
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
        if encoding.coded != self._encoding.coded:
            self._storage = self._new_storage(encoding)  # not resident until the old one is gone
        elif coded:
            coded.erase(range(self.segments * self.horizon))
            coded.stage = encoding.stage
        self._encoding = encoding
        self._seconds += clock() - began

    def _next_encoding(self) -> Encoding:
        """The next rollout's, from the one that is ending."""
        if not self._adapts:
            return self._encoding
        size, coded = self.row_type.size, self._coded
        full = np.arange(self.segments, dtype=np.int64)
        if coded:
            if policy.is_calm(size, coded.mean_delta_bytes):
                return policy.DELTA
            full = full[coded.steps.array == self.horizon]
        if not len(full):
            return self._encoding
        count = min(_SAMPLED_SEGMENTS, len(full), 1 + _SAMPLED_BYTES // (self.horizon * size))
        sample = self._storage.read(full[:: len(full) // count][:count].copy(), self.horizon)
        sample = sample.reshape(count, self.horizon, size)
        if coded:
            delta = coded.mean_delta_bytes
        else:
            delta = sum(map(delta_bytes, sample)) / (count * (self.horizon - 1))
        return policy.choose(policy.measure(sample[:, -1], delta), self._encoding)

    def _new_storage(self, encoding: Encoding) -> Storage:
        size = self.row_type.size
        try:
            if encoding.coded:
                return CodedSegments(self.segments, self.horizon, size, encoding.stage)
            return DenseRows(size, self.segments * self.horizon)
        except MemoryError as error:
            raise self._out_of_memory(error, 0) from None

    def _held_bytes(self) -> int:
        return self._storage.held_bytes + (self._older.held_bytes if self._older else 0)

    def _out_of_memory(self, error: MemoryError, held: int) -> MemoryError:
        return out_of_memory(error, self.layout.shape, self._raw_bytes, held)
