"""`resize` along time keeps the rows that stay, and new ones are zeros."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import puffer_ext
from puffer_ext.errors import UsageError
from puffer_ext.store import mover
from tests.core.reference import assert_same, drifting, scrolling
from tests.forking import in_fork


@given(
    dtype=st.sampled_from([np.float32, torch.float32]),
    envs=st.sampled_from([(), (2,)]),
    method=st.sampled_from(["auto", "none", "zstd1"]),
    turns=st.lists(st.tuples(st.integers(0, 90), st.integers(0, 3), st.booleans()), max_size=8),
)
def test_any_sizes_and_writes_give_what_a_dense_array_does(dtype, envs, method, turns):
    pair = puffer_ext.zeros_pair((1, *envs), (20, 20), dtype, compression=method)
    dense = np.zeros((2, *pair[0].shape), np.float32)
    for turn, (steps, kind, reloads) in enumerate(turns):
        pair[turn % 2].resize((steps, *dense.shape[2:]), refcheck=False)
        dense = np.pad(
            dense[:, :steps],
            [(0, 0), (0, max(0, steps - dense.shape[1]))] + [(0, 0)] * (dense.ndim - 2),
        )
        rows = drifting(turn, steps // 2, dense.shape[2:]) / np.float32([1, 255, 7, 1][kind])
        dense[kind % 2, steps - len(rows) :] = rows
        pair[kind % 2][steps - len(rows) :] = (
            rows if dtype is np.float32 else torch.from_numpy(rows)
        )
        if reloads and steps == max(own[0] for own in turns[: turn + 1]) > 0:
            pair = pickle.loads(pickle.dumps(pair)) if turn % 2 else copy.deepcopy(pair)
        for ours, expected in zip(pair, dense, strict=True):
            assert_same(np.asarray(ours[np.arange(steps)]), expected)
    assert pair[0].shape == dense.shape[1:]


@pytest.mark.parametrize("data", ["calm", "scrolling", "scaled"])
@pytest.mark.parametrize("episode", [1, 50])
def test_an_array_that_grows_by_episodes_takes_what_a_new_one_does(data, episode, monkeypatch):
    rows = (
        scrolling(0, 1500, (3, 32, 32))[:, 0]
        if data == "scrolling"
        else drifting(0, 1500, (3, 32, 32), 0.01)
    )
    rows = rows / np.float32(127.5) - 1 if data == "scaled" else rows
    grown, new = (puffer_ext.zeros(steps, (3, 32, 32), rows.dtype) for steps in (1, 1500))
    for start in range(0, 1500, episode):
        if start == 700:  # from here on, no old row is touched
            monkeypatch.setattr(mover.Mover, "_move", None)
        grown.resize(start + episode, 3, 32, 32)
        grown[start:] = rows[start : start + episode]
    monkeypatch.undo()
    new[:] = rows
    assert_same(grown[np.arange(1500)], rows)
    early = 1 << 18  # the rows that came while it was too small to be worth a table stay dense
    assert grown.stats()["held_bytes"] <= 1.2 * new.stats()["held_bytes"] + early


@pytest.mark.parametrize("dtype", [np.uint8, torch.uint8])
def test_it_refuses_while_rows_are_on_loan_and_loses_nothing(dtype):
    array = puffer_ext.zeros(4, 100, dtype)
    row = np.asarray(array[1])
    row[:] = 7
    with pytest.raises(UsageError, match="on loan"):
        array.resize((8, 100), refcheck=False)
    del row
    array.resize((8, 100))
    assert np.asarray(array)[:, 0].tolist() == [0, 7, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("make", "shape", "message"),
    [
        (lambda a: a, (8, 2, 50), "only its first size"),
        (lambda a: a, (-1, 2, 100), "only its first size"),
        (lambda a: a, (1 << 50, 2, 100), "too many"),
        (lambda a: a.swapaxes(0, 1), (3, 4, 100), "no view"),
        (lambda a: puffer_ext.compress(a), (8, 2, 100), "Only an array from zeros"),
        (lambda a: puffer_ext.zeros((4, 2), 100, "u1", time_axis=1), (8, 2, 100), "time first"),
    ],
)
def test_what_cannot_be_resized_is_refused(make, shape, message):
    with pytest.raises(UsageError, match=message):
        make(puffer_ext.zeros((4, 2), 100, np.uint8)).resize(shape)


@pytest.mark.linux
def test_a_forked_child_reads_an_array_that_has_grown_in_a_folder(tmp_path):
    array, rows = (
        puffer_ext.zeros(1, 100, np.uint8, storage_dir=tmp_path),
        drifting(0, 3000, (100,)),
    )
    array.resize(3000, 100)
    array[:] = rows
    assert_same(in_fork(array.__getitem__, np.arange(3000)), rows)
