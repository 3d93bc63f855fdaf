"""Replay and rollout buffers of each library, behind one small interface.

Every transition's reward is its number, so that any library's samples can be checked.
"""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer

from sb3_bridge import CompressedReplayBuffer, CompressedRolloutBuffer

SHAPE = (4, 84, 84)
SPACES = spaces.Box(0, 255, SHAPE, np.uint8), spaces.Discrete(9)
STOCK, OURS = "stock SB3", "puffer-ext"
_PEER_METHODS = ("zstd-3", "lz4-frame/1", "rle-jit")
_PEERS = {"sb3_extra_buffers": "sb3-extra-buffers", "torchrl": "TorchRL", "cpprb": "cpprb"}

Sample = tuple[Any, Any, Any]  # obs, next_obs, numbers


def missing_peers() -> list[str]:
    return [name for module, name in _PEERS.items() if not find_spec(module)]


class Sb3Replay:
    def __init__(self, buffer_class: type, capacity: int, **options: Any) -> None:
        self.buffer = buffer_class(capacity, *SPACES, device="cpu", **options)
        self._action, self._infos = np.zeros(1, np.int64), [{}]

    def add(self, obs: np.ndarray, next_obs: np.ndarray, done: bool, number: int) -> None:
        self.buffer.add(
            obs, next_obs, self._action, np.array([number]), np.array([done]), self._infos
        )

    def sample(self, count: int) -> Sample:
        batch = self.buffer.sample(count)
        return batch.observations, batch.next_observations, batch.rewards


class TorchRlReplay:
    def __init__(self, capacity: int) -> None:
        from torchrl.data import CompressedListStorage, ReplayBuffer

        self.buffer = ReplayBuffer(storage=CompressedListStorage(capacity))

    def add(self, obs: np.ndarray, next_obs: np.ndarray, done: bool, number: int) -> None:
        from tensordict import TensorDict

        fields = {"obs": obs[0], "next_obs": next_obs[0], "reward": number, "done": done}
        tensors = {key: torch.as_tensor(value).contiguous() for key, value in fields.items()}
        self.buffer.add(TensorDict({**tensors, "action": torch.tensor(0)}))

    def sample(self, count: int) -> Sample:
        batch = self.buffer.sample(count)
        return batch["obs"], batch["next_obs"], batch["reward"]


class CpprbReplay:
    """It shares frames along the last axis, so it is given and returns channel-last views."""

    def __init__(self, capacity: int) -> None:
        import cpprb

        fields = {
            "obs": {"shape": (84, 84, 4), "dtype": np.uint8},
            "act": {},
            "rew": {},
            "done": {},
        }
        self.buffer = cpprb.ReplayBuffer(capacity, fields, next_of="obs", stack_compress="obs")

    def add(self, obs: np.ndarray, next_obs: np.ndarray, done: bool, number: int) -> None:
        obs, next_obs = obs[0].transpose(1, 2, 0), next_obs[0].transpose(1, 2, 0)
        self.buffer.add(obs=obs, next_obs=next_obs, act=0, rew=number, done=done)
        if done:
            self.buffer.on_episode_end()

    def sample(self, count: int) -> Sample:
        batch = self.buffer.sample(count)
        obs, next_obs = (torch.as_tensor(batch[key]) for key in ("obs", "next_obs"))
        return obs.permute(0, 3, 1, 2), next_obs.permute(0, 3, 1, 2), batch["rew"]


class PlainCopy:
    """The limit: dense arrays, each byte moved once, and nothing else kept."""

    def __init__(self, capacity: int) -> None:
        self._data = np.zeros((capacity, 2, *SHAPE), np.uint8)
        self._numbers = np.zeros(capacity)
        self._added = 0

    def add(self, obs: np.ndarray, next_obs: np.ndarray, done: bool, number: int) -> None:
        row = self._added % len(self._data)
        self._data[row, 0], self._data[row, 1], self._numbers[row] = obs[0], next_obs[0], number
        self._added += 1

    def sample(self, count: int) -> Sample:
        rows = np.random.randint(min(self._added, len(self._data)), size=count)
        batch = self._data.take(rows, axis=0)
        return batch[:, 0], batch[:, 1], self._numbers[rows]


def _peer_options() -> Iterator[tuple[str, dict[str, Any]]]:
    from sb3_extra_buffers.compressed import find_buffer_dtypes

    for method in _PEER_METHODS:
        dtypes = find_buffer_dtypes(SHAPE, np.uint8, method)
        yield f"sb3-extra-buffers {method}", {"compression_method": method, "dtypes": dtypes}


def replay_buffers(with_peers: bool) -> dict[str, Callable[[int], Any]]:
    """Constructors that take the capacity."""
    found: dict[str, Callable[[int], Any]] = {
        STOCK: partial(Sb3Replay, ReplayBuffer),
        OURS: partial(Sb3Replay, CompressedReplayBuffer),
        f"{OURS} zstd1": partial(Sb3Replay, CompressedReplayBuffer, compression_method="zstd1"),
        "plain copy": PlainCopy,
    }
    if with_peers and find_spec("sb3_extra_buffers"):
        from sb3_extra_buffers import compressed

        for name, options in _peer_options():
            found[name] = partial(Sb3Replay, compressed.CompressedReplayBuffer, **options)
    if with_peers and find_spec("torchrl"):
        found["TorchRL"] = TorchRlReplay
    if with_peers and find_spec("cpprb"):
        found["cpprb"] = CpprbReplay
    return found


def rollout_buffers(with_peers: bool) -> dict[str, Callable[..., Any]]:
    """Classes with `RolloutBuffer`'s arguments. TorchRL and cpprb have no such buffer."""
    found: dict[str, Callable[..., Any]] = {STOCK: RolloutBuffer, OURS: CompressedRolloutBuffer}
    if with_peers and find_spec("sb3_extra_buffers"):
        from sb3_extra_buffers import compressed

        for name, options in _peer_options():
            found[name] = partial(compressed.CompressedRolloutBuffer, **options)
    return found


def as_handed_over(stacks: np.ndarray, transposed: bool) -> np.ndarray:
    """(..., 4, 84, 84) with the memory order that `VecTransposeImage` leaves, or contiguous."""
    if not transposed:
        return np.ascontiguousarray(stacks)
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(stacks, -3, -1)), -1, -3)
