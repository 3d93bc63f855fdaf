"""Files, pickles and stock twins of every replay class."""

import copy
import pickle
import tracemalloc

import gymnasium
import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env

from puffer_ext.engines import pieces
from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.files import container
from sb3_bridge import (
    CompressedDictReplayBuffer,
    CompressedReplayBuffer,
    CompressedRolloutBuffer,
    with_compression,
)
from sb3_bridge.versions import NStepReplayBuffer
from tests.files.support import (
    KINDS,
    ROWS,
    STACK,
    STOCK_KINDS,
    GoalRewards,
    assert_same,
    feed,
    load,
    make,
    read_contents,
    write_contents,
)

FILLS = pytest.mark.parametrize(
    "steps", [0, 7, ROWS, 103], ids=["empty", "part", "full", "wrapped"]
)


def through_a_file(buffer, folder):
    buffer.save(folder / "buffer")
    return load(folder / "buffer")


def through_a_pickle(buffer, folder):
    loaded = pickle.loads(pickle.dumps(buffer))
    if hasattr(loaded, "set_env"):
        loaded.set_env(GoalRewards())
    return loaded


ROUTES = pytest.mark.parametrize("route", [through_a_file, through_a_pickle])


@ROUTES
@FILLS
@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_buffer_goes_on_like_one_that_was_never_saved(kind, steps, route, tmp_path):
    saved = make(kind, steps)
    loaded = route(saved, tmp_path)
    assert type(loaded) is type(saved)
    assert_same(loaded, make(kind, steps))
    twin = make(kind, steps + 10, stock=kind in STOCK_KINDS)
    assert_same(feed(loaded, steps, steps + 10), twin)
    assert_same(feed(saved, steps, steps + 10), twin)


@ROUTES
@pytest.mark.parametrize("method", ["none", "delta", "zstd-3", "lz4-frame", "gzip1", "rle"])
def test_options_survive(method, route, tmp_path):
    saved = make("plain", 50, compression_method=method, normalize_images=True)
    loaded = route(saved, tmp_path)
    assert loaded.options == saved.options
    assert_same(loaded, saved)


@pytest.mark.parametrize(
    "space", [spaces.Discrete(9), spaces.MultiDiscrete([5, 400]), spaces.MultiBinary(3)], ids=repr
)
def test_other_spaces_for_observations_and_actions(space, tmp_path):
    space.seed(0)
    stock = ReplayBuffer(8, space, space, "cpu")
    for _ in range(5):
        stock.add(*(np.array([space.sample()]) for _ in range(3)), 1, False, [{}])
    loaded = through_a_file(CompressedReplayBuffer.from_buffer(stock), tmp_path)
    assert_same(loaded, stock)
    assert_same(loaded.to_stock(), stock)


@FILLS
@pytest.mark.parametrize("kind", STOCK_KINDS)
def test_from_and_to_stock_keep_the_samples_and_go_on(kind, steps, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 4000)
    stock = make(kind, steps, stock=True)
    compressed = CompressedReplayBuffer.from_buffer(stock)
    back = compressed.to_stock()
    assert (type(compressed), type(back)) == KINDS[kind][:2]
    for buffer in (compressed, back):
        assert_same(buffer, stock)
    for buffer in (stock, compressed, back):
        feed(buffer, steps, steps + 10)
    for buffer in (compressed, back):
        assert_same(buffer, stock)


def test_her_keeps_a_changed_ratio_and_the_rows_that_it_samples_after_reset(tmp_path):
    stock = make("her", 30, stock=True)
    stock.her_ratio = 0.25
    stock.reset()
    feed(stock, 0, 3)
    loaded = through_a_file(CompressedReplayBuffer.from_buffer(stock), tmp_path)
    assert_same(loaded, stock)
    assert_same(loaded.to_stock(), stock)


def test_from_buffer_changes_the_method_of_a_compressed_buffer():
    source = make("dict", 50, compression_method="none")
    target = CompressedReplayBuffer.from_buffer(source, compression_method="zstd1")
    assert target.stats()["held_bytes"] < source.stats()["held_bytes"]
    assert_same(target, source)


