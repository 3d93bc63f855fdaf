"""`zeros` and `zeros_pair` give what `torch.zeros` and `np.zeros` do."""

import copy
import errno
import io
import pickle
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import puffer_ext
import puffer_ext.files  # pickling needs it, and the libraries that it imports may warn
from puffer_ext.arrays.nesting import map_nested
from puffer_ext.errors import UsageError
from tests.core.indices import REARRANGEMENTS, indices
from tests.core.reference import assert_same, drifting
from tests.forking import in_fork

pytestmark = pytest.mark.filterwarnings("error", "ignore:You are using `torch.load`")  # torch 2.4

IMAGE = 3, 24, 24
FROZEN = Path(__file__).parents[1] / "fixtures/files/v2"
FRAMEWORKS = pytest.mark.parametrize("framework", [np, torch], ids=["numpy", "torch"])


def as_numpy(array):
    return array.clone().numpy() if isinstance(array, torch.Tensor) else np.array(array)


def in_framework(framework, array):
    return torch.from_numpy(array) if framework is torch else array


def filled_pair(framework, lead=(60, 2), dtype="uint8", gap=1, **options):
    """Written as a replay is, with next_obs `gap` steps ahead, and the dense twins."""
    frames = np.stack(
        [drifting(env, lead[0] + gap, IMAGE, 0.02) for env in range(int(np.prod(lead[1:])))], 1
    )
    frames = frames.reshape(-1, *lead[1:], *IMAGE).astype(dtype)
    obs, next_obs = puffer_ext.zeros_pair(lead, IMAGE, getattr(framework, dtype), **options)
    for step in range(lead[0]):
        obs[step] = in_framework(framework, frames[step])
        next_obs[step] = in_framework(framework, frames[step + gap])
    return (obs, next_obs), (frames[:-gap], frames[gap:])


def mask_as_tensor(part):
    """torch 2.4 miscounts the axes of a NumPy mask."""
    return torch.from_numpy(part) if getattr(part, "dtype", None) == np.dtype(bool) else part


@settings(max_examples=5 * settings().max_examples)
@given(
    st.sampled_from([(), (20,), (2, 16, 16)]),
    st.sampled_from(["auto", "delta"]),
    st.sampled_from([*REARRANGEMENTS, lambda a: a[1:5], lambda a: a[::2, ...][1:]]),
    st.data(),
)
def test_any_index_of_a_tensor_reads_and_writes_alike(item, method, rearrange, data):
    first, whole = puffer_ext.zeros_pair((6, 2), item, torch.float32, compression=method)
    dense_whole = (torch.arange(whole.numel()) % 251).float().view(whole.shape)
    whole[:] = dense_whole
    stored, dense = rearrange(whole), rearrange(dense_whole.clone())
    index = map_nested(mask_as_tensor, data.draw(indices(tuple(dense.shape))))
    try:
        expected = dense[index].clone()
    except (IndexError, ValueError, RuntimeError):
        with pytest.raises((IndexError, ValueError, RuntimeError)):
            stored[index]
        return
    assert_same(as_numpy(stored[index]), expected.numpy())
    value = data.draw(st.sampled_from([None, 7, -0.5, torch.tensor(3.0)]))
    for tensor in (stored, dense):
        if value is None:
            tensor[index] += 1
        else:
            tensor[index] = value
    assert_same(as_numpy(stored), dense.numpy())
    assert not first.any()


