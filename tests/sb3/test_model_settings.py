"""A buffer follows the settings of its model, wrapped or not, or the two are refused."""

import warnings

import pytest
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.dqn import CnnPolicy

from puffer_ext.errors import UsageError
from sb3_bridge import (
    CompressedDictReplayBuffer,
    CompressedNStepReplayBuffer,
    CompressedReplayBuffer,
    CompressedRolloutBuffer,
    with_compression,
)
from tests.sb3.models import assert_same_weights, build
from tests.sb3.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*is ignored because a custom")
EITHER = pytest.mark.parametrize("cls", [DQN, with_compression(DQN)], ids=["plain", "wrapped"])
THREE_STEPS = {"n_steps": 3, "gamma": 0.9}
OURS = {"replay_buffer_class": CompressedReplayBuffer}
ONE_ARRAY = {
    "optimize_memory_usage": True,
    "replay_buffer_kwargs": {"handle_timeout_termination": False},
}
DIVIDING = {"normalize_images": True}


class OwnConstructor(CompressedReplayBuffer):
    def __init__(self, size, observations, actions, device, n_envs, optimize_memory_usage):
        super().__init__(size, observations, actions, device, n_envs)


@EITHER
@pytest.mark.parametrize(
    "settings",
    [
        OURS | {"n_steps": 3},
        OURS | {"replay_buffer_kwargs": {"n_steps": 3}},
        OURS | {"n_steps": 5, "replay_buffer_kwargs": {"n_steps": 3}},
        OURS | {"n_steps": 3, "optimize_memory_usage": True},
        {"replay_buffer_class": OwnConstructor, "n_steps": 3},
        {"replay_buffer_class": CompressedNStepReplayBuffer},
    ],
)
def test_n_steps_and_gamma_reach_a_class_that_is_named(cls, settings):
    ours = build(cls, "vector", gamma=0.9, **settings).learn(64)
    assert_same_weights(ours, build(DQN, "vector", **THREE_STEPS).learn(64))
    ours.save("model")
    loaded = cls.load("model").replay_buffer
    assert (loaded.n_steps, loaded.gamma) == (3, 0.9)


def test_n_steps_reach_a_named_dict_class_and_a_gamma_in_its_kwargs_wins():
    named = {"replay_buffer_class": CompressedDictReplayBuffer, "n_steps": 4}
    buffer = build(SAC, "dict", replay_buffer_kwargs={"gamma": 0.5}, **named).replay_buffer
    assert (buffer.n_steps, buffer.gamma) == (4, 0.5)


def test_a_wrapped_model_does_not_say_that_n_steps_are_ignored():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*n_steps")
        assert build(with_compression(DQN), "vector", **OURS, **THREE_STEPS).n_steps == 3


def test_n_steps_stay_ignored_by_a_class_that_was_written_for_stock():
    settings = THREE_STEPS | {"replay_buffer_class": type("Theirs", (ReplayBuffer,), {})}
    stock, ours = (build(c, "vector", **settings).learn(64) for c in (DQN, with_compression(DQN)))
    assert_same_weights(ours, stock)


@pytest.mark.parametrize("algorithm", [DQN, PPO])
def test_another_buffer_that_a_model_builds_does_not_get_its_n_steps(algorithm):
    class Extra(algorithm):
        def _setup_model(self):
            super()._setup_model()
            self.demos = CompressedReplayBuffer(8, self.observation_space, self.action_space)

    settings = OURS | THREE_STEPS if algorithm is DQN else {}
    assert build(Extra, "vector", **settings).demos.n_steps == 1


@pytest.mark.parametrize("way", ["stock.pkl", "ours.pkl", "ours.safetensors", "assigned"])
@pytest.mark.parametrize("saved_with", [{}, {"n_steps": 2, "gamma": 0.5}], ids=str)
def test_a_loaded_buffer_gives_the_models_n_steps(way, saved_with):
    wrapped = with_compression(DQN)
    filled = {"learning_starts": 99}  # so that the rows do not depend on the returns
    build(DQN, "vector", **THREE_STEPS, **filled).learn(30).save_replay_buffer("three")
    saved = build(DQN if way == "stock.pkl" else wrapped, "vector", **saved_with, **filled).learn(
        30
    )
    stock = build(DQN, "vector", **THREE_STEPS)
    stock.load_replay_buffer("three")
    stock.learn(40)
    ours = build(wrapped, "vector", **THREE_STEPS)
    if way == "assigned":
        ours.replay_buffer = saved.replay_buffer
    else:
        saved.save_replay_buffer(way)
        ours.load_replay_buffer(way)
    ours.learn(40)
    if way == "assigned" and saved_with:  # the user chose that very buffer, with its returns
        assert (ours.replay_buffer.n_steps, ours.replay_buffer.gamma) == (2, 0.5)
    else:
        assert_same_weights(ours, stock)


