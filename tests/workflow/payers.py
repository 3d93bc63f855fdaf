"""Envs with large rewards, time limits, running scores and secrets."""

import os
from functools import partial

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from puffer_ext.trainer.upstream.library import pufferlib
from tests.workflow.toys import Counter

BOX = spaces.Box(0, 1000, (2,), np.float32)


class Bandit(Counter):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 100.0 if action else 2.0, *rest


class Timed(gymnasium.Env):
    """Observes (step, kind). Three steps pay 10, 20 and 30, times one more than the rank.

    Episodes of kind 0 terminate, those of kind 1 are truncated, and those of kind 2 are both.
    """

    observation_space, action_space = BOX, spaces.Discrete(2)

    def __init__(self, last_pay=30.0):
        self.kind, self.pays = 0, [10, 20, float(last_pay)]

    def reset(self, seed=None, options=None):
        self.t, self.kind = 0, (self.kind + 1) % 3
        return np.float32([0, self.kind]), {}

    def step(self, action):
        pay = self.pays[self.t] * (1 + int(os.environ.get("RANK", 0)))
        self.t += 1
        flags = self.t == 3 and self.kind != 1, self.t == 3 and self.kind != 0
        return np.float32([self.t, self.kind]), pay, *flags, {}


def wrapped_by_hand():
    return pufferlib.emulation.GymnasiumPufferEnv(Scorer())


class Pair(ParallelEnv):
    """Two of those, with running scores. Agent b starts a step ahead, and so leaves first."""

    possible_agents, render_mode = ("a", "b"), None

    def __init__(self):
        self.envs = {agent: Timed() for agent in self.possible_agents}

    def observation_space(self, agent):
        return BOX

    def action_space(self, agent):
        return Timed.action_space

    def reset(self, seed=None, options=None):
        self.agents, self.totals = list(self.envs), {"a": 0, "b": 0}
        observations = {agent: env.reset()[0] for agent, env in self.envs.items()}
        observations["b"] = self.envs["b"].step(0)[0]
        return observations, {agent: {"score": 0} for agent in self.agents}

    def step(self, actions):
        steps = {agent: self.envs[agent].step(0) for agent in self.agents}
        self.agents = [agent for agent, step in steps.items() if not any(step[2:4])]
        self.totals |= {agent: self.totals[agent] + step[1] for agent, step in steps.items()}
        outputs = ({agent: step[at] for agent, step in steps.items()} for at in range(4))
        return *outputs, {agent: {"score": self.totals[agent]} for agent in steps}


class Scorer(Counter):
    """Its running score ends at 44, which is not its return."""

    def reset(self, seed=None, options=None):
        return super().reset()[0], {"score": 0}

    def step(self, action):
        return *super().step(action)[:4], {"score": 11 * (self.t - 1)}


class Native(pufferlib.PufferEnv):
    """Agent i's episodes are cut off after 3 + i steps. It keeps that count in its observations.

    `style` says how its outputs come back, and `score` how it reports a running score.
    """

    def __init__(self, style="in place", score=None, buf=None, seed=0):
        self.single_observation_space, self.single_action_space = BOX, Timed.action_space
        self.num_agents, self.style, self.score = 2, style, score
        self.lengths = np.array([3, 3] if score == "mean" else [3, 4])
        super().__init__(buf)

    def reset(self, seed=None):
        self.observations[:] = 0
        return self.seen(), []

    def seen(self):
        return self.observations + 7 if self.style == "returns" else self.observations

    def step(self, actions):
        self.observations += 1
        steps = self.observations[:, 0].copy()
        rewards, ended = 10.0 * steps.astype(float), steps == self.lengths
        self.observations[ended] = 0
        if ended.all():
            self.reset()
        if self.style == "in place":
            self.rewards[:], self.truncations[:] = rewards, ended
        elif self.style != "returns":
            self.rewards, self.truncations = rewards, ended
        totals = 44 * steps / self.lengths
        infos = {
            "list": [{"score": totals.tolist()}],
            "array": [{"score": totals}],
            "each": [{"score": total} for total in totals],
            "mean": [{"score": totals.mean()}],
        }.get(self.score, [])
        if self.style == "rebinds and returns nothing":
            return None, None, None, None, infos
        if self.style == "returns":
            return self.seen(), rewards.tolist(), self.terminals, ended, infos
        return self.observations, self.rewards, self.terminals, self.truncations, infos

    def close(self):
        pass


def native_without_buf(style="in place"):
    return Native(style)


generous = partial(Counter, pay=9)


def guarded(api_key, login=None, pad_token=None):
    assert api_key.startswith("hunter2")
    return Counter(pay=3)
