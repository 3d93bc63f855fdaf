"""The stand-in for a rollout's (segments, horizon, *obs) array."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from puffer_ext.codec import Method, Packed, clock, parse_method
from puffer_ext.codec.delta.chunks import delta_bytes
from puffer_ext.store import auto
from puffer_ext.store.indexing import StandIn, position, positions, span
from puffer_ext.store.memory.region import out_of_memory
from puffer_ext.store.rows import RowType, require_positive
from puffer_ext.store.segments.coded import CodedSegments, DenseSegments, bounded_page_bytes
from puffer_ext.store.segments.steps import StepCounts
from puffer_ext.store.stats import Stats, make_stats

_SAMPLED_BYTES = 1 << 18


class SegmentStore(StandIn):
    """Written as `[rows, t] = obs`, step by step, and read as `[idx]`, in whole segments.

    Writing step 0 starts those segments anew. Steps that are not yet written read as zeros.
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
        self._row = RowType(shape, dtype)
        self._segments, self._horizon = int(segments), int(horizon)
        self.shape = (self._segments, self._horizon, *self._row.shape)
        self.dtype = self._row.dtype
        self._raw_bytes = self._segments * self._horizon * self._row.size
        self._steps = StepCounts(self._segments, self._horizon)
        self._peak = 0
        self._seconds = 0.0
        is_auto = self.method.name == "auto"
        self._adapts = is_auto and bounded_page_bytes(self._horizon, self._row.size) is not None
        self._storage: CodedSegments | DenseSegments
        self._allocate(self._adapts if is_auto else self.method.name != "none")

    def __setitem__(self, index: tuple[Any, Any], value: Any) -> None:
        began = clock()
        if not isinstance(index, tuple) or len(index) != 2:
            raise IndexError(f"Segments are written as [rows, t] = obs, not as [{index!r}].")
        first, stop = span(index[0], self._segments)
        step = position(index[1], self._horizon)
        rows = self._row.rows(value, stop - first)
        if step:
            self._steps.require(first, stop, step)
        elif stop - first == self._segments:
            self._start_over()
        try:
            self._storage.write(first, step, rows)
        except MemoryError as error:
            raise self._out_of_memory(error, self._held_bytes()) from None
        self._steps.set(first, stop, step + 1)
        # A rollout that needs zstd to fit cannot wait for the next one to get it.
        if self._adapts and step % 16 == 2 and len(rows):
            self._add_stage_if_it_helps(rows[:4])
        self._seconds += clock() - began

    def __getitem__(self, index: Any) -> np.ndarray:
        began = clock()
        picked = positions(index, self._segments)
        data = self._storage.read(*self._with_steps(picked))
        self._seconds += clock() - began
        return self._row.from_bytes(data, (*picked.shape, self._horizon))

    def pack(self, index: Any) -> Packed | None:
        """Those segments for another decoder, or None while they are held dense.

        Job i fills segment i of the batch. Rows under 64 bytes are padded to that width.
        """
        if isinstance(self._storage, DenseSegments):
            return None
        return self._storage.pack(*self._with_steps(positions(index, self._segments)))

    def clear(self) -> None:
        """Empty every segment, keeping the memory for the next rollout."""
        began = clock()
        self._start_over()
        self._seconds += clock() - began

    def stats(self) -> Stats:
        return make_stats(self._raw_bytes, self._held_bytes(), self._peak, self._seconds)

    def check(self) -> None:
        """Assert the store's invariants."""
        if isinstance(self._storage, CodedSegments):
            self._storage.check()

    def _with_steps(self, picked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ids = picked.ravel()
        return ids, self._steps.array[ids].astype(np.int64)

    def _held_bytes(self) -> int:
        return self._storage.held_bytes + self._steps.array.nbytes

    def _allocate(self, coded: bool) -> None:
        sizes = self._segments, self._horizon, self._row.size
        try:
            # Neither is resident until it is written, by when the old storage is gone.
            self._storage = (
                CodedSegments(*sizes, self.method.stage) if coded else DenseSegments(*sizes)
            )
        except MemoryError as error:
            raise self._out_of_memory(error, 0) from None

    def _out_of_memory(self, error: MemoryError, held: int) -> MemoryError:
        return out_of_memory(error, self.shape, self._raw_bytes, held)

    def _start_over(self) -> None:
        if not self._steps.array.any():
            return
        self._peak = max(self._peak, self._held_bytes())
        if self._adapts:
            self._choose_storage()
        self._storage.clear()
        self._steps.array[:] = 0

    def _choose_storage(self) -> None:
        """Pick the next rollout's storage from the one that is ending."""
        size, storage = self._row.size, self._storage
        was_coded = isinstance(storage, CodedSegments)
        staged = False
        if isinstance(storage, CodedSegments) and storage.mean_delta_bytes < size / 8:
            coded = True
        else:
            full = np.flatnonzero(self._steps.array == self._horizon)
            if not len(full):
                return
            count = min(16, len(full), 1 + _SAMPLED_BYTES // (self._horizon * size))
            sample = storage.read(*self._with_steps(full[:: len(full) // count][:count]))
            if isinstance(storage, CodedSegments):
                delta = storage.mean_delta_bytes
            else:
                delta = sum(map(delta_bytes, sample)) / (count * (self._horizon - 1))
            staged = auto.wants_stage(sample[:, -1], delta)
            # Narrow rows code much more slowly than they copy unless few of their bytes change.
            coded = staged or delta < size * (0.8 if size >= auto.STAGED_WIDTH else 1 / 3)
        if coded != was_coded:
            self._allocate(coded)
        if isinstance(self._storage, CodedSegments):
            self._storage.stage = auto.STAGE if staged else None

    def _add_stage_if_it_helps(self, rows: np.ndarray) -> None:
        storage = self._storage
        if isinstance(storage, CodedSegments) and storage.stage is None:
            helps = auto.wants_stage(rows, storage.mean_delta_bytes)
            storage.stage = auto.STAGE if helps else None
