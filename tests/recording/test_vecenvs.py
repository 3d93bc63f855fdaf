"""Recordings of PufferLib's real vecenvs, against logs that the envs keep themselves."""

import copy
from contextlib import closing

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer

from puffer_ext import vector
from puffer_ext.files import Recording, recorder
from puffer_ext.files.vecenv import record
from puffer_ext.trainer.upstream.library import pufferlib
from sb3_bridge import CompressedDictReplayBuffer, CompressedReplayBuffer
from tests.files.support import joined
from tests.recording.envs import Native, Party, Solo, assert_equal_to_log
from tests.workflow.toys import Sampled

WORKERS = {"backend": "Multiprocessing", "overwork": True}
LAYOUTS = {
    "serial": {"backend": "Serial", "num_envs": 3},
    "two-blocks": WORKERS | {"num_envs": 4, "num_workers": 2, "batch_size": 2},
    "all-workers": WORKERS | {"num_envs": 2, "num_workers": 2, "batch_size": 2},
}


@pytest.fixture
def play(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_SHARD_STEPS", 7)

    def play(env, layout, make=vector.make, **env_kwargs):
        vecenv = make(env, env_kwargs={"log": tmp_path, **env_kwargs}, **layout)
        with closing(record(vecenv, tmp_path / "recording")) as vecenv:
            vecenv.action_space.seed(0)
            vecenv.async_reset(0)
            for _ in range(60):
                vecenv.recv()
                vecenv.send(vecenv.action_space.sample())
        recording = Recording(tmp_path / "recording")
        assert_equal_to_log(recording, tmp_path, vecenv.num_agents)
        return recording

    return play


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("env", [Solo, Party, Native])
def test_recorded_transitions_equal_the_envs_own_log(play, env, layout):
    recording = play(env, LAYOUTS[layout])
    assert recording.final_observations == (env is not Native)
    every = joined(recording.batches(every_step=True))
    assert every.truncations.any()
    assert every.masks.all() == (env is not Party)
    assert every.acted.all() == (env is Native)


def test_batches_whose_workers_change(play):
    pool = {"num_envs": 3, "num_workers": 3, "batch_size": 2, "zero_copy": False, "overwork": True}
    layout = pool | {"backend": pufferlib.vector.Multiprocessing}
    rows = joined(play(Native, layout, make=pufferlib.vector.make).batches(every_step=True))
    assert np.bincount(rows.agents).tolist() == [39] * 6


def test_continuous_actions_of_a_bare_native_env(play):
    assert play(Native, {}, continuous=True).action_space.shape == (2,)


@pytest.mark.parametrize("env", [Solo, Party, Native])
def test_an_sb3_buffer_holds_only_true_transitions(play, env, tmp_path):
    recording = play(env, LAYOUTS["serial"])
    buffer = CompressedReplayBuffer.from_recording(tmp_path / "recording", device="cpu")
    assert buffer.size() == len(recording)
    np.random.seed(0)
    batch = buffer.sample(5000)
    before, after = batch.observations.numpy(), batch.next_observations.numpy()
    _, episode, step = before.T
    ended, by_truncation = step == episode % 5, episode % 3 == 0
    assert (step <= episode % 5).all()
    assert (batch.dones.numpy()[:, 0] == (ended & ~by_truncation)).all()
    assert (batch.rewards.numpy() == 10 * (step[:, None] + 1) - 7 * batch.actions.numpy()).all()
    assert (ended & by_truncation).any() == (env is not Native)
    shown = ~ended | (env is not Native)
    assert (after[shown] - before[shown] == [0, 0, 1]).all()


@pytest.mark.parametrize("backend", ["Serial", "Multiprocessing"])
def test_a_dict_recording_loads_as_a_dict_when_asked(tmp_path, backend):
    space = spaces.Dict(
        alive=spaces.Box(0, 1, (3,), bool),
        bits=spaces.MultiBinary(5),
        far=spaces.Box(-9, 9, (2,), np.float64),
        kind=spaces.Discrete(500),
        picks=spaces.MultiDiscrete([5, 400]),
        view=spaces.Box(0, 255, (3, 5, 5), np.uint8),
    )
    vecenv = record(vector.make(lambda: Sampled(space), backend=backend), tmp_path)
    vecenv.reset(seed=4)
    twin = Sampled(copy.deepcopy(space))
    stock = DictReplayBuffer(9, space, twin.action_space, "cpu")
    seen = twin.reset(seed=4)[0]
    for _ in range(9):
        vecenv.step(np.ones(1, int))
        last, seen = seen, twin.step(1)[0]
        stock.add(
            *({key: np.array([o[key]]) for key in o} for o in (last, seen)), np.ones(1), 0, 0, [{}]
        )
    vecenv.close()
    with pytest.warns(UserWarning, match="end of an episode"):
        ours = CompressedDictReplayBuffer.from_recording(tmp_path, device="cpu")
    assert ours.observation_space == space
    for name in ("observations", "next_observations"):
        for key, expected in getattr(stock, name).items():
            np.testing.assert_array_equal(getattr(ours, name)[key][:], expected, strict=True)
