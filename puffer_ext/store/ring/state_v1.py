"""Version 1 of a ring's state, which held one encoding and the writer's open groups."""

import numpy as np

from puffer_ext.codec import parse_method
from puffer_ext.codec.delta.records import LINE, PADDING
from puffer_ext.store.checks import Arrays, Json, checked_array, require
from puffer_ext.store.ring import groups as g
from puffer_ext.store.ring.chunk_table import with_tails

_KINDS = np.array([g.FREE, g.OPEN, g.CLOSED, g.PACKET, g.RAW_FRAME])  # by their numbers then


def upgraded(meta: Json, arrays: Arrays, size: int, envs: int) -> tuple[Json, Arrays]:
    """The same rows in version 2, whose reader does all the checks that this does not need."""
    if meta["storage"] == "dense":
        return {"parts": [{"layout": "dense"}]}, {"0/rows": arrays["dense"]}
    require(meta["storage"] == "coded", f"its storage is {meta['storage']!r}")
    depth = meta["stack"][0]
    width = max(size // depth, LINE)
    table = checked_array(arrays, "groups", np.int32, None, 5).copy()
    require(table >= 0, "a group has a negative field")
    table[:, 0] = _KINDS[table[:, 0]]
    open_groups = checked_array(arrays, "streams", np.int32, envs, 4)[:, 0]
    tails = open_groups[open_groups > 0]
    opened = np.flatnonzero(table[:, 0] == g.OPEN)
    require(np.array_equal(np.sort(tails), opened), "an open group has no stream")
    latest = checked_array(arrays, "latest", np.uint8, envs * depth * width)
    newest = latest.reshape(envs, -1)[open_groups > 0, -width:]
    data = checked_array(arrays, "chunks", np.uint8, None)
    require(len(data) >= PADDING, "the chunks have no padding")
    data = np.concatenate([data, np.zeros(newest.size, np.uint8)])
    stage = None if meta["stage"] is None else parse_method(*meta["stage"]).stage
    chunks, codecs = with_tails(table, tails, newest, data, stage)
    part = {"layout": "chunks", "stack": meta["stack"], "codecs": codecs}
    return {"parts": [part]}, {"0/bytes": data, "0/chunks": chunks, "0/slots": arrays["slots"]}
