"""`compress` on whole episodes, beside blosc2's defaults and zstd-1 on each episode."""

import pickle
import warnings
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from itertools import cycle
from statistics import geometric_mean
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
import zstandard
from gymnasium import spaces

import puffer_ext
from benchmarks import datasets
from benchmarks.contenders import OURS
from benchmarks.kinds import is_captured, missing_row
from benchmarks.measure import Row, Size, Tables, interleaved, resident_growth, seconds, speedup
from benchmarks.other_envs import MORE_PIXELS, PIXELS, SOURCES, SYMBOLS
from puffer_ext.files import Recording
from puffer_ext.files.vecenv import record
from sb3_bridge import CompressedReplayBuffer

_BLOSC2, _ZSTD = "blosc2", "zstd-1"
_LENGTHS = 20, 50, 100, 200, 500, 1000
_ROWS, _RUNS, _RUN = 32, 8, 64  # reads of each episode
_MANY, _RECORDED = 100_000, 16_000


class Zstd:
    def __init__(self, steps: np.ndarray) -> None:
        self._kind, self._data = (steps.shape, steps.dtype), zstandard.compress(steps.data, 1)

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.ndarray(*self._kind, zstandard.decompress(self._data))[index]


class Contender(NamedTuple):
    compress: Callable[[np.ndarray], Any]
    size: Callable[[Any], int]  # as it would be sent


@cache
def _blosc2() -> Any:
    """Quick runs do without other libraries."""
    return import_module("blosc2")


_CONTENDERS = {
    OURS: Contender(puffer_ext.compress, lambda episode: len(pickle.dumps(episode))),
    _BLOSC2: Contender(
        lambda rows: _blosc2().asarray(rows), lambda episode: len(episode.to_cframe())
    ),
    _ZSTD: Contender(Zstd, lambda episode: len(episode._data)),
}


def data_sets(size: Size) -> list[str]:
    return [] if size.quick else [datasets.play_name("MsPacman", size.transitions)]


def _cut(steps: np.ndarray) -> list[np.ndarray]:
    """One episode of each length, so that every set has the same ones."""
    stops = np.cumsum(_LENGTHS)
    return [
        steps[stop - length : stop].copy() for stop, length in zip(stops, _LENGTHS, strict=True)
    ]


def _read(episodes: list[Any], indices: list[list[Any]]) -> None:
    for episode, own in zip(episodes, indices, strict=True):
        for index in own:
            episode[index]


def _row(name: str, steps: np.ndarray, rounds: int) -> Row:
    dense, random = _cut(steps), np.random.default_rng(0)
    rows = [random.integers(len(own), size=_ROWS).tolist() for own in dense]
    starts = (random.integers(max(1, len(own) - _RUN), size=_RUNS).tolist() for own in dense)
    runs = [[slice(start, start + _RUN) for start in own] for own in starts]
    held = {key: [*map(own.compress, dense)] for key, own in _CONTENDERS.items()}
    for episode, own in zip(held[OURS], dense, strict=True):
        if episode[np.arange(len(own))].tobytes() != own.tobytes():
            raise AssertionError(f"{OURS} changed the observations")

    def turn(key: str) -> list[float]:
        compressing = seconds(lambda: [*map(_CONTENDERS[key].compress, dense)])
        return [compressing, *(seconds(partial(_read, held[key], own)) for own in (rows, runs))]

    turns = {key: partial(turn, key) for key in (OURS, _BLOSC2)}
    times = {key: np.array(own).T for key, own in interleaved(turns, rounds).items()}
    times[_ZSTD], raw = np.array([turn(_ZSTD)]).T, sum(own.nbytes for own in dense)
    sizes = {key: np.array([*map(own.size, held[key])]) for key, own in _CONTENDERS.items()}
    speeds = map(speedup, times[_BLOSC2], times[OURS])
    return {
        "data": name,
        **{f"{key}, times less": raw / own.sum() for key, own in sizes.items()},
        "smaller than blosc2": sizes[_BLOSC2].sum() / sizes[OURS].sum(),
        "at the worst length": (sizes[_BLOSC2] / sizes[OURS]).min(),
        **dict(zip(("compress", "one row", "a run of 64"), speeds, strict=True)),
        "MB/s in": raw / 1e6 / np.median(times[OURS][0]),
        **{
            f"{key}, µs a row": 1e6 * np.median(own[1]) / (_ROWS * len(dense))
            for key, own in times.items()
        },
    }


