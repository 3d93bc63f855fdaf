"""The kernels that decode a batch straight from the chunks, going through each of them once."""

import numpy as np

from puffer_ext.codec.delta import records
from puffer_ext.codec.delta.records import LINE, Bytes
from puffer_ext.codec.delta.workspace import RECORD, ROW, WORK, WORKSPACE
from puffer_ext.codec.runtime import simd
from puffer_ext.codec.runtime.jit import BYTES, INTS, inline, kernel
from puffer_ext.codec.runtime.teams import TEAM, Team, teamwork
from puffer_ext.engines.chunks import tables as t
from puffer_ext.engines.chunks.tables import TABLES, Tables
from puffer_ext.engines.table import BASE, OLDER, count_of, kind_of
from puffer_ext.memory import extents

MOST_ROWS = 1 << 24  # in one call


@kernel(t.SLOTS, INTS, INTS)
def make_keys(slots: np.ndarray, wanted: np.ndarray, keys: np.ndarray) -> None:
    """Sorted, they bring the rows of a chunk together, and the newest of them first."""
    for i in range(len(wanted)):
        chunk, place, _ = t.read_slot(slots, wanted[i])
        keys[i] = chunk << 32 | (t.MOST_FRAMES - place) << 24 | i


@inline
def _start_on(tables: Tables, chunk: int, slot: int, row: Bytes, data: Bytes) -> int:
    """Fetch the chunk's records and its base. Returns the place that the base stands at."""
    entries, kind = tables.entries, kind_of(tables.entries, chunk)
    t.copy_out(tables, chunk, data, 0)
    if kind == t.OPEN:
        simd.copy(row, 0, tables.latest, t.newest_frame_of(tables, chunk, slot), tables.width)
    elif entries[chunk, BASE]:
        extents.copy_out(tables.log, entries, entries[chunk, BASE], row, 0)
    else:
        simd.fill_zeros(row, 0, tables.width)
    return count_of(entries, chunk) - (kind == t.OPEN or kind == t.TAIL)


@teamwork
def _decode_rows(
    start: int,
    stop: int,
    member: int,
    tables: Tables,
    wanted: np.ndarray,
    keys: np.ndarray,
    out: Bytes,
    space: np.ndarray,
) -> int:
    entries, depth, width = tables.entries, tables.depth, tables.width
    row, data, work = space[member, ROW], space[member, RECORD], space[member, WORK]
    ahead = width * (1 + 1024 // width)  # frames go out backwards, which hardware does not foresee
    # `row` is frame `reached` of chunk `fetched`, whose next record is at `at` in `data`.
    fetched = reached = at = size = 0
    last_chunk = last_place = last_frames = last_to = 0
    for n in range(start, stop):
        i = keys[n] & MOST_ROWS - 1
        chunk, place, frames = t.read_slot(tables.slots, wanted[i])
        to = ((i + 1) * depth - 1) * width
        following = keys[min(n + 1, stop - 1)]
        simd.prefetch(entries, entries.strides[0] * (keys[min(n + 4, stop - 1)] >> 32))
        if following >> 32 != chunk and kind_of(entries, following >> 32) != t.OPEN:
            extents.prefetch(tables.log, entries, following >> 32, 4 * LINE)
        # Overlapping stacks have frames in common, which are copied from the output.
        shared = last_frames - (last_place - place) if chunk == last_chunk else 0
        source = last_to - (last_place - place) * width
        if frames > shared:
            last_chunk, last_place, last_frames, last_to = chunk, place, frames, to
        for frame in range(frames):
            upcoming = to - ahead
            if frame == depth - 1:
                upcoming = (((following & MOST_ROWS - 1) + 1) * depth - 1) * width
            if frame < shared:
                records.copy_row(out, to, out, source - frame * width, width, upcoming)
            else:
                if chunk != fetched or place > reached:
                    fetched, at, size = chunk, 0, t.size_of(tables, chunk)
                    reached = _start_on(tables, chunk, wanted[i], row, data)
                while reached > place:
                    at = records.apply(data, at, size, row, width, work)
                    reached -= 1
                    if at == records.DAMAGED:
                        return 1
                records.copy_row(out, to, row, 0, width, upcoming)
            to, place = to - width, place - 1
            if place < 0:
                chunk = entries[chunk, OLDER]
                place = count_of(entries, chunk) - 1
        simd.fill_zeros(out, i * depth * width, (depth - frames) * width)
    return 0


@kernel(TEAM, TABLES, INTS, INTS, BYTES, WORKSPACE)
def decode(
    team: Team, tables: Tables, wanted: np.ndarray, keys: np.ndarray, out: Bytes, space: np.ndarray
) -> int:
    """For chunks that are no packets and fit the workspace. Returns 0 unless one is damaged."""
    return _decode_rows(team, len(keys), (tables, wanted, keys, out, space))
