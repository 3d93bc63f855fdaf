"""`auto` in a store: what it chooses, that older rows stay as they are, and its bound."""

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from puffer_ext.arrays.ndarray import column_of
from puffer_ext.auto.policy import (
    STAGED,
    Measurement,
    PixelCost,
    choose,
    sampled,
    streamed,
    with_sprites,
)
from puffer_ext.auto.survey import stack_in
from puffer_ext.engines.chunks.engine import ChunksEngine
from puffer_ext.engines.dense import DenseEngine
from puffer_ext.engines.encoding import DELTA, DENSE, FRAMES, PIXELS, Codec
from puffer_ext.engines.frames.engine import FramesEngine
from puffer_ext.engines.rows import RowType
from puffer_ext.store import HostStore
from tests.core.reference import assert_same, coarse_noise, drifting, state_of
from tests.core.test_store import codecs, extend, reloaded, replay, stacked

REPLAY, ROLLOUT = sampled(2), sampled(1)


@pytest.mark.parametrize(
    ("measured", "access", "expected"),
    [
        (Measurement(7056, 4, 0.5, 0.5, 200), REPLAY, DELTA),  # Atari
        (Measurement(7056, 4, 3.5, 0.5, 200, PixelCost(190, 3000, 25)), REPLAY, PIXELS),  # n-step
        (Measurement(21168, 1, 0.5, 0.5, 19000, PixelCost(7000, 8200, 300)), REPLAY, PIXELS),  # 3D
        (
            Measurement(12288, 1, 0.5, 0.5, 12288, PixelCost(10500, 11000, 192), 6000),
            REPLAY,
            FRAMES,
        ),
        (Measurement(4096, 1, 0.5, 0.5, 4096, PixelCost(4096, 4096, 64), 100), REPLAY, STAGED),
        (Measurement(2784, 1, 0.5, 0.5, 2100, None, 1900), REPLAY, FRAMES),  # Humanoid
        (Measurement(2784, 1, 1, 1, 2100, None, 1900), ROLLOUT, DENSE),
        (Measurement(136, 1, 0.5, 0.5, 136), REPLAY, FRAMES),  # HalfCheetah
        (Measurement(7056, 1, 1, 1, 7056, None, 7064), REPLAY, DENSE),  # unrelated noise
        (Measurement(136, 1, 1, None, 70), streamed(136), DENSE),  # Ocean's freeway
        (Measurement(472, 1, 1, None, 20), streamed(472), DELTA),  # and breakout
    ],
)
def test_the_choice(measured, access, expected):
    every = None, DENSE, DELTA, STAGED, FRAMES, PIXELS
    assert {choose(measured, current, access) for current in every} == {expected}


@pytest.mark.parametrize(
    ("measured", "expected"),
    [
        (Measurement(7056, 4, 0.5, 0.5, 250, PixelCost(230, 3000, 25)), DELTA),  # Atari
        (Measurement(7056, 4, 0.5, 0.5, 80), DELTA),
        (Measurement(7056, 4, 3.5, 0.5, 250, PixelCost(230, 3000, 25)), PIXELS),  # n-step
        (Measurement(21168, 1, 0.5, 0.5, 19000, PixelCost(7000, 8200, 300)), PIXELS),  # 3D
    ],
)
def test_under_a_compressor_the_smaller_one_wins(measured, expected):
    for current in (STAGED, PIXELS._replace(stage=STAGED.stage)):
        assert choose(measured, current, REPLAY, STAGED.stage).codec == expected.codec


@pytest.mark.parametrize(("sliding", "frames"), [(12, 2), (2, None)])
def test_halves_that_line_up_now_and_then_are_no_stack(sliding, frames):
    rows = drifting(0, 13, (1, 2, 100), 1)
    for step in range(13 - sliding, 13):
        rows[step, :, 0] = rows[step - 1, :, 1]
    found = stack_in(rows.reshape(13, 1, -1), RowType((2, 100), np.uint8), columns=1)
    assert (found and found.frames) == frames