@FRAMEWORKS
@pytest.mark.parametrize("lead", [(9,), (9, 2), (9, 2, 3)])
@given(steps=st.lists(st.tuples(st.integers(-9, 8), st.booleans(), st.booleans()), max_size=12))
@settings(max_examples=settings().max_examples // 4)
def test_steps_may_be_written_in_any_order_and_again(framework, lead, steps):
    ours = puffer_ext.zeros_pair(lead, IMAGE, framework.float32, compression="delta")
    dense = np.zeros((2, *lead, *IMAGE), np.float32)
    for turn, (step, column, whole_numbers) in enumerate(steps):
        value = drifting(turn, int(np.prod(lead[1:])), IMAGE, 0.1).reshape(dense.shape[2:])
        value = value if whole_numbers else value / 7
        ours[column][step], dense[int(column), step] = in_framework(framework, value), value
    for array, expected in zip(ours, dense, strict=True):
        assert_same(as_numpy(array), expected)
        assert_same(as_numpy(array[[3, 0, 3]]), expected[[3, 0, 3]])


@pytest.mark.parametrize("lead", [(5,), (5, 4)])
def test_a_step_of_a_tensor_is_a_true_view(lead):
    def use(obs):
        step, ones = obs[2], torch.ones(obs.shape[1:])
        with torch.inference_mode():
            obs[1].copy_(3 * ones.double())
        obs[2].copy_(obs[1])
        seen = step.clone()
        step.mul_(2)
        obs[torch.tensor(3, dtype=torch.int32)].fill_(0.25)
        obs.unbind()[3].add_(obs.narrow(0, 1, 2).split(1)[1].select(0, 0))
        obs[4][..., 0] = 9
        obs[0].copy_(obs[-1])
        obs[1:2].zero_()
        return seen, obs.clone(), obs.flatten(0, len(lead) - 1)[torch.tensor([4, 1])]

    ours, dense = use(puffer_ext.zeros(lead, IMAGE, torch.float32)), use(torch.zeros(lead + IMAGE))
    for found, expected in zip(ours, dense, strict=True):
        assert type(found) is torch.Tensor
        assert_same(found.numpy(), expected.numpy())


@pytest.mark.parametrize(
    "source",
    [
        "f[5].copy_(x)",
        "f[3:7][1:].fill_(9)",
        "f[1:7].reshape(3, 2, 3).swapaxes(0, 1)[1].copy_(x)",
        "f[2:].reshape(2, 3, 3)[:, 1:][1, 0].add_(x)",
        "f.split(3)[2].copy_(x)",
        "f.unbind()[6].copy_(x)",
    ],
)
@pytest.mark.parametrize("turned", [False, True])
def test_a_part_of_a_reshaped_pair_is_a_true_view(source, turned):
    pair, dense = puffer_ext.zeros_pair((4, 2), (3,), torch.uint8), torch.zeros(8, 3).byte()
    flat = (pair[1].swapaxes(0, 1) if turned else pair[1]).reshape(-1, 3)
    for f in (flat, dense):
        exec(source, {"f": f, "x": torch.tensor([1, 2, 3], dtype=torch.uint8)})
    assert torch.equal(flat, dense) and dense.any() and not pair[0].any()
    assert torch.equal(pickle.loads(pickle.dumps(flat[1:])), dense[1:])


def test_a_view_feeds_a_network_with_the_same_gradients():
    (obs, _), (dense, _) = filled_pair(torch, dtype="float32")
    layer, gradients = torch.nn.Conv2d(3, 2, 3), []
    for batch in (obs[7], torch.from_numpy(dense[7])):
        gradients.append(torch.autograd.grad(layer(batch).square().sum(), layer.weight)[0])
    assert torch.equal(*gradients)


@pytest.mark.parametrize("lead", [(4,), (4, 4)])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_cuts_along_any_axis(lead, axis):
    dense = torch.rand(*lead, 4, 4, 4)
    obs = puffer_ext.zeros(lead, (4, 4, 4), torch.float32).copy_(dense)
    for cut in (
        lambda x: x.unbind(axis),
        lambda x: torch.chunk(x[1:], 2, dim=axis),
        lambda x: x.split([1, 3], axis),
        lambda x: [x.select(axis, -1), x.narrow(axis, 1, 0)],
    ):
        torch.testing.assert_close([part.clone() for part in cut(obs)], cut(dense), rtol=0, atol=0)


def test_what_changes_nothing_decodes_nothing():
    obs = puffer_ext.zeros((10**7, 4), (4, 84, 84), torch.float32)
    assert obs.to("cpu").float().contiguous().cpu().type_as(obs) is obs
    assert torch.ones(1).double().to(obs).dtype == torch.float32
    assert obs[0].to(torch.uint8).dtype == torch.uint8
    assert type(obs[0].to(copy=True)) is torch.Tensor


def test_no_change_to_a_view_is_lost_in_silence():
    (obs, _), _ = filled_pair(torch, dtype="float32")
    leaf = obs[3].requires_grad_()
    assert torch.autograd.grad(leaf.sum(), leaf)[0].all()
    obs[3].numpy()[:] = 1
    assert (obs[[3]] == 1).all()
    with pytest.raises(UsageError, match="requires_grad"):
        obs[3].requires_grad = True
    with pytest.raises(UsageError, match="between processes"):
        obs.share_memory_()


def test_a_cpu_tensor_offers_no_memory_to_cuda():
    assert not hasattr(puffer_ext.zeros(4, IMAGE, torch.float32), "__cuda_array_interface__")


def test_python_functions_that_change_a_view_in_place_are_stored():
    obs, dense = puffer_ext.zeros((4, 2), 3, torch.float32), torch.zeros(4, 2, 3)
    for tensor in (obs, dense):
        tensor[0].apply_(lambda x: x + 2)
        tensor[1].map_(tensor[0], lambda x, y: x - y)
    assert torch.equal(obs, dense) and dense[1].all()


def test_a_view_is_a_constant_under_vmap_and_grad():
    (obs, _), (dense, _) = filled_pair(torch, dtype="float32")
    weights = torch.linspace(0, 1, 120).view(5, 24)

    def results(step):
        slopes = torch.func.grad(lambda w: (step @ w).sin().sum())(weights[0])
        return torch.vmap(lambda w: step @ w)(weights), slopes

    torch.testing.assert_close(results(obs[1]), results(torch.from_numpy(dense[1])), rtol=0, atol=0)


@pytest.mark.slow
def test_compiled_code_takes_a_view_and_reads_a_batch():
    (obs, _), (dense, _) = filled_pair(torch, dtype="float32")
    rows = torch.tensor([5, 2])
    compiled = torch.compile(lambda step, array: 2 * step + array[rows], backend="aot_eager")
    assert_same(compiled(obs[3], obs).numpy(), 2 * dense[3] + dense[[5, 2]])


def test_the_filled_part_of_a_tensor_is_saved_compressed():
    (obs, _), (dense, _) = filled_pair(torch, (600,))
    saved = pickle.dumps(obs[:500])
    assert len(saved) < dense.nbytes / 4 and len(pickle.dumps(obs[3])) < 2 * dense[3].nbytes
    assert_same(as_numpy(pickle.loads(saved)), dense[:500])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.bool, torch.complex64])
