"""Run by test_memory.py in a process of its own. Prints growths of resident memory, in bytes."""

import resource
import warnings

import numpy as np
import psutil
from gymnasium import spaces

from sb3_bridge import CompressedReplayBuffer

SPACE = spaces.Box(0, 255, (4, 84, 84), np.uint8)


def fill(buffer, steps):
    """Add stacked frames of a square that moves over a still background."""
    obs = np.zeros((1, *SPACE.shape), np.uint8)
    for step in range(steps):
        frame = np.full((1, 1, 84, 84), 90, np.uint8)
        frame[..., step % 53 : step % 53 + 30, step % 47 : step % 47 + 30] = step % 251
        next_obs = np.concatenate([obs[:, 1:], frame], axis=1)
        buffer.add(obs, next_obs, np.zeros(1), np.zeros(1), np.zeros(1), [{}])
        obs = next_obs


def resident():
    return psutil.Process().memory_info().rss


def main():
    resource.setrlimit(resource.RLIMIT_DATA, (4 * 10**9, 4 * 10**9))
    warnings.simplefilter("error", UserWarning)
    store = CompressedReplayBuffer(2000, SPACE, spaces.Discrete(2), "cpu")
    fill(store, 4000)
    store.sample(32)

    before = resident()
    million = CompressedReplayBuffer(1_000_000, SPACE, spaces.Discrete(2), "cpu")
    fill(million, 2000)
    million.sample(32)
    print(resident() - before)

    before = resident()
    for _ in range(500):
        million.sample(32)
    print(resident() - before)

    before = resident()
    fill(store, 10 * 2000)
    print(resident() - before)


if __name__ == "__main__":
    main()