def test_actors_that_take_turns_show_their_stack_in_one_write_of_two():
    turns = stacked(drifting(0, 10, (3, 1, 100), 1), 4, 2)[3:]
    writes = np.stack([turns[:-1], turns[1:]], axis=2).reshape(-1, 1, 400)
    assert stack_in(writes, RowType((4, 100), np.uint8), columns=2).frames == 4


def test_borderline_data_stays_where_it_is():
    borderline, access = Measurement(136, 1, 1, None, 46), streamed(136)
    assert [choose(borderline, current, access) for current in (DENSE, DELTA)] == [DENSE, DELTA]


@pytest.fixture
def rows_moved(monkeypatch):
    """A list whose last item counts the observations that any storage reads or writes."""
    counts = [0]

    def count(cls, name, rows):
        method = getattr(cls, name)

        def counting(self, *arguments):
            counts[-1] += rows(self, *arguments)
            return method(self, *arguments)

        monkeypatch.setattr(cls, name, counting)

    for cls in (ChunksEngine, DenseEngine, FramesEngine):
        count(cls, "write", lambda _, slots, *__: len(slots))
        count(cls, "read", lambda _, slots, *__: slots.size)
    return counts


@pytest.mark.parametrize("method", ["auto", "zstd1"])
def test_stacked_rows_stay_as_they_are_when_unstacked_ones_follow(method, rows_moved):
    calm = stacked(drifting(0, 2001, (1, 1, 2000), 0.005), 4, 2)
    store = replay(calm, method, rows=3000)
    before, unstacked = store.stats()["held_bytes"], drifting(1, 1001, (1, 4, 2000), 0.005)
    for t in range(1000):
        rows_moved.append(0)
        store.write(store.step(2000 + t), unstacked[t], unstacked[t + 1])
    assert max(rows_moved[1:]) < 100  # a survey's sample
    assert codecs(store) == [4, 1]
    alone = replay(unstacked, method).stats()["held_bytes"]
    until_the_look = 500 * unstacked[0].nbytes
    assert store.stats()["peak_bytes"] < before + alone + until_the_look
    for copy in (store, reloaded(store)):
        assert_same(column_of(copy, 0)[:], np.concatenate([calm[:-1], unstacked[:-1]]))


@pytest.mark.parametrize("still_envs", [1, 4])
def test_no_write_to_a_full_dense_store_does_work_in_proportion_to_it(still_envs, rows_moved):
    noise = drifting(0, 4000, (4, 200), 1).reshape(2, 2000, 4, 200)
    store = HostStore(2000, 4, (200,), np.uint8, columns=2)
    store.write_steps(0, *noise)
    assert codecs(store) == [None]
    noise[:, :, :still_envs] = 7
    for row in [*range(2000)] * 2:
        rows_moved.append(0)
        store.write(store.step(row), *noise[:, row])
    assert max(rows_moved[1:]) < 600  # of 16,000: a survey's sample, or a trial's rows
    assert store.stats()["peak_bytes"] <= 1.05 * noise.nbytes
    assert codecs(store) == [None] or still_envs == 4
    assert still_envs == 1 or store.stats()["ratio"] > 20
    assert_same(column_of(store, 1)[:], noise[1])


def peak_over_dense(spells, rows, envs, size, columns=2):
    """A spell is its batches, the share of bytes that each changes, and how many envs are still."""
    store = HostStore(rows, envs, (size,), np.uint8, columns=columns)
    dense, written, peak = np.zeros((rows, columns, envs, size), np.uint8), 0, 0
    for seed, (batches, change, still) in enumerate(spells):
        for batch in drifting(seed, batches, (envs, size), change):
            batch[:still] = 7
            row, column = divmod(written % (rows * columns), columns)
            store.write(store.batch(row, column), batch)
            dense[row, column], written = batch, written + 1
            peak = max(peak, store.stats()["peak_bytes"])
    assert_same(column_of(store, 0)[:], dense[:, 0])
    store.check()
    return peak / dense.nbytes


