"""A buffer's arrays take writes through views, and arrays that are assigned to it."""

import gc
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer

from puffer_ext.arrays.ndarray import StoredArray
from sb3_bridge import CompressedDictReplayBuffer, CompressedReplayBuffer, CompressedRolloutBuffer
from tests.core.reference import assert_same, drifting

IMAGE, ACTIONS = spaces.Box(0, 255, (2, 20, 20), np.uint8), spaces.Discrete(2)


def test_a_replay_that_is_filled_through_views_samples_and_pickles_as_stocks():
    frames, batches = drifting(0, 31, (2, *IMAGE.shape)), []
    for kind in (CompressedReplayBuffer, ReplayBuffer):
        buffer = kind(80, IMAGE, ACTIONS, "cpu", n_envs=2)
        held = buffer.observations[20:]
        for step in range(30):
            np.copyto(buffer.observations[step], frames[step])
            np.copyto(buffer.next_observations[step], frames[step + 1])
        buffer.pos = 29
        held[:, 0] //= 2
        buffer.add(frames[0], frames[1], np.zeros(2), np.zeros(2), np.zeros(2), [{}, {}])
        held[15] = 9
        np.random.seed(0)
        loaded = pickle.loads(pickle.dumps(buffer))
        batches.append([*buffer.sample(64)[:3], held, loaded.observations])
    for ours, stock in zip(*batches, strict=True):
        assert_same(np.asarray(ours), np.asarray(stock))


@pytest.mark.parametrize("kind", [CompressedRolloutBuffer, RolloutBuffer])
def test_the_flattened_rollout_is_a_copy(kind):
    buffer = kind(4, IMAGE, ACTIONS, "cpu", n_envs=2)
    before, buffer.full = buffer.observations, True
    next(buffer.get())
    for array in (buffer.observations, pickle.loads(pickle.dumps(buffer)).observations):
        array[1:6][4] = 7
        assert np.flatnonzero(array[[*range(8)]].any(axis=(1, 2, 3))).tolist() == [5]
    assert not before.any()


def test_an_assigned_array_is_read_only_while_the_buffer_has_its_rows():
    buffer, demos = CompressedReplayBuffer(8, IMAGE, ACTIONS), np.ones((9, 1, *IMAGE.shape), "u1")
    buffer.observations = part = demos[:8]
    for array in (demos, part):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 2
    del buffer
    gc.collect()
    part[0] = demos[1] = 2


def test_it_stays_read_only_while_any_buffer_has_its_rows():
    buffers = [CompressedReplayBuffer(8, IMAGE, ACTIONS) for _ in range(2)]
    demos = np.ones((8, 1, *IMAGE.shape), "u1")
    for buffer in (buffers[0], *buffers):
        buffer.observations = demos
    del buffers[0]
    gc.collect()
    assert not demos.flags.writeable
    del buffers, buffer
    gc.collect()
    assert demos.flags.writeable


@pytest.mark.parametrize("loaded", [False, True])
def test_an_array_that_is_assigned_to_a_key_is_compressed(loaded):
    buffer = CompressedDictReplayBuffer(900, spaces.Dict(image=IMAGE), ACTIONS)
    buffer = pickle.loads(pickle.dumps(buffer)) if loaded else buffer
    demos = drifting(0, 900, (1, *IMAGE.shape), 0.01)
    buffer.observations["image"] = demos
    buffer.next_observations.update(image=demos)
    assert {type(buffer.observations["image"]), type(buffer.next_observations["image"])} == {
        StoredArray
    }
    assert buffer.stats()["held_bytes"] < demos.nbytes
    assert_same(np.asarray(pickle.loads(pickle.dumps(buffer)).observations["image"]), demos)
