"""Q-learning on Pong with randomly shifted images, in the manner of DrQ. Its replay is filled with
`np.copyto`, and one line compresses it.

Usage: python examples/drq_replay.py [STEPS]
"""

import sys

import numpy as np
import torch
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import nn

import puffer_ext
from sb3_bridge.training_utils.atari import make_env

STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 5000
CAPACITY, WARM_UP, BATCH, GAMMA, SHIFT = min(STEPS // 2, 100_000), 40, 16, 0.99, 4


class Replay:
    def __init__(self, shape):
        # was: self.obses, self.next_obses = np.zeros((2, CAPACITY, *shape), np.uint8)
        self.obses, self.next_obses = puffer_ext.zeros_pair(CAPACITY, shape, np.uint8)
        self.actions = np.zeros((CAPACITY, 1), np.int64)
        self.rewards, self.not_dones = np.zeros((2, CAPACITY, 1), np.float32)
        self.added = 0

    def arrays(self):
        return self.obses, self.next_obses, self.actions, self.rewards, self.not_dones

    def add(self, *transition):
        for array, value in zip(self.arrays(), transition, strict=True):
            np.copyto(array[self.added % CAPACITY], value)
        self.added += 1

    def sample(self):
        rows = random.integers(min(self.added, CAPACITY), size=BATCH)
        return [torch.as_tensor(array[rows]) for array in self.arrays()]


def shifted(images):
    top, left = random.integers(2 * SHIFT + 1, size=2)
    padded = nn.functional.pad(images / 255, [SHIFT] * 4, "replicate")
    return padded[..., top : top + 84, left : left + 84]


torch.manual_seed(0)
random = np.random.default_rng(0)
env = make_env("PongNoFrameskip-v4", 1, DummyVecEnv, seed=0)
network = nn.Sequential(
    *(nn.Conv2d(4, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.Flatten()),
    *(nn.Linear(32 * 9 * 9, 128), nn.ReLU(), nn.Linear(128, env.action_space.n)),
)
optimizer = torch.optim.Adam(network.parameters(), 1e-4)
replay, obs = Replay(env.observation_space.shape), env.reset()

for step in range(STEPS):
    with torch.no_grad():
        action = network(torch.as_tensor(obs) / 255).argmax(1).numpy()
    if random.random() < 0.1:
        action = random.integers(env.action_space.n, size=1)
    next_obs, reward, done, _ = env.step(action)
    replay.add(obs[0], next_obs[0], action, reward, ~done)
    obs = next_obs
    if step >= WARM_UP:
        obses, next_obses, actions, rewards, not_dones = replay.sample()
        with torch.no_grad():
            target = rewards + GAMMA * not_dones * network(shifted(next_obses)).amax(1, True)
        loss = nn.functional.smooth_l1_loss(network(shifted(obses)).gather(1, actions), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if (step + 1) % 500 == 0:
            print(f"step {step + 1}: loss {loss:.5f}")