def test_one_still_env_among_noisy_ones_does_not_break_the_bound():
    assert peak_over_dense([(3000, 1, 1)], 500, 64, 64) <= 1.05


@pytest.mark.parametrize(("rows", "envs", "size"), [(8, 2, 2048), (200, 2, 2048), (2000, 32, 64)])
def test_data_that_turns_to_noise_does_not_break_the_bound(rows, envs, size):
    assert peak_over_dense([(3 * rows, 0.1, 0), (6 * rows, 1, 0)], rows, envs, size) <= 1.05


@given(
    rows=st.sampled_from([16, 40, 250]),
    envs=st.sampled_from([1, 5]),
    size=st.sampled_from([64, 200, 1024, 5000]),
    columns=st.integers(1, 2),
    spells=st.lists(
        st.tuples(st.integers(1, 400), st.sampled_from([0.01, 0.15, 0.6, 1]), st.integers(0, 1)),
        min_size=1,
        max_size=4,
    ),
)
def test_the_bound_that_the_manual_states(rows, envs, size, columns, spells):
    fixed = envs * (8 * size + 8000) + 25_000
    dense = rows * columns * envs * size
    assert peak_over_dense(spells, rows, envs, size, columns) <= 1.05 + fixed / dense


@pytest.mark.parametrize(("first", "then"), [(0.2, 1), (1, 0.001)], ids=["coded", "dense"])
@pytest.mark.linux
def test_a_part_gives_its_memory_back_as_its_rows_are_overwritten(first, then):
    def resident():
        return psutil.Process().memory_info().rss

    def lap(store, series, rows):
        for row in rows:
            store.write(store.batch(row, 0), series[row % len(series)])

    before, after = (drifting(0, 500, (1, 10_000), change) for change in (first, then))
    lap(HostStore(500, 1, (10_000,), np.uint8), before, range(500))  # loads the kernels
    store, empty = HostStore(10_000, 1, (10_000,), np.uint8), resident()
    lap(store, before, range(10_000))
    lap(store, after, range(8000))
    held, grown = store.stats()["held_bytes"], resident() - empty
    assert len(codecs(store)) == 2
    assert grown == pytest.approx(held, abs=8e6)
    assert held < (1.02e8 if then == 1 else 0.5e8)


def test_zstd_comes_and_goes_chunk_by_chunk():
    calm, busy = drifting(0, 201, (1, 4096), 0.005), coarse_noise(0, 201, (1, 4096))
    store = replay(calm, rows=600)
    extend(store, busy, 200)
    extend(store, calm, 400)
    meta, arrays = state_of(store)
    names = [meta["parts"][0]["codecs"][codec] for codec in arrays["0/chunks"][:, 0]]
    assert {"delta", "delta+zstd3"} <= set(names)
    assert store.stats()["held_bytes"] < busy.nbytes / 2


@pytest.mark.parametrize(
    ("share", "distinct", "current", "actual", "is_grey", "is_tried"),
    [
        (0.25, 0.5, Codec.PIXELS, 0.32, True, False),  # the busiest of Atari
        (0.05, 0.5, Codec.FRAMES, 1, True, False),  # uncoded frames say nothing of a codec
        (0.45, 0.5, Codec.PIXELS, None, True, True),
        (0.06, 0.5, Codec.DELTA, None, False, True),
        (0.06, 0.1, Codec.PIXELS, None, False, False),  # most frames come again, as in MiniGrid
    ],
)
def test_sprites_are_tried_only_on_busy_frames(share, distinct, current, actual, is_grey, is_tried):
    width = 84 * 84
    measured = Measurement(width, 4, 1, distinct, width, PixelCost(share * width, width, 100))
    found = with_sprites(measured, current, actual and actual * width, 2, is_grey, lambda: 100)
    assert (found.sprite_bytes is not None) is is_tried
