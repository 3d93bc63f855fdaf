import copy
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from puffer_ext.arrays.ndarray import column_of
from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.store import HostStore
from tests.core.reference import METHODS, assert_same, coarse_noise, drifting, state_of

WRITES = ["columns", "pairs", "bulk"]


def stacked(frames, depth, axis):
    """(steps, envs, *frame) to the stack that ends at each step, with zeros before the first."""
    padded = np.concatenate([np.zeros((depth - 1, *frames.shape[1:]), frames.dtype), frames])
    return np.concatenate([padded[i : i + len(frames)] for i in range(depth)], axis=axis)


def replay(series, method="auto", rows=None):
    """A store that was given each observation as next_obs and then as obs."""
    rows = rows or len(series) - 1
    store = HostStore(rows, series.shape[1], series.shape[2:], series.dtype, method, columns=2)
    extend(store, series)
    return store


def extend(store, series, start=0):
    for t in range(len(series) - 1):
        store.write(store.step((start + t) % store.steps), series[t], series[t + 1])
    live = np.arange(len(series) - 1)[-store.steps :]
    for column in (0, 1):
        assert_same(column_of(store, column)[(start + live) % store.steps], series[live + column])
    store.check()


def reloaded(store):
    meta, arrays = state_of(store)
    return HostStore.from_state(json.loads(json.dumps(meta)), arrays)


def codecs(store):
    """What each part is: None for dense, or the frames in its stack."""
    return [part.get("stack", [None])[0] for part in state_of(store)[0]["parts"]]


class StoreAgainstArray(RuleBasedStateMachine):
    @initialize(
        method=st.sampled_from(["auto", "auto", "delta", *METHODS]),
        rows=st.sampled_from([1, 3, 8, 50, 50]),
        envs=st.integers(1, 3),
        columns=st.integers(1, 2),
        frame=st.sampled_from([(1, 3), (1, 70), (3, 67), (70, 1), (33, 3), (1, 1100), (1, 32, 40)]),
        depth=st.sampled_from([1, 3, 4]),
    )
    def make(self, method, rows, envs, columns, frame, depth):
        self.axis = 1 if frame[0] <= 3 else 2
        self.frame = np.zeros((envs, *frame), np.uint8)
        self.stack = np.concatenate([self.frame] * depth, axis=self.axis)
        self.store = HostStore(rows, envs, self.stack.shape[1:], np.uint8, method, columns)
        self.dense = np.zeros((columns, rows, *self.stack.shape), np.uint8)
        self.random = np.random.default_rng(0)
        self.row = 0

    def slide(self, change):
        noise = self.random.integers(0, 256, self.frame.shape, np.uint8)
        self.frame = np.where(self.random.random(noise.shape) < change, noise, self.frame)
        kept = np.delete(self.stack, np.arange(self.frame.shape[self.axis]), self.axis)
        self.stack = np.concatenate([kept, self.frame], axis=self.axis)

    @rule(
        steps=st.integers(1, 70), change=st.sampled_from([0, 0.02, 1]), how=st.sampled_from(WRITES)
    )
    def play(self, steps, change, how):
        store, first, bulk = self.store, self.row, how == "bulk"
        paired = how == "pairs" and store.columns == 2
        for _ in range(min(steps, store.steps - first) if bulk else steps):
            for column in range(store.columns):
                if column == store.columns - 1:
                    self.slide(change)
                self.dense[column, self.row] = self.stack
                if not (bulk or paired):
                    column_of(store, column)[self.row] = self.stack
            if paired:
                store.write(store.step(self.row), *self.dense[:, self.row])
            self.row = (self.row + 1) % store.steps
        if bulk:
            store.write_steps(first, *self.dense[:, first : first + steps])

    @rule(env=st.integers(0, 2), blank=st.booleans())
    def break_the_stream(self, env, blank):
        stack = self.stack[env % len(self.stack)]
        stack[...] = 0 if blank else self.random.integers(0, 256, stack.shape)
        self.slide(0.5)

    @rule(row=st.integers(0, 49))
    def jump(self, row):
        self.row = row % self.store.steps

    @rule()
    def next_rollout(self):
        self.store = self.store.successor()
        self.dense[...] = self.row = 0

    @rule(row=st.integers(0, 49), env=st.integers(0, 2), column=st.integers(0, 1))
    def edit_one_observation(self, row, env, column):
        column, row, env = np.mod((column, row, env), self.dense.shape[:3])
        value = self.random.integers(0, 256, self.stack.shape[1:], np.uint8)
        column_of(self.store, column)[row, env] = self.dense[column, row, env] = value

    @rule()
    def save_and_load(self):
        self.store = reloaded(self.store)

    @invariant()
    def reads_like_the_array(self):
        self.store.check()
        for column, dense in enumerate(self.dense):
            assert_same(column_of(self.store, column)[: self.store.steps], dense)
        if self.store.columns == 2:
            rows = self.random.integers(self.store.steps, size=20)
            slots = np.stack(
                [column_of(self.store, column).layout.slots((rows, 0)) for column in (0, 1)]
            )
            assert_same(self.store.read(slots, paired=True), self.dense[:, rows, 0])


