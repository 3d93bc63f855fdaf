"""All 16 Procgen games in `zeros`, beside zstd1, and xz on the whole run as the limit.

It uses only the public names, so that it runs on an earlier release too.
"""

import lzma
from functools import partial
from statistics import geometric_mean, median
from typing import Any

import numpy as np

import puffer_ext
from benchmarks import datasets
from benchmarks.measure import Row, Size, Tables, seconds
from benchmarks.other_envs import PROCGEN_GAMES

_BATCH, _BATCHES, _ROUNDS = 256, 8, 3
_XZ = [{"id": lzma.FILTER_LZMA2, "preset": 1, "dict_size": 1 << 28}]  # which spans a run


def data_sets(size: Size) -> list[str]:
    return []  # `make bench-data` captures them


def _write(array: Any, frames: np.ndarray) -> None:
    for step, batch in enumerate(frames):
        array[step] = batch


def measure(frames: np.ndarray, method: str, rounds: int) -> Row:
    """Times less than raw, and the microseconds for a frame."""
    lead, random, writes = frames.shape[:2], np.random.default_rng(0), []
    for _ in range(rounds):
        array = puffer_ext.zeros(lead, frames.shape[2:], frames.dtype, compression=method)
        writes.append(seconds(partial(_write, array, frames)))
    batches = [tuple(random.integers(lead, size=(_BATCH, 2)).T) for _ in range(_BATCHES * rounds)]
    if not np.array_equal(array[batches[0]], frames[batches[0]]):
        raise AssertionError(f"{method} changed the observations")
    read = median(seconds(partial(array.__getitem__, batch)) for batch in batches)
    return {
        f"{method} memory": array.stats()["ratio"],
        f"{method} read µs": 1e6 * read / _BATCH,
        f"{method} write µs": 1e6 * min(writes) / lead[0] / lead[1],
    }


def _game(name: str) -> Row:
    frames = np.load(datasets.folder() / f"procgen-{name}.npz")["observations"]
    by_env = frames.swapaxes(0, 1).tobytes()
    limit = len(by_env) / len(lzma.compress(by_env, lzma.FORMAT_RAW, filters=_XZ))
    auto, staged = measure(frames, "auto", _ROUNDS), measure(frames, "zstd1", 1)
    return {"game": name, **auto, **staged, "xz memory": limit}


def run(size: Size) -> Tables:
    games = [name for name in PROCGEN_GAMES if (datasets.folder() / f"procgen-{name}.npz").exists()]
    if size.quick or not games:
        return {}
    rows = [_game(name) for name in games]
    means = {key: geometric_mean(row[key] for row in rows) for key in rows[0] if key != "game"}
    return {"Procgen": [*rows, {"game": "geometric mean", **means}]}
