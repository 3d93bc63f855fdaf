"""How an episode's frames are best cut into chunks and coded, judged from a sample of them.

A plan may take no more than a general array library would, nor than `zeros` if any plan manages
that. Among those, the least of bytes * time ** weight wins. The time is the geometric mean of two
reads': one row, and a run.
As in `policy`, times are estimates in nanoseconds, and nothing that is stored depends on them.
"""

from collections.abc import Iterator
from operator import attrgetter
from statistics import fmean
from typing import NamedTuple

import numpy as np

from puffer_ext.auto import policy
from puffer_ext.codec import Method
from puffer_ext.codec.compressors.stages import Stage
from puffer_ext.codec.delta.records import LINE
from puffer_ext.codec.series import DELTAS, PIXELS, RAW, SHUFFLED, Body, Series

# A dataset in a file is kept, sent and cached, and workers read it, so its size counts for more.
_TIME_WEIGHT, _FILE_TIME_WEIGHT, _COMPRESSOR_TIME_WEIGHT = 2.5, 0.5, 0.2
_RUN = 64
_GENERAL_BLOCK_BYTES = 96 << 10  # the block of a general array library's compressor
_MARGIN = 0.92  # by which another plan must seem smaller, as a sample misleads
# Where a grid of symbols comes to a few bytes a step, rare events such as a new screen make up its
# size, and a sample misses them. Longer chunks of it cost little time, so the margin is wide.
_WIDEST_GRID, _QUIET_GRID_BYTES, _QUIET_MARGIN = 4096, 64, 0.7
# What `zeros` holds for a frame: its record times a factor for whole frames, and an index entry.
_ZEROS_RECORDS, _ZEROS_INDEX_BYTES = 1.1, 20
_SAMPLED_BYTES, _LEAST_SAMPLED, _MOST_CHUNK_BYTES = 96 << 10, 4, 1 << 22
_CHUNK_INDEX_BYTES = 16
# Calm deltas need no pixel records, if the first frame also compresses to this share of its bytes.
_PLAIN_PICTURE = 1 / 4
_CALL, _CHUNK, _COPIED_BYTE, _OPENED_BYTE, _SEALED_BYTE = 6000, 5000, 0.05, 0.07, 3.5
_DELTA, _DELTA_BYTE, _LINE = 25, 0.6, 15


class Plan(NamedTuple):
    kind: int
    seals: bool
    length: int  # frames in a chunk, at most
    frame_bytes: float  # the stored bytes that are expected for a frame


class Aim(NamedTuple):
    time_weight: float
    steps: int  # in the whole episode


class _Cost(NamedTuple):
    """Of a chunk's first frame, or of each later one."""

    size: float
    opening: float  # the time that the second stage takes
    applying: float  # the time to apply its records


def stage_for(method: Method) -> Stage | None:
    return policy.STAGE if method.name == "auto" else method.stage


def aim_for(method: Method, steps: int, is_for_file: bool) -> Aim:
    weight = _FILE_TIME_WEIGHT if is_for_file else _TIME_WEIGHT
    return Aim(_COMPRESSOR_TIME_WEIGHT if method.stage else weight, max(1, steps))