TestStoreAgainstArray = StoreAgainstArray.TestCase
TestStoreAgainstArray.settings = settings(stateful_step_count=15)


@pytest.mark.parametrize("method", ["auto", "delta"])
@pytest.mark.parametrize(
    ("frame", "depth", "axis", "transposed"),
    [
        ((1, 20, 20), 4, 2, False),
        ((3, 20, 20), 3, 2, False),
        ((20, 20, 1), 4, 4, False),
        ((20, 20, 3), 2, 4, False),
        ((20, 20, 1), 4, 4, True),
        ((20, 20, 3), 3, 4, True),
        ((400,), 5, 2, False),
    ],
)
def test_a_stack_of_noise_costs_about_one_frame_a_step(method, frame, depth, axis, transposed):
    frames = drifting(0, 301, (2, *frame), 1)
    series = stacked(frames, depth, axis)
    store = replay(series.transpose(0, 1, 4, 2, 3) if transposed else series, method)
    assert store.stats()["held_bytes"] < 1.15 * frames.nbytes


def test_a_large_read_of_pairs_is_split_and_put_together_again():
    series = stacked(drifting(0, 401, (1, 1, 7000), 0.01), 4, 2)
    store, rows = replay(series), np.random.default_rng(0).integers(400, size=300)
    both = store.read(np.stack([2 * rows, 2 * rows + 1]), paired=True)
    assert_same(both, np.stack([series[rows, 0], series[rows + 1, 0]]))


def test_a_reset_does_not_pay_for_its_blank_frames():
    frames = drifting(0, 400, (1, 1, 4000), 0.002)
    episodes = np.concatenate([stacked(part, 4, 2) for part in np.split(frames, 40)])
    whole = replay(stacked(frames, 4, 2)).stats()["held_bytes"]
    assert replay(episodes).stats()["held_bytes"] < 1.1 * whole


def test_a_stack_that_starts_late_is_found():
    frames = drifting(0, 1800, (1, 1, 500), 1)
    series = stacked(frames, 4, 2)
    series[:300] = drifting(1, 300, series.shape[1:], 1)
    store = replay(series)
    unstacked = 375 * series[0].nbytes  # a look comes within a quarter of what has been written
    assert store.stats()["held_bytes"] < 1.1 * (unstacked + frames[375:].nbytes)
    assert codecs(store) == [1, 4]


@pytest.mark.parametrize("method", ["auto", "zstd1"])
def test_ten_laps_hold_no_more_than_two(method):
    series = stacked(drifting(0, 3001, (1, 1, 1000), 0.01), 4, 2)
    two, ten = (replay(series[: steps + 1], method, 300).stats() for steps in (600, 3000))
    assert ten["held_bytes"] < 1.25 * two["held_bytes"] < two["raw_bytes"] / 20


def test_memory_follows_what_is_stored_not_the_capacity():
    series = drifting(0, 11, (1, 4, 84, 84), 0.001)
    stats = replay(series, rows=10**9).stats()
    assert stats["raw_bytes"] == 2 * series[1:].nbytes
    assert stats["held_bytes"] < 2 * series[0].nbytes


@pytest.mark.parametrize("columns", [1, 2])
@pytest.mark.parametrize("rows", [5, 40, 600])
@pytest.mark.parametrize("size", [16, 64, 200, 1024, 7056])
def test_auto_stays_within_five_percent_of_dense_on_unrelated_noise(size, rows, columns):
    noise = drifting(0, columns * rows, (2, size), 1).reshape(columns, rows, 2, size)
    store = HostStore(rows, 2, (size,), np.uint8, columns=columns)
    for _ in range(2):
        store.write_steps(0, *noise)
    assert_same(column_of(store, 0)[:rows], noise[0])
    assert store.stats()["peak_bytes"] <= 1.05 * noise.nbytes


