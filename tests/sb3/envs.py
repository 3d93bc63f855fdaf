"""Small environments for the bridge's tests."""

import itertools
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

SIDE = 36  # The smallest image that SB3's default CNN takes.


class Chase(gymnasium.Env):
    """Move a dot along a line to a target. Episodes end both by success and by time limit."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 10}
    render_mode = "rgb_array"

    def __init__(self, view="vector", continuous=False):
        self.view = view
        views = {
            "vector": spaces.Box(0, 1, (2 * SIDE,), np.float32),
            "image": spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8),
            "clock": spaces.Discrete(10),
        }
        self.observation_space = spaces.Dict(views) if view == "dict" else views[view]
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.dot = int(self.np_random.integers(8, SIDE - 8))
        self.target = self.dot + int(self.np_random.choice([-2, -1, 1, 2]))
        self.clock = 0
        return self._observe(), {}

    def step(self, action):
        discrete = isinstance(self.action_space, spaces.Discrete)
        self.dot += int(action) - 1 if discrete else round(float(action[0]))
        self.clock += 1
        arrived = self.dot == self.target
        return self._observe(), float(arrived) - 0.1, arrived, self.clock == 7 and not arrived, {}

    def action_masks(self):
        return np.array([True, self.clock % 2 == 0, True])

    def render(self):
        image = np.full((SIDE, SIDE, 3), 40, np.uint8)
        image[10:14, self.dot, 0] = image[20:24, self.target, 1] = 255
        return image

    def _observe(self):
        vector = np.zeros(2 * SIDE, np.float32)
        vector[[self.dot, SIDE + self.target]] = 1
        views = {"vector": vector, "image": self.render(), "clock": self.clock}
        return views if self.view == "dict" else views[self.view]


class Stamped(gymnasium.Env):
    """Each frame holds its episode's number in its first row, and its step's in the others."""

    action_space = spaces.Discrete(3)

    def __init__(self, lengths, shape=(12, 12, 1)):
        self.observation_space = spaces.Box(0, 255, shape, np.uint8)
        self.lengths = itertools.cycle(lengths)
        self.episode = 0

    def reset(self, *, seed=None, options=None):
        self.episode += 1
        self.length, self.clock = next(self.lengths), 0
        return self._observe(), {}

    def step(self, action):
        self.clock += 1
        return self._observe(), 1.0, False, self.clock == self.length, {}

    def _observe(self):
        frame = np.full(self.observation_space.shape, self.clock, np.uint8)
        frame.reshape(12, 12)[0] = self.episode
        return frame
