"""Frames are shared however the writes to a flat ring are batched."""

import copy

import numpy as np
import pytest
import torch

import puffer_ext
from tests.core.reference import assert_same, drifting
from tests.core.test_store import stacked

ROWS, FRAME = 1200, (1, 40, 50)


def play(envs):
    """obs and next_obs, with the envs taking turns."""
    series = stacked(drifting(0, ROWS // envs + 1, (envs, *FRAME), 0.02), 4, 2)
    return [part.reshape(ROWS, *series.shape[2:]) for part in (series[:-1], series[1:])]


def held_after(both, sizes, order=(0, 1), wrap=np.asarray):
    pair, start = puffer_ext.zeros_pair(ROWS, both[0].shape[1:], wrap(both[0]).dtype), 0
    while start < ROWS:
        rows = slice(start, start := start + next(sizes))
        for column in order:
            pair[column][rows] = wrap(both[column][rows])
    for array, expected in zip(pair, both, strict=True):
        assert_same(np.asarray(array[np.arange(ROWS)]), expected)
    return pair[0].stats()["held_bytes"]


def always(size):
    return iter(lambda: size, None)


@pytest.mark.parametrize("envs", [4, 16])
def test_a_pair_in_batches_takes_what_it_does_row_by_row(envs):
    both, random = play(envs), np.random.default_rng(0)
    most = 1.1 * held_after(both, always(1))
    assert held_after(both, always(envs)) < most < both[0].nbytes / 10
    assert held_after(both, iter(random.integers(1, envs + 1, ROWS).tolist())) < most
    assert held_after(both, always(envs), order=(1, 0)) < most
    assert held_after(both, always(envs), wrap=torch.from_numpy) < most


@pytest.mark.parametrize("size", [100, ROWS])
def test_whole_columns_take_what_steps_do(size):
    both = play(1)
    assert held_after(both, always(size)) < 1.2 * held_after(both, always(1))


@pytest.mark.parametrize("envs", [4, 16])
def test_one_array_finds_the_stacks_of_envs_that_take_turns(envs):
    obs = play(envs)[0]
    array = puffer_ext.zeros(ROWS, obs.shape[1:], np.uint8)
    for start in range(0, ROWS, envs):
        array[start : start + envs] = obs[start : start + envs]
    assert_same(array[np.arange(ROWS)], obs)
    assert array.stats()["ratio"] > 12


def test_nobody_can_tell_that_a_column_waits():
    random, pair = np.random.default_rng(0), puffer_ext.zeros_pair((200, 2), 100, np.uint8)
    dense, rows = np.zeros((2, 200, 2, 100), np.uint8), np.arange(3)
    for turn in range(600):
        if random.random() < 0.5:
            rows = (random.integers(200) + np.arange(random.integers(1, 12))) % 200
        column, values = random.integers(2), drifting(turn, len(rows), (2, 100))
        pair[column][rows] = dense[column, rows] = values
        values[:] = 0
        if turn % 7 == 0:
            seen = copy.deepcopy(pair) if turn % 5 == 0 else pair
            assert_same(np.stack([array[np.arange(200)] for array in seen]), dense)
    pair[0].store.check()


def test_wide_rows_are_not_left_dense_where_deltas_save_two_fifths():
    steps, options = drifting(0, 300, (4, 7000), 0.45), {"time_axis": 1}
    array, delta = (
        puffer_ext.zeros((4, 300), 7000, "u1", compression=name, **options)
        for name in ("auto", "delta")
    )
    for step, batch in enumerate(steps):
        array[:, step] = delta[:, step] = batch
    assert array.stats()["ratio"] > 0.95 * delta.stats()["ratio"] > 1.35
