"""Whatever a dense array gives as a view is memory that anything may write to."""

import copy
import operator
import pickle
import random
import warnings

import cv2
import numba
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils.dlpack import to_dlpack

import puffer_ext
from puffer_ext.arrays.ndarray import column_of
from puffer_ext.arrays.segments import segments_tensor
from puffer_ext.errors import UsageError
from puffer_ext.store import HostStore
from tests.core.reference import assert_same

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:you are shuffling")

LEAD, ITEM = (6, 2), (4, 5, 3)
MODULES = {"cv2": cv2, "operator": operator, "random": random}


def each(sources):
    return pytest.mark.parametrize("source", sources.strip().splitlines())


def numbered(shape=LEAD + ITEM):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


ARRAYS = {
    "zeros": lambda: puffer_ext.zeros(LEAD, ITEM, np.float32),
    "views": lambda: puffer_ext.zeros(LEAD, ITEM, np.float32, views=True),
    "by env": lambda: puffer_ext.zeros_pair(LEAD, ITEM, np.float32, time_axis=1)[1],
    "buffer": lambda: column_of(HostStore(*LEAD, ITEM, np.float32, columns=2), 1),
}
TENSORS = {
    "zeros": lambda: puffer_ext.zeros_pair(LEAD, ITEM, torch.float32)[1],
    "by env": lambda: puffer_ext.zeros(LEAD, ITEM, torch.float32, time_axis=1),
    "trainer": lambda: segments_tensor(*LEAD, ITEM, np.float32),
}


@numba.njit
def double(row):
    for at in range(row.shape[0]):
        row[at] *= 2


def scripted():
    source = "def put(t, i: int):\n    t[i][0, 1] = -1.0\n    t[i + 1].mul_(3)\n"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.CompilationUnit(source).put


def run_on_both(source, stored, dense):
    """`out`, if the statement sets it, is compared too. A batch shows what the store has."""
    stored[...] = dense
    results = []
    for a in (stored, dense):
        np.random.seed(0)
        names = {"a": a, "x": dense[5] * 0 - 7, "out": 0, **MODULES}
        exec(source, globals(), names)
        results.append((np.array(np.asarray(names["out"])), np.asarray(a[[*range(len(a))]])))
    for ours, expected in zip(*results, strict=True):
        assert_same(ours, expected)
    assert_same(np.asarray(copy.deepcopy(stored)), np.asarray(dense))


@pytest.mark.parametrize("kind", ARRAYS)
@each("""
np.copyto(a[1], x)
np.copyto(a[1], x, where=a[2] > 250)
a[1][0] = x[0]
row = a[1]; row /= 255
np.asarray(a)[2, 1] = 3
np.asarray(a[1:4:2, ::-1]).fill(1)
a.flat[70] = -1
a.flat = 2
a.T[0, 1] = 9
a.ravel()[5:200] = 0
a.view(np.int32)[3] += 1
a[:, 1, ..., 0] *= 2
a[None, 3][0, 1] = 4
torch.from_numpy(np.asarray(a[3])).zero_()
cv2.GaussianBlur(x[0] + a[[0], 0][0], (3, 3), 1, dst=np.asarray(a[2, 1]))
double(np.asarray(a[2]).reshape(-1))
np.random.default_rng(0).random(dtype=np.float32, out=np.asarray(a[1:3]))
memoryview(np.asarray(a[4])).cast("B")[:4] = b"abcd"
for row in a: row[0] += 1
for part in np.split(a, 3): part -= part.min()
out = a[2]; a[2] = x
out = a[1:4]; a[:, 0] += 1; a[[2, 3], 1, 0] = 5
out = a[1:4]; other = a[3:]; other[0] = 0
one, two = a[1:4], a[3:]; one[2, 0] = 1; two[0, 1] = 2; out = a.sum()
a[1:] = a[:-1]
a[1:] += a[:-1]
a[0], a[1] = a[1], a[0]
a[0] = a[1]; a[1] = a[0]
operator.setitem(a, 0, a[1]); operator.setitem(a, 1, a[0])
random.Random(0).shuffle(a)
np.random.shuffle(a)
np.random.default_rng(0).shuffle(a)
out = np.random.default_rng(0).permutation(a)
out = a.swapaxes(0, 1).reshape(12, *ITEM); a[1] = 0
out = a.swapaxes(0, 1).reshape(12, *ITEM); out[1] = 0; out[2][0] = 1
row = a[1]; row[0] = 5; out = a.swapaxes(0, 1).reshape(12, -1); row[1] = 6
f = a.swapaxes(0, 1).reshape(12, -1); out = f.reshape(3, 4, -1).swapaxes(0, 1).reshape(12, -1); del f; a[...] = 0
out = a.reshape(3, 4, *ITEM); out[1] = 0; a[0] = 1
out = a[::2].reshape(6, *ITEM); out[1] = 0; a[0] = 1
out = np.ma.masked_array(a[0], a[1] > 150).sum()
out = [*a.strides, *a.swapaxes(0, 1).strides, *a[::2, 1].strides, a.swapaxes(0, 1).flags.contiguous]
""")  # noqa: E501
def test_a_statement_on_an_array_does_what_it_does_on_a_dense_one(source, kind):
    run_on_both(source, ARRAYS[kind](), numbered())