def test_auto_stays_within_five_percent_on_rollouts_that_barely_compress():
    series = np.zeros((400, 2, 100), np.uint8)
    store = HostStore(400, 2, (100,), np.uint8)
    for seed in range(3):
        series[..., :70] = drifting(seed, 400, (2, 70), 1)
        store = store.successor()
        store.write_steps(0, series)
    assert store.stats()["peak_bytes"] <= 1.05 * series.nbytes


def test_auto_uses_zstd_where_time_does_not_help():
    series = coarse_noise(0, 201, (1, 64, 64))
    assert replay(series).stats()["held_bytes"] < series.nbytes / 4


def test_auto_leaves_dense_storage_when_the_data_calms_down():
    store = HostStore(400, 1, (500,), np.uint8)
    calm = drifting(0, 400, (1, 500), 0.01)
    store.write_steps(0, drifting(0, 400, (1, 500), 1))
    assert store.stats()["ratio"] == 1
    for _ in range(3):
        store = store.successor()
        store.write_steps(0, calm)
    assert store.stats()["ratio"] > 5
    assert_same(column_of(store, 0)[:400], calm)


def test_small_writes_that_wait_are_seen_by_every_reader():
    series = drifting(0, 300, (1, 100), 1)
    readers = [
        lambda store, row: column_of(store, 1)[row],
        lambda store, row: column_of(reloaded(store), 1)[row],
        lambda store, row: series[store.filled],
        lambda store, row: series[store.stats()["raw_bytes"] // 200],
    ]
    for read in readers:
        store = HostStore(5000, 1, (100,), np.uint8, columns=2)
        for row in range(299):
            batches = series[row : row + 2].copy()
            store.write(store.step(row), *batches)
            batches[...] = 0
            if row % 7 == 0:
                assert_same(read(store, row), series[row + 1])
        column_of(store, 1)[298, 0] = 7
        assert_same(column_of(store, 1)[297:299, 0, 0], np.uint8([series[298, 0, 0], 7]))


def saved(method):
    meta, arrays = state_of(replay(stacked(drifting(0, 151, (2, 1, 200), 0.02), 3, 2), method, 70))
    return json.loads(json.dumps(meta)), arrays


@pytest.fixture(scope="module")
def states():
    mixed = replay(stacked(drifting(0, 71, (2, 1, 200), 0.02), 3, 2))
    mixed.write_steps(0, *drifting(0, 120, (2, 3, 200), 1).reshape(2, 60, 2, 3, 200))
    assert len(codecs(mixed)) > 1
    return [*map(saved, ("delta", "zstd1", "rle", "none")), state_of(mixed)]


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
        assert column_of(store, 0)[:70].shape == (70, 2, 3, 200)
        extend(store, stacked(drifting(1, 81, (2, 1, 200), 0.02), 3, 2))


@pytest.mark.parametrize(
    "wrong", [None, -1, 0, 10**30, 1.5, "x", [], [0, 0], [2**40, 2**40], ["zstd", 99], {}], ids=str
)
def test_a_wrong_description_is_refused(states, wrong):
    meta, arrays = states[1]
    (part,) = meta["parts"]
    for key in part:
        with pytest.raises(DamagedDataError):
            HostStore.from_state(meta | {"parts": [part | {key: wrong}]}, arrays)
    for key in meta.keys() - {"version"}:
        # No method reads as "none", which only affects later writes.
        if (key, wrong) not in [("method", None), ("narrowings", [])]:
            with pytest.raises(DamagedDataError):
                HostStore.from_state({**meta, key: wrong}, arrays)


def test_a_newer_version_is_refused_by_name(states):
    meta, arrays = states[0]
    with pytest.raises(UsageError, match=r"version 4, .* Upgrade"):
        HostStore.from_state({**meta, "version": 4}, arrays)
    (part,) = meta["parts"]
    with pytest.raises(UsageError, match=r"codec 'hologram'.* Upgrade"):
        HostStore.from_state(meta | {"parts": [part | {"codecs": ["hologram"]}]}, arrays)
