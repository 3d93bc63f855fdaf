"""`load(path, mmap=True)` reads and checks only what is asked for, and pickles as a reference."""

import copy
import os
import pickle
import shutil
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import puffer_ext
from puffer_ext.cli.main import main
from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.files import container, spans
from tests.core.indices import assert_reads_alike, indices
from tests.core.reference import assert_same, drifting
from tests.files.make_fixtures import FIXTURES, every_array
from tests.files.test_arrays import FROZEN, assert_same_nest


def dense_arrays():
    calm, noise = (drifting(0, 300, (10, 100), share) for share in (0.02, 1))
    return {"calm": calm, "raw": noise, "plain": noise[:, :, :30].astype(">i2"), "torch": calm}


def write(path, offset=0):
    arrays = {name: array + offset if offset else array for name, array in dense_arrays().items()}
    arrays["torch"] = torch.from_numpy(arrays["torch"])
    for name, method in {"calm": "auto", "raw": "none", "torch": "auto"}.items():
        arrays[name] = puffer_ext.compress(arrays[name], method, views=name == "calm")
    puffer_ext.save(path, arrays)
    return path


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "x.safetensors")


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, read = [], spans._Descriptor.read
    monkeypatch.setattr(spans._Descriptor, "read", lambda *a: sizes.append(a[2]) or read(*a))
    return sizes


def plain(array):
    return array.clone().numpy() if isinstance(array, torch.Tensor) else np.array(array)


@pytest.mark.parametrize("name", FROZEN)
def test_every_version_opens_in_place_and_can_be_saved_again(name, tmp_path):
    opened = puffer_ext.load(FIXTURES / name, mmap=True)
    for own in (opened, pickle.loads(pickle.dumps(opened)), copy.deepcopy(opened)):
        assert_same_nest(own, every_array())
    puffer_ext.save(tmp_path / "x", opened)
    assert_same_nest(again := puffer_ext.load(tmp_path / "x"), every_array())
    assert again["obs"].store is again["next_obs"].store and type(again["rewards"]) is np.ndarray
    again["obs"][0] = 5
    assert (np.asarray(again["obs"][0]) == 5).all()


def test_so_does_version_1_with_orders():
    path = FIXTURES / "v3/arrays-ordered.safetensors"
    assert_same_nest(puffer_ext.load(path, mmap=True), puffer_ext.load(path))


def test_the_first_pickled_references_open(monkeypatch):
    monkeypatch.chdir(folder := FIXTURES.parent / "arrays_v2")
    assert_same_nest(pickle.loads((folder / "references.pkl").read_bytes()), every_array())


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    return puffer_ext.load(write(tmp_path_factory.mktemp("x") / "x"), mmap=True), dense_arrays()


@given(st.sampled_from(["calm", "raw", "plain"]), st.data())
def test_any_index_reads_alike(twins, name, data):
    opened, dense = (own[name] for own in twins)
    assert_reads_alike(opened, dense, data.draw(indices(dense.shape)))


def test_a_long_array_is_read_and_checked_by_part(tmp_path, bytes_read):
    busy = np.tile(drifting(0, 500, (1 << 13,), 0.3), (8, 1))
    arrays = {"episode": puffer_ext.compress(busy), "raw": puffer_ext.compress(busy, "none")}
    dense = dict.fromkeys(arrays, busy) | {"plain": busy, "wide": busy[None], "flat": busy.ravel()}
    puffer_ext.save(tmp_path / "x", dense | arrays)
    for name, array in puffer_ext.load(tmp_path / "x", mmap=True).items():
        for index in [(0, 2000)] if name == "wide" else [2000, slice(77, 79), [3999, 5, 5]]:
            bytes_read.clear()
            assert_same(np.asarray(array[index]), np.asarray(dense[name][index]))
            assert sum(bytes_read) < 0.02 * array.stats()["disk_bytes"], name


def test_opening_reads_and_holds_little_for_each_episode(tmp_path, bytes_read):
    data, count = puffer_ext.compress(drifting(0, 20, (100,), 0.1)).store.data, 2000
    episode = pickle.dumps(puffer_ext.compress(drifting(0, 20, (100,), 0.1)))
    puffer_ext.save(tmp_path / "x", [pickle.loads(episode) for _ in range(count)])
    puffer_ext.load(tmp_path / "x", mmap=True)[0][0]
    bytes_read.clear()
    tracemalloc.start()
    opened = puffer_ext.load(tmp_path / "x", mmap=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 350 * count and sum(bytes_read) < 50 * count
    bytes_read.clear()
    assert_same(np.asarray(opened[1234]), drifting(0, 20, (100,), 0.1))
    assert sum(bytes_read) < 10 * len(data)


def flip(path, at):
    with open(path, "r+b") as file:
        file.seek(at)
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ 1]))


def spoiled(opened):
    """The names of those that raise. All others are right."""
    names = []
    for name, dense in dense_arrays().items():
        try:
            assert_same(plain(opened[name]), dense)
        except DamagedDataError as error:
            assert "x.safetensors is damaged" in str(error)
            names.append(name)
    return names