@pytest.mark.parametrize("kind", TENSORS)
@each("""
a[1, 0, :2].copy_(x[0, :2])
a[1][0][2][3] = -1
row = a[1, 0, 1]; row /= 255
a.numpy()[2, 1] = 3
np.asarray(a[2])[1] = 3
a[:, 1].numpy().fill(0)
a.view(-1)[5:200] = 0
a.permute(4, 0, 1, 2, 3)[1].zero_()
torch.from_dlpack(a[2]).neg_()
torch.nn.init.ones_(a[3, 1, 2])
a[2].data.add_(1)
scripted()(a, 2)
out = a[2, 0, 1]; a[2] = x
out = a[:, :, 1]; a[[1, 3], 0, 1] = 5; a[4].zero_()
out = a.transpose(0, 1).reshape(12, *ITEM); a[1] = 0
out = a.transpose(0, 1).flatten(0, 1); out[1] = 0; out[2, 0].fill_(1)
out = a[::2].flatten(0, 1); a.zero_()
out = a.flatten(0, 1); out[1] = 0; a[3] = 1
out = a[1]; out.unsqueeze_(0); out[0, 1] = 2
out = a.gather(axis=0, index=torch.ones(1, 2, *ITEM, dtype=torch.int64))
out = torch.index_select(a, axis=1, index=torch.tensor([1]))
""")
def test_a_statement_on_a_tensor_does_what_it_does_on_a_dense_one(source, kind):
    run_on_both(source, TENSORS[kind](), torch.from_numpy(numbered()))


def test_a_row_is_a_plain_array_that_outlives_its_array():
    array = puffer_ext.zeros(5, ITEM, np.uint8)
    array[2] = 7
    row = array[2]
    del array
    row += 1
    assert type(row) is np.ndarray and (row == 8).all()


def test_a_record_is_a_view_and_records_are_shuffled():
    dense = np.zeros(9, [("a", "i4"), ("b", "f4", 2)])
    ours = puffer_ext.zeros(9, (), dense.dtype)
    for array in (ours, dense):
        array["a"] = range(9)
        array[3]["b"][1] = 2
        np.random.default_rng(0).shuffle(array)
    assert_same(ours[[*range(9)]], dense)


def test_a_long_shift_reads_its_value_before_it_overwrites_it():
    dense = np.repeat(np.arange(300, dtype=np.uint8)[:, None], 1 << 15, 1)
    ours = puffer_ext.zeros(300, 1 << 15, np.uint8)
    ours[:] = dense
    for array in (ours, dense):
        array[1:] = array[:-1]
    assert_same(ours[np.arange(300)], dense)


def test_a_reshape_that_dense_would_copy_decodes_nothing_and_takes_no_memory_until_a_write():
    huge = puffer_ext.zeros((10**8, 4), (84, 84), np.uint8)
    huge[5] = 1
    flat = huge.swapaxes(0, 1).reshape(-1, 84, 84)
    assert flat.store._parts is huge.store._parts
    huge[5], flat[6] = 2, 3
    assert [flat[5].max(), flat[6].max(), huge[5].max(), huge[6].max()] == [1, 3, 2, 0]


