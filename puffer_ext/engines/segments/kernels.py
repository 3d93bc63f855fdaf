"""Kernels of the segments engine: one call codes a step of many segments, or gathers a batch."""

import numpy as np
from numba import types

from puffer_ext.codec.delta import records
from puffer_ext.codec.delta.chunks import BASE, END, START
from puffer_ext.codec.delta.records import Bytes
from puffer_ext.codec.delta.workspace import RECORD, ROW, WORK, WORKSPACE
from puffer_ext.codec.runtime import simd
from puffer_ext.codec.runtime.jit import BYTES, INPUT, INT, INTS, kernel, table
from puffer_ext.codec.runtime.teams import TEAM, Team, teamwork
from puffer_ext.engines import tally
from puffer_ext.memory import pages
from puffer_ext.memory.pages import ARENA, CHAINS, Arena

_AHEAD = 4
_NEXT, _STEP = range(2)  # for each wanted row: the next one in its list, and its step
_INTS_TABLE = table(types.int64)


@teamwork
def _append_rows(
    start: int,
    stop: int,
    member: int,
    arena: Arena,
    chains: np.ndarray,
    newest: Bytes,
    batch: Bytes,
    first: int,
    width: int,
    limit: int,
    space: np.ndarray,
) -> int:
    record, work = space[member, RECORD], space[member, WORK]
    total = 0
    for i in range(start, stop):
        at, new_at = (first + i) * width, i * width
        if i + _AHEAD < stop:
            simd.prefetch(arena[0], pages.front_of(arena, chains, first + i + _AHEAD) - 8)
        size, delta, changed = records.encode(newest, at, batch, new_at, width, limit, record, work)
        records.adopt(newest, at, batch, new_at, width, changed, work)
        pages.push(arena, chains, first + i, record, 0, size)
        total += min(delta, width)
    return total


@kernel(TEAM, ARENA, CHAINS, BYTES, INPUT, INT, INT, INT, WORKSPACE, INTS)
def append_step(
    team: Team,
    arena: Arena,
    chains: np.ndarray,
    newest: Bytes,
    batch: Bytes,
    first: int,
    width: int,
    limit: int,
    space: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Add a row to each segment from `first` on."""
    arguments, rows = (
        (arena, chains, newest, batch, first, width, limit, space),
        len(batch) // width,
    )
    counts[tally.RECORD_BYTES] += _append_rows(team, rows, arguments)
    for count in (tally.OBSERVATIONS, tally.NEW_FRAMES, tally.RECORDS):
        counts[count] += rows


@kernel(ARENA, CHAINS, BYTES, INTS, INTS, INPUT, INT, INT, WORKSPACE)
def rewrite(
    arena: Arena,
    chains: np.ndarray,
    newest: Bytes,
    ids: np.ndarray,
    steps: np.ndarray,
    segments: Bytes,
    width: int,
    limit: int,
    space: np.ndarray,
) -> None:
    """Replace segment `ids[i]` by the first `steps[i]` rows of the i-th of `segments`."""
    record, work = space[0, RECORD], space[0, WORK]
    for i in range(len(ids)):
        pages.drop(arena, chains, ids[i], pages.size_of(arena, chains, ids[i]))
        first = i * (len(segments) // len(ids))
        last = first + (steps[i] - 1) * width
        for at in range(first, last, width):
            size = records.encode(segments, at, segments, at + width, width, limit, record, work)[0]
            pages.push(arena, chains, ids[i], record, 0, size)
        simd.copy(newest, ids[i] * width, segments, last, width)


@teamwork
def _gather_segments(
    start: int,
    stop: int,
    _: int,
    arena: Arena,
    chains: np.ndarray,
    newest: Bytes,
    ids: np.ndarray,
    jobs: np.ndarray,
    width: int,
    data: Bytes,
) -> int:
    for i in range(start, stop):
        if i + 1 < stop:
            simd.prefetch(newest, ids[i + 1] * width)
            simd.prefetch(arena[0], pages.front_of(arena, chains, ids[i + 1]))
        simd.copy(data, jobs[i, BASE], newest, ids[i] * width, width)
        pages.copy_out(arena, chains, ids[i], jobs[i, END] - jobs[i, START], data, jobs[i, START])
    return 0


@kernel(TEAM, ARENA, CHAINS, BYTES, INTS, table(types.int64), INT, BYTES)
def gather(
    team: Team,
    arena: Arena,
    chains: np.ndarray,
    newest: Bytes,
    ids: np.ndarray,
    jobs: np.ndarray,
    width: int,
    data: Bytes,
) -> None:
    """Copy each segment's newest row and chunk to where its job expects them."""
    _gather_segments(team, len(ids), (arena, chains, newest, ids, jobs, width, data))


@teamwork
def _read_segments_steps(
    start: int,
    stop: int,
    member: int,
    arena: Arena,
    chains: np.ndarray,
    newest: Bytes,
    counts: np.ndarray,
    by_segment: np.ndarray,
    wanted: np.ndarray,
    by_step: np.ndarray,
    width: int,
    out: Bytes,
    space: np.ndarray,
) -> int:
    row, data, work = space[member, ROW], space[member, RECORD], space[member, WORK]
    for segment in range(start, stop):
        i, earliest = by_segment[segment], counts[segment]
        while i >= 0:
            following, step = wanted[i, _NEXT], wanted[i, _STEP]
            if step < counts[segment]:
                wanted[i, _NEXT], by_step[member, step] = by_step[member, step], i
                earliest = min(earliest, step)
                for line in range(0, min(width, 8 * records.LINE), records.LINE):
                    simd.prefetch(out, i * width + line)
            else:
                simd.fill_zeros(out, i * width, width)
            i = following
        if earliest == counts[segment]:
            continue
        size, at = pages.size_of(arena, chains, segment), 0
        pages.copy_out(arena, chains, segment, size, data, 0)
        simd.copy(row, 0, newest, segment * width, width)
        for step in range(counts[segment] - 1, earliest - 1, -1):
            i, by_step[member, step] = by_step[member, step], -1
            while i >= 0:
                records.copy_row(out, i * width, row, 0, width, i * width)
                i = wanted[i, _NEXT]
            if step > earliest:
                at = records.apply(data, at, size, row, width, work)
    return 0


@kernel(
    TEAM, ARENA, CHAINS, BYTES, INTS, INTS, INTS, _INTS_TABLE, _INTS_TABLE, INT, BYTES, WORKSPACE
)
def read_steps(
    team: Team,
    arena: Arena,
    chains: np.ndarray,
    newest: Bytes,
    counts: np.ndarray,
    slots: np.ndarray,
    by_segment: np.ndarray,
    wanted: np.ndarray,
    by_step: np.ndarray,
    width: int,
    out: Bytes,
    space: np.ndarray,
) -> None:
    """Decode the rows in those slots. They are sorted into linked lists, first by segment and then
    by step, whose heads are `by_segment` and a thread's row of `by_step`. Both start as -1.
    """
    segments = len(by_segment)
    for i in range(len(slots)):
        step = slots[i] // segments
        segment = slots[i] - step * segments
        wanted[i, _NEXT], wanted[i, _STEP], by_segment[segment] = by_segment[segment], step, i
    arguments = arena, chains, newest, counts, by_segment, wanted, by_step, width, out, space
    _read_segments_steps(team, segments, arguments)
