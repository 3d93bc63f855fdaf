"""Shards, the reader and `from_recording`. tests/recording has the real vecenvs."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.files import Recording, recorder
from puffer_ext.files.recording import shard_paths
from puffer_ext.files.report import inspect_path
from puffer_ext.files.vecenv import record
from sb3_bridge import (
    CompressedDictReplayBuffer,
    CompressedNStepReplayBuffer,
    CompressedReplayBuffer,
)
from sb3_bridge.persistence import recordings
from tests.core.reference import scrolling
from tests.files.support import (
    Counter,
    as_bits,
    assert_counter_rows,
    joined,
    load,
    read_contents,
    record_counter,
    step_counter,
    write_contents,
)

pytestmark = pytest.mark.usefixtures("short_shards")
# Counter truncates at steps 11, 23, ..., and shows no final observation.
TRUE_STEPS = [step for step in range(50) if step % 12 != 11]


@pytest.fixture
def folder(tmp_path, short_shards):
    return record_counter(tmp_path / "run [1]", 50)


def pairs(agents, steps):
    return sorted(zip(np.ravel(agents).tolist(), np.ravel(steps).tolist(), strict=True))


@pytest.mark.parametrize("batch_size", [1, 7, 4096])
def test_the_reader_gives_each_true_transition_once(folder, batch_size):
    recording = Recording(folder)
    batches = list(recording.batches(batch_size))
    rows = joined(batches)
    assert max(len(batch.rewards) for batch in batches) <= batch_size
    assert pairs(rows.agents, rows.steps) == [(a, s) for a in range(3) for s in TRUE_STEPS]
    assert_counter_rows(rows)
    assert rows.terminals.tolist() == (rows.steps % 12 == 5).tolist()
    assert (len(recording), recording.episode_ends) == (len(rows.steps), 3 * 8)
    assert recording.observation_space == Counter.single_observation_space
    assert not recording.final_observations


@pytest.mark.parametrize("skip", [1, 57, 100])
def test_skip_leaves_out_the_oldest_rows(folder, skip):
    everything = joined(Recording(folder).batches())
    rest = joined(Recording(folder).batches(skip=skip))
    assert as_bits(list(rest)) == as_bits([field[skip:] for field in everything])


@pytest.mark.parametrize("steps", [1, 19, 20, 21, 40])
def test_no_step_is_lost_at_the_edge_of_a_shard(tmp_path, steps):
    rows = joined(Recording(record_counter(tmp_path, steps)).batches(every_step=True))
    assert pairs(rows.agents, rows.steps) == [(a, s) for a in range(3) for s in range(steps)]
    assert_counter_rows(rows)


def test_no_transition_spans_a_reset(tmp_path):
    vecenv = record(Counter(agents=1), tmp_path)
    for _ in range(2):
        vecenv.reset()
        step_counter(vecenv, 3)
        vecenv.send(np.zeros(1, int))
    vecenv.close()
    rows = joined(Recording(tmp_path).batches())
    assert rows.observations[:, 1].tolist() == [0, 1, 2] * 2
    assert rows.next_observations[:, 1].tolist() == [1, 2, 3] * 2
    assert rows.continues.tolist() == [True, True, False] * 2


def test_large_observations_close_shards_early(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_SHARD_STEPS", 1000)
    monkeypatch.setattr(recorder, "SHARD_OBSERVATION_BYTES", 2**20)
    record_counter(tmp_path, 200, agents=256, method="none")
    assert 3 < len(shard_paths(tmp_path)) < 8
    assert all(path.stat().st_size < 2 * 2**20 for path in shard_paths(tmp_path))
    assert_counter_rows(joined(Recording(tmp_path).batches()))


def test_later_runs_and_other_ranks_add_to_a_folder(tmp_path):
    for rank, steps in [(1, 2), (0, 2), (0, 3), (1, 3)]:
        record_counter(tmp_path, steps, rank=rank, agents=1)
    rows = joined(Recording(tmp_path).batches())
    assert rows.ranks.tolist() == [0, 0, 1, 1, 0, 0, 0, 1, 1, 1]
    assert_counter_rows(rows)


def test_another_env_is_refused_before_it_is_mixed_in(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(Counter, "single_action_space", spaces.Discrete(8))
    with pytest.raises(UsageError, match="differ in action_space"):
        record(Counter(), folder)
    shutil.copytree(record_counter(tmp_path / "other", 3), folder, dirs_exist_ok=True)
    with pytest.raises(UsageError, match="differ in action_space"):
        Recording(folder)


def test_stray_files_are_ignored_and_missing_or_doubled_shards_are_told(folder):
    first, second, _ = shard_paths(folder)
    for name in ("notes.txt", f"._{first.name}"):
        (folder / name).write_text("not a shard")
    second.unlink()
    with pytest.warns(UserWarning, match="steps 20 to 39 of rank 0, agents 0 to 2, are missing"):
        assert_counter_rows(joined(Recording(folder).batches()))
    shutil.copy(first, folder / f"copy of {first.name}")
    with pytest.warns(UserWarning) as caught:
        Recording(folder)
    assert "steps 0 to 19 of rank 0, agents 0 to 2, are there twice" in str(caught[0].message)


def test_a_damaged_shard_is_named(folder):
    path = shard_paths(folder)[1]
    raw = bytearray(path.read_bytes())
    raw[-1] ^= 1
    path.write_bytes(raw)
    with pytest.raises(DamagedDataError, match=f"{path.name} is damaged: .*checksum"):
        CompressedReplayBuffer.from_recording(folder)


def test_a_shard_that_denies_its_transitions_is_not_passed_over(folder):
    path = shard_paths(folder)[1]
    contents = read_contents(path)
    contents.meta["transitions"] = 0
    write_contents(path, contents)
    with pytest.raises(DamagedDataError, match="claims 0 transitions but holds 54"):
        list(Recording(folder).batches())


def test_a_folder_may_begin_with_a_tilde_as_when_it_was_recorded(folder, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(folder.parent))
    assert len(Recording(f"~/{folder.name}")) == len(Recording(folder)) > 0


def test_wrong_paths_and_arguments_are_named(folder, tmp_path):
    shard = shard_paths(folder)[0]
    for call, message in [
        (lambda: Recording(tmp_path / "absent"), "absent is not a folder"),
        (lambda: Recording(tmp_path), "has no .*files"),
        (lambda: Recording(folder).batches(0), "not 0"),
        (lambda: record(Counter(), shard), "it is a file"),
        (lambda: load(shard), "holds a 'recording-shard', not a 'replay-buffer'"),
        (lambda: CompressedReplayBuffer.from_recording(folder, 1e6), "buffer_size=1000000.0"),
        (lambda: CompressedReplayBuffer.from_recording(folder, n_envs=999), "138 true"),
        (
            lambda: CompressedReplayBuffer.from_recording(folder, handle_timeout_termination=False),
            "handle_timeout_termination",
        ),
    ]:
        with pytest.raises(UsageError, match=message):
            call()


@pytest.mark.parametrize(
    ("buffer_size", "n_envs", "kept"), [(None, 1, 138), (None, 4, 136), (1000, 5, 135), (31, 2, 30)]
)
def test_a_buffer_holds_the_newest_true_transitions(folder, buffer_size, n_envs, kept, monkeypatch):
    monkeypatch.setattr(recordings, "BATCH_BYTES", 1000)
    buffer = CompressedReplayBuffer.from_recording(folder, buffer_size, n_envs).to_stock()
    size, newest = buffer.size(), joined(Recording(folder).batches(skip=138 - kept))
    agents, steps = np.moveaxis(buffer.observations[:size, :, :2], 2, 0)
    assert (size * n_envs, buffer.full) == (kept, buffer_size != 1000)
    assert pairs(agents, steps) == pairs(newest.agents, newest.steps)
    assert (buffer.next_observations[:size, :, :2] == np.stack([agents, steps + 1], 2)).all()
    assert (buffer.actions[:size, :, 0] == (agents + steps) % 7).all()
    assert (buffer.rewards[:size] == steps + 1).all()
    assert (buffer.dones[:size] == (steps % 12 == 5)).all()


@pytest.mark.parametrize("n_envs", [1, 4])
def test_n_step_returns_never_join_steps_that_did_not_follow_each_other(folder, n_envs):
    buffer = CompressedNStepReplayBuffer.from_recording(folder, None, n_envs, gamma=1, device="cpu")
    np.random.seed(0)
    batch = buffer.sample(3000)
    agents, first = batch.observations.numpy()[:, :2].T
    next_agents, last = batch.next_observations.numpy()[:, :2].T
    assert (agents == next_agents).all()
    assert set(last - first) == {1, 2, 3}
    assert (batch.rewards.numpy()[:, 0] == (last * (last + 1) - first * (first + 1)) / 2).all()
    assert (batch.dones.numpy()[:, 0] == (last % 12 == 6)).all()


def test_an_env_that_never_flags_an_end_gives_a_warning(tmp_path):
    record_counter(tmp_path, 10, episode_steps=1000)
    with pytest.warns(UserWarning, match="flagged as the end of an episode") as caught:
        assert CompressedReplayBuffer.from_recording(tmp_path).size() == 30
    assert caught[0].filename == __file__


class Flight(Counter):
    views = scrolling(0, 61, (3, 40, 48), envs=3)
    single_observation_space = spaces.Box(0, 255, views.shape[2:], np.uint8)

    def recv(self):
        return self.views[self.clock].copy(), *super().recv()[1:]


@pytest.mark.parametrize("method", ["auto", "zstd1"])
def test_scrolling_pixels_are_recorded_small_and_exact(tmp_path, method):
    vecenv = record(Flight(episode_steps=100), tmp_path, method=method)
    vecenv.reset()
    step_counter(vecenv, 60)
    vecenv.close()
    rows = joined(Recording(tmp_path).batches())
    assert len(rows.steps) == 180
    assert np.array_equal(rows.next_observations, Flight.views[rows.steps + 1, rows.agents])
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < Flight.views.nbytes / 3


@pytest.mark.parametrize("lost", [slice(-1, None), slice(1, None)])
def test_the_last_shards_of_a_finished_recording_are_missed(tmp_path, lost):
    record_counter(tmp_path, 50)
    for path in shard_paths(tmp_path)[lost]:
        path.unlink()
    missing = f"steps {20 * len(shard_paths(tmp_path))} to 49 of rank 0, agents 0 to 2, are missing"
    assert inspect_path(tmp_path)["problems"] == [missing]
    with pytest.warns(UserWarning, match=missing):
        Recording(tmp_path)


def test_a_damaged_ending_is_reported_and_costs_no_steps(tmp_path):
    record_counter(tmp_path, 50)
    steps, (path,) = len(Recording(tmp_path)), tmp_path.glob("*.end.safetensors")
    path.write_bytes(path.read_bytes()[:-1])
    assert not inspect_path(tmp_path)["whole"]
    with pytest.warns(UserWarning, match=path.name):
        assert len(Recording(tmp_path)) == steps


def test_a_dict_buffer_needs_a_recording_that_knows_its_keys(tmp_path):
    record_counter(tmp_path, 50)
    with pytest.raises(UsageError, match="does not say where a Dict's keys lie"):
        CompressedDictReplayBuffer.from_recording(tmp_path)


def test_a_frozen_dict_recording_loads_as_a_dict():
    folder = Path(__file__).parents[1] / "fixtures/files/v2/dict-recording"
    buffer = CompressedDictReplayBuffer.from_recording(folder, device="cpu")
    assert inspect_path(folder)["whole"]
    assert buffer.observations["id"][:].ravel().tolist() == [0, 1, 1, 2, 2, 2]
    assert buffer.next_observations["t"][:, 0, 0].tolist() == [1, 1, 2, 1, 2, 3]
