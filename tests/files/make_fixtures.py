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

import puffer_ext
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


def narrow_forms(zeros):
    """Arrays by the name of what holds them, in the first few of their steps."""
    ramp = (np.arange(4 * 2 * 768).reshape(4, 2, 3, 16, 16) * 7 // 5 % 256).astype(np.float32)
    numbers = ramp.reshape(4, 2, -1)[..., :32] - 100
    by_channel = ramp / np.float32([127.5, 57, 58])[:, None, None] - np.float32(1)
    forms = {
        "uint8": ramp,
        "int8": (numbers // 2).astype(np.int64),
        "uint8/255": ramp / np.float32(255),
        "uint16": (numbers + 40_000).astype(np.int32),
        "int16": numbers * 100,
        "bfloat16": numbers * np.float32(2.0**40),
        "float16": (numbers + 1000) / 64,
        "int32": numbers.astype(np.int64) << 20,
        "float32": (numbers / np.float32(7)).astype(np.float64),
        "table": by_channel,
        "table, channel-last": np.moveaxis(by_channel, 2, -1).astype(np.float16),
        "uint8, and none in the same step": ramp,
        "constant": ramp,
    }
    arrays = {}
    for name, steps in forms.items():
        length = 11_000 if name == "constant" else 100
        arrays[name] = array = zeros((length, 2), steps.shape[2:], steps.dtype)
        if name == "constant":
            array[:] = ramp[0, 0] / np.float32(3)
        array[:4] = steps
    arrays["uint8, and none in the same step"][2, 1] = np.arange(768).reshape(3, 16, 16) / 7
    return arrays


def with_views():
    """Env e has 10 * e + t at step t, and in the second array one more."""
    pair = puffer_ext.zeros_pair((2, 6), 70, np.uint8, time_axis=1, views=True)
    for step in range(6):
        for column, array in enumerate(pair):
            array[:, step] = np.uint8([[0], [10]]) + step + column
    return pair


def every_array():
    """One of each kind that `puffer_ext.save` takes."""
    raw = np.frombuffer(np.random.PCG64(0).random_raw(4000), np.uint8)
    ground = np.cumsum(raw[:4000].reshape(40, 100, 1) % 3, axis=0, dtype=np.uint8)
    frames = [ground[:, at : at + 20] + np.uint8([0, 9, 70]) for at in [*range(30), *range(9)]]
    stacks = np.stack([np.concatenate(pair, axis=-1) for pair in pairwise(frames)])
    calm = np.tile(raw[:200], (40, 1))
    calm[np.arange(40), np.arange(40) * 5] = 0
    obs, next_obs = with_views()
    tensor = puffer_ext.zeros((6, 2), 70, torch.bfloat16)
    tensor[:] = torch.from_numpy(raw[:840].reshape(6, 2, 70) % 7)
    episodes = {
        "calm": calm,
        "scrolling": np.delete(stacks, 20, axis=0),
        "numbers": np.arange(300) % 7,
        "floats": (raw[:3000] % 2 + np.arange(3000) * 16).astype(np.float32).reshape(-1, 3),
        "scaled": np.stack(frames)[:, :20] / np.float32(127.5).astype(np.float64) - 1,
        "empty": np.zeros((0, 3), np.int16),
        "torch": torch.from_numpy(calm).float(),
    }
    return {
        "obs": obs,
        "next_obs": next_obs,
        "tensor": tensor,
        "flat": tensor.transpose(0, 1).reshape(12, 70),
        **{
            name: puffer_ext.compress(steps, "delta" if name == "calm" else "auto")
            for name, steps in episodes.items()
        },
        "rewards": np.arange(6, dtype=np.float32),
        "half": torch.arange(6).view(2, 3).t().bfloat16(),
        "records": np.array([(1, 2.5)], [("step", ">i2"), ("time", "<f8")]),
        "__metadata__/é": np.array(3, np.complex64),
    }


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
        "narrowed": narrow_forms(puffer_ext.zeros),
        "zeros-views": with_views(),
        "episodes": dict([*every_array().items()][4:11]),
    }
    puffer_ext.save(folder / "arrays.safetensors", every_array())
    for name, value in pickled.items():
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(value, protocol=5))
    for rank, method in enumerate(["delta", "none"]):
        record_counter(folder / "recording", 20, rank=rank, method=method)


if __name__ == "__main__":
    main()
