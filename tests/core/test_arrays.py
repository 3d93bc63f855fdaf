"""A stored array gives what the dense array gives."""

import collections
import copy
import io
import pickle
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from puffer_ext.arrays.ndarray import StoredArray, column_of
from puffer_ext.store import HostStore, notices
from tests.core.indices import REARRANGEMENTS, indices
from tests.core.reference import assert_same

pytestmark = pytest.mark.filterwarnings("error")

many = settings(max_examples=5 * settings().max_examples)
methods = st.sampled_from(["none", "delta", "zstd1"])
items = st.sampled_from([(), (1,), (20,), (2, 3, 4)])


def pair(item=(2, 3, 4), method="delta", dtype=np.float32):
    """The second column of a store, and its dense twin. Each value says where it belongs."""
    store = HostStore(6, 2, item, dtype, method, columns=2)
    dense = np.arange(12 * int(np.prod(item))).astype(dtype).reshape(6, 2, *item)
    store.write_steps(0, np.zeros_like(dense), dense)
    return column_of(store, 1), dense


def assert_equal(ours, expected):
    if isinstance(expected, tuple | list):
        assert len(ours) == len(expected)
        for mine, theirs in zip(ours, expected, strict=True):
            assert_equal(mine, theirs)
    elif isinstance(expected, np.ndarray):
        assert isinstance(ours, np.ndarray | StoredArray)
        assert_same(np.asarray(ours), expected)
    elif isinstance(expected, torch.Tensor):
        assert_same(ours.numpy(), expected.numpy())
    else:
        assert (type(ours), ours) == (type(expected), expected)


