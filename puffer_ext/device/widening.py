"""Undoing a narrowing on a device, so that only the narrow bytes have to travel."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from puffer_ext.codec.narrowing.base import Narrowing
from puffer_ext.codec.narrowing.value_table import CODES, ValueTable
from puffer_ext.device.uploads import torch_dtype


def widened(
    data: Tensor, narrowing: Narrowing | None, send: Callable[[np.ndarray], Tensor]
) -> Tensor:
    """Flat bytes for flat bytes. `send` gives an array on their device."""
    if narrowing is None:
        return data
    bits = np.dtype(f"i{narrowing.wide.itemsize}")
    if isinstance(narrowing, ValueTable):
        count, run = narrowing.channels
        rows, starts = data.view(-1, narrowing.length), np.arange(count, dtype=np.int32) * CODES
        places = data.view(-1, count, run) + send(starts)[:, None]
        values = send(narrowing.values.view(bits).ravel()).index_select(0, places.view(-1))
        wide = values.view(rows.shape).masked_fill_(rows.amax(dim=1, keepdim=True) == 0, 0)
    elif narrowing.name == "uint8/255":  # which CUDA would multiply by a rounded 1 / 255
        every = narrowing.widened(np.arange(CODES, dtype=np.uint8)[None])
        wide = send(every.view(bits).ravel()).index_select(0, data.int())
    else:
        wide = data.view(getattr(torch, narrowing.name)).to(torch_dtype(narrowing.wide))
    return wide.view(-1).view(torch.uint8)
