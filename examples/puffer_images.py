"""A convolutional policy for any env of images, with their channels first, last or missing.

In this folder:
puffer-ext train ALE/Pong-v5 --policy-class puffer_images:Policy --vec.num-envs 16
"""

import torch
from torch import nn


class Policy(nn.Module):
    """For uint8 images of at least 36 by 36, and Discrete actions."""

    def __init__(self, env, hidden_size=256):
        super().__init__()
        self.shape = env.single_observation_space.shape
        sample = self.channels_first(torch.zeros(1, *self.shape))
        convolutions = nn.Sequential(
            *(nn.Conv2d(sample.shape[1], 16, 8, stride=4), nn.ReLU()),
            *(nn.Conv2d(16, 32, 4, stride=2), nn.ReLU()),
            *(nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Flatten()),
        )
        features = convolutions(sample).shape[1]
        self.body = nn.Sequential(convolutions, nn.Linear(features, hidden_size), nn.ReLU())
        self.actor = nn.Linear(hidden_size, env.single_action_space.n)
        self.critic = nn.Linear(hidden_size, 1)

    def channels_first(self, images):
        if len(self.shape) == 2:
            return images[:, None]
        return images.permute(0, 3, 1, 2) if self.shape[2] < self.shape[0] else images

    def forward(self, observations, state=None):
        hidden = self.body(self.channels_first(observations).float() / 255)
        return self.actor(hidden), self.critic(hidden)
