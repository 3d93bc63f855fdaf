"""Version 1 of a store's state, which held one encoding and the writer's open chunks.

It has one part, whose arrays' names have no prefix. These stand in place of `parts`:

    storage: "dense", with the one array `dense`, or "coded"
    stack: as in version 2, and so is `slots`
    stage: [name, level] of the packets, or null
    sealing: whether new chunks became packets
    chunks: what version 2 calls `bytes`
    groups: what version 2 calls `chunks`, with a kind for the codec: 0 unused, 1 open, 2 delta, 3 a
        packet, 4 raw
    streams: int32 (envs, 4): open chunk, frames in the latest observation, anchor, and a counter
        for renewing the anchor
    latest: uint8, each env's latest observation, frame after frame

An open chunk is a delta-tail whose last frame is its env's newest in `latest`.
"""

import numpy as np

from puffer_ext.codec import parse_method
from puffer_ext.codec.delta.records import LINE, PADDING
from puffer_ext.engines.checks import Arrays, Json, checked_array, require
from puffer_ext.engines.chunks import tables as t
from puffer_ext.engines.chunks.state import numbered_codecs
from puffer_ext.engines.pieces import Sliceable, whole

_KINDS = np.array([t.UNUSED, t.OPEN, t.CLOSED, t.PACKET, t.RAW_FRAME])  # by their numbers then


def upgraded(meta: Json, arrays: Arrays, size: int, envs: int) -> tuple[Json, Arrays]:
    """The same rows in version 2, whose reader does all the checks that this does not need."""
    if meta["storage"] == "dense":
        return {"parts": [{"layout": "dense"}]}, {"0/rows": arrays["dense"]}
    require(meta["storage"] == "coded", f"its storage is {meta['storage']!r}")
    depth = meta["stack"][0]
    width = max(size // depth, LINE)
    table = whole(checked_array(arrays, "groups", np.int32, None, 5))
    require(table >= 0, "a chunk has a negative field")
    table[:, 0] = _KINDS[table[:, 0]]
    open_chunks = whole(checked_array(arrays, "streams", np.int32, envs, 4))[:, 0]
    tails = open_chunks[open_chunks > 0]
    opened = np.flatnonzero(table[:, 0] == t.OPEN)
    require(np.array_equal(np.sort(tails), opened), "an open chunk has no stream")
    latest = whole(checked_array(arrays, "latest", np.uint8, envs * depth * width))
    newest = latest.reshape(envs, -1)[open_chunks > 0, -width:]
    data = checked_array(arrays, "chunks", np.uint8, None)
    require(data.shape[0] >= PADDING, "the chunks have no padding")

    # Each open chunk gets its newest frame as an anchor, after all other chunks.
    table[tails, 3] = len(table) + np.arange(len(tails), dtype=np.int64)
    anchors = np.tile(np.array([t.RAW_FRAME, 1, 0, 0, width], np.int32), (len(tails), 1))
    chunks = np.concatenate([table, anchors])
    stage = None if meta["stage"] is None else parse_method(*meta["stage"]).stage
    codecs, numbers = numbered_codecs(stage)
    chunks[:, 0] = numbers[chunks[:, 0]]
    part = {"layout": "chunks", "stack": meta["stack"], "codecs": codecs}
    own: Arrays = {
        "0/bytes": _WithAnchors(data, newest),
        "0/chunks": chunks,
        "0/slots": arrays["slots"],
    }
    return {"parts": [part]}, own


class _WithAnchors:
    """Stored bytes with those frames put in before their padding."""

    dtype = np.dtype(np.uint8)

    def __init__(self, data: Sliceable, frames: np.ndarray) -> None:
        self._data, self._split = data, data.shape[0] - PADDING
        self._rest = np.append(frames.ravel(), np.zeros(PADDING, np.uint8))
        self.shape = (self._split + len(self._rest),)

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, split = span.start, span.stop, self._split
        rest = self._rest[max(start - split, 0) : max(stop - split, 0)]
        return np.append(self._data[min(start, split) : min(stop, split)], rest)
