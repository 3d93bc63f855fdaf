"""PuffeRL's storage on Ocean: a rollout's writes, and then each segment read once."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks import datasets
from benchmarks.measure import Row, Size, Tables, interleaved, resident_growth, seconds, speedup
from puffer_ext.arrays.segments import segments_tensor
from puffer_ext.store import SegmentStore

TYPICAL = ("breakout", "tetris", "pacman", "nmmo3", "moba", "go")
HARD = ("drone", "cartpole", "freeway", "terraform")
HORIZON = 64
MINIBATCH_SEGMENTS = 512  # PufferLib's usual minibatch of 32,768 steps
TRAINING_EPOCHS = 8
_LONG_AGENTS, _LONG_HORIZON = 1024, 256
_SCALED_AGENTS = (2048, 20480)


def _names(size: Size) -> dict[tuple[str, str], str]:
    """The data set for each env and policy."""
    if size.quick:
        envs = ("breakout", "drone")
        return {(env, "random"): datasets.ocean_name(env, size.agents, HORIZON) for env in envs}
    return {
        (env, policy): datasets.ocean_name(env, size.agents, HORIZON, epochs)
        for policy, epochs in (("random", 0), ("trained", TRAINING_EPOCHS))
        for env in (*TYPICAL, *HARD)
        if policy == "random" or env in TYPICAL
    }


def _long_name(env: str) -> str:
    return datasets.ocean_name(env, _LONG_AGENTS, _LONG_HORIZON)


def _scaled_name() -> str:
    return datasets.ocean_name("breakout", _SCALED_AGENTS[-1], HORIZON)


def data_sets(size: Size) -> list[str]:
    extra = [] if size.quick else [*map(_long_name, TYPICAL), _scaled_name()]
    return [*_names(size).values(), *extra]


def _store(data: np.ndarray, method: str) -> Any:
    return segments_tensor(data.shape[1], len(data), data.shape[2:], data.dtype, method)


def _write(store: Any, steps: list[torch.Tensor]) -> Any:
    if hasattr(store, "clear"):
        store.clear()
    rows = slice(0, len(steps[0]))
    for t, batch in enumerate(steps):
        store[rows, t] = batch
    return store


def _rollout(store: Any, data: np.ndarray) -> Callable[[], tuple[float, float]]:
    steps = list(torch.from_numpy(data))
    order = torch.from_numpy(np.random.default_rng(0).permutation(len(store)))

    def read() -> None:
        for index in order.split(MINIBATCH_SEGMENTS):
            store[index]

    return lambda: (seconds(partial(_write, store, steps)), seconds(read))


def _plain_copy(data: np.ndarray) -> Callable[[], tuple[float, float]]:
    """The limit: the same bytes moved in order, into memory that is already there."""
    source = torch.from_numpy(data)
    target = torch.empty_like(source)
    return lambda: (seconds(lambda: target.copy_(source)), seconds(lambda: target.copy_(source)))


def _peak_ratio(store: Any) -> float:
    stats = store.stats()
    return stats["raw_bytes"] / stats["peak_bytes"]


def _compare(data: np.ndarray, size: Size) -> Row:
    steps = list(torch.from_numpy(data))
    dense = torch.from_numpy(data).transpose(0, 1).contiguous()
    stores = {method: _store(data, method) for method in ("auto", "zstd1")}
    contenders = {name: _rollout(store, data) for name, store in {"dense": dense, **stores}.items()}
    times = interleaved({**contenders, "copy": _plain_copy(data)}, size.rounds, warm=2)
    for method, store in stores.items():
        for index in torch.arange(len(dense)).split(MINIBATCH_SEGMENTS):
            if not torch.equal(store[index].view(torch.uint8), dense[index].view(torch.uint8)):
                raise AssertionError(f"{method} changed the observations")

    def against_dense(name: str, part: Callable[[tuple[float, float]], float] = sum) -> float:
        return speedup(map(part, times["dense"]), map(part, times[name]))

    resident = resident_growth(lambda: _write(_store(data, "auto"), steps))
    plain = SegmentStore(data.shape[1], len(data), data.shape[2:], data.dtype)
    for t, batch in enumerate(data):
        plain.write(plain.batch(t), batch)
    found = plain.pack_segments(np.arange(plain.envs))
    packed: Any = found and found.packed
    return {
        "bytes an obs": data[0, 0].nbytes,
        "memory": _peak_ratio(stores["auto"]),
        "memory, resident": data.nbytes / max(1, resident),
        "speed": against_dense("auto"),
        "write": against_dense("auto", lambda pair: pair[0]),
        "read": against_dense("auto", lambda pair: pair[1]),
        "zstd1 memory": _peak_ratio(stores["zstd1"]),
        "zstd1 speed": against_dense("zstd1"),
        "plain copy speed": against_dense("copy"),
        "dense GB/s": 2e-9 * data.nbytes / statistics.median(map(sum, times["dense"])),
        "bus bytes": data.nbytes / (packed.data.nbytes + packed.jobs.nbytes) if packed else 1.0,
    }


def _with_mean(rows: list[Row]) -> list[Row]:
    """The rows, with the geometric mean of the typical envs after those."""
    typical = [row for row in rows if row["env"] in TYPICAL]
    mean = {
        key: statistics.geometric_mean(row[key] for row in typical)
        for key, value in typical[0].items()
        if isinstance(value, float)
    }
    return [*typical, {"env": "geometric mean", **mean}, *rows[len(typical) :]]


def _long_horizon(env: str) -> Row:
    data = datasets.load_ocean(_long_name(env))
    steps = list(torch.from_numpy(data))
    ratios = {
        method: _peak_ratio(_write(_store(data, method), steps)) for method in ("auto", "zstd1")
    }
    return {"env": env, "memory": ratios["auto"], "zstd1 memory": ratios["zstd1"]}


def _scaling(size: Size) -> list[Row]:
    whole = datasets.load_ocean(_scaled_name())
    parts = {str(agents): np.ascontiguousarray(whole[:, :agents]) for agents in _SCALED_AGENTS}
    stores = {agents: _store(data, "auto") for agents, data in parts.items()}
    times = interleaved({key: _rollout(stores[key], parts[key]) for key in parts}, size.rounds)
    return [
        {
            "agents": int(key),
            "ns an obs": 1e9 * statistics.median(map(sum, times[key])) / (HORIZON * int(key)),
            "bytes an obs": stores[key].stats()["peak_bytes"] / (HORIZON * int(key)),
        }
        for key in parts
    ]


def run(size: Size) -> Tables:
    tables: Tables = {}
    for (env, policy), name in _names(size).items():
        row = {"env": env, **_compare(datasets.load_ocean(name), size)}
        tables.setdefault(f"Ocean, {policy} policy", []).append(row)
    if not size.quick:
        tables["Ocean, horizon 256"] = [_long_horizon(env) for env in TYPICAL]
    tables = {title: _with_mean(rows) for title, rows in tables.items()}
    if not size.quick:
        tables["Ten times the batch"] = _scaling(size)
    return tables