def test_any_torch_dtype(dtype):
    obs, value = puffer_ext.zeros((4, 2), (70,), dtype), torch.linspace(-1, 1, 70)
    obs[1], obs[[2, 3], 0] = value, value.to(dtype)
    dense = torch.zeros(4, 2, 70, dtype=dtype)
    dense[1], dense[[2, 3], 0] = value, value.to(dtype)
    assert obs.dtype == dtype and torch.equal(pickle.loads(pickle.dumps(obs)), dense)


@FRAMEWORKS
@pytest.mark.parametrize("gap", [1, 3])
def test_a_pair_shares_its_frames_and_floats_take_what_bytes_do(framework, gap):
    held = {}
    for dtype in ("uint8", "float32"):
        (obs, next_obs), (dense, _) = filled_pair(framework, (600,), dtype, gap)
        assert obs.stats()["raw_bytes"] == next_obs.stats()["raw_bytes"] == 2 * dense.nbytes
        held[dtype] = obs.stats()["held_bytes"]
    assert held["float32"] < 1.2 * held["uint8"] < 0.4 * 600 * np.prod(IMAGE)


def through_torch_save(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False, map_location="cpu")


@FRAMEWORKS
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize(
    "route", [copy.deepcopy, through_torch_save, lambda value: pickle.loads(pickle.dumps(value))]
)
def test_copies_stay_compressed_and_paired_and_are_their_own(framework, dtype, route):
    pair, dense = filled_pair(framework, dtype=dtype)
    *loaded, flat = route([*pair, pair[1].reshape(-1, *IMAGE)])
    for array, expected in zip(loaded, dense, strict=True):
        assert_same(as_numpy(array), expected)
    assert loaded[0].stats()["raw_bytes"] == 2 * dense[0].nbytes > 2 * len(pickle.dumps(pair))
    loaded[1][0] = 1
    assert (as_numpy(flat[1]) == 1).all()
    assert_same(as_numpy(pair[1]), dense[1])


