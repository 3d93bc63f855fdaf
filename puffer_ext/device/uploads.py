"""Copies to a device that do not wait for it."""

from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from threading import Lock
from typing import Any

import numpy as np
import torch

PIECE_BYTES = 1 << 22
MOST_BUFFERS = 8
ALIGNMENT = 16  # Triton compiles another binary for a pointer that is not so aligned


@dataclass
class _Buffer:
    memory: torch.Tensor
    copied: Any  # the event after which `memory` may be overwritten


class Uploader:
    """Sends arrays through a few pinned buffers, each reused once its last copy has run."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._backend = torch.get_device_module(device)
        self._buffers: list[_Buffer] = []  # the one that was used longest ago is first
        self._lock = Lock()

    @property
    def held_bytes(self) -> int:
        return sum(buffer.memory.nbytes for buffer in self._buffers)

    def send(self, array: np.ndarray) -> torch.Tensor:
        """A new tensor on the device. The array may be changed as soon as this returns."""
        dtype = torch_dtype(array.dtype)
        target = torch.empty(array.nbytes, dtype=torch.uint8, device=self.device)
        self.send_into(target, array)
        return target.view(dtype).view(array.shape)

    def send_together(self, *arrays: np.ndarray) -> list[torch.Tensor]:
        """The same for each array, by one copy if they are small."""
        edges = [0, *accumulate(array.nbytes + -array.nbytes % ALIGNMENT for array in arrays)]
        if edges[-1] > PIECE_BYTES:
            return [self.send(array) for array in arrays]
        joined = np.empty(edges[-1], np.uint8)
        for at, array in zip(edges, arrays, strict=False):
            joined[at : at + array.nbytes] = array.reshape(-1).view(np.uint8)
        sent = self.send(joined)
        return [
            sent[at : at + array.nbytes].view(torch_dtype(array.dtype)).view(array.shape)
            for at, array in zip(edges, arrays, strict=False)
        ]

    def send_into(self, target: torch.Tensor, array: np.ndarray) -> None:
        """Fill `target`, a flat tensor of as many bytes as the array has."""
        source = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        for start in range(0, len(source), PIECE_BYTES):
            piece = source[start : start + PIECE_BYTES]
            with self._lock:
                buffer = self._idle_buffer(len(piece))
                staged = buffer.memory[: len(piece)]
                staged.numpy()[:] = piece
                target[start : start + len(piece)].copy_(staged, non_blocking=True)
                buffer.copied.record(self._backend.current_stream(self.device))

    def _idle_buffer(self, size: int) -> _Buffer:
        buffers = self._buffers
        # Copies run in order, so if the oldest is still queued, all are.
        if len(buffers) == MOST_BUFFERS or (buffers and buffers[0].copied.query()):
            buffer = buffers.pop(0)
            buffer.copied.synchronize()
            if len(buffer.memory) < size:
                buffer.memory = self._allocate(size)
        else:
            buffer = _Buffer(self._allocate(size), self._backend.Event())
        buffers.append(buffer)
        return buffer

    def _allocate(self, size: int) -> torch.Tensor:
        size, is_pinned = 1 << (size - 1).bit_length(), self.device.type == "cuda"
        with torch.inference_mode(False):  # it outlives the call
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)


def resolved(device: torch.device | str | int) -> torch.device:
    """With its index: "cuda" becomes the current GPU."""
    return torch.empty(0, device=device).device


@cache
def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


def on_host(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(on_host, value))
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else value
