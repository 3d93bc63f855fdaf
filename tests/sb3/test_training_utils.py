"""`eval_model` and `warm_up`, which fill buffers as an algorithm's own play would."""

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import RescaleAction
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

from puffer_ext.errors import UsageError
from sb3_bridge.training_utils.buffer_warmup import warm_up
from sb3_bridge.training_utils.eval_model import eval_model
from tests.sb3.envs import Chase
from tests.sb3.models import build
from tests.sb3.support import assert_same_rows, replay_pair


def seeded_env(view="vector", n_envs=2, wrap=lambda env: env):
    env = wrap(DummyVecEnv([lambda: Chase(view)] * n_envs))
    env.seed(5)
    return env


@pytest.mark.parametrize("wrap", [lambda env: env, VecMonitor])
def test_the_returns_are_those_of_sb3s_own_evaluation(wrap):
    model = build(DQN, "vector")
    returns, seconds = eval_model(6, seeded_env(n_envs=1, wrap=wrap), model)
    expected, _ = evaluate_policy(
        model, seeded_env(n_envs=1, wrap=VecMonitor), 6, return_episode_rewards=True
    )
    assert (returns, seconds) == (pytest.approx(expected), [])


@pytest.mark.parametrize(("view", "normalize"), [("dict", False), ("vector", True)])
def test_the_buffers_hold_what_the_algorithm_would_have_stored(view, normalize):
    def env():
        return seeded_env(view, wrap=VecNormalize if normalize else VecMonitor)

    greedy = {"exploration_initial_eps": 0, "exploration_final_eps": 0, "learning_starts": 0}
    model = build(DQN, view, env(), buffer_size=200, gradient_steps=0, train_freq=1, **greedy)
    buffers = replay_pair(model.observation_space, 100, 2, "delta")
    _, seconds = eval_model(5, env(), model, buffer=buffers)
    assert len(seconds) == 2 and min(seconds) > 0

    model.set_env(env())
    model.learn(2 * buffers[0].pos)
    for buffer in buffers:
        assert_same_rows(buffer, model.replay_buffer)
        for name in ("actions", "dones", "timeouts", "rewards"):
            np.testing.assert_allclose(getattr(buffer, name), getattr(model.replay_buffer, name))


def test_continuous_actions_are_stored_between_minus_one_and_one():
    env = DummyVecEnv([lambda: RescaleAction(Chase(continuous=True), 10, 20)])
    model = build(SAC, "vector", env)
    eval_model(2, env, model, buffer=model.replay_buffer)
    assert model.replay_buffer.pos > 1
    assert 0 < np.abs(model.replay_buffer.actions).max() <= 1


def test_warm_up_plays_about_as_long_as_fills_the_buffer():
    model = build(DQN, "vector")
    buffer, _ = replay_pair(model.observation_space, 200)
    returns, _ = warm_up(buffer, 1, seeded_env(), model, mean_ep_len=9)
    assert 20 <= len(returns) <= 21
    assert buffer.dones.sum() == len(returns)


def test_bad_arguments_are_named():
    model = build(DQN, "vector")
    buffer, _ = replay_pair(spaces.Discrete(2), n_envs=3)
    with pytest.raises(UsageError, match="mean_ep_len=None"):
        warm_up(buffer, 3, seeded_env(), model)
    with pytest.raises(UsageError, match="a multiple of 3"):
        eval_model(1, seeded_env(), model, buffer=buffer)
