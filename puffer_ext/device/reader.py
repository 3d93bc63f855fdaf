"""Batches of a store as tensors."""

from threading import RLock
from weakref import WeakKeyDictionary

import numpy as np
import torch

from puffer_ext.codec.delta.chunks import JOB_COLUMNS
from puffer_ext.codec.narrowing.base import Narrowing
from puffer_ext.codec.planes import Interleaving
from puffer_ext.device.decoder import Decoder, decoder_for, parse_decode
from puffer_ext.device.resident import FramesCopy
from puffer_ext.device.storage.store import TensorStore
from puffer_ext.device.uploads import torch_dtype
from puffer_ext.device.widening import widened
from puffer_ext.device.work import Work
from puffer_ext.store import HostStore, Stats
from puffer_ext.store.base import Store
from puffer_ext.store.stats import make_stats

# Stock SB3 keeps rollouts on the host, so a large one must not take the model's memory.
MOST_RESIDENT_BYTES = 1 << 29
# On an H200, the host decodes and sends a smaller batch in less time than it takes to pack it.
SMALL_BATCH_BYTES = 3 << 20
_HOST_ALIGNMENT, _DEVICE_ALIGNMENT = 64, 256


class TensorReader:
    """Reads one buffer's stores, from any threads.

    With `resident`, as for a rollout that is read many times, the device keeps a copy of each.
    """

    def __init__(self, decode: str = "auto", resident: bool = False) -> None:
        self.decode, self._resident = parse_decode(decode), resident
        self._device: torch.device | str | None = None
        self._on_host = False
        self._decoder: Decoder | None = None
        self._copies: WeakKeyDictionary[HostStore, FramesCopy] = WeakKeyDictionary()
        self._lock = RLock()  # threads take turns at the device, and not on the host

    def read(self, store: Store, slots: np.ndarray, device: torch.device | str) -> torch.Tensor:
        return self._read(store, slots, device, False)

    def read_pair(
        self, store: Store, slots: np.ndarray, device: torch.device | str
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The two batches in (2, count) slots that share most frames, as obs and next_obs do."""
        if not self._uses_device(device) and self._on_host and type(store) is HostStore:
            # They become halves of one block, and the second must be aligned like the first.
            if slots.shape[1] * store.row_type.size % _HOST_ALIGNMENT:
                return self.read(store, slots[0], device), self.read(store, slots[1], device)
            both = store.read(slots, paired=True)
            return torch.from_numpy(both[0]), torch.from_numpy(both[1])
        first, second = self._read(store, slots, device, True)
        return first, second.clone() if first.nbytes % _DEVICE_ALIGNMENT else second

    def _read(
        self, store: Store, slots: np.ndarray, device: torch.device | str, paired: bool
    ) -> torch.Tensor:
        if isinstance(store, TensorStore):
            return store.gather(slots, paired).to(device)
        uses_device = self._uses_device(device)
        if isinstance(store, HostStore) and slots.size and (uses_device or not self._on_host):
            with self._lock:
                batch = self._read_on_device(store, slots) if uses_device else None
            if batch is None and (narrow := store.read_narrow(slots, paired)):

                def send(array: np.ndarray) -> torch.Tensor:
                    return torch.from_numpy(array).to(device)

                batch = widened(send(narrow[0]).view(-1), narrow[1], send)
            if batch is not None:
                return batch.view(torch_dtype(store.dtype)).view(slots.shape + store.shape)
        return torch.from_numpy(store.read(slots, paired)).to(device)

    def stats(self) -> Stats:
        """What is held beside the stores: pinned buffers, and rollouts' copies with their jobs."""
        with self._lock:
            if self._decoder is None:
                return make_stats(0, 0, 0, 0.0)
            copies = list(self._copies.values())
            host = self._decoder.uploader.held_bytes + sum(copy.host_bytes for copy in copies)
            device = sum(copy.device_bytes for copy in copies)
            return make_stats(0, host, 0, self._decoder.seconds, device)

    def _uses_device(self, device: torch.device | str) -> bool:
        if device is not self._device and device != self._device:
            with self._lock:
                self._decoder = decoder_for(self.decode, torch.device(device))
                self._device, self._on_host = device, torch.device(device).type == "cpu"
                self._copies.clear()
        return self._decoder is not None and self._decoder.works

    def _read_on_device(self, store: HostStore, slots: np.ndarray) -> torch.Tensor | None:
        """The batch's flat bytes."""
        store.settle(slots)
        decoder, changes = self._decoder, store.changes
        found = decoder and self._work(decoder, store, slots.reshape(-1))
        if not (decoder and found):
            return None
        work, depth, order, narrowing = found
        size = store.row_type.under(narrowing).size

        def decode() -> torch.Tensor:
            frames = decoder.rows(work, slots.size * depth, size // depth)
            if order.pixels > 1:
                frames = frames.view(-1, order.channels, order.pixels, order.cell).swapaxes(1, 2)
            data = frames.flatten()
            return widened(data, narrowing, decoder.uploader.send) if narrowing else data

        def on_host() -> np.ndarray | None:
            expected = store.read(slots)
            return expected if store.changes == changes else None

        kind = size, depth, order, narrowing and narrowing.name
        if (batch := decoder.read(kind, decode, on_host)) is None:
            self._copies.clear()
        return batch

    def _work(
        self, decoder: Decoder, store: HostStore, slots: np.ndarray
    ) -> tuple[Work, int, Interleaving, Narrowing | None] | None:
        """None if the host has to decode the batch, or is faster at it."""
        if self._resident and (copy := self._current_copy(decoder, store)):
            return copy.work(slots), copy.depth, copy.order, copy.narrowing
        forced, size = self.decode == "device", slots.size * store.row_type.size
        found = store.pack(slots) if forced or size >= SMALL_BATCH_BYTES else None
        return None if found is None else (decoder.upload(found.packed), *found[1:])

    def _current_copy(self, decoder: Decoder, store: HostStore) -> FramesCopy | None:
        if store in self._copies and self._copies[store].changes != store.changes:
            del self._copies[store]
        if store not in self._copies:
            changes, count = store.changes, store.grid.slots
            everything = np.arange(count, dtype=np.int64)
            if whole := store.pack(
                everything, most_bytes=MOST_RESIDENT_BYTES - count * JOB_COLUMNS * 8
            ):
                self._copies[store] = FramesCopy(changes, whole, decoder)
        return self._copies.get(store)
