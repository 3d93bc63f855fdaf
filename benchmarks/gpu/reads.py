"""The stores alone, on captured Ocean rollouts. This needs only torch, Triton, numba and NumPy."""

import statistics
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import capture
from benchmarks.gpu.measure import Setup, race, require_equal
from benchmarks.measure import Row, Tables
from puffer_ext.arrays.ndarray import column_of
from puffer_ext.arrays.segments import segments_tensor
from puffer_ext.device import on_device
from puffer_ext.device.decoder import CHECKED_BATCHES
from puffer_ext.store import HostStore

OCEAN = ("breakout", "tetris", "pacman", "nmmo3", "moba", "go")
ATARI = ("MsPacman", "Pong")
TARGETS = {"device GB/s": 250, "stored there, GB/s": 250, "encoding there, GB/s": 100}


def capture_file(path: Path, agents: int, horizon: int, transitions: int) -> None:
    arrays = {f"ocean-{env}": capture.ocean(env, agents, horizon) for env in OCEAN}
    arrays |= {f"atari-{game}": np.stack(capture.atari(game, transitions)) for game in ATARI}
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        np.savez_compressed(file, **arrays)


def _measure(steps: np.ndarray, setup: Setup) -> Row:
    (horizon, agents, *shape), device = steps.shape, setup.device
    dense = torch.from_numpy(steps).to(device)
    stores: dict[str, Any] = {"dense": dense.transpose(0, 1).contiguous()}
    ways = {"device": ("device", False), "offload": ("device", True), "host": ("host", False)}
    for name, (decode, offload) in ways.items():
        sizes = agents, horizon, shape, steps.dtype
        stores[name] = segments_tensor(*sizes, "delta", device, offload, decode)
        for step, observations in enumerate(steps):
            stores[name][0:agents, step] = observations

    stored = column_of(
        on_device(HostStore(horizon, agents, shape, steps.dtype, "delta"), device), 0
    )

    def encode() -> None:
        for step, observations in enumerate(dense):
            stored[step] = observations

    encode()
    memory = dense.nbytes / stored.store.stats()["device_bytes"]
    encoding = race({"encode": encode}, setup, 1)["encode"]
    stores["stored there,"] = stored.swapaxes(0, 1)

    index = torch.from_numpy(np.random.default_rng(0).integers(agents, size=setup.minibatch))
    reads = {name: partial(store.__getitem__, index.to(device)) for name, store in stores.items()}
    expected = reads["dense"]()
    for name, read in reads.items():
        for _ in range(CHECKED_BATCHES + 1):  # past the library's own checks
            require_equal(name, read(), expected)
    return {
        **{
            f"{name} GB/s": expected.nbytes / time / 1e9
            for name, time in race(reads, setup).items()
        },
        "encoding there, GB/s": dense.nbytes / encoding / 1e9,
        "memory there": memory,
    }


def run(data: Mapping[str, np.ndarray], setup: Setup) -> Tables:
    wrapped = np.arange(setup.segments)
    rows: list[Row] = [
        {
            "env": name.removeprefix("ocean-"),
            **_measure(data[name].take(wrapped, 1, mode="wrap"), setup),
        }
        for name in data
        if name.startswith("ocean")
    ]
    means = {key: statistics.geometric_mean(row[key] for row in rows) for key in [*rows[0]][1:]}
    return {
        "Ocean rollouts": [*rows, {"env": "geometric mean", **means}, {"env": "target", **TARGETS}]
    }