def test_a_shallow_copy_of_an_array_has_its_own_values():
    (obs, _), (dense, _) = filled_pair(np)
    copy.copy(obs)[0] = 1
    assert_same(as_numpy(obs), dense)


def test_the_first_pickles_open_whole():
    """Step t is all t, and in the second array t + 1. Step 4 of the floats has a half added."""
    arrays, tensors = pickle.loads((FROZEN / "zeros.pkl").read_bytes())
    expected = np.arange(7, dtype=np.float32).reshape(7, 1, 1, 1) * np.ones((2, 16, 16), np.float32)
    for column in range(2):
        assert_same(as_numpy(arrays[column]), expected[column:][:6].astype(np.uint8))
        floats = expected[column:][:6].copy()
        floats[4] += 0.5
        assert_same(as_numpy(tensors[column]), floats)


@FRAMEWORKS
def test_storage_dir_holds_the_bytes_and_a_pickle_does_not_need_it(framework, tmp_path):
    (obs, _), (dense, _) = filled_pair(framework, storage_dir=tmp_path / "scratch")
    assert obs.stats()["disk_bytes"] > 0 and copy.deepcopy(obs).stats()["disk_bytes"] > 0
    loaded = pickle.loads(pickle.dumps(obs))
    assert loaded.stats()["disk_bytes"] == 0
    assert_same(as_numpy(loaded), dense)


def test_a_huge_array_takes_no_memory_until_it_is_written():
    obs = puffer_ext.zeros((10**7, 4), (4, 84, 84), torch.float32)
    obs[:2].fill_(3)
    assert obs[torch.tensor([1, 10**7 - 1])].sum() == 3 * 4 * 4 * 84 * 84
    assert obs.stats()["held_bytes"] < 10**7


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (((), (3,), np.uint8), {}, r"leading is \(\)"),
        (((0, 2), (3,), np.uint8), {}, "each at least 1"),
        (((1e6,), (3,), np.uint8), {}, "whole numbers"),
        (((4,), (-3,), np.uint8), {}, "negative size"),
        (((4,), (3,), object), {}, "dtype object"),
        (((4,), (3,), np.uint8), {"device": "cuda"}, "needs a torch dtype"),
        (((4,), (3,), torch.uint8), {"compression": "ztsd"}, "Did you mean 'zstd'"),
    ],
)
def test_bad_arguments_are_named(arguments, options, message):
    with pytest.raises(UsageError, match=message):
        puffer_ext.zeros(*arguments, **options)


