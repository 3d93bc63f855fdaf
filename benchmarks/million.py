"""A million MsPacman transitions: their memory, their speed against 100,000, and their file."""

import statistics
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from stable_baselines3.common.save_util import load_from_pkl, save_to_pkl

from benchmarks import datasets
from benchmarks.contenders import Sb3Replay
from benchmarks.measure import Size, Tables, interleaved, peak_growth, resident_bytes, seconds
from benchmarks.replay import fill
from sb3_bridge import CompressedReplayBuffer

_CAPACITIES = (100_000, 1_000_000)
_TIMED = 2048


def data_sets(size: Size) -> list[str]:
    return [] if size.quick else datasets.long_play_names(_CAPACITIES[-1])


def _filled(capacity: int) -> tuple[Sb3Replay, int, float]:
    """The replay, its resident bytes and the seconds of its slowest add."""
    before, slowest = resident_bytes(), 0.0
    replay = Sb3Replay(CompressedReplayBuffer, capacity)
    for name in datasets.long_play_names(capacity):
        for number, (obs, next_obs, done) in enumerate(datasets.load_play(name).transitions()):
            slowest = max(
                slowest, seconds(partial(replay.add, obs[None], next_obs[None], done, number))
            )
    return replay, resident_bytes() - before, slowest


def _check(replay: Sb3Replay) -> None:
    """Compare a stretch of every block with the capture."""
    for block, name in enumerate(datasets.long_play_names(replay.buffer.buffer_size)):
        rows = np.arange(0, datasets.BLOCK_STEPS, 37)
        stored = replay.buffer.next_observations[block * datasets.BLOCK_STEPS + rows, 0]
        if not np.array_equal(stored[:, -1], datasets.load_play(name).frames[rows]):
            raise AssertionError(f"block {block} changed")


def _file_times(replay: Sb3Replay) -> dict[str, Any]:
    with TemporaryDirectory() as folder:
        path = Path(folder, "replay.safetensors")
        save, load = partial(replay.buffer.save, path), partial(CompressedReplayBuffer.load, path)
        times = [(seconds(save), seconds(load)) for _ in range(3)]
        replay.buffer = load()
        saving, loading = map(statistics.median, zip(*times, strict=True))
        row = {"file MB": path.stat().st_size / 1e6, "save, s": saving, "load, s": loading}
        pickled, loaded = Path(folder, "replay.pkl"), []
        works = {
            "save": save,
            "load": lambda: loaded.append(load()),
            "pickle": partial(save_to_pkl, pickled, replay.buffer),
            "unpickle": lambda: loaded.append(load_from_pkl(pickled)),
        }
        return row | {f"{name}, more MB": peak_growth(work)[1] for name, work in works.items()}


def run(size: Size) -> Tables:
    if size.quick:
        return {}
    play = datasets.load_play(datasets.long_play_names(_CAPACITIES[0])[0])
    fill(Sb3Replay(CompressedReplayBuffer, 100), play).sample(32)  # loads the kernels
    replays, rows = {}, {}
    for capacity in _CAPACITIES:
        replay, resident, slowest = _filled(capacity)
        replays[str(capacity)] = replay
        rows[str(capacity)] = {
            "transitions": capacity,
            "resident MB": resident / 1e6,
            "bytes a transition": resident / capacity,
            "slowest add, ms": 1e3 * slowest,
            **_file_times(replay),
        }
        _check(replay)

    steps = [step for step, _ in zip(play.transitions(), range(_TIMED), strict=False)]

    def one_round(replay: Sb3Replay) -> tuple[float, float]:
        def add() -> None:
            for obs, next_obs, done in steps:
                replay.add(obs[None], next_obs[None], done, 0)

        def sample() -> None:
            for _ in range(_TIMED // 32):
                replay.sample(32)

        return seconds(add), seconds(sample)

    turns = {key: partial(one_round, replay) for key, replay in replays.items()}
    for key, rounds in interleaved(turns, size.rounds).items():
        adding, sampling = 1e6 * np.median(rounds, axis=0) / _TIMED
        rows[key] |= {"µs an add": float(adding), "µs a sample(32)": 32 * float(sampling)}
    return {"A million transitions": list(rows.values())}
