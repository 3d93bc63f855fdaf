"""A replay that outgrows its memory is warned of, refused, and can still be sampled and saved."""

import gc
import pickle
import re
import warnings

import numpy as np
import psutil
import pytest
from gymnasium import spaces

from puffer_ext.memory import guard, limits
from sb3_bridge import CompressedDictReplayBuffer, CompressedReplayBuffer
from tests.forking import in_fork
from tests.sb3.support import ACTIONS, add, assert_same_rows, replay_pair

SIZE = 8192
SPACE = spaces.Box(0, 255, (SIZE,), np.uint8)
_NOISE = np.random.default_rng(0).integers(0, 256, (1, 1 << 21), np.uint8)


def noisy(step):
    """It has nothing in common with the steps around it."""
    at = step * 8209 % (_NOISE.size - SIZE)
    return _NOISE[:, at : at + SIZE] ^ np.uint8(step >> 8)


def quiet(step):
    row = _NOISE[:, :SIZE].copy()
    row[0, step % 64 : step % 64 + 8] = step % 251
    return row


def fill(buffers, data, steps, keys=()):
    for step in steps:
        pair = [data(step), data(step + 1)]
        if keys:
            pair = [{key: row ^ np.uint8(n) for n, key in enumerate(keys)} for row in pair]
        add(buffers, *pair, reward=step)


def assert_samples_are_whole(buffer, data):
    batch = buffer.sample(64)
    for obs, following, step in zip(
        batch.observations, batch.next_observations, batch.rewards, strict=True
    ):
        assert np.array_equal(obs, data(int(step))[0])
        assert np.array_equal(following, data(int(step) + 1)[0])


@pytest.fixture
def machine_with(monkeypatch):
    """Leave the process that much memory, of which it uses up whatever it really takes."""

    def private():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    def leave(size):
        gc.collect()
        start = private()
        monkeypatch.setattr(guard.LastAnswer, "size", 0)
        monkeypatch.setattr(
            limits, "headroom", lambda: limits.Headroom(size + start - private(), "here")
        )

    return leave


@pytest.mark.parametrize("method", ["auto", "none"])
@pytest.mark.linux
def test_under_a_real_limit_it_warns_once_refuses_and_saves(method, tmp_path):
    warm = CompressedReplayBuffer(600, SPACE, ACTIONS, "cpu", compression_method=method)
    fill([warm], noisy, range(700))
    warm.save(tmp_path / "warm")
    warm.sample(64)

    def overfill():
        buffer = CompressedReplayBuffer(10**5, SPACE, ACTIONS, "cpu", compression_method=method)
        cap = psutil.Process().memory_info().data + 160 * 10**6
        import resource  # which Windows lacks

        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
        with warnings.catch_warnings(record=True) as caught, pytest.raises(MemoryError) as refusal:
            warnings.simplefilter("always")
            fill([buffer], noisy, range(10**5))
        assert_samples_are_whole(buffer, noisy)
        buffer.save(tmp_path / "buffer")
        for protocol in (4, 5):
            with open(tmp_path / f"protocol{protocol}", "wb") as file:
                pickle.dump(buffer, file, protocol)
        return (
            [str(warning.message) for warning in caught],
            str(refusal.value),
            buffer.pos,
            buffer.stats(),
        )

    (warning,), refusal, steps, stats = in_fork(overfill)
    expected = 10**5 * SIZE * (2 if method == "none" else 1)
    number, unit = re.search(r"will take (\S+) (.)B of memory by step 100,000", warning).groups()
    assert float(number) * {"M": 1e6, "G": 1e9}[unit] == pytest.approx(expected, rel=0.1)
    assert "storage_dir" in warning and "storage_dir" in refusal
    assert 70e6 < stats["held_bytes"] < 130e6
    loaded = CompressedReplayBuffer.load(tmp_path / "buffer", "cpu")
    for buffer in (loaded, pickle.loads((tmp_path / "protocol4").read_bytes())):
        assert buffer.pos == steps
        assert_samples_are_whole(buffer, noisy)


@pytest.mark.linux
def test_keys_that_fit_one_by_one_count_together(machine_with):
    def warnings_for(keys):
        machine_with(limits.RESERVE + 120 * 10**6)
        space = spaces.Dict(dict.fromkeys(keys, SPACE))
        buffer = CompressedDictReplayBuffer(10**4, space, ACTIONS, "cpu")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fill([buffer], noisy, range(3000), keys)
        return [str(warning.message) for warning in caught]

    assert warnings_for("a") == []
    (warning,) = warnings_for("ab")
    assert re.search(r"will take 16\d\.\d MB", warning)


@pytest.mark.parametrize("keys", ["", "ab"])
@pytest.mark.linux
def test_a_refusal_in_a_full_replay_leaves_every_row_whole_and_passes(keys, machine_with):
    pair = ours, stock = replay_pair(
        spaces.Dict(dict.fromkeys(keys, SPACE)) if keys else SPACE, 2000
    )
    fill(pair, quiet, range(2100), keys)
    machine_with(0)
    fill(pair, quiet, range(2100, 2900), keys)  # it does not grow, and so needs nothing
    with pytest.raises(MemoryError, match="kept for sampling and saving"):
        fill(pair, noisy, range(2000), keys)
    assert_same_rows(ours, stock)
    machine_with(10**10)
    fill(pair, noisy, range(50), keys)
    assert_same_rows(ours, stock)


@pytest.mark.parametrize(
    ("method", "on_disk"), [("auto", False), ("auto", True), ("delta", True), ("zstd1", False)]
)
def test_memory_comes_back_within_two_quiet_laps(method, on_disk, tmp_path):
    def new():
        options = {"compression_method": method, "storage_dir": tmp_path if on_disk else None}
        return CompressedReplayBuffer(2000, SPACE, ACTIONS, "cpu", **options)

    used, fresh = new(), new()
    fill([used], noisy, range(4700))
    noisy_bytes, before = used.stats()["held_bytes"], psutil.Process().memory_info().rss
    fill([used], quiet, range(4000))
    freed = before - psutil.Process().memory_info().rss
    fill([fresh], quiet, range(2000, 4000))
    assert used.stats()["held_bytes"] < 1.5 * fresh.stats()["held_bytes"] < noisy_bytes / 20
    assert used.stats()["peak_bytes"] >= noisy_bytes
    assert freed > 0.7 * noisy_bytes
    assert_samples_are_whole(used, quiet)


@pytest.mark.linux
def test_a_loaded_replay_that_does_not_grow_is_not_refused(machine_with, tmp_path):
    buffer = CompressedReplayBuffer(1200, SPACE, ACTIONS, "cpu")
    fill([buffer], noisy, range(1300))
    buffer.save(tmp_path / "buffer")
    loaded = CompressedReplayBuffer.load(tmp_path / "buffer", "cpu")
    machine_with(0)
    fill([loaded], noisy, range(1300, 2600))
    assert_samples_are_whole(loaded, noisy)


@pytest.mark.linux
def test_dense_rows_far_into_a_replay_cost_only_their_own_memory(machine_with, tmp_path):
    buffer = CompressedReplayBuffer(10**7, SPACE, ACTIONS, "cpu", compression_method="none")
    machine_with(2 * limits.RESERVE)
    buffer.observations[-1] = noisy(1)
    assert np.array_equal(buffer.observations[-1], noisy(1))
    assert buffer.stats()["held_bytes"] < 10 * SIZE
