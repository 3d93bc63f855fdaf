"""Learn the discrete actions in a recording, through a shuffling DataLoader.

Usage: python examples/behaviour_cloning.py RECORDING
"""

import math
import sys

import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from puffer_ext.files import Recording

if __name__ == "__main__":
    torch.manual_seed(0)
    recording = Recording(sys.argv[1])
    # A sampler of whole batches spares torch from stacking their rows one by one.
    batches = BatchSampler(RandomSampler(recording), 256, drop_last=False)
    loader = DataLoader(recording, None, sampler=batches, num_workers=2, persistent_workers=True)

    inputs, actions = math.prod(recording.observation_space.shape), recording.action_space.n
    policy = nn.Sequential(nn.Flatten(), nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, actions))
    optimizer = torch.optim.Adam(policy.parameters(), 3e-3)
    for epoch in range(5):
        total = 0.0
        for batch in loader:
            logits = policy(batch.observations.float())
            loss = nn.functional.cross_entropy(logits, batch.actions.long())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"Epoch {epoch}: loss {total / len(loader):.4f}")
