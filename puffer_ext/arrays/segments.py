"""The tensor behind `PuffeRL.observations` and `zeros_segments`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from puffer_ext.arrays.layout import Layout, positions
from puffer_ext.arrays.selection import require_room
from puffer_ext.arrays.tensor import StoredTensor
from puffer_ext.arrays.transfer import TensorRows, held_as
from puffer_ext.codec import Method
from puffer_ext.device.decoder import decoder_for, parse_decode
from puffer_ext.device.overlap import EarlyWriter
from puffer_ext.device.segments import SegmentReader
from puffer_ext.device.uploads import resolved, torch_dtype
from puffer_ext.store import SegmentStore, Stats

_INDEX_DTYPES = torch.int64, torch.int32


def segments_tensor(
    segments: int,
    horizon: int,
    shape: Sequence[int],
    dtype: DTypeLike | torch.dtype,
    method: str | Method = "auto",
    device: torch.device | str | int = "cpu",
    offload: bool = False,
    decode: str = "auto",
    agents: int | None = None,
) -> Any:
    """A (segments, horizon, *shape) tensor that also has `SegmentRows`' clear, prefetch and wait.

    `prefetch` needs the number of `agents`.
    """
    parse_decode(decode)
    device = resolved(device)
    decoder = decoder_for(decode, device) if math.prod(shape) else None
    held = held_as(dtype) if isinstance(dtype, torch.dtype) else dtype
    store = SegmentStore(segments, horizon, shape, held, method, packable=bool(decoder))
    dtype = dtype if isinstance(dtype, torch.dtype) else torch_dtype(store.dtype)
    # On a CPU the policy needs the cores, and may change the env's buffer in place.
    overlaps = device.type != "cpu" or decode == "device"
    rows = SegmentRows(
        store,
        torch.empty(0, dtype=dtype, device=device),
        EarlyWriter(store, agents) if agents and overlaps else None,
        SegmentReader(store, decoder, offload) if decoder else None,
    )
    tensor: Any = StoredTensor.of(rows, rows.layout)
    tensor.clear, tensor.prefetch, tensor.wait = rows.clear, rows.prefetch, rows.wait
    return tensor


class SegmentRows(TensorRows):
    """A step may be encoded on another thread, and whole segments decoded on the device."""

    store: SegmentStore

    def __init__(
        self,
        store: SegmentStore,
        like: Tensor,
        writer: EarlyWriter | None,
        reader: SegmentReader | None,
    ) -> None:
        super().__init__(store, like)
        self.layout = Layout((store.envs, store.steps), store.shape, (1, store.envs))
        self._writer, self._segment_reader = writer, reader

    def current_store(self) -> SegmentStore:
        self.wait()
        return self.store

    def read(self, slots: np.ndarray) -> Tensor:
        self.wait()
        return self.typed(torch.from_numpy(self.store.read(slots))).to(self.device)

    def read_segments(self, layout: Layout, index: Any) -> Tensor | None:
        if isinstance(index, list | np.ndarray) and np.asarray(index).dtype.kind == "i":
            index = torch.from_numpy(np.array(index, np.int64))
        is_batch = isinstance(index, Tensor) and index.dtype in _INDEX_DTYPES and index.ndim
        if not is_batch or layout != self.layout:
            return None
        self.wait()
        store, reader, shape = self.store, self._segment_reader, index.shape + layout.shape[1:]

        def on_host() -> np.ndarray:
            return positions(index.numpy(force=True), store.envs).ravel()

        if reader and (data := reader.read(index, on_host)) is not None:
            return data.view(-1).view(self.dtype).view(shape)
        require_room(store, layout, index.numel() * store.steps)
        batch = torch.from_numpy(store.read_segments(on_host()).reshape(shape))
        return self.typed(batch).to(self.device)

    def write(self, slots: range | np.ndarray, *blocks: Tensor) -> None:
        if self._writer:
            if isinstance(slots, range) and self._writer.claim(slots, blocks[0]):
                return
            self._writer.wait()
        super().write(slots, *blocks)

    def prefetch(self, observations: Any, agent_ids: Sequence[int] | None = None) -> None:
        """Start on the write that PuffeRL will make of what `recv` just returned.

        The observations must stay as they are until `wait` returns.
        """
        if self._writer and agent_ids is not None:
            self._writer.start(observations, agent_ids)

    def wait(self) -> None:
        if self._writer:
            self._writer.wait()

    def clear(self) -> None:
        """Begin a rollout."""
        if self._writer:
            self._writer.wait()
            self._writer.rewind()
        self.store.clear()

    def stats(self) -> Stats:
        self.wait()
        return (self._segment_reader or self.store).stats()
