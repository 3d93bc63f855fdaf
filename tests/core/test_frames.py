"""The frames engine, in both kinds of store: what it holds, and that it stays exact."""

import copy

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from puffer_ext.arrays.ndarray import column_of
from puffer_ext.auto.policy import STAGE
from puffer_ext.engines.base import Grid
from puffer_ext.engines.encoding import FRAMES, PIXELS, SPRITES
from puffer_ext.engines.frames import seen
from puffer_ext.engines.frames.engine import FramesEngine
from puffer_ext.engines.rows import RowType
from puffer_ext.engines.stacks import FLAT, Stack
from puffer_ext.errors import DamagedDataError
from puffer_ext.store import HostStore, SegmentStore
from tests.core.reference import assert_same, drifting, scrolling, state_of
from tests.core.test_store import extend, reloaded, replay, stacked

RGB = 3, 40, 48
ENCODINGS = [FRAMES, PIXELS, PIXELS._replace(stage=STAGE), SPRITES]


def layouts(store):
    return [
        (part["layout"], len(part.get("codecs", ())) > 1) for part in state_of(store)[0]["parts"]
    ]


UNCODED, CODED = [("frames", False)], [("frames", True)]


def channels_last(series):
    return np.ascontiguousarray(np.moveaxis(series, -3, -1))


ORDERS = {
    "channel-first": lambda frames: frames,
    "channel-last": channels_last,
    "transposed view": lambda frames: np.moveaxis(channels_last(frames), -1, -3),
    "grey": lambda frames: frames.reshape(*frames.shape[:2], -1, RGB[2]),
    "stack, channel-first": lambda frames: stacked(frames, 3, 2),
    "stack, channel-last": lambda frames: channels_last(stacked(frames, 4, 2)),
    "stack, transposed view": lambda frames: np.moveaxis(
        channels_last(stacked(frames, 3, 2)), -1, -3
    ),
    "stack on a new axis": lambda frames: stacked(channels_last(frames)[:, :, None], 4, 2),
    "float": lambda frames: frames / np.float32(255),
    "float, channel-last": lambda frames: channels_last(frames) / np.float32(255),
}


@pytest.mark.parametrize("method", ["auto", "zstd1"])
@pytest.mark.parametrize("order", ORDERS)
def test_scrolling_images_shrink_in_any_order_of_axes(order, method):
    frames = scrolling(0, 201, RGB, envs=2)
    series = ORDERS[order](frames)
    store = replay(series, method)
    assert layouts(store) == CODED
    assert store.stats()["held_bytes"] < frames.size * series.itemsize / 3.5
    loaded = reloaded(store)
    assert_same(column_of(loaded, 1)[:], np.ascontiguousarray(series[1:]))
    extend(loaded, series[:30], 190)


@pytest.mark.parametrize("method", ["auto", "zstd1"])
def test_images_in_segments_shrink_from_the_first_rollout_on(method):
    store = SegmentStore(6, 64, RGB, np.uint8, method)
    for seed in range(3):
        series = scrolling(seed, 64, RGB, envs=6)
        if seed == 1:
            store.clear()
        for step in range(64):
            store.write(store.batch(step)[0:4], series[step, :4])
            store.write(store.batch(step)[4:6], series[step, 4:])
        store.check()
        assert_same(store.read_segments(np.array([5, 0, 3])), series.swapaxes(0, 1)[[5, 0, 3]])
        assert store.stats()["ratio"] > 4


def test_segments_for_another_decoder_stay_packable():
    store, series = (
        SegmentStore(2, 64, RGB, np.uint8, "zstd1", packable=True),
        scrolling(0, 64, RGB),
    )
    for step in range(64):
        store.write(store.batch(step)[0:2], series[step])
    assert store.pack_segments(np.arange(2)) is not None


def written(obs, next_obs, method="auto"):
    store = HostStore(len(obs), 1, obs.shape[2:], obs.dtype, method, columns=2)
    for row, pair in enumerate(zip(obs, next_obs, strict=True)):
        store.write(store.step(row), *pair)
    store.check()
    for column, expected in enumerate([obs, next_obs]):
        assert_same(column_of(reloaded(store), column)[:], expected)
    return store.stats()["held_bytes"]


DATA = {
    "noise": lambda seed, steps: drifting(seed, steps, (1, 1, 2000), 1),
    "stacked noise": lambda seed, steps: stacked(drifting(seed, steps, (1, 1, 2000), 1), 4, 2),
    "stacked images": lambda seed, steps: stacked(scrolling(seed, steps, (1, 64, 64)), 4, 2),
    "calm stack": lambda seed, steps: stacked(drifting(seed, steps, (1, 1, 7000), 0.03), 4, 2),
}


@pytest.mark.parametrize("method", ["auto", "zstd1"])
@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("ahead", [3, 10])
def test_frames_are_held_once_when_next_obs_is_some_steps_ahead(ahead, data, method):
    series = DATA[data](0, 800 + ahead)
    usual = written(series[:800], series[1:801], method)
    assert written(series[:-ahead], series[ahead:], method) < 1.5 * usual


@pytest.mark.parametrize("method", ["auto", "zstd1"])
@pytest.mark.parametrize("data", DATA)
def test_frames_are_held_once_when_actors_take_turns(data, method):
    series = DATA[data](0, 801)
    turns = np.stack([DATA[data](seed, 201) for seed in range(4)], axis=1)
    pair = (part.reshape(800, *series.shape[1:]) for part in (turns[:-1], turns[1:]))
    assert written(*pair, method) < 1.5 * written(series[:-1], series[1:], method)


