"""What a ring offers wherever its bytes are, and its columns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from puffer_ext.codec import Method, parse_method
from puffer_ext.errors import UsageError
from puffer_ext.store.array.layout import Layout, position
from puffer_ext.store.array.ndarray import StoredArray
from puffer_ext.store.array.notices import Notices
from puffer_ext.store.checks import Exported, Json
from puffer_ext.store.locks import ReadWriteLock, read_all
from puffer_ext.store.protocol import Slots
from puffer_ext.store.rows import RowType, require_positive
from puffer_ext.store.stats import Stats

T = TypeVar("T")

MOST_SLOTS = 1 << 48
_BULK_BYTES = 1 << 22


class Ring(ABC):
    """Stands behind `columns` arrays of shape (rows, envs, *shape), such as obs and next_obs.

    Observation (row, column, env) is in slot (row * columns + column) * envs + env. Any may be
    written at any time, from any thread. Each write is compared with the same env's write before
    it, whatever its column, so writing in time order is what saves memory.
    """

    def __init__(
        self,
        rows: int,
        envs: int,
        shape: Sequence[int],
        dtype: DTypeLike,
        method: str | Method,
        columns: int,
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
        self.batch_shape = (self.envs, *self.shape)
        self.notices = Notices()
        self._lock = ReadWriteLock()
        self._seconds = 0.0

    @abstractmethod
    def successor(self) -> "Ring":
        """An empty ring for the next rollout. It goes on with this one's encoding and figures."""

    @property
    @abstractmethod
    def filled(self) -> int:
        """One more than the highest row that has been written."""

    def write(self, row: int, column: int, value: Any) -> None:
        start = (row * self.columns + column) * self.envs
        self.assign(range(start, start + self.envs), self._rows(value))

    def _rows(self, value: Any) -> Any:
        return self.row_type.rows(value, self.envs)

    @abstractmethod
    def write_pair(self, row: int, obs: Any, next_obs: Any) -> None:
        """Write both columns of a row."""

    @abstractmethod
    def assign(self, slots: Slots, rows: Any) -> None:
        """Write (len(slots), size) bytes to ascending slots. On a device they may be a tensor."""

    @abstractmethod
    def read(self, slots: np.ndarray, paired: bool = False) -> np.ndarray:
        """The observations in those slots.

        `paired` says that they are (2, count), obs above next_obs, which decode faster together.
        """

    @abstractmethod
    def stats(self) -> Stats: ...

    @abstractmethod
    def check(self) -> None:
        """Assert the ring's invariants."""

    @abstractmethod
    def export(self) -> tuple[Json, Exported]:
        """A description that fits in JSON, and arrays of the filled rows. Call it and read those
        within `holding`, as they may be made while they are read.
        """

    def prepare(self, row: int) -> None:
        """Run out of room now, if at all, and not between the writes to that row's columns."""
        return

    def _settle(self) -> None:
        """Store whatever waits to be."""
        return

    def _unchanged(self, slots: np.ndarray | None) -> AbstractContextManager[None]:
        """Keeps other processes from those slots, or from all. Enter it under the lock."""
        return nullcontext()

    def column(self, index: int) -> "Column":
        return Column(self, position(index, self.columns))

    def takes(self, batch: Any) -> bool:
        """Whether that is one observation an env, which `write` can store as it is."""
        return type(batch) is np.ndarray and batch.shape == self.batch_shape

    def write_rows(self, start: int, *columns: np.ndarray) -> None:
        """Write many rows at once, from one (count, envs, *shape) array a column."""
        count = len(columns[0])
        if [part.shape for part in columns] != [(count, *self.batch_shape)] * self.columns:
            raise ValueError(
                f"Expected {self.columns} arrays of shape {(count, *self.batch_shape)}, "
                f"not {[part.shape for part in columns]}."
            )
        if not 0 <= start <= self.rows - count:
            raise IndexError(f"Rows {start} to {start + count} do not fit in {self.rows}.")
        row_slots = self.columns * self.envs
        step = max(1, _BULK_BYTES // max(1, row_slots * self.row_type.size))
        for at in range(0, count, step):
            block = np.stack([part[at : at + step] for part in columns], axis=1)
            first, slots = (start + at) * row_slots, len(block) * row_slots
            data = self.row_type.rows(block.reshape(slots, *self.shape), slots)
            self.assign(range(first, first + slots), data)


def holding(rings: Iterable[Ring], work: Callable[[], T]) -> T:
    """Do the work while nothing is written to those rings."""
    rings = list(rings)

    def held() -> T:
        with ExitStack() as kept:
            for ring in rings:
                kept.enter_context(ring._unchanged(None))
            return work()

    for ring in rings:
        ring._settle()
    return read_all((ring._lock for ring in rings), held)


class Column(StoredArray):
    """One of a ring's (rows, envs, *obs) arrays."""

    store: Ring

    def __init__(self, ring: Ring, number: int) -> None:
        strides = ring.columns * ring.envs, 1
        layout = Layout((ring.rows, ring.envs), ring.shape, strides, number * ring.envs)
        super().__init__(ring, layout)
        self.number = number

    def __setitem__(self, index: Any, value: Any) -> None:
        # A step, as buffers write it.
        if type(index) is int and (type(value) is np.ndarray or self.store.takes(value)):
            self.store.write(position(index, self.store.rows), self.number, value)
        else:
            super().__setitem__(index, value)
