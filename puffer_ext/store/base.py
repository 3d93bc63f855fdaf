"""What a store offers, wherever its bytes are."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar
from weakref import WeakSet

import numpy as np
from numpy.typing import DTypeLike

from puffer_ext.codec import Method, parse_method
from puffer_ext.engines.base import Grid
from puffer_ext.engines.checks import Exported, Json
from puffer_ext.engines.pieces import blocks
from puffer_ext.engines.rows import RowType, require_positive
from puffer_ext.errors import UsageError
from puffer_ext.forking import cached_property
from puffer_ext.memory.slots import Slots, as_array, compact
from puffer_ext.store.loans import Loans
from puffer_ext.store.locks import ReadWriteLock, read_all
from puffer_ext.store.notices import Notices
from puffer_ext.store.order import Order
from puffer_ext.store.stats import Stats

T = TypeVar("T")

MOST_SLOTS = 1 << 48
AT_ONCE_BYTES = 1 << 22  # of rows on their way in


class Follower(Protocol):
    def before_source_changes(self) -> None: ...


class Store(ABC):
    """Stands behind `columns` arrays of shape (steps, envs, *shape), such as obs and next_obs.

    Any slot of its grid may be written at any time, from any thread. Each row is compared with the
    same env's row before it, whatever its column, so writing in time order is what saves memory.
    """

    by_env = False  # as in `Grid`
    is_read_only = False
    folder: Path | None = None
    device: Any = None  # torch's, if the bytes are there. Such a store takes tensors too.
    changes = 0  # grows with every write, so that a copy can tell that it is stale
    loans: Loans | None = None
    _followers: WeakSet[Follower] | None = None  # those that are told before the next write
    _source_followers: WeakSet[Follower] | None = None  # while this twin shares bytes

    def __init__(
        self,
        steps: int,
        envs: int,
        shape: Sequence[int],
        dtype: DTypeLike,
        method: str | Method,
        columns: int,
    ) -> None:
        require_positive(steps=steps, envs=envs, columns=columns)
        self.steps, self.envs, self.columns = int(steps), int(envs), int(columns)
        self.grid = Grid(self.steps, self.columns, self.envs, self.by_env)
        if self.grid.slots > MOST_SLOTS:
            raise UsageError(
                f"{steps} steps of {envs} envs are too many. The limit is {MOST_SLOTS:,}."
            )
        self.method = parse_method(method)
        self.row_type = RowType(shape, dtype)
        self.shape, self.dtype = self.row_type.shape, self.row_type.dtype
        self.batch_shape = (self.envs, *self.shape)
        self.notices = Notices()
        self._lock = ReadWriteLock()
        self._seconds = 0.0

    def successor(self) -> "Store":
        """An empty store for SB3's next rollout, with this one's encoding and figures."""
        raise NotImplementedError

    @property
    @abstractmethod
    def filled(self) -> int:
        """One more than the highest step that has been written."""

    @cached_property
    def order(self) -> Order:
        """By default each column is an array of its own, with time first."""
        sizes = self.columns, self.steps, self.envs
        return Order([(sizes, (self.envs, self.columns * self.envs, 1), 0)])

    def batch(self, step: int, column: int = 0) -> range:
        """The slots of that step and column."""
        start = (step * self.columns + column) * self.envs
        return range(start, start + self.envs)

    def step(self, step: int) -> range:
        """The slots of all its columns."""
        count = self.columns * self.envs
        return range(step * count, step * count + count)

    def write(self, slots: Slots, *values: Any) -> None:
        """Write observations to distinct slots, in that order. They are cast and broadcast as NumPy
        would. Two values, such as a step's obs and next_obs, each fill half of the slots.
        """
        if loans := self._lock.write(self._write_unless_lent, slots, values):
            loans.overwrite(slots, partial(self.write_stored, slots, *values))

    def _write_unless_lent(self, slots: Slots, values: tuple[Any, ...]) -> Loans | None:
        """Write, or return the ledger if rows are on loan. Call this under the lock."""
        if self.loans and self.loans.out:
            return self.loans
        if self._followers is not None:
            self._tell_followers()
        self.changes += 1
        return self._write(slots, values)  # type: ignore[func-returns-value]

    def write_stored(self, slots: Slots, *values: Any) -> None:
        """`write` with no look at the loans."""
        self._change(self._write, slots, values)

    def _change(self, work: Callable[..., T], *arguments: Any) -> T:
        """Whatever else changes the stored bytes comes through here."""

        def change() -> T:
            self._tell_followers()
            self.changes += 1
            return work(*arguments)

        return self._lock.write(change)

    @abstractmethod
    def _write(self, slots: Slots, values: tuple[Any, ...]) -> None: ...

    def fill(self, slots: Slots, row: np.ndarray) -> bool:
        """Write one observation to many slots, if that can be done without a copy for each."""
        return False

    def alone(self, work: Callable[..., T], *arguments: Any) -> T:
        """Do work that reads and then writes, with no other thread's write between."""
        return work(*arguments) if self.is_read_only else self._lock.alone(work, *arguments)

    def write_pairs(self, slots: np.ndarray, obs: Any, next_obs: Any) -> None:
        """Write to slots of the first column and to the same of the second, step by step, as frames
        are shared only in that order.
        """
        order = order_by_step(slots, self.envs)
        places, rows = order.argsort(), self._new_rows(len(order))
        rows[places[: len(slots)]], rows[places[len(slots) :]] = map(self._cast, (obs, next_obs))
        self.write(compact(np.concatenate([slots, slots + self.envs])[order]), rows)

    def _new_rows(self, count: int) -> Any:
        return np.empty((count, *self.shape), self.dtype)

    def _cast(self, value: Any) -> Any:
        """Convert `value`, so that it can be assigned into the array from `_new_rows`."""
        return value

    def write_steps(self, start: int, *columns: np.ndarray) -> None:
        """Write many steps, from one (count, envs, *shape) array a column."""
        count = len(columns[0])
        if [part.shape for part in columns] != [(count, *self.batch_shape)] * self.columns:
            raise ValueError(
                f"Expected {self.columns} arrays of shape {(count, *self.batch_shape)}, "
                f"not {[part.shape for part in columns]}."
            )
        if not 0 <= start <= self.steps - count:
            raise IndexError(f"Steps {start} to {start + count} do not fit in {self.steps}.")
        step_slots = self.columns * self.envs
        for block in blocks(count, 1 + AT_ONCE_BYTES // max(1, step_slots * self.row_type.size)):
            slots = range((start + block.start) * step_slots, (start + block.stop) * step_slots)
            rows = np.stack([part[block] for part in columns], axis=1)
            self.write(slots, rows.reshape(len(slots), *self.shape))

    def copy_rows(self, read: Callable[[np.ndarray], np.ndarray], count: int) -> None:
        """Write the first `count` slots, a few whole steps at a time. `read` gives their bytes."""
        step_slots = self.columns * self.envs
        steps = 1 + AT_ONCE_BYTES // max(1, step_slots * self.row_type.size)
        for block in blocks(count, steps * step_slots):
            slots = range(block.start, block.stop)
            rows = read(as_array(slots))
            self.write(slots, np.ndarray((len(slots), *self.shape), self.dtype, rows))

    def best_order(self, slots: np.ndarray) -> np.ndarray | slice:
        """The order in which to write ascending slots that were given at once."""
        return slice(None)

    def takes(self, value: Any) -> bool:
        """Whether it is of a type that `write` stores as it is."""
        return type(value) is np.ndarray

    def prepare(self, slots: range) -> None:
        """Run out of room now, if at all, and not between the writes to a step's slots."""
        return

    def read(self, slots: np.ndarray, paired: bool = False) -> np.ndarray:
        """The observations in those int64 slots.

        `paired` says that they are (2, count), obs above next_obs, which decode faster together.
        """
        if self.loans:
            self.settle(slots)
        return self.read_stored(slots, paired)

    @abstractmethod
    def read_stored(self, slots: np.ndarray, paired: bool = False) -> np.ndarray:
        """`read` with no look at the loans."""

    def read_bytes(self, slots: np.ndarray) -> np.ndarray:
        """`read_stored` as raw bytes. Only for the ledger, which keeps all writers out."""
        return self.read_stored(slots).reshape(-1).view(np.uint8)

    def ledger(self) -> Loans:
        return self.loans or vars(self).setdefault("loans", Loans(self))

    def settle(self, slots: Slots | None = None) -> None:
        """Store what has been written to the loans of those slots, or of all.

        Within `holding` the rows stay as they were when it began.
        """
        if self.loans and self.loans.out and not self._lock.is_reading:
            self.loans.settle(slots)

    def twin(self, order: Order) -> "Store":
        """A store with the same rows. The two share their bytes until either is written."""

        def make() -> Store:
            twin = copy.copy(self)
            vars(twin).pop("loans", None)
            twin._lock, twin.order = ReadWriteLock(), order
            twin._followers = WeakSet([twin])
            if self._source_followers is None:
                twin._source_followers = self._all_followers()
            assert twin._source_followers is not None
            twin._source_followers.add(twin)
            return twin

        return holding([self], make)

    def add_follower(self, follower: Follower) -> None:
        """Tell a live `follower` once, before the next write. Call this in `holding`."""
        self._all_followers().add(follower)

    def _all_followers(self) -> WeakSet[Follower]:
        if self._followers is None:
            self._followers = WeakSet()
        return self._followers

    def _tell_followers(self) -> None:
        while followers := self._followers:  # a twin may get twins of its own meanwhile
            for follower in [*followers]:
                if follower is self:  # a twin, whose lock is held
                    self._stop_sharing()
                else:
                    follower.before_source_changes()
                followers.discard(follower)
        self._followers = None

    def prepare_replacement(self) -> None:
        """Run out of room now, if at all, and not when all rows are replaced."""
        self.settle()
        self._change(lambda: None)

    def before_source_changes(self) -> None:
        self._lock.write(self._stop_sharing)

    def _stop_sharing(self) -> None:
        if self._source_followers is not None:
            self._copy_bytes()
            self._source_followers = None

    def _copy_bytes(self) -> None:
        """Give a twin its own copy of all that a write changes."""
        raise NotImplementedError

    def read_run(self, slots: range) -> np.ndarray:
        """An array, of any shape and dtype, that has the bytes of those observations."""
        return self.read(np.arange(slots.start, slots.stop, dtype=np.int64))

    @abstractmethod
    def stats(self) -> Stats: ...

    @abstractmethod
    def check(self) -> None:
        """Assert the store's invariants."""

    def export(self) -> tuple[Json, Exported]:
        """A description that fits in JSON, and arrays of the filled steps. Call it and read those
        within `holding`, as they may be made while they are read.
        """
        raise NotImplementedError

    def _settle_for_export(self) -> None:
        if self.loans and self.loans.out:
            self.loans.settle(None)

    def _unchanged(self, slots: np.ndarray | None) -> AbstractContextManager[None]:
        """Keeps other processes from those slots, or from all. Enter it under the lock."""
        return nullcontext()


def holding(stores: Iterable[Store], work: Callable[[], T]) -> T:
    """Do the work while nothing is written to those stores."""
    every = [store for store in stores if not store.is_read_only]

    def held() -> T:
        with ExitStack() as kept:
            for store in every:
                kept.enter_context(store._unchanged(None))
            return work()

    return read_all({store._lock: store._settle_for_export for store in every}, held)


def order_by_step(slots: np.ndarray, envs: int) -> np.ndarray:
    """For the rows of those slots in both columns, end to end: the order that goes step by step."""
    steps = np.cumsum(np.diff(slots // envs, prepend=-1) != 0, dtype=np.int64)
    return np.concatenate([steps, steps]).argsort(kind="stable")
