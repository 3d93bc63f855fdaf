"""SB3's buffers with `storage="device"`, and their batches decoded there, against stock."""

import copy
import pickle
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer

import puffer_ext
from puffer_ext.arrays.ndarray import column_of
from puffer_ext.codec.narrowing.casts import CAST_NAMES
from puffer_ext.device import TensorReader, launch, reader, uploads
from puffer_ext.device.storage import self_test
from puffer_ext.errors import UsageError
from puffer_ext.store import HostStore
from sb3_bridge import (
    CompressedDictReplayBuffer,
    CompressedDictRolloutBuffer,
    CompressedReplayBuffer,
    CompressedRolloutBuffer,
    with_compression,
)
from tests.core.reference import scrolling
from tests.core.test_frames import ORDERS
from tests.core.test_store import replay
from tests.device.support import DEVICE, assert_same
from tests.files import support as files
from tests.files.make_fixtures import narrow_forms
from tests.sb3.envs import Chase
from tests.sb3.support import ACTIONS, IMAGE, MIXED, Drift, add, seeded

pytestmark = [pytest.mark.triton, pytest.mark.any_device]


def as_tensors(batch):
    if isinstance(batch, dict):
        return {key: as_tensors(part) for key, part in batch.items()}
    return torch.as_tensor(batch, device=DEVICE)


def assert_equal(ours, stock):
    torch.testing.assert_close(ours, stock, rtol=0, atol=0, equal_nan=True)


def pair(space, **kwargs):
    kind = CompressedDictReplayBuffer if isinstance(space, spaces.Dict) else CompressedReplayBuffer
    arguments = 10, space, ACTIONS, DEVICE, 2
    return kind(*arguments, storage="device", **kwargs), kind.stock_class(*arguments, **kwargs)


def fill(ours, stock, steps=7, given=lambda batch: batch):
    drift = Drift(stock.observation_space, 2)
    for _ in range(steps):
        obs, next_obs = drift.now, drift.step()
        add([ours], given(obs), given(next_obs))
        add([stock], obs, next_obs)


def assert_same_batch(ours, stock):
    mine, theirs = (seeded(lambda b=buffer: b.sample(6))[0] for buffer in (ours, stock))
    assert_equal(mine[:5], theirs[:5])


ONE_ARRAY = {"optimize_memory_usage": True, "handle_timeout_termination": False}


@pytest.mark.parametrize("given", [lambda batch: batch, as_tensors], ids=["arrays", "tensors"])
@pytest.mark.parametrize(
    ("space", "settings"), [(IMAGE, {}), (IMAGE, ONE_ARRAY), (MIXED, {}), (ACTIONS, {})]
)
def test_replay_samples_equal_stock(space, settings, given):
    ours, stock = pair(space, **settings)
    fill(ours, stock, given=given)
    assert_same_batch(ours, stock)
    assert ours.stats()["device_bytes"] > 0


@pytest.mark.parametrize(
    ("space", "kind", "stock_kind"),
    [
        (IMAGE, CompressedRolloutBuffer, RolloutBuffer),
        (MIXED, CompressedDictRolloutBuffer, DictRolloutBuffer),
    ],
)
def test_rollouts_of_tensors_equal_stock_and_can_be_pickled(space, kind, stock_kind):
    ours = kind(3, space, ACTIONS, DEVICE, n_envs=2, storage="device")
    stock, drift = stock_kind(3, space, ACTIONS, DEVICE, n_envs=2), Drift(space, 2)
    rest = *np.zeros((3, 2)), *torch.zeros(2, 2)
    for _ in range(2):
        ours.reset(), stock.reset()
        for _ in range(3):
            ours.add(as_tensors(drift.step()), *rest)
            stock.add(drift.now, *rest)
        expected = seeded(lambda: next(stock.get()))[0].observations
        assert_equal(seeded(lambda: next(ours.get()))[0].observations, expected)
    twin = pickle.loads(pickle.dumps(ours))
    assert_equal(seeded(lambda: next(twin.get()))[0].observations, expected)
    assert twin.stats()["device_bytes"] > 0


@pytest.mark.parametrize(
    ("algorithm", "view", "settings"),
    [
        (DQN, "image", {"buffer_size": 8, "learning_starts": 4, "batch_size": 4}),
        (DQN, "vector", {"buffer_size": 8, "learning_starts": 4, "batch_size": 4, "n_steps": 3}),
        (PPO, "dict", {"n_steps": 6, "batch_size": 3, "n_epochs": 1}),
    ],
)
def test_training_gives_stocks_weights(monkeypatch, tmp_path, algorithm, view, settings):
    monkeypatch.setenv("SB3_LOGDIR", str(tmp_path))
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    policy = {"image": "CnnPolicy", "vector": "MlpPolicy", "dict": "MultiInputPolicy"}[view]
    ours, stock = (
        kind(policy, Chase(view), seed=0, device=DEVICE, **settings).learn(12)
        for kind in (with_compression(algorithm, storage="device"), algorithm)
    )
    assert_equal(ours.policy.state_dict(), stock.policy.state_dict())
    assert (ours.replay_buffer if algorithm is DQN else ours.rollout_buffer).stats()["device_bytes"]


