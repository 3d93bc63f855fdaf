"""The stored table of chunks, as the writer and the reader of version 1 both have to make it."""

import numpy as np

from puffer_ext.codec.compressors.stages import Stage
from puffer_ext.codec.delta.records import PADDING
from puffer_ext.store.checks import codec_names
from puffer_ext.store.ring import groups as g

CHUNK_COLUMNS = 5  # codec, frames, previous, anchor, size
CODECS = {"unused": g.FREE, "raw": g.RAW_FRAME, "delta": g.CLOSED, "delta-tail": g.TAIL}
STAGED_CODECS = {"delta": g.PACKET}


def with_tails(
    table: np.ndarray, tails: np.ndarray, newest: np.ndarray, data: np.ndarray, stage: Stage | None
) -> tuple[np.ndarray, list[str]]:
    """The stored table and its codecs' names, from one whose first column is a group's kind.

    The open groups, `tails`, get their `newest` frames as anchors. Those are put at the end of
    `data`, which has room for them before its padding.
    """
    anchors = np.zeros((len(tails), CHUNK_COLUMNS), table.dtype)
    anchors[:] = g.RAW_FRAME, 1, 0, 0, newest.shape[1]
    data[len(data) - PADDING - newest.size : -PADDING] = newest.ravel()
    chunks = np.concatenate([table, anchors]).astype(np.int32)
    chunks[tails, 0] = g.TAIL
    chunks[tails, 3] = len(table) + np.arange(len(tails))

    codecs = codec_names(CODECS, STAGED_CODECS, stage)
    numbers = np.full(g.TAIL + 1, -1)
    numbers[[*codecs.values()]] = range(len(codecs))
    chunks[:, 0] = numbers[chunks[:, 0]]
    return chunks, [*codecs]
