"""The stand-in for `PuffeRL.observations`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike

from puffer_ext.codec import Method
from puffer_ext.device.decoder import Decoder, decoder_for, parse_decode
from puffer_ext.device.overlap import EarlyWriter
from puffer_ext.device.resident import CodedCopy, DenseCopy
from puffer_ext.device.uploads import torch_dtype
from puffer_ext.store import SegmentStore, Stats
from puffer_ext.store.indexing import StandIn, positions
from puffer_ext.store.stats import make_stats


def _on_host(value: Any) -> Any:
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else value


class TensorSegments(StandIn):
    """A `SegmentStore` that is written from host tensors and read as tensors on `device`.

    Where the device decodes, the first read after a write copies the whole store there, unless
    `offload` is set: then each batch sends its own bytes. `prefetch` needs the number of `agents`.
    """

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
        agents: int | None = None,
    ) -> None:
        parse_decode(decode)
        self._store = SegmentStore(segments, horizon, shape, dtype, method)
        self.shape = torch.Size(self._store.shape)
        self.dtype = torch_dtype(self._store.dtype)
        self.device = torch.device(device)
        self._row_bytes = math.prod(shape) * self.dtype.itemsize
        self._offload, self._on_cpu = offload, self.device.type == "cpu"
        self._decoder = decoder_for(decode, self.device) if self._row_bytes else None
        self._copy: CodedCopy | DenseCopy | None = None
        self._copy_is_current = False
        self._peak = 0
        # On a CPU the policy needs the cores, and may change the env's buffer in place.
        overlaps = not self._on_cpu or decode == "device"
        self._writer = EarlyWriter(self._store, agents) if agents and overlaps else None

    def __setitem__(self, index: Any, value: Any) -> None:
        value = _on_host(value)
        self._copy_is_current = False
        if self._writer:
            if self._writer.claim(index, value):
                return
            self._writer.wait()
        self._store[index] = value

    def __getitem__(self, index: Any) -> torch.Tensor:
        self.wait()
        if self._decoder:
            batch = self._read_on_device(self._decoder, index) if self._decoder.works else None
            if batch is not None:
                return batch
            if not self._decoder.works:
                self._copy = None
        batch = torch.from_numpy(self._store[_on_host(index)])
        return batch if self._on_cpu else batch.to(self.device)

    def prefetch(self, observations: Any, agent_ids: Sequence[int] | None = None) -> None:
        """Start on the write that PuffeRL will make of what `recv` just returned.

        The observations must stay as they are until `wait` returns.
        """
        if self._writer and agent_ids is not None:
            self._copy_is_current = False
            self._writer.start(_on_host(observations), agent_ids)

    def wait(self) -> None:
        if self._writer:
            self._writer.wait()

    def clear(self) -> None:
        """Begin a rollout."""
        if self._writer:
            self._writer.wait()
            self._writer.rewind()
        self._copy_is_current = False
        self._store.clear()

    def stats(self) -> Stats:
        self.wait()
        host = self._store.stats()
        if self._decoder is None:
            return host
        pinned = self._decoder.uploader.held_bytes
        return make_stats(
            host["raw_bytes"],
            host["host_bytes"] + pinned,
            max(self._peak, host["peak_bytes"] + pinned),
            host["codec_seconds"] + self._decoder.seconds,
            self._copy.device_bytes if self._copy else 0,
        )

    def _read_on_device(self, decoder: Decoder, index: Any) -> torch.Tensor | None:
        # An index that is on the device stays there, as looking at it would wait for the device.
        stays = (
            not self._offload
            and isinstance(index, torch.Tensor)
            and index.device == decoder.device
            and index.dtype in (torch.int64, torch.int32)
        )
        picked = index if stays else positions(_on_host(index), len(self))
        ids: Any = picked.reshape(-1)
        if not len(ids):
            return None

        def decode() -> torch.Tensor | None:
            if self._offload:
                return self._decode_sent(decoder, ids)
            return self._current_copy(decoder).read(ids if stays else decoder.uploader.send(ids))

        batch = decoder.read(self._row_bytes, decode, lambda: self._store[_on_host(ids)])
        if batch is None:
            return None
        return batch.view(-1).view(self.dtype).view(picked.shape + self.shape[1:])

    def _decode_sent(self, decoder: Decoder, ids: np.ndarray) -> torch.Tensor | None:
        packed = self._store.pack(ids)
        if packed is None:
            return None
        return decoder.rows(decoder.upload(packed), len(ids) * self.shape[1], self._row_bytes)

    def _current_copy(self, decoder: Decoder) -> CodedCopy | DenseCopy:
        if self._copy is None or not self._copy_is_current:
            self._copy = None  # its memory serves the next one
            shape = len(self), self.shape[1], self._row_bytes
            packed = self._store.pack(slice(len(self)))
            self._copy = (
                CodedCopy(packed, shape, decoder)
                if packed
                else DenseCopy(self._store, shape, decoder)
            )
            self._copy_is_current = True
            held = self._store.stats()["held_bytes"] + decoder.uploader.held_bytes
            self._peak = max(
                self._peak, held + self._copy.device_bytes + self._copy.transient_bytes
            )
        return self._copy