@pytest.fixture
def no_device(monkeypatch):
    def leave():
        monkeypatch.setattr(launch, "is_interpreted", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(self_test, "_failure", self_test._failure.__wrapped__)

    return leave


def test_what_was_made_on_a_device_opens_there_and_on_a_cpu(no_device):
    ours, stock = pair(MIXED)
    fill(ours, stock)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ours.save("buffer")
        pickled = pickle.dumps(ours)
    load = CompressedReplayBuffer.load
    converted = CompressedReplayBuffer.from_buffer(stock, storage="device")
    for twin in (load("buffer", DEVICE), pickle.loads(pickled), copy.copy(ours), converted):
        assert twin.options["storage"] == "device" and twin.stats()["device_bytes"] > 0
        assert_same_batch(twin, stock)
    assert_same_batch(ours.to_stock(), stock)

    no_device()
    stock.device = torch.device("cpu")
    asked = load("buffer", "cpu", storage="host")
    with pytest.warns(UserWarning, match="cannot store observations on cpu"):
        twins = [asked, load("buffer", "cpu"), pickle.loads(pickled)]
    for twin in twins:
        assert twin.stats()["device_bytes"] == 0
        assert_same_batch(twin, stock)


def test_a_saved_model_that_names_the_option_opens_on_a_cpu(no_device):
    with_compression(DQN, storage="device")(
        "MlpPolicy", Chase(), buffer_size=9, device=DEVICE
    ).save("m")
    no_device()
    with pytest.warns(UserWarning, match="cannot store observations on cpu"):
        model = with_compression(DQN, storage="device").load("m", Chase(), device="cpu")
    assert model.learn(4).replay_buffer.size() == 4


def test_hindsight_replay_equals_stock():
    ours, stock = files.make("her", 8, storage="device"), files.make("her", 8, stock=True)
    assert_same_batch(ours, stock)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"storage": "gpu"}, "'gpu' is unknown"),
        ({"storage": "device", "decode": "host"}, "decode='host'"),
        ({"storage": "device", "compression_method": "zstd1"}, "compression_method='zstd1'"),
        ({"storage": "device", "storage_dir": "."}, "combined with storage_dir"),
    ],
)
def test_combinations_that_cannot_work_are_refused_by_name(options, message):
    with pytest.raises(UsageError, match=message):
        with_compression(DQN, **options)
    with pytest.raises(UsageError, match=message):
        CompressedReplayBuffer(4, IMAGE, ACTIONS, DEVICE, **options)


def test_a_replay_batch_on_the_host_takes_one_upload_and_one_decode(monkeypatch, launches):
    sent, send_into = [], uploads.Uploader.send_into
    monkeypatch.setattr(uploads.Uploader, "send_into", lambda *a: sent.append(send_into(*a)))
    options = {"compression_method": "delta", "decode": "device"}
    ours = CompressedReplayBuffer(10, IMAGE, ACTIONS, DEVICE, 2, **options)
    stock = pair(IMAGE)[1]
    fill(ours, stock)
    sent.clear()
    assert_same_batch(ours, stock)
    assert len(sent) == len(launches) == 1


def test_auto_decodes_small_batches_on_the_host(monkeypatch, launches):
    monkeypatch.setattr(reader, "decoder_for", lambda _, device: reader.Decoder(device))
    monkeypatch.setattr(reader, "SMALL_BATCH_BYTES", 1000)
    store, tensors = HostStore(9, 1, (300,), np.uint8, "delta"), TensorReader("auto")
    column_of(store, 0)[:] = 3
    for count, expected in [(3, 0), (4, 1)]:
        assert (tensors.read(store, np.arange(count), DEVICE) == 3).all()
        assert len(launches) == expected


@pytest.mark.parametrize("order", ["channel-first", "stack, channel-last"])
def test_the_host_decodes_pixel_records(order, launches):
    frames = scrolling(0, 40, (3, 19, 21))[[*range(36), 33, 35, 2]]
    frames[20] = np.random.default_rng(0).integers(0, 256, frames[20].shape)
    frames[30:, :, :, :12] = frames[29, :, :, :12]  # lines that are not listed
    series = ORDERS[order](frames)
    store, tensors = replay(series, rows=40), TensorReader("device")
    slots = np.array([[0, 40, 42, 62, 72, 79], [1, 41, 43, 63, 75, 78]])
    for got, expected in zip(
        tensors.read_pair(store, slots, DEVICE), store.read(slots), strict=True
    ):
        assert_same(got, expected)
    assert not launches


@pytest.mark.parametrize("decode", ["device", "auto"])
def test_narrow_rows_travel_as_they_are_and_are_widened_there(decode, monkeypatch):
    monkeypatch.setattr(reader, "decoder_for", lambda _, device: reader.Decoder(device))
    widen, names = reader.widened, set()
    monkeypatch.setattr(reader, "widened", lambda *args: names.add(args[1].name) or widen(*args))
    arrays = narrow_forms(partial(puffer_ext.zeros, compression="delta"))
    for array in arrays.values():
        slots = np.array([7, 0, 2, 5, 9])
        got = TensorReader(decode).read(array.store, slots, DEVICE)
        assert_same(got, array.store.read(slots))
    assert names == {*CAST_NAMES, "table"}
