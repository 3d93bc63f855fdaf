"""`with_compression` on algorithms that users have subclassed, and on pickles of its classes."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import cloudpickle
import pytest
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer

from sb3_bridge import (
    CompressedReplayBuffer,
    CompressedRolloutBuffer,
    sb3_version,
    with_compression,
)
from tests.sb3.models import assert_same_weights, buffer_of, build, stock_and_compressed
from tests.sb3.support import assert_same_rows


class Newest(ReplayBuffer):
    def __init__(self, *args, window=4, **kwargs):
        super().__init__(*args, **kwargs)
        self.window = window

    def sample(self, batch_size, env=None):
        rows = [(self.pos - 1 - n % self.window) % self.size() for n in range(batch_size)]
        return self._get_samples(rows, env)


class Dimmed(RolloutBuffer):
    def add(self, obs, *rest):
        super().add(obs / 2, *rest)


class PicksReplay(DQN):
    def _setup_model(self):
        self.replay_buffer_class, self.replay_buffer_kwargs = Newest, {"window": 3}
        super()._setup_model()


class PicksIfUnset(DQN):
    def _setup_model(self):
        if self.replay_buffer_class is None:
            self.replay_buffer_class = Newest
        super()._setup_model()


class PicksRollout(PPO):
    def _setup_model(self):
        self.rollout_buffer_class = Dimmed
        super()._setup_model()


class BuildsItsOwn(DQN):
    def _setup_model(self):
        super()._setup_model()
        spaces = self.observation_space, self.action_space
        self.replay_buffer = Newest(40, *spaces, "cpu", self.n_envs, **self.replay_buffer_kwargs)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("algorithm", "kwargs", "own", "ours"),
    [
        (PicksReplay, {}, Newest, CompressedReplayBuffer),
        (PicksIfUnset, {}, Newest, CompressedReplayBuffer),
        (DQN, {"replay_buffer_class": Newest}, Newest, CompressedReplayBuffer),
        (PicksRollout, {}, Dimmed, CompressedRolloutBuffer),
        (PPO, {"rollout_buffer_class": Dimmed}, Dimmed, CompressedRolloutBuffer),
    ],
)
def test_a_users_buffer_class_is_kept_and_compressed(algorithm, kwargs, own, ours):
    stock, model = stock_and_compressed(algorithm, "vector", **kwargs)
    assert_same_weights(model, stock)
    model.save("model")
    loaded = type(model).load("model", device="cpu")
    for buffer in (
        buffer_of(model),
        buffer_of(loaded),
        pickle.loads(pickle.dumps(buffer_of(model))),
    ):
        assert isinstance(buffer, own)
        assert isinstance(buffer, ours)
        assert buffer.options["compression_method"] == "delta"
    assert type(buffer_of(algorithm.load("model", device="cpu"))) is own


def test_a_buffer_that_the_algorithm_builds_itself_stays_dense_with_one_warning():
    with pytest.warns(UserWarning, match="BuildsItsOwn has a buffer of its own, a Newest") as seen:
        stock, model = stock_and_compressed(BuildsItsOwn, "vector")
    assert len(seen) == 1
    assert type(model.replay_buffer) is Newest
    assert_same_weights(model, stock)


class Tuned(with_compression(DQN, compression_method="zstd1")):
    pass


def method_and_steps(cls):
    model = build(cls, "vector").learn(8)
    return model.replay_buffer.options["compression_method"], model.num_timesteps


@pytest.mark.parametrize("cls", [with_compression(DQN), with_compression(PicksRollout), Tuned])
def test_a_wrapped_class_comes_back_from_a_pickle_as_itself(cls):
    assert pickle.loads(pickle.dumps(cls)) is cls


@pytest.mark.slow
def test_a_wrapped_class_goes_to_a_process_pool():
    classes = [with_compression(PicksReplay, compression_method="rle"), Tuned]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert [*pool.map(method_and_steps, classes)] == [("rle", 8), ("zstd1", 8)]


@pytest.mark.parametrize("algorithm", [DQN, PPO])
def test_a_model_is_pickled_wherever_stocks_is(algorithm):
    models = []
    for cls in (algorithm, with_compression(algorithm, compression_method="delta")):
        cls("MlpPolicy", "CartPole-v1", seed=0, device="cpu").save("model")
        model = cls.load("model", device="cpu")
        pickler = pickle if sb3_version() >= (2, 7, 0) else cloudpickle  # for stock's own lambdas
        models.append(pickle.loads(pickler.dumps(model)))
        assert type(models[-1]) is cls
    assert buffer_of(models[1]).options["compression_method"] == "delta"


@pytest.mark.parametrize("saved_by", ["pickle", "save"])
@pytest.mark.parametrize("cls", [DQN, PicksIfUnset])
def test_a_deleted_buffer_is_loaded_again_from_either_kind_of_file(cls, saved_by, recwarn):
    model = build(with_compression(cls), "vector").learn(32)
    before = model.replay_buffer
    (model.save_replay_buffer if saved_by == "pickle" else before.save)("buffer.bin")
    del model.replay_buffer
    model.load_replay_buffer("buffer.bin")
    assert type(model.replay_buffer) is type(before)
    assert_same_rows(model.replay_buffer, before)
    assert model.learn(8, reset_num_timesteps=False).num_timesteps == 40


@pytest.mark.parametrize("saved_by", ["pickle", "save"])
def test_the_wrappers_options_beat_those_of_a_loaded_buffer(saved_by):
    saved = build(with_compression(DQN, compression_method="none", output_dtype="float"), "image")
    before = saved.learn(64).replay_buffer
    (saved.save_replay_buffer if saved_by == "pickle" else before.save)("buffer.bin")
    own = {"compression_method": "zstd1", "normalize_images": True}
    model = build(with_compression(DQN, **own), "image", policy_kwargs={"normalize_images": False})
    model.load_replay_buffer("buffer.bin")
    loaded = model.replay_buffer
    assert loaded.options == before.options | own
    assert_same_rows(loaded, before)
    assert 0 < loaded.sample(8).observations.max() <= 1
    assert loaded.stats()["held_bytes"] < before.stats()["held_bytes"] / 2
    assert pickle.loads(pickle.dumps(loaded)).options == loaded.options
