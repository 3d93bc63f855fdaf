"""Measuring a sample of observations for `policy.choose`."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from xxhash import xxh3_64_intdigest as digest_of

from puffer_ext.auto import policy
from puffer_ext.auto.policy import Measurement, PixelCost
from puffer_ext.codec.delta.chunks import delta_bytes
from puffer_ext.codec.pixel.canvas import Geometry
from puffer_ext.codec.pixel.frames import encoded
from puffer_ext.codec.planes import to_planes
from puffer_ext.codec.sprites.encoder import least_bytes
from puffer_ext.engines.encoding import WIDE_FRAME
from puffer_ext.engines.framing import Framing, framing_for, is_image
from puffer_ext.engines.rows import RowType
from puffer_ext.engines.stacks import Stack, find_stack

_CODED_PAIRS, _CODED_BYTES, _PACKED_FRAMES = 8, 1 << 22, 3
_COUNTED_STEPS = 8  # the steps before them only show which frames are known
_SEGMENT_STEPS = 16
_ATLAS_FRAMES = 24
_STACK_TRIES, _CHECKED_STEPS, _MOST_TURNS = 3, 12, 32
# Where the frames engine would hold this much less than chunks, it is worth trying on any data.
_MUCH_SHARING = 0.6


def stack_in(sample: np.ndarray, row: RowType, columns: int, is_flat: bool = False) -> Stack | None:
    """In (batches, streams, size) bytes: from one write to the next, or from step to step. In an
    array that `is_flat`, with no axis of envs, several envs may take turns.
    """
    lags = range(
        1, 1 + (min(_MOST_TURNS, len(sample) // 2) if is_flat and columns == 1 else columns)
    )
    writes = range(len(sample) - 1, len(lags) - 1, -1)
    tries = writes[: _STACK_TRIES * columns]
    pairs = ((sample[at - lag, 0], sample[at, 0]) for at in tries for lag in lags)
    if not (stack := next(filter(None, (find_stack(row.shape, *pair) for pair in pairs)), None)):
        return None
    # Half of an image can line up with its other half by chance, but not at most steps. One write
    # of a step that slides is enough, since obs never slides where actors take turns.
    frames = sample.reshape(*sample.shape[:2], stack.pixels, stack.frames, -1)
    slides: dict[tuple[int, int], bool] = defaultdict(bool)
    for back, at in enumerate(writes[: _CHECKED_STEPS * columns]):
        for n in range(sample.shape[1]):
            if not np.array_equal(frames[at - 1, n], frames[at, n]):
                slid = any(_slid(frames[at - lag, n], frames[at, n]) for lag in lags)
                slides[back // columns, n] |= slid
    return stack if 3 * sum(slides.values()) >= 2 * len(slides) else None


def _slid(before: np.ndarray, after: np.ndarray) -> bool:
    return np.array_equal(before[:, 1:], after[:, :-1])


def survey(
    sample: np.ndarray, row: RowType, stack: Stack, columns: int, across: np.ndarray | None = None
) -> Measurement:
    """Measure the later half of (batches, streams, size) bytes. The others are their past.

    Wide rows leave room for few streams, which may be at rest. So codecs are tried on `across`, if
    it is given, which is two steps of more streams.
    """
    counted = max(2, min(len(sample) // (2 * columns), _COUNTED_STEPS) * columns)
    framing, depth = framing_for(row, stack), stack.frames
    width, (new_frames, distinct, pairs) = row.size // depth, _sharing(sample, framing, counted)
    if across is not None and len(across) > columns:  # scattered rows may have no step before
        pairs = _sharing(across, framing, columns)[2] or pairs
    pairs = pairs[:: 1 + len(pairs) // (1 + min(_CODED_PAIRS, 1 + _CODED_BYTES // width))]
    if not pairs:
        return Measurement(width, depth, new_frames, distinct, 0)
    delta = fmean(min(width, delta_bytes(np.stack(pair))) for pair in pairs)
    measured = Measurement(width, depth, new_frames, distinct, delta)
    tried = is_image(row, stack) and not policy.is_calm(width, delta, image=True)
    if tried or (distinct < _MUCH_SHARING * new_frames and width >= WIDE_FRAME):
        measured = measured._replace(pixels=_pixel_cost(pairs, framing.geometry))
    fast = min(delta, measured.pixels.record_bytes if measured.pixels else width)
    return measured._replace(packed_bytes=_packed_bytes([frame for _, frame in pairs], fast))


def survey_segments(
    sample: np.ndarray, row: RowType, stack: Stack, delta: float | None, as_frames: bool
) -> Measurement:
    """The same for a rollout. `delta` is the size of a step's record, if a tally has told it."""
    sample = sample[-_SEGMENT_STEPS:]
    if delta is None:
        delta = fmean(map(delta_bytes, sample.swapaxes(0, 1))) / (len(sample) - 1)
    if not as_frames:
        return Measurement(row.size, 1, 1, None, delta, None, _packed_bytes(sample[-1], delta))
    # Segments of deltas know no stack: each step is one record of all its frames.
    measured = survey(sample, row, stack, 1)
    return measured._replace(new_frames=measured.depth, delta_bytes=delta / measured.depth)


