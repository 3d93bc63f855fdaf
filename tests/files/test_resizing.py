"""A saved buffer comes back in another size, and with other options."""

import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces

from puffer_ext.errors import UsageError
from sb3_bridge import CompressedReplayBuffer
from tests.files.support import ENVS, KINDS, ROWS, GoalRewards, assert_same, feed, make


def loaded(tmp_path, buffer, **options):
    buffer.save(tmp_path / "buffer")
    return CompressedReplayBuffer.load(tmp_path / "buffer", "cpu", env=GoalRewards(), **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("steps", [0, 17, ROWS, 53, 100])
@pytest.mark.parametrize("rows", [10, 23, 90])
def test_it_is_as_if_it_had_been_given_the_newest_steps(kind, steps, rows, tmp_path):
    buffer = loaded(tmp_path, make(kind, steps), buffer_size=rows * ENVS)
    first = max(0, steps - min(rows, ROWS) + (kind == "one-array"))
    twin = feed(make(kind, rows=rows), first, steps)
    if kind == "her":  # whose episode of five steps has lost its start
        twin.ep_length[: -first % 5] = 0
    assert_same(buffer, twin)
    assert_same(feed(buffer, steps, steps + 29), feed(twin, steps, steps + 29))


@pytest.mark.parametrize("kind", KINDS)
def test_another_method_leaves_every_row_in_its_place(kind, tmp_path):
    buffer = loaded(tmp_path, make(kind, 53), compression_method="none", buffer_size=ROWS * ENVS)
    assert_same(buffer, make(kind, 53))
    assert buffer.options["compression_method"] == "none" and buffer.stats()["ratio"] <= 1


def test_options_replace_the_saved_ones_and_the_others_stay(tmp_path):
    saved = make("plain", 53, compression_method="zstd1", output_dtype="float")
    buffer = loaded(tmp_path, saved, normalize_images=True, buffer_size=999, storage_dir=tmp_path)
    assert buffer.options == saved.options | {"normalize_images": True}
    assert buffer.buffer_size == 499 and buffer.stats()["disk_bytes"] > 0
    assert 0 < buffer.sample(99).observations.max() <= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"buffer_size": 0}, "buffer_size=0"),
        ({"buffer_size": 1e6}, "whole number"),
        ({"compresion_method": "none"}, "Did you mean 'compression_method'"),
        ({"storage": "device"}, "cannot be combined"),
    ],
)
def test_wrong_arguments_are_refused(options, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        loaded(tmp_path, make("plain", 5, compression_method="zstd1"), **options)


def test_the_home_folder_is_expanded(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    make("plain", 5).save("~/buffer")
    assert (
        np.all(CompressedReplayBuffer.load("~/buffer").pos == 5) and (tmp_path / "buffer").exists()
    )


PEAK = """
import re, sys
from sb3_bridge import CompressedReplayBuffer
def kilobytes(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
before = kilobytes("VmRSS")
assert CompressedReplayBuffer.load(sys.argv[1], "cpu", buffer_size=50).size() == 50
print(kilobytes("VmHWM") - before)
"""


@pytest.mark.linux
@pytest.mark.slow
@pytest.mark.parametrize("method", ["none", "delta"])
def test_only_the_rows_that_are_kept_take_memory(method, tmp_path):
    space, rng = spaces.Box(0, 255, (100_000,), np.uint8), np.random.default_rng(0)
    buffer = CompressedReplayBuffer(1000, space, spaces.Discrete(2), compression_method=method)
    for _ in range(1000):
        obs, next_obs = rng.integers(0, 256, (2, 1, 100_000), np.uint8)
        buffer.add(obs, next_obs, np.zeros(1), np.zeros(1), np.zeros(1), [{}])
    buffer.save(tmp_path / "buffer")
    grown = subprocess.check_output([sys.executable, "-c", PEAK, tmp_path / "buffer"], timeout=200)
    assert int(grown) < 100_000, "the file has 200 MB"
