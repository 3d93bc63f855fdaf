"""Batches of a ring as tensors."""

from typing import Any

import torch

from puffer_ext.errors import UsageError
from puffer_ext.store import RingView


def parse_decode(decode: str) -> str:
    if decode not in ("auto", "host", "device"):
        raise UsageError(f"decode is {decode!r}. Use 'auto', 'host' or 'device'.")
    return decode


class TensorReader:
    def __init__(self, decode: str = "auto") -> None:
        self.decode = parse_decode(decode)

    def read(self, view: RingView, index: Any, device: torch.device | str) -> torch.Tensor:
        return torch.from_numpy(view[index]).to(device)