@many
@given(items, methods, st.sampled_from(REARRANGEMENTS), st.data())
def test_any_index_reads_alike_and_decodes_only_its_rows(item, method, rearrange, data):
    stored, dense = map(rearrange, pair(item, method))
    assert isinstance(stored, StoredArray)
    index, store, decoded = data.draw(indices(dense.shape)), stored.store, set()
    read = store.read_stored
    store.read_stored = lambda slots, *rest: (decoded.update(slots.flat), read(slots, *rest))[1]
    try:
        expected = dense[index]
    except IndexError:
        with pytest.raises(IndexError):
            stored[index]
        return
    assert_equal(stored[index], expected)
    if expected.size and not np.may_share_memory(expected, dense):  # a loan may take neighbours
        assert len(decoded) == len(np.unique(expected // np.prod(item))) or not expected.ndim


@many
@given(items, methods, st.sampled_from(REARRANGEMENTS), st.data())
def test_any_assignment_is_stored_alike(item, method, rearrange, data):
    whole, _ = both = pair(item, method)
    stored, dense = map(rearrange, both)
    index = data.draw(indices(dense.shape))
    try:
        shape = dense[index].shape
    except IndexError:
        with pytest.raises(IndexError):
            stored[index] = 1
    else:
        negative = -1 - np.arange(np.prod(shape), dtype=np.float64).reshape(shape)
        value = data.draw(
            st.sampled_from([None, negative, -0.5, negative.tolist() if negative.size else 7])
        )
        for array in (stored, dense):
            if value is None:
                array[index] += 0.5
            else:
                array[index] = value
    assert_equal(stored, dense)
    assert not column_of(whole.store, 0)[:].any()
    stored.store.check()


def saved(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


EXPRESSIONS = """
o[:]; o[1:]; o[:, 0]; o[o[:, :, 0, 0, 0] > 50]; o[o > 50]; o[3, 1, ...]; o[3, 1, -1]; o[True]
o.reshape(-1); o.reshape(3, -1); o.reshape((12, 24), order="F"); o.T; o.transpose(1, 0, 2, 3, 4)
o.transpose(0, 1, 3, 4, 2); o.swapaxes(-1, 0); o.view(); o.view(np.int32); o.flatten(); o.ravel()
o.copy(); o.astype(np.uint8); o.tolist(); o.tobytes(); o.mean(); o.sum(axis=(0, 1)); o.argmax()
o.std(0); o.any(); o.clip(3, 9); o.squeeze(); o.nonzero(); o.item(5); o.flat[7]; o.real; list(o)
o.shape; o.dtype; o.ndim; o.size; o.nbytes; o.itemsize; o.strides; len(o); 5 in o; o.round(1)
o + 1; 1 - o; o / 255; -o; abs(o); o == 0; o != o; o ** 2; o // 7; o[0] + o; o @ np.ones(4, "f")
divmod(o, 3); np.sqrt(o); np.add.reduce(o, 1); np.maximum(o, o[0]); np.isnan(o); np.asarray(o)
np.array(o, np.int64); np.zeros_like(o); np.full_like(o, 3, np.int8); np.shape(o); np.size(o, 1)
np.concatenate([o, o]); np.stack((o, o[::-1]), 1); np.concatenate(collections.deque([o, o[:1]]))
np.array_equal(o, o); np.allclose(o, 0); np.where(o > 9, o, 0); np.unique(o); np.mean(o, 0)
np.reshape(o, (12, -1)); np.swapaxes(o, 0, 1); np.moveaxis(o, 1, 0); np.transpose(o); np.roll(o, 1)
np.take(o, [4, -1], 0); np.take(o, 1, axis=1); o.take([9], 0, mode="wrap"); np.take(o, [30])
np.split(o, 2); np.linalg.norm(o); np.einsum("abcde->ab", o); np.ascontiguousarray(o); np.sort(o)
saved(o); copy.copy(o); copy.deepcopy(o); pickle.loads(pickle.dumps(o)); np.array([o, o])
torch.tensor(o); torch.as_tensor(o); torch.from_numpy(o[2]); torch.tensor(o[1:3]); repr(o[1])
o[1].sum(); o[1].T.copy(); o[1][0, [1]]; o[1] * 2; np.stack([o[0], o[1]]); float(o[1, 1, 0, 0, 1])
"""


@pytest.mark.parametrize("source", EXPRESSIONS.replace("\n", ";").split(";")[1:-1], ids=str.strip)
def test_an_expression_gives_the_same(source):
    warnings.filterwarnings("ignore", "Creating a tensor from a list")  # as torch 2.4 says
    names = {"collections": collections, "copy": copy, "pickle": pickle, "torch": torch}
    ours, expected = (eval(source.strip(), globals() | names, {"o": o}) for o in pair())
    assert_equal(ours, expected)


STATEMENTS = """
o[:4] = o[2:]; o[3, 0] = 5; o[3] += 1; o[3, 1, 0] *= 2; o += 1; o //= 3; o[...] = o[::-1]
o[:] = o; o[[1, 1]] = o[2:4]; o[o > 50] = 0; o[1] = o[None, 2]; o[:2] = o[None, None, 2]
o.fill(7); o.sort(0); o.put([3, 90], -1); np.copyto(o, 3); np.putmask(o, o > 9, 0)
np.negative(o, out=o); np.clip(o, 5, 50, o); np.add.at(o, [0, 0], 1); o.reshape(12, 24)[5] = 1
o.swapaxes(0, 1)[1] = 4; o[2] = torch.ones(2, 2, 3, 4); np.random.default_rng(0).shuffle(o[[0]])
"""


@pytest.mark.parametrize("source", STATEMENTS.replace("\n", ";").split(";")[1:-1], ids=str.strip)
def test_a_statement_changes_it_alike_and_does_not_warn(source):
    stored, dense = pair()
    for o in (stored, dense):
        names = {"o": o}
        exec(source.strip(), globals(), names)
        assert names["o"] is o
    assert_equal(stored, dense)


@pytest.mark.parametrize(
    "source",
    [
        "o[3][0] = 1",
        "o[:4].fill(0)",
        "o[3].reshape(-1)[1:].sort()",
        "o[3].T[0] = 1",
        "np.copyto(o[1], 0)",
        "np.add(o[1], 1, out=o[1])",
        "o[1][0] += 1",
        "o.ravel()[0] = 1",
        "o.flat[0] = 1",
        "for row in o: row += 1",
    ],
)
def test_a_change_to_a_view_is_stored(source):
    stored, dense = pair()
    for o in (stored, dense):
        exec(source, globals(), {"o": o})
    assert_equal(stored, dense)


def test_what_would_have_been_a_copy_anyway_is_a_plain_array_and_changes_quietly():
    stored, dense = pair()
    row = stored[1]
    for own in (stored[[1]], row.copy(), row + 1, row[[0]], row.astype(int), copy.deepcopy(row)):
        assert type(own) is np.ndarray
        own[0] = 0
    assert_equal(stored, dense)


@pytest.mark.parametrize(
    ("index", "value", "error"),
    [
        (6, 0, IndexError),
        ((0, 0, 2), 0, IndexError),
        (0.5, 0, IndexError),
        ([0, 9], 0, IndexError),
        ((0,) * 6, 0, IndexError),
        (np.ones(5, bool), 0, IndexError),
        (slice(3), np.ones((2, 2, 2, 3, 4)), ValueError),
        (slice(3), "x", ValueError),
    ],
)
def test_a_bad_assignment_is_refused_alike_and_changes_nothing(index, value, error):
    stored, dense = pair()
    for array in (stored, dense):
        with pytest.raises(error):
            array[index] = value
    assert_equal(stored, dense)


def test_decoding_a_large_array_whole_warns_once_with_its_size(monkeypatch):
    stored, dense = pair()
    monkeypatch.setattr(notices, "LARGE_BYTES", dense.nbytes)
    stored.sum(), stored[np.arange(6)], stored[np.arange(6)]
    monkeypatch.setattr(notices, "LARGE_BYTES", dense.nbytes - 1)
    (
        stored[np.arange(5)],
        stored[:5],
        stored.reshape(12, -1).swapaxes(0, 0)[3],
        np.zeros_like(stored),
    )
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        stored.sum(), stored[:], np.asarray(stored)
    assert [(w.filename, "1.2 kB" in str(w.message)) for w in seen] == [(__file__, True)]


@pytest.mark.parametrize(
    ("source", "most", "quiet"), [("o.mean()", 3.5, 3), ("o[[*range(6)]]", 0.9, 0)]
)
def test_so_do_a_loop_of_smaller_ones_and_a_batch_of_all_rows(source, most, quiet, monkeypatch):
    stored, dense = pair()
    monkeypatch.setattr(notices, "LARGE_BYTES", most * dense.nbytes)
    for _ in range(quiet):
        eval(source, {"o": stored})
    with pytest.warns(UserWarning, match=r"observations\[rows\]") as seen:
        for _ in range(3):
            eval(source, {"o": stored})
    assert len(seen) == 1


def test_an_array_that_cannot_fit_is_refused_before_any_warning_or_work():
    huge = column_of(HostStore(10**10, 4, (4, 84, 84), np.uint8), 0)
    for whole in (np.asarray, np.sum, lambda o: o[:], lambda o: o[1:], lambda o: o + 1, copy.copy):
        with pytest.raises(MemoryError, match=r"takes 1,1\d\d\.\d TB.*Index fewer rows"):
            whole(huge)
    huge[5, 3] = 9
    flat = huge.swapaxes(0, 1).reshape(-1, 28224)
    assert flat[[3 * 10**10 + 5, 0], 0].tolist() == [9, 0]
