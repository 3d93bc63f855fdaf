"""Batches of a rollout's segments, decoded on a device."""

from collections.abc import Callable
from threading import RLock

import numpy as np
import torch

from puffer_ext.device.decoder import Decoder
from puffer_ext.device.resident import CodedCopy, DenseCopy
from puffer_ext.device.widening import widened
from puffer_ext.store import SegmentStore, Stats
from puffer_ext.store.stats import make_stats


class SegmentReader:
    """The first read after a write copies the whole store to the device, unless `offload` is set or
    there is a second stage: then each batch sends its own bytes.
    """

    def __init__(self, store: SegmentStore, decoder: Decoder, offload: bool) -> None:
        self._store, self._decoder, self._offload = store, decoder, offload
        self._copy: CodedCopy | DenseCopy | None = None
        self._copied_at = self._peak = 0
        self._lock = RLock()

    def read(self, index: torch.Tensor, on_host: Callable[[], np.ndarray]) -> torch.Tensor | None:
        """The bytes of those segments, or None if the host has to decode them.

        `on_host` gives the same index, checked and flat.
        """
        self._store.settle()
        with self._lock:
            batch = self._read(index, on_host) if self._decoder.works else None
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

    def _read(self, index: torch.Tensor, on_host: Callable[[], np.ndarray]) -> torch.Tensor | None:
        store, decoder, ids = self._store, self._decoder, index.reshape(-1)
        if not len(ids):
            return None

        def decode() -> torch.Tensor | None:
            if self._offload or store.is_staged:  # a whole copy would undo the second stage
                self._copy = None
            else:
                # An index on the device stays there, as looking at it would wait for the device.
                stays = ids.device == decoder.device
                return self._current_copy().read(ids if stays else decoder.uploader.send(on_host()))
            if (found := store.pack_segments(on_host())) is None:
                return None
            size = store.row_type.under(found.narrowing).size
            rows = decoder.rows(decoder.upload(found.packed), len(ids) * store.steps, size)
            return widened(rows.view(-1), found.narrowing, decoder.uploader.send)

        def expected() -> np.ndarray | None:
            batch = store.read_segments(on_host())
            return batch if store.changes == changes else None

        changes = store.changes
        narrowing = store.narrowing
        return decoder.read((store.row_type.size, narrowing and narrowing.name), decode, expected)

    def _current_copy(self) -> CodedCopy | DenseCopy:
        store, decoder = self._store, self._decoder
        if self._copy is None or self._copied_at != store.changes:
            self._copy, self._copied_at = None, store.changes  # its memory serves the next one
            found = store.pack_segments(np.arange(store.envs, dtype=np.int64))
            copy = CodedCopy(found, store, decoder) if found else DenseCopy(store, decoder)
            held = store.stats()["held_bytes"] + decoder.uploader.held_bytes
            self._peak = max(self._peak, held + copy.device_bytes + copy.transient_bytes)
            self._copy = copy
        return self._copy
