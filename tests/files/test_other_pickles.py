"""Pickles of rollout buffers and arrays. In the frozen ones, item t is all t but for one 200."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from puffer_ext.errors import DamagedDataError

FROZEN = Path(__file__).parents[1] / "fixtures/files/v1"


def item(t):
    values = np.full(100, t, np.uint8)
    values[t] = 200
    return values


def test_a_version_1_rollout_buffer_opens_whole():
    buffer = pickle.loads((FROZEN / "rollout.pkl").read_bytes())
    (batch,) = buffer.get()
    steps = batch.actions.long().ravel().tolist()
    assert sorted(steps) == list(range(6))
    assert np.array_equal(batch.observations, [item(t) for t in steps])
    buffer.reset()
    assert buffer.stats()["raw_bytes"] == 0


def test_a_version_1_array_opens_whole():
    array = pickle.loads((FROZEN / "array.pkl").read_bytes())
    assert (array.shape, array[1, 3]) == ((2, 4), None)
    array[1, 3] = item(7)
    assert np.array_equal([*array[0], *array[1, :2], array[1, 3]], [*map(item, [*range(6), 7])])


@pytest.mark.parametrize("name", ["rollout.pkl", "array.pkl"])
def test_they_name_no_internal_class_and_damage_is_refused(name):
    content = (FROZEN / name).read_bytes()
    assert b"puffer_ext." not in pickle.dumps(pickle.loads(content))
    with pytest.raises(DamagedDataError, match="checksum"):
        pickle.loads(content.replace(item(5).tobytes(), item(4).tobytes()))
