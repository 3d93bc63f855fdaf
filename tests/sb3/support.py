"""Data, and comparisons with stock, shared by the bridge's tests."""

import copy

import numpy as np
import torch
from gymnasium import spaces

from sb3_bridge import CompressedDictReplayBuffer, CompressedReplayBuffer

ACTIONS = spaces.Discrete(3)
IMAGE = spaces.Box(0, 255, (4, 12, 12), np.uint8)
MIXED = spaces.Dict(
    image=IMAGE,
    vector=spaces.Box(-np.inf, np.inf, (20,), np.float32),
    count=spaces.Box(0, 2**40, (1,), np.int64),
    place=spaces.Discrete(500),
)


def assert_same(ours, stock, where="value"):
    """Assert equal types, dtypes, shapes and bytes, through any nesting."""
    if isinstance(stock, dict):
        assert list(ours) == list(stock), where
        for key in stock:
            assert_same(ours[key], stock[key], f"{where}[{key!r}]")
        return
    assert type(ours) is type(stock), where
    if isinstance(stock, tuple | list):
        names = getattr(stock, "_fields", range(len(stock)))
        for name, mine, theirs in zip(names, ours, stock, strict=True):
            assert_same(mine, theirs, f"{where}.{name}")
    elif isinstance(stock, torch.Tensor):
        assert ours.is_contiguous() or not stock.is_contiguous(), where
        assert_same(ours.detach().numpy(), stock.detach().numpy(), where)
    elif isinstance(stock, np.ndarray):
        assert (ours.dtype, ours.shape) == (stock.dtype, stock.shape), where
        np.testing.assert_array_equal(ours, stock, err_msg=where)
        assert ours.tobytes() == stock.tobytes(), where
    else:
        assert ours == stock, where


def seeded(draw, seed=0):
    """Return what `draw` gives from a seeded global generator, and the generator's next number."""
    np.random.seed(seed)
    return draw(), np.random.random()


def assert_same_samples(ours, stock, batch_size=64, env=None, seed=0):
    assert_same(
        seeded(lambda: ours.sample(batch_size, env), seed),
        seeded(lambda: stock.sample(batch_size, env), seed),
    )


def read_all(buffer, name):
    """Return every live row of a replay buffer's observation array `name`, time first."""
    rows, envs = np.divmod(np.arange(buffer.size() * buffer.n_envs), buffer.n_envs)
    source = getattr(buffer, name)
    if isinstance(source, dict):
        return {key: part[rows, envs] for key, part in source.items()}
    return source[rows, envs]


def assert_same_rows(ours, stock):
    assert (ours.pos, ours.full) == (stock.pos, stock.full)
    for name in ("observations", "next_observations"):
        if hasattr(stock, name):
            assert_same(read_all(ours, name), read_all(stock, name), name)


def replay_pair(space, size=8, n_envs=1, method="auto", **kwargs):
    """Return a compressed replay buffer for `space` and its stock twin."""
    cls = CompressedDictReplayBuffer if isinstance(space, spaces.Dict) else CompressedReplayBuffer
    arguments = (size * n_envs, space, ACTIONS, "cpu", n_envs)
    return (
        cls(*arguments, compression_method=method, **kwargs),
        cls.stock_class(*arguments, **kwargs),
    )


def add(buffers, obs, next_obs, done=False, timeout=False, reward=0.5):
    """Add one step to each replay buffer."""
    for buffer in buffers:
        ones = np.ones(buffer.n_envs)
        infos = [{"TimeLimit.truncated": bool(flag)} for flag in ones * timeout]
        pair = copy.copy(obs), copy.copy(next_obs)  # Stock reshapes the parts of a dict in place.
        buffer.add(*pair, ones.astype(np.int64), ones * reward, ones * done, infos)


class Drift:
    """Batches of observations that change a little at each step, as real ones do."""

    def __init__(self, space, n_envs, seed=0):
        self.space, self.n_envs = space, n_envs
        self.rng = np.random.default_rng(seed)
        self.now = self._random(space)

    def _random(self, space):
        if isinstance(space, spaces.Dict):
            return {key: self._random(part) for key, part in space.items()}
        space.seed(int(self.rng.integers(2**31)))
        return np.stack([space.sample() for _ in range(self.n_envs)])

    def _mixed(self, old, new):
        if isinstance(old, dict):
            return {key: self._mixed(old[key], new[key]) for key in old}
        return np.where(self.rng.random(old.shape) < max(0.05, 1 / old[0].size), new, old)

    def step(self):
        self.now = self._mixed(self.now, self._random(self.space))
        return self.now

    def jump(self):
        self.now = self._random(self.space)
        return self.now


def play(buffers, drift, steps):
    """Add `steps` steps with episode ends, of both kinds, to each replay buffer."""
    for _ in range(steps):
        done = drift.rng.random(drift.n_envs) < 0.2
        timeout = done & (drift.rng.random(drift.n_envs) < 0.5)
        add(buffers, drift.now, drift.step(), done, timeout, drift.rng.normal())
        if done.any():
            drift.step()


def feed(buffers, env, steps):
    """Add random steps of a VecEnv to each replay buffer as SB3 does, yielding after each."""
    env.seed(0)
    env.action_space.seed(0)
    obs = env.reset()
    for _ in range(steps):
        actions = np.array([env.action_space.sample() for _ in range(env.num_envs)])
        after, rewards, dones, infos = env.step(actions)
        final = _with_final_observations(after, infos)
        for buffer in buffers:
            buffer.add(obs, final, actions, rewards, dones, infos)
        obs = after
        yield


def _with_final_observations(batch, infos, key=None):
    if isinstance(batch, dict):
        return {key: _with_final_observations(batch[key], infos, key) for key in batch}
    batch = batch.copy(order="K")
    for env, info in enumerate(infos):
        if (final := info.get("terminal_observation")) is not None:
            batch[env] = final if key is None else final[key]
    return batch
