"""The kernels that turn ring slots into decoding jobs, and gather the bytes that those need."""

import numpy as np
from numba import types

from puffer_ext.codec.delta.chunks import BASE, COUNT, DEST, END, SKIP, START, ZEROS
from puffer_ext.codec.delta.records import Bytes
from puffer_ext.codec.runtime import simd
from puffer_ext.codec.runtime.jit import BYTES, INTS, inline, kernel, table
from puffer_ext.codec.runtime.teams import TEAM, Team, teamwork
from puffer_ext.store.ring import groups as g
from puffer_ext.store.ring.groups import TABLES, Tables

TABLE = table(types.int64)


def new_places(observations: int, depth: int) -> np.ndarray:
    """An empty hash table from a piece to where it goes in the batch, so each is copied once.

    A piece is a group, by its number, or the newest frame of env e, as -1 - e.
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

    Slots past the end of the table have never been written. Returns the jobs and bytes needed.
    """
    groups, slots, depth, width = tables.groups, tables.slots, tables.depth, tables.width
    job = end = 0
    for i in range(len(wanted)):
        group = place = frames = 0
        if wanted[i] < len(slots):
            group, place, frames = g.read_slot(slots, wanted[i])
        dest = (i + 1) * depth - 1
        while frames > 0:
            kind, size = groups[group, g.KIND], g.size_of(tables, group)
            base, skip = ZEROS, groups[group, g.FRAMES] - place
            if kind == g.OPEN or kind == g.TAIL:  # its base is its last frame
                skip -= 1
            if kind == g.OPEN:
                base, end = _place(places, -1 - wanted[i] % len(tables.streams), width, end)
            elif groups[group, g.ANCHOR]:
                base, end = _place(places, groups[group, g.ANCHOR], width, end)
            start, end = _place(places, group, size, end)
            count = min(frames, place + 1)
            _set_job(jobs, job, base, start, start + size, skip, count, dest)
            staged[job] = size if kind == g.PACKET else 0
            job, dest, frames = job + 1, dest - count, frames - count
            group = groups[group, g.PREVIOUS]
            if frames:
                place = groups[group, g.FRAMES] - 1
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
            g.copy_out(tables, piece, data, to)
        elif piece < 0:
            simd.copy(data, to, tables.latest, -piece * tables.depth * width - width, width)
    return 0


@kernel(TEAM, TABLES, TABLE, BYTES)
def gather(team: Team, tables: Tables, places: np.ndarray, data: Bytes) -> None:
    _gather_pieces(team, len(places), (tables, places, data))
