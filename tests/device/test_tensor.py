"""`trainer.observations` gives what the dense tensor gives."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from puffer_ext.arrays.segments import segments_tensor
from puffer_ext.arrays.tensor import StoredTensor
from puffer_ext.errors import UsageError
from puffer_ext.store import notices
from tests.core.indices import REARRANGEMENTS, indices

pytestmark = pytest.mark.filterwarnings("error:.*decodes all compressed")

many = settings(max_examples=4 * settings().max_examples)
methods = st.sampled_from(["auto", "none", "delta", "zstd1"])
items = st.sampled_from([(), (20,), (2, 3, 4)])
REFUSALS = IndexError, ValueError, RuntimeError


def pair(item=(2, 3, 4), method="delta"):
    dense = torch.arange(12.0 * np.prod(item)).float().view(6, 2, *item)
    stored = segments_tensor(6, 2, item, np.float32, method)
    for step in range(2):
        stored[0:6, step] = dense[:, step]
    return stored, dense


def assert_equal(ours, expected):
    if isinstance(expected, torch.Tensor):
        assert isinstance(ours, torch.Tensor)
        assert (ours.shape, ours.dtype, ours.device) == (
            expected.shape,
            expected.dtype,
            expected.device,
        )
        assert ours.numpy(force=True).tobytes() == expected.numpy(force=True).tobytes()
    elif isinstance(expected, np.ndarray):
        assert_equal(torch.from_numpy(ours), torch.from_numpy(expected))
    elif isinstance(expected, tuple | list):
        assert (type(ours), len(ours)) == (type(expected), len(expected))
        for mine, theirs in zip(ours, expected, strict=True):
            assert_equal(mine, theirs)
    else:
        assert (type(ours), ours) == (type(expected), expected)


def for_torch(index):
    if isinstance(index, tuple):
        return tuple(map(for_torch, index))
    return torch.from_numpy(index) if isinstance(index, np.ndarray) else index


@many
@given(items, methods, st.sampled_from(REARRANGEMENTS), st.data())
def test_any_index_reads_and_assigns_alike(item, method, rearrange, data):
    stored, dense = map(rearrange, pair(item, method))
    assert isinstance(stored, StoredTensor)
    index = for_torch(data.draw(indices(tuple(dense.shape))))
    try:
        expected = dense[index].clone()
    except REFUSALS:
        with pytest.raises(REFUSALS):
            stored[index]
        return
    assert_equal(stored[index], expected)
    value = data.draw(st.sampled_from([None, -0.5, -1 - expected]))
    for tensor in (stored, dense):
        if value is None:
            tensor[index] += 0.5
        else:
            tensor[index] = value
    assert_equal(stored, dense)


def reloaded(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


LAZY = """
o.view(12, -1); o.reshape(-1, 2, 3, 4); o.flatten(0, 1); torch.flatten(o, 0, 1); o.flatten(2)
o.transpose(0, 1); o.permute(1, 0, 2, 3, 4); o.swapaxes(0, 1).reshape(12, 24); o.movedim(1, 0)
o.unflatten(0, (2, 3)); o.unsqueeze(0); o.detach(); torch.reshape(o, (3, 4, 24))
"""
WITH_NO_DECODING = """
o.shape; o.size(0); o.size(); o.dim(); o.ndim; o.numel(); len(o); o.dtype; o.device; o.stride()
o.element_size(); o.nbytes; o.is_cuda; o.requires_grad; o.is_contiguous(); torch.is_tensor(o)
torch.zeros_like(o); torch.full_like(o, 2, dtype=torch.int8); o.new_zeros(3); o.new_ones((2, 2))
o.transpose(0, 1).is_contiguous(); o.is_floating_point(); isinstance(o, torch.Tensor)
"""
OTHERS = """
o[idx, 1]; o[idx, :-1]; o[:, 0]; o[idx]; o[[1, 0]]; o[np.array([2])]; o[idx[0]]; o[idx[:0]]; list(o)
o.float().mean(); o == 0; 1 - o; o / 255; -o; o.sum((0, 1)); o.max(0); o.double(); o.long(); o.cpu()
o.to(torch.half); o.clone(); o.contiguous(); o.numpy(); np.asarray(o); o.tolist(); o.view(-1)
o.view(torch.int32); o.permute(4, 3, 2, 1, 0); o.flatten(); o.chunk(2); o.unbind(1); o.any(); o.data
torch.cat([o, o]); torch.stack((o[0], o[1])); torch.equal(o, o); torch.where(o > 9, o, 0); 5 in o
torch.index_select(o, 0, idx[:2]); o.index_select(-1, idx[1:2]); o.narrow(0, 1, 2); o.roll(1, 0)
torch.tensor(o); torch.as_tensor(o); torch.ones(6, 2, 2, 3, 4).copy_(o); torch.ones(4) * o; o.std()
torch.nn.functional.linear(o, torch.ones(5, 4)); o.transpose(0, 1).sum(); o[0] + o; o.mT.clone()
copy.deepcopy(o); copy.copy(o); pickle.loads(pickle.dumps(o)); reloaded(o); reloaded(o[1])
repr(o[1]); o[1].sum().item(); copy.deepcopy(o[1]); o[1].unsqueeze_(0); f"{o[0, 0, 0, 0, 1]:.1f}"
"""


def each(sources):
    return pytest.mark.parametrize(
        "source", sources.replace("\n", ";").split(";")[1:-1], ids=str.strip
    )


def evaluate(source, tensor):
    names = {"o": tensor, "idx": torch.tensor([4, 0, 4, -1]), "copy": copy, "pickle": pickle}
    return eval(source.strip(), globals(), names)


@each(LAZY.rstrip() + WITH_NO_DECODING)
def test_describing_and_rearranging_decode_nothing(source):
    stored, dense = pair()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(stored._rows.store), "_reading", None)
        result = evaluate(source, stored)
    assert_equal(result, evaluate(source, dense))


@pytest.mark.filterwarnings("ignore:To copy construct")
@each(OTHERS)
def test_an_expression_gives_the_same(source):
    assert_equal(*(evaluate(source, tensor) for tensor in pair()))


@pytest.mark.parametrize("method", ["none", "delta"])
@each("""
o.zero_(); o.mul_(2).add_(1); o += 1; o[2] += 1; o[:, 0] += 1; o[:, 0] = 3; o[2:4, -1] = o[0:2, 0]
o[:, 1] = torch.ones(4, dtype=torch.int8); o[o > 50] = 0; o.copy_(o.flip(0)); o.view(12, 24)[5] = 1
torch.clamp(o, 5, 50, out=o); o.masked_fill_(o > 9, 1); o.transpose(0, 1).clamp_(max=7)
torch.nn.functional.hardtanh(o, inplace=True); o.index_fill_(0, torch.tensor([1]), 2)
o[4:2, 0] = 1; o.float().neg_()
""")
def test_a_statement_changes_it_alike_and_does_not_warn(source, method):
    stored, dense = pair(method=method)
    for tensor in (stored, dense):
        names = {"o": tensor}
        exec(source.strip(), globals(), names)
        assert names["o"] is tensor
    assert_equal(stored, dense)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@each("""
