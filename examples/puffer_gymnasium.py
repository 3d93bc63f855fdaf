"""Your own Gymnasium env, with Dict observations, and your own feed-forward policy.

python puffer_gymnasium.py
puffer-ext train corridor --config puffer_gymnasium.ini
"""

from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from puffer_ext import pufferl, vector

# isort: split
# After puffer_ext, which imports pufferlib without its side effects.
from pufferlib.pytorch import nativize_dtype, nativize_tensor


class Corridor(gymnasium.Env):
    """Walk to the end of the corridor that the sign points at."""

    def __init__(self, length=7):
        self.length = length
        self.action_space = spaces.Discrete(2)
        self.observation_space = spaces.Dict(
            map=spaces.Box(0, 1, (length,), np.uint8), sign=spaces.Box(-1, 1, (1,), np.float32)
        )

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.sign, self.steps = self.length // 2, self.np_random.choice([-1, 1]), 0
        return self.observe(), {}

    def step(self, action):
        self.position += 1 if action else -1
        self.steps += 1
        at_end = self.position in (0, self.length - 1)
        reward = float(at_end and (self.position > 0) == (self.sign > 0))
        return self.observe(), reward, at_end, self.steps >= 20, {}

    def observe(self):
        cells = np.eye(self.length, dtype=np.uint8)[self.position]
        return {"map": cells, "sign": np.array([self.sign], np.float32)}


def make_env(length=7):
    return Corridor(length)


class Policy(torch.nn.Module):
    def __init__(self, env, hidden_size=32):
        super().__init__()
        self.layout = nativize_dtype(env.emulated)  # where each key lies in the flat bytes
        self.body = torch.nn.Linear(env.env.length + 1, hidden_size)
        self.actor = torch.nn.Linear(hidden_size, env.single_action_space.n)
        self.critic = torch.nn.Linear(hidden_size, 1)

    def forward(self, observations, state=None):
        keys = nativize_tensor(observations, self.layout)
        hidden = self.body(torch.cat([keys["map"].float(), keys["sign"]], dim=1)).tanh()
        return self.actor(hidden), self.critic(hidden)

    def forward_eval(self, observations, state=None):
        return self.forward(observations, state)


if __name__ == "__main__":
    args = pufferl.load_config("corridor", ["--config", str(Path(__file__).with_suffix(".ini"))])
    vecenv = vector.make(make_env, backend="Multiprocessing", num_envs=16)
    torch.manual_seed(0)
    policy = Policy(vecenv.driver_env).to(args["train"]["device"])
    trainer = pufferl.PuffeRL(args["train"], vecenv, policy)
    while trainer.epoch < trainer.total_epochs:
        trainer.evaluate()
        trainer.train()
    trainer.close()
    pufferl.eval("corridor", args, policy=policy)
