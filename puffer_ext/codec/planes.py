"""Moving interleaved channels into planes, so that each frame's bytes lie together."""

import numpy as np

from puffer_ext.codec import simd
from puffer_ext.codec.jit import BYTES, INPUT, INT, kernel
from puffer_ext.codec.records import Bytes


def to_planes(rows: np.ndarray, pixels: int, channels: int) -> np.ndarray:
    """Reorder each row of bytes from (pixels, channels, cell) to (channels, pixels, cell)."""
    out = np.empty(rows.shape, np.uint8)
    if rows.size:
        cell = rows.shape[1] // (pixels * channels)
        _to_planes(rows.reshape(-1), pixels, channels, cell, out.reshape(-1))
    return out


@kernel(INPUT, INT, INT, INT, BYTES)
def _to_planes(data: Bytes, pixels: int, channels: int, cell: int, out: Bytes) -> None:
    for row in range(0, len(data), pixels * channels * cell):
        done = 0
        if channels == 4 and cell == 1:  # the usual stack of grey frames
            done = pixels & -16
            for pixel in range(0, done, 16):
                simd.split_four(out, row + pixel, pixels, data, row + 4 * pixel)
        for channel in range(channels):
            to, at = row + channel * pixels * cell, row + channel * cell
            for byte in range(cell):
                for pixel in range(done, pixels):
                    value = simd.load_byte(data, at + pixel * channels * cell + byte)
                    simd.store_byte(out, to + pixel * cell + byte, value)