@pytest.mark.parametrize("route", [pickle, puffer_ext], ids=["pickle", "save"])
@pytest.mark.parametrize("dtype", [np.float32, torch.float32])
def test_a_loaded_array_has_the_views_of_its_original(route, dtype, tmp_path):
    array = puffer_ext.zeros(LEAD, ITEM, dtype, time_axis=1)
    both = {"turned": array.swapaxes(0, 1), "array": array}
    if route is pickle:
        both = pickle.loads(pickle.dumps(both))
    else:
        puffer_ext.save(tmp_path / "a", both)
        both = puffer_ext.load(tmp_path / "a")
    both["array"].reshape(12, *ITEM)[3][0] = 1
    both["turned"].reshape(12, *ITEM)[0] = 2
    assert np.argwhere(np.asarray(both["turned"]).any(axis=(2, 3, 4))).tolist() == [[1, 1]]


def test_rows_on_loan_survive_the_start_of_a_rollout():
    segments = TENSORS["trainer"]()
    segments[:] = 3
    row = segments[1, 0].numpy()
    segments.clear()
    segments[:, 1] = 4
    assert (row == 3).all() and (
        segments[[1]][0].numpy() == np.array([3, 4]).reshape(2, 1, 1, 1)
    ).all()


def test_an_episodes_views_are_read_only_and_its_batches_are_not():
    episode = puffer_ext.compress(numbered())
    for view in (episode[3], episode[1:], episode[1, 0, 2], np.asarray(episode), episode.T):
        with pytest.raises(ValueError, match="read-only"):
            view[0] = 1
    episode[[3]][0] = np.array(episode)[0] = copy.deepcopy(episode[3])[0] = 1
    assert_same(np.asarray(episode), numbered())


@each("""
t[3][0] = 1
t[3, 0, 1:].zero_()
row = t[3]; row += 1
t[3].numpy()[0] = 1
t[3].apply_(abs).neg_()
torch.neg(t[0], out=t[1])
""")
def test_a_change_to_an_episodes_tensor_raises_at_once(source):
    episode = puffer_ext.compress(dense := torch.from_numpy(numbered()))
    with pytest.raises(ValueError, match=r"cannot be changed|read-only"):
        exec(source, globals(), {"t": episode})
    assert torch.equal(episode, dense)


@pytest.mark.parametrize("kind", TENSORS)
@each("""
t[0] = x
t[0, 0, 1] = x[0, 1]
t[[0]] = x
t[0].copy_(x)
t[0] += x
t[0].mul_(x)
""")
def test_a_value_that_needs_a_gradient_is_refused(source, kind):
    t, x = TENSORS[kind](), torch.ones(2, *ITEM, requires_grad=True)
    with pytest.raises(UsageError, match=r"detach\(\)"):
        exec(source, {"t": t, "x": x})
    with pytest.raises(RuntimeError, match="no_grad"):
        t[0, 0, 1].copy_(x[0, 0])
    assert not t.any()
    with torch.no_grad():
        exec(source, {"t": t, "x": x})


def test_backward_refuses_rows_that_have_changed_since_they_were_used():
    weights = torch.ones(ITEM, requires_grad=True)
    for change in (lambda t: t.__setitem__(1, 2), lambda t: t[1, 0, 0].add_(1)):
        for tensor in (TENSORS["zeros"](), torch.zeros(LEAD + ITEM)):
            loss = (tensor[1] * weights).sum()
            change(tensor)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()


def test_an_address_stays_good_while_its_tensor_lives(tmp_path):
    dense, stored = torch.from_numpy(numbered()), TENSORS["zeros"]()
    stored[:] = dense
    tensors = {"all": stored, "episode": puffer_ext.compress(dense)}
    save_file(tensors, tmp_path / "a")
    assert all(torch.equal(own, dense) for own in load_file(tmp_path / "a").values())
    if not torch.__version__.startswith("2.4."):  # which offers no way to refuse it
        with pytest.raises(RuntimeError, match="data pointer"):
            to_dlpack(stored[0])
