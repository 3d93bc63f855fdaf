"""Kernels of the segment store: one call codes a step of many segments, or gathers a batch."""

import numpy as np
from numba import types

from puffer_ext.codec import records, simd
from puffer_ext.codec.chunks import BASE, END, START
from puffer_ext.codec.jit import BYTES, INPUT, INT, INTS, kernel, table
from puffer_ext.codec.records import Bytes
from puffer_ext.store import pages
from puffer_ext.store.pages import ARENA, CHAINS, Arena

_AHEAD = 4


@kernel(ARENA, CHAINS, BYTES, INPUT, INT, INT, INT, BYTES, BYTES)
def append_step(
    arena: Arena,
    chains: np.ndarray,
    newest: Bytes,
    batch: Bytes,
    first: int,
    width: int,
    limit: int,
    record: Bytes,
    work: Bytes,
) -> int:
    """Add a row to each segment from `first` on. Returns the bytes that deltas would take."""
    count = len(batch) // width
    total = 0
    for i in range(count):
        at, new_at = (first + i) * width, i * width
        if i + _AHEAD < count:
            simd.prefetch(arena[0], pages.front_of(arena, chains, first + i + _AHEAD) - 8)
        size, delta, changed = records.encode(newest, at, batch, new_at, width, limit, record, work)
        records.adopt(newest, at, batch, new_at, width, changed, work)
        pages.push(arena, chains, first + i, record, 0, size)
        total += min(delta, width)
    return total


@kernel(BYTES, INT, INT, INPUT, INT)
def scatter(out: Bytes, to: int, stride: int, rows: Bytes, size: int) -> None:
    """Copy rows to `to`, `to + stride` and so on."""
    ahead = stride * (1 + 512 // max(size, 64))
    for at in range(0, len(rows), size):
        records.copy_row(out, to, rows, at, size, to + ahead)
        to += stride


@kernel(ARENA, CHAINS, BYTES, INTS, table(types.int64), INT, BYTES)
def gather(
    arena: Arena,
    chains: np.ndarray,
    newest: Bytes,
    ids: np.ndarray,
    jobs: np.ndarray,
    width: int,
    data: Bytes,
) -> None:
    """Copy each segment's newest row and chunk to where its job expects them."""
    for i in range(len(ids)):
        if i + 1 < len(ids):
            simd.prefetch(newest, ids[i + 1] * width)
            simd.prefetch(arena[0], pages.front_of(arena, chains, ids[i + 1]))
        simd.copy(data, jobs[i, BASE], newest, ids[i] * width, width)
        pages.copy_out(arena, chains, ids[i], jobs[i, END] - jobs[i, START], data, jobs[i, START])
