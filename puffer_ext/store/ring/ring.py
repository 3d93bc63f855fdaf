"""The ring: observations of many envs by row, each frame held once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from puffer_ext.codec import Method, clock, parse_method
from puffer_ext.errors import UsageError
from puffer_ext.store.columns import RingColumn
from puffer_ext.store.indexing import position
from puffer_ext.store.memory.region import out_of_memory
from puffer_ext.store.ring import state as ring_state
from puffer_ext.store.ring.coded import CodedFrames
from puffer_ext.store.ring.stacks import FLAT, Stack
from puffer_ext.store.ring_planner import Planner
from puffer_ext.store.rows import BYTE, RowType, require_positive
from puffer_ext.store.stats import Stats, make_stats

MOST_SLOTS = 1 << 48
_BULK_BYTES = 1 << 22


class FrameRing:
    """Stands behind `columns` arrays of shape (rows, envs, *shape), such as obs and next_obs.

    Any row may be written at any time. Each write is compared with the same env's write before it,
    whatever its column, so writing in time order is what saves memory.
    """

    def __init__(
        self,
        rows: int,
        envs: int,
        shape: Sequence[int],
        dtype: DTypeLike,
        method: str | Method = "auto",
        columns: int = 1,
    ) -> None:
        require_positive(rows=rows, envs=envs, columns=columns)
        self.rows, self.envs, self.columns = int(rows), int(envs), int(columns)
        if self.rows * self.envs * self.columns > MOST_SLOTS:
            raise UsageError(
                f"{rows} rows of {envs} envs are too many. The limit is {MOST_SLOTS:,}."
            )
        self.method = parse_method(method)
        self.row_type = RowType(shape, dtype)
        self.shape, self.dtype = self.row_type.shape, self.row_type.dtype
        self.planner = Planner(self.method, self.row_type, self.rows, self.columns, self.envs)
        self.changes = 0  # grows with every write and clear, so a copy can tell that it is stale
        self._batch_shape = (self.envs, *self.shape)
        self._last_order: tuple[Any, Stack | None] = None, None
        self._seconds = 0.0

    @property
    def filled(self) -> int:
        """One more than the highest row that has been written."""
        return -(-self.planner.storage.used_slots // (self.columns * self.envs))

    def column(self, index: int) -> RingColumn:
        return RingColumn(self, position(index, self.columns))

    def write(self, row: int, column: int, value: Any) -> None:
        began = clock()
        data = self.row_type.rows(value, self.envs)
        self._write((row * self.columns + column) * self.envs, data)
        self._seconds += clock() - began

    def write_pair(self, row: int, obs: Any, next_obs: Any) -> None:
        """Write both columns of a row: in one kernel call and with no copy, where that can be."""
        began = clock()
        row, coded = position(row, self.rows), self.planner.unwatched(2)
        order = coded and self._memory_order(obs, next_obs)
        if not (coded and order and (order is FLAT or coded.stack.pixels == 1)):
            self.write(row, 0, obs)
            self.write(row, 1, next_obs)
            return
        slot = 2 * row * self.envs
        first, second = obs.ravel("K"), next_obs.ravel("K")
        if self.dtype is not BYTE:
            first, second = first.view(BYTE), second.view(BYTE)
        self.changes += 1
        try:
            coded.add(slot, first, second, coded.stack if order is FLAT else order)
        except MemoryError as error:
            raise self._out_of_memory(error) from None
        self.planner.count(slot, 2)
        self._seconds += clock() - began

    def _memory_order(self, obs: Any, next_obs: Any) -> Stack | None:
        """How two batches' bytes lie, if they need no cast and lie alike, as the kernel wants."""
        if not (type(obs) is type(next_obs) is np.ndarray):
            return None
        layout = obs.shape, obs.strides, obs.dtype
        if layout != (next_obs.shape, next_obs.strides, next_obs.dtype):
            return None
        if layout != self._last_order[0]:
            order = FLAT if obs.flags.c_contiguous else self.row_type.interleaving(obs)
            fits = obs.shape == self._batch_shape and obs.dtype == self.dtype
            self._last_order = layout, order if fits else None
        return self._last_order[1]

    def write_rows(self, start: int, *columns: np.ndarray) -> None:
        """Write many rows at once, from one (count, envs, *shape) array a column."""
        began = clock()
        count = len(columns[0])
        if [part.shape for part in columns] != [(count, self.envs, *self.shape)] * self.columns:
            raise ValueError(
                f"Expected {self.columns} arrays of shape {(count, self.envs, *self.shape)}, "
                f"not {[part.shape for part in columns]}."
            )
        if not 0 <= start <= self.rows - count:
            raise IndexError(f"Rows {start} to {start + count} do not fit in {self.rows}.")
        row_slots = self.columns * self.envs
        step = max(1, _BULK_BYTES // max(1, row_slots * self.row_type.size))
        for at in range(0, count, step):
            block = np.stack([part[at : at + step] for part in columns], axis=1)
            slots = len(block) * row_slots
            data = self.row_type.rows(block.reshape(slots, *self.shape), slots)
            self._write((start + at) * row_slots, data)
        self._seconds += clock() - began

    def _write(self, slot: int, data: np.ndarray) -> None:
        self.changes += 1
        try:
            self.planner.write(slot, data)
        except MemoryError as error:
            raise self._out_of_memory(error) from None

    def _out_of_memory(self, error: MemoryError) -> MemoryError:
        dense = self.rows * self.columns * self.envs * self.row_type.size
        shape = (self.rows, *self._batch_shape)
        return out_of_memory(error, shape, dense, self.planner.storage.held_bytes)

    def read(self, slots: np.ndarray, paired: bool = False) -> np.ndarray:
        """The observations in those slots. Slot (row * columns + column) * envs + env is one.

        `paired` says that they are (2, count), obs above next_obs, which decode faster together.
        """
        began = clock()
        data = self.planner.storage.read(slots if paired else slots.ravel())
        self._seconds += clock() - began
        return self.row_type.from_bytes(data, slots.shape)

    @property
    def coded(self) -> CodedFrames | None:
        """For other decoders: the storage, whose `pack(slots)` gives frames; None while dense."""
        storage = self.planner.storage
        return storage if isinstance(storage, CodedFrames) else None

    def clear(self) -> None:
        """Zero every row, keeping the memory for the next rollout."""
        self.changes += 1
        self.planner.clear()

    def stats(self) -> Stats:
        raw = self.filled * self.columns * self.envs * self.row_type.size
        return make_stats(
            raw, self.planner.storage.held_bytes, self.planner.peak_bytes, self._seconds
        )

    def check(self) -> None:
        """Assert the ring's invariants."""
        if self.coded:
            ring_state.check(self.coded)

    def state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """A description that fits in JSON, and arrays that hold the filled rows as they are."""
        layout, arrays = ring_state.export(self.planner.storage)
        return {
            "version": ring_state.VERSION,
            "rows": self.rows,
            "envs": self.envs,
            "columns": self.columns,
            "shape": list(self.shape),
            "dtype": np.lib.format.dtype_to_descr(self.dtype),
            "method": str(self.method),
            **layout,
        }, arrays

    @classmethod
    def from_state(cls, meta: dict[str, Any], arrays: dict[str, np.ndarray]) -> "FrameRing":
        """The inverse of `state`. Nothing in the arguments is trusted."""
        with ring_state.reading(meta):
            dtype = np.lib.format.descr_to_dtype(meta["dtype"])
            ring = cls(
                meta["rows"], meta["envs"], meta["shape"], dtype, meta["method"], meta["columns"]
            )
            storage = ring_state.restore(meta, arrays, ring.row_type, ring.envs)
            if storage.used_slots > ring.rows * ring.columns * ring.envs:
                raise ValueError(f"it holds more than its {ring.rows} rows")
        ring.planner.resume(storage)
        return ring

    def __reduce__(self) -> tuple[Any, ...]:
        return FrameRing.from_state, self.state()
