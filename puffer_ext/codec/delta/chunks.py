"""Chunks, and the jobs by which any decoder reads them.

A chunk is a string of records. Applied one by one to a base row they give a series of rows, newest
first: row 0 is the base and row i follows record i. Coding backwards in time lets a stream's newest
row serve both as the reference for the next write and as stored data, so it is not held twice.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numba import types

from puffer_ext.codec.compressors.stages import Stage
from puffer_ext.codec.delta import records
from puffer_ext.codec.delta.records import DAMAGED, PADDING, Bytes
from puffer_ext.codec.delta.workspace import RECORD, ROW, WORK, WORKSPACE, workspace
from puffer_ext.codec.runtime import simd
from puffer_ext.codec.runtime.jit import BYTES, INPUT, INT, INTS, inline, kernel, table
from puffer_ext.codec.runtime.pool import map_on_threads
from puffer_ext.codec.runtime.teams import ALONE, TEAM, THREADS, Team, team_for, teamwork
from puffer_ext.errors import DamagedDataError

# The columns of a job, which asks for some rows of one chunk.
BASE = 0  # where the base row starts in the data, or ZEROS
START = 1  # where the records start
END = 2  # where they end
SKIP = 3  # the first row of the series that is wanted
COUNT = 4  # how many rows are wanted
DEST = 5  # the output row for the first of them; the others go to DEST - 1, DEST - 2, ...
JOB_COLUMNS = 6
ZEROS = -1


@dataclass(frozen=True)
class Packed:
    """The compressed bytes of one batch, and the jobs that between them fill every row of it."""

    data: Bytes  # ends with PADDING bytes that no job owns
    jobs: np.ndarray  # (jobs, JOB_COLUMNS) int64
    width: int

    def decode(self, out: Bytes) -> None:
        """Fill `out`, a flat array of whole rows."""
        team = team_for(len(out))
        space = workspace(self.width, team.item(THREADS))
        if _decode(team, self.data, self.jobs, self.width, out, space):
            failed = _decode(ALONE, self.data, self.jobs, self.width, out, space) - 1
            start, end = self.jobs[failed, [START, END]]
            raise DamagedDataError(
                f"The chunk at bytes {start} to {end} does not decode to rows of "
                f"{self.width} bytes: the stored data is damaged."
            )

    def unsealed(self, stage: Stage, sealed: np.ndarray, limit: int) -> "Packed":
        """Undo the second stage, which covers the last `sealed[j]` bytes of job j's chunk.

        No chunk may come to more than `limit` bytes.
        """
        picked = np.flatnonzero(sealed)
        if not len(picked):
            return self
        jobs, data = self.jobs.copy(), self.data.data
        chunks = jobs[picked, START : END + 1].tolist()
        # Jobs may share a chunk. For each chunk's start: its packets.
        packets = {
            start: data[end - tail : end]
            for (start, end), tail in zip(chunks, sealed[picked].tolist(), strict=True)
        }
        ends = dict(chunks)
        opened = map_on_threads(
            partial(stage.unseal, limit=limit), [*packets.values()], sum(map(len, packets.values()))
        )
        pieces: list[bytes | memoryview] = [data]
        size = len(data)
        spans: dict[int, tuple[int, int]] = {}
        for (start, tail), unsealed in zip(packets.items(), opened, strict=True):
            plain = data[start : ends[start] - len(tail)]
            pieces += plain, unsealed
            spans[start] = size, size + len(plain) + len(unsealed)
            size = spans[start][1]
        jobs[picked, START : END + 1] = [spans[start] for start, _ in chunks]
        return Packed(
            np.frombuffer(b"".join([*pieces, bytes(PADDING)]), np.uint8), jobs, self.width
        )


def in_chunk_order(packed: Packed) -> Packed:
    """Sort the jobs in place, so that the host's decoder goes through each chunk once."""
    jobs = packed.jobs
    jobs[:] = jobs.take(np.lexsort((jobs[:, SKIP], jobs[:, START])), axis=0)
    return packed