@pytest.mark.linux
def test_a_folder_with_no_locks_refuses_only_a_forked_reader(tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.lockf", Mock(side_effect=OSError(errno.ENOSYS, "no locks")))
    obs = puffer_ext.zeros(50, 100, np.uint8, storage_dir=tmp_path)
    obs[:] = 1

    def read():
        with pytest.raises(RuntimeError, match=r"no locks.*local disk"):
            obs[3]

    in_fork(read)
    for step in range(100):
        obs[step % 50] = step
    assert obs[[0, 49], 0].tolist() == [50, 99]


LIGHT = """
import pickle, sys, numpy as np, puffer_ext
dtype = np.uint8 if sys.argv[1] == "numpy" else __import__("torch").uint8
before = {*sys.modules}
obs = puffer_ext.zeros((4, 50), (2, 100), dtype, time_axis=1)
obs[:, 0] = 1
obs.reshape(-1, 2, 100)[[3, 5]] + obs[:2].sum()
_, episode = pickle.loads(pickle.dumps([obs, puffer_ext.compress(obs[0])]))
puffer_ext.save(sys.argv[2], {"a": episode})
puffer_ext.load(sys.argv[2])["a"][0]
heavy = {"gymnasium", "tqdm", "torch", "torch._dynamo", "sympy"} & {*sys.modules} - before
assert not heavy, heavy
"""


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_arrays_import_nothing_heavy(framework, tmp_path):
    subprocess.run(
        [sys.executable, "-c", LIGHT, framework, tmp_path / "x"], check=True, timeout=200
    )


def test_rarer_calls_do_as_a_dense_arrays_or_are_refused():
    ours, dense = (
        puffer_ext.zeros((4, 2), (3,), torch.float64),
        torch.arange(24.0).double().view(4, 2, 3),
    )
    ours[:] = dense
    assert torch.zeros_like(ours, device=None).device == ours.new_zeros(2, device=None).device
    assert ours.new_zeros(2, device=None).device == dense.device
    assert torch.zeros(2).type_as(other=ours).dtype == torch.float64
    with pytest.raises(RuntimeError, match="cannot change their shape in place"):
        ours[:2].transpose_(0, 2)
    assert torch.equal(ours.clone(), dense)
    with pytest.raises(UsageError, match="setflags"):
        puffer_ext.zeros(4, 3, "f4").setflags(write=False)
    with pytest.raises(UsageError, match="setflags"):
        puffer_ext.zeros(4, 3, "f4").flags.writeable = False
    with pytest.raises(UsageError, match="setflags"):
        puffer_ext.compress(np.ones((4, 3))).flags["WRITEABLE"] = True
    assert puffer_ext.zeros(4, 3, "f4").flags == puffer_ext.zeros(4, 3, "f4").flags


def test_a_dtype_with_titles_comes_back(tmp_path):
    dense = np.ones((5, 2), [(("title", "a"), "f4"), ("b", [(("other", "c"), "u1", 2)])])
    ring = puffer_ext.zeros(5, 2, dense.dtype)
    ring[:] = dense
    puffer_ext.save(tmp_path / "a", {"a": dense, "b": ring, "c": puffer_ext.compress(dense)})
    for array in (*puffer_ext.load(tmp_path / "a").values(), pickle.loads(pickle.dumps(ring))):
        assert (array.dtype, np.asarray(array).tobytes()) == (dense.dtype, dense.tobytes())


@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2", "int4"])
def test_a_dtype_of_ml_dtypes_comes_back(name, tmp_path):
    dense = np.full((5, 70), 3, getattr(ml_dtypes, name))
    ring = puffer_ext.zeros(5, 70, dense.dtype)
    ring[:] = dense
    arrays = {"a": dense, "b": ring, "c": puffer_ext.compress(dense)}
    puffer_ext.save(tmp_path / "a", arrays)
    for loaded in (puffer_ext.load(tmp_path / "a"), pickle.loads(pickle.dumps(arrays))):
        for array in loaded.values():
            assert_same(np.asarray(array), dense)
        loaded["b"][1] = 2
        assert loaded["b"][[1]].astype(float).min() == 2


def test_a_dtype_that_would_come_back_as_another_is_refused(tmp_path):
    with pytest.raises(UsageError, match="could not be brought back"):
        puffer_ext.save(tmp_path / "a", {"a": np.zeros(3, [("x", ml_dtypes.bfloat16)])})


@pytest.mark.parametrize(
    "name", ["zeros-by-env.pkl", "zeros-ordered.pkl", "arrays-ordered.safetensors"]
)
def test_frozen_arrays_have_their_views(name):
    """Row (e, t) is all 10 * e + t, and `turned` is `array.swapaxes(0, 1).reshape(12, -1)`.

    The first file is from before arrays were saved with their order.
    """
    path = FROZEN.with_name("v3") / name
    loaded = pickle.loads(path.read_bytes()) if name.endswith("pkl") else puffer_ext.load(path)
    array, turned = loaded["array"], loaded["turned"]
    expected = np.add.outer([0, 10, 20], range(4))
    assert str(array.dtype) == ("uint8" if "by-env" in name else "bfloat16")
    assert array[:, :, 0].tolist() == expected.tolist()
    array.reshape(12, -1)[5][0] = turned[1:3][0, 0] = 99
    assert np.flatnonzero(array[[0, 1, 2], :, 0] != expected).tolist() == [5]
    assert np.flatnonzero(turned[[*range(12)], 0] != expected.T.ravel()).tolist() == [1]