@pytest.mark.parametrize("is_in_use", [False, True])
def test_damage_spoils_only_the_array_that_it_touches(path, is_in_use):
    for name, array in puffer_ext.load(path, mmap=True).items():
        (span,) = getattr(array, "_rows", array).store._spans.values()
        # Its first and last bytes, and its checksums, which are kept once they have been read.
        for at in (0, len(span) // 2, len(span) - 1, *([] if is_in_use else [len(span) + 3])):
            opened = puffer_ext.load(path, mmap=True)
            assert not (is_in_use and spoiled(opened))
            flip(path, span.start + at)
            assert spoiled(opened) == [name]
            with pytest.raises(DamagedDataError, match="checksum"):
                puffer_ext.load(path)
            flip(path, span.start + at)


def test_damage_to_the_header_or_the_index_is_refused_at_once(path):
    with open(path, "rb") as file:
        starts = [entry.start + file.tell() for entry in container.read_header(file).entries[1:]]
    for at in (100, *starts):
        flip(path, at)
        with pytest.raises(DamagedDataError, match="checksum"):
            puffer_ext.load(path, mmap=True)
        flip(path, at)


def test_inspect_names_the_damaged_array(path, capsys):
    flip(path, puffer_ext.load(path, mmap=True)["raw"].store._spans["bytes"].start + 99_999)
    assert main(["inspect", str(path)]) == 1
    errors = capsys.readouterr().err
    assert "damaged in 'raw'" in errors and errors.count("damaged in") == 1


def test_a_file_that_is_cut_short_raises(path):
    used, fresh = (puffer_ext.load(path, mmap=True) for _ in range(2))
    assert not spoiled(used)
    os.truncate(path, used["plain"].store._spans["bytes"].start + 10)
    assert spoiled(used) == spoiled(fresh) == ["plain", "torch"]
    with pytest.raises(DamagedDataError, match="cut short since"):
        used["plain"][5]
    with pytest.raises(DamagedDataError, match="cut off"):
        puffer_ext.load(path, mmap=True)


def test_no_write_reaches_the_file(path):
    before, opened = path.read_bytes(), puffer_ext.load(path, mmap=True)
    for name, array in opened.items():
        with pytest.raises(UsageError, match="mmap=True cannot be changed"):
            array[3] = 0
        with pytest.raises(ValueError, match=r"read-only|cannot be changed"):
            array[3][0] += 1
        if name in ("calm", "raw"):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch's, that it is read-only
                torch.from_numpy(np.asarray(array[3:5])).zero_()
    assert not spoiled(opened) and path.read_bytes() == before
    with pytest.raises(UsageError, match="Leave storage_dir out"):
        puffer_ext.load(path, storage_dir=path.parent, mmap=True)


def test_every_part_pickles_as_a_reference(path, tmp_path, monkeypatch):
    monkeypatch.chdir(path.parent)
    opened = puffer_ext.load(path.name, mmap=True)
    monkeypatch.chdir(tmp_path.parent)
    for part in (*opened.values(), opened["calm"][5:7], opened["torch"].view(30, 10, 10, 100)):
        pickled = pickle.dumps(part)
        assert len(pickled) < 2000
        assert_same(plain(pickle.loads(pickled)), plain(part))
    copies = [pickle.loads(pickle.dumps(opened["plain"])) for _ in range(3)]
    assert len({own.store._spans["bytes"].file.descriptor for own in copies}) == 1


@pytest.mark.linux
def test_a_replaced_file_says_so(path):
    opened = puffer_ext.load(path, mmap=True)
    pickled = pickle.dumps(opened)
    write(path, offset=1)
    assert not spoiled(opened)  # it still has the earlier file
    for array in pickle.loads(pickled).values():
        with pytest.raises(UsageError, match=r"x\.safetensors.*replaced since"):
            plain(array)


def test_so_does_one_that_was_copied_over(path, tmp_path):
    opened = puffer_ext.load(path, mmap=True)
    assert not spoiled(opened)
    shutil.copyfile(write(tmp_path / "other", offset=1), path)
    for array in opened.values():
        with pytest.raises(UsageError, match="replaced since"):
            plain(array)


@pytest.mark.parametrize("has_pread", [True, False])
def test_threads_read_side_by_side(path, has_pread, monkeypatch):
    if not has_pread:  # as on Windows
        monkeypatch.delattr(os, "pread", raising=False)
    opened = puffer_ext.load(path, mmap=True)
    with ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(spoiled, [opened] * 8))


@pytest.mark.slow
@pytest.mark.parametrize("start", [pytest.param("fork", marks=pytest.mark.linux), "spawn"])
def test_workers_read_the_same_file(path, start):
    opened, dense = puffer_ext.load(path, mmap=True), dense_arrays()
    dataset = torch.utils.data.StackDataset(raw=opened["raw"], torch=opened["torch"])
    workers = 2 if start == "fork" else 1  # each spawned one imports torch
    loader = DataLoader(dataset, 100, num_workers=workers, multiprocessing_context=start)
    batches = [*loader]
    for name in ("raw", "torch"):
        assert_same(torch.cat([batch[name] for batch in batches]).numpy(), dense[name])
    if start == "spawn":
        write(path, offset=1)
        with pytest.raises(UsageError, match="replaced since"):
            next(iter(loader))
