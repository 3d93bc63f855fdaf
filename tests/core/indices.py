"""Every form of index, for hypothesis."""

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from tests.core.reference import assert_same


@st.composite
def _mixed(draw, shape):
    """Arrays, lists and masks among integers, slices, None and an ellipsis."""
    parts, axis = [], 0
    size = draw(st.integers(0, 3))
    last = draw(st.integers(1, len(shape)))
    while axis < last:
        kind = draw(st.sampled_from(["array", "list", "mask", "int", "slice", "all", "new"]))
        number = st.integers(-shape[axis], shape[axis] - 1)
        if kind == "mask":
            axes = draw(st.integers(1, min(2, len(shape) - axis)))
            parts.append(draw(hnp.arrays(bool, shape[axis : axis + axes])))
            axis += axes - 1
        elif kind == "array":
            form = draw(st.sampled_from([(size,), (2, 1), (1,)]))
            parts.append(
                draw(hnp.arrays(st.sampled_from([np.int64, np.int32]), form, elements=number))
            )
        elif kind == "list":
            parts.append(draw(st.lists(number, min_size=size, max_size=size)))
        else:
            plain = {"int": number, "slice": st.slices(shape[axis]), "all": st.just(slice(None))}
            parts.append(draw(plain.get(kind, st.none())))
        axis += kind != "new"
    if draw(st.integers(0, 3)) == 0:
        parts.insert(draw(st.integers(0, len(parts))), ...)
    return parts[0] if len(parts) == 1 and draw(st.booleans()) else tuple(parts)


def indices(shape):
    """Some are wrong, as when arrays do not broadcast, and must then be refused alike."""
    small = hnp.array_shapes(max_side=3, max_dims=2)
    leading = st.integers(1, len(shape)).flatmap(
        lambda axes: hnp.integer_array_indices(shape[:axes], result_shape=small)
    )
    basic = hnp.basic_indices(shape, allow_newaxis=True)
    return basic | leading | _mixed(shape) | _mixed(shape) | hnp.arrays(bool, shape[:2])


# Ways to rearrange (rows, envs, ...) lazily, which NumPy and torch spell alike.
REARRANGEMENTS = [
    lambda a: a,
    lambda a: a,
    lambda a: a.swapaxes(0, 1),
    lambda a: a.reshape(-1, *a.shape[2:]),
    lambda a: a.reshape(a.shape[0], a.shape[1], -1),
    lambda a: a.swapaxes(0, 1).reshape(-1, *a.shape[2:]),
    lambda a: a.swapaxes(0, 1).reshape(2, 3, -1, *a.shape[2:]).swapaxes(0, 2),
]


def assert_reads_alike(ours, dense, index):
    """Both give the same values, or both refuse the index."""
    try:
        expected = dense[index]
    except IndexError:
        with pytest.raises(IndexError):
            ours[index]
    else:
        assert_same(np.asarray(ours[index]), np.asarray(expected))
