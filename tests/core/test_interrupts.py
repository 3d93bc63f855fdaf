"""Ctrl-C reaches the caller from any line, and leaves a store that saves and goes on."""

import sys
from functools import partial
from itertools import count

import numpy as np
import pytest
import torch

import puffer_ext
from puffer_ext.store import HostStore
from tests.core.reference import assert_same, coarse_noise, drifting, scrolling
from tests.core.test_any_order import DATA, Twins, skewed
from tests.core.test_store import extend, reloaded, replay, stacked


def is_interrupted(work, lines):
    """Press Ctrl-C at that line of our Python code, if the work gets so far.

    The lock is left out: its lines include the ends of `with` blocks, where no signal can land.
    """
    seen, previous = count(), sys.gettrace()

    def trace(frame, event, _):
        if "puffer_ext" in (name := frame.f_code.co_filename) and not name.endswith("locks.py"):
            if event == "line" and next(seen) == lines:
                raise KeyboardInterrupt
            return trace
        return None

    try:
        sys.settrace(trace)
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    assert next(seen) <= lines, "it was swallowed"
    return False


INTERRUPTED = {
    "chunks": coarse_noise(0, 9, (2, 1, 4096)),
    "frames": scrolling(0, 9, (1, 40, 40), envs=2),
    "backlog": drifting(0, 9, (2, 1, 100), 1),
}


@pytest.mark.parametrize("data", INTERRUPTED)
@pytest.mark.parametrize("method", ["auto", "zstd1"])
def test_in_the_first_writes(method, data):
    def write(store):
        for t in range(8):
            store.write(store.step(t), series[t], series[t + 1])

    series = stacked(INTERRUPTED[data], 2, 2)
    replay(series, method, 400)  # so that no import or compile is cut short
    for lines in range(0, 3000, 7):
        store = HostStore(400, 2, series.shape[2:], np.uint8, method, 2)
        is_interrupted(partial(write, store), lines)
        reloaded(store).check()
        extend(store, series[:4])


@pytest.mark.parametrize("data", ["calm", "states"])
def test_while_rows_are_moved_no_other_row_changes(data):
    total, random = 600, np.random.default_rng(0)
    slots = np.concatenate([np.arange(total), *(skewed(random, total) for _ in range(8))])
    twins, rows = Twins(total, 1, (840,)), DATA[data](0, len(slots), 840)
    twins.write(slots[: 4 * total], rows[: 4 * total])
    array, moves = twins.array, 0
    for slot, row in zip(slots[4 * total :].tolist(), rows[4 * total :], strict=True):
        # A plain write is over by then, so only the longer ones are cut.
        if is_interrupted(partial(array.__setitem__, (slot, 0), row), random.integers(150, 900)):
            moves += 1
            array[slot, 0] = row
            twins.dense[slot, 0] = row
            assert_same(np.asarray(array), twins.dense)
        twins.dense[slot, 0] = row
    assert moves > 10
    twins.assert_exact()


SCALINGS = [lambda x: x, lambda x: x / 255, lambda x: x / 127.5 - 1, lambda x: x * 300, np.sqrt]


@pytest.mark.parametrize("seed", range(4))
def test_while_the_scaling_changes_a_row_is_old_or_new_for_good(seed):
    random, every = np.random.default_rng(seed), np.arange(120)
    images = drifting(seed, 400, (1, 24, 24)).astype(np.float32)
    array, scale = puffer_ext.zeros(120, (1, 24, 24), np.float32), SCALINGS[0]
    dense = np.zeros(array.shape, np.float32)
    for scaling in SCALINGS:  # so that no kernel's loading is cut short
        puffer_ext.zeros(120, (1, 24, 24), np.float32)[:] = scaling(images[:120])
    for turn, image in enumerate(images):
        scale = random.choice(SCALINGS) if random.random() < 0.1 else scale
        step, row = turn % 120, scale(image)
        write = partial(array.__setitem__, step, row)
        was_cut = is_interrupted(write, random.integers(random.choice([150, 400, 1200])))
        found = array[every]
        if not (was_cut and np.array_equal(found[step], dense[step])):
            dense[step] = row
        assert_same(found, dense)
    assert_same(reloaded(array.store).read(every), dense)


@pytest.mark.parametrize("dtype", [np.uint8, torch.uint8])
def test_in_a_read_and_as_its_result_is_dropped(dtype):
    def read():
        assert array[3][1].sum() == 700

    array = puffer_ext.zeros((9, 2), 100, dtype)
    array[3] = 7
    read()
    lines = next(lines for lines in count() if not is_interrupted(read, lines))
    assert lines > 20
    read()
