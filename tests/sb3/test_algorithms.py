"""Every algorithm learns the same weights with compression as without."""

import warnings

import pytest
import torch
from gymnasium import ObservationWrapper, spaces
from sb3_contrib import QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from puffer_ext.errors import UsageError
from sb3_bridge import (
    CompressedDictReplayBuffer,
    CompressedHerReplayBuffer,
    CompressedReplayBuffer,
    CompressedRolloutBuffer,
    versions,
    with_compression,
)
from sb3_bridge.versions import NStepReplayBuffer
from tests.sb3.envs import Chase
from tests.sb3.models import assert_same_weights, buffer_of, build, stock_and_compressed
from tests.sb3.support import ACTIONS, IMAGE, assert_same

ALGORITHMS = [PPO, A2C, TRPO, MaskablePPO, RecurrentPPO, DQN, QRDQN, SAC, TD3, DDPG, TQC]


@pytest.mark.parametrize("view", ["vector", pytest.param("dict", marks=pytest.mark.slow)])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_final_weights_equal_stock(algorithm, view):
    method = "delta" if view == "vector" else "zstd1"
    stock, ours = stock_and_compressed(algorithm, view, method=method)
    assert isinstance(ours, algorithm)
    assert type(buffer_of(ours)).stock_class is type(buffer_of(stock))
    assert buffer_of(ours).options["compression_method"] == method
    assert_same_weights(ours, stock)


def test_the_comparison_notices_a_change_in_what_the_buffer_gives():
    stock = build(PPO, "image").learn(64)
    changed = build(with_compression(PPO), "image")
    changed.rollout_buffer.to_torch = lambda array: torch.tensor(array // 2)
    changed.learn(64)
    with pytest.raises(AssertionError):
        assert_same_weights(changed, stock)


def test_other_subclasses_of_the_stock_algorithms_work_too():
    stock, ours = stock_and_compressed(CrossQ, "vector")
    assert_same_weights(ours, stock)


@pytest.mark.parametrize("algorithm", [DQN, PPO])
def test_images_with_the_default_method(algorithm):
    stock, ours = stock_and_compressed(algorithm, "image", method="auto")
    assert_same_weights(ours, stock)


@pytest.mark.parametrize("algorithm", [DQN, QRDQN, SAC, TD3, TQC])
def test_n_steps_reach_the_buffer_with_no_warning(algorithm):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*n_steps")
        stock, ours = stock_and_compressed(algorithm, "vector", n_steps=3, gamma=0.9)
    assert isinstance(ours.replay_buffer, NStepReplayBuffer)
    assert ours.n_steps == 3
    assert_same_weights(ours, stock)


def test_multi_step_returns_are_refused_by_name_where_sb3_lacks_them(monkeypatch):
    monkeypatch.setattr(versions, "HAS_N_STEPS", False)
    with pytest.raises(UsageError, match=r"n_steps=3.*Stable-Baselines3 2\.7"):
        CompressedReplayBuffer(8, IMAGE, ACTIONS, n_steps=3)


def test_n_steps_on_a_dict_learn_what_stock_learns_on_its_only_key():
    class OneKey(ObservationWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.observation_space = spaces.Dict(only=env.observation_space)

        def observation(self, obs):
            return {"only": obs}

    stock = build(SAC, "vector", n_steps=3).learn(64)
    env = DummyVecEnv([lambda: OneKey(Chase(continuous=True))] * 2)
    ours = build(with_compression(SAC, compression_method="delta"), "dict", env, n_steps=3)
    assert type(ours.replay_buffer) is CompressedDictReplayBuffer
    assert_same_weights(ours.learn(64), stock)


@pytest.mark.parametrize("algorithm", [DQN, SAC])
def test_hindsight_replay(algorithm):
    def env():
        return DummyVecEnv([lambda: BitFlippingEnv(4, algorithm is SAC, max_steps=4)] * 2)

    her = {"replay_buffer_class": HerReplayBuffer, "replay_buffer_kwargs": {"n_sampled_goal": 2}}
    stock, ours = stock_and_compressed(algorithm, "dict", env, **her)
    assert type(ours.replay_buffer) is CompressedHerReplayBuffer
    assert her["replay_buffer_kwargs"] == {"n_sampled_goal": 2}
    assert_same_weights(ours, stock)


def test_ppo_on_images_under_vec_normalize():
    def env():
        return VecNormalize(DummyVecEnv([lambda: Chase("image")] * 2))

    stock, ours = stock_and_compressed(PPO, "vector", env)
    assert ours.observation_space.dtype == "float32"
    assert_same_weights(ours, stock)


def test_the_one_array_layout_of_stock():
    flags = {"replay_buffer_kwargs": {"handle_timeout_termination": False}}
    stock, ours = stock_and_compressed(DQN, "vector", optimize_memory_usage=True, **flags)
    assert ours.optimize_memory_usage
    assert_same_weights(ours, stock)


@pytest.mark.parametrize(
    ("algorithm", "kind", "cls"),
    [(DQN, "replay", CompressedReplayBuffer), (PPO, "rollout", CompressedRolloutBuffer)],
)
def test_passing_the_buffer_class_by_hand(algorithm, kind, cls):
    chosen = {
        f"{kind}_buffer_class": cls,
        f"{kind}_buffer_kwargs": {"compression_method": "zstd-3"},
    }
    ours = build(algorithm, "vector", **chosen).learn(64)
    assert_same_weights(ours, build(algorithm, "vector").learn(64))


@pytest.mark.parametrize(
    ("algorithm", "name"),
    [
        (DQN, "replay_buffer_kwargs"),
        (PPO, "rollout_buffer_kwargs"),
        (RecurrentPPO, "rollout_buffer_kwargs"),
    ],
)
def test_buffer_kwargs_choose_the_method_unless_the_wrapper_does(algorithm, name):
    kwargs = {"compression_method": "zstd", "compression_kwargs": {"compresslevel": 19}}
    plain = build(with_compression(algorithm), "vector", **{name: kwargs})
    assert buffer_of(plain).options["compression_method"] == "zstd19"
    with pytest.raises(UsageError, match="decode is 'gpu'"):
        with_compression(algorithm, decode="gpu")
    twice = with_compression(with_compression(algorithm, compression_method="gzip1"), decode="host")
    options = buffer_of(build(twice, "vector", **{name: kwargs})).options
    assert (options["compression_method"], options["decode"]) == ("gzip1", "host")
    assert_same(kwargs, {"compression_method": "zstd", "compression_kwargs": {"compresslevel": 19}})


def test_a_subclass_of_a_compressed_buffer_is_used_as_it_is():
    class Mine(CompressedReplayBuffer):
        pass

    model = build(with_compression(DQN), "vector", replay_buffer_class=Mine)
    assert type(model.replay_buffer) is Mine


def test_the_stock_algorithm_is_left_alone():
    build(with_compression(DQN), "vector")
    assert type(build(DQN, "vector").replay_buffer) is ReplayBuffer
