"""Stock's own tensor, for observations too narrow ever to be coded.

Even `SegmentStore`'s checks would slow these down, and this way they need no kernel.
"""

import math
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike

from puffer_ext.codec import Method, parse_method
from puffer_ext.codec.delta.records import LINE
from puffer_ext.device.segments import TensorSegments
from puffer_ext.device.uploads import torch_dtype
from puffer_ext.store import Stats
from puffer_ext.store.indexing import StandIn
from puffer_ext.store.memory.region import out_of_memory, require_memory
from puffer_ext.store.stats import make_stats


def segments_for(
    segments: int,
    horizon: int,
    shape: Sequence[int],
    dtype: DTypeLike,
    method: str | Method = "auto",
    device: torch.device | str | int = "cpu",
    decode: str = "auto",
    **options: Any,
) -> "TensorSegments | PlainSegments":
    """The fastest stand-in for these arguments, which are those of `TensorSegments`."""
    narrow = math.prod(shape) * np.dtype(dtype).itemsize < LINE
    on_host = torch.device(device).type == "cpu" and decode in ("auto", "host")
    if narrow and on_host and parse_method(method).name in ("auto", "none"):
        return PlainSegments((segments, horizon, *shape), torch_dtype(np.dtype(dtype)))
    return TensorSegments(segments, horizon, shape, dtype, method, device, decode=decode, **options)


class PlainSegments(StandIn):
    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        size = math.prod(shape) * dtype.itemsize
        try:
            require_memory(size)
        except MemoryError as error:
            raise out_of_memory(error, shape, size, 0) from None
        self._tensor = torch.zeros(shape, dtype=dtype, device="cpu")
        self.shape, self.dtype, self.device = self._tensor.shape, dtype, self._tensor.device
        self._seconds = 0.0

    def __setitem__(self, index: Any, value: torch.Tensor) -> None:
        began = perf_counter()
        self._tensor[index] = value
        self._seconds += perf_counter() - began

    def __getitem__(self, index: Any) -> torch.Tensor:
        began = perf_counter()
        if type(index) is torch.Tensor and index.ndim == 1 and index.dtype is torch.int64:
            batch = self._select(index)
        else:
            batch = self._tensor[index].clone()  # or a later rollout could change it
        self._seconds += perf_counter() - began
        return batch

    def _select(self, index: torch.Tensor) -> torch.Tensor:
        try:
            return self._tensor.index_select(0, index)  # copies whole segments, and so is faster
        except (IndexError, RuntimeError):  # it takes no negative index
            return self._tensor[index]

    def prefetch(self, observations: Any, agent_ids: Sequence[int] | None = None) -> None:
        """Nothing runs ahead here."""

    def wait(self) -> None:
        """Nothing runs ahead here."""

    def clear(self) -> None:
        """As with stock, the next rollout overwrites this one."""

    def stats(self) -> Stats:
        return make_stats(self._tensor.nbytes, self._tensor.nbytes, 0, self._seconds)
