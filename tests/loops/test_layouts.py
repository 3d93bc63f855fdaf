"""However the rows are laid out or picked, `zeros` holds and decodes what time-first does."""

import copy
import pickle
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import puffer_ext
from puffer_ext.errors import UsageError
from puffer_ext.store import HostStore
from tests.core.indices import REARRANGEMENTS, indices
from tests.core.reference import assert_same, drifting, scrolling
from tests.loops.test_zeros import FRAMEWORKS, FROZEN, IMAGE, as_numpy, in_framework

pytestmark = pytest.mark.filterwarnings("error", "ignore:You are using `torch.load`")  # torch 2.4

STEPS, ENVS = 200, 4


def time_first(new):
    arrays = new((STEPS, ENVS))
    return arrays, lambda t: [(t, slice(None))]


def env_first(new):
    return new((ENVS, STEPS), time_axis=1), lambda t: [((slice(None), t), slice(None))]


def taking_turns(new):
    arrays = [array.reshape(-1, *IMAGE) for array in new((STEPS, ENVS))]
    return arrays, lambda t: [(t * ENVS + env, env) for env in range(ENVS)]


def in_blocks(new):
    arrays = [array.reshape(-1, *IMAGE) for array in new((ENVS, STEPS), time_axis=1)]
    return arrays, lambda t: [(np.arange(ENVS) * STEPS + t, slice(None))]


def flattened(new):
    arrays = [array.reshape(STEPS, ENVS, -1) for array in new((STEPS, ENVS))]
    return arrays, lambda t: [(t, slice(None))]


def held(layout, framework, series, columns):
    """Over two laps. A layout gives its arrays, and each step's indices with their envs."""

    def new(lead, **options):
        made = (puffer_ext.zeros, puffer_ext.zeros_pair)[columns - 1]
        arrays = made(lead, IMAGE, framework.uint8, **options)
        return arrays if columns == 2 else [arrays]

    arrays, writes = layout(new)
    twins = [np.zeros(tuple(array.shape), np.uint8) for array in arrays]
    for t in range(2 * STEPS):
        for index, envs in writes(t % STEPS):
            for column, (array, twin) in enumerate(zip(arrays, twins, strict=True)):
                twin[index] = value = series[t + column, envs].reshape(twin[index].shape)
                array[index] = in_framework(framework, value)
    for array, twin in zip(arrays, twins, strict=True):
        assert_same(as_numpy(array), twin)
        assert_same(as_numpy(pickle.loads(pickle.dumps(array))), twin)
    return arrays[0].stats()["held_bytes"]


SERIES = {
    "calm": lambda: drifting(0, 2 * STEPS + 1, (ENVS, *IMAGE), 0.02),
    "scrolling": lambda: scrolling(0, 2 * STEPS + 1, IMAGE, envs=ENVS),
}


@FRAMEWORKS
@pytest.mark.parametrize("columns", [1, 2])
@pytest.mark.parametrize("data", SERIES)
@pytest.mark.parametrize("layout", [env_first, taking_turns, in_blocks, flattened])
def test_each_layout_holds_what_time_first_does(layout, data, columns, framework):
    ours, usual = (held(way, framework, SERIES[data](), columns) for way in (layout, time_first))
    assert ours <= 1.15 * usual + 8192  # free pages go back only when the memory is next checked


@settings(max_examples=5 * settings().max_examples)
@given(
    st.sampled_from([(), (20,), (2, 3, 4)]),
    st.sampled_from([0, 1]),
    st.booleans(),
    st.sampled_from([*REARRANGEMENTS, lambda a: a.reshape(-1, *a.shape[2:])]),
    st.data(),
)
def test_any_index_reads_and_writes_alike(item, time_axis, views, rearrange, data):
    options = {"compression": "delta", "time_axis": time_axis, "views": views}
    first, whole = puffer_ext.zeros_pair((6, 2), item, np.float32, **options)
    whole[:] = dense_whole = np.arange(whole.size, dtype=np.float32).reshape(whole.shape)
    stored, dense = rearrange(whole), rearrange(dense_whole)
    if views and data.draw(st.booleans()):
        stored, dense = stored[1:], dense[1:]
    index = data.draw(indices(dense.shape))
    try:
        expected = dense[index].copy()
    except IndexError:
        with pytest.raises(IndexError):
            stored[index]
        return
    assert_same(np.asarray(stored[index]), np.asarray(expected))
    adds = data.draw(st.booleans())
    for array in (stored, dense):
        if adds:
            array[index] += 0.5
        else:
            array[index] = -expected
    assert_same(np.asarray(stored), dense)
    assert not np.asarray(first).any()


