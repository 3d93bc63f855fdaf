import random
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from puffer_ext.arrays.layout import Layout
from puffer_ext.arrays.ndarray import StoredArray
from puffer_ext.engines.segments import kernels
from puffer_ext.errors import UsageError
from puffer_ext.store import SegmentStore
from tests.core.reference import METHODS, assert_same, coarse_noise, drifting

DTYPES = ["u1", "i1", "?", "f2", "f4", ">f4", "f8", "i8", "c8", [("a", "u1"), ("b", "f4")]]
SHAPES = [(), (0,), (1,), (16,), (17, 4), (3, 5, 7), (300,), (2, 33, 33)]


def fill(store, series, clear=True):
    if clear:
        store.clear()
    for t, batch in enumerate(series):
        store.write(store.batch(t)[0 : store.envs], batch)
    assert_same(store.read_segments(np.arange(store.envs)), series.swapaxes(0, 1))
    return store.stats()


def array_of(store):
    return StoredArray(store, Layout((store.envs, store.steps), store.shape, (1, store.envs)))


def store_for(series, method="auto"):
    return SegmentStore(series.shape[1], len(series), series.shape[2:], series.dtype, method)


@given(
    st.sampled_from(METHODS),
    st.sampled_from(DTYPES),
    st.sampled_from(SHAPES),
    st.sampled_from([1, 2, 5, 20]),
    st.sampled_from([0, 0.02, 0.5, 1]),
    st.data(),
)
def test_any_order_of_blocks_reads_like_a_dense_array(method, dtype, shape, horizon, change, data):
    store = SegmentStore(6, horizon, shape, dtype, method)
    dense = np.zeros(array_of(store).shape, dtype)
    steps = {(0, 1): 0, (1, 4): 0, (4, 6): 0}
    for turn in range(data.draw(st.integers(1, 10))):
        action = data.draw(st.sampled_from(["go on", "go on", "jump", "clear", "fill"]))
        if action == "clear":
            store.clear()
            dense, steps = np.zeros_like(dense), dict.fromkeys(steps, 0)
        blocks = sorted(steps) if action == "fill" else [data.draw(st.sampled_from(sorted(steps)))]
        for first, stop in blocks:
            step = steps[first, stop] % horizon
            step = data.draw(st.integers(0, horizon - 1)) if action == "jump" else step
            count = (
                horizon - step if action == "fill" else data.draw(st.integers(1, horizon - step))
            )
            raw = drifting(turn, count, (dense[first:stop, 0].nbytes,), change)
            for batch in raw.view(dtype).reshape(count, stop - first, *shape):
                dense[first:stop, step] = batch
                store.write(store.batch(step)[first:stop], batch)
                step += 1
            steps[first, stop] = step
        if data.draw(st.booleans()):  # a read puts two rollouts together, so not always
            index = np.array(data.draw(st.lists(st.integers(0, 5), max_size=8)), np.int64)
            assert_same(store.read_segments(index), dense[index])
        store.check()
    assert_same(store.read_segments(np.arange(6)), dense)


@pytest.mark.parametrize("method", METHODS)
def test_special_floats_keep_their_bits(method):
    values = [0.5, -1.2, 300, np.nan, np.inf, -np.inf, 0.0, -0.0]
    series = np.resize(np.array(values * 3 + [1], np.float32), (8, 4, 99))
    series.view(np.uint32)[3, 1, 5] = 0x7F800001  # a signalling NaN
    store = store_for(series, method)
    fill(store, series)
    index = np.array([3, 0, 3])
    assert_same(store.read_segments(index), series.swapaxes(0, 1)[[3, 0, 3]])
    assert_same(array_of(store)[2], series[:, 2])
    assert index.tolist() == [3, 0, 3]


def test_writes_cast_and_broadcast_and_take_any_layout():
    store = SegmentStore(2, 3, (4, 6, 6), np.uint8, "delta")
    dense = np.zeros(array_of(store).shape, np.uint8)
    images = drifting(0, 2, (6, 6, 4), 1)
    images.flags.writeable = False
    for t, value in enumerate([7.9, images.transpose(0, 3, 1, 2), images.reshape(2, 4, 6, 6)]):
        dense[:, t] = value
        store.write(store.batch(t)[0:2], value)
    assert_same(array_of(store)[[0, 1]], dense)


def test_batches_are_aligned_and_neither_they_nor_the_input_are_kept():
    series = drifting(0, 8, (4, 500))
    store, shared = store_for(series), np.empty_like(series[0])
    for t, batch in enumerate(series):
        shared[:] = batch
        store.write(store.batch(t)[0:4], shared)
    first = store.read_segments(np.array([1]))
    fill(store, drifting(1, 8, (4, 500)))
    assert_same(first[0], series[:, 1])
    assert first.ctypes.data % 64 == 0


@pytest.mark.parametrize("horizon", [4, 8, 64])
@pytest.mark.parametrize("size", [16, 64, 70, 121, 472, 1024, 5000])
def test_auto_stays_within_five_percent_of_dense_as_data_turns_to_noise(horizon, size):
    noise = drifting(0, horizon, (32, size), 1)
    store = store_for(noise)
    for series in (noise, drifting(1, horizon, (32, size), 0.01), noise, noise):
        stats = fill(store, series)
    assert stats["raw_bytes"] == noise.nbytes
    assert stats["peak_bytes"] <= 1.05 * noise.nbytes


