"""Memory is bounded whatever the order of writes: by `auto`'s bound, and by a fresh array's."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import puffer_ext
from puffer_ext.store import mover
from puffer_ext.store.parts import Parts
from tests.core.reference import assert_same, drifting, scrolling
from tests.core.test_store import reloaded, stacked
from tests.forking import FORK


def slack(envs, size):
    """As the manual states it."""
    return 25_000 + envs * (8 * size + 8000)


def states(seed, count, size):
    """As MuJoCo's: a third of the bytes always change, and the others seldom do."""
    rows = drifting(seed, count, (size,), 0.002)
    rows[:, : size // 3] = drifting(seed + 1, count, (size // 3,), 1)
    return rows


DATA = {
    "calm": lambda seed, count, size: drifting(seed, count, (size,), 0.01),
    "restless": lambda seed, count, size: drifting(seed, count, (size,), 0.15),
    "states": states,
    "noise": lambda seed, count, size: drifting(seed, count, (size,), 1),
}


def uniform(random, total):
    return random.integers(total, size=total)


def skewed(random, total):
    """Nine in ten go to one tenth."""
    return np.where(
        random.random(total) < 0.9, uniform(random, total) // 10, uniform(random, total)
    )


def in_sequences(random, total):
    """As Dreamer rewrites its latents."""
    return np.add.outer(random.integers(total, size=total // 8), np.arange(8)).ravel() % total


ORDERS = {
    "in order": lambda random, total: np.arange(total),
    "twice each": lambda random, total: np.arange(total).repeat(2),
    "backwards": lambda random, total: np.arange(total)[::-1],
    "uniform": uniform,
    "skewed": skewed,
    "sequences": in_sequences,
}


class Twins:
    """An array, its dense twin, and when each row was last written."""

    def __init__(self, steps, envs, shape, **options):
        self.new = partial(puffer_ext.zeros, (steps, envs), shape, np.uint8, **options)
        self.array, self.dense = self.new(), np.zeros((steps, envs, *shape), np.uint8)
        self.written_at, self.writes = np.full(steps * envs, -1), 0
        self.slack = slack(envs, self.dense[0, 0].nbytes)

    def write(self, slots, rows):
        """Returns the most that it held meanwhile."""
        most, envs = 0, self.dense.shape[1]
        for turn, (slot, row) in enumerate(zip(slots.tolist(), rows, strict=True)):
            self.array[divmod(slot, envs)] = self.dense[divmod(slot, envs)] = row
            self.written_at[slot], self.writes = self.writes, self.writes + 1
            if turn % 16 == 0:
                most = max(most, self.array.stats()["held_bytes"])
        return most

    def fresh_bytes(self):
        fresh, envs = self.new(), self.dense.shape[1]
        for slot in self.written_at.argsort().tolist():
            if self.written_at[slot] >= 0:
                fresh[divmod(slot, envs)] = self.dense[divmod(slot, envs)]
        return fresh.stats()["held_bytes"]

    def assert_exact(self):
        self.array.store.check()
        assert_same(np.asarray(self.array), self.dense)
        store = reloaded(self.array.store)
        assert_same(store.read(np.arange(store.grid.slots)).reshape(self.dense.shape), self.dense)

    def assert_within_bound(self):
        assert self.array.stats()["peak_bytes"] <= 1.05 * self.dense.nbytes + self.slack


def rows_for(slots, envs, make):
    """Each env has a series of its own."""
    owners = slots % envs
    series = [make(env, np.count_nonzero(owners == env) + 1)[1:] for env in range(envs)]
    return np.concatenate(series)[owners.argsort(kind="stable").argsort()]


@settings(max_examples=settings().max_examples // 2)
@given(
    grid=st.sampled_from([(400, 1), (1200, 1), (300, 3)]),
    size=st.sampled_from([64, 200, 840, 5000]),
    data=st.sampled_from(sorted(DATA)),
    order=st.sampled_from(sorted(ORDERS)),
    is_filled=st.booleans(),
    seed=st.integers(0, 99),
)
def test_many_laps_hold_little_more_than_a_fresh_array(grid, size, data, order, is_filled, seed):
    (steps, envs), random = grid, np.random.default_rng(seed)
    twins, total = Twins(steps, envs, (size,)), steps * envs
    laps = [np.arange(total)] * is_filled + [ORDERS[order](random, total) for _ in range(5)]
    slots = np.concatenate(laps)
    rows = rows_for(slots, envs, lambda env, count: DATA[data](seed + 2 * env, count, size))
    most = twins.write(slots, rows)
    twins.assert_within_bound()
    assert most <= 1.05 * twins.dense.nbytes + twins.slack
    assert twins.array.stats()["held_bytes"] <= 1.5 * twins.fresh_bytes() + twins.slack
    twins.assert_exact()


@settings(max_examples=settings().max_examples // 2)
@given(
    grid=st.sampled_from([(40, 5), (1200, 1), (300, 3)]),
    size=st.sampled_from([64, 200, 840, 5000]),
    spells=st.lists(
        st.tuples(
            st.sampled_from(sorted(DATA)), st.sampled_from(sorted(ORDERS)), st.integers(1, 8)
        ),
        min_size=2,
        max_size=4,
    ),
)
def test_the_bound_holds_as_the_data_and_the_order_change(grid, size, spells):
    (steps, envs), random = grid, np.random.default_rng(0)
    twins, total = Twins(steps, envs, (size,)), steps * envs
    for turn, (data, order, quarters) in enumerate(spells):
        slots = np.concatenate([ORDERS[order](random, total) for _ in range(2)])
        slots = slots[: quarters * total // 4]
        make = partial(
            lambda kind, seed, env, count: kind(seed + env, count, size), DATA[data], turn
        )
        most = twins.write(slots, rows_for(slots, envs, make))
        assert most <= 1.05 * twins.dense.nbytes + twins.slack
    twins.assert_within_bound()
    twins.assert_exact()


IMAGES = {
    "scrolling": lambda count: np.concatenate(
        [scrolling(n, 200, (3, 32, 32)) for n in range(count // 200)]
    )[:, 0],
    "calm stacks": lambda count: stacked(drifting(0, count, (1, 1, 1000), 0.01), 4, 2)[:, 0],
}


@pytest.mark.parametrize("method", ["auto", "delta", "zstd1"])
@pytest.mark.parametrize("data", IMAGES)
def test_skewed_rewrites_of_images_and_stacks(data, method):
    random, total = np.random.default_rng(0), 600
    slots = np.concatenate([np.arange(total), *(skewed(random, total) for _ in range(8))])
    rows = IMAGES[data](len(slots))
    twins = Twins(total, 1, rows.shape[1:], compression=method)
    twins.write(slots, rows)
    assert twins.array.stats()["held_bytes"] <= 1.5 * twins.fresh_bytes() + twins.slack
    twins.assert_exact()


@pytest.mark.parametrize("data", ["scrolling", "noise"])
@pytest.mark.parametrize("way", ["a[t, e]", "a[:, e]"])
def test_one_env_at_a_time_takes_what_whole_steps_do(data, way):
    series = scrolling(0, 300, (3, 32, 32), envs=4) if data == "scrolling" else None
    series = drifting(0, 1000, (8, 64), 1) if series is None else series
    steps, parts = (puffer_ext.zeros(series.shape[:2], series.shape[2:], np.uint8) for _ in "ab")
    for t, batch in enumerate(series):
        steps[t] = batch
    for index in np.ndindex(series.shape[:2] if way == "a[t, e]" else series.shape[1]):
        index = index if way == "a[t, e]" else (slice(None), *index)
        parts[index] = series[index]
    assert_same(np.asarray(parts), series)
    assert parts.stats()["held_bytes"] <= 1.05 * steps.stats()["held_bytes"]


def test_laps_in_order_move_nothing_after_the_first_few_rows(monkeypatch):
    series, array = drifting(0, 3000, (2, 300), 0.02), puffer_ext.zeros((500, 2), (300,), np.uint8)
    array[:100] = series[:100]
    monkeypatch.setattr(mover.Mover, "_move", None)
    for start in range(100, 3000, 145):  # so that some writes wrap around
        array[np.arange(start, start + 145) % 500] = series[start : start + 145]
    assert_same(array[:], series[-500:])


@pytest.mark.parametrize(("envs", "size"), [(1, 2000), (2048, 512)])
def test_a_write_moves_a_bounded_number_of_bytes(envs, size, monkeypatch):
    moved, read = [0], Parts.read

    def counting(parts, slots, run=1):
        moved[-1] += slots.size * size
        return read(parts, slots, run)

    monkeypatch.setattr(Parts, "read", counting)
    steps, random = max(60, 40_000_000 // (envs * size)), np.random.default_rng(0)
    array = puffer_ext.zeros((steps, envs), (size,), np.uint8)
    series = drifting(0, 50, (envs, size), 0.02 if envs == 1 else 1)
    for turn, step in enumerate([*range(steps), *random.integers(steps, size=steps // 2)]):
        moved.append(0)
        array[step] = series[turn % 50] ^ np.uint8(turn // 50 % 2)
    assert sum(moved) > 8e6 and max(moved) < max(3e6, 6 * envs * size)


@pytest.mark.parametrize("data", ["calm", "states"])
@pytest.mark.linux
def test_a_forked_child_reads_the_rows_that_its_parent_moves(data, tmp_path, monkeypatch):
    total, random = 1000, np.random.default_rng(0)
    twins, rows = Twins(total, 1, (840,), storage_dir=tmp_path), DATA[data](0, 9 * total, 840)
    twins.write(np.arange(total), rows[:total])
    kept, (ours, theirs) = np.arange(0, total, 4), FORK.Pipe()

    def reader():
        theirs.recv()
        theirs.send(np.array_equal(twins.array[kept, 0], rows[kept]))

    moves, move = [], mover.Mover._move
    monkeypatch.setattr(mover.Mover, "_move", lambda *args: moves.append(1) or move(*args))
    child = FORK.Process(target=reader, daemon=True)
    child.start()
    try:
        others = np.setdiff1d(np.arange(total), kept)
        twins.write(random.choice(others, 8 * total), rows[total:])
        ours.send("read")
        assert ours.poll(60) and ours.recv() is True
    finally:
        child.kill()
        child.join()
    assert moves and twins.array.stats()["held_bytes"] <= 1.5 * twins.fresh_bytes() + twins.slack
    twins.assert_exact()


@pytest.mark.parametrize("data", ["calm", "noise"])
@pytest.mark.linux
def test_a_parent_that_only_appends_takes_no_row_from_its_child(data, tmp_path):
    rows, array = (
        DATA[data](0, 900, 840),
        puffer_ext.zeros(900, 840, np.uint8, storage_dir=tmp_path),
    )
    array[:3], (ours, theirs) = rows[:3], FORK.Pipe()
    child = FORK.Process(
        target=lambda: theirs.send(theirs.recv() and array[:3].copy()), daemon=True
    )
    child.start()
    try:
        for step in range(3, 900):
            array[step] = rows[step]
        ours.send("read")
        assert ours.poll(60)
        assert_same(ours.recv(), rows[:3])
    finally:
        child.kill()
        child.join()


@pytest.mark.parametrize("seed", range(3))
def test_short_runs_of_noise_at_scattered_places_are_kept(seed):
    """Most rows are blank, so a sample may have no two steps in a row."""
    random, dense = np.random.default_rng(seed), np.zeros((4000, 8, 256), np.uint8)
    array = puffer_ext.zeros(dense.shape[:2], 256, np.uint8)
    for _ in range(60):
        index = slice(start := int(random.integers(3980)), start + 20), int(random.integers(8))
        array[index] = dense[index] = random.integers(256, size=(20, 256), dtype=np.uint8)
    assert np.array_equal(array[np.arange(4000)], dense)
