"""The compressed trainer against upstream's own, on real envs."""

import random
import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch

from puffer_ext import pufferl
from puffer_ext.trainer.upstream.library import pufferlib, stock
from tests.core.reference import scrolling
from tests.trainer.support import advance, bits, build, flags, in_fork, load, toy_args

HORIZON = 8
EPOCHS = 4

# Sixteen agents an env, small hidden layers, and each env's own policy.
ENVS = {
    "float32": ("puffer_breakout", {"num_envs": 16}),
    "uint8": ("puffer_squared", {"num_envs": 16}),
    "int8": (
        "puffer_snake",
        {"num_envs": 1, "num_snakes": 16, "width": 40, "height": 40, "num_food": 64},
    ),
}
WORKERS = {"backend": "Multiprocessing", "overwork": True}
BACKENDS = {
    "serial": {"backend": "Serial", "num_envs": 2, "batch_size": 2, "num_workers": 2},
    "sync": {**WORKERS, "num_envs": 2, "num_workers": 2, "batch_size": 2},
    "async": {**WORKERS, "num_envs": 2, "num_workers": 2, "batch_size": 1},
}
# (LSTM, optimizer, segments an agent): every pair of values occurs.
LEARNERS = [(False, "adam", 1), (False, "muon", 2), (True, "adam", 2), (True, "muon", 1)]


def stock_args(dtype, backend, lstm=True, optimizer="muon", laps=1, **train):
    """A config from upstream's `load_config`, which reads the program's arguments."""
    env_name, env = ENVS[dtype]
    sys.argv = ["puffer"]
    args = stock.load_config(env_name)
    args["env"].update(env)
    args["vec"].update(BACKENDS[backend])
    args["policy"]["hidden_size"] = 16
    args["rnn"].update(input_size=16, hidden_size=16)
    if not lstm:
        args["rnn_name"] = None
    batch = 32 * HORIZON * laps
    args["train"].update(
        device="cpu",
        use_rnn=lstm,
        optimizer=optimizer,
        bptt_horizon=HORIZON,
        batch_size=batch,
        minibatch_size=128,
        total_timesteps=EPOCHS * batch,
        **train,
    )
    return env_name, args


def seed(value):
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)


def train_on_stock_parts(trainer_class, env_name, args):
    seed(7)
    vecenv = stock.load_env(env_name, args)
    policy = stock.load_policy(args, vecenv)
    if not hasattr(policy, "forward_eval"):  # snake's, which upstream only runs inside an LSTM
        policy.forward_eval = policy.forward
    first = bits(policy.state_dict())
    if trainer_class is stock.PuffeRL:
        args["train"]["env"] = env_name
    trainer = trainer_class(args["train"], vecenv, policy)
    advance(trainer, EPOCHS)
    observations = trainer.observations[torch.arange(trainer.segments)]
    weights = bits(load(trainer.close()))
    assert weights != first
    return weights, bits({"observations": observations}), torch.get_rng_state().tolist()


def both_trainers(*settings, **train):
    def run(trainer_class):
        return train_on_stock_parts(trainer_class, *stock_args(*settings, **train))

    return in_fork(run, pufferl.PuffeRL), in_fork(run, stock.PuffeRL)


@pytest.mark.parametrize(
    ("dtype", "backend", "lstm", "optimizer", "laps"),
    [  # Each env meets each learner and each backend, and so does each backend each learner.
        (dtype, list(BACKENDS)[(i + j) % len(BACKENDS)], *learner)
        for i, dtype in enumerate(ENVS)
        for j, learner in enumerate(LEARNERS)
    ],
)
def test_weights_equal_stock(dtype, backend, lstm, optimizer, laps):
    ours, theirs = both_trainers(dtype, backend, lstm, optimizer, laps)
    assert ours[1]["observations"][0] == getattr(torch, dtype)
    assert ours == theirs


