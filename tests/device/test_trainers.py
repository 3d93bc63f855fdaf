"""Real trainers on the device path: encoding beside the policy, and the same weights as stock."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import Env, spaces
from stable_baselines3 import DQN, PPO

from puffer_ext import pufferl
from puffer_ext.arrays.segments import segments_tensor
from puffer_ext.store import SegmentStore
from puffer_ext.trainer.upstream.library import pufferlib, stock
from sb3_bridge import with_compression
from tests.device.support import assert_reads, drifting

pytestmark = pytest.mark.triton

AGENTS, HORIZON, WIDTH = 4, 4, 100
PATIENCE = 60  # seconds; only a hang comes near it


class Marks(pufferlib.PufferEnv):
    """Each action leaves a mark in the one buffer that the env reuses."""

    def __init__(self, buf=None, seed=0):
        self.single_observation_space = spaces.Box(0, 99, (WIDTH,), np.float32)
        self.single_action_space = spaces.Discrete(3)
        self.num_agents = AGENTS
        super().__init__(buf)

    def reset(self, seed=None):
        self.tick = 0
        self.observations[:] = np.arange(AGENTS)[:, None]
        return self.observations, []

    def step(self, actions):
        self.tick += 1
        self.observations[:, self.tick % WIDTH] += actions + 1
        self.rewards[:] = actions == 1
        return self.observations, self.rewards, self.terminals, self.truncations, []

    def close(self):
        pass


class TwoBlocks:
    """Two envs that answer in a fixed, uneven order, as worker processes may."""

    def __init__(self):
        self.envs, self.turn = [Marks(), Marks()], -1
        self.num_agents, self.agents_per_batch = 2 * AGENTS, AGENTS
        self.single_observation_space = self.envs[0].single_observation_space
        self.single_action_space = self.envs[0].single_action_space

    def async_reset(self, seed):
        for env in self.envs:
            env.async_reset(seed)

    def recv(self):
        self.turn += 1
        self.block = (1, 1, 0, 1, 1, 0, 0, 0)[self.turn % 8]
        *step, ids, masks = self.envs[self.block].recv()
        return *step, ids + self.block * AGENTS, masks

    def send(self, actions):
        self.envs[self.block].send(actions)

    def close(self):
        pass


def new_trainer(kind, vecenv, **settings):
    config = pufferl.load_config("puffer_breakout", [])["train"]
    batch = 2 * vecenv.num_agents * HORIZON  # so that agents move on to fresh rows
    config.update(device="cpu", optimizer="adam", use_rnn=False, bptt_horizon=HORIZON)
    config.update(batch_size=batch, minibatch_size=batch // 2, total_timesteps=100 * batch)
    torch.manual_seed(0)
    return kind(config | settings, vecenv, pufferlib.models.Default(Marks(), hidden_size=4))


def puffer_weights(kind, **settings):
    trainer = new_trainer(kind, TwoBlocks(), **settings)
    try:
        for _ in range(2):
            trainer.evaluate()
            trainer.train()
    finally:
        trainer.utilization.stop()
    return [weight.detach().numpy().tobytes() for weight in trainer.policy.parameters()]


@pytest.mark.parametrize("offload", [False, True])
def test_pufferl_learns_stocks_weights(launches, offload):
    ours = puffer_weights(
        pufferl.PuffeRL, compression="delta", decode="device", cpu_offload=offload
    )
    assert ours == puffer_weights(stock.PuffeRL)
    assert len(launches) == 4
    assert (launches[0].data is launches[1].data) != offload


def test_encoding_runs_while_the_policy_sleeps_and_ends_before_the_env_steps(monkeypatch):
    env, events = Marks(), []
    trainer = new_trainer(pufferl.PuffeRL, env, compression="delta", decode="device")
    began, waiting = threading.Semaphore(0), threading.Semaphore(0)
    real = SimpleNamespace(
        write=SegmentStore.write,
        forward=trainer.policy.forward_eval,
        wait=trainer.observations.wait,
        step=env.step,
    )

    def slow_write(*args):
        assert threading.current_thread() is not threading.main_thread()
        began.release()
        assert waiting.acquire(timeout=PATIENCE), "the trainer never waited"
        real.write(*args)
        events.append("encoded")

    def sleeping_forward(*args):
        assert began.acquire(timeout=PATIENCE), "encoding did not begin during the forward pass"
        events.append("forward")
        return real.forward(*args)

    monkeypatch.setattr(SegmentStore, "write", slow_write)
    trainer.policy.forward_eval = sleeping_forward
    trainer.observations.wait = lambda: (waiting.release(), real.wait())
    env.step = lambda actions: (events.append("step"), real.step(actions))[1]
    try:
        trainer.evaluate()
    finally:
        trainer.release()
    assert events == ["forward", "encoded", "step"] * 2 * HORIZON


def early_store(decode="device"):
    return segments_tensor(2, 2, (64,), np.uint8, "delta", decode=decode, agents=2)


def test_on_a_cpu_nothing_is_encoded_early():
    store, series = early_store("auto"), drifting(2, 2, 64)
    store.prefetch(series[0], [0, 1])
    assert not store[0].any()


def test_a_read_waits_for_the_encoder_and_sees_its_write():
    store, series = early_store(), drifting(2, 2, 64)
    assert not store[0].any()
    for step in series:
        store.prefetch(step, [0, 1])
    assert_reads(store, series, [0, 1])


@pytest.mark.parametrize(
    ("step", "copied", "message"), [(1, False, "ahead of time"), (0, True, "not the array")]
)
def test_a_write_that_is_not_the_prefetched_one_is_refused(step, copied, message):
    store, observations = early_store(), drifting(1, 2, 64)[0]
    store.prefetch(observations, [0, 1])
    with pytest.raises(RuntimeError, match=message):
        store[0:2, step] = torch.as_tensor(observations.copy() if copied else observations)


def test_an_error_in_the_encoder_reaches_the_trainer_once():
    store = early_store()
    store.prefetch(np.zeros((2, 65), np.uint8), [0, 1])
    with pytest.raises(ValueError, match="65"):
        store.wait()
    store.clear()


class Dots(Env):
    """A Dict of a picture in which one dot moves, and a number."""

    observation_space = spaces.Dict(
        picture=spaces.Box(0, 1, (10, 10), np.float32), clock=spaces.Discrete(5)
    )
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.clock = -1
        return self.step(0)[0], {}

    def step(self, action):
        self.clock += 1
        picture = np.zeros((10, 10), np.float32)
        picture[self.clock, action] = 1
        return {"picture": picture, "clock": self.clock}, float(action), self.clock == 4, False, {}


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (PPO, {"n_steps": 4, "batch_size": 2, "n_epochs": 1}),
        (DQN, {"buffer_size": 6, "learning_starts": 2, "batch_size": 3}),
    ],
)
def test_sb3_learns_stocks_weights(monkeypatch, tmp_path, launches, algorithm, settings):
    monkeypatch.setenv("SB3_LOGDIR", str(tmp_path))
    weights = []
    for kind in (
        algorithm,
        with_compression(algorithm, compression_method="delta", decode="device"),
    ):
        model = kind("MultiInputPolicy", Dots(), seed=0, device="cpu", **settings).learn(8)
        weights.append([w.detach().numpy().tobytes() for w in model.policy.parameters()])
    assert weights[0] == weights[1]
    assert len(launches) == (8 if algorithm is PPO else 4)
    buffer = model.rollout_buffer if algorithm is PPO else model.replay_buffer
    assert (buffer.stats()["device_bytes"] > 0) == (algorithm is PPO)
