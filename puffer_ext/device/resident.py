"""Copies of finished rollouts on the device, from which every minibatch is decoded."""

from dataclasses import replace

import numpy as np
import torch

from puffer_ext.codec import Packed
from puffer_ext.codec.delta.chunks import DEST
from puffer_ext.device.decoder import Decoder
from puffer_ext.device.streams import StreamOrder
from puffer_ext.device.uploads import PIECE_BYTES
from puffer_ext.device.widening import widened
from puffer_ext.device.work import Work, most_records
from puffer_ext.engines.base import PackedFrames
from puffer_ext.engines.pieces import blocks
from puffer_ext.store import SegmentStore


class CodedCopy:
    """Every segment's chunk, and its job, which an index on the device can pick."""

    def __init__(self, found: PackedFrames, store: SegmentStore, decoder: Decoder) -> None:
        packed, segments, self._horizon = found.packed, store.envs, store.steps
        assert isinstance(packed, Packed)
        self._decoder, self._narrowing = decoder, found.narrowing
        self._size = store.row_type.under(found.narrowing).size
        self._has_gaps = len(packed.jobs) > segments  # the extra jobs zero unwritten steps
        jobs = packed.jobs[:segments].copy()
        jobs[:, DEST] %= self._horizon
        self._work = decoder.upload(replace(packed, jobs=jobs))
        self._order = StreamOrder(decoder.device)
        self.device_bytes = self._work.data.nbytes + self._work.jobs.nbytes
        self.transient_bytes = packed.data.nbytes

    def read(self, ids: torch.Tensor) -> torch.Tensor:
        self._order.follow([self._work.data, self._work.jobs])
        work = replace(self._work, jobs=self._work.jobs[ids], job_rows=self._horizon)
        rows = self._decoder.rows(work, len(ids) * self._horizon, self._size, self._has_gaps)
        return widened(rows.view(-1), self._narrowing, self._decoder.uploader.send)


class DenseCopy:
    """Segments that the store holds uncompressed."""

    def __init__(self, store: SegmentStore, decoder: Decoder) -> None:
        segments, segment_bytes = store.envs, store.steps * store.row_type.size
        self._data = torch.empty(
            (segments, segment_bytes), dtype=torch.uint8, device=decoder.device
        )
        step, ids = max(1, PIECE_BYTES // segment_bytes), np.arange(segments, dtype=np.int64)
        for part in blocks(segments, step):
            decoder.uploader.send_into(self._data[part].view(-1), store.read_segments(ids[part]))
        self.device_bytes = self._data.nbytes
        self._order = StreamOrder(decoder.device)
        self.transient_bytes = min(step, segments) * segment_bytes

    def read(self, ids: torch.Tensor) -> torch.Tensor:
        self._order.follow([self._data])
        return self._data[ids]


class FramesCopy:
    """Every chunk of a store. The jobs stay on the host, where SB3 draws its indices."""

    def __init__(self, changes: int, frames: PackedFrames, decoder: Decoder) -> None:
        packed, self.depth, self.order, self.narrowing = frames
        assert isinstance(packed, Packed)
        self.changes, depth = changes, self.depth
        self._width, self._send = packed.width, decoder.uploader.send
        self._data, self._order = self._send(packed.data), StreamOrder(decoder.device)
        self._jobs = packed.jobs.copy()
        owners, self._jobs[:, DEST] = np.divmod(packed.jobs[:, DEST], depth)
        self._first_jobs = np.searchsorted(owners, np.arange(owners[-1] + 2, dtype=np.int64))
        self.device_bytes = self._data.nbytes
        self.host_bytes = self._jobs.nbytes + self._first_jobs.nbytes

    def work(self, slots: np.ndarray) -> Work:
        self._order.follow([self._data])
        firsts = self._first_jobs[slots]
        counts = self._first_jobs[slots + 1] - firsts
        owners = np.repeat(np.arange(len(slots), dtype=np.int64), counts)
        starts = np.cumsum(counts, dtype=np.int64) - counts
        jobs = self._jobs[np.arange(len(owners), dtype=np.int64) + (firsts - starts)[owners]]
        jobs[:, DEST] += owners * self.depth
        return Work(self._data, self._send(jobs), self._width, most_records(jobs))
