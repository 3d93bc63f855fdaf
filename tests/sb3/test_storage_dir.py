"""Observations in a scratch file: stock's results, no trace left, and no harm from a full disk."""

import copy
import errno
import gc
import os
import pickle
import shutil
from collections import namedtuple

import numpy as np
import psutil
import pytest
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO

from puffer_ext.arrays.ndarray import column_of
from puffer_ext.errors import UsageError
from puffer_ext.store import HostStore
from sb3_bridge import CompressedReplayBuffer, with_compression
from sb3_bridge.compressed import CompressedArray
from tests.files import support as kinds
from tests.forking import FORK, in_fork
from tests.limits import file_size_limit, open_files
from tests.sb3.envs import Chase
from tests.sb3.support import ACTIONS, assert_same, assert_same_rows, replay_pair
from tests.sb3.test_growth import SIZE, SPACE, assert_samples_are_whole, fill, noisy, quiet


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "scratch [1]" / "new"


def disk_pair(folder, rows, method="auto", space=SPACE):
    ours, stock = replay_pair(space, rows)
    options = {"compression_method": method, "storage_dir": folder}
    return type(ours)(rows, space, ACTIONS, "cpu", **options), stock


@pytest.mark.parametrize("method", ["auto", "none", "delta", "zstd1"])
@pytest.mark.parametrize("kind", kinds.KINDS)
def test_every_kind_samples_saves_and_loads_as_in_memory(kind, method, folder, tmp_path):
    ours = kinds.make(kind, 100, compression_method=method, storage_dir=folder)
    twin = kinds.make(kind, 100, compression_method=method)
    kinds.assert_same(ours, twin)
    assert ours.stats()["disk_bytes"] > 0 == twin.stats()["disk_bytes"]
    ours.save(tmp_path / "saved")
    loaded = type(ours).load(tmp_path / "saved", "cpu", env=kinds.GoalRewards(), storage_dir=folder)
    assert loaded.stats()["disk_bytes"] > 0 == kinds.load(tmp_path / "saved").stats()["disk_bytes"]
    kinds.assert_same(kinds.feed(loaded, 100, 130), kinds.feed(twin, 100, 130))


@pytest.mark.parametrize("method", ["auto", "none"])
@pytest.mark.linux
def test_the_bytes_are_in_a_nameless_file_and_not_in_private_memory(method, folder):
    def private():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    fill(disk_pair(folder, 600, method), noisy, range(600))  # loads the kernels
    gc.collect()
    buffers, before = [disk_pair(folder, 4000, method)[0] for _ in range(2)], private()
    fill(buffers[:1], noisy, range(4000))
    fill(buffers[1:], quiet, range(40))
    stats = buffers[0].stats()
    assert stats["held_bytes"] == stats["host_bytes"] + stats["disk_bytes"] > 4000 * SIZE
    assert max(stats["host_bytes"], private() - before) < stats["disk_bytes"] / 4
    assert max(open_files(folder)) >= stats["disk_bytes"] and not list(folder.iterdir())
    assert_samples_are_whole(buffers[0], noisy)
    assert_samples_are_whole(buffers[1], quiet)
    del buffers
    gc.collect()
    assert not open_files(folder)


@pytest.mark.linux
def test_rows_that_were_skipped_take_no_disk_space(folder):
    store = HostStore(10**5, 1, (SIZE + 1,), np.uint8, "none", folder=folder)
    for row in (90_000, 5, 50_000):
        store.write(store.batch(row, 0), np.full((1, SIZE + 1), row % 251))
    rows = np.array([4, 5, 6, 49_999, 50_000, 50_001, 90_000, 99_999])
    assert column_of(store, 0)[rows].max(axis=(1, 2)).tolist() == [0, 5, 0, 0, 51, 0, 142, 0]
    assert sum(open_files(folder)) < 4e6


