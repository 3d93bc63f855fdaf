"""Any sequence of operations leaves a compressed replay buffer equal to a stock one."""

import pickle

import numpy as np
from gymnasium import spaces
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.sb3.support import add, assert_same_rows, assert_same_samples, replay_pair

SIDE = 9


class ReplayMachine(RuleBasedStateMachine):
    @initialize(
        rows=st.sampled_from([2, 3, 8, 17, 40]),
        n_envs=st.integers(1, 3),
        stack=st.sampled_from([1, 2, 4]),
        channels_last=st.booleans(),
        one_array=st.booleans(),
        method=st.sampled_from(["delta", "zstd1", "lz4-block", "rle", "auto", "none"]),
    )
    def build(self, rows, n_envs, stack, channels_last, one_array, method):
        self.rng = np.random.default_rng(0)
        self.channels_last = channels_last
        self.frames = np.zeros((n_envs, stack, SIDE, SIDE), np.uint8)
        space = spaces.Box(0, 255, self.observe().shape[1:], np.uint8)
        flags = {"optimize_memory_usage": one_array, "handle_timeout_termination": not one_array}
        self.ours, self.stock = replay_pair(space, rows, n_envs, method, **flags)

    def observe(self):
        return np.moveaxis(self.frames, 1, -1) if self.channels_last else self.frames

    def noise(self, shape):
        return self.rng.integers(0, 256, shape, np.uint8)

    @rule(steps=st.integers(1, 20), change=st.sampled_from([0, 0.05, 1]), done=st.booleans())
    def add_steps(self, steps, change, done):
        for step in range(steps):
            obs, last = self.observe(), self.frames[:, -1:]
            new = np.where(self.rng.random(last.shape) < change, self.noise(last.shape), last)
            self.frames = np.concatenate([self.frames[:, 1:], new], axis=1)
            add((self.ours, self.stock), obs, self.observe(), done and step == steps - 1)

    @rule(env=st.integers(0, 2), like_a_reset=st.booleans())
    def break_the_stream(self, env, like_a_reset):
        stack = self.frames[env % len(self.frames)]
        stack[:] = self.noise(stack.shape)
        if like_a_reset:
            stack[:-1] = 0

    @rule()
    def reset(self):
        self.ours.reset()
        self.stock.reset()

    @precondition(lambda self: self.stock.size() > 0)
    @rule(size=st.integers(1, 40), seed=st.integers(0, 99))
    def sample(self, size, seed):
        assert_same_samples(self.ours, self.stock, size, seed=seed)

    @rule()
    def pickle_and_go_on(self):
        self.ours = pickle.loads(pickle.dumps(self.ours))

    @invariant()
    def every_live_row_equals_stock(self):
        assert_same_rows(self.ours, self.stock)
        self.ours.observations.store.check()


TestReplayMachine = ReplayMachine.TestCase
TestReplayMachine.settings = settings(stateful_step_count=20)