@FRAMEWORKS
@pytest.mark.parametrize("time_axis", [0, 1, 2])
def test_time_may_be_any_leading_axis(framework, time_axis):
    series = drifting(0, 300, (2, 3, 500), 0.01)
    dense = np.ascontiguousarray(np.moveaxis(series, 0, time_axis))
    array = puffer_ext.zeros(dense.shape[:3], 500, framework.uint8, time_axis=time_axis)
    for t, step in enumerate(series):
        array[(*[slice(None)] * time_axis, t)] = in_framework(framework, step)
    assert_same(as_numpy(array), dense)
    assert array.stats()["ratio"] > 8
    assert framework is np or array.is_contiguous()


@pytest.mark.parametrize("time_axis", [2, -1, 1.0, True, None])
def test_a_time_axis_that_is_no_leading_one_is_named(time_axis):
    with pytest.raises(UsageError, match=rf"time_axis is {time_axis}, .*1 for \(envs, steps\)"):
        puffer_ext.zeros((4, 9), 3, np.uint8, time_axis=time_axis)


def write_env_first(array, series, whole_steps):
    for t, step in enumerate(series):
        for env in [slice(None)] if whole_steps else range(len(step)):
            array[env, t] = step[env]


@FRAMEWORKS
@pytest.mark.parametrize(("envs", "whole_steps"), [(1, True), (8, True), (8, False)])
def test_stepping_along_the_other_axis_warns_once_and_the_cure_works(framework, envs, whole_steps):
    series = in_framework(framework, drifting(0, 300, (envs, 900), 0.01))
    wrong, cured = (
        puffer_ext.zeros((envs, 300), 900, framework.uint8, time_axis=axis) for axis in (0, 1)
    )
    with pytest.warns(UserWarning, match=r"save little.* axis of 300\. .*time_axis=1") as seen:
        write_env_first(wrong, series, whole_steps)
    assert [warning.filename for warning in seen] == [__file__]
    write_env_first(cured, series, whole_steps)
    assert_same(as_numpy(wrong), as_numpy(cured))
    assert cured.stats()["ratio"] > 5 * wrong.stats()["ratio"]


@pytest.mark.parametrize(
    ("change", "way", "options"),
    [
        (0.01, "a[:, e]", {}),
        (1, "a[:, e]", {"compression": "none"}),
        (1, "a[t, e]", {}),
        (1, "a[t]", {}),
    ],
)
def test_writes_that_lose_nothing_do_not_warn(change, way, options):
    series = drifting(0, 100, (70, 900), change)
    arrays = puffer_ext.zeros_pair((100, 70), 900, np.uint8, **options)
    places = {
        "a[:, e]": [np.s_[:, env] for env in range(70)],
        "a[t, e]": np.ndindex(100, 70),
        "a[t]": range(100),
    }
    for index in places[way]:
        for array in arrays:
            array[index] = series[index]
    assert_same(np.asarray(arrays[1]), series)


@contextmanager
def decoding():
    """The slots that are decoded meanwhile."""
    slots, read = set(), HostStore.read

    def noting(store, wanted, paired=False):
        slots.update(wanted.ravel().tolist())
        return read(store, wanted, paired)

    with patch.object(HostStore, "read", noting):
        yield slots


STATEMENTS = """
np.copyto(o[3], x); np.copyto(o[1:3], 7); np.copyto(o[2, 1], x[0].astype(np.float64)); o[3][0] = 1
o[1:][::2][1, 0] = x[1]; o[:4].fill(9); np.add(o[1], 1, out=o[1]); o[1][0] += 1; o[2] *= o[3]
o[1:5] = o[:4]; o[3, 1][2] = 5; o[2, 1].reshape(5, 1)[3] = 4; np.copyto(o[3], x, where=x > 3)
[row.__iadd__(1) for row in o]; o[np.int64(2), ...][...] = x; o[2:].swapaxes(0, 1)[0][1] = x[0]
"""


@pytest.mark.parametrize("source", STATEMENTS.replace("\n", ";").split(";")[1:-1], ids=str.strip)
def test_with_views_a_numpy_array_writes_through(source):
    dense = np.arange(60, dtype=np.float32).reshape(6, 2, 5)
    stored = puffer_ext.zeros((6, 2), 5, np.float32, views=True)
    stored[:] = dense
    for o in (stored, dense):
        exec(source.strip(), {"np": np, "o": o, "x": np.arange(10, dtype=np.float32).reshape(2, 5)})
    assert_same(np.asarray(stored), dense)


