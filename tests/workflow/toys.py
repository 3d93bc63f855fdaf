"""Small envs and policies whose right answers are known."""

import os
import random
import signal
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

from puffer_ext.trainer.upstream.library import pufferlib

ROOT = Path(__file__).parents[2]


def toy_flags(factory, *extra):
    """Flags for a run of two tiny epochs on one of the envs here."""
    small = "--vec.backend Serial --vec.num-envs 4 --vec.batch-size 4 --train.bptt-horizon 8"
    short = "--train.minibatch-size 16 --train.total-timesteps 64 --train.final-eval-epochs 1"
    words = f"{small} {short} --train.optimizer adam".split()
    return ["--env-factory", f"{__name__}:{factory}", *words, *map(str, extra)]


class Counter(gymnasium.Env):
    """Observes its step number. Episodes last `length` steps, each of which pays `pay`."""

    observation_space = spaces.Box(0, 1000, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length=5, pay=1.0, fault=None, render_mode=None):
        self.length, self.pay, self.fault, self.render_mode = length, pay, fault, render_mode

    def reset(self, seed=None, options=None):
        self.t = 0
        return np.float32([0, 1]), {}

    def step(self, action):
        self.t += 1
        info = {}
        if self.fault == "raise":
            raise RuntimeError("the reactor leaks")
        if self.fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "exit":
            os._exit(3)
        if self.fault == "unpicklable":
            info = {"callback": lambda: None}
        return np.float32([self.t, 1]), self.pay, self.t == self.length, False, info

    def render(self):
        if self.render_mode == "ansi":
            return f"step {self.t}"
        return np.full((6, 8, 3), 40 * self.t, np.uint8)

    def close(self):
        if self.fault == "mark_closed":
            Path(f"closed_{os.getpid()}").touch()


def crashes_when_paid_two(pay=1):
    return Counter(pay=pay, fault="crash" if pay == 2 else None)


class GlobalNoise(Counter):
    """Draws from the global generators, as many envs do."""

    def step(self, action):
        return np.float32([np.random.rand(), random.random()]), *super().step(action)[1:]


class Sampled(gymnasium.Env):
    """Observes seeded samples of any space, and checks the actions that it gets."""

    def __init__(self, observation_space, action_space=Counter.action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, seed=None, options=None):
        self.observation_space.seed(seed)
        self.last = self.observation_space.sample()
        return self.last, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.last = self.observation_space.sample()
        return self.last, 0.0, False, False, {}


class Leavers(ParallelEnv):
    """Agent i leaves after i + 1 steps."""

    render_mode = None
    possible_agents = ("red", "green", "blue")

    def __init__(self, odd=None):
        self.odd = odd

    def observation_space(self, agent):
        size = 3 if agent == "blue" and self.odd == "observation" else 2
        return spaces.Dict(t=spaces.Box(0, 9, (size,), np.float32), id=spaces.Discrete(3))

    def action_space(self, agent):
        return spaces.Discrete(3 if agent == "blue" and self.odd == "action" else 2)

    def reset(self, seed=None, options=None):
        self.agents, self.t = list(self.possible_agents), 0
        return self.observe(), {}

    def observe(self):
        index = self.possible_agents.index
        return {a: {"t": np.float32([self.t, 1]), "id": index(a)} for a in self.agents}

    def step(self, actions):
        self.t += 1
        observations = self.observe()
        done = {agent: agent == self.agents[0] for agent in self.agents}
        self.agents = self.agents[1:]
        return observations, dict.fromkeys(done, 1.0), done, dict.fromkeys(done, False), {}


class ShortOrLong(pufferlib.PufferEnv):
    """Episodes last 1 step or 41, at even odds, and score their length: 21 on average.

    With `logs` it acts as Ocean's snake does: averages with a count, and never a terminal flag.
    """

    def __init__(self, agents=4, logs=False, buf=None, seed=0):
        self.single_observation_space = spaces.Box(0, 41, (1,), np.float32)
        self.single_action_space = spaces.Discrete(2)
        self.num_agents, self.logs = agents, logs
        super().__init__(buf)

    def reset(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.lengths = self.random.choice([1, 41], self.num_agents)
        self.observations[:] = 0
        return self.observations, []

    def step(self, actions):
        self.observations += 1
        self.rewards[:] = 1
        ended = self.observations[:, 0] == self.lengths
        infos = []
        if not self.logs:
            self.terminals[:] = ended
        elif ended.any():
            infos = [{"score": self.lengths[ended].mean(), "n": float(ended.sum())}]
        self.observations[ended] = 0
        self.lengths[ended] = self.random.choice([1, 41], ended.sum())
        return self.observations, self.rewards, self.terminals, self.truncations, infos

    def close(self):
        pass


class Plain(torch.nn.Module):
    """Feed-forward, with no `forward_eval`."""

    def __init__(self, env, width=4):
        super().__init__()
        self.body = torch.nn.Linear(env.single_observation_space.shape[0], width)
        self.head = torch.nn.Linear(width, 3)

    def forward(self, observations, state=None):
        out = self.head(self.body(observations.float()).tanh())
        return out[:, :2], out[:, 2]


class Stateless(Plain):
    def forward(self, observations):
        return super().forward(observations)


class Spy(Plain):
    def __init__(self, env):
        super().__init__(env)
        self.seen = []

    def forward_eval(self, observations, state):
        self.seen.append((state["mask"].tolist(), state["done"].tolist(), state["env_id"]))
        return self.forward(observations)