def test_n_steps_on_the_plain_class_gives_stocks_n_step_class():
    buffer = make("plain", 30, n_steps=3, gamma=0.9)
    assert type(buffer.to_stock()) is NStepReplayBuffer
    assert_same(buffer.to_stock(), buffer)


def test_n_steps_on_a_dict_have_no_stock_twin():
    with pytest.raises(UsageError, match="no buffer for Dict observations with n_steps=3"):
        make("dict-n-step", 5).to_stock()


def test_conversions_that_would_change_samples_are_refused():
    with pytest.raises(UsageError, match="not a str"):
        CompressedReplayBuffer.from_buffer("buffer.pkl")
    with pytest.raises(UsageError, match="Use CompressedReplayBuffer"):
        CompressedDictReplayBuffer.from_buffer(make("plain", stock=True))
    altered = make("plain", 5, stock=True)
    altered.observations = altered.observations / 2
    with pytest.raises(UsageError, match=r"float64.*uint8"):
        CompressedReplayBuffer.from_buffer(altered)


class Prioritised(CompressedReplayBuffer):
    def __init__(self, alpha):
        super().__init__(8, STACK, spaces.Discrete(9), "cpu")
        self.alpha = alpha


def test_a_subclass_and_its_attributes_survive_pickling():
    buffer = feed(Prioritised(alpha=0.6), 0, 5)
    loaded = copy.deepcopy(buffer)
    assert (type(loaded), loaded.alpha) == (Prioritised, 0.6)
    assert_same(loaded, buffer)


def test_odd_objects_in_infos_are_named_by_save_and_kept_by_pickle(tmp_path):
    buffer = make("her", 5)
    buffer.infos[2, 1]["contacts"] = {1, 2}
    with pytest.raises(UsageError, match=r"info\['contacts'\] holds a set"):
        buffer.save(tmp_path / "buffer")
    assert not list(tmp_path.iterdir())
    assert through_a_pickle(buffer, tmp_path).infos[2, 1]["contacts"] == {1, 2}


def resident_bytes():
    return psutil.Process().memory_info().rss


@ROUTES
def test_size_and_memory_follow_what_is_stored_not_the_capacity(route, tmp_path):
    atari = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    buffer = CompressedReplayBuffer(1_000_000, atari, spaces.Discrete(9), "cpu")
    for step in range(8):
        frames = np.full((1, *atari.shape), step, np.uint8)
        buffer.add(frames, frames + 1, np.zeros(1), 0, False, [{}])
    route(buffer, tmp_path)  # Whatever is loaded or compiled once is not the buffer's.
    before = resident_bytes()
    loaded = route(buffer, tmp_path)
    # SB3's own arrays take 20 bytes a row, and are resident if calloc reuses freed memory.
    assert resident_bytes() - before < 20e6 + 4e6
    assert len(pickle.dumps(buffer)) < 400e3
    assert all(path.stat().st_size < 400e3 for path in tmp_path.iterdir())
    assert_same(loaded, buffer)


