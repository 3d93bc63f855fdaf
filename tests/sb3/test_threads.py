"""Adding, sampling, saving and pickling from several threads. Every value names its step."""

import copy
import itertools
import pickle
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, Event

import numpy as np
import pytest
import torch
from gymnasium import spaces

from puffer_ext.store.parts import Parts
from sb3_bridge import (
    CompressedDictReplayBuffer,
    CompressedHerReplayBuffer,
    CompressedNStepReplayBuffer,
    CompressedReplayBuffer,
    CompressedRolloutBuffer,
)
from tests.files.support import GoalRewards

PATIENCE = 60  # seconds; only a hang comes near it
ROWS, ENVS = 64, 2
ACTIONS = spaces.Box(0, 2**24, (1,), np.float32)


def box(*shape):
    return spaces.Box(0, 2**31 - 1, shape, np.int32)


FRAME, VECTOR = box(1, 42, 42), box(5)
KINDS = {
    "frames": (CompressedReplayBuffer, FRAME, {}),
    "zstd": (CompressedReplayBuffer, FRAME, {"compression_method": "zstd1"}),
    "vectors": (CompressedReplayBuffer, VECTOR, {}),
    "dict": (CompressedDictReplayBuffer, spaces.Dict(a=box(4, 256), b=VECTOR), {}),
    "n-step": (CompressedNStepReplayBuffer, FRAME, {"n_steps": 2, "gamma": 0.0}),
    "one-array": (
        CompressedReplayBuffer,
        FRAME,
        {"optimize_memory_usage": True, "handle_timeout_termination": False},
    ),
    "her": (
        CompressedHerReplayBuffer,
        spaces.Dict(observation=FRAME, achieved_goal=VECTOR, desired_goal=VECTOR),
        {"env": GoalRewards(), "n_sampled_goal": 0},
    ),
}


@pytest.fixture(autouse=True)
def _switch_threads_often():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def observation(space, steps):
    """Mostly still, with the step at both ends and at a place that moves."""
    if isinstance(space, spaces.Dict):
        return {key: observation(part, steps) for key, part in space.items()}
    batch = np.full((len(steps), np.prod(space.shape)), 7, np.int32)
    batch[:, 0] = batch[:, -1] = batch[np.arange(len(steps)), steps % batch.shape[1]] = steps
    return batch.reshape(-1, *space.shape)


def add(buffer, step):
    space, steps = buffer.observation_space, np.full(ENVS, step)
    ends = np.full(ENVS, step % 4 == 3)
    pair = observation(space, steps), observation(space, steps + 1)
    buffer.add(*pair, steps[:, None], steps, ends, [{}] * ENVS)


def make(kind):
    cls, space, kwargs = KINDS[kind]
    buffer = cls(ROWS * ENVS, space, ACTIONS, device="cpu", n_envs=ENVS, **kwargs)
    for step in range(ROWS):
        add(buffer, step)
    return buffer


def assert_whole(buffer):
    batch = buffer.sample(32)
    steps = batch.actions.numpy().ravel().astype(np.int64)
    assert batch.rewards.ravel().tolist() == steps.tolist()
    following = steps + 1
    if isinstance(buffer, CompressedNStepReplayBuffer):
        following = batch.next_observations.flatten(1)[:, 0].numpy()
        assert {*(following - steps).tolist()} <= {1, 2}
    for found, own in ((batch.observations, steps), (batch.next_observations, following)):
        expected = observation(buffer.observation_space, own)
        for key in expected if isinstance(expected, dict) else [...]:
            np.testing.assert_array_equal(found[key], expected[key])


def beside(background, *jobs):
    """Repeat each of `background` on a thread of its own until each of `jobs` has ended on its."""
    finished = Event()

    def repeat(work):
        while not finished.is_set():
            work()

    with ThreadPoolExecutor(len(background) + len(jobs)) as pool:
        repeating = [pool.submit(repeat, work) for work in background]
        try:
            for running in [pool.submit(job) for job in jobs]:
                running.result(PATIENCE)
        finally:
            finished.set()
        for running in repeating:
            running.result(PATIENCE)