@pytest.mark.parametrize(
    ("algorithm", "policy", "settings"),
    [
        (DQN, "CnnPolicy", {"buffer_size": 64, "learning_starts": 16, "batch_size": 4}),
        (PPO, "MultiInputPolicy", {"n_steps": 16, "batch_size": 8, "n_epochs": 1}),
        (RecurrentPPO, "CnnLstmPolicy", {"n_steps": 16, "batch_size": 8, "n_epochs": 1}),
    ],
)
def test_models_learn_stocks_weights_and_are_saved_without_the_folder(
    algorithm, policy, settings, folder, tmp_path
):
    def learn(cls):
        env = Chase("dict" if "Multi" in policy else "image")
        small = {"lstm_hidden_size": 2} if "Lstm" in policy else {}
        return cls(policy, env, seed=0, device="cpu", policy_kwargs=small, **settings).learn(32)

    options = {"storage_dir": folder, "compression_method": "none" if "Lstm" in policy else "auto"}
    ours, stock = learn(with_compression(algorithm, **options)), learn(algorithm)
    assert_same(dict(ours.policy.state_dict()), dict(stock.policy.state_dict()))
    name = "replay_buffer" if algorithm is DQN else "rollout_buffer"
    assert getattr(ours, name).stats()["disk_bytes"] > 0
    ours.save(tmp_path / "model")
    del ours  # Windows keeps a folder whose files are open
    gc.collect()
    shutil.rmtree(folder)
    algorithm.load(tmp_path / "model")
    assert (
        getattr(with_compression(algorithm).load(tmp_path / "model"), name).stats()["disk_bytes"]
        == 0
    )
    assert not folder.exists()


def test_a_stock_model_loads_where_its_buffers_folder_is_gone(folder, tmp_path):
    buffer = {"replay_buffer_class": CompressedReplayBuffer, "buffer_size": 64}
    DQN("MlpPolicy", "CartPole-v1", replay_buffer_kwargs={"storage_dir": folder}, **buffer).save(
        tmp_path / "model"
    )
    assert DQN.load(tmp_path / "model").replay_buffer.observations.store.folder == folder
    shutil.rmtree(folder)
    with pytest.warns(UserWarning, match="is not here and is left out"):
        assert DQN.load(tmp_path / "model").replay_buffer.observations.store.folder is None
    assert not folder.exists()


def test_a_pickle_forgets_the_folder_and_a_model_or_a_copy_has_its_own(folder, tmp_path):
    def model(**options):
        algorithm = with_compression(DQN, **options)
        return algorithm("CnnPolicy", Chase("image"), buffer_size=128, seed=0)

    first = model(storage_dir=folder).learn(100)  # the newest few frames wait in memory
    first.save_replay_buffer(tmp_path / "replay.pkl")
    first.replay_buffer.save(tmp_path / "replay")
    for name in ("replay.pkl", "replay"):
        assert b"scratch" not in (tmp_path / name).read_bytes()
        for options in ({}, {"storage_dir": tmp_path / "other"}):
            second = model(**options)
            second.load_replay_buffer(tmp_path / name)
            assert_same_rows(second.replay_buffer, first.replay_buffer)
            assert bool(second.replay_buffer.stats()["disk_bytes"]) == bool(options)
    stock = first.replay_buffer.to_stock()
    made = CompressedReplayBuffer.from_buffer(stock, storage_dir=folder)
    for twin in (made, copy.copy(made), copy.deepcopy(made)):
        assert_same_rows(twin, stock)
        assert twin.stats()["disk_bytes"] > 0


@pytest.mark.linux
def test_an_array_takes_the_option_too(folder):
    array = CompressedArray(20, np.uint8, SIZE, storage_dir=folder)
    array[3] = noisy(3)
    files = len(open_files(folder))
    twins = copy.copy(array), copy.deepcopy(array)
    assert len(open_files(folder)) == 3 * files > 0
    assert all(np.array_equal(twin[3], noisy(3)[0]) and twin[4] is None for twin in twins)
    assert np.array_equal(pickle.loads(pickle.dumps(array))[3], noisy(3)[0])


