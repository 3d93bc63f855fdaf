"""A PettingZoo env whose agents leave early, multi-discrete actions, and your own recurrent policy.

python puffer_pettingzoo.py
puffer-ext train recall --config puffer_pettingzoo.ini
"""

from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

from puffer_ext import pufferl


class Recall(ParallelEnv):
    """Each agent sees two bits once, and repeats them until it leaves after a few steps."""

    render_mode = None

    def __init__(self, agents=3):
        self.possible_agents = [f"agent_{i}" for i in range(agents)]
        self.random = np.random.default_rng()

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (2,), np.float32)

    def action_space(self, agent):
        return spaces.MultiDiscrete([2, 2])

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.agents, self.steps = list(self.possible_agents), 0
        self.bits = {agent: self.random.integers(0, 2, 2) for agent in self.agents}
        return {agent: np.float32(2 * bits - 1) for agent, bits in self.bits.items()}, {}

    def step(self, actions):
        self.steps += 1
        observations = {agent: np.zeros(2, np.float32) for agent in self.agents}
        rewards = {
            agent: np.mean(actions[agent] == self.bits[agent]) - 0.5 for agent in self.agents
        }
        left = {agent: self.steps >= 2 + self.possible_agents.index(agent) for agent in self.agents}
        self.agents = [agent for agent in self.agents if not left[agent]]
        return observations, rewards, left, dict.fromkeys(left, False), {}


class Policy(torch.nn.Module):
    """Keeps its memory in state["lstm_h"], which is `hidden_size` wide."""

    def __init__(self, env, hidden_size=32):
        super().__init__()
        self.hidden_size = hidden_size
        self.gru = torch.nn.GRU(2, hidden_size, batch_first=True)
        self.actor = torch.nn.Linear(hidden_size, 4)
        self.critic = torch.nn.Linear(hidden_size, 1)

    def forward_eval(self, observations, state):
        """Act on (agents, *obs). `state` also holds the step's reward, done, mask and env_id."""
        hidden, memory = self.gru(observations[:, None], state["lstm_h"][None])
        state["lstm_h"] = memory[0]
        return self.decode(hidden)

    def forward(self, observations, state=None):
        """Learn from (segments, horizon, *obs)."""
        return self.decode(self.gru(observations)[0])

    def decode(self, hidden):
        hidden = hidden.reshape(-1, self.hidden_size)
        return self.actor(hidden).split(2, dim=1), self.critic(hidden)


if __name__ == "__main__":
    args = pufferl.load_config("recall", ["--config", str(Path(__file__).with_suffix(".ini"))])
    pufferl.train("recall", args)
    pufferl.eval("recall", {**args, "load_model_path": "latest"})
