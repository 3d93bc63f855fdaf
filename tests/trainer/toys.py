"""An env and a policy small enough to train in a blink, with faults that the environment arms."""

import atexit
import os
import time

import gymnasium
import numpy as np
import torch

from puffer_ext.trainer.upstream.library import pufferlib

EPISODE_STEPS = 8
WIDTH = 200


def rank():
    return int(os.environ.get("RANK", 0))


class Tally(pufferlib.PufferEnv):
    """Shows each agent its seed and this episode's actions, and pays for action 1.

    With a horizon of EPISODE_STEPS every rollout starts from a reset state. So a resumed run, whose
    envs start afresh, must equal one that never stopped.
    """

    def __init__(self, num_agents=4, masked=False, silent=False, buf=None, seed=0):
        self.single_observation_space = gymnasium.spaces.Box(0, 1, (WIDTH,), np.float32)
        self.single_action_space = gymnasium.spaces.Discrete(3)
        self.num_agents, self.masked, self.silent = num_agents, masked, silent
        self.delay = float(os.environ.get(f"TOY_DELAY_{rank()}", 0))
        self.steps_to_nan = int(os.environ.get(f"TOY_NAN_REWARD_{rank()}", -1))
        super().__init__(buf)

    def reset(self, seed=None):
        self.tick = 0
        self.observations[:] = 0
        self.observations[:, -1] = seed % 97 / 97
        return self.observations, []

    def step(self, actions):
        time.sleep(self.delay)
        self.observations[:, self.tick] = (actions + 1) / 3
        self.rewards[:] = actions == 1
        self.steps_to_nan -= 1
        if self.steps_to_nan == 0:
            self.rewards[:] = np.nan
        self.tick = (self.tick + 1) % EPISODE_STEPS
        self.terminals[:] = self.tick == 0
        self.masks[: 2 * rank()] = not self.masked
        infos = []
        if self.tick == 0:
            self.observations[:, :-1] = 0
            if not self.silent:
                infos = [{"score": rank(), "[/odd]": 1, "word": "hi"}]
        return self.observations, self.rewards, self.terminals, self.truncations, infos

    def close(self):
        pass


class Policy(torch.nn.Module):
    def __init__(self, env, hidden_size=4):
        super().__init__()
        self.body = torch.nn.Linear(WIDTH, hidden_size)
        self.actor = torch.nn.Linear(hidden_size, 3)
        self.critic = torch.nn.Linear(hidden_size, 1)
        self.updates_left = int(os.environ.get("TOY_FAIL_AFTER", -1))
        if "RANK" in os.environ:
            atexit.register(self.leave_evidence, torch.initial_seed())

    def leave_evidence(self, seed):
        torch.save({"weights": self.state_dict(), "seed": seed}, f"rank_{rank()}.pt")

    def forward_eval(self, observations, state=None):
        hidden = self.body(observations).tanh()
        return self.actor(hidden), self.critic(hidden)

    def forward(self, observations, state=None):
        if self.updates_left == 0:
            raise ArithmeticError("the policy broke")
        self.updates_left -= 1
        return self.forward_eval(observations, state)