def test_a_view_decodes_only_what_is_used_and_sees_later_writes():
    obs = puffer_ext.zeros(10**6, IMAGE, np.uint8, views=True)
    with decoding() as slots:
        filled, row = obs[:900_000], obs[5]
        np.copyto(obs[5], np.full(IMAGE, 3, np.uint8))
        assert not slots
        assert filled[np.array([5, 7])].max() == row.min() == 3
    assert slots == {5, 7}
    with pytest.raises(TypeError, match="same_kind"):
        np.copyto(row, np.ones(IMAGE))


@pytest.mark.parametrize(
    "route", [copy.copy, copy.deepcopy, lambda a: pickle.loads(pickle.dumps(a))]
)
def test_a_copy_keeps_its_views_and_a_small_view_is_copied_alone(route):
    obs = puffer_ext.zeros(500, 100, np.uint8, views=True)
    obs[:] = drifting(0, 500, (100,), 0.1)
    own, row = route(obs), route(obs[3])
    own[3].fill(1)
    assert own[3].max() == 1 and type(row) is np.ndarray
    assert_same(row, np.asarray(obs[3]))


def test_the_first_pickle_with_views_and_a_time_axis_opens_whole():
    """Env e has 10 * e + t at step t, and in the second array one more."""
    arrays = pickle.loads((FROZEN.parent / "v3/zeros-views.pkl").read_bytes())
    expected = np.add.outer(np.uint8([0, 10]), np.arange(6, dtype=np.uint8))[..., None].repeat(
        70, 2
    )
    for column, array in enumerate(arrays):
        assert_same(np.asarray(array), expected + np.uint8(column))
        np.copyto(array[1, 2], 99)
        assert array[1, 2, 0] == 99 and array.store.steps == 6


@st.composite
def picks_for(draw, shape, axis):
    """Whole rows, expanded or repeated, or else any items. A few are out of range."""
    sizes = [draw(st.sampled_from([size, size, size, 1, size + 1])) for size in shape]
    sizes[axis] = draw(st.integers(0, 3))
    own = [size if draw(st.integers(0, 3)) > 2 * (n >= 2) else 1 for n, size in enumerate(sizes)]
    numbers = st.integers(-draw(st.booleans()), shape[axis] - draw(st.sampled_from([1, 1, 1, 0])))
    picks = torch.from_numpy(draw(hnp.arrays(np.int64, own, elements=numbers))).expand(sizes)
    return picks.contiguous() if draw(st.booleans()) else picks


ALONG = {
    "gather": lambda a, picks, axis: a.gather(axis, picks),
    "torch.gather": lambda a, picks, axis: torch.gather(a, dim=axis, index=picks),
    "take_along_dim": lambda a, picks, axis: torch.take_along_dim(a, picks, axis),
    "take_along_axis": lambda a, picks, axis: np.take_along_axis(a, picks.numpy(), axis),
}


