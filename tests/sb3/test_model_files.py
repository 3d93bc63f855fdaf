"""A wrapped model's files replace earlier ones only when whole, and are what their names say."""

import errno
import os
import pickle
import zipfile
from pathlib import Path

import pytest
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.buffers import ReplayBuffer

from puffer_ext.errors import UsageError
from sb3_bridge import CompressedReplayBuffer, with_compression
from tests.sb3.models import build
from tests.sb3.support import assert_same_rows


def files():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.fixture
def model():
    return build(with_compression(DQN), "vector").learn(16)


@pytest.mark.parametrize("algorithm", [DQN, PPO, RecurrentPPO])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failed_save_keeps_the_earlier_model(algorithm, error, monkeypatch):
    def fail(*args):
        raise error

    model = build(with_compression(algorithm), "vector")
    model.save("model")
    before = files()
    monkeypatch.setattr(zipfile.ZipFile, "writestr", fail)
    with pytest.raises(type(error)):
        model.save("model")
    assert files() == before and list(before) == ["model.zip"]


@pytest.mark.parametrize("name", ["buffer", "buffer.safetensors"])
def test_a_failed_save_keeps_the_earlier_buffer(name, model):
    model.save_replay_buffer(name)
    before = files()
    model.replay_buffer.unsavable = (step for step in ())
    with pytest.raises((TypeError, UsageError), match="generator"):
        model.save_replay_buffer(name)
    assert files() == before


@pytest.mark.filterwarnings("ignore:Path")
@pytest.mark.parametrize("name", ["a", "a.b", Path("new/folder/a"), "taken.d"])
def test_files_get_the_names_that_stock_gives_them(name):
    found = []
    for folder, cls in ((Path("stock"), DQN), (Path("ours"), with_compression(DQN))):
        (folder / "taken.d").mkdir(parents=True)
        model = build(cls, "vector")
        model.save(folder / name)
        model.save_replay_buffer(str(folder / name))
        found.append({path.relative_to(folder) for path in folder.rglob("*")})
    assert found[0] == found[1]


def test_an_override_gets_the_callers_path():
    seen = []

    class Noting(DQN):
        def save(self, path):
            seen.append(path), super().save(path)

        def save_replay_buffer(self, path):
            seen.append(path), super().save_replay_buffer(path)

        def load_replay_buffer(self, path, truncate_last_traj=True):
            seen.append(path), super().load_replay_buffer(path)

    model = build(with_compression(Noting), "vector")
    model.save("a"), model.save_replay_buffer("b.safetensors")
    model.load_replay_buffer("b.safetensors")
    assert seen == ["a", "b.safetensors", "b.safetensors"]


@pytest.mark.parametrize("name", ["x.safetensors", Path("X.SafeTensors")])
def test_a_safetensors_name_gets_our_format(name, model):
    before = model.replay_buffer
    model.save_replay_buffer(name)
    by_name = files()
    with open(name, "wb") as file:
        model.save_replay_buffer(file)
    assert files() == by_name
    assert_same_rows(CompressedReplayBuffer.load(name), before)
    model.load_replay_buffer(name)
    assert_same_rows(model.replay_buffer, before)


def test_a_dense_buffer_is_not_pickled_under_that_name(model):
    model.replay_buffer = ReplayBuffer(8, model.observation_space, model.action_space)
    with pytest.raises(UsageError, match=r"\.pkl"):
        model.save_replay_buffer("x.safetensors")
    assert not files()


class Marker:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize("stored_as", ["x.safetensors", "x.safetensors.pkl"])
def test_a_pickle_under_that_name_runs_only_when_asked_for(stored_as, model):
    before = model.replay_buffer
    before.marker = Marker()
    Path(stored_as).write_bytes(pickle.dumps(before))
    with pytest.raises(UsageError, match="allow_pickle=True"):
        model.load_replay_buffer("x.safetensors")
    assert model.replay_buffer is before and not Path("unpickled").exists()
    model.load_replay_buffer("x.safetensors", allow_pickle=True)
    assert Path("unpickled").exists()
    assert_same_rows(model.replay_buffer, before)


def test_a_read_only_file_is_not_replaced(model, monkeypatch):
    saves = {"a.zip": model.save, "b.pkl": model.save_replay_buffer, "c": model.replay_buffer.save}
    for name in saves:
        Path(name).write_bytes(b"kept")
        Path(name).chmod(0o444)
    if os.access("c", os.W_OK):  # root may write anything, so answer as for the file's owner
        monkeypatch.setattr(os, "access", lambda path, mode: bool(os.stat(path).st_mode & 0o200))
    for name, save in saves.items():
        with pytest.raises(PermissionError, match=f"{name}: it is read-only"):
            save(name)
    assert files() == dict.fromkeys(saves, b"kept")