def test_saving_and_loading_never_hold_the_dense_observations(tmp_path):
    buffer = make("plain", 3000, rows=3000, compression_method="delta")
    through_a_file(buffer, tmp_path)
    tracemalloc.start()
    through_a_file(buffer, tmp_path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < buffer.stats()["raw_bytes"] / 3


@ROUTES
def test_a_buffer_saved_on_cuda_loads_without_one_and_follows_device(route, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    buffer = make("plain", 7)
    buffer.device = torch.device("cuda:0")
    loaded = route(buffer, tmp_path)
    assert_same(loaded, make("plain", 7))
    loaded.device = torch.device("meta")
    assert {part.device.type for part in loaded.sample(2) if part is not None} == {"meta"}


def flipped(raw):
    at = len(raw) - 40
    return raw[:at] + bytes([raw[at] ^ 4]) + raw[at + 1 :]


DAMAGE = pytest.mark.parametrize(
    ("damage", "message"),
    [(flipped, "does not match its checksum"), (lambda raw: raw[: len(raw) // 2], "cut off")],
)


@DAMAGE
def test_a_damaged_file_is_named_with_its_damage(damage, message, tmp_path):
    path = tmp_path / "pong [1].buffer"
    make("plain", 30).save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DamagedDataError, match=rf"pong \[1\]\.buffer is damaged: .*{message}"):
        load(path)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("plain", lambda meta: meta.update(rows=2**40), "'rows' is 1099511627776, outside the"),
        ("plain", lambda meta: meta.update(envs=2**40), "'envs' is 1099511627776, outside the"),
        ("her", lambda meta: meta.update(rows=2**30), "outside the limits 1 to 33554432"),
        ("plain", lambda meta: meta.update(rows=ROWS + 1), "has rows 40, not 41"),
        ("plain", lambda meta: meta.update(pos=ROWS), "'pos' is 40"),
        ("plain", lambda meta: meta["observation_space"].update(shape=[2**20] * 3), "the limit"),
        ("plain", lambda meta: meta["action_space"].update(shape=[2**28]), "the limit"),
        ("n-step", lambda meta: meta["settings"].update(n_steps=2**40), "'n_steps' is"),
    ],
)
def test_absurd_claims_are_refused_even_with_right_checksums(kind, change, message, tmp_path):
    make(kind, 7).save(tmp_path / "buffer")
    contents = read_contents(tmp_path / "buffer")
    change(contents.meta)
    write_contents(tmp_path / "buffer", contents)
    with pytest.raises(DamagedDataError, match=message):
        load(tmp_path / "buffer")


def test_a_pickle_of_a_newer_version_is_refused_by_name(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(container, "VERSION", 7)
        raw = pickle.dumps(make("plain", 3))
    with pytest.raises(UsageError, match="version '7'"):
        pickle.loads(raw)


def dqn(algorithm, envs=1, **kwargs):
    env = make_vec_env(lambda: gymnasium.make("CartPole-v1"), envs)
    return algorithm("MlpPolicy", env, buffer_size=100, seed=0, device="cpu", **kwargs)


@DAMAGE
def test_a_damaged_pickle_is_named_and_the_model_keeps_its_buffer(damage, message, tmp_path):
    model, path = dqn(with_compression(DQN)).learn(30), tmp_path / "replay.pkl"
    model.save_replay_buffer(path)
    path.write_bytes(damage(path.read_bytes()))
    before = model.replay_buffer
    with pytest.raises(DamagedDataError, match=rf"replay\.pkl is damaged: .*{message}"):
        model.load_replay_buffer(path)
    assert model.replay_buffer is before


def test_a_stock_pickle_ends_up_compressed(tmp_path):
    stock, model = dqn(DQN).learn(30), dqn(with_compression(DQN))
    stock.save_replay_buffer(tmp_path / "replay.pkl")
    model.load_replay_buffer(tmp_path / "replay.pkl")
    assert type(model.replay_buffer) is CompressedReplayBuffer
    assert_same(model.replay_buffer, stock.replay_buffer)


def test_a_buffer_of_one_env_in_a_model_of_two_names_both_counts(tmp_path):
    path = tmp_path / "replay.pkl"
    dqn(with_compression(DQN)).learn(30).save_replay_buffer(path)
    with pytest.raises(UsageError, match=r"1 env.*has 2"):
        dqn(with_compression(DQN), envs=2).load_replay_buffer(path)
    model = dqn(DQN, envs=2, replay_buffer_class=CompressedReplayBuffer)
    model.load_replay_buffer(path)
    with pytest.raises(ValueError, match=r"1 env.*2 env"):
        model.learn(4)


def test_ppo_saved_with_one_env_continues_with_two(tmp_path):
    settings = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "device": "cpu"}
    model = PPO(
        "MlpPolicy", "CartPole-v1", rollout_buffer_class=CompressedRolloutBuffer, **settings
    )
    model.learn(8).save(tmp_path / "ppo")
    loaded = PPO.load(tmp_path / "ppo", make_vec_env("CartPole-v1", 2), device="cpu")
    loaded.learn(16, reset_num_timesteps=False)
    assert type(loaded.rollout_buffer) is CompressedRolloutBuffer
    assert (loaded.rollout_buffer.n_envs, loaded.num_timesteps) == (2, 24)