@pytest.mark.parametrize("name", ALONG)
@settings(max_examples=3 * settings().max_examples)
@given(item=st.sampled_from([(), (1,), (4,), (2, 3)]), data=st.data())
def test_picking_along_an_axis_gives_the_same_from_only_its_rows(name, item, data):
    framework, size = np if name == "take_along_axis" else torch, int(np.prod(item))
    dense = in_framework(framework, np.arange(15 * size, dtype=np.int32).reshape(5, 3, *item))
    stored = puffer_ext.zeros((5, 3), item, framework.int32)
    stored[:] = dense
    if data.draw(st.booleans()):
        stored, dense = stored.swapaxes(0, 1), dense.swapaxes(0, 1)
    axis = data.draw(st.integers(-dense.ndim, dense.ndim - 1))
    picks = data.draw(picks_for(tuple(dense.shape), axis))
    try:
        expected = as_numpy(ALONG[name](dense, picks, axis))
    except (IndexError, RuntimeError) as error:
        with pytest.raises(type(error)):
            ALONG[name](stored, picks, axis)
        return
    with decoding() as slots:
        found = ALONG[name](stored, picks, axis)
    assert type(found) is type(dense)
    assert_same(as_numpy(found), expected)
    assert not expected.size or slots == {*(expected // size).ravel().tolist()}


@FRAMEWORKS
def test_a_huge_array_answers_about_itself_and_gives_a_batch(framework):
    obs = puffer_ext.zeros((8, 10**7), (4, 84, 84), framework.uint8, time_axis=1)
    obs[:, 5] = 7
    picks = np.tile([5, 9], (8, 1)).reshape(8, 2, 1, 1, 1)
    if framework is np:
        assert (obs.strides[:2], obs.device) == ((28224 * 10**7, 28224), "cpu")
        assert obs.flags.c_contiguous and obs.flags.writeable and not obs.flags.f_contiguous
        batches = np.take_along_axis(obs, picks, 1), np.take(obs, [5, 9], axis=1)
    else:
        assert (obs.is_pinned(), obs.type()) == (False, "torch.ByteTensor")
        assert obs[1:].storage_offset() == 28224 * 10**7
        index = torch.from_numpy(picks)
        batches = (
            obs.gather(1, index.expand(-1, -1, 4, 84, 84)),
            obs.take_along_dim(index, 1),
            obs.index_select(1, torch.tensor([5, 9])),
        )
    for batch in batches:
        assert batch.shape == (8, 2, 4, 84, 84) and (batch[:, 0] == 7).all()
        assert not batch[:, 1].any()


@FRAMEWORKS
@pytest.mark.parametrize("time_axis", [0, 1])
@pytest.mark.parametrize("is_flat", [False, True])
def test_evenly_spaced_rows_are_written_as_any_others(framework, time_axis, is_flat):
    dense = np.zeros((4, 5, 70), np.uint8)
    array = puffer_ext.zeros((4, 5), 70, framework.uint8, time_axis=time_axis)
    if is_flat:
        array, dense = array.reshape(-1, 70), dense.reshape(-1, 70)
    picks = [np.arange(len(dense))[start::step][:4] for start in range(4) for step in (1, 2, 4, 5)]
    picks += [np.array(rows) for rows in ([0, 1, 3], [2, 1, 0], [-2, -1], [-1, 0, 1])]
    for turn, rows in enumerate(picks):
        for index in [(rows,)] if is_flat else [(rows,), (rows, 3), (1, rows), (rows, -1, 5)]:
            dense[index] = value = drifting(turn, 1, dense[index].shape, 1)[0]
            array[index] = in_framework(framework, value)
            assert_same(as_numpy(array), dense)
    with pytest.raises(IndexError):
        array[np.array([len(dense) - 1, len(dense)])] = in_framework(framework, dense[:2])


@FRAMEWORKS
def test_filling_a_huge_array_takes_no_work_for_each_row(framework):
    obs, next_obs = puffer_ext.zeros_pair((1_000_000, 1), 28224, framework.float32)
    obs[7], next_obs[7] = 1, 2
    with patch.object(HostStore, "_write", side_effect=AssertionError):
        (obs.fill_ if framework is torch else obs.fill)(float("nan"))
        next_obs[500_000:] = in_framework(framework, np.arange(28224, dtype=np.float32))
    obs[8] = 3
    for first, second in [(obs, next_obs), pickle.loads(pickle.dumps((obs, next_obs)))]:
        assert_same(as_numpy(first[[7, 8, -1]])[:, 0, -1], np.float32([np.nan, 3, np.nan]))
        assert_same(as_numpy(second[[7, 499_999, 500_000]])[:, 0, -1], np.float32([2, 0, 28223]))
        assert first.stats()["held_bytes"] < 30e6


@given(st.lists(st.tuples(st.integers(0, 39), st.integers(0, 40), st.integers(0, 3)), max_size=25))
def test_fills_and_writes_follow_each_other(writes):
    array, dense = puffer_ext.zeros((40, 2), 300, np.float32), np.zeros((40, 2, 300), np.float32)
    with patch.multiple("puffer_ext.arrays.selection", _LEAST_FILL_BYTES=0, AT_ONCE_BYTES=0):
        for turn, (start, stop, kind) in enumerate(writes):
            rows = drifting(turn, 40, (2, 300), 0.1)[start:stop]
            value = [turn / 3, np.arange(300) + turn, rows, rows / 7][kind]
            array[start:stop] = dense[start:stop] = value
            array[start, 1] = dense[start, 1] = turn
    array.store.check()
    assert_same(np.asarray(array), dense)
    assert_same(np.asarray(pickle.loads(pickle.dumps(array))), dense)
