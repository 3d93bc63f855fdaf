"""The record format in plain NumPy, as the kernels' oracle, and data to try them on."""

import numpy as np

from puffer_ext.engines.pieces import whole
from puffer_ext.store.base import holding

METHODS = [
    "auto", "delta", "none", "zstd1", "zstd-3", "lz4-frame/1", "lz4-block/-2", "lz4-block/9",
    "gzip1", "igzip0", "rle", "rle-jit",
]  # fmt: skip


def state_of(store):
    """What the store exports, with its arrays in memory."""

    def copy():
        meta, arrays = store.export()
        return meta, {name: whole(array) for name, array in arrays.items()}

    return holding([store], copy)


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


def pixel_frame(record, base, geometry):
    """The frame that a pixel record makes from `base`."""
    width, _, row, plane = geometry
    above = row * -(-64 // row)
    plane, lines, record = max(plane, above), -(-width // 64), np.frombuffer(record, np.uint8)
    at = 0

    def take(count):
        nonlocal at
        at += count
        return record[at - count : at]

    def flags(count):
        return np.unpackbits(take(count), bitorder="little").astype(bool)

    move = int(take(2).view("<i2")[0])
    listed = np.flatnonzero(flags(-(-lines // 8)))
    pairs = take(-(-len(listed) // 2))
    modes = np.column_stack([pairs & 15, pairs >> 4]).ravel()
    words = flags(len(listed))
    picked = np.zeros((len(words), 8), bool)
    picked[words] = flags(words.sum()).reshape(-1, 8)
    residuals = np.zeros(picked.shape, np.uint8)
    residuals[picked] = take(picked.sum())
    assert at == len(record)

    edge = plane + above + 2**15 + 64
    b = np.pad(base, edge)
    x = b.copy()
    for line, mode, residual in zip(listed, modes, residuals.reshape(-1, 8, 8), strict=False):
        if mode & 8:
            turned = np.unpackbits(residual[..., None], axis=2, bitorder="little").swapaxes(1, 2)
            zigzag = np.packbits(turned, axis=2, bitorder="little")
            residual = np.where(zigzag & 1, ~(zigzag >> 1), zigzag >> 1)
        i = edge + 64 * line + np.arange(64)
        predictions = [
            b[i],
            b[i + move],
            x[i - above],
            x[i - above] + x[i - plane] - x[i - plane - above],
            b[i] + x[i - plane] - b[i - plane],
            b[i + move] + x[i - plane] - b[i + move - plane],
            x[i - plane],
            b[i] + x[i - above] - b[i - above],
        ]
        x[i] = predictions[mode & 7] + residual.ravel()
    return x[edge : edge + width]


def scrolling(seed, steps, shape, speed=(1, 2), envs=1):
    """(steps, envs, planes, rows, columns): a window that moves over smooth, coloured ground."""
    planes, rows, columns = shape
    random = np.random.default_rng(seed)
    size = envs, 1, rows + steps * speed[0], columns + steps * speed[1]
    grey = random.integers(-2, 3, size).cumsum(axis=2) + random.integers(
        0, 256, (*size[:2], 1, size[3])
    )
    ground = (grey + random.integers(0, 256, (envs, planes, 1, 1))).astype(np.uint8)
    corners = np.outer(range(steps), speed)
    return np.stack([ground[..., y : y + rows, x : x + columns] for y, x in corners])


SPRITE_LENGTHS = [*range(1, 25), 28, 32, 40, 48, 64, 96, 128, 256]


def sprite_frame(record, atlas, geometry):
    """A sprite record's frame as docs/format.md specifies it, or None if it is damaged."""
    width, _, row, plane = geometry
    pixels = plane if plane and width % plane == 0 and width <= 16 * plane else width
    planes, above, record = width // pixels, row * -(-32 // row), bytes(record)
    frame, first = np.zeros((planes, pixels), np.uint8), int.from_bytes(record[:3], "little")
    recent, listed, at, done = [first] * 3, [first] * 256, 3, 0
    while at < len(record):
        kind, length = record[at] >> 5, SPRITE_LENGTHS[record[at] & 31]
        size = {3: 1, 4: 3, 5: planes * length}.get(kind, 0)
        operand, at = record[at + 1 : at + 1 + size], at + 1 + size
        if at > len(record) or done + length > pixels:
            return None
        if kind <= 4:
            shift = recent.pop(min(kind, 2))
            if kind > 2:
                shift = listed[operand[0]] if kind == 3 else int.from_bytes(operand, "little")
            recent.insert(0, shift)
            listed[(shift ^ shift >> 8 ^ shift >> 16) & 255] = shift
            places = (shift + done) % 2**24 + np.add.outer(
                np.arange(planes) * pixels, range(length)
            )
            if places.max() >= len(atlas):
                return None
            frame[:, done : done + length] = atlas[places]
        elif kind == 5:
            frame[:, done : done + length] = np.frombuffer(operand, np.uint8).reshape(planes, -1)
        else:
            back = above if kind == 6 else 1
            if done < back:
                return None
            for pixel in range(done, done + length):
                frame[:, pixel] = frame[:, pixel - back]
        done += length
    return frame.ravel() if done == pixels else None


def sprite_play(seed, steps, shape=(3, 32, 48), envs=2, level_steps=150):
    """(steps, envs, *shape): a camera that jumps about on noisy ground, with sprites on it."""
    planes, rows, columns = shape
    random = np.random.default_rng(seed)
    sprites = random.integers(0, 256, (3, planes, 5, 6), np.uint8)
    frames = np.empty((steps, envs, *shape), np.uint8)
    for step in range(steps):
        if step % level_steps == 0:
            ground = random.integers(0, 256, (planes, rows + 3, columns + 6), np.uint8)
        for frame in frames[step]:
            y, x = random.integers(4), random.integers(7)
            frame[:] = ground[:, y : y + rows, x : x + columns]
            for sprite in sprites:
                y, x = random.integers(rows - 5), random.integers(columns - 6)
                frame[:, y : y + 5, x : x + 6] = sprite
    return frames
