"""Mistakes are refused by name, before anything is written."""

import re

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import ARS
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv

from puffer_ext.errors import UsageError
from sb3_bridge import (
    CompressedDictReplayBuffer,
    CompressedDictRolloutBuffer,
    CompressedHerReplayBuffer,
    CompressedReplayBuffer,
    CompressedRolloutBuffer,
    CompressionStatsCallback,
    with_compression,
)
from sb3_bridge.compressed import CompressedArray
from tests.sb3.envs import Chase
from tests.sb3.support import (
    ACTIONS,
    IMAGE,
    MIXED,
    Drift,
    add,
    assert_same_rows,
    feed,
    play,
    replay_pair,
)

WRONG_SHAPES = [(4, 12, 12), (1, 4, 12, 12), (3, 4, 12, 12), (2, 12, 12, 4), (2, 576), ()]


def naming(*parts):
    return ".*".join(re.escape(str(part)) for part in parts)


@pytest.mark.parametrize("shape", WRONG_SHAPES, ids=str)
@pytest.mark.parametrize("name", ["obs", "next_obs"])
def test_a_replay_buffer_refuses_a_wrong_shape_and_is_unchanged(name, shape):
    ours, stock = replay_pair(IMAGE, 4, 2, "delta")
    drift = Drift(IMAGE, 2)
    play((ours, stock), drift, 6)
    step = {"obs": drift.jump(), "next_obs": drift.jump(), name: np.zeros(shape, np.uint8)}
    with pytest.raises(ValueError, match="^" + naming(name, shape, (2, 4, 12, 12))):
        add([ours], **step)
    assert_same_rows(ours, stock)


@pytest.mark.parametrize("shape", WRONG_SHAPES, ids=str)
def test_a_rollout_buffer_refuses_a_wrong_shape(shape):
    ours = CompressedRolloutBuffer(4, IMAGE, ACTIONS, n_envs=2)
    with pytest.raises(ValueError, match=naming(shape, (2, 4, 12, 12))):
        ours.add(np.zeros(shape), *np.zeros((3, 2)), *torch.zeros(2, 2))
    assert ours.pos == 0


def test_a_wrong_or_missing_key_is_named_and_no_other_key_is_written():
    ours, stock = replay_pair(MIXED, 4, 2, "delta")
    drift = Drift(MIXED, 2)
    play((ours, stock), drift, 6)
    good = drift.jump()
    with pytest.raises(ValueError, match=naming("next_obs['vector']", (20,), (2, 20))):
        add([ours], good, good | {"vector": np.zeros(20)})
    with pytest.raises(ValueError, match=naming("next_obs", "'vector'", "got ['image']")):
        add([ours], good, {"image": good["image"]})
    with pytest.raises(ValueError, match=naming("obs must be a dict", "ndarray")):
        add([ours], good["image"], good)
    assert_same_rows(ours, stock)


def test_hindsight_replay_keeps_its_episodes_when_it_refuses_a_step():
    env = DummyVecEnv([lambda: BitFlippingEnv(4, max_steps=2)])
    ours = CompressedHerReplayBuffer(8, env.observation_space, env.action_space, env)
    list(feed([ours], env, 8))
    lengths = ours.ep_length.copy()
    assert lengths[ours.pos].all()
    with pytest.raises(ValueError, match="shape"):
        add([ours], env.reset(), env.reset() | {"observation": np.zeros((1, 5))})
    np.testing.assert_array_equal(ours.ep_length, lengths)


@pytest.mark.parametrize("space", [IMAGE, spaces.Discrete(9), spaces.MultiDiscrete([5, 400])])
def test_the_batch_axis_is_optional_with_one_env(space, method):
    ours, stock = replay_pair(space, method=method)
    drift = Drift(space, 1)
    add((ours, stock), drift.jump()[0], drift.jump()[0])
    add((ours, stock), drift.jump(), drift.jump()[0])
    assert_same_rows(ours, stock)


def test_steps_from_another_number_of_envs_name_both_counts():
    ours, _ = replay_pair(IMAGE, n_envs=1)
    obs = Drift(IMAGE, 2).now
    with pytest.raises(ValueError, match=naming("its 1 env(s)", "from 2 env(s)")):
        add([ours], obs, obs)


@pytest.mark.parametrize(
    ("cls", "space", "kwargs", "message"),
    [
        (CompressedReplayBuffer, MIXED, {}, "with 'Dict' in its name"),
        (CompressedRolloutBuffer, MIXED, {}, "with 'Dict' in its name"),
        (CompressedDictReplayBuffer, IMAGE, {}, "without 'Dict' in its name"),
        (CompressedDictRolloutBuffer, IMAGE, {}, "without 'Dict' in its name"),
        (CompressedDictReplayBuffer, spaces.Dict(inner=MIXED), {}, "'inner' is itself a Dict"),
        (CompressedReplayBuffer, IMAGE, {"compression_method": "zsdt"}, "zsdt"),
        (CompressedRolloutBuffer, IMAGE, {"decode": "gpu"}, "gpu"),
        (CompressedReplayBuffer, IMAGE, {"output_dtype": "half"}, "'half'"),
        (CompressedReplayBuffer, IMAGE, {"n_steps": 0}, "n_steps=0"),
        (CompressedHerReplayBuffer, MIXED, {"env": None, "n_steps": 3}, "n_steps=3"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_construction(cls, space, kwargs, message):
    with pytest.raises(UsageError, match=message):
        cls(8, space, ACTIONS, **kwargs)


def test_with_compression_refuses_what_it_cannot_compress():
    with pytest.raises(UsageError, match="ARS has no replay or rollout buffer"):
        with_compression(ARS)
    with pytest.raises(UsageError, match="takes an algorithm class"):
        with_compression("PPO")
    with pytest.raises(UsageError, match="Did you mean 'compression_method'"):
        with_compression(PPO, compression="zstd1")


def test_the_callback_refuses_a_stock_buffer():
    with pytest.raises(UsageError, match=naming("RolloutBuffer", "with_compression(PPO)")):
        PPO("MlpPolicy", Chase(), device="cpu").learn(1, CompressionStatsCallback())


def test_a_folder_is_pointed_out(tmp_path):
    model = with_compression(DQN)("MlpPolicy", "CartPole-v1", buffer_size=9).learn(4)
    for load in (model.load_replay_buffer, CompressedReplayBuffer.load):
        with pytest.raises(UsageError, match="from_recording"):
            load(tmp_path)


def test_a_saved_buffer_is_found_at_home_and_takes_no_level_without_a_method(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    model = with_compression(DQN)("MlpPolicy", "CartPole-v1", buffer_size=9).learn(4)
    model.replay_buffer.save("~/buffer")
    model.load_replay_buffer("~/buffer")
    assert model.replay_buffer.size() == 4
    with pytest.raises(UsageError, match="compression_method='zstd9'"):
        CompressedReplayBuffer.load("~/buffer", compression_kwargs={"compresslevel": 9})
    with pytest.raises(UsageError, match="n_envs=None"):
        CompressedReplayBuffer.from_recording(tmp_path, n_envs=None)


def test_an_unwritten_item_is_not_stored_as_nan():
    items = CompressedArray(4, "f4", (1,))
    with pytest.raises(UsageError, match="unwritten"):
        items[1] = items[0]