def plan_for(
    frames: np.ndarray, depth: int, series: Series, method: Method, image: bool, aim: Aim
) -> Plan:
    """For (count, width) bytes, `depth` of which make a row. `image` allows pixel records."""
    count, width = frames.shape
    longest = max(1, min(count, _MOST_CHUNK_BYTES // width))
    if method.name == "none":
        return Plan(RAW, False, longest, width)
    general = min(longest, max(1, round(_GENERAL_BLOCK_BYTES / width)))
    lengths = {general, *(min(longest, round(1.5**n)) for n in range(longest.bit_length() * 2))}

    costs, scores = [*_costs(frames, series, image)], {}
    for kind, seals, first, later in costs:
        for most in lengths:
            length = count / -(-count // most)  # the frames are shared out evenly
            size = (_CHUNK_INDEX_BYTES + first.size + (length - 1) * later.size) / length
            one, run = (_time(first, later, length, depth, width, rows) for rows in (1, _RUN))
            scores[Plan(kind, seals, most, size)] = size * (one * run) ** (aim.time_weight / 2)

    def within(plans: list[Plan], size: float) -> list[Plan]:
        return [plan for plan in plans if plan.frame_bytes <= size]

    plans, by_size = [*scores], attrgetter("frame_bytes")
    usual = min(
        (own for own in plans if own.kind <= SHUFFLED and own.length == general), key=by_size
    )
    if image and width <= _WIDEST_GRID and usual.frame_bytes < _QUIET_GRID_BYTES:
        plans = within(plans, _QUIET_MARGIN * usual.frame_bytes) or [min(plans, key=by_size)]
    elif usual.frame_bytes <= _MARGIN * width:  # else a general library gains nothing
        plans = [usual, *within(plans, _MARGIN * usual.frame_bytes)]
    record = min(later.size for _, seals, _, later in costs if not seals)
    in_zeros = _ZEROS_RECORDS * record + _ZEROS_INDEX_BYTES + width / aim.steps
    return min(within(plans, in_zeros) or plans, key=scores.__getitem__)


def _costs(
    frames: np.ndarray, series: Series, image: bool
) -> Iterator[tuple[int, bool, _Cost, _Cost]]:
    """Each kind of chunk that is worth a thought, without the second stage and with it."""
    (count, width), has_stage = frames.shape, series.stage is not None
    sampled = min(count, max(_LEAST_SAMPLED, round(_SAMPLED_BYTES / width)))
    # One stretch may be unlike the rest, so a long piece gives several.
    places = min(3, max(1, count // (4 * sampled)))
    starts = ((count - sampled) * (2 * n + 1) // (2 * places) for n in range(places))
    samples = [frames[start : start + sampled] for start in starts]
    kinds = [RAW]
    if has_stage and series.cell > 1:
        kinds.append(SHUFFLED)
    if width >= LINE:
        kinds += [DELTAS, PIXELS] if image and has_stage else [DELTAS]
    for kind in kinds:
        first_sizes, later_sizes = {}, {}  # by whether the chunk is sealed
        bodies = [[series.body(kind, own[:n]) for own in samples] for n in (1, sampled)]
        for seals in (False, True) if has_stage else (False,):
            first, whole = (
                _cost(series, kind, seals, *own) for own in zip(bodies, (1, sampled), strict=True)
            )
            others = (max(0, total - one) for one, total in zip(first, whole, strict=True))
            later = _Cost(*(own / max(1, sampled - 1) for own in others))
            yield kind, seals, first, later
            first_sizes[seals], later_sizes[seals] = first.size, later.size
        if kind == DELTAS and has_stage:
            is_calm = policy.is_calm(width, later_sizes[False], image=True)
            if is_calm and first_sizes[True] < _PLAIN_PICTURE * width:
                return


def _cost(series: Series, kind: int, seals: bool, bodies: list[Body], frames: int) -> _Cost:
    """The mean of the chunks of those bodies."""
    length = fmean(len(body.data) for body in bodies)
    size = fmean(len(series.chunk(kind, body, True)) for body in bodies) if seals else 1 + length
    opening = _OPENED_BYTE * length + _SEALED_BYTE * size if size < length else 0
    if kind == DELTAS:
        return _Cost(size, opening, _DELTA * frames + _DELTA_BYTE * length)
    return _Cost(size, opening, _LINE * fmean(body.lines for body in bodies))


def _time(first: _Cost, later: _Cost, length: float, depth: int, width: int, rows: int) -> float:
    """The time to read `rows` rows. Each chunk is opened whole, and applied from its start."""
    frames = rows + depth - 1
    chunks = 1 + (frames - 1) / length
    opening = _CHUNK + first.opening + (length - 1) * later.opening + first.applying
    records = max(0, frames + (length - 1) / 2 - chunks) * later.applying
    return _CALL + chunks * opening + records + rows * depth * width * _COPIED_BYTE
