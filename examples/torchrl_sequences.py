"""Sequence replay on TorchRL: a recurrent network learns to predict MsPacman's rewards.

Usage: python examples/torchrl_sequences.py [ROUNDS]
"""

import sys

import torch
from stable_baselines3.common.vec_env import DummyVecEnv
from tensordict import TensorDict
from torch import nn
from torchrl.data import ReplayBuffer, SliceSampler

from puffer_ext.torchrl import CompressedStorage
from sb3_bridge.training_utils.atari import make_env

ROUNDS = int(sys.argv[1]) if len(sys.argv) > 1 else 100
ENVS, STEPS, SEQUENCES, LENGTH = 2, 64, 4, 16

torch.manual_seed(0)
envs = make_env("MsPacmanNoFrameskip-v4", ENVS, DummyVecEnv, framestack=1, seed=0)
encoder = nn.Sequential(nn.Conv2d(1, 8, 8, 8), nn.ReLU(), nn.Flatten(), nn.Linear(800, 64))
memory, head = nn.GRU(64, 64, batch_first=True), nn.Linear(64, 1)
network = nn.ModuleList([encoder, memory, head])
optimizer = torch.optim.Adam(network.parameters())

# was: storage = LazyTensorStorage(20_000, ndim=2)
storage = CompressedStorage(20_000, ndim=2)
buffer = ReplayBuffer(storage=storage, sampler=SliceSampler(slice_len=LENGTH))


def play(pixels):
    """Return (envs, steps) of random play, as a TorchRL collector would, and the last pixels."""
    steps = []
    for _ in range(STEPS):
        actions = torch.randint(envs.action_space.n, (ENVS,))
        after, reward, done = map(torch.tensor, envs.step(actions.numpy())[:3])
        following = {"pixels": after, "reward": reward[:, None], "done": done[:, None]}
        steps.append(TensorDict({"pixels": pixels, "next": following}, [ENVS]))
        pixels = after
    return torch.stack(steps, 1), pixels


pixels = torch.tensor(envs.reset())
for round_number in range(ROUNDS):
    steps, pixels = play(pixels)
    buffer.extend(steps)
    batch = buffer.sample(SEQUENCES * LENGTH)
    features = encoder(batch["next", "pixels"] / 255).view(SEQUENCES, LENGTH, -1)
    loss = (head(memory(features)[0]).ravel() - batch["next", "reward"].ravel()).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"round {round_number}: loss {loss.item():.3f}")
