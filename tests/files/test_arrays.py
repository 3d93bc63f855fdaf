"""`save` and `load` keep a nest of compressed and plain arrays."""

import json
import pickle
import subprocess
import sys

import h5py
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
from tests.files.make_nest_fixtures import every_value
from tests.files.support import make, read_contents, write_contents

FROZEN = "v3/arrays.safetensors", "../arrays_v2/arrays.safetensors"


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
@pytest.mark.parametrize("frozen", [None, *FROZEN])
def test_all_comes_back_as_it_was(saved, on_disk, frozen, tmp_path):
    path = FIXTURES / frozen if frozen else saved
    loaded = puffer_ext.load(path, storage_dir=tmp_path / "scratch" if on_disk else None)
    expected = every_array()
    assert_alike(loaded, expected)
    assert loaded["obs"].store is loaded["next_obs"].store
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
        kinds |= {data[at] & 0x7F for at in part._chunks()[1][:-1]}
    assert kinds == {0, 1, 2, 3}


def test_it_is_a_safetensors_file(saved):
    assert safetensors.numpy.load_file(saved).keys() == {"data", "spans", "arrays", "index"}
    assert read_contents(saved).meta == {"arrays": 2}


def assert_same_nest(loaded, expected):
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(loaded.clone(), expected.clone(), rtol=0, atol=0)
    elif isinstance(expected, np.ndarray):
        assert isinstance(loaded, np.ndarray)
        assert_same(np.asarray(loaded), np.asarray(expected))
    elif isinstance(expected, dict):
        assert type(loaded) is dict and [*loaded] == [*expected]
        assert_same_nest([*loaded.values()], [*expected.values()])
    elif isinstance(expected, list | tuple):
        assert type(loaded) is type(expected)
        for pair in zip(loaded, expected, strict=True):
            assert_same_nest(*pair)
    else:
        assert pickle.dumps(loaded) == pickle.dumps(expected)  # with its type, and a NaN's sign


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_nest_comes_back_as_it_was(frozen, mmap, tmp_path):
    puffer_ext.save(tmp_path / "x", every_value(), "auto")
    path = FIXTURES / "../arrays_v2/nest.safetensors" if frozen else tmp_path / "x"
    loaded = puffer_ext.load(path, mmap=mmap)
    assert_same_nest(loaded, every_value())
    assert_same_nest(pickle.loads(pickle.dumps(loaded)), every_value())
    assert loaded["demos"][0]["obs"].stats()["ratio"] > 3
    assert range(loaded["no axes"][0]) == range(7)
    assert mmap or type(loaded["demos"][0]["actions"]) is np.ndarray


def nested(depth):
    return [nested(depth - 1)] if depth else np.ones(2)


def holding_itself():
    nest = {"a": []}
    nest["a"].append(nest)
    return nest


def test_the_deepest_nest_is_kept(tmp_path):
    puffer_ext.save(tmp_path / "x", nested(64))
    assert_same_nest(puffer_ext.load(tmp_path / "x"), nested(64))


def test_untouched_zeros_stay_apart(tmp_path):
    puffer_ext.save(tmp_path / "x", [puffer_ext.zeros(4, 70, np.uint8) for _ in range(2)])
    first, second = puffer_ext.load(tmp_path / "x")
    first[0] = 1
    assert first[0].all() and not np.asarray(second).any()


LARGER_THAN_IT_MAY_HOLD = """
import sys, h5py, numpy as np, puffer_ext
from puffer_ext.cli.main import main
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) << 10
source, out = sys.argv[1:]
with h5py.File(source + ".h5") as file:
    puffer_ext.save(out, {key: file[key][:200] for key in file}, "auto")
    puffer_ext.load(out, mmap=True)["calm"][3]
    open("/proc/self/clear_refs", "w").write("5")
    before = peak()
    puffer_ext.save(out, file, "auto")
assert main(["compress", source + ".npz", out]) == 0
sizes = [array.stats() for array in puffer_ext.load(out, mmap=True).values()]
largest = max(own["disk_bytes"] for own in sizes if own["ratio"] > 1)
assert peak() - before < largest + 64e6, (peak() - before, largest)
"""