def count_records(data: Bytes, spans: np.ndarray, width: int) -> np.ndarray:
    """The number of records in each (start, end) span of padded data; -1 for a damaged one."""
    counts = np.empty(len(spans), np.int64)
    spans = np.ascontiguousarray(spans, np.int64)
    _count(data, spans, width, counts, workspace(width))
    return counts


def delta_bytes(series: np.ndarray) -> int:
    """The size of the records for (rows, width) bytes, the newest row being the base."""
    width = series.shape[1]
    flat = np.ascontiguousarray(series).reshape(-1)
    return _measure(flat, width, workspace(width))


@inline
def _same_chunk(jobs: np.ndarray, one: int, other: int) -> bool:
    same_records = jobs[one, START] == jobs[other, START] and jobs[one, END] == jobs[other, END]
    return same_records and jobs[one, BASE] == jobs[other, BASE]


@teamwork
def _decode_jobs(
    first: int,
    stop: int,
    member: int,
    data: Bytes,
    jobs: np.ndarray,
    width: int,
    out: Bytes,
    space: np.ndarray,
) -> int:
    """Returns one more than the first job that is damaged, or 0."""
    row, work = space[member, ROW], space[member, WORK]
    size = len(data) - PADDING
    rows = len(out) // width
    ahead = width * (1 + 1024 // width)  # rows go out backwards, which hardware does not foresee
    # `row` holds row `reached` of the series of job `last`, whose next record is at `at`.
    last = reached = at = -1
    for j in range(first, stop):
        base, start, end = jobs[j, BASE], jobs[j, START], jobs[j, END]
        skip, count, dest = jobs[j, SKIP], jobs[j, COUNT], jobs[j, DEST]
        if not (0 <= start <= end <= size and 0 <= skip <= end - start and 0 <= dest < rows):
            return j + 1
        if not (0 <= count <= dest + 1 and (base == ZEROS or 0 <= base <= size - width)):
            return j + 1
        # Overlapping stacks ask for much the same rows. A job that starts no earlier in the same
        # chunk goes on from the last one, and copies the rows that they share from the output.
        if not (last >= 0 and _same_chunk(jobs, j, last) and skip >= jobs[last, SKIP]):
            last, reached, at = -1, 0, start
            if base == ZEROS:
                simd.fill_zeros(row, 0, width)
            else:
                simd.copy(row, 0, data, base, width)
        for i in range(skip, skip + count):
            to = (dest + skip - i) * width
            if i < reached:
                shared = (jobs[last, DEST] + jobs[last, SKIP] - i) * width
                records.copy_row(out, to, out, shared, width, to - ahead)
                continue
            while reached < i:
                at = records.apply(data, at, end, row, width, work)
                reached += 1
                if at == DAMAGED:
                    return j + 1
            records.copy_row(out, to, row, 0, width, to - ahead)
        if count and skip + count > reached:
            last = j
    return 0


@kernel(TEAM, INPUT, table(types.int64), INT, BYTES, WORKSPACE)
def _decode(
    team: Team, data: Bytes, jobs: np.ndarray, width: int, out: Bytes, space: np.ndarray
) -> int:
    return _decode_jobs(team, len(jobs), (data, jobs, width, out, space))


@kernel(INPUT, table(types.int64), INT, INTS, WORKSPACE)
def _count(
    data: Bytes, spans: np.ndarray, width: int, counts: np.ndarray, space: np.ndarray
) -> None:
    row, work = space[0, ROW], space[0, WORK]
    for j in range(len(spans)):
        at, end = spans[j, 0], spans[j, 1]
        count = 0 if 0 <= at <= end <= len(data) - PADDING else DAMAGED
        while count != DAMAGED and at < end:
            at = records.apply(data, at, end, row, width, work)
            count = DAMAGED if at == DAMAGED else count + 1
        counts[j] = count


@kernel(INPUT, INT, WORKSPACE)
def _measure(rows: Bytes, width: int, space: np.ndarray) -> int:
    record, work = space[0, RECORD], space[0, WORK]
    total = 0
    for at in range(0, len(rows) - width, width):
        total += records.encode(rows, at, rows, at + width, width, width, record, work)[0]
    return total
