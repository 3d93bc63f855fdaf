"""What the two stores on the host share: their rows lie in parts, and are read under the lock."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from puffer_ext.codec import clock
from puffer_ext.codec.narrowing.base import Narrowing
from puffer_ext.engines.base import PackedFrames
from puffer_ext.engines.encoding import Codec
from puffer_ext.memory.guard import out_of_memory
from puffer_ext.store.base import Store
from puffer_ext.store.parts import Parts

T = TypeVar("T")


class PartedStore(Store):
    cures: str  # what a user can do when memory runs out
    _parts: Parts

    @property
    def filled(self) -> int:
        self.settle()
        return -(-self._reading(lambda: self._parts.filled) // (self.columns * self.envs))

    def _reading(self, work: Callable[..., T], *arguments: Any) -> T:
        return self._lock.read(work, *arguments)

    def read_stored(self, slots: np.ndarray, paired: bool = False) -> np.ndarray:
        data = self._reading(self._read, slots if paired else slots.ravel(), 1)
        return np.ndarray(slots.shape + self.shape, self.dtype, data)

    def _read(self, slots: np.ndarray, run: int) -> np.ndarray:
        began = clock()
        data = self._parts.read(slots, run)
        self._seconds += clock() - began
        return data

    def read_narrow(self, slots: np.ndarray, paired: bool) -> tuple[np.ndarray, Narrowing] | None:
        """The bytes of the rows before they are widened, if one narrowed part has them all."""

        def read() -> tuple[np.ndarray, Narrowing] | None:
            engine = self._parts.holder(slots)
            if not (engine and engine.narrowing):
                return None
            with self._unchanged(slots):
                return engine.read(slots if paired else slots.ravel()), engine.narrowing

        self.settle(slots)
        return self._reading(read)

    def pack(
        self, slots: np.ndarray, run: int = 1, most_bytes: int | None = None
    ) -> PackedFrames | None:
        """None unless one coded part has all those rows. With `most_bytes`, that part must hold
        deltas with no second stage, and take at most so much.
        """

        def pack() -> PackedFrames | None:
            if (engine := self._parts.holder(slots, run)) is None:
                return None
            is_plain = engine.encoding.codec is Codec.DELTA and not engine.stage
            if most_bytes is not None and not (is_plain and engine.held_bytes <= most_bytes):
                return None
            with self._unchanged(slots):
                found = engine.pack(slots, run)
            return found and found._replace(narrowing=engine.narrowing)

        self.settle(slots if run == 1 else None)
        return self._reading(pack)

    def check(self) -> None:
        self._reading(lambda: self._parts.check())

    def _out_of_memory(self, error: MemoryError, held: int) -> MemoryError:
        lead = (self.envs, self.steps) if self.grid.by_env else (self.steps, self.envs)
        dense = self.grid.slots * self.row_type.size
        return out_of_memory(error, lead + self.shape, dense, held, self.cures)
