"""SB3's buffers on other kinds of observation than Atari's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count
from statistics import fmean, geometric_mean
from typing import Any

import numpy as np
import zstandard
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer, RolloutBuffer

from benchmarks import datasets
from benchmarks.contenders import OURS, STOCK
from benchmarks.measure import Row, Size, Tables, interleaved, resident_growth, seconds, speedup
from benchmarks.other_envs import MORE_PIXELS, PIXELS, SOURCES, SYMBOLS, VECTORS
from benchmarks.replay import time_rollouts
from sb3_bridge import CompressedDictReplayBuffer, CompressedReplayBuffer, CompressedRolloutBuffer

_TITLES = {
    PIXELS: "Pixel envs",
    MORE_PIXELS: "More pixel envs",
    VECTORS: "Vectors",
    SYMBOLS: "Symbols",
}
_MEANS = "memory", "add", "sample(32)", "sample(256)", "zstd1 memory", "zstd1 sample(32)"
_TIMED_ADDS, _TIMED_SAMPLES = 250, 1024
_ROLLOUT_ENVS = 8
_CHANGING = "bigfish", "fruitbot"
_ACTIONS = spaces.Discrete(2)


@dataclass
class Played:
    """(steps, *obs) arrays, with images transposed as `VecTransposeImage` hands them over."""

    obs: np.ndarray
    next_obs: np.ndarray
    frames: int  # in one observation

    @classmethod
    def load(cls, name: str) -> "Played":
        with np.load(datasets.folder() / f"{name}.npz") as saved:
            series = saved["observations"]
            both = [series[:-1], series[1:].copy()]
            both[1][saved["dones"]] = saved["finals"]
        if series.ndim == 4 and series.shape[-1] < series.shape[1]:
            both = [part.transpose(0, 3, 1, 2) for part in both]
        return cls(both[0], both[1], SOURCES[name].frames)

    @property
    def space(self) -> spaces.Box:
        return spaces.Box(0, 1, self.obs.shape[1:], self.obs.dtype.type)

    @property
    def frame_bytes(self) -> int:
        return self.obs[0].nbytes // self.frames

    @cached_property
    def steps(self) -> list[tuple[np.ndarray, ...]]:
        """The batches of one env. Each transition's reward is its number."""
        arrays = self.obs[:, None], self.next_obs[:, None], np.arange(len(self.obs))[:, None]
        return list(zip(*arrays, strict=True))

    def zstd_bytes(self) -> float:
        """The mean size of a frame under zstd-1, in the env's own order of bytes."""
        newest = (obs.ravel("K").view(np.uint8)[-self.frame_bytes :] for obs in self.next_obs)
        return fmean(len(zstandard.compress(frame.data, 1)) for frame in newest)


def data_sets(size: Size) -> list[str]:
    return []  # `make bench-data` captures them


def is_captured(name: str) -> bool:
    return (datasets.folder() / f"{name}.npz").exists()


def missing_row(name: str) -> Row:
    return {"data": name, "memory": "missing: run make bench-data"}


def _adder(buffer: Any, played: Played) -> Callable[[int, int], None]:
    action, done, infos = np.zeros(1, np.int64), np.zeros(1, bool), [{}]  # type: ignore[var-annotated]
    steps = played.steps

    def add(start: int, stop: int) -> None:
        for obs, next_obs, reward in steps[start:stop]:
            buffer.add(obs, next_obs, action, reward, done, infos)

    return add


