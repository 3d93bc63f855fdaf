"""The stand-in for `PuffeRL.observations`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike

from puffer_ext.codec import Method
from puffer_ext.device.reader import parse_decode
from puffer_ext.store import SegmentStore, Stats


def _on_host(value: Any) -> Any:
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else value


class TensorSegments:
    def __init__(
        self,
        segments: int,
        horizon: int,
        shape: Sequence[int],
        dtype: DTypeLike,
        method: str | Method = "auto",
        device: torch.device | str | int = "cpu",
        offload: bool = False,
        decode: str = "auto",
    ) -> None:
        parse_decode(decode)
        self._store = SegmentStore(segments, horizon, shape, dtype, method)
        self.shape = torch.Size(self._store.shape)
        self.dtype = torch.from_numpy(np.empty(0, dtype)).dtype
        self.device = torch.device(device)

    def __setitem__(self, index: Any, value: Any) -> None:
        self._store[index] = _on_host(value)

    def __getitem__(self, index: Any) -> torch.Tensor:
        return torch.from_numpy(self._store[_on_host(index)]).to(self.device)

    def __len__(self) -> int:
        return len(self._store)

    def __array__(self, *_: Any, **__: Any) -> Any:
        return self._store.__array__()

    def prefetch(self, observations: np.ndarray) -> None:
        pass

    def wait(self) -> None:
        pass

    def clear(self) -> None:
        self._store.clear()

    def stats(self) -> Stats:
        return self._store.stats()
