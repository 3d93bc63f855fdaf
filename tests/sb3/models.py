"""Tiny seeded models, and comparisons between them."""

from sb3_contrib import QRDQN, TRPO, RecurrentPPO
from stable_baselines3 import A2C, DQN
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_bridge import with_compression
from tests.sb3.envs import Chase
from tests.sb3.support import assert_same


def chase(algorithm, view, n_envs=2):
    off_policy = issubclass(algorithm, OffPolicyAlgorithm)
    continuous = off_policy and not issubclass(algorithm, DQN | QRDQN)
    return DummyVecEnv([lambda: Chase(view, continuous)] * n_envs)


def build(algorithm, view, env=None, **kwargs):
    """Return a model for which 64 steps mean several updates, and a lap of the buffer."""
    policy = {"vector": "Mlp", "image": "Cnn", "dict": "MultiInput"}[view]
    network = {"net_arch": [8]}
    if view != "vector":
        size = "features_dim" if view == "image" else "cnn_output_dim"
        network["features_extractor_kwargs"] = {size: 8}
    if issubclass(algorithm, OffPolicyAlgorithm):
        settings = {"buffer_size": 40, "learning_starts": 20, "batch_size": 8, "train_freq": 4}
    elif issubclass(algorithm, A2C):
        settings = {"n_steps": 8}
    else:
        passes = "n_critic_updates" if issubclass(algorithm, TRPO) else "n_epochs"
        settings = {"n_steps": 16, "batch_size": 16, passes: 2}
    if issubclass(algorithm, RecurrentPPO):
        policy += "Lstm"
        network["lstm_hidden_size"] = 8
    env = env or chase(algorithm, view)
    settings |= {"seed": 0, "device": "cpu", "policy_kwargs": network}
    return algorithm(f"{policy}Policy", env, **settings | kwargs)


def stock_and_compressed(algorithm, view, make_env=lambda: None, method="delta", **kwargs):
    """Train `algorithm` for 64 steps from the same seed, without compression and with it."""
    classes = (algorithm, with_compression(algorithm, compression_method=method))
    return [build(cls, view, make_env(), **kwargs).learn(64) for cls in classes]


def buffer_of(model):
    return model.replay_buffer if isinstance(model, OffPolicyAlgorithm) else model.rollout_buffer


def assert_same_weights(ours, stock):
    assert ours._n_updates == stock._n_updates > 0
    assert_same(ours.policy.state_dict(), stock.policy.state_dict())
