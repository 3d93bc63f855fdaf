"""Moving interleaved channels into planes, so that each frame's bytes lie together."""

import numpy as np

from puffer_ext.codec.delta.records import Bytes
from puffer_ext.codec.runtime import simd
from puffer_ext.codec.runtime.jit import BYTES, INPUT, INT, inline, kernel


def to_planes(rows: np.ndarray, pixels: int, channels: int) -> np.ndarray:
    """Reorder each row of bytes from (pixels, channels, cell) to (channels, pixels, cell)."""
    out = np.empty(rows.shape, np.uint8)
    if rows.size:
        _to_planes(rows.reshape(-1), pixels, channels, rows.shape[1], out.reshape(-1))
    return out


@inline
def split_row(data: Bytes, at: int, pixels: int, channels: int, size: int, out: Bytes) -> None:
    """`to_planes` for the row at `at`."""
    cell, done = size // (pixels * channels), 0
    if channels == 4 and cell == 1:  # the usual stack of grey frames
        done = pixels & -16
        for pixel in range(0, done, 16):
            simd.split_four(out, pixel, pixels, data, at + 4 * pixel)
    for channel in range(channels):
        for byte in range(cell):
            to, start = channel * pixels * cell + byte, at + channel * cell + byte
            for pixel in range(done, pixels):
                value = simd.load_byte(data, start + pixel * channels * cell)
                simd.store_byte(out, to + pixel * cell, value)


@kernel(INPUT, INT, INT, INT, BYTES)
def _to_planes(data: Bytes, pixels: int, channels: int, size: int, out: Bytes) -> None:
    for at in range(0, len(data), size):
        split_row(data, at, pixels, channels, size, out[at:])