def test_vectors_that_do_not_compress_are_held_once_as_they_are():
    series = np.random.default_rng(0).normal(size=(2001, 1, 17))
    store = replay(series)
    assert layouts(store) == UNCODED
    assert store.stats()["held_bytes"] < 1.3 * series.nbytes


def test_a_world_of_few_pictures_holds_each_once():
    pictures = drifting(0, 20, (1, *RGB), 1)
    store = replay(pictures[np.random.default_rng(0).integers(20, size=3001)])
    assert store.stats()["held_bytes"] < 2 * pictures.nbytes


@pytest.mark.parametrize("method", ["auto", "zstd1"])
def test_ten_laps_hold_no_more_than_two(method):
    series = scrolling(0, 2001, RGB, (0, 1))
    two, ten = (replay(series[: steps + 1], method, 200).stats() for steps in (400, 2000))
    assert ten["held_bytes"] < 1.2 * two["held_bytes"]


@pytest.mark.linux
def test_an_engine_of_narrow_rows_gives_its_index_back_too():
    def resident():
        return psutil.Process().memory_info().rss

    rows, envs = 4000, 100
    noise = drifting(0, 2 * rows, (envs, 64), 1)
    store, empty = HostStore(rows, envs, (64,), np.uint8, columns=2), resident()
    store.write_steps(0, noise[:rows], noise[1 : rows + 1])
    assert layouts(store) == UNCODED
    store.write_steps(0, noise[::2], noise[1::2])
    assert store.stats()["peak_bytes"] <= 1.05 * noise.nbytes
    assert resident() - empty < 1.05 * noise.nbytes + 3e7


def write(engine, slots, rows):
    engine.write(slots, engine.row.rows([rows.reshape(-1, *engine.row.shape)], len(slots)))


def engine_for(encoding, stack, streams=1, width=128):
    row = RowType((stack.frames, width // 16, 16), np.uint8)
    return FramesEngine(Grid(1 << 20, 1, streams), row, encoding._replace(stack=stack))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_frames_with_the_same_hash_are_told_apart(encoding):
    rows, engine = drifting(0, 3, (128,), 0.2), engine_for(encoding, FLAT)
    other = engine_for(encoding, FLAT)
    write(other, range(1), rows[2:])
    write(engine, range(2), rows[:2])
    # The last row's bucket, which names entry 1: here that holds the first row.
    bucket = np.flatnonzero(other._streams.seen[:, seen.ENTRY])
    engine._streams.seen[bucket] = other._streams.seen[bucket]
    write(engine, range(2, 3), rows[2:])
    assert_same(engine.read(np.arange(3)), rows)


@pytest.mark.parametrize("encoding", ENCODINGS)
@given(depth=st.integers(1, 3), streams=st.integers(1, 2), data=st.data())
def test_any_order_of_a_few_frames_reads_back(encoding, depth, streams, data):
    frames = np.concatenate([np.zeros((1, 128), np.uint8), drifting(0, 5, (128,), 0.1) // 64])
    engine, dense = engine_for(encoding, Stack(depth), streams), np.zeros((8, depth), np.int64)
    latest = np.zeros((streams, depth), np.int64)
    for slot, new in data.draw(
        st.lists(st.tuples(st.integers(0, 7), st.lists(st.integers(0, 5), max_size=3)), max_size=40)
    ):
        dense[slot] = latest[slot % streams] = [*latest[slot % streams], *new][-depth:]
        write(engine, range(slot, slot + 1), frames[dense[slot]].reshape(1, -1))
        engine.check()
    assert_same(engine.read(np.arange(8).reshape(2, 4)), frames[dense].reshape(8, -1))


@pytest.fixture(scope="module")
def states():
    images = channels_last(stacked(scrolling(0, 6, (3, 20, 20))[[0, 1, 2, 3, 1, 4, 5] * 9], 2, 2))
    stores = [replay(images, method) for method in ("auto", "zstd1")]
    stores.append(replay(drifting(0, 63, images.shape[1:], 1)))
    assert [layouts(store) for store in stores] == [CODED, CODED, UNCODED]
    return [state_of(store) for store in stores]


@settings(max_examples=5 * settings().max_examples)
@given(st.data())
def test_a_state_with_a_wrong_number_is_refused_or_is_safe_to_use(states, data):
    meta, arrays = copy.deepcopy(data.draw(st.sampled_from(states)))
    values = arrays[data.draw(st.sampled_from(sorted(arrays)))].reshape(-1)
    limits = np.iinfo(values.dtype)
    wrong = data.draw(st.integers(0, 12) | st.integers(limits.min, limits.max))
    values[data.draw(st.integers(0, len(values) - 1))] = wrong
    try:
        store = HostStore.from_state(meta, arrays)
    except DamagedDataError as error:
        assert "damaged" in str(error)
    else:
        store.check()
        assert column_of(store, 0)[:].shape == (62, 1, 20, 20, 6)
        extend(store, channels_last(scrolling(1, 70, (6, 20, 20))))


@pytest.mark.parametrize(
    "wrong",
    [None, 0, "x", [], [0, 0, 0], [7, 11, 13, 1], [-1, -1, 1], [2**40] * 3, [1.0] * 3],
    ids=str,
)
def test_a_wrong_description_is_refused(states, wrong):
    meta, arrays = states[1]
    (part,) = meta["parts"]
    for key in part:
        with pytest.raises(DamagedDataError):
            HostStore.from_state(meta | {"parts": [part | {key: wrong}]}, arrays)