@pytest.mark.parametrize("method", ["none", "delta", "zstd-3", "lz4-block", "rle"])
def test_every_kind_of_method_gives_stock_weights(method):
    ours, theirs = both_trainers("float32", "async", laps=2, compression=method)
    assert ours == theirs


@pytest.mark.parametrize("setting", [{"cpu_offload": True}, {"precision": "bfloat16"}])
def test_other_settings_give_stock_weights(setting):
    ours, theirs = both_trainers("uint8", "serial", **setting)
    assert ours == theirs


def test_train_gives_the_weights_and_log_keys_of_upstreams_train():
    def run(module):
        env_name, args = stock_args("uint8", "serial")
        args["train"]["total_timesteps"] += 1  # both then run one more epoch
        seed(7)
        vecenv = stock.load_env(env_name, args)
        policy = stock.load_policy(args, vecenv)
        logs = module.train(env_name, args, vecenv, policy)
        keys = {key for key in logs[-1] if not key.startswith("memory/")}
        return bits(policy.state_dict()), keys, logs[-1]["agent_steps"], logs[-1]["epoch"]

    assert in_fork(run, pufferl) == in_fork(run, stock)


def test_the_seed_decides_the_weights():
    def run(value):
        argv = flags(
            {"vec.num-envs": 2, "env.num-envs": 8, "train.seed": value, "train.device": "cpu"},
            {"train.bptt-horizon": HORIZON, "train.minibatch-size": 64},
        )
        random.seed()
        torch.seed()
        trainer = build(pufferl.load_config("puffer_breakout", argv), "puffer_breakout")
        advance(trainer, 2)
        return bits(load(trainer.close()))

    weights = partial(in_fork, run)
    assert weights(1) == weights(1) != weights(2)


def test_a_later_change_to_the_users_config_counts_as_it_does_upstream(no_stock_dashboard):
    def run(trainer_class):
        args = toy_args()
        vecenv = pufferl.load_env("tally", args)
        trainer = trainer_class(args["train"], vecenv, pufferl.load_policy(args, vecenv))
        args["train"]["ent_coef"] = 0.5
        advance(trainer, 2)
        return bits(load(trainer.close()))

    assert in_fork(run, pufferl.PuffeRL) == in_fork(run, stock.PuffeRL)


class Flight(pufferlib.PufferEnv):
    """The ground scrolls past each agent, at a speed that its actions set."""

    views = scrolling(0, 200, (3, 40, 48), envs=4)

    def __init__(self):
        self.single_observation_space = gymnasium.spaces.Box(0, 255, (3, 40, 48), np.uint8)
        self.single_action_space = gymnasium.spaces.Discrete(3)
        self.num_agents, self.places = 4, np.zeros(4, int)
        super().__init__()

    def reset(self, seed=None):
        return self.step(np.zeros(4, int))[0], []

    def step(self, actions):
        self.places = (self.places + 1 + (actions == 1)) % len(self.views)
        self.observations[:], self.rewards[:] = self.views[self.places, range(4)], actions == 1
        return self.observations, self.rewards, self.terminals, self.truncations, []

    def close(self):
        pass


@pytest.mark.parametrize("method", ["auto", "zstd1"])
def test_scrolling_pixels_shrink_and_give_stock_weights(method):
    def run(trainer_class):
        config = stock_args("float32", "async", False, "adam", compression=method)[1]["train"]
        config.update(env="flight", bptt_horizon=64, batch_size=256, total_timesteps=EPOCHS * 256)
        seed(7)
        vecenv = Flight()
        trainer = trainer_class(config, vecenv, pufferlib.models.Default(vecenv, hidden_size=8))
        advance(trainer, EPOCHS)
        assert trainer_class is stock.PuffeRL or trainer.observations.stats()["ratio"] > 4
        return bits(load(trainer.close()))

    assert in_fork(run, pufferl.PuffeRL) == in_fork(run, stock.PuffeRL)