def test_a_model_of_single_steps_drops_the_n_steps_of_a_loaded_buffer():
    for name, settings in (("one", {}), ("three", THREE_STEPS)):
        build(DQN, "vector", learning_starts=99, **settings).learn(30).save_replay_buffer(name)

    def continued(cls, name):
        model = build(cls, "vector")
        model.load_replay_buffer(name)
        return model.learn(40)

    assert_same_weights(continued(with_compression(DQN), "three"), continued(DQN, "one"))


def test_a_buffer_that_cannot_give_n_steps_is_refused():
    build(DQN, "vector", **ONE_ARRAY).learn(8).save_replay_buffer("one")
    model = build(with_compression(DQN), "vector", **THREE_STEPS)
    own = model.replay_buffer
    with pytest.raises(UsageError, match=r"n_steps=3.*optimize_memory_usage"):
        model.load_replay_buffer("one")
    assert model.replay_buffer is own


def test_a_buffer_of_integers_is_refused_for_floats():
    model = build(with_compression(DQN), "vector")
    whole_numbers = spaces.Box(0, 1, model.observation_space.shape, "uint8")
    CompressedReplayBuffer(8, whole_numbers, model.action_space, n_envs=2).save("buffer")
    with pytest.raises(UsageError, match=r"uint8.*float32"):
        model.load_replay_buffer("buffer")


@EITHER
@pytest.mark.filterwarnings("ignore:The last trajectory")
@pytest.mark.parametrize("one_array", [False, True])
def test_a_second_learn_marks_a_step_done_only_where_stocks_layout_needs_it(cls, one_array):
    stock = build(DQN, "vector", **ONE_ARRAY if one_array else {}).learn(8).learn(24)
    settings = ONE_ARRAY if one_array else {"optimize_memory_usage": True}
    ours = build(cls, "vector", **OURS, **settings).learn(8).learn(24)
    assert_same(ours.replay_buffer.dones, stock.replay_buffer.dones)
    assert_same_weights(ours, stock)


@pytest.mark.parametrize(
    ("cls", "view", "settings"),
    [
        (with_compression(DQN, **DIVIDING), "image", {}),
        (with_compression(SAC, **DIVIDING), "dict", {}),
        (with_compression(RecurrentPPO, **DIVIDING), "image", {}),
        (DQN, "image", OURS | {"replay_buffer_kwargs": DIVIDING}),
        (
            PPO,
            "image",
            {"rollout_buffer_class": CompressedRolloutBuffer, "rollout_buffer_kwargs": DIVIDING},
        ),
    ],
)
def test_dividing_images_twice_is_refused_at_once(cls, view, settings):
    with pytest.raises(UsageError, match="Leave normalize_images out"):
        build(cls, view, **settings)


@EITHER
def test_a_policy_class_that_does_not_divide_is_taken(cls):
    class Undivided(CnnPolicy):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, normalize_images=False, **kwargs)

    env = build(DQN, "image").env
    small = {"buffer_size": 8, "learning_starts": 4, "batch_size": 2}
    assert cls(Undivided, env, **small, **OURS, replay_buffer_kwargs=DIVIDING).learn(16)._n_updates


@EITHER
def test_what_was_saved_dividing_twice_opens_and_trains_only_once_cured(cls):
    model = build(cls, "image", **OURS).learn(8)
    model.replay_buffer_kwargs |= DIVIDING
    model.replay_buffer.options.update(DIVIDING)
    model.save("model")
    model.save_replay_buffer("buffer")

    loaded = cls.load("model", model.env)
    assert_same(loaded.policy.state_dict(), model.policy.state_dict())
    with pytest.raises(UsageError, match=r"with_compression\(DQN, normalize_images=False\)"):
        loaded.learn(32)
    fresh = build(cls, "image")
    with pytest.raises(UsageError, match="Leave normalize_images out"):
        fresh.load_replay_buffer("buffer")
        fresh.learn(32)
    assert loaded._n_updates == fresh._n_updates == 0

    cured = with_compression(DQN, normalize_images=False).load("model", model.env)
    cured.load_replay_buffer("buffer")
    assert cured.learn(32).replay_buffer.sample(4).observations.max() == 255
