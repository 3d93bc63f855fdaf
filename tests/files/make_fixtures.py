"""How tests/fixtures/files is made: `python -m tests.files.make_fixtures`, under NumPy 1.26.

Those files stand for users' files, so they are frozen. Each version of the store adds a folder.
"""

import pickle
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer

from puffer_ext.store.state import VERSION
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


def pictures(buffer_class, **options):
    """Stacks of a channel-last picture that scrolls, comes back, and is then noise for a while."""
    space = spaces.Box(0, 255, (20, 20, 6), np.uint8)
    buffer = buffer_class(40, space, spaces.Discrete(2), "cpu", **options)
    raw = np.frombuffer(np.random.PCG64(0).random_raw(1000), np.uint8)
    ground = np.cumsum(raw[:1200].reshape(20, 60, 1) % 3, axis=1, dtype=np.uint8)
    frames = [ground[:, at : at + 20] + np.uint8([0, 9, 70]) for at in [*range(32), 30, 28, 31]]
    frames += [*raw[:2400].reshape(2, 20, 20, 3)]
    frames += [raw[:12].reshape(4, 3)[raw[:100] % 4].repeat(4, axis=0).reshape(20, 20, 3)]
    frames += [np.tile(raw[:21], 58)[:1200].reshape(3, 20, 20).transpose(1, 2, 0)]
    stacks = [np.concatenate(pair, axis=-1)[None] for pair in pairwise(frames)]
    for step, pair in enumerate(pairwise(stacks)):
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
    for method in ("auto", "zstd1"):
        buffer = pictures(CompressedReplayBuffer, compression_method=method)
        buffer.save(folder / f"pictures-{method}.safetensors")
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
