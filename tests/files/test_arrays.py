"""`save` and `load` keep a dict of compressed and plain arrays."""

import json
import pickle

import numpy as np
import pytest
import safetensors.numpy
import torch
from gymnasium import spaces

import puffer_ext
from puffer_ext.cli.main import main
from puffer_ext.errors import DamagedDataError, UsageError
from sb3_bridge import CompressedReplayBuffer
from tests.core.reference import assert_same, drifting
from tests.files.make_fixtures import FIXTURES, every_array
from tests.files.support import make, read_contents, write_contents


def assert_alike(loaded, expected):
    assert list(loaded) == list(expected)
    for name, array in loaded.items():
        twin = expected[name]
        assert isinstance(array, torch.Tensor) == isinstance(twin, torch.Tensor), name
        assert hasattr(array, "stats") == hasattr(twin, "stats"), name
        if isinstance(array, torch.Tensor):
            torch.testing.assert_close(array.clone(), twin.clone(), rtol=0, atol=0, equal_nan=True)
        else:
            assert_same(np.asarray(array), np.asarray(twin))


@pytest.fixture
def saved(tmp_path):
    puffer_ext.save(path := tmp_path / "arrays.safetensors", every_array())
    return path


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_all_comes_back_as_it_was(saved, on_disk, frozen, tmp_path):
    path = FIXTURES / "v3/arrays.safetensors" if frozen else saved
    loaded = puffer_ext.load(path, storage_dir=tmp_path / "scratch" if on_disk else None)
    expected = every_array()
    assert_alike(loaded, expected)
    assert loaded["obs"].store is loaded["next_obs"].store
    assert loaded["flat"]._rows is loaded["tensor"]._rows
    for name in ("obs", "tensor", "calm"):
        assert (loaded[name].stats()["disk_bytes"] > 0) == on_disk
    for arrays in (loaded, expected):
        np.copyto(arrays["obs"][1, 2], 9)
        arrays["flat"][3] = arrays["rewards"][0] = 7
    with pytest.raises(UsageError, match="cannot be changed"):
        loaded["calm"][0] = 0
    puffer_ext.save(saved, loaded)
    assert_alike(puffer_ext.load(saved), expected)
    assert_alike(pickle.loads(pickle.dumps(loaded)), expected)


def test_the_first_pickles_of_episodes_open_whole():
    loaded = pickle.loads((FIXTURES / "v3/episodes.pkl").read_bytes())
    assert len(loaded) == 7
    assert_alike(loaded, {name: every_array()[name] for name in loaded})


def test_the_frozen_episodes_have_every_kind_of_chunk():
    loaded, kinds = puffer_ext.load(FIXTURES / "v3/arrays.safetensors"), set()
    for name in ("calm", "scrolling", "numbers", "floats", "torch"):
        store = getattr(loaded[name], "_rows", loaded[name]).store
        data, (part,) = store.data, store._parts
        kinds |= {data[at] & 0x7F for at in part._chunks(memoryview(data))[1][:-1]}
    assert kinds == {0, 1, 2, 3}


def test_safetensors_reads_the_plain_ones(saved):
    place = list(every_array()).index("rewards")
    assert_same(safetensors.numpy.load_file(saved)[f"plain.{place}"], every_array()["rewards"])


def test_a_buffers_observations_are_saved_too(tmp_path):
    buffer = make("plain", 30)
    puffer_ext.save(tmp_path / "x", {"obs": buffer.observations, "rewards": buffer.rewards})
    assert_alike(
        puffer_ext.load(tmp_path / "x"), {"obs": buffer.observations, "rewards": buffer.rewards}
    )


def test_many_episodes_share_one_file_in_the_folder(tmp_path):
    dense = drifting(0, 20, (100,), 0.1)
    puffer_ext.save(
        tmp_path / "x", {str(n): puffer_ext.compress(dense + n % 9) for n in range(1500)}
    )
    loaded = puffer_ext.load(tmp_path / "x", storage_dir=tmp_path)
    assert_same(np.asarray(loaded["1499"]), dense + 1499 % 9)