@pytest.mark.parametrize("kind", KINDS)
def test_rows_are_whole_while_others_add(kind):
    buffer, steps = make(kind), itertools.count(ROWS)
    # These kinds join each row to the next, which only one actor can keep in order.
    actors = 1 if kind in ("n-step", "one-array") else 2

    def sample():
        for _ in range(100):
            assert_whole(buffer)

    beside([lambda: add(buffer, next(steps))] * actors, sample, sample)
    assert next(steps) > ROWS
    assert buffer.pos == (next(steps) - 1) % ROWS


@pytest.mark.parametrize("kind", KINDS)
def test_files_and_pickles_are_of_one_moment(kind, tmp_path):
    buffer, steps = make(kind), itertools.count(ROWS)

    def loaded():
        buffer.save(tmp_path / "buffer")
        return CompressedReplayBuffer.load(tmp_path / "buffer", "cpu", env=GoalRewards())

    def check(duplicate):
        for _ in range(5):
            twin = duplicate()
            if kind == "her" and twin.env is None:
                twin.set_env(GoalRewards())
            assert_whole(twin)
            assert (np.diff(np.roll(twin.rewards[:, 0], -twin.pos)) == 1).all()
            assert not twin.timeouts.any()

    copies = loaded, lambda: pickle.loads(pickle.dumps(buffer)), lambda: copy.deepcopy(buffer)
    busy = [lambda: add(buffer, next(steps)), lambda: assert_whole(buffer)]
    beside(busy, *(lambda duplicate=duplicate: check(duplicate) for duplicate in copies))


def test_an_index_beside_add_gives_whole_observations():
    buffer, steps = make("frames"), itertools.count(ROWS)

    def read():
        for _ in range(100):
            rows = buffer.observations[np.arange(ROWS), 0]
            np.testing.assert_array_equal(rows, observation(FRAME, rows[:, 0, 0, 0]))

    beside([lambda: add(buffer, next(steps))], read)


def test_a_rollout_is_pickled_whole_while_it_fills():
    buffer = CompressedRolloutBuffer(ROWS, FRAME, ACTIONS, "cpu", n_envs=ENVS)
    zeros = torch.zeros(ENVS)

    def step():
        if buffer.full:
            buffer.reset()
        steps = np.full(ENVS, buffer.pos + 1)
        buffer.add(observation(FRAME, steps), steps, steps, zeros.numpy(), zeros, zeros)

    def check():
        for _ in range(20):
            twin = pickle.loads(pickle.dumps(buffer))
            expected = [*range(1, twin.pos + 1)] + [0] * (ROWS - twin.pos)
            assert twin.rewards[:, 0].tolist() == expected
            assert twin.observations[:, 0, 0, 0, 0].tolist() == expected

    beside([step], check)


@pytest.mark.parametrize("kind", ["frames", "vectors", "n-step"])
def test_samplers_decode_side_by_side(kind, monkeypatch):
    buffer, both, read = make(kind), Barrier(2, timeout=PATIENCE), Parts.read
    monkeypatch.setattr(Parts, "read", lambda *args: (both.wait(), read(*args))[1])
    beside([], lambda: assert_whole(buffer), lambda: assert_whole(buffer))
    assert not both.broken


@pytest.mark.parametrize("keep", [lambda buffer: buffer.save("buffer"), pickle.dumps])
@pytest.mark.linux
def test_a_signal_handler_in_the_middle_of_add_is_refused_and_nothing_is_lost(keep):
    class Signalling(dict):
        def get(self, *_):
            signal.raise_signal(signal.SIGUSR1)
            return False

    def handler(*_):
        with pytest.raises(RuntimeError, match="signal handler") as refusal:
            keep(buffer)
        refusals.append(refusal)

    buffer, refusals, steps = make("frames"), [], np.full(ENVS, ROWS)
    pair = observation(FRAME, steps), observation(FRAME, steps + 1)
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        buffer.add(*pair, steps, steps, steps * 0, [Signalling(), {}])
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert (len(refusals), buffer.pos, buffer.rewards[0, 0]) == (1, 1, ROWS)
    keep(buffer)
    assert_whole(buffer)
