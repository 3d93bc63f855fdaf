"""A store whose bytes live on a device."""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from threading import RLock
from typing import Any, TypeVar

import numpy as np
import torch

from puffer_ext.auto.chooser import NEVER, Chooser
from puffer_ext.codec import clock
from puffer_ext.device import streams
from puffer_ext.device.storage import self_test
from puffer_ext.device.storage.log import TileLog
from puffer_ext.device.storage.rows import DeviceEngine, DeviceRows
from puffer_ext.device.uploads import ALIGNMENT, resolved, torch_dtype
from puffer_ext.engines.checks import Exported, Json
from puffer_ext.engines.encoding import DENSE, Codec, Encoding
from puffer_ext.errors import UsageError
from puffer_ext.memory.slots import Slots, end_of, runs
from puffer_ext.store import HostStore, Stats
from puffer_ext.store.base import Store, holding
from puffer_ext.store.order import Order
from puffer_ext.store.stats import make_stats

T = TypeVar("T")

# A narrower row's index and header would take much of what coding saves.
_LEAST_CODED_BYTES = 256
# A stack is looked for in so many first batches, since finding it means coding them again.
_LAST_LOOK = 4096


def is_coded(store: Store) -> bool:
    least = {"auto": _LEAST_CODED_BYTES, "delta": 1, "none": math.inf}[store.method.name]
    return store.row_type.size >= least


