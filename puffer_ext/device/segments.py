"""`PuffeRL.observations`."""

import math
from collections.abc import Sequence
from threading import RLock
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from typing_extensions import Self

from puffer_ext.codec import Method
from puffer_ext.device.decoder import Decoder, decoder_for, parse_decode
from puffer_ext.device.overlap import EarlyWriter
from puffer_ext.device.resident import CodedCopy, DenseCopy
from puffer_ext.device.tensor import StoredTensor
from puffer_ext.device.uploads import resolved, torch_dtype
from puffer_ext.store import SegmentStore, Stats
from puffer_ext.store.array.copies import mark_assigned
from puffer_ext.store.array.layout import position, positions
from puffer_ext.store.array.selection import require_room
from puffer_ext.store.stats import make_stats

_INDEX_DTYPES = torch.int64, torch.int32


class TensorSegments(StoredTensor):
    """A `SegmentStore` as a tensor on `device`, with fast ways for PuffeRL's write and read.

    Where the device decodes, the first read after a write copies the whole store there, unless
    `offload` is set or there is a second stage: then each batch sends its own bytes. `prefetch`
    needs the number of `agents`.
    """

    _store: SegmentStore
    _writer: EarlyWriter | None
    _reader: "_DeviceReader | None"

    def __new__(
        cls,
        segments: int,
        horizon: int,
        shape: Sequence[int],
        dtype: DTypeLike,
        method: str | Method = "auto",
        device: torch.device | str | int = "cpu",
        offload: bool = False,
        decode: str = "auto",
        agents: int | None = None,
    ) -> Self:
        parse_decode(decode)
        device = resolved(device)
        decoder = decoder_for(decode, device) if math.prod(shape) else None
        store = SegmentStore(segments, horizon, shape, dtype, method, packable=bool(decoder))
        # On a CPU the policy needs the cores, and may change the env's buffer in place.
        overlaps = device.type != "cpu" or decode == "device"
        writer = EarlyWriter(store, agents) if agents and overlaps else None
        blank = torch.empty(store.layout.shape, dtype=torch_dtype(np.dtype(dtype)), device="meta")
        self = cls.over(store, store.layout, blank, device, writer.wait if writer else lambda: None)
        self._writer = writer
        self._reader = _DeviceReader(store, decoder, offload) if decoder else None
        return self

    def __setitem__(self, index: Any, value: Any) -> None:
        store = self._store
        is_step = type(index) is tuple and len(index) == 2 and type(index[1]) is int
        if not (is_step and type(index[0]) is slice and index[0].step is None):
            super().__setitem__(index, value)
            return
        first, stop, _ = index[0].indices(store.segments)
        step, shape = position(index[1], store.horizon), (max(0, stop - first), *store.layout.item)
        if self._writer:
            if self._writer.claim(index, value):
                return
            self._writer.wait()
        if (
            type(value) is torch.Tensor
            and value.dtype == self._blank.dtype
            and value.shape == shape
        ):
            value = value.numpy(force=True)
        elif type(value) is not np.ndarray:
            value = self._cast(value, shape)
        store.write(first, stop, step, value)

    def __getitem__(self, index: Any) -> torch.Tensor:
        if isinstance(index, list | np.ndarray) and np.asarray(index).dtype.kind == "i":
            index = torch.from_numpy(np.array(index, np.int64))
        if not (isinstance(index, torch.Tensor) and index.dtype in _INDEX_DTYPES and index.ndim):
            return super().__getitem__(index)
        self._settle()
        store = self._store
        if self._reader and (data := self._reader.read(index)) is not None:
            return data.view(-1).view(self._blank.dtype).view(index.shape + self._blank.shape[1:])
        ids = positions(index.numpy(force=True), store.segments)
        require_room(store, store.layout, ids.size * store.horizon)
        return torch.from_numpy(store.read_segments(ids)).to(self._device)

    def _cast(self, value: Any, shape: tuple[int, ...]) -> np.ndarray:
        """The value as torch would assign it."""
        mark_assigned(value)
        block = self._blank.new_empty(shape, device=self._device)
        block[...] = value
        return block.numpy(force=True)

    def prefetch(self, observations: Any, agent_ids: Sequence[int] | None = None) -> None:
        """Start on the write that PuffeRL will make of what `recv` just returned.

        The observations must stay as they are until `wait` returns.
        """
        if self._writer and agent_ids is not None:
            self._writer.start(observations, agent_ids)

    def wait(self) -> None:
        self._settle()

    def clear(self) -> None:
        """Begin a rollout."""
        if self._writer:
            self._writer.wait()
            self._writer.rewind()
        self._store.clear()

    def stats(self) -> Stats:
        self._settle()
        return self._reader.stats() if self._reader else self._store.stats()


class _DeviceReader:
    """Decodes whole segments on the device, one batch at a time."""

    def __init__(self, store: SegmentStore, decoder: Decoder, offload: bool) -> None:
        self._store, self._decoder, self._offload = store, decoder, offload
        self._copy: CodedCopy | DenseCopy | None = None
        self._copied_at = self._peak = 0
        self._lock = RLock()

    def read(self, index: torch.Tensor) -> torch.Tensor | None:
        """The bytes of those segments, or None if the host has to decode them."""
        with self._lock:
            batch = self._read(index) if self._decoder.works else None
            if not self._decoder.works:
                self._copy = None
            return batch

    def stats(self) -> Stats:
        host, pinned = self._store.stats(), self._decoder.uploader.held_bytes
        return make_stats(
            host["raw_bytes"],
            host["host_bytes"] + pinned,
            max(self._peak, host["peak_bytes"] + pinned),
            host["codec_seconds"] + self._decoder.seconds,
            copy.device_bytes if (copy := self._copy) else 0,
        )

    def _read(self, index: torch.Tensor) -> torch.Tensor | None:
        store, decoder, ids = self._store, self._decoder, index.reshape(-1)
        if not len(ids):
            return None

        def on_host() -> np.ndarray:
            return positions(ids.numpy(force=True), store.segments)

        def decode() -> torch.Tensor | None:
            if self._offload or store.is_staged:  # a whole copy would undo the second stage
                self._copy = None
            else:
                # An index on the device stays there, as looking at it would wait for the device.
                stays = ids.device == decoder.device
                return self._current_copy().read(ids if stays else decoder.uploader.send(on_host()))
            packed = store.pack(on_host())
            if packed is None:
                return None
            return decoder.rows(
                decoder.upload(packed), len(ids) * store.horizon, store.row_type.size
            )

        def expected() -> np.ndarray | None:
            batch = store.read_segments(on_host())
            return batch if store.changes == changes else None

        changes = store.changes
        return decoder.read(store.row_type.size, decode, expected)

    def _current_copy(self) -> CodedCopy | DenseCopy:
        store, decoder = self._store, self._decoder
        if self._copy is None or self._copied_at != store.changes:
            self._copy, self._copied_at = None, store.changes  # its memory serves the next one
            shape = store.segments, store.horizon, store.row_type.size
            packed = store.pack(np.arange(store.segments, dtype=np.int64))
            copy = CodedCopy(packed, shape, decoder) if packed else DenseCopy(store, shape, decoder)
            held = store.stats()["held_bytes"] + decoder.uploader.held_bytes
            self._peak = max(self._peak, held + copy.device_bytes + copy.transient_bytes)
            self._copy = copy
        return self._copy