def _many_row(steps: np.ndarray) -> Row:
    """Short episodes, where what each holds beside its bytes counts the most."""
    kinds = {"NumPy": steps, "torch": torch.from_numpy(steps)}
    row: Row = {"episodes": _MANY}
    for kind, source in kinds.items():
        starts = range(0, len(steps) - _LENGTHS[0], _LENGTHS[0])
        pieces = [source[start : start + _LENGTHS[0]] for start in starts]

        def many(count: int, pieces: list[Any] = pieces) -> list[Any]:
            return [puffer_ext.compress(own) for own, _ in zip(cycle(pieces), range(count))]

        few = many(len(pieces))
        size = np.mean(
            [len(own.store.data if kind == "NumPy" else own._rows.store.data) for own in few]
        )
        row[f"{kind}, bytes beyond its own"] = resident_growth(partial(many, _MANY)) / _MANY - size
        row[f"{kind}, µs each"] = 1e6 * seconds(partial(many, 2000)) / 2000
    return row


class _Replayed:
    """As much of a PufferLib vecenv as a recorder asks of, playing captured steps."""

    single_action_space, emulated = spaces.Discrete(2), False

    def __init__(self, steps: np.ndarray, agents: int) -> None:
        self.single_observation_space = spaces.Box(0, 255, steps.shape[1:], steps.dtype.type)
        self.num_agents, self.agent_ids = agents, np.arange(agents)
        self._steps, self._clock = steps, 0

    def async_reset(self, seed: int | None = None) -> None: ...

    def recv(self) -> tuple[Any, ...]:
        obs = self._steps[(self._clock + 97 * self.agent_ids) % len(self._steps)]
        no = np.zeros(self.num_agents, bool)
        return obs, no.astype(np.float32), no, no, [], self.agent_ids, ~no

    def send(self, actions: np.ndarray) -> None:
        self._clock += 1

    def close(self) -> None: ...


def _recording_row(name: str, steps: np.ndarray, shards: int, rounds: int) -> Row:
    """Each shard is of another rank."""
    with TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that no episode ends
        for rank in range(shards):
            vecenv = record(_Replayed(steps, 4), folder, rank=rank)
            vecenv.reset()
            for _ in range(_RECORDED // (4 * shards)):
                vecenv.step(np.zeros(4, np.int32))
            vecenv.close()
        recording, random = Recording(folder), np.random.default_rng(0)
        buffer = CompressedReplayBuffer.from_recording(folder, device="cpu")
        works = {
            "replay": lambda: [buffer.sample(256) and None for _ in range(10)],
            "recording": lambda: [
                recording[random.integers(len(recording), size=256)] and None for _ in range(10)
            ],
        }
        times = interleaved({key: partial(seconds, work) for key, work in works.items()}, rounds)
    cost = speedup(times["recording"], times["replay"])
    return {"data": name, "shards": shards, "cost of a batch of 256, beside a replay's": cost}


def _observations(name: str) -> np.ndarray:
    """In the env's own order of axes."""
    with np.load(datasets.folder() / f"{name}.npz") as saved:
        return saved["observations"]


def with_means(rows: list[Row]) -> list[Row]:
    means = {key: geometric_mean(row[key] for row in rows) for key in [*rows[0]][1:]}
    return [*rows, {"data": "geometric mean", **means}]


def run(size: Size) -> Tables:
    if size.quick:
        return {}
    _blosc2().set_nthreads(torch.get_num_threads())
    groups = {
        group: [name for name, source in SOURCES.items() if source.group == group]
        for group in (SYMBOLS, PIXELS, MORE_PIXELS)
    }
    if missing := [name for names in groups.values() for name in names if not is_captured(name)]:
        return {"Episodes": [missing_row(missing[0])]}
    rows = {
        group: [_row(name, _observations(name), size.rounds) for name in names]
        for group, names in groups.items()
    }
    stacks = datasets.load_play(data_sets(size)[0]).stacks()[0]
    atari = _row("MsPacman", stacks, size.rounds)
    recorded = {"MsPacman": stacks, **{name: _observations(name) for name in ("crafter", "ant")}}
    return {
        "Episodes, with speeds beside blosc2": with_means([*rows[SYMBOLS], *rows[PIXELS], atari]),
        "Episodes of more pixel envs": with_means(rows[MORE_PIXELS]),
        "Recordings": [
            _recording_row(name, steps, shards, size.rounds)
            for name, steps in recorded.items()
            for shards in (1, 4, 16)
        ],
        "Many NetHack episodes of 20 steps": [_many_row(_observations(groups[SYMBOLS][0]))],
    }
