"""Replay buffers give what stock gives: bytes, dtypes, shapes and use of the random generator."""

import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.type_aliases import DictReplayBufferSamples
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from stable_baselines3.her import HerReplayBuffer

from puffer_ext.store import HostStore
from sb3_bridge import (
    CompressedDictReplayBuffer,
    CompressedHerReplayBuffer,
    CompressedNStepReplayBuffer,
    CompressedReplayBuffer,
)
from sb3_bridge.versions import NStepReplayBuffer
from tests.sb3.envs import Chase
from tests.sb3.support import (
    ACTIONS,
    IMAGE,
    MIXED,
    Drift,
    add,
    assert_same,
    assert_same_rows,
    assert_same_samples,
    feed,
    play,
    replay_pair,
    seeded,
)

SPACES = {
    "image": IMAGE,
    "odd size": spaces.Box(0, 255, (3, 7, 11), np.uint8),
    "float16": spaces.Box(-1, 1, (50,), np.float16),
    "float32": spaces.Box(-1, 1, (4,), np.float32),
    "float64": spaces.Box(-1, 1, (5, 5), np.float64),
    "int16": spaces.Box(-999, 999, (70,), np.int16),
    "bool": spaces.Box(0, 1, (9, 9), bool),
    "discrete": spaces.Discrete(500),
    "multi-discrete": spaces.MultiDiscrete([5, 400]),
    "multi-binary": spaces.MultiBinary([8, 9]),
    "dict": MIXED,
}


@pytest.mark.parametrize("n_envs", [1, 4])
@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_samples_equal_stock_through_wrap_around(space, n_envs, method):
    ours, stock = replay_pair(space, 21, n_envs, method)
    assert isinstance(ours, type(stock))
    assert (ours.observation_space, ours.obs_shape) == (space, stock.obs_shape)
    drift = Drift(space, n_envs)
    for steps in (1, 19, 1, 1, 30):
        play((ours, stock), drift, steps)
        assert_same_rows(ours, stock)
        assert_same_samples(ours, stock)


def test_auto_compresses_a_larger_buffer_and_equals_stock():
    ours, stock = replay_pair(IMAGE, 500, 2)
    play((ours, stock), Drift(IMAGE, 2), 700)
    assert_same_rows(ours, stock)
    assert_same_samples(ours, stock)
    assert ours.stats()["raw_bytes"] == stock.observations.nbytes + stock.next_observations.nbytes
    assert ours.stats()["ratio"] > 2


@pytest.mark.parametrize("dtypes", [None, {"elem_type": np.uint8, "runs_type": np.uint16}])
@pytest.mark.parametrize(
    "values",
    [[0.5, -1.2, 3.7, 300], [np.nan, np.inf, -np.inf, -np.nan], [0.0, -0.0, -0.0, 1]],
    ids=["fractions", "not finite", "signed zeros"],
)
def test_floats_keep_their_bits(values, dtypes, method):
    space = spaces.Box(-np.inf, np.inf, (4,), np.float32)
    ours = CompressedReplayBuffer(4, space, ACTIONS, dtypes=dtypes, compression_method=method)
    obs = np.array([values], np.float32)
    add([ours], obs, -obs)
    samples = ours.sample(1)
    assert samples.observations.cpu().numpy().tobytes() == obs.tobytes()
    assert samples.next_observations.cpu().numpy().tobytes() == (-obs).tobytes()


def test_large_integers_keep_their_values(method):
    ours, stock = replay_pair(MIXED, 4, 4, method)
    obs = Drift(MIXED, 4).now | {"count": np.full((4, 1), 675035027), "place": np.full(4, 411)}
    add((ours, stock), obs, obs)
    assert_same_samples(ours, stock)
    sampled = ours.sample(1).observations
    assert (sampled["count"].item(), sampled["place"].item()) == (675035027, 411)


