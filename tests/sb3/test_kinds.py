"""Kinds of observation that take other ways through a buffer than Atari's do."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, PPO

from sb3_bridge import CompressedDictReplayBuffer, CompressedRolloutBuffer, with_compression
from tests.core.reference import scrolling, state_of
from tests.sb3.envs import SIDE
from tests.sb3.support import (
    ACTIONS,
    Drift,
    add,
    assert_same_rows,
    assert_same_samples,
    play,
    replay_pair,
)


class Flight(gymnasium.Env):
    """The ground scrolls past, at a speed that the action sets."""

    observation_space = spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)
    action_space = spaces.Discrete(2)
    views = np.moveaxis(scrolling(0, 60, (3, SIDE, SIDE))[:, 0], 1, -1)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return self.views[0].copy(), {}

    def step(self, action):
        self.place += 1 + action
        return self.views[self.place].copy(), float(action), self.place > 56, False, {}


@pytest.mark.parametrize("method", ["auto", "zstd1"])
@pytest.mark.parametrize(
    ("algorithm", "buffer", "settings"),
    [
        (DQN, "replay_buffer", {"buffer_size": 100, "learning_starts": 90, "train_freq": 8}),
        (PPO, "rollout_buffer", {"n_steps": 64, "batch_size": 64, "n_epochs": 1}),
    ],
)
def test_training_on_scrolling_pixels_gives_stocks_weights(algorithm, buffer, settings, method):
    ours, stock = (
        build("CnnPolicy", Flight(), seed=0, device="cpu", **settings).learn(128)
        for build in (with_compression(algorithm, compression_method=method), algorithm)
    )
    assert all(map(torch.equal, ours.policy.parameters(), stock.policy.parameters()))
    meta, _ = state_of(getattr(ours, buffer).observations.store)
    (part,) = meta["parts"]
    assert "pixels" in part["codecs"]


def test_scaled_images_and_wide_integers_take_what_their_bytes_would(tmp_path):
    frames = scrolling(0, 201, (3, SIDE, SIDE))
    forms = {
        "plain": frames,
        "scaled": frames / np.float32(127.5) - np.float32(1),
        "wide": frames.astype(np.int64),
    }
    parts = {key: spaces.Box(x.min(), 255, frames.shape[2:], x.dtype) for key, x in forms.items()}
    ours, stock = replay_pair(spaces.Dict(parts), 200, 1)
    rollouts = {key: CompressedRolloutBuffer(200, parts[key], ACTIONS, "cpu") for key in forms}
    for step in range(200):
        obs, next_obs = ({key: x[at] for key, x in forms.items()} for at in (step, step + 1))
        add([ours, stock], obs, next_obs)
        for key, rollout in rollouts.items():
            rollout.add(obs[key], *np.zeros((3, 1)), *torch.zeros(2, 1))
    ours.save(tmp_path / "buffer.safetensors")
    loaded = CompressedDictReplayBuffer.load(tmp_path / "buffer.safetensors", device="cpu")
    by_key = {key: rollout.observations for key, rollout in rollouts.items()}
    for arrays in (ours.observations, loaded.observations, by_key):
        held = [array.stats()["held_bytes"] for array in arrays.values()]
        assert max(held) < 1.15 * min(held)
        assert all(np.array_equal(arrays[key], forms[key][:200]) for key in forms)
    assert_same_samples(loaded, stock)


def test_a_dict_of_many_small_keys_equals_stock():
    space = spaces.Dict({f"k{n}": spaces.Box(0, 99, (12,), np.int32) for n in range(160)})
    buffers = replay_pair(space, 30, 2)
    play(buffers, Drift(space, 2), 50)
    assert_same_rows(*buffers)
    assert_same_samples(*buffers)


def test_a_caller_may_reuse_its_arrays_after_add():
    space, random = spaces.Box(-9, 9, (17,), np.float64), np.random.default_rng(0)
    buffers, obs, next_obs = replay_pair(space, 500), *np.zeros((2, 1, 17))
    for _ in range(700):
        obs[:], next_obs[:] = next_obs, random.normal(size=17)
        add(buffers, obs, next_obs)
    assert_same_rows(*buffers)