@pytest.mark.parametrize("given", ["file", "file/below", "", 7])
def test_what_is_no_folder_is_refused_at_once(given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kinds.make("plain", 3).save("file")
    with pytest.raises(UsageError, match=f"storage_dir={given!r}"):
        CompressedReplayBuffer(8, SPACE, ACTIONS, storage_dir=given)
    with pytest.raises(UsageError, match=f"storage_dir={given!r}"):
        CompressedReplayBuffer.load("file", storage_dir=given)


@pytest.mark.parametrize("keys", ["", "ab"])
@pytest.mark.parametrize("method", ["auto", "delta", "zstd1"])
@pytest.mark.linux
def test_a_full_disk_is_named_and_costs_no_row(method, keys, folder, tmp_path):
    space = spaces.Dict(dict.fromkeys(keys, SPACE)) if keys else SPACE
    pair = ours, stock = disk_pair(folder, 800, method, space)
    fill(disk_pair(folder, 100, method), noisy, range(100))  # the kernels' cache is a file too
    with file_size_limit(3 * 10**6):
        fill(pair, quiet, range(900), keys)
        with pytest.raises(OSError, match=r"scratch \[1\]") as refusal:
            fill(pair, noisy, range(800), keys)
        assert refusal.value.errno == errno.EFBIG
        assert_same_rows(ours, stock)
    ours.save(tmp_path / "saved")
    fill(pair, noisy, range(900), keys)
    assert_same_rows(ours, stock)


def test_without_fallocate_the_space_is_taken_by_writing(folder, monkeypatch):
    monkeypatch.delattr(os, "posix_fallocate", raising=False)
    pair = disk_pair(folder, 300)
    fill(pair, quiet, range(400))
    fill(pair, noisy, range(400))
    assert_same_rows(*pair)


def test_a_disk_that_is_too_small_is_warned_of(folder, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(10**8))
    buffer = CompressedReplayBuffer(10**5, SPACE, ACTIONS, "cpu", storage_dir=folder)
    with pytest.warns(UserWarning, match=r"take 8\d\d\.\d MB in .*scratch.*100.0 MB is free there"):
        fill([buffer], noisy, range(3000))


@pytest.mark.parametrize("method", ["auto", "none", "delta", "zstd1"])
@pytest.mark.linux
def test_a_forked_reader_gets_right_rows_until_they_are_overwritten(method, folder, tmp_path):
    buffer = disk_pair(folder, 800, method)[0]
    fill([buffer], noisy, range(700))
    ours, theirs = FORK.Pipe()

    def reader():
        while rows := theirs.recv():
            try:
                if rows == "save":
                    buffer.save(tmp_path / "saved")
                theirs.send(rows == "save" or buffer.next_observations[rows, 0])
            except RuntimeError as error:
                theirs.send(str(error))

    def read(rows):
        ours.send(rows)
        assert ours.poll(60)
        return ours.recv()

    child = FORK.Process(target=reader, daemon=True)
    child.start()
    expected = buffer.next_observations[:700, 0]
    try:
        fill([buffer], noisy, range(700, 800))
        assert np.array_equal(read(slice(0, 700)), expected) and read("save") is True
        fill([buffer], noisy, range(800, 1100))
        assert np.array_equal(read(slice(300, 700)), expected[300:])
        assert "overwritten them since" in read([400, 299])
        assert "overwritten them since" in read("save")
    finally:
        child.kill()
        child.join()
    assert_samples_are_whole(buffer, noisy)


@pytest.mark.linux
def test_a_forked_writer_goes_on_in_files_of_its_own(folder):
    pair = disk_pair(folder, 200)
    fill(pair, noisy, range(150))

    def write():
        fill(pair, noisy, range(5000, 5120))
        assert_same_rows(*pair)

    in_fork(write)
    assert_same_rows(*pair)
