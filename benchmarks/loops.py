"""`zeros` and TorchRL's `CompressedStorage` on MsPacman, beside what each stands in for."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import CompressedListStorage, LazyTensorStorage, ReplayBuffer, SliceSampler

import puffer_ext
from benchmarks import datasets
from benchmarks.capture import Play
from benchmarks.contenders import OURS, SHAPE
from benchmarks.measure import Row, Size, Tables, interleaved, resident_growth, seconds, speedup
from puffer_ext.torchrl import CompressedStorage

DENSE = "dense"
_ENVS, _STEPS, _EPOCHS = 8, 128, 4
_EXTEND, _SEQUENCES, _LENGTH = 64, 16, 64

Works = dict[str, Callable[[], object]]  # the first fills the storage


def data_sets(size: Size) -> list[str]:
    return [] if size.quick else [datasets.play_name("MsPacman", size.transitions)]


def _ppo(stacks: np.ndarray, ours: bool) -> Works:
    """float32, as CleanRL keeps it. Each env plays another stretch of the capture."""
    by_step = torch.from_numpy(stacks[: _ENVS * _STEPS]).view(_ENVS, _STEPS, *SHAPE).swapaxes(0, 1)
    lead, step = (_STEPS, _ENVS), torch.empty(_ENVS, *SHAPE)
    obs = puffer_ext.zeros(lead, SHAPE, torch.float32) if ours else torch.zeros(lead + SHAPE)

    def write() -> None:
        for number, batch in enumerate(by_step):
            obs[number] = step.copy_(batch)

    def read() -> None:
        for _ in range(_EPOCHS):
            for rows in torch.randperm(_ENVS * _STEPS).split(256):
                obs.reshape(-1, *SHAPE)[rows]

    return {"write": write, "read": read}


def _rainbow(stacks: np.ndarray, ours: bool) -> Works:
    """next_obs is three steps ahead."""
    size = len(stacks) - 3
    if ours:
        obs, next_obs = puffer_ext.zeros_pair(size, SHAPE, np.uint8)
    else:
        obs, next_obs = np.zeros((2, size, *SHAPE), np.uint8)

    def write() -> None:
        for row in range(size):
            obs[row], next_obs[row] = stacks[row], stacks[row + 3]

    def read() -> None:
        for rows in np.random.randint(size, size=(64, 32)).tolist():
            obs[rows], next_obs[rows]

    return {"write": write, "read": read}


def _torchrl(data: TensorDict, storage_class: Any) -> Works:
    storage = storage_class(len(data))
    buffer = ReplayBuffer(storage=storage)

    def extend() -> None:
        for part in data.split(_EXTEND):
            buffer.extend(part)

    def sample(source: ReplayBuffer, size: int, times: int) -> None:
        for _ in range(times):
            batch = source.sample(size)
        if not torch.equal(batch["next", "pixels"][-1], data["next", "pixels"][batch["step"][-1]]):
            raise AssertionError(f"{storage_class.__name__} changed the observations")

    works: Works = {
        "extend": extend,
        "sample(32)": partial(sample, buffer, 32, 32),
        "sample(256)": partial(sample, buffer, 256, 4),
    }
    if storage_class is not CompressedListStorage:  # which SliceSampler refuses
        slices = ReplayBuffer(storage=storage, sampler=SliceSampler(slice_len=_LENGTH))
        works["sequences"] = partial(sample, slices, _SEQUENCES * _LENGTH, 2)
    return works


def _compare(builders: dict[str, Callable[[], Works]], steps: int, rounds: int) -> list[Row]:
    def filled(name: str) -> Works:
        works = builders[name]()
        next(iter(works.values()))()
        return works

    def one_round(works: Works) -> dict[str, float]:
        return {key: seconds(work) for key, work in works.items()}

    # They stay alive, so that no memory of theirs is freed while another's is measured.
    turns = {name: partial(one_round, filled(name)) for name in builders}
    times = interleaved(turns, rounds)
    return [
        {
            "storage": name,
            "bytes a step": resident_growth(partial(filled, name)) // steps,
            **{
                key: speedup(*([turn[key] for turn in side] for side in (times[DENSE], own)))
                for key in own[0]
            },
        }
        for name, own in times.items()
    ]


def _as_tensordict(play: Play) -> TensorDict:
    obs, next_obs = map(torch.from_numpy, play.stacks())
    following = {"pixels": next_obs, "done": torch.from_numpy(play.dones)[:, None]}
    return TensorDict({"pixels": obs, "step": torch.arange(len(obs)), "next": following}, len(obs))


def run(size: Size) -> Tables:
    if size.quick:
        return {}
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    data = _as_tensordict(datasets.load_play(data_sets(size)[0]))
    stacks, sides = data["pixels"].numpy(), {DENSE: False, OURS: True}
    storages = {
        DENSE: LazyTensorStorage,
        OURS: CompressedStorage,
        "CompressedListStorage": CompressedListStorage,
    }
    compare = partial(_compare, rounds=size.rounds)
    return {
        "A float32 rollout in zeros": compare(
            {name: partial(_ppo, stacks, ours) for name, ours in sides.items()}, _ENVS * _STEPS
        ),
        "A three-step replay in zeros_pair": compare(
            {name: partial(_rainbow, stacks, ours) for name, ours in sides.items()}, len(stacks)
        ),
        "TorchRL": compare(
            {name: partial(_torchrl, data, kind) for name, kind in storages.items()}, len(data)
        ),
    }
