"""`auto`: one pure function from measurements of recent data to the encoding of the next chunks.

These numbers are tuning. Nothing that is stored depends on them.
"""

from typing import NamedTuple

import numpy as np

from puffer_ext.codec.compressors.stages import Stage

MOST_OVERHEAD = 1.05  # of dense storage
STAGE = Stage("zstd", 3)
# Narrower frames gain too little from zstd to pay for a call into it. They also code much more
# slowly than they copy, unless few of their bytes change.
WIDE_FRAME = 1024

# Shares of a frame's bytes.
_CALM_DELTA = 1 / 8  # up to here, zstd is not even tried
_NARROW_DELTA, _WIDE_DELTA = 1 / 3, 0.8  # up to here, deltas pay
_COMPRESSED_ALONE = 0.8  # up to here, zstd pays
# Shares of an observation's bytes that are new frames, up to which holding frames once pays.
_NEW_FRAMES = 0.7
# zstd over a chunk does better than on one frame, so it wins even if one frame is this much worse.
_CHUNK_ADVANTAGE = 1.25
# Dense storage is left only for a clear gain, so that borderline data does not go back and forth.
_MARGIN = 0.9


class Encoding(NamedTuple):
    coded: bool
    stage: Stage | None = None


DENSE, DELTA, STAGED = Encoding(False), Encoding(True), Encoding(True, STAGE)


class Measurement(NamedTuple):
    width: int  # bytes in a frame
    new_share: float  # the share of the observations' frames that had not been seen just before
    delta_bytes: float  # the mean size of a new frame's record
    alone_bytes: float  # the mean size of a frame under zstd, or `width` where that was not tried


def choose(measured: Measurement, current: Encoding) -> Encoding:
    width, new_share, delta_bytes, alone_bytes = measured
    margin = 1 if current.coded else _MARGIN
    # zstd is far slower than deltas, so it is used only where time helps little.
    if alone_bytes < margin * min(_CHUNK_ADVANTAGE * delta_bytes, _COMPRESSED_ALONE * width):
        return STAGED
    most_delta = width * (_WIDE_DELTA if width >= WIDE_FRAME else _NARROW_DELTA)
    return DELTA if delta_bytes < margin * most_delta or new_share < margin * _NEW_FRAMES else DENSE


def is_calm(width: int, delta_bytes: float) -> bool:
    """Whether deltas do so well that `choose` needs to see no frames."""
    return delta_bytes < _CALM_DELTA * width


def measure(frames: np.ndarray, delta_bytes: float, new_share: float = 1) -> Measurement:
    """Complete a store's own counts with a few (count, width) frames."""
    alone_bytes: float = frames.shape[1]
    if frames.shape[1] >= WIDE_FRAME and not is_calm(frames.shape[1], delta_bytes):
        packets = [STAGE.seal(np.ascontiguousarray(frame).data) for frame in frames]
        alone_bytes = sum(map(len, packets)) / len(packets)
    return Measurement(frames.shape[1], new_share, delta_bytes, alone_bytes)


def record_limit(width: int, staged: bool) -> int:
    """The largest delta record worth keeping: compressors do better on rows than on busy deltas."""
    return max(width // 3, 64) if staged else width
