"""Rollout buffers, sb3-contrib's too, give the minibatches that stock gives."""

import copy
import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib.common.recurrent.type_aliases import RNNStates

from sb3_bridge import CompressedDictRolloutBuffer, CompressedRolloutBuffer, contrib
from tests.sb3.support import ACTIONS, IMAGE, MIXED, Drift, assert_same, seeded

STEPS, HIDDEN = 19, 2
CLASSES = [
    CompressedRolloutBuffer,
    CompressedDictRolloutBuffer,
    *(getattr(contrib, name) for name in contrib.__all__),
]


def rollout_pair(cls, space, n_envs, **options):
    hidden = [(STEPS, 1, n_envs, HIDDEN)] if "Recurrent" in cls.__name__ else []
    arguments = (STEPS, space, ACTIONS, *hidden, "cpu", 0.9, 0.95, n_envs)
    return cls(*arguments, **options), cls.stock_class(*arguments)


def collect(buffers, drift):
    """Reset each buffer, and fill it with the same rollout."""
    rng, n_envs = drift.rng, drift.n_envs

    def tensor(*shape):
        return torch.as_tensor(rng.random(shape, np.float32))

    for buffer in buffers:
        buffer.reset()
    for _ in range(buffers[0].buffer_size):
        starts = rng.random(n_envs) < 0.2
        obs = drift.jump() if starts.all() else drift.step()
        step = (rng.integers(3, size=n_envs), rng.random(n_envs), starts, *tensor(2, n_envs))
        extras = {}
        if "Maskable" in type(buffers[0]).__name__:
            extras["action_masks"] = rng.random((n_envs, 3)) < 0.7
        if "Recurrent" in type(buffers[0]).__name__:
            extras["lstm_states"] = RNNStates(*tensor(2, 2, 1, n_envs, HIDDEN))
        for buffer in buffers:
            buffer.add(obs, *step, **extras)
    for buffer in buffers:
        buffer.compute_returns_and_advantage(torch.ones(n_envs), np.zeros(n_envs, bool))


def assert_same_minibatches(ours, stock):
    for size in (7, None):
        assert_same(*(seeded(lambda b=buffer, n=size: list(b.get(n))) for buffer in (ours, stock)))


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.__name__)
def test_minibatches_equal_stock_in_rollout_after_rollout(cls, n_envs, method):
    space = MIXED if "Dict" in cls.__name__ else IMAGE
    ours, stock = rollout_pair(cls, space, n_envs, compression_method=method)
    assert isinstance(ours, type(stock))
    drift = Drift(space, n_envs)
    for _ in range(2):
        collect((ours, stock), drift)
        assert_same_minibatches(ours, stock)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(500),
        spaces.MultiDiscrete([5, 400]),
        spaces.MultiBinary(70),
        spaces.Box(-1, 1, (9,), np.float64),
        spaces.Box(-1, 1, (), np.float32),
    ],
    ids=str,
)
def test_other_spaces_equal_stock(space, method):
    ours, stock = rollout_pair(CompressedRolloutBuffer, space, 4, compression_method=method)
    collect((ours, stock), Drift(space, 4))
    assert_same_minibatches(ours, stock)


def test_a_new_buffer_size_takes_effect_at_reset_as_in_stock(method):
    ours, stock = rollout_pair(CompressedRolloutBuffer, IMAGE, 2, compression_method=method)
    ours.buffer_size = stock.buffer_size = 2 * STEPS
    collect((ours, stock), Drift(IMAGE, 2))
    assert_same_minibatches(ours, stock)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("cls", CLASSES)
def test_a_copy_is_independent(cls, duplicate):
    space = MIXED if "Dict" in cls.__name__ else IMAGE
    ours, stock = rollout_pair(cls, space, 2, compression_method="delta")
    drift = Drift(space, 2)
    collect((ours, stock), drift)
    ours = duplicate(ours)  # before `get` has flattened it, and below after
    assert_same_minibatches(ours, stock)
    twin = duplicate(ours)
    collect([ours], drift)
    assert_same_minibatches(twin, stock)
    collect((twin, stock), drift)
    assert_same_minibatches(twin, stock)


def test_stacked_frames_are_shared():
    steps, frame = 256, 84 * 84
    frames = np.random.default_rng(0).integers(0, 256, (steps + 3, 84, 84), np.uint8)
    ours = CompressedRolloutBuffer(steps, spaces.Box(0, 255, (4, 84, 84), np.uint8), ACTIONS)
    rest = (np.zeros(1), np.zeros(1), np.zeros(1), torch.zeros(1), torch.zeros(1))
    for step in range(steps):
        ours.add(frames[step : step + 4], *rest)
    assert ours.stats()["raw_bytes"] == 4 * frame * steps * ours.observations.itemsize
    assert ours.stats()["held_bytes"] < 1.4 * frame * steps
