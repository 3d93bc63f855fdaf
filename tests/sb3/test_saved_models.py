"""Models and their replay buffers save, load and go on, with the wrapper or without it."""

import warnings
from pathlib import Path

import cloudpickle
import pytest
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC, HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv

from puffer_ext.errors import DamagedDataError, UsageError
from sb3_bridge import CompressedHerReplayBuffer, CompressedNStepReplayBuffer, with_compression
from tests.sb3.models import assert_same_weights, buffer_of, build, chase, stock_and_compressed
from tests.sb3.support import assert_same_samples


def go_on(cls, path, env):
    return cls.load(path, env, device="cpu").learn(64, reset_num_timesteps=False)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [PPO, MaskablePPO, RecurrentPPO, DQN, SAC])
def test_either_model_goes_on_under_either_class(algorithm):
    stock, ours = stock_and_compressed(algorithm, "vector")
    stock.save("stock")
    ours.save("ours")
    expected = go_on(algorithm, "stock", chase(algorithm, "vector"))
    for path, method in (("stock", "auto"), ("ours", "delta")):
        loaded = go_on(with_compression(algorithm), path, chase(algorithm, "vector"))
        assert buffer_of(loaded).options["compression_method"] == method
        assert_same_weights(loaded, expected)
    unwrapped = go_on(algorithm, "ours", chase(algorithm, "vector"))
    assert hasattr(buffer_of(unwrapped), "stats") == (algorithm is not RecurrentPPO)
    assert_same_weights(unwrapped, expected)


@pytest.mark.parametrize("algorithm", [PPO, RecurrentPPO])
def test_a_model_saved_with_one_env_goes_on_with_two(algorithm):
    def continued(cls):
        build(cls, "vector", chase(cls, "vector", n_envs=1)).learn(32).save("model")
        return go_on(cls, "model", chase(cls, "vector", n_envs=2))

    ours = continued(with_compression(algorithm, compression_method="delta"))
    assert ours.rollout_buffer.n_envs == 2
    assert_same_weights(ours, continued(algorithm))


@pytest.mark.parametrize("saved_by", [SAC, with_compression(SAC)], ids=["stock", "compressed"])
def test_n_steps_survive_loading_with_no_warning(saved_by):
    build(saved_by, "vector", n_steps=3, gamma=0.9).save("model")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*n_steps")
        buffer = with_compression(SAC).load("model").replay_buffer
    assert (type(buffer), buffer.n_steps, buffer.gamma) == (CompressedNStepReplayBuffer, 3, 0.9)


def test_a_whole_model_can_be_sent_to_another_process_with_cloudpickle():
    model = build(with_compression(PPO, compression_method="delta"), "vector")
    sent = cloudpickle.loads(cloudpickle.dumps(model)).learn(64)
    assert sent.rollout_buffer.options["compression_method"] == "delta"
    assert_same_weights(sent, build(PPO, "vector").learn(64))


def test_a_model_can_be_loaded_with_a_stock_buffer():
    build(with_compression(DQN, compression_method="delta"), "vector").save("model")
    stock_buffer = {"replay_buffer_class": None, "replay_buffer_kwargs": {}}
    assert not hasattr(DQN.load("model", custom_objects=stock_buffer).replay_buffer, "stats")


@pytest.mark.parametrize(
    ("view", "kwargs"), [("vector", {}), ("dict", {}), ("vector", {"n_steps": 3})], ids=str
)
@pytest.mark.parametrize("pickled", ["stock", "ours"])
def test_a_loaded_replay_buffer_ends_up_compressed_and_learns_the_same(pickled, view, kwargs):
    stock, ours = stock_and_compressed(DQN, view, **kwargs)
    stock.save_replay_buffer("stock")
    ours.save_replay_buffer("ours")

    def continued(cls, path):
        model = build(cls, view, **kwargs)
        model.load_replay_buffer(path)
        return model.learn(32)

    loaded = continued(with_compression(DQN, compression_method="delta"), pickled)
    assert type(loaded.replay_buffer) is type(ours.replay_buffer)
    assert loaded.replay_buffer.options["compression_method"] == "delta"
    assert_same_weights(loaded, continued(DQN, "stock"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The last trajectory")
@pytest.mark.parametrize("pickled", ["stock", "ours"])
def test_hindsight_replay_saves_loads_and_goes_on(pickled):
    def env():
        return DummyVecEnv([lambda: BitFlippingEnv(5, max_steps=5)] * 2)

    def trained(cls, path):
        her = {"replay_buffer_class": HerReplayBuffer, "buffer_size": 100, "train_freq": 25}
        model = build(cls, "dict", env(), **her).learn(500)
        model.save(path)
        model.save_replay_buffer(path)

    def continued(cls, path):
        model = cls.load(path, env(), device="cpu")
        model.load_replay_buffer(path)
        return model.learn(100, reset_num_timesteps=False)

    compressed = with_compression(DQN, compression_method="delta")
    trained(DQN, "stock")
    trained(compressed, "ours")
    ours, stock = continued(compressed, pickled), continued(DQN, "stock")
    assert type(ours.replay_buffer) is CompressedHerReplayBuffer
    assert_same_weights(ours, stock)
    assert_same_samples(ours.replay_buffer, stock.replay_buffer)


@pytest.mark.parametrize("saved_by", [DQN, with_compression(DQN)], ids=["stock", "compressed"])
def test_a_buffer_that_does_not_fit_is_refused_and_the_model_keeps_its_own(saved_by):
    build(saved_by, "vector", chase(DQN, "vector", n_envs=1)).learn(8).save_replay_buffer("one")
    build(saved_by, "image").learn(8).save_replay_buffer("images")
    model = build(with_compression(DQN), "vector").learn(8)
    own = model.replay_buffer
    with pytest.raises(UsageError, match=r"\b1 env.*\b2\b"):
        model.load_replay_buffer("one")
    with pytest.raises(UsageError, match=r"\(3, 36, 36\).*\(72,\)"):
        model.load_replay_buffer("images")
    whole = Path("one.pkl").read_bytes()
    Path("cut.pkl").write_bytes(whole[: len(whole) // 2])
    with pytest.raises(DamagedDataError, match="cut"):
        model.load_replay_buffer("cut.pkl")
    assert model.replay_buffer is own
