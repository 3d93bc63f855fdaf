"""Keeping the work on some tensors in order, whichever CUDA stream it is queued on."""

from collections.abc import Iterable
from typing import Any

import torch


class StreamOrder:
    """Call `follow` before each use, and let no other thread's use come between the two."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last = current_stream(device)

    def follow(self, tensors: Iterable[torch.Tensor]) -> None:
        """When the stream has changed, make it wait for the last one. The tensors' memory is then
        not used again, once they are freed, before this stream is done with them.
        """
        stream = current_stream(self._device)
        # A capture begins by waiting for the device, and can wait for no stream outside it.
        if stream != self._last and not is_capturing(self._device):
            stream.wait_stream(self._last)
            for tensor in tensors:
                tensor.record_stream(stream)
            self._last = stream


def current_stream(device: torch.device) -> Any:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
