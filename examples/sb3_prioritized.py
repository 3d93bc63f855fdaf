"""DQN with prioritized replay. Both subclasses are written for stock SB3, and one line compresses.

Usage: python examples/sb3_prioritized.py [STEPS]
"""

import sys

import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_bridge import with_compression
from sb3_bridge.training_utils.atari import make_env

ALPHA, BETA = 0.6, 0.4


class PrioritizedBuffer(ReplayBuffer):
    """For one env. It draws in time that grows with its size, where a sum tree would not."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.priorities, self.highest = np.zeros(self.buffer_size), 1.0

    def add(self, *args, **kwargs):
        self.priorities[self.pos] = self.highest
        super().add(*args, **kwargs)

    def draw(self, batch_size):
        chances = self.priorities / self.priorities.sum()
        rows = np.random.choice(self.buffer_size, batch_size, p=chances)
        weights = (chances[rows] ** -BETA).astype(np.float32)
        return self._get_samples(rows), rows, self.to_torch(weights / weights.max())

    def update(self, rows, errors):
        self.priorities[rows] = (np.abs(errors) + 1e-6) ** ALPHA
        self.highest = max(self.highest, self.priorities[rows].max())


class PrioritizedDQN(DQN):
    def train(self, gradient_steps, batch_size=32):
        self.policy.set_training_mode(True)
        for _ in range(gradient_steps):
            batch, rows, weights = self.replay_buffer.draw(batch_size)
            with torch.no_grad():
                best = self.q_net_target(batch.next_observations).amax(1, keepdim=True)
                target = batch.rewards + self.gamma * (1 - batch.dones) * best
            errors = (self.q_net(batch.observations).gather(1, batch.actions) - target).ravel()
            self.policy.optimizer.zero_grad()
            (weights * errors.square()).mean().backward()
            self.policy.optimizer.step()
            self.replay_buffer.update(rows, errors.numpy(force=True))


steps = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000
env = make_env("PongNoFrameskip-v4", 1, seed=0)

# was: algorithm = PrioritizedDQN
algorithm = with_compression(PrioritizedDQN)
model = algorithm(
    "CnnPolicy", env, buffer_size=steps, replay_buffer_class=PrioritizedBuffer, seed=0
)
network = model.learn(steps).q_net
