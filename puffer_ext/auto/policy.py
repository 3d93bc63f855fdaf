"""Pure functions from measurements of recent data to the encoding of the next rows.

`choose` estimates each encoding's bytes and time, and never reads a clock, so the same data is
always stored in the same way. These numbers are tuning. Nothing that is stored depends on them.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from puffer_ext.codec import Method
from puffer_ext.codec.compressors.stages import Stage
from puffer_ext.codec.delta.records import LINE
from puffer_ext.codec.sprites.records import MOST_ATLAS_BYTES
from puffer_ext.engines.base import Grid
from puffer_ext.engines.encoding import (
    DELTA,
    DENSE,
    FRAMES,
    MOST_OVERHEAD,
    PIXELS,
    SPRITES,
    TIME_WEIGHT,
    WIDE_FRAME,
    Codec,
    Encoding,
)
from puffer_ext.engines.frames.atlases import atlas_bytes
from puffer_ext.engines.framing import is_image
from puffer_ext.engines.rows import RowType
from puffer_ext.engines.segments.engine import bounded_page_bytes
from puffer_ext.engines.stacks import FLAT

STAGE = Stage("zstd", 3)
STAGED = Encoding(Codec.DELTA, STAGE)
# In a smaller store, the fixed memory that coding takes for each env outweighs any saving.
_LEAST_STEPS, _LEAST_ENV_BYTES = 16, 24 << 10
_FRAME_INDEX_BYTES = 128
# Shares of a frame. With smaller deltas than these, nothing slower is even tried.
_CALM_DELTA, _CALM_IMAGE_DELTA = 1 / 8, 1 / 32
# An encoding is left only for a clear gain, so that borderline data does not go back and forth.
_MARGIN = 0.85
_MOST_KEPT = 0.75  # of the dense size. An encoding that keeps more is not used.
_SURELY_WORTH = 2 / 3
_SEALED_CHUNK = 0.7  # what a compressor leaves of calm deltas
_PIXEL_FRAME_BYTES = 60  # beside a frame's record: its entry, packet header and chain start
_LEAST_ATLAS_ROWS = 4  # for each env, or its frames would do little but fill new atlases
# Sprites are tried once other codecs keep this share of a frame. Runs save less in a single plane,
# and the higher share keeps even Atari's busiest games from compiling the sprite kernels.
_BUSY_FRAME, _BUSY_GREY_FRAME = 1 / 24, 1 / 3
_ATLAS_SHARE = 0.015  # of the frames, which join the atlas
_CHAIN_LENGTHS = 1, 2, 4, 8, 16, 32

# Nanoseconds, roughly as on the portable path.
_COPIED_BYTE = 0.06
_DELTA, _DELTA_BYTE, _GATHERED_ITEM = 10, 0.45, 1000
_FOUND_FRAME = 30
_DECODED_LINE = 12
_ENCODED_LINE = 30  # half of the true time, as a step is read more often than it is written
_ENCODED_SPRITE_BYTE, _DECODED_SPRITE_BYTE = 6, 2.5
_PACKET, _UNSEALED_BYTE, _SEALED_BYTE = 2000, 1, 3


class Access(NamedTuple):
    """How a store is used. A step is `columns` observations, which are written and read once."""

    sampled: bool  # else whole segments are read
    columns: int
    step_bytes: int  # what a step holds beside observations
    step_time: int  # the nanoseconds that a step takes, whatever the encoding
    byte_time: float  # the time for each byte, which is copied on its way in and out
    time_weight: float = TIME_WEIGHT


def streamed(size: int) -> Access:
    """For a rollout. Short rows cost their envs and policies so little that the store's time counts
    for more.
    """
    return Access(False, 1, 16, 10, (6 if size >= WIDE_FRAME else 2) * _COPIED_BYTE)


def sampled(columns: int, scattered: bool = False) -> Access:
    """For rows that are sampled. Under scattered writes, memory weighs more against time."""
    return Access(True, columns, 64, 1500, 6 * _COPIED_BYTE, 0.5 if scattered else TIME_WEIGHT)


def sampled_codecs(method: Method, grid: Grid, row: RowType) -> set[Codec]:
    """The codecs that a method may choose among, for rows that are sampled."""
    is_roomy = row.size >= LINE and grid.steps >= _LEAST_STEPS
    adapts = is_roomy and grid.batches * row.size >= _LEAST_ENV_BYTES
    return _codecs(method, grid, row, adapts, is_roomy and (adapts or bool(method.stage)))


def segment_codecs(method: Method, grid: Grid, row: RowType, deltas_only: bool) -> set[Codec]:
    """The same for a rollout that is read in whole segments."""
    as_frames = is_image(row, FLAT) and grid.steps >= _LEAST_STEPS and not deltas_only
    # The frames engine holds each segment's latest observation twice, and noise must fit the bound.
    fits = as_frames and 1 + 1 / grid.steps + _FRAME_INDEX_BYTES / row.size < MOST_OVERHEAD
    adapts = bounded_page_bytes(grid.steps, row.size) is not None
    return _codecs(method, grid, row, adapts, as_frames if method.stage else fits)


def _codecs(method: Method, grid: Grid, row: RowType, adapts: bool, as_frames: bool) -> set[Codec]:
    if method.name == "none" or not row.size or (method.name == "auto" and not adapts):
        return {Codec.DENSE}
    if method.name == "auto":
        if not as_frames:
            return {Codec.DENSE, Codec.DELTA}
        has_atlas = atlas_bytes(grid, row.size) >= _LEAST_ATLAS_ROWS * grid.envs * row.size
        return {*Codec} if has_atlas else {*Codec} - {Codec.SPRITES}
    return {Codec.DELTA, Codec.PIXELS} if as_frames and method.stage else {Codec.DELTA}


class PixelCost(NamedTuple):
    record_bytes: float
    alone_bytes: float  # with no base
    lines: float


class Measurement(NamedTuple):
    """Means over recent data. What was not tried is None."""

    width: int  # bytes in a frame
    depth: int  # frames in an observation
    new_frames: float  # for each observation, its frames that the one before lacks
    distinct: float | None  # for each observation, its frames that no recent one has
    delta_bytes: float  # for each new frame
    pixels: PixelCost | None = None
    packed_bytes: float | None = None  # of a frame alone under zstd
    sprite_bytes: float | None = None  # of a record, and of its share of the atlas


def choose(
    measured: Measurement, current: Encoding | None, access: Access, stage: Stage | None = None
) -> Encoding:
    """A `stage` is one that the user asked for, and memory then comes first."""
    if stage:
        as_pixels = _is_smaller_as_pixels(measured, bool(current and current.codec is Codec.PIXELS))
        return Encoding(Codec.PIXELS if as_pixels else Codec.DELTA, stage)

    dense = access.columns * measured.depth * measured.width
    usual = access.step_time + access.byte_time * dense
    options = [*_options(measured, access)]
    # Memory comes first, so wide rows are not left dense for speed where a fast codec saves much.
    saves_much = any(size < _SURELY_WORTH * dense for own, size, _ in options if not own.stage)
    may_be_dense = not (saves_much and access.sampled and measured.width >= WIDE_FRAME)
    scores = {
        (size + access.step_bytes)
        * (time + usual) ** access.time_weight
        * (_MARGIN if encoding == current else 1): encoding
        for encoding, size, time in options
        if (may_be_dense if encoding == DENSE else size < _MOST_KEPT * dense)
    }
    return scores[min(scores)]


def with_sprites(
    measured: Measurement,
    current: Codec,
    actual: float | None,
    columns: int,
    is_grey: bool,
    at_best: Callable[[], float],
) -> Measurement:
    """Add an estimate for sprites, unless other codecs leave them no chance. `actual` is what a
    frame of any env has lately taken, and `at_best` measures the sample's records.
    """
    width, pixels = measured.width, measured.pixels
    if current is Codec.SPRITES and actual:
        # While an atlas is young, many frames join it, and so `actual` is more than it will be.
        return measured._replace(sprite_bytes=(actual + at_best()) / 2)
    if not pixels or 4 * width > MOST_ATLAS_BYTES:
        return measured
    fast = min(measured.delta_bytes, pixels.record_bytes)
    if actual and current in (Codec.DELTA, Codec.PIXELS):
        fast = max(fast, actual)
    # A frame that is found again costs no codec anything, so only the distinct ones count.
    fast *= min(1, columns * (measured.distinct or 0))
    if (
        current is not Codec.SPRITES
        and fast < (_BUSY_GREY_FRAME if is_grey else _BUSY_FRAME) * width
    ):
        return measured
    return measured._replace(sprite_bytes=at_best() + _ATLAS_SHARE * width)


def _is_smaller_as_pixels(measured: Measurement, was_pixels: bool) -> bool:
    """Under a compressor, which sees a whole chunk of deltas but each pixel record alone."""
    width, _, new_frames, distinct, delta_bytes, pixels, *_ = measured
    if (
        pixels is None
        or distinct is None
        or (new_frames <= 1 and is_calm(width, delta_bytes, True))
    ):
        return False
    as_pixels = distinct * (pixels.record_bytes + _PIXEL_FRAME_BYTES)
    chunked = new_frames * delta_bytes * _SEALED_CHUNK
    margin = _MARGIN if was_pixels else 1 / _MARGIN
    return not is_calm(width, delta_bytes) or as_pixels * margin < chunked


def _options(measured: Measurement, access: Access) -> Iterator[tuple[Encoding, float, float]]:
    """Each encoding with the bytes that it holds for a step, and the time that it adds."""
    width, depth, new_frames, distinct, delta_bytes, pixels, packed_bytes, sprite_bytes = measured
    columns = access.columns
    yield DENSE, columns * depth * width, 0

    # A sample decodes its own frames and, on average, half of those that are coded with them.
    new_frames, own = new_frames * columns, depth + columns - 1
    chunk = min(32, 2 + max(2 * width, 4096) // max(1, delta_bytes)) if access.sampled else 0
    decoded, gathering = (own + chunk / 2, _GATHERED_ITEM) if access.sampled else (new_frames, 0)
    record_time = _DELTA + delta_bytes * (_DELTA_BYTE if delta_bytes < width else _COPIED_BYTE)
    index = 6 * columns if access.sampled else 0
    yield DELTA, new_frames * delta_bytes + index, (new_frames + decoded) * record_time + gathering
    if packed_bytes is not None:
        time = _PACKET + width * (new_frames * _SEALED_BYTE + decoded * _UNSEALED_BYTE)
        yield STAGED, new_frames * packed_bytes + index, time + gathering

    if distinct is None:
        return
    distinct, finding = distinct * columns, new_frames * (_FOUND_FRAME + width * _COPIED_BYTE)
    yield FRAMES, distinct * (width + 20) + 4 * columns, finding
    if sprite_bytes is not None:
        decoded = own if access.sampled else distinct
        time = sprite_bytes * (distinct * _ENCODED_SPRITE_BYTE + decoded * _DECODED_SPRITE_BYTE)
        yield SPRITES, distinct * (sprite_bytes + 28) + 4 * columns, finding + time
    if pixels is None:
        return
    record, alone, lines = pixels
    restart = min(alone, 4 * record + width / 16)  # as from an anchor
    for length in _CHAIN_LENGTHS if access.sampled else _CHAIN_LENGTHS[-1:]:
        size = distinct * (record + (restart - record) / length + 28) + 4 * columns
        decoded = own + (length - 1) / 2 if access.sampled else distinct
        yield PIXELS, size, finding + lines * (distinct * _ENCODED_LINE + decoded * _DECODED_LINE)


def is_calm(width: int, delta_bytes: float, image: bool = False) -> bool:
    """Whether deltas do so well that `choose` needs no other codec measured."""
    return delta_bytes < (_CALM_IMAGE_DELTA if image else _CALM_DELTA) * width
