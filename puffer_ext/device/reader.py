"""Batches of a ring as tensors."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from puffer_ext.codec.delta.chunks import JOB_COLUMNS
from puffer_ext.device.decoder import Decoder, decoder_for, parse_decode
from puffer_ext.device.launch import Work
from puffer_ext.device.resident import FramesCopy
from puffer_ext.device.uploads import torch_dtype
from puffer_ext.store import FlatColumn, FrameRing, RingView, Stats
from puffer_ext.store.ring.coded import CodedFrames
from puffer_ext.store.stats import make_stats

# Stock SB3 keeps rollouts on the host, so a large one must not take the model's memory.
MOST_RESIDENT_BYTES = 1 << 29


class TensorReader:
    """Reads one buffer's rings. A flattened column is taken for a rollout, read many times."""

    def __init__(self, decode: str = "auto") -> None:
        self.decode = parse_decode(decode)
        self._device: torch.device | str | None = None
        self._decoder: Decoder | None = None
        self._copies: WeakKeyDictionary[FrameRing, FramesCopy] = WeakKeyDictionary()

    def read(self, view: RingView, index: Any, device: torch.device | str) -> torch.Tensor:
        if device != self._device:
            self._decoder = decoder_for(self.decode, torch.device(device))
            self._device = device
            self._copies.clear()
        if self._decoder:
            coded = view.ring.coded
            if coded and self._decoder.works:
                batch = self._read_on_device(self._decoder, view, coded, view.slots(index))
                if batch is not None:
                    return batch
            if not (coded and self._decoder.works):
                self._copies.pop(view.ring, None)
        return torch.from_numpy(view[index]).to(device)

    def read_pair(self, ring: FrameRing, slots: np.ndarray) -> tuple[torch.Tensor, ...] | None:
        """obs and next_obs on the CPU, from the slots of obs, where that beats two reads."""
        # The two are halves of one block, and the second must be aligned like the first.
        if self.decode == "device" or slots.size * ring.row_type.size % 64:
            return None
        both = ring.read(np.add.outer((0, ring.envs), slots), paired=True)
        return torch.from_numpy(both[0]), torch.from_numpy(both[1])

    def stats(self) -> Stats:
        """What is held beside the rings: pinned buffers, and rollouts' copies with their jobs."""
        if self._decoder is None:
            return make_stats(0, 0, 0, 0.0)
        copies = list(self._copies.values())
        host = self._decoder.uploader.held_bytes + sum(copy.host_bytes for copy in copies)
        device = sum(copy.device_bytes for copy in copies)
        return make_stats(0, host, 0, self._decoder.seconds, device)

    def _read_on_device(
        self, decoder: Decoder, view: RingView, coded: CodedFrames, slots: np.ndarray
    ) -> torch.Tensor | None:
        if not slots.size:
            return None
        ring, stack, is_rollout = view.ring, coded.stack, isinstance(view, FlatColumn)

        def decode() -> torch.Tensor:
            work = self._work(decoder, ring, coded, slots.reshape(-1), is_rollout)
            frames = decoder.rows(work, slots.size * stack.frames, coded.size // stack.frames)
            # Frames are stored end to end; a channel-last stack interleaves them.
            return frames.view(slots.size, stack.frames, stack.pixels, -1).transpose(1, 2).flatten()

        batch = decoder.read((coded.size, stack), decode, lambda: ring.read(slots))
        if batch is None:
            return None
        shape = slots.shape + view.shape[1 if is_rollout else 2 :]
        return batch.view(torch_dtype(ring.dtype)).view(shape)

    def _work(
        self,
        decoder: Decoder,
        ring: FrameRing,
        coded: CodedFrames,
        slots: np.ndarray,
        is_rollout: bool,
    ) -> Work:
        if ring in self._copies and self._copies[ring].changes != ring.changes:
            del self._copies[ring]
        if is_rollout and ring not in self._copies:
            depth, all_slots = coded.stack.frames, ring.rows * ring.columns * ring.envs
            size = coded.held_bytes + all_slots * depth * JOB_COLUMNS * 8
            # With a second stage undone, the size is not known until it is too late.
            if coded.stage is None and size <= MOST_RESIDENT_BYTES:
                packed = coded.pack(np.arange(all_slots))
                self._copies[ring] = FramesCopy(ring, packed, depth, decoder)
        if ring in self._copies:
            return self._copies[ring].work(slots)
        return decoder.upload(coded.pack(slots))
