"""Batches of a ring as tensors."""

from threading import RLock
from weakref import WeakKeyDictionary

import numpy as np
import torch

from puffer_ext.codec.delta.chunks import JOB_COLUMNS
from puffer_ext.device.decoder import Decoder, decoder_for, parse_decode
from puffer_ext.device.launch import Work
from puffer_ext.device.resident import FramesCopy
from puffer_ext.device.uploads import torch_dtype
from puffer_ext.store import FrameRing, Stats
from puffer_ext.store.stacks import Stack
from puffer_ext.store.stats import make_stats

# Stock SB3 keeps rollouts on the host, so a large one must not take the model's memory.
MOST_RESIDENT_BYTES = 1 << 29
_ALIGNMENT = 64


class TensorReader:
    """Reads one buffer's rings, from any threads.

    With `resident`, as for a rollout that is read many times, the device keeps a copy of each.
    """

    def __init__(self, decode: str = "auto", resident: bool = False) -> None:
        self.decode, self._resident = parse_decode(decode), resident
        self._device: torch.device | str | None = None
        self._on_host = False
        self._decoder: Decoder | None = None
        self._copies: WeakKeyDictionary[FrameRing, FramesCopy] = WeakKeyDictionary()
        self._lock = RLock()  # threads take turns at the device, and not on the host

    def read(self, ring: FrameRing, slots: np.ndarray, device: torch.device | str) -> torch.Tensor:
        if self._uses_device(device) and slots.size:
            with self._lock:
                batch = self._read_on_device(ring, slots)
            if batch is not None:
                return batch
        return torch.from_numpy(ring.read(slots)).to(device)

    def read_pair(
        self, ring: FrameRing, slots: np.ndarray, device: torch.device | str
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The two batches in (2, count) slots that share most frames, as obs and next_obs do."""
        # They become halves of one block, and the second must be aligned like the first.
        if self._uses_device(device) or slots.shape[1] * ring.row_type.size % _ALIGNMENT:
            return self.read(ring, slots[0], device), self.read(ring, slots[1], device)
        both = ring.read(slots, paired=True)
        first, second = torch.from_numpy(both[0]), torch.from_numpy(both[1])
        return (first, second) if self._on_host else (first.to(device), second.to(device))

    def stats(self) -> Stats:
        """What is held beside the rings: pinned buffers, and rollouts' copies with their jobs."""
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

    def _read_on_device(self, ring: FrameRing, slots: np.ndarray) -> torch.Tensor | None:
        decoder, size, changes = self._decoder, ring.row_type.size, ring.changes
        found = decoder and self._work(decoder, ring, slots.reshape(-1))
        if not (decoder and found):
            return None
        work, stack = found

        def decode() -> torch.Tensor:
            frames = decoder.rows(work, slots.size * stack.frames, size // stack.frames)
            # Frames are stored end to end; a channel-last stack interleaves them.
            return frames.view(slots.size, stack.frames, stack.pixels, -1).transpose(1, 2).flatten()

        def on_host() -> np.ndarray | None:
            expected = ring.read(slots)
            return expected if ring.changes == changes else None

        batch = decoder.read((size, stack), decode, on_host)
        if batch is None:
            self._copies.clear()
            return None
        return batch.view(torch_dtype(ring.dtype)).view(slots.shape + ring.shape)

    def _work(
        self, decoder: Decoder, ring: FrameRing, slots: np.ndarray
    ) -> tuple[Work, Stack] | None:
        if ring in self._copies and self._copies[ring].changes != ring.changes:
            del self._copies[ring]
        if self._resident and ring not in self._copies:
            changes, count = ring.changes, ring.rows * ring.columns * ring.envs
            everything = np.arange(count, dtype=np.int64)
            if whole := ring.pack(everything, MOST_RESIDENT_BYTES - count * JOB_COLUMNS * 8):
                self._copies[ring] = FramesCopy(changes, *whole, decoder)
        if copy := self._copies.get(ring):
            return copy.work(slots), copy.stack
        found = ring.pack(slots)
        return found and (decoder.upload(found[0]), found[1])