def _replay_round(buffer: Any, played: Played) -> Callable[[], tuple[float, ...]]:
    """It is timed on later laps, when every page has been touched."""
    add, steps = _adder(buffer, played), len(played.obs)
    add(0, steps)
    starts = count(0, _TIMED_ADDS)

    def sample(batch: int) -> None:
        for _ in range(_TIMED_SAMPLES // batch):
            buffer.sample(batch)

    def timed() -> tuple[float, ...]:
        start = next(starts) % steps
        adding = seconds(partial(add, start, start + _TIMED_ADDS))
        return adding, seconds(partial(sample, 32)), seconds(partial(sample, 256))

    return timed


def _filled(build: Callable[[], Any], played: Played) -> Any:
    buffer = build()
    _adder(buffer, played)(0, len(played.obs))
    return buffer


def _held_bytes(build: Callable[[], Any], played: Played) -> int:
    """The larger of the process's growth and our own count with the buffer's other arrays."""
    resident, buffer = resident_growth(partial(_filled, build, played)), _filled(build, played)
    others = (array for array in vars(buffer).values() if type(array) is np.ndarray)
    return max(resident, buffer.stats()["held_bytes"] + sum(array.nbytes for array in others))


def _require_exact(buffer: Any, played: Played) -> None:
    batch = buffer.sample(512)
    rows = batch.rewards.numpy().astype(np.int64).ravel()
    pairs = (batch.observations, played.obs), (batch.next_observations, played.next_obs)
    if any(got.numpy().tobytes() != known[rows].tobytes() for got, known in pairs):
        raise AssertionError(f"{OURS} changed the observations")


def replay_row(played: Played, rounds: int) -> Row:
    steps = len(played.obs)
    arguments = steps, played.space, _ACTIONS, "cpu"
    builders: dict[str, Callable[[], Any]] = {
        STOCK: partial(ReplayBuffer, *arguments),
        "": partial(CompressedReplayBuffer, *arguments),
        "zstd1 ": partial(CompressedReplayBuffer, *arguments, compression_method="zstd1"),
    }
    buffers = {name: build() for name, build in builders.items()}
    turns = {name: _replay_round(buffer, played) for name, buffer in buffers.items()}
    times = {name: np.array(results).T for name, results in interleaved(turns, rounds).items()}
    row: Row = {"bytes a frame": played.frame_bytes}
    for name in ("", "zstd1 "):
        _require_exact(buffers[name], played)
        row[f"{name}memory"] = played.frame_bytes * steps / _held_bytes(builders[name], played)
        for work, *both in zip(_MEANS[1:4], times[STOCK], times[name], strict=True):
            if not name or work == "sample(32)":
                row[f"{name}{work}"] = speedup(*both)
    return row | {"zstd-1 on each frame": played.frame_bytes / played.zstd_bytes()}


def rollout_row(played: Played, rounds: int) -> Row:
    """Each env of the rollout plays another stretch of the capture."""
    steps = len(played.obs) // _ROLLOUT_ENVS
    batches = [played.obs[step::steps].copy("K") for step in range(steps)]
    stock, ours = (
        kind(steps, played.space, _ACTIONS, "cpu", n_envs=_ROLLOUT_ENVS)
        for kind in (RolloutBuffer, CompressedRolloutBuffer)
    )
    speeds = time_rollouts({STOCK: stock, OURS: ours}, batches, rounds)
    memory = len(played.obs) * played.frame_bytes / ours.stats()["held_bytes"]  # type: ignore[attr-defined]
    return {"memory": memory, **speeds[OURS]}


def dict_row(rounds: int) -> Row:
    """Made-up data, as what counts here is only the Python around each key."""
    space = spaces.Dict({f"k{n}": spaces.Box(0, 99, (12,), np.int32) for n in range(160)})
    obs, zero = {key: value[None] for key, value in space.sample().items()}, np.zeros(1)

    def add(buffer: Any) -> None:
        for _ in range(_TIMED_ADDS):
            buffer.add(obs, obs, zero, zero, zero, [{}])

    kinds = {STOCK: DictReplayBuffer, OURS: CompressedDictReplayBuffer}
    buffers = {name: kind(1000, space, _ACTIONS, "cpu") for name, kind in kinds.items()}
    turns = {name: partial(seconds, partial(add, buffer)) for name, buffer in buffers.items()}
    times = interleaved(turns, rounds)
    return {"data": "160 keys of 12 int32", "add": speedup(times[STOCK], times[OURS])}


def changed_row(rounds: int) -> Row:
    """Half of one game and then half of another, which `auto` codes in another way."""
    if missing := [name for name in _CHANGING if not is_captured(name)]:
        return missing_row(missing[0])
    games = [Played.load(name) for name in _CHANGING]
    obs, next_obs = (
        np.concatenate([getattr(game, column)[: len(game.obs) // 2] for game in games])
        for column in ("obs", "next_obs")
    )
    played = Played(obs, next_obs, 1)
    buffer = _filled(partial(CompressedReplayBuffer, len(obs), played.space, _ACTIONS), played)
    if not buffer.observations.store._parts.older:
        raise AssertionError(f"{' and '.join(_CHANGING)} are now held in one encoding")
    return {"data": ", then ".join(_CHANGING), **replay_row(played, rounds)}


def run(size: Size) -> Tables:
    tables: Tables = {title: [] for title in (*_TITLES.values(), "Pixel rollouts")}
    for name, source in SOURCES.items():
        rows = tables[_TITLES[source.group]]
        if not is_captured(name):
            rows.append(missing_row(name))
        elif not size.quick or name == "starpilot":
            played = Played.load(name)
            rows.append({"data": name, **replay_row(played, size.rounds)})
            if source.group == PIXELS:
                tables["Pixel rollouts"].append({"data": name, **rollout_row(played, size.rounds)})
    for rows in (tables[_TITLES[PIXELS]], tables[_TITLES[MORE_PIXELS]]):
        if rows and all("add" in row for row in rows):
            means = {column: geometric_mean(row[column] for row in rows) for column in _MEANS}
            rows.append({"data": "geometric mean", **means})
    if not size.quick:
        tables["An encoding that changes midway"] = [changed_row(size.rounds)]
    tables["A Dict of many keys"] = [dict_row(size.rounds)]
    return tables