o[:4].zero_(); o[3][0] = 1; o[3].view(-1)[1:].add_(1); o[1].copy_(o[2]); o.view(-1)[0] = 1
torch.neg(o[1], out=o[1]); o.narrow(0, 1, 2).fill_(1); for row in o: row += 1
""")
def test_a_change_to_a_view_is_stored(source, mode):
    stored, dense = pair()
    with mode():
        for o in (stored, dense):
            exec(source.strip(), globals(), {"o": o})
    assert_equal(stored, dense)


def test_what_would_have_been_a_copy_anyway_is_a_plain_tensor():
    stored, dense = pair()
    for own in (stored[[1]], stored[1].clone(), stored[1] + 1, stored[1][[0]], stored + 0):
        assert type(own) is torch.Tensor
        own.zero_()
    assert_equal(stored, dense)


def test_what_stock_refuses_is_refused():
    for tensor in pair():
        with pytest.raises(RuntimeError, match="view"):
            tensor.transpose(0, 1).view(12, 24)
        with pytest.raises(RuntimeError, match="dtype"):
            tensor[[0, 1]] = torch.ones(4, dtype=torch.int8)
        with pytest.raises(IndexError):
            tensor[torch.tensor([6])]
    with pytest.raises(RuntimeError, match="cannot change their shape"):
        pair()[0].transpose_(0, -1)


def test_decoding_a_large_tensor_whole_warns_once_and_a_minibatch_never(monkeypatch):
    monkeypatch.setattr(notices, "LARGE_BYTES", 1000)
    stored, _ = pair()
    stored[torch.arange(6)]
    with pytest.warns(UserWarning, match=r"1\.2 kB") as seen:
        stored.mean(), stored + 1
    assert len(seen) == 1


def test_bad_settings_and_sizes_are_refused():
    with pytest.raises(UsageError, match="decode is 'gpu'"):
        segments_tensor(5, 3, (4,), np.float32, decode="gpu")
    with pytest.raises(MemoryError, match=r"dense storage would take 16\.0 TB"):
        segments_tensor(10**9, 1000, (4,), np.float32)
    with pytest.raises(MemoryError, match=r"takes 10\.0 TB"):
        segments_tensor(1000, 10**6, (10**4,), np.uint8, "delta").sum()