@pytest.mark.linux
@pytest.mark.slow
def test_with_a_folder_nothing_is_held_in_private_memory(tmp_path):
    from benchmarks.measure import peak_growth, resident_bytes

    noise = np.frombuffer(np.random.default_rng(0).bytes(100 << 20), np.uint8).reshape(-1, 1 << 14)
    ring = puffer_ext.zeros(len(noise), noise.shape[1], np.uint8)
    ring[:] = noise
    arrays = {"plain": noise, "episode": puffer_ext.compress(noise), "ring": ring}
    assert peak_growth(lambda: puffer_ext.save(tmp_path / "x", arrays))[1] < 30
    before, loaded = resident_bytes(), {}
    load = lambda: loaded.update(puffer_ext.load(tmp_path / "x", storage_dir=tmp_path))  # noqa: E731
    assert peak_growth(load)[1] < 30 and resident_bytes() - before < 30e6
    assert all(np.array_equal(array[-3:], noise[-3:]) for array in loaded.values())


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ([np.zeros(3)], "not a list"),
        ({3: np.zeros(3)}, "no string"),
        ({"a": [1, 2]}, "'a' is a list"),
        ({"a": {"b": np.zeros(3)}}, "'a' is a dict"),
        ({"a": np.array([None])}, "of object"),
        ({"a": torch.eye(2).to_sparse()}, "no dense tensor"),
    ],
)
def test_what_no_file_can_hold_is_refused_and_the_old_file_stays(saved, arrays, message):
    before = saved.read_bytes()
    with pytest.raises(UsageError, match=message):
        puffer_ext.save(saved, arrays)
    assert saved.read_bytes() == before and len([*saved.parent.iterdir()]) == 1


def test_other_files_and_damaged_ones_are_refused(saved, tmp_path):
    CompressedReplayBuffer(4, spaces.Discrete(2), spaces.Discrete(2)).save(tmp_path / "buffer")
    with pytest.raises(UsageError, match="holds a 'replay-buffer'"):
        puffer_ext.load(tmp_path / "buffer")
    data = saved.read_bytes()
    for damaged in (data[:-1], data[:-99] + bytes([data[-99] ^ 1]) + data[-98:]):
        saved.write_bytes(damaged)
        with pytest.raises(DamagedDataError, match=saved.name):
            puffer_ext.load(saved)


@pytest.mark.parametrize("wrong", [None, -1, 99, "x", [], [2**40], [[9], [70], [99], 0, [], 0]])
def test_a_wrong_description_is_refused(saved, wrong):
    contents = read_contents(saved)
    for name in ("obs", "flat", "rewards", "half"):
        for key in contents.meta["entries"][name]:
            meta = json.loads(json.dumps(contents.meta))
            meta["entries"][name][key] = wrong
            write_contents(saved, contents._replace(meta=meta))
            with pytest.raises((DamagedDataError, UsageError)):
                puffer_ext.load(saved)


def test_a_device_that_is_not_here_names_the_cure(saved):
    contents = read_contents(saved)
    contents.meta["entries"]["tensor"]["device"] = "cuda:99"
    write_contents(saved, contents)
    with pytest.raises(UsageError, match="device='cpu'"):
        puffer_ext.load(saved)
    assert_alike(puffer_ext.load(saved, device="cpu"), every_array())


def test_inspect_lists_them(saved, capsys):
    assert main(["inspect", str(saved), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["whole"] and report["ratio"] > 2 and [*report["arrays"]] == [*every_array()]
    assert report["arrays"]["flat"] == {"shape": [12, 70], "dtype": "bfloat16", "held": "zeros"}
    assert main(["inspect", str(saved)]) == 0
    assert "calm: uint8 (40, 200), episode" in capsys.readouterr().out
