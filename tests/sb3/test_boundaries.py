"""Sharing frames never changes what a row holds, wherever episodes and stacks begin and end."""

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecTransposeImage

from sb3_bridge import (
    CompressedDictReplayBuffer,
    CompressedReplayBuffer,
    with_compression,
)
from sb3_bridge.training_utils.atari import make_env
from tests.sb3.envs import Stamped
from tests.sb3.support import (
    ACTIONS,
    IMAGE,
    MIXED,
    Drift,
    add,
    assert_same_rows,
    assert_same_samples,
    feed,
    play,
    read_all,
    replay_pair,
)


def test_timeouts_keep_the_real_final_observation_and_are_not_done(method):
    env = DummyVecEnv([lambda: Stamped([5])])
    ours, stock = replay_pair(env.observation_space, 32, method=method)
    list(feed((ours, stock), env, 20))
    samples = ours._get_samples(np.array([4, 9, 14, 19]))
    assert samples.next_observations[:, 0, 0, 0].tolist() == [1, 2, 3, 4]
    assert samples.next_observations[:, 1, 0, 0].tolist() == [5, 5, 5, 5]
    assert not samples.dones.any()
    assert_same_rows(ours, stock)


def test_a_break_with_no_done_flag_keeps_each_next_observation(method):
    ours, _ = replay_pair(IMAGE, method=method)
    a, b, c, d = (np.full((1, *IMAGE.shape), value, np.uint8) for value in (1, 2, 3, 4))
    add([ours], a, b)
    add([ours], c, d)
    np.testing.assert_array_equal(read_all(ours, "observations"), np.concatenate([a, c]))
    np.testing.assert_array_equal(read_all(ours, "next_observations"), np.concatenate([b, d]))


@pytest.mark.parametrize("optimize", [False, True])
def test_learning_twice_keeps_each_next_observation(optimize, method):
    settings = {"buffer_size": 32, "train_freq": 1, "seed": 0}
    ours = with_compression(DQN, compression_method=method)(
        "MlpPolicy", Stamped([50]), optimize_memory_usage=optimize, **settings
    )
    ours.learn(7).learn(7)
    stock = DQN("MlpPolicy", Stamped([50]), **settings).learn(7).learn(7)
    assert_same_rows(ours.replay_buffer, stock.replay_buffer)
    assert_same_samples(ours.replay_buffer, stock.replay_buffer)


@pytest.mark.parametrize("order", ["first", "last", "transposed"])
def test_every_live_row_of_stacked_frames_equals_stock_after_every_add(order, method):
    shape = (1, 12, 12) if order == "first" else (12, 12, 1)
    env = DummyVecEnv([lambda: Stamped([1, 2, 3, 9], shape), lambda: Stamped([9, 1, 3, 2], shape)])
    env = VecFrameStack(env, 4, channels_order="first" if order == "first" else "last")
    if order == "transposed":
        env = VecTransposeImage(env)
    ours, stock = replay_pair(env.observation_space, 8, 2, method)
    for _ in feed((ours, stock), env, 30):
        assert_same_rows(ours, stock)


@pytest.mark.slow
def test_real_atari_frames_equal_stock_across_lost_lives_and_a_lap():
    env = make_env("MsPacmanNoFrameskip-v4", 2, DummyVecEnv, seed=0)
    ours, stock = replay_pair(env.observation_space, 250, 2)
    list(feed((ours, stock), env, 300))
    env.close()
    assert stock.dones.any()
    assert_same_rows(ours, stock)
    assert_same_samples(ours, stock)
    assert ours.stats()["ratio"] > 20


def test_sliding_colour_frames_of_noise_cost_about_one_frame_a_step(method):
    steps, frame_bytes = 300, 3 * 84 * 84
    channels = np.random.default_rng(0).integers(0, 256, (3 * steps + 9, 84, 84), np.uint8)
    ours, stock = replay_pair(spaces.Box(0, 255, (9, 84, 84), np.uint8), steps, method=method)
    for start in range(0, 3 * steps, 3):
        add(
            (ours, stock), channels[None, start : start + 9], channels[None, start + 3 : start + 12]
        )
    assert_same_rows(ours, stock)
    assert ours.stats()["held_bytes"] < 1.3 * frame_bytes * steps


def test_optimize_memory_usage_with_timeout_handling_equals_a_plain_buffer(method):
    ours = CompressedReplayBuffer(
        16, IMAGE, ACTIONS, "cpu", 2, optimize_memory_usage=True, compression_method=method
    )
    stock = ReplayBuffer(16, IMAGE, ACTIONS, "cpu", 2)
    play((ours, stock), Drift(IMAGE, 2), 30)
    assert_same_rows(ours, stock)
    assert_same_samples(ours, stock)


def test_optimize_memory_usage_without_timeout_handling_equals_stock_under_that_flag(method):
    flags = {"optimize_memory_usage": True, "handle_timeout_termination": False}
    ours, stock = replay_pair(IMAGE, 8, 2, method, **flags)
    drift = Drift(IMAGE, 2)
    for _ in range(30):
        play((ours, stock), drift, 1)
        assert_same_rows(ours, stock)
        assert_same_samples(ours, stock)


def test_optimize_memory_usage_on_a_dict_equals_a_plain_buffer():
    flags = {"optimize_memory_usage": True, "handle_timeout_termination": False}
    ours = CompressedDictReplayBuffer(8, MIXED, ACTIONS, "cpu", **flags)
    _, stock = replay_pair(MIXED, handle_timeout_termination=False)
    play((ours, stock), Drift(MIXED, 1), 12)
    assert_same_samples(ours, stock)
