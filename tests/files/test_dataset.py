"""A recording under an index, in a DataLoader, and episode by episode."""

import os
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from puffer_ext.errors import DamagedDataError
from puffer_ext.files import Recording, Transitions, recorder, shard
from puffer_ext.files.vecenv import record
from tests.files.make_fixtures import FIXTURES
from tests.files.support import (
    Counter,
    as_bits,
    assert_counter_rows,
    joined,
    record_counter,
    step_counter,
)
from tests.limits import lowered, open_files


@pytest.fixture(scope="module", autouse=True)
def _short_shards():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recorder, "MAX_SHARD_STEPS", 16)
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Eight shards, of two ranks with three and five agents."""
    path = tmp_path_factory.mktemp("recording")
    for rank, agents in enumerate((3, 5)):
        record_counter(path, 50, rank=rank, agents=agents)
    return path


INDICES = st.integers(-368, 367)


@given(INDICES | st.lists(INDICES) | st.lists(INDICES).map(np.int32) | st.slices(368))
def test_an_index_gives_the_rows_of_batches(folder, index):
    recording = Recording(folder)
    expected = Transitions(*(field[index] for field in joined(recording.batches())))
    assert as_bits(tuple(recording[index])) == as_bits(tuple(expected))


@pytest.mark.parametrize("index", [368, -369, [0, 368], 1.5, "x", [[0]], [True], None, (0, 1.5)])
def test_a_wrong_index_is_refused(folder, index):
    with pytest.raises(IndexError):
        Recording(folder)[index]


def test_only_the_shards_that_are_named_are_read_and_each_once(folder, monkeypatch, tmp_path):
    read, seen = shard.Shard.read, []
    monkeypatch.setattr(shard.Shard, "read", lambda *args: seen.append(read(*args)) or seen[-1])
    recording = Recording(folder, storage_dir=tmp_path)
    for index in ([0, 3], torch.tensor([5, -1]), 2):
        recording[index]
    assert len(seen) == 2 and seen[0].observations.stats()["disk_bytes"]
    assert len(pickle.dumps(recording)) < 100 + len(pickle.dumps(Recording(folder, tmp_path)))


@pytest.mark.parametrize(
    "context",
    [
        None,
        pytest.param("fork", marks=pytest.mark.linux),
        pytest.param("spawn", marks=pytest.mark.slow),
    ],
)
def test_a_shuffling_loader_gives_each_row_once(folder, context):
    recording = Recording(folder)
    recording[0]
    workers = {"num_workers": 2, "multiprocessing_context": context} if context else {}
    batches = [*DataLoader(recording, 32, shuffle=True, **workers)]
    rows = Transitions(*(torch.cat(field).numpy() for field in zip(*batches, strict=True)))
    assert_counter_rows(rows)
    places = [*zip(rows.ranks, rows.agents, rows.steps, strict=True)]
    assert len({*places}) == len(places) == len(recording) and places != sorted(places)


def spans(recording):
    episodes = [*recording.episodes()]
    for episode in episodes:
        assert episode.continues.tolist() == [True] * (len(episode.steps) - 1) + [False]
        assert len({*episode.agents}) == 1 and not episode.terminals[:-1].any()
    return sorted((own.agents[0], own.steps[0], own.steps[-1]) for own in episodes)


def test_episodes_run_across_shards(tmp_path):
    """Every other one is truncated, and that step is no true transition."""
    recording = Recording(record_counter(tmp_path, 90, agents=2, episode_steps=20))
    whole = [(0, 19), (20, 38), (40, 59), (60, 78)]
    assert spans(recording) == [(agent, *span) for agent in range(2) for span in whole]
    for episode in recording.episodes():
        assert_counter_rows(episode)


def test_an_episode_that_a_missing_shard_cuts_is_left_out(tmp_path):
    record_counter(tmp_path, 90, agents=1, episode_steps=20)
    sorted(tmp_path.glob("*.shard.*"))[1].unlink()
    with pytest.warns(UserWarning, match="missing"):
        assert spans(Recording(tmp_path)) == [(0, 40, 59), (0, 60, 78)]


def test_so_is_one_that_a_reset_or_the_end_of_a_run_cuts(tmp_path):
    for _ in range(2):
        vecenv = record(Counter(1, 6), tmp_path)
        for steps in (9, 8):
            vecenv.reset()
            step_counter(vecenv, steps)
        vecenv.close()
    assert spans(Recording(tmp_path)) == [(0, 0, 5), (0, 0, 5), (0, 9, 14), (0, 9, 14)]


def test_a_recording_with_no_ends_says_so(tmp_path):
    with pytest.warns(UserWarning, match="no end of an episode"):
        assert not [*Recording(record_counter(tmp_path, 5)).episodes()]


def test_a_dicts_observations_come_under_their_keys():
    recording = Recording(FIXTURES / "v2/dict-recording")
    batch = next(recording.batches())
    assert batch.observations.keys() == recording._dict_rows.space.keys()
    assert as_bits(tuple(batch)) == as_bits(tuple(recording[: len(batch.rewards)]))
    for key, part in recording._dict_rows.space.items():
        assert recording[0].next_observations[key].shape == part.shape
        assert recording[[]].observations[key].shape == (0, *part.shape)
        assert next(iter(DataLoader(recording, 2))).observations[key].shape == (2, *part.shape)


def test_a_damaged_shard_is_refused_when_it_is_named(tmp_path):
    recording = Recording(record_counter(tmp_path, 40))
    last = sorted(tmp_path.glob("*.shard.*"))[-1]
    last.write_bytes(last.read_bytes()[:-1] + b"\x07")
    assert recording[0].steps == 0
    with pytest.raises(DamagedDataError, match=last.name):
        recording[-1]


@pytest.mark.linux
@pytest.mark.slow
def test_many_shards_in_a_storage_dir_keep_few_files_open(tmp_path):
    for rank, agents in enumerate((3, 5)):
        record_counter(tmp_path / "recording", 1600, rank=rank, agents=agents)
    expected = joined(Recording(tmp_path / "recording").batches())
    recording = Recording(tmp_path / "recording", storage_dir=tmp_path / "scratch")
    order = np.random.default_rng(0).permutation(len(recording))
    with lowered("RLIMIT_NOFILE", len(os.listdir("/proc/self/fd")) + 50):
        for index in (order[:3], order):
            assert as_bits(tuple(recording[index])) == as_bits(tuple(f[index] for f in expected))
    assert open_files(tmp_path / "scratch")
