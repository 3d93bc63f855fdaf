"""Copying uncompressed rows, on as many threads as torch would use."""

import math

import numpy as np

from puffer_ext.codec.delta import records
from puffer_ext.codec.delta.records import LINE, Bytes
from puffer_ext.codec.delta.workspace import aligned_empty
from puffer_ext.codec.runtime import simd
from puffer_ext.codec.runtime.jit import BYTES, INPUT, INPUT_ROWS, INT, INTS, kernel
from puffer_ext.codec.runtime.teams import ALONE, TEAM, Team, team_for, teamwork


def take(source: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """`source[ids]` for bytes. An id past the end gives the last item."""
    item_shape = source.shape[1:]
    size = math.prod(item_shape)
    out = aligned_empty(len(ids) * size)
    shaped, team = out.reshape(len(ids), *item_shape), team_for(len(out))
    if team is ALONE:  # so a buffer of small observations needs no kernel at all
        return source.take(ids, axis=0, out=shaped, mode="clip")
    _take(team, out, source.reshape(-1), ids, size)
    return shaped


def scatter(out: Bytes, to: int, stride: int, rows: np.ndarray) -> None:
    """Copy (count, size) bytes to `to`, `to + stride` and so on."""
    count, size = rows.shape
    team = team_for(count * max(size, LINE))  # a row costs a cache line, however narrow it is
    _scatter(team, out, to, stride, rows)


@teamwork
def _take_items(
    start: int, stop: int, _: int, out: Bytes, source: Bytes, ids: np.ndarray, size: int
) -> int:
    for i in range(start, stop):
        simd.copy(out, i * size, source, min(ids[i] * size, len(source) - size), size)
    return 0


@kernel(TEAM, BYTES, INPUT, INTS, INT)
def _take(team: Team, out: Bytes, source: Bytes, ids: np.ndarray, size: int) -> None:
    _take_items(team, len(ids), (out, source, ids, size))


@teamwork
def _scatter_rows(
    start: int, stop: int, _: int, out: Bytes, first: int, stride: int, rows: np.ndarray
) -> int:
    size = rows.shape[1]
    ahead = stride * (1 + 512 // max(size, LINE))
    for i in range(start, stop):
        to = first + i * stride
        records.copy_row(out, to, rows, i * size, size, to + ahead)
    return 0


@kernel(TEAM, BYTES, INT, INT, INPUT_ROWS)
def _scatter(team: Team, out: Bytes, first: int, stride: int, rows: np.ndarray) -> None:
    _scatter_rows(team, len(rows), (out, first, stride, rows))
