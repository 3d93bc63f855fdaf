"""All that a store asks of an engine. tests/core/test_contract.py holds each engine to it."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from puffer_ext.codec import Packed
from puffer_ext.codec.compressors.stages import Stage
from puffer_ext.codec.narrowing.base import Narrowing
from puffer_ext.codec.planes import Interleaving
from puffer_ext.engines.checks import Arrays, Exported, Json
from puffer_ext.engines.encoding import Codec, Encoding
from puffer_ext.engines.owned import Owned
from puffer_ext.engines.rows import Rows, RowType
from puffer_ext.engines.tally import new_tally
from puffer_ext.forking import cached_property
from puffer_ext.memory.scratch import Scratch
from puffer_ext.memory.slots import Slots


class Grid(NamedTuple):
    """Observation (step, column, env) is in slot (step * columns + column) * envs + env."""

    steps: int
    columns: int
    envs: int
    by_env: bool = False  # whether all the steps of an env are read together, as a segment

    @property
    def batches(self) -> int:
        return self.steps * self.columns

    @property
    def slots(self) -> int:
        return self.steps * self.columns * self.envs

    def spread(self, slots: np.ndarray, run: int) -> np.ndarray:
        """Each of those slots and then its env's next ones, `run` in all, as one flat array."""
        if run == 1:
            return slots.ravel()
        return np.add.outer(slots.ravel(), np.arange(run, dtype=np.int64) * self.envs).ravel()


class PackedFrames(NamedTuple):
    """Observations for another decoder."""

    packed: Packed
    depth: int  # frames in each
    order: Interleaving  # how the observation interleaves their bytes
    narrowing: Narrowing | None = None  # which is still to be undone


class Engine(ABC):
    """A grid's slots, each holding the bytes of one row. A slot that was never written is zeros.

    A row is compared with the one that its env was given before. An engine has no lock: its store
    lets in many readers or one writer.
    """

    leaves_holes: ClassVar[bool] = False
    """Whether an overwritten row's bytes stay until those that were written beside it go too."""

    def __init__(
        self, grid: Grid, row: RowType, encoding: Encoding, folder: Path | None = None
    ) -> None:
        self.grid, self.row, self.size = grid, row, row.size
        self.encoding = encoding  # of the rows to come
        self.stage: Stage | None = encoding.stage  # of all the packets that it holds
        self.tally = new_tally()
        self._made_at_fork = Scratch.forks if folder else None

    @cached_property
    def narrowing(self) -> Narrowing | None:
        """Its encoding's, which never changes. The store applies it before the rows come here."""
        return self.encoding.narrowing

    @property
    @abstractmethod
    def held_bytes(self) -> int:
        """All that it keeps resident, or has taken of the disk."""

    @property
    def disk_bytes(self) -> int:
        return 0

    @property
    def idle_bytes(self) -> int:
        """Those held bytes that are free, and that `release` could not give back."""
        return 0

    @property
    def is_hollow(self) -> bool:
        """Whether it once held so much more that a new engine would be far smaller."""
        return False

    @property
    def is_shared(self) -> bool:
        """Whether a forked process may be reading its file."""
        return self._made_at_fork not in (None, Scratch.forks)

    def adopt(self, encoding: Encoding) -> bool:
        """Code the rows to come in that way, if this engine can."""
        alike = encoding._replace(stage=None) == self.encoding._replace(stage=None)
        # Deltas get their stage chunk by chunk, so it can come and go.
        if alike and encoding.codec is Codec.DELTA and len({encoding.stage, self.stage, None}) < 3:
            self.encoding, self.stage = encoding, self.stage or encoding.stage
        return encoding == self.encoding

    @abstractmethod
    def reserve(self, slots: Slots) -> None:
        """Make sure of the room to write those slots, so that running out changes nothing."""

    @abstractmethod
    def write(self, slots: Slots, rows: Rows, are_old: bool = False) -> None:
        """Copy a row into each slot, in that order.

        Rows that `are_old` are only being moved, and are compared only with each other.
        """

    def forget(self) -> None:
        """Let no row to come share the bytes of one that it holds, except within a stream."""
        return

    def erase(self, slots: Slots) -> None:
        """Make those slots zeros. An engine that cannot free single rows may leave them."""
        return

    def release(self, draining: bool) -> None:
        """Give free memory back to the system. One that is `draining` expects no more rows."""
        return

    @abstractmethod
    def read(self, slots: np.ndarray, run: int = 1) -> np.ndarray:
        """New, aligned bytes, with a row for each of `grid.spread(slots, run)`.

        The int64 slots have one axis, or two where the rows in a column share frames.
        """

    def read_wide(self, slots: Any, run: int = 1) -> np.ndarray:
        """The same with its narrowing undone."""
        rows = self.read(slots, run)
        return self.narrowing.widened(rows) if self.narrowing else rows

    def pack(self, slots: np.ndarray, run: int = 1) -> PackedFrames | None:
        """The same rows, still coded. None if only `read` can give them."""
        return None

    @abstractmethod
    def check(self) -> None:
        """Assert its invariants."""

    def export(self, owned: Owned) -> tuple[Json, Exported]:
        """A description and arrays of those slots, as docs/format.md specifies them."""
        return {"layout": "dense"}, {"rows": owned.exported(self.read, np.uint8, self.size)}

    @classmethod
    def restore(
        cls,
        description: Json,
        arrays: Arrays,
        owned: Owned,
        grid: Grid,
        row: RowType,
        folder: Path | None,
    ) -> "Engine":
        """The inverse, for an engine that a layout names. Nothing that was stored is trusted."""
        raise NotImplementedError


class ReadOnlyEngine(Engine):
    """It has all its rows from the start, and so is never a store's current part."""

    def reserve(self, slots: Slots) -> None:
        raise NotImplementedError

    def write(self, slots: Slots, rows: Rows, are_old: bool = False) -> None:
        raise NotImplementedError
