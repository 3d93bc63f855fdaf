"""SB3's buffers on captured MsPacman, beside stock, for a learner on the device."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer

from benchmarks.contenders import SPACES
from benchmarks.gpu.measure import Setup, race, require_equal
from benchmarks.measure import Row, Tables
from sb3_bridge import CompressedReplayBuffer, CompressedRolloutBuffer

WAYS = {"ours": {}, "decode=host": {"decode": "host"}, "storage=device": {"storage": "device"}}
TARGETS = [
    {"buffer": "target, ours", "sample(32)": 1.0, "sample(256)": 5.0},
    {"buffer": "target, storage=device", "sample(32)": 2.0, "sample(256)": 12.0, "bytes": 600},
]
_ROLLOUT_ENVS = 8


def _contenders(stock: type, ours: type, *arguments: Any, **settings: Any) -> dict[str, Any]:
    made = {name: ours(*arguments, **settings, **options) for name, options in WAYS.items()}
    return {"stock": stock(*arguments, **settings), **made}


def _require_stocks(buffers: dict[str, Any], draw: Callable[[Any], Any]) -> None:
    batches = {}
    for name, buffer in buffers.items():
        np.random.seed(0)
        batches[name] = draw(buffer)
        for field in {"observations", "next_observations"} & {*batches[name]._fields}:
            require_equal(name, *(getattr(batches[side], field) for side in (name, "stock")))


def _rows(times: dict[str, dict[str, float]], buffers: dict[str, Any], steps: int) -> list[Row]:
    """`bytes` are those of a step's observations, on the host and the device together."""
    return [
        {
            "buffer": name,
            **{work: each["stock"] / each[name] for work, each in times.items()},
            "bytes": buffers[name].stats()["held_bytes"] // steps,
            "of them on the device": buffers[name].stats()["device_bytes"] // steps,
        }
        for name in WAYS
    ]


def _replay(columns: np.ndarray, setup: Setup) -> list[Row]:
    steps, zero = columns.shape[1], np.zeros(1)
    buffers = _contenders(ReplayBuffer, CompressedReplayBuffer, steps, *SPACES, setup.device)

    def fill(buffer: Any) -> None:
        for obs, next_obs in zip(*columns[:, :, None], strict=True):
            buffer.add(obs, next_obs, zero, zero, zero, [{}])

    for buffer in buffers.values():
        fill(buffer)
    times = {"add": race({name: partial(fill, b) for name, b in buffers.items()}, setup, 1)}
    for batch in (4,) if setup.quick else (32, 256, 2048):
        _require_stocks(buffers, lambda buffer, batch=batch: buffer.sample(batch))
        samplers = {name: partial(buffer.sample, batch) for name, buffer in buffers.items()}
        times[f"sample({batch})"] = race(samplers, setup)
    return _rows(times, buffers, steps)


def _rollout(stacks: np.ndarray, setup: Setup) -> list[Row]:
    """Each env of the rollout plays another stretch of the capture."""
    envs = min(_ROLLOUT_ENVS, len(stacks) // 2)
    steps, rest = len(stacks) // envs, (*np.zeros((3, envs)), *torch.zeros(2, envs))
    kinds = RolloutBuffer, CompressedRolloutBuffer
    buffers = _contenders(*kinds, steps, *SPACES, setup.device, n_envs=envs)

    def lap(buffer: Any) -> Any:
        buffer.reset()
        for step in range(steps):
            buffer.add(stacks[step : steps * envs : steps], *rest)
        return [batch for _ in range(1 if setup.quick else 4) for batch in buffer.get(256)][-1]

    _require_stocks(buffers, lap)
    laps = {name: partial(lap, buffer) for name, buffer in buffers.items()}
    return _rows({"fill and four epochs": race(laps, setup, 1)}, buffers, steps * envs)


def run(data: Mapping[str, np.ndarray], setup: Setup) -> Tables:
    columns = data["atari-MsPacman"]
    return {
        "MsPacman replay, times stock's speed": [*_replay(columns, setup), *TARGETS],
        "MsPacman rollout, times stock's speed": _rollout(columns[0], setup),
    }
