"""float32 images that are held as uint8 wherever they are whole numbers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from puffer_ext.arrays.ndarray import column_of
from puffer_ext.codec.whole_numbers import as_bytes
from puffer_ext.store.narrowed import new_store
from tests.core.reference import assert_same, drifting

ROWS, ENVS, SHAPE = 6, 2, (2, 16, 16)
NO_BYTES = [-0.0, np.nan, np.inf, -1, 256, 0.5, 254.99998, 1e-45, 2.0**32]


@pytest.mark.parametrize("place", [0, 4095, 4096, 9999])
def test_only_values_that_cast_back_to_their_own_bits_are_bytes(place):
    values = (np.arange(10_000) % 256).astype(np.float32)
    assert_same(as_bytes(values), values.astype(np.uint8))
    for values[place] in NO_BYTES:
        assert as_bytes(values) is None, values[place]


writes = st.tuples(
    st.integers(0, ROWS - 1),
    st.integers(0, 1),
    st.sampled_from([slice(None), 0, 1]),
    st.sampled_from([7] * 6 + NO_BYTES),
)


@given(st.lists(writes, max_size=20), st.sampled_from(["auto", "delta", "zstd1"]))
def test_it_holds_what_an_array_would(writes, method):
    store = new_store(ROWS, ENVS, SHAPE, np.float32, method, 2)
    dense = np.zeros((2, ROWS, ENVS, *SHAPE), np.float32)
    for turn, (row, column, envs, value) in enumerate(writes):
        batch = drifting(turn, ENVS, SHAPE, 0.05).astype(np.float32)
        batch[-1, 1, 2, 3] = value
        column_of(store, column)[row, envs] = dense[column, row, envs] = batch[envs]
        store.check()
    for column in range(2):
        assert_same(np.asarray(column_of(store, column)), dense[column])


def test_whole_numbers_take_what_bytes_would():
    noise, held = drifting(0, 400, (40, 40), 1).reshape(200, 2, 40, 40), []
    for dtype in (np.uint8, np.float32):
        store = new_store(200, 2, (40, 40), dtype, "auto")
        for row, batch in enumerate(noise):
            store.write(store.batch(row, 0), batch.astype(dtype))
        held.append(store.stats()["host_bytes"])
    assert held[1] < 1.1 * held[0]
