"""Files that the first release wrote must open for ever."""

import pickle

import pytest

from puffer_ext.files import Recording
from tests.files.make_fixtures import FIXTURES, STEPS
from tests.files.support import (
    KINDS,
    STOCK_KINDS,
    GoalRewards,
    assert_counter_rows,
    assert_same,
    feed,
    joined,
    load,
    make,
)

V1 = FIXTURES / "v1"


def assert_goes_on(buffer, kind):
    twin = make(kind, STEPS, stock=kind in STOCK_KINDS)
    assert_same(buffer, twin)
    assert_same(feed(buffer, STEPS, STEPS + 30), feed(twin, STEPS, STEPS + 30))


@pytest.mark.parametrize("kind", KINDS)
def test_a_version_1_buffer(kind):
    assert_goes_on(load(V1 / f"{kind}.safetensors"), kind)


def test_a_version_1_pickle():
    buffer = pickle.loads((V1 / "her.pkl").read_bytes())
    buffer.set_env(GoalRewards())
    assert_goes_on(buffer, "her")


def test_a_version_1_recording():
    rows = joined(Recording(V1 / "recording").batches())
    assert rows.ranks.tolist() == [0] * 57 + [1] * 57
    assert rows.steps.tolist() == [step for step in range(20) if step != 11] * 6
    assert_counter_rows(rows)