def sprite_bytes(sample: np.ndarray, row: RowType, stack: Stack, columns: int) -> float:
    """What a record of the first stream's takes at best. Most of what sprites save comes from an
    atlas of far more frames than a sample has, so here all of the sample is the atlas.
    """
    framing = framing_for(row, stack)
    count = max(2, min(_ATLAS_FRAMES, _CODED_BYTES // framing.geometry.width))
    rows = sample[::-columns, 0][:count][::-1]
    frames = to_planes(np.ascontiguousarray(rows), framing.order).reshape(
        len(rows), stack.frames, -1
    )
    # Every codec finds a whole frame again, so only the first of equal ones is tried.
    distinct = [*{digest_of(frame): frame for frame in frames[:, -1]}.values()]
    if len(distinct) < 2:
        return framing.geometry.width
    return least_bytes(np.stack(distinct), framing.geometry)


def _packed_bytes(frames: Sequence[np.ndarray] | np.ndarray, fast_bytes: float) -> float | None:
    """A frame's size under zstd, unless a faster codec's, `fast_bytes`, leaves that no chance."""
    if len(frames[0]) < WIDE_FRAME or 2 * fast_bytes < len(frames[0]):
        return None
    return fmean(len(policy.STAGE.seal(frame.data)) for frame in frames[:_PACKED_FRAMES])


def _sharing(
    sample: np.ndarray, framing: Framing, counted: int
) -> tuple[float, float, list[list[np.ndarray]]]:
    """`new_frames`, `distinct`, and each distinct frame after the one it would be coded from."""
    frames = to_planes(sample, framing.order).reshape(*sample.shape[:2], framing.stack.frames, -1)
    batches, streams, depth, width = frames.shape
    blank = digest_of(bytes(width))
    new_frames, distinct, pairs, known = 0, 0, [], {blank}
    for stream in range(streams):
        before: list[int] = []
        hashes = [*map(digest_of, np.ascontiguousarray(frames[:, stream]).reshape(-1, width))]
        for batch in range(batches):
            names = hashes[batch * depth : (batch + 1) * depth]
            if batch >= batches - counted and names != before:
                slid = depth > 1 and names[:-1] == before[1:]
                new_frames += 1 if slid else depth - names.count(blank)
                distinct += len({*names} - known)
                if names[-1] not in known:
                    observation = frames[batch, stream]
                    base = observation[-2] if depth > 1 else frames[batch - 1, stream, 0]
                    pairs.append([base, observation[-1]])
            known.update(names)
            before = names
    return new_frames / (counted * streams), distinct / (counted * streams), pairs


def _pixel_cost(pairs: list[list[np.ndarray]], geometry: Geometry) -> PixelCost:
    records = (encoded(frame, base, geometry) for base, frame in pairs)
    sizes, lines = zip(
        *((min(len(data), geometry.width), lines) for data, lines in records), strict=True
    )
    # The last frame may be far plainer than the others, which alone take at least their records.
    alone = min(len(encoded(pairs[-1][1], None, geometry)[0]), geometry.width)
    return PixelCost(fmean(sizes), max(alone, fmean(sizes)), fmean(lines))
