"""How tests/fixtures/files is made: `python -m tests.files.make_fixtures`, under NumPy 1.26.

Those files stand for users' files, so they are frozen. Each version of the ring adds a folder.
"""

import pickle
from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer

from puffer_ext.store.ring.state import VERSION
from sb3_bridge import CompressedReplayBuffer, CompressedRolloutBuffer, with_compression
from sb3_bridge.derived import compressed_class
from tests.files.support import ENVS, KINDS, STACK, feed, make, observation, record_counter

FIXTURES = Path(__file__).parents[1] / "fixtures" / "files"
STEPS = 53
METHODS = dict(zip(KINDS, ["delta", "zstd1", "lz4-frame", "gzip1", "rle", "auto"], strict=True))


class Weighted(ReplayBuffer):
    """A user's class. The frozen pickles name it, so it must stay here."""

    def __init__(self, alpha):
        super().__init__(20 * ENVS, STACK, spaces.Box(-1e4, 1e4, (2,)), "cpu", ENVS)
        self.alpha = alpha


def changing(buffer_class):
    """A buffer whose rows are stacks, then no stacks, then noise: three parts under `auto`."""
    space = spaces.Box(0, 255, (4, 8, 8), np.uint8)
    buffer = buffer_class(100, space, spaces.Discrete(2), "cpu")
    noise = np.frombuffer(np.random.PCG64(0).random_raw(100 * 64), np.uint8)
    for step, pair in enumerate(noise.reshape(100, 2, 1, 4, 8, 8)):
        if step < 60:
            frames = np.zeros((5, 64), np.uint8)
            frames[np.arange(5), (step + np.arange(5)) % 64 if step < 20 else step % 64] = 9
            frames[:, 0] += np.arange(5, dtype=np.uint8) * (step >= 20)
            first = frames[:4].reshape(pair[0].shape)
            pair = first, (frames[1:].reshape(first.shape) if step < 20 else first)
        buffer.add(*pair, np.zeros(1), np.full(1, step), np.zeros(1), [{}])
    return buffer


def read_rollout(buffer_class, **options):
    """A rollout whose arrays `get` has flattened."""
    buffer = buffer_class(6, STACK, spaces.Discrete(2), "cpu", n_envs=ENVS, **options)
    for step in range(6):
        zeros = torch.zeros(ENVS)
        buffer.add(observation(STACK, step, ENVS), *[zeros.numpy()] * 3, zeros, zeros)
    next(buffer.get())
    return buffer


def main():
    folder = FIXTURES / f"v{VERSION}"
    folder.mkdir(parents=True)
    for kind, method in METHODS.items():
        make(kind, STEPS, compression_method=method).save(folder / f"{kind}.safetensors")
    changing(CompressedReplayBuffer).save(folder / "changing.safetensors")
    from tests.files import make_fixtures as named  # so that no pickle names `__main__`

    pickled = {
        "her": make("her", STEPS),
        "subclass": feed(compressed_class(named.Weighted)(0.9, compression_method="delta"), 0, 25),
        "rollout": read_rollout(CompressedRolloutBuffer, compression_method="delta"),
        "algorithm": with_compression(DQN, compression_method="zstd1"),
    }
    for name, value in pickled.items():
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(value, protocol=5))
    for rank, method in enumerate(["delta", "none"]):
        record_counter(folder / "recording", 20, rank=rank, method=method)


if __name__ == "__main__":
    main()