class TensorStore(Store):
    """A store on a device. It takes NumPy arrays or tensors, and gives either."""

    device: torch.device

    def gather(self, slots: np.ndarray | torch.Tensor, paired: bool = False) -> torch.Tensor:
        """`read` as a tensor, for slots that are in range. It does not wait for the device."""
        self.settle(slots if isinstance(slots, np.ndarray) else None)
        return self.gather_stored(slots, paired)

    @abstractmethod
    def gather_stored(self, slots: np.ndarray | torch.Tensor, paired: bool) -> torch.Tensor:
        """`gather` with no look at the loans."""

    def takes(self, value: Any) -> bool:
        return type(value) is np.ndarray or isinstance(value, torch.Tensor)

    def as_tensor(self, value: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        """On the device, and cast and broadcast to that shape as torch would assign."""
        dtype, block = torch_dtype(self.dtype), value.detach()
        if not (block.shape == shape and block.dtype == dtype and block.device == self.device):
            block = torch.empty(shape, dtype=dtype, device=self.device)
            block[...] = value.detach()
        return block.resolve_conj().resolve_neg()

    def _require_no_capture(self) -> None:
        if streams.is_capturing(self.device):
            raise UsageError(
                "A write to compressed observations cannot be captured in a CUDA graph, since the "
                "host has to find room for each. Write outside the graph. Reads can be captured."
            )

    def _new_rows(self, count: int) -> torch.Tensor:
        return torch.empty((count, *self.shape), dtype=torch_dtype(self.dtype), device=self.device)

    def _cast(self, value: Any) -> torch.Tensor:
        return torch.as_tensor(value).to(self.device, torch_dtype(self.dtype))

    def export(self) -> tuple[Json, Exported]:
        """Export a copy made on the host, so that it loads on any machine."""
        host = HostStore(self.steps, self.envs, self.shape, self.dtype, self.method, self.columns)
        self._lock.read(lambda: host.copy_rows(self.read, self.filled * self.columns * self.envs))
        return holding([host], host.export)  # nobody else can write to it


class DeviceStore(TensorStore):
    """`on_device` makes one. It has a single engine, since a read that was captured in a CUDA graph
    could not look up parts. So its chooser only finds the stack, and only early on.
    """

    def __init__(self, like: Store, device: torch.device, encoding: Encoding | None = None) -> None:
        """An empty store with the sizes and method of another."""
        super().__init__(like.steps, like.envs, like.shape, like.dtype, like.method, like.columns)
        self.device = resolved(device)
        codec = Codec.DELTA if is_coded(self) else Codec.DENSE
        self._chooser = Chooser(self.grid, self.row_type, {codec}, None)
        self._order, self._turn = streams.StreamOrder(self.device), RLock()
        with torch.inference_mode(False):
            self._engine = self._new_engine(encoding or self._chooser.first)
        self._filled_slots = self._peak = 0
        self._was_captured = False

    def _new_engine(self, encoding: Encoding) -> DeviceEngine:
        kind = DeviceRows if encoding == DENSE else TileLog
        return kind(self.grid, self.row_type, encoding, self.device)

    def successor(self) -> "DeviceStore":
        store = DeviceStore(self, self.device, self._engine.encoding)
        store._chooser = copy.copy(self._chooser)
        store._peak, store._seconds, store.notices = self._peak, self._seconds, self.notices
        return store

    @property
    def filled(self) -> int:
        self.settle()
        return -(-self._filled_slots // (self.columns * self.envs))

    def _in_order(self, work: Callable[..., T], *arguments: Any) -> T:
        """All work on the device goes through here. What it keeps must be no inference tensor."""
        with self._turn, torch.inference_mode(False):
            self._order.follow(self._engine.tensors())
            return work(*arguments)

    def prepare(self, slots: range) -> None:
        self._require_no_capture()
        self._change(self._in_order, lambda: self._engine.reserve(slots))

    def _write(self, slots: Slots, values: tuple[Any, ...]) -> None:
        if len(slots) and self.row_type.size:
            self._require_no_capture()
            began = clock()
            self._in_order(self._put, slots, values)
            self._seconds += clock() - began

    def _put(self, slots: Slots, values: tuple[Any, ...]) -> None:
        """obs and next_obs go in one launch, so that running out of memory cannot part them."""
        engine = self._engine
        if any(isinstance(value, torch.Tensor) for value in values):
            rows = self._as_rows([torch.as_tensor(value).detach() for value in values], len(slots))
            self._filled_slots = max(self._filled_slots, end_of(slots))
            for run, places in runs(slots):
                engine.scatter(run, rows[places])
        else:
            given = self.row_type.rows(values, len(slots))
            self._filled_slots = max(self._filled_slots, end_of(slots))
            engine.write(slots, given)
        self._peak = max(self._peak, engine.held_bytes)
        self._chooser.written += len(slots)
        if self._chooser.written >= self._chooser.next_look:
            with suppress(torch.OutOfMemoryError):  # the encoding stays as it is
                self._look(int(slots[-1]))

    def _as_rows(self, tensors: list[torch.Tensor], count: int) -> torch.Tensor:
        """(count, size) bytes, cast and broadcast as torch would assign."""
        first, dtype = tensors[0], torch_dtype(self.dtype)
        shape = (count // len(tensors), *self.shape)
        fits = (first.shape, first.dtype, first.device) == (shape, dtype, self.device)
        is_plain = first.is_contiguous() and not (first.is_conj() or first.is_neg())
        if len(tensors) == 1 and fits and is_plain and not first.data_ptr() % ALIGNMENT:
            return first.view(-1).view(torch.uint8).view(count, -1)
        rows = self._engine.new_rows(count)
        for block, tensor in zip(rows.view(-1).view(dtype).view(-1, *shape), tensors, strict=True):
            block[...] = tensor
        return rows

    def _look(self, last: int) -> None:
        chooser, old = self._chooser, self._engine
        encoding = chooser.observe(old.encoding, old.tally, partial(self._sample, last))
        # Each look waits for the device, so they come ever more rarely.
        is_late = chooser.written >= _LAST_LOOK * self.envs
        chooser.next_look = NEVER if is_late else chooser.written * 3 // 2 + self.envs
        is_new = encoding and encoding != old.encoding
        if encoding and is_new and self_test.passes(self.device, old.size, encoding.stack):
            self._code_again(encoding)
            chooser.next_look = NEVER

    def _code_again(self, encoding: Encoding) -> None:
        old, new = self._engine, self._new_engine(encoding)
        for piece in old.pieces(self._filled_slots):
            slots = torch.arange(piece.start, piece.stop, device=self.device)
            new.scatter(range(piece.start, piece.stop), old.gather(slots))
        self._peak = max(self._peak, old.held_bytes + new.held_bytes)
        self._engine = new

    def twin(self, order: Order) -> Store:
        twin: Any = super().twin(order)
        twin._chooser, twin._was_captured = copy.copy(self._chooser), False
        return twin

    def _copy_bytes(self) -> None:
        if self._was_captured:
            raise UsageError(
                "A CUDA graph reads a reshaped copy of these observations, which still shares "
                "their bytes, so neither can be written. Capture a read of the original instead."
            )
        self._in_order(self._code_again, self._engine.encoding)
        self._order = copy.copy(self._order)

    def _sample(self, last: int, batches: int, envs: int) -> np.ndarray:
        """Of one env, which is another at each look."""
        stop, env = last // self.envs + 1, self._chooser.written // self.envs % self.envs
        slots = np.arange(max(0, stop - batches), stop, dtype=np.int64) * self.envs + env
        return self._engine.read(slots)[:, None]

    def gather_stored(self, slots: np.ndarray | torch.Tensor, paired: bool) -> torch.Tensor:
        began = clock()
        rows = self._lock.read(self._in_order, self._gather, slots, paired)
        self._seconds += clock() - began
        return rows.view(-1).view(torch_dtype(self.dtype)).view((*slots.shape, *self.shape))

    def _gather(self, slots: Any, paired: bool) -> torch.Tensor:
        if streams.is_capturing(self.device):  # the graph will read this engine's tables for good
            self._was_captured, self._chooser.next_look = True, NEVER
        if not isinstance(slots, torch.Tensor):
            slots = self._engine.uploader.send(slots.astype(np.int64, copy=False))
        return self._engine.gather(slots, paired)

    def read_stored(self, slots: np.ndarray, paired: bool = False) -> np.ndarray:
        rows = self._lock.read(self._in_order, lambda: self._engine.read(slots))
        return np.ndarray(slots.shape + self.shape, self.dtype, rows)

    def stats(self) -> Stats:
        self.settle()
        held, device = self._lock.read(lambda: (self._engine.held_bytes, self._engine.device_bytes))
        raw = self.filled * self.columns * self.envs * self.row_type.size
        return make_stats(raw, held - device, self._peak, self._seconds, device)

    def check(self) -> None:
        self._lock.read(self._in_order, lambda: self._engine.check())
