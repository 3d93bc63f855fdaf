"""The record format in plain NumPy, as the kernels' oracle, and data to try them on."""

import numpy as np

METHODS = [
    "auto", "delta", "none", "zstd1", "zstd-3", "lz4-frame/1", "lz4-block/-2", "lz4-block/9",
    "gzip1", "igzip0", "rle", "rle-jit",
]  # fmt: skip


def bits(flags):
    return np.packbits(flags, axis=-1, bitorder="little").tobytes()


def record(base, row):
    """The bytes that turn `base` into `row`."""
    width = len(row)
    lines = -(-width // 64)
    nominal = np.arange(lines)[:, None] * 64
    places = np.minimum(nominal, width - 64) + np.arange(64)
    changed = ((base != row)[places] & (places >= nominal)).reshape(lines, 8, 8)
    words = changed.any(axis=2)
    delta = (
        bits(np.concatenate([[False], words.any(axis=1)]))
        + bits(words[words.any(axis=1)])
        + bits(changed[words])
        + row[places.reshape(changed.shape)[changed]].tobytes()
    )
    return delta if len(delta) <= width else b"\x01" + row.tobytes()


def chunk(series):
    """The records that lead from the last of (steps, width) bytes back to the first."""
    return b"".join(record(series[t + 1], series[t]) for t in reversed(range(len(series) - 1)))


def drifting(seed, steps, shape, change=0.05):
    """(steps, *shape) bytes, of which about that share changes at each step."""
    random = np.random.default_rng(seed)
    series = random.integers(0, 256, (steps, *shape), np.uint8)
    for t in range(1, steps):
        series[t] = np.where(random.random(shape) < change, series[t], series[t - 1])
    return series


def coarse_noise(seed, steps, shape):
    """Frames unrelated in time, which zstd still shrinks: first-person video in caricature."""
    random = np.random.default_rng(seed)
    return random.integers(0, 256, (steps, *shape[:-1], shape[-1] // 16), np.uint8).repeat(16, -1)


def assert_same(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert got.tobytes() == expected.tobytes()