@pytest.mark.parametrize("name", ["rle", "rle-jit", "rle-old"])
def test_runs_longer_than_16_bits_survive(name):
    ours, stock = replay_pair(spaces.Box(0, 255, (256, 256), np.uint8), 40, method=name)
    for step in range(40):
        frame = np.full((1, 256, 256), 7 + step // 10, np.uint8)
        add((ours, stock), frame, frame)
    assert_same_rows(ours, stock)


def test_writes_are_cast_to_the_dtype_of_the_space_as_in_stock(method):
    ours, stock = replay_pair(SPACES["float16"], method=method)
    obs = np.linspace(-1, 1, 50)[None]
    add((ours, stock), obs, obs[:, ::-1].tolist())
    assert_same_rows(ours, stock)


@pytest.mark.parametrize("view", ["image", "dict"])
def test_sampling_under_vec_normalize_equals_stock(view, method):
    games = DummyVecEnv([lambda: Chase(view)] * 2)
    ours, stock = replay_pair(games.observation_space, 16, 2, method)
    list(feed((ours, stock), games, 20))
    env = VecNormalize(games, norm_obs_keys=["image", "vector"] if view == "dict" else None)
    list(feed((), env, 5))
    assert_same_samples(ours, stock, env=env)


@pytest.mark.parametrize("cls", [CompressedReplayBuffer, CompressedNStepReplayBuffer])
@pytest.mark.parametrize("n_envs", [1, 3])
def test_n_step_returns_equal_stock(cls, n_envs, method):
    arguments = (8 * n_envs, IMAGE, ACTIONS, "cpu", n_envs)
    ours = cls(*arguments, n_steps=3, gamma=0.9, compression_method=method)
    stock = NStepReplayBuffer(*arguments, n_steps=3, gamma=0.9)
    drift = Drift(IMAGE, n_envs)
    for _ in range(11):
        play((ours, stock), drift, 1)
        assert_same_samples(ours, stock)


def test_the_n_step_class_has_the_defaults_of_stock():
    ours, stock = (
        CompressedNStepReplayBuffer(8, IMAGE, ACTIONS),
        NStepReplayBuffer(8, IMAGE, ACTIONS),
    )
    assert isinstance(ours, NStepReplayBuffer)
    assert (ours.n_steps, ours.gamma) == (stock.n_steps, stock.gamma)


def test_n_step_returns_on_a_dict_equal_stock_on_each_key(method):
    settings = {"device": "cpu", "n_envs": 2, "n_steps": 3, "gamma": 0.9}
    ours = CompressedDictReplayBuffer(16, MIXED, ACTIONS, compression_method=method, **settings)
    play([ours], Drift(MIXED, 2), 11)
    samples, _ = seeded(lambda: ours.sample(64))
    assert isinstance(samples, DictReplayBufferSamples)

    class OneKey(NStepReplayBuffer):
        def add(self, obs, next_obs, *rest):
            super().add(obs[self.key], next_obs[self.key], *rest)

    for key, part in MIXED.items():
        stock = OneKey(16, part, ACTIONS, **settings)
        stock.key = key
        play([stock], Drift(MIXED, 2), 11)
        one_key = samples._replace(
            observations=samples.observations[key], next_observations=samples.next_observations[key]
        )
        assert_same(tuple(one_key), tuple(seeded(lambda stock=stock: stock.sample(64))[0]))


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_hindsight_replay_equals_stock_before_and_after_pickling(strategy, method):
    class Bits(BitFlippingEnv):
        def compute_reward(self, achieved, desired, info):  # Its own fails on an empty batch.
            return -(achieved != desired).any(axis=-1).astype(np.float32)

    env = DummyVecEnv([lambda: Bits(6, max_steps=6)] * 2)
    arguments = (100, env.observation_space, env.action_space, env, "cpu", 2)
    ours = CompressedHerReplayBuffer(
        *arguments, goal_selection_strategy=strategy, compression_method=method
    )
    stock = HerReplayBuffer(*arguments, goal_selection_strategy=strategy)
    list(feed((ours, stock), env, 250))
    assert_same_samples(ours, stock)
    assert_same_samples(ours, stock, batch_size=1)  # No relabelled samples: an empty read.

    ours, stock = pickle.loads(pickle.dumps((ours, stock)))
    for buffer in (ours, stock):
        buffer.set_env(env)
    list(feed((ours, stock), env, 20))
    assert_same_samples(ours, stock)


@pytest.mark.parametrize("method", ["delta", "none"])
def test_batches_go_from_the_store_to_the_caller_with_no_second_copy(method, monkeypatch):
    read, batches = HostStore.read, []

    def noting_read(*args, **kwargs):
        batches.append(read(*args, **kwargs))
        return batches[-1]

    ours, _ = replay_pair(IMAGE, method=method)
    play([ours], Drift(IMAGE, 1), 5)
    monkeypatch.setattr(HostStore, "read", noting_read)
    samples = ours.sample(4)
    for tensor in (samples.observations, samples.next_observations):
        assert any(np.shares_memory(tensor.numpy(), batch) for batch in batches)


def test_batches_are_aligned_as_stock_aligns_them(method):
    # BLAS may add in another order, and so round differently, at another alignment.
    ours, _ = replay_pair(SPACES["float32"], method=method)
    play([ours], Drift(SPACES["float32"], 1), 5)
    kept = [ours.sample(size) for size in range(1, 20)]
    assert {samples.observations.data_ptr() % 64 for samples in kept} == {0}


def test_a_batch_belongs_to_the_caller(method):
    ours, stock = replay_pair(IMAGE, method=method)
    drift = Drift(IMAGE, 1)
    play((ours, stock), drift, 5)
    kept, expected = seeded(lambda: ours.sample(4)), seeded(lambda: stock.sample(4))
    ours.sample(4).observations.zero_()
    play((ours, stock), drift, 5)
    assert_same(kept, expected)
    assert_same_rows(ours, stock)


def test_samples_follow_the_device_attribute():
    ours, _ = replay_pair(IMAGE, method="delta")
    play([ours], Drift(IMAGE, 1), 3)
    ours.device = torch.device("meta")
    assert {part.device.type for part in ours.sample(2)[:5]} == {"meta"}


def test_a_subclass_reads_numpy_arrays():
    class Newest(CompressedReplayBuffer):
        def _get_samples(self, batch_inds, env=None):
            self.newest = self.observations[np.array([self.pos - 1]), np.array([0]), :]
            return super()._get_samples(batch_inds, env)

    ours, stock = Newest(8, IMAGE, ACTIONS, "cpu"), ReplayBuffer(8, IMAGE, ACTIONS, "cpu")
    play((ours, stock), Drift(IMAGE, 1), 3)
    assert_same_samples(ours, stock)
    assert_same(ours.newest, stock.observations[2])