def test_auto_follows_the_data_from_rollout_to_rollout():
    shape = (8, 2048)
    calm, noise = drifting(0, 64, shape, 0.005), drifting(0, 64, shape, 1)
    store = store_for(calm)
    stripes = coarse_noise(0, 64, (8, 512)).repeat(4, -1)
    assert fill(store, stripes)["ratio"] > 8  # zstd, within the first rollout
    ratios = [fill(store, series)["ratio"] for series in (noise, noise, calm, calm)]
    assert ratios[1] == pytest.approx(1, abs=0.001)
    assert ratios[3] > 15


def test_rollouts_with_no_clear_between_them_are_not_coded_twice(monkeypatch):
    monkeypatch.setattr(kernels, "rewrite", None)
    store = store_for(drifting(0, 16, (8, 500)))
    for seed in range(3):
        fill(store, drifting(seed, 16, (8, 500)), clear=False)


def test_auto_turns_dense_with_no_clear_too():
    noise = drifting(0, 16, (8, 500), 1)
    store = store_for(noise)
    for series in (noise, noise[::-1], noise):
        stats = fill(store, series, clear=False)
    assert stats["held_bytes"] == noise.nbytes


def test_memory_is_reused_with_and_without_clear():
    series = drifting(0, 16, (8, 500), 0.02)
    store = store_for(series)
    held = fill(store, series)["held_bytes"]
    assert fill(store, series)["peak_bytes"] == held < series.nbytes / 4
    for _ in range(5):  # the last rollout stays readable until all of it has been overwritten
        for t, batch in enumerate(series):
            store.write(store.batch(t)[0:4], batch[:4])
            store.write(store.batch(t)[4:8], batch[4:])
    both = 2 * held + 16 * 8  # and a byte for each slot, to say which of the two has it
    assert (store.stats()["held_bytes"], store.stats()["peak_bytes"]) == (held, both)


def test_pages_beyond_four_gigabytes():
    series = drifting(0, 16, (4, 500))
    store = store_for(series, "delta")
    pages = store._parts.current._pages
    pages._data.reserve(2**31)  # in steps, as none of it becomes resident
    pages._data.reserve(2**32)
    pages._counters[1] = 2**32 // pages.page_bytes + 1
    assert fill(store, series)["held_bytes"] > 2**32


def test_a_write_of_the_wrong_shape_changes_nothing():
    series = drifting(0, 8, (4, 500))
    store = store_for(series)
    fill(store, series)
    with pytest.raises(ValueError, match=r"\(3,500\).*\(4,500\)"):
        store.write(store.batch(0)[0:4], series[0, :3])
    assert_same(store.read_segments(np.arange(4)), series.swapaxes(0, 1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, 4, (3,), "u1"), "segments is 0"),
        ((2, 4, (3,), object), "dtype object"),
        ((2, 4, (2**20, 2**20), "u1"), "at most 268,435,456 bytes"),
    ],
)
def test_impossible_stores_are_refused(arguments, message):
    with pytest.raises(UsageError, match=message):
        SegmentStore(*arguments)


def test_storage_leaves_the_global_generators_alone():
    def states():
        return random.getstate(), np.random.get_state()[1].tobytes(), np.random.get_state()[2]

    before = states()
    series = drifting(0, 16, (8, 2000), 1)
    store = store_for(series)
    for _ in range(3):
        fill(store, series)
    assert states() == before


OUT_OF_MEMORY = """
import resource, numpy as np, psutil
from puffer_ext.store import SegmentStore
store = SegmentStore(1000, 1000, (10_000,), np.uint8, "delta")
noise = np.random.default_rng(0).integers(0, 256, (2, 1000, 10_000), np.uint8)
for t in (0, 1):
    store.write(store.batch(t)[0:1000], noise[t])
store.read_segments(np.array([0]))
_, hard = resource.getrlimit(resource.RLIMIT_DATA)
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 10**8, hard))
try:
    for t in range(2, 1000):
        store.write(store.batch(t)[0:1000], noise[t % 2])
except MemoryError as error:
    resource.setrlimit(resource.RLIMIT_DATA, (hard, hard))
    assert (store.read_segments(np.array(7))[t - 1] == noise[(t - 1) % 2, 7]).all()
    print(error)
"""


@pytest.mark.slow
def test_running_out_of_memory_gives_the_sizes_and_loses_nothing():
    run = subprocess.run([sys.executable, "-c", OUT_OF_MEMORY], capture_output=True, text=True)
    assert "shape (1000, 1000, 10000)" in run.stdout, run.stderr
    assert "MB; dense storage would take 10.0 GB" in run.stdout


def test_a_store_larger_than_the_machine_is_refused_at_once():
    with pytest.raises(MemoryError, match=r"is free.*dense storage would take 100\.0 TB"):
        SegmentStore(10**6, 100, (10**6,), np.uint8, "none")
