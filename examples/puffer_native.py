"""A native PufferEnv: many agents in NumPy arrays, each with a large map that changes slowly.

In this folder:
puffer-ext probe mower --config puffer_native.ini
puffer-ext train --config puffer_native.ini --run-name first
puffer-ext eval experiments/first
"""

import numpy as np
import pufferlib
import torch
from gymnasium import spaces

BARE, GRASS, FENCE, MOWER = range(4)
MOVES = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])
SIGHT = 3  # how far the policy looks, and so how wide the fence is


class Mower(pufferlib.PufferEnv):
    """Each agent drives over a lawn of its own, and scores the tufts of grass that it cuts."""

    def __init__(self, num_envs=256, size=64, episode_steps=64, buf=None, seed=0):
        self.single_observation_space = spaces.Box(BARE, MOWER, (size, size), np.uint8)
        self.single_action_space = spaces.Discrete(len(MOVES))
        self.num_agents = num_envs
        super().__init__(buf)  # this makes self.observations, self.rewards and the flags
        self.size, self.episode_steps = size, episode_steps
        self.random = np.random.default_rng(seed)

    def reset(self, seed=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.observations[:] = FENCE
        lawns = self.observations[:, SIGHT:-SIGHT, SIGHT:-SIGHT]
        lawns[:] = self.random.random(lawns.shape, np.float32) < 0.3
        self.places = np.full((self.num_agents, 2), self.size // 2)
        self.observations[self.cells(self.places)] = MOWER
        self.cut, self.steps = np.zeros(self.num_agents), 0
        return self.observations, []

    def step(self, actions):
        # Writing into the env's own arrays saves a copy.
        self.observations[self.cells(self.places)] = BARE
        self.places = np.clip(self.places + MOVES[actions], SIGHT, self.size - SIGHT - 1)
        self.rewards[:] = self.observations[self.cells(self.places)] == GRASS
        self.observations[self.cells(self.places)] = MOWER
        self.cut += self.rewards
        self.steps += 1

        infos = []
        self.terminals[:] = ended = self.steps == self.episode_steps
        if ended:  # a native env starts its next episodes itself
            infos = [{"score": self.cut.tolist()}]
            self.reset()
        return self.observations, self.rewards, self.terminals, self.truncations, infos

    def cells(self, places):
        return self.agent_ids, places[:, 0], places[:, 1]

    def close(self):
        pass


class Policy(torch.nn.Module):
    """Finds the mower on the map, and looks at the cells around it."""

    def __init__(self, env, hidden_size=128):
        super().__init__()
        near = torch.arange(-SIGHT, SIGHT + 1)
        self.register_buffer("around", (near[:, None] * env.size + near).flatten())
        self.body = torch.nn.Linear(len(self.around), hidden_size)
        self.actor = torch.nn.Linear(hidden_size, len(MOVES))
        self.critic = torch.nn.Linear(hidden_size, 1)

    def forward(self, observations, state=None):
        maps = observations.flatten(1)
        window = maps.gather(1, maps.argmax(1, keepdim=True) + self.around)
        hidden = self.body((window == GRASS).float()).relu()
        return self.actor(hidden), self.critic(hidden)
