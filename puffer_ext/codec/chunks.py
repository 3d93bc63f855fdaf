"""Chunks, and the decoder that every store, file and device shares.

A chunk is a string of records. Applied one by one to a base row they give a series of rows, newest
first: row 0 is the base and row i follows record i. Coding backwards in time lets a stream's newest
row serve both as the reference for the next write and as stored data, so it is not held twice.
"""

from dataclasses import dataclass

import numpy as np
from numba import types

from puffer_ext.codec import records, simd
from puffer_ext.codec.jit import BYTES, INPUT, INT, INTS, inline, kernel, table
from puffer_ext.codec.records import DAMAGED, PADDING, Bytes
from puffer_ext.codec.stages import Stage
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
        row, _, work = records.workspace(self.width)
        failed = _decode(self.data, self.jobs, self.width, out, row, work)
        if failed >= 0:
            start, end = self.jobs[failed, [START, END]]
            raise DamagedDataError(
                f"The chunk at bytes {start} to {end} does not decode to rows of "
                f"{self.width} bytes: the stored data is damaged."
            )

    def unsealed(self, stage: Stage, sealed: np.ndarray, limit: int) -> "Packed":
        """Undo the second stage, which covers the last `sealed[j]` bytes of job j's chunk.

        No chunk may come to more than `limit` bytes.
        """
        jobs, data = self.jobs.copy(), self.data.data
        pieces: list[bytes | memoryview] = [data]
        size = len(data)
        spans: dict[int, tuple[int, int]] = {}
        picked = np.flatnonzero(sealed)
        chunks = jobs[picked, START : END + 1].tolist()
        for (start, end), tail in zip(chunks, sealed[picked].tolist(), strict=True):
            if start not in spans:
                opened = stage.unseal(data[end - tail : end], limit)
                pieces += data[start : end - tail], opened
                spans[start] = size, size + end - tail - start + len(opened)
                size = spans[start][1]
        if not spans:
            return self
        jobs[picked, START : END + 1] = [spans[start] for start, _ in chunks]
        return Packed(
            np.frombuffer(b"".join([*pieces, bytes(PADDING)]), np.uint8), jobs, self.width
        )


def count_records(data: Bytes, spans: np.ndarray, width: int) -> np.ndarray:
    """The number of records in each (start, end) span of padded data; -1 for a damaged one."""
    counts = np.empty(len(spans), np.int64)
    spans = np.ascontiguousarray(spans, np.int64)
    row, _, work = records.workspace(width)
    _count(data, spans, width, counts, row, work)
    return counts


def delta_bytes(series: np.ndarray) -> int:
    """The size of the records for (rows, width) bytes, the newest row being the base."""
    width = series.shape[1]
    flat = np.ascontiguousarray(series).reshape(-1)
    _, record, work = records.workspace(width)
    return _measure(flat, width, record, work)


@inline
def _same_chunk(jobs: np.ndarray, one: int, other: int) -> bool:
    same_records = jobs[one, START] == jobs[other, START] and jobs[one, END] == jobs[other, END]
    return same_records and jobs[one, BASE] == jobs[other, BASE]


@kernel(INPUT, table(types.int64), INT, BYTES, BYTES, BYTES)
def _decode(data: Bytes, jobs: np.ndarray, width: int, out: Bytes, row: Bytes, work: Bytes) -> int:
    """Returns the first job that is damaged, or -1."""
    size = len(data) - PADDING
    rows = len(out) // width
    ahead = width * (1 + 1024 // width)  # rows go out backwards, which hardware does not foresee
    # `row` holds row `reached` of the series of job `last`, whose next record is at `at`.
    last = reached = at = -1
    for j in range(len(jobs)):
        base, start, end = jobs[j, BASE], jobs[j, START], jobs[j, END]
        skip, count, dest = jobs[j, SKIP], jobs[j, COUNT], jobs[j, DEST]
        if not (0 <= start <= end <= size and 0 <= skip <= end - start and 0 <= dest < rows):
            return j
        if not (0 <= count <= dest + 1 and (base == ZEROS or 0 <= base <= size - width)):
            return j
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
                    return j
            records.copy_row(out, to, row, 0, width, to - ahead)
        if count and skip + count > reached:
            last = j
    return -1


@kernel(INPUT, table(types.int64), INT, INTS, BYTES, BYTES)
def _count(
    data: Bytes, spans: np.ndarray, width: int, counts: np.ndarray, row: Bytes, work: Bytes
) -> None:
    for j in range(len(spans)):
        at, end = spans[j, 0], spans[j, 1]
        count = 0 if 0 <= at <= end <= len(data) - PADDING else DAMAGED
        while count != DAMAGED and at < end:
            at = records.apply(data, at, end, row, width, work)
            count = DAMAGED if at == DAMAGED else count + 1
        counts[j] = count


@kernel(INPUT, INT, BYTES, BYTES)
def _measure(rows: Bytes, width: int, record: Bytes, work: Bytes) -> int:
    total = 0
    for at in range(0, len(rows) - width, width):
        total += records.encode(rows, at, rows, at + width, width, width, record, work)[0]
    return total
