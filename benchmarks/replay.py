"""SB3's buffers on Atari and ViZDoom, beside stock and the other libraries."""

import statistics
from collections.abc import Callable, Iterable
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
import zstandard

from benchmarks import datasets
from benchmarks.capture import Play
from benchmarks.contenders import (
    OURS,
    SPACES,
    STOCK,
    as_handed_over,
    replay_buffers,
    rollout_buffers,
)
from benchmarks.measure import Row, Size, Tables, interleaved, resident_growth, seconds, speedup

GAMES = ("MsPacman", "Pong", "Breakout", "Enduro", "ViZDoom")
TRAINING_STEPS = 8192
_TIMED_ADDS = 256
_TIMED_SAMPLES = 512  # transitions, in batches of either size
_CAPACITY = 5000  # for timing: stock's 280 MB are far larger than any cache
_ROLLOUT_STEPS, _ROLLOUT_ENVS, _ROLLOUT_BATCH = 128, 8, 256  # SB3's settings for Atari


def _names(size: Size) -> dict[str, str]:
    if size.quick:
        return {"MsPacman": datasets.play_name("MsPacman", size.transitions)}
    names = {game: datasets.play_name(game, size.transitions) for game in GAMES}
    trained = datasets.play_name("MsPacman", size.transitions // 2, 0, TRAINING_STEPS)
    return {**names, "MsPacman, trained": trained}


def data_sets(size: Size) -> list[str]:
    return list(_names(size).values())


def fill(buffer: Any, play: Play) -> Any:
    for number, (obs, next_obs, done) in enumerate(play.transitions()):
        buffer.add(obs[None], next_obs[None], done, number)
    return buffer


def _first(play: Play, steps: int) -> Play:
    return Play(play.frames[:steps], play.dones[:steps], play.starts)


def _is_exact(buffer: Any, stacks: tuple[np.ndarray, np.ndarray]) -> bool:
    *batches, numbers = buffer.sample(512)
    rows = np.asarray(numbers).astype(np.int64).ravel()
    return all(np.array_equal(got, known[rows]) for got, known in zip(batches, stacks, strict=True))


def _time_replay(
    builders: dict[str, Callable[[int], Any]], play: Play, size: Size, transposed: bool
) -> dict[str, Row]:
    """Timed on the second lap of the store, when every page has been touched."""
    capacity = min(_CAPACITY, len(play.frames) // 3)
    played = _first(play, capacity + (size.rounds + 1) * _TIMED_ADDS)
    stacks = played.stacks()
    obs, next_obs = (as_handed_over(part[:, None], transposed) for part in stacks)
    dones = played.dones.tolist()

    def one_round(buffer: Any) -> Callable[[], tuple[float, ...]]:
        def add(start: int, stop: int) -> None:
            for t in range(start, stop):
                buffer.add(obs[t], next_obs[t], dones[t], t)

        def sample(batch: int) -> None:
            for _ in range(_TIMED_SAMPLES // batch):
                buffer.sample(batch)

        add(0, capacity)
        starts = count(capacity, _TIMED_ADDS)

        def timed() -> tuple[float, ...]:
            start = next(starts)
            adding = seconds(partial(add, start, start + _TIMED_ADDS))
            return adding, seconds(partial(sample, 32)), seconds(partial(sample, 256))

        return timed

    buffers = {name: build(capacity) for name, build in builders.items()}
    rounds = interleaved({name: one_round(buffer) for name, buffer in buffers.items()}, size.rounds)
    times = {name: np.array(results).T for name, results in rounds.items()}
    rows: dict[str, Row] = {}
    for name, buffer in buffers.items():
        ratios = map(speedup, times[STOCK], times[name])
        rows[name] = {
            **dict(zip(("add", "sample(32)", "sample(256)"), ratios, strict=True)),
            "µs an add": 1e6 * float(np.median(times[name][0])) / _TIMED_ADDS,
            "µs a sample(32)": 32e6 * float(np.median(times[name][1])) / _TIMED_SAMPLES,
            "exact": _is_exact(buffer, stacks),
        }
        if name.startswith(OURS) and not rows[name]["exact"]:
            raise AssertionError(f"{name} changed the observations")
    return rows


def _compare_replay(play: Play, size: Size, names: Callable[[str], bool]) -> list[Row]:
    builders = {
        name: build for name, build in replay_buffers(not size.quick).items() if names(name)
    }
    timed = _time_replay(builders, play, size, transposed=True)
    steps = len(play.frames)
    return [
        {
            "buffer": name,
            "bytes a transition": resident_growth(lambda b=build: fill(b(steps), play)) // steps,  # type: ignore[misc]
            **timed[name],
        }
        for name, build in builders.items()
    ]


def _fill_rollout(buffer: Any, batches: Iterable[np.ndarray]) -> Any:
    zeros, tensor = np.zeros(buffer.n_envs), torch.zeros(buffer.n_envs)
    buffer.reset()
    for batch in batches:
        buffer.add(batch, zeros, zeros, zeros, tensor, tensor)
    return buffer


def time_rollouts(
    buffers: dict[str, Any], batches: Iterable[np.ndarray], rounds: int
) -> dict[str, Row]:
    """Each buffer's speed against stock's, at taking the batches and at four epochs of `get`."""

    def get(buffer: Any) -> None:
        for _ in range(4):
            for _ in buffer.get(_ROLLOUT_BATCH):
                pass

    def one_round(buffer: Any) -> tuple[float, float]:
        return seconds(partial(_fill_rollout, buffer, batches)), seconds(partial(get, buffer))

    turns = {name: partial(one_round, buffer) for name, buffer in buffers.items()}
    times = {name: np.array(results).T for name, results in interleaved(turns, rounds).items()}
    return {
        name: dict(zip(("add", "get"), map(speedup, times[STOCK], own), strict=True))
        for name, own in times.items()
    }


def _compare_rollouts(play: Play, size: Size) -> list[Row]:
    """Each env of the rollout plays another stretch of the capture."""
    steps = min(_ROLLOUT_STEPS, len(play.frames) // _ROLLOUT_ENVS)
    stacks = _first(play, steps * _ROLLOUT_ENVS).stacks()[0]
    by_step = stacks.reshape(_ROLLOUT_ENVS, steps, *stacks.shape[1:]).swapaxes(0, 1)
    batches = as_handed_over(by_step, transposed=True)
    builders = {
        name: partial(build, steps, *SPACES, device="cpu", n_envs=_ROLLOUT_ENVS)
        for name, build in rollout_buffers(not size.quick).items()
    }
    speeds = time_rollouts(
        {name: build() for name, build in builders.items()}, batches, size.rounds
    )

    def filled(name: str) -> Any:
        return _fill_rollout(builders[name](), batches)

    return [
        {
            "buffer": name,
            "bytes a step": resident_growth(partial(filled, name)) // len(stacks),
            **speeds[name],
        }
        for name in builders
    ]


def run(size: Size) -> Tables:
    plays = {game: datasets.load_play(name) for game, name in _names(size).items()}
    first = plays.pop("MsPacman")
    contiguous = _time_replay(replay_buffers(False), first, size, transposed=False)
    others = []
    for game, play in plays.items():
        rows = _compare_replay(
            play, size, lambda name: name.endswith((STOCK, OURS, "zstd1", "zstd-3"))
        )
        others += [{"data": game, **row} for row in rows if row["buffer"] != STOCK]
        if game == "ViZDoom":
            alone = statistics.mean(len(zstandard.compress(frame.data)) for frame in play.frames)
            payload = {"buffer": "zstd on each frame, payload", "bytes a transition": round(alone)}
            others.append({"data": game, **payload})
    return {
        "MsPacman replay": _compare_replay(first, size, lambda _: True),
        "MsPacman replay, contiguous input": [
            {"buffer": key, **row} for key, row in contiguous.items()
        ],
        "Other replay data": others,
        "MsPacman rollout": _compare_rollouts(first, size),
    }