@pytest.mark.linux
@pytest.mark.slow
def test_a_source_is_compressed_one_array_at_a_time(tmp_path):
    half_noise = drifting(0, 1500, (1 << 14,), 0.3)
    arrays = {f"busy_{number}": half_noise for number in range(8)}
    arrays["calm"] = np.tile(drifting(0, 500, (4, 84, 84), 0.002), (8, 1, 1, 1))
    arrays["narrow"] = np.zeros((10_000_000, 2), np.float32)
    np.savez(tmp_path / "source.npz", **arrays)
    with h5py.File(tmp_path / "source.h5", "w") as file:
        file.update(arrays)
    line = sys.executable, "-c", LARGER_THAN_IT_MAY_HOLD, tmp_path / "source", tmp_path / "out"
    subprocess.run(line, check=True, timeout=200)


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
        (np.zeros(3), "not a ndarray"),
        ({"a": {3: np.zeros(3)}}, "At 'a'.*3 is no string"),
        ({"a": [1, {2}]}, "At 'a/1'.*cannot hold a set"),
        ({"a": np.array([None])}, "ragged or holds objects"),
        ({"a": np.ma.masked_all(3)}, "mask"),
        (holding_itself(), "contains itself at 'a/0'"),
        (nested(65), "over 64 levels"),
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


def rewrite_index(path, contents, change):
    index = json.loads(contents.arrays["index"].tobytes())
    change(index)
    text = np.frombuffer(json.dumps(index).encode(), np.uint8)
    write_contents(path, contents._replace(arrays=contents.arrays | {"index": text}))


def read_all(path, mmap):
    for array in puffer_ext.load(path, mmap=mmap).values():
        array.clone() if isinstance(array, torch.Tensor) else np.array(array)


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("wrong", [None, -1, 99, "x", [], [2**40], [[9], [70], [99], 0, [], 0]])
def test_a_wrong_description_is_refused(wrong, mmap, tmp_path):
    path, arrays = tmp_path / "x", every_array()
    for name in ("obs", "flat", "calm", "rewards", "half"):
        puffer_ext.save(path, {name: arrays[name]})
        contents = read_contents(path)
        (entry,) = json.loads(contents.arrays["index"].tobytes())["entries"]
        # The store says what `rows` does, and the order matters only to writes.
        for key in (
            entry.keys() - {"order" if mmap else "rows"} - {"store" if name == "calm" else ""}
        ):
            if (key, wrong) != ("order", []):
                rewrite_index(
                    path, contents, lambda own, k=key: own["entries"][0].update({k: wrong})
                )
                with pytest.raises((DamagedDataError, UsageError)):
                    read_all(path, mmap)


@pytest.mark.parametrize("wrong", [None, -1, "x", [], [2**40]])
def test_a_wrong_description_of_version_1_is_refused(wrong, tmp_path):
    contents = read_contents(FIXTURES / FROZEN[0])
    for name in ("obs", "flat", "rewards", "half"):
        for key in contents.meta["entries"][name]:
            meta = json.loads(json.dumps(contents.meta))
            meta["entries"][name][key] = wrong
            write_contents(tmp_path / "x", contents._replace(meta=meta))
            with pytest.raises((DamagedDataError, UsageError)):
                puffer_ext.load(tmp_path / "x")


@pytest.mark.parametrize("node", [-1, 99, 1.5, [], ["set"], ["int", 3], ["scalar", "00", "|O"]])
def test_a_wrong_nest_is_refused(saved, node):
    rewrite_index(saved, read_contents(saved), lambda index: index.update(nest=["list", node]))
    with pytest.raises(DamagedDataError):
        puffer_ext.load(saved)


def test_a_newer_file_says_so(saved):
    write_contents(saved, read_contents(saved)._replace(meta={"arrays": 3}))
    with pytest.raises(UsageError, match=r"version 3.*Upgrade"):
        puffer_ext.load(saved, mmap=True)


def test_a_device_that_is_not_here_names_the_cure(saved):
    def move(index):
        next(own for own in index["entries"] if "torch" in own)["device"] = "cuda:99"

    rewrite_index(saved, read_contents(saved), move)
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
