"""The kernels that turn slots into jobs for another decoder, and gather those jobs' bytes."""

import numpy as np
from numba import types

from puffer_ext.codec.delta.chunks import BASE, COUNT, DEST, END, SKIP, START, ZEROS
from puffer_ext.codec.delta.records import Bytes
from puffer_ext.codec.runtime import simd
from puffer_ext.codec.runtime.jit import BYTES, INTS, inline, kernel, table
from puffer_ext.codec.runtime.teams import TEAM, Team, teamwork
from puffer_ext.engines import table as shared
from puffer_ext.engines.chunks import tables as t
from puffer_ext.engines.chunks.tables import TABLES, Tables
from puffer_ext.engines.table import count_of, kind_of

TABLE = table(types.int64)


def new_places(observations: int, depth: int) -> np.ndarray:
    """An empty hash table from a piece to where it goes in the batch, so each is copied once.

    A piece is an entry, by its number, or the frame at byte b of `latest`, as -1 - b.
    """
    return np.zeros((1 << (2 * observations * depth).bit_length(), 2), np.int64)


@inline
def _place(places: np.ndarray, piece: int, size: int, end: int) -> tuple[int, int]:
    """Where the piece starts, and where the batch's data ends once it has a place."""
    mask = len(places) - 1
    row = (piece * 0x9E3779B1 >> 8) & mask
    while places[row, 0] != piece:
        if places[row, 0] == 0:
            places[row, 0], places[row, 1] = piece, end
            return end, end + size
        row = (row + 1) & mask
    return places[row, 1], end


@inline
def _set_job(
    jobs: np.ndarray, job: int, base: int, start: int, end: int, skip: int, count: int, dest: int
) -> None:
    jobs[job, BASE], jobs[job, START], jobs[job, END] = base, start, end
    jobs[job, SKIP], jobs[job, COUNT], jobs[job, DEST] = skip, count, dest


@kernel(TABLES, INTS, TABLE, TABLE, INTS)
def plan(
    tables: Tables, wanted: np.ndarray, places: np.ndarray, jobs: np.ndarray, staged: np.ndarray
) -> tuple[int, int]:
    """Fill `jobs`, at most `depth` a slot, and the size of each one's packet in `staged`.

    Returns the jobs and bytes needed.
    """
    entries, slots, depth, width = tables.entries, tables.slots, tables.depth, tables.width
    job = end = 0
    for i in range(len(wanted)):
        chunk, place, frames = t.read_slot(slots, wanted[i])
        dest = (i + 1) * depth - 1
        while frames > 0:
            kind, size = kind_of(entries, chunk), t.size_of(tables, chunk)
            base, skip = ZEROS, count_of(entries, chunk) - place
            if kind == t.OPEN or kind == t.TAIL:  # its base is its last frame
                skip -= 1
            if kind == t.OPEN:
                base, end = _place(
                    places, -1 - t.newest_frame_of(tables, chunk, wanted[i]), width, end
                )
            elif entries[chunk, shared.BASE]:
                base, end = _place(places, entries[chunk, shared.BASE], width, end)
            start, end = _place(places, chunk, size, end)
            count = min(frames, place + 1)
            _set_job(jobs, job, base, start, start + size, skip, count, dest)
            staged[job] = size if kind == t.PACKET else 0
            job, dest, frames = job + 1, dest - count, frames - count
            chunk = entries[chunk, shared.OLDER]
            if frames:
                place = count_of(entries, chunk) - 1
        for blank in range(i * depth, dest + 1):
            _set_job(jobs, job, ZEROS, 0, 0, 0, 1, blank)
            staged[job] = 0
            job += 1
    return job, end


@teamwork
def _gather_pieces(
    start: int, stop: int, _: int, tables: Tables, places: np.ndarray, data: Bytes
) -> int:
    width = tables.width
    for row in range(start, stop):
        piece, to = places[row, 0], places[row, 1]
        if piece > 0:
            t.copy_out(tables, piece, data, to)
        elif piece < 0:
            simd.copy(data, to, tables.latest, -1 - piece, width)
    return 0


@kernel(TEAM, TABLES, TABLE, BYTES)
def gather(team: Team, tables: Tables, places: np.ndarray, data: Bytes) -> None:
    _gather_pieces(team, len(places), (tables, places, data))
