"""What scripts written for sb3-extra-buffers import and pass."""

import copy

import numpy as np
import pytest
import stable_baselines3
import torch
from stable_baselines3.common.vec_env import DummyVecEnv

from puffer_ext.errors import UsageError
from sb3_bridge import sb3_version
from sb3_bridge.compressed import (
    CompressedArray,
    CompressedDictReplayBuffer,
    CompressedReplayBuffer,
    CompressedRolloutBuffer,
    compression_methods,
    find_buffer_dtypes,
    find_smallest_dtype,
    has_igzip,
    has_numba,
)
from sb3_bridge.training_utils.atari import make_env
from tests.sb3.support import (
    ACTIONS,
    IMAGE,
    MIXED,
    Drift,
    assert_same,
    assert_same_rows,
    play,
    replay_pair,
    seeded,
)

NAMES = ["none", "rle", "rle-jit", "rle-old", "gzip", "gzip1", "igzip0", "igzip3", "zstd", "zstd-3"]
NAMES += ["none1", "rle2"]
NAMES += ["zstd19", "lz4-frame", "lz4-frame/1", "lz4-frame/-5", "lz4-block/9", "lz4-block/-2"]


def test_one_dtypes_dict_serves_every_method_and_is_unchanged():
    dtypes = find_buffer_dtypes(IMAGE.shape, IMAGE.dtype, "rle-jit")
    before = copy.copy(dtypes)
    _, stock = replay_pair(IMAGE, 40)
    shared = {"dtypes": dtypes, "compression_kwargs": dtypes, "decompression_kwargs": dtypes}
    buffers = [
        CompressedReplayBuffer(40, IMAGE, ACTIONS, compression_method=name, **shared)
        for name in NAMES
    ]
    play([stock, *buffers], Drift(IMAGE, 1), 50)
    for buffer in buffers:
        assert_same_rows(buffer, stock)
    assert dtypes == before == {"elem_type": np.uint8, "runs_type": np.uint16}


@pytest.mark.parametrize(("name", "used"), [("gzip", "gzip2"), ("gzip5", "gzip5"), ("rle", "rle")])
def test_compresslevel_applies_where_the_name_has_no_level(name, used):
    buffer = CompressedRolloutBuffer(
        4, IMAGE, ACTIONS, compression_method=name, compression_kwargs={"compresslevel": 2}
    )
    assert buffer.options["compression_method"] == used


@pytest.mark.parametrize(
    ("value", "signed", "dtype"),
    [
        (255, False, np.uint8),
        (256, False, np.uint16),
        (128, True, np.int16),
        (2**32, False, np.uint64),
        (2**64, False, np.float32),
        (1e39, True, np.float64),
    ],
)
def test_find_smallest_dtype(value, signed, dtype):
    assert find_smallest_dtype(value, signed) is dtype


def test_helpers_answer_as_scripts_expect():
    assert find_buffer_dtypes(70_000, np.float32) == {
        "elem_type": np.float32,
        "runs_type": np.uint32,
    }
    assert find_smallest_dtype(np.inf, fallback=object) is object
    assert has_numba() and compression_methods.has_lz4() and compression_methods.has_zstd()
    assert ".".join(map(str, sb3_version())) == stable_baselines3.__version__
    assert has_igzip()
    with pytest.raises(UsageError, match="rle-jat"):
        find_buffer_dtypes(IMAGE.shape, compression_method="rle-jat")


@pytest.mark.parametrize(
    ("options", "convert"),
    [
        ({"output_dtype": "float"}, lambda batch: batch.float()),
        ({"normalize_images": True}, lambda batch: batch.float() / 255),
        ({"normalize_images": True, "output_dtype": "float"}, lambda batch: batch.float() / 255),
    ],
)
def test_output_options_convert_both_observations_and_nothing_else(options, convert):
    ours, (_, stock) = (
        CompressedReplayBuffer(8, IMAGE, ACTIONS, "cpu", **options),
        replay_pair(IMAGE),
    )
    play((ours, stock), Drift(IMAGE, 1), 8)
    raw, _ = seeded(lambda: stock.sample(8))
    expected = raw._replace(
        observations=convert(raw.observations), next_observations=convert(raw.next_observations)
    )
    assert_same(seeded(lambda: ours.sample(8))[0], expected)


def test_normalize_images_leaves_the_other_keys_of_a_dict_alone():
    ours = CompressedDictReplayBuffer(8, MIXED, ACTIONS, "cpu", normalize_images=True)
    _, stock = replay_pair(MIXED)
    play((ours, stock), Drift(MIXED, 1), 8)
    raw = seeded(lambda: stock.sample(8))[0].observations
    expected = raw | {"image": raw["image"] / 255}
    assert_same(seeded(lambda: ours.sample(8))[0].observations, expected)


def test_normalize_images_on_rollouts():
    ours = CompressedRolloutBuffer(1, IMAGE, ACTIONS, "cpu", normalize_images=True)
    ours.add(np.full(IMAGE.shape, 51), *np.zeros((3, 1)), *torch.zeros(2, 1))
    assert_same(next(ours.get()).observations, torch.full((1, *IMAGE.shape), 0.2))


def test_compressed_array_reads_back_what_was_written_in_any_order(method):
    frames = np.random.default_rng(0).normal(size=(40, 6, 6)).astype(np.float32)
    array = CompressedArray(40, np.float32, (6, 6), compression_method=method)
    assert array[7] is None
    for index in np.random.default_rng(1).permutation(40):
        array[index] = frames[0]
        array[index] = frames[index]
    assert len(array) == 40
    assert_same(array[-1], frames[-1])
    assert_same(array[5:20:3], list(frames[5:20:3]))
    assert_same(array[[3, 0, 3]], list(frames[[3, 0, 3]]))
    assert_same(list(array), list(frames))
    assert array[5:5] == []


def test_compressed_array_of_two_axes_takes_one_observation_or_one_an_item():
    array = CompressedArray((3, 2), np.uint8, 4, compression_method="rle")
    array[0] = [[1, 2, 3, 4], [5, 6, 7, 8]]
    array[1:, 1] = np.full((2, 2), 9)
    listed = [[None if obs is None else obs.tolist() for obs in line] for line in array[:]]
    assert listed == [[[1, 2, 3, 4], [5, 6, 7, 8]], [None, [9] * 4], [None, [9] * 4]]
    with pytest.raises(UsageError, match=r"\(5,\).*\(4,\)"):
        array[0, 0] = np.zeros(5)
    with pytest.raises(IndexError):
        array[3]
    with pytest.raises(TypeError, match="decompress"):
        np.asarray(array)


def test_compressed_array_is_small():
    array = CompressedArray(1000, np.uint8, (84, 84))
    array[:] = np.eye(84)
    assert array.stats()["raw_bytes"] == 1000 * 84 * 84
    assert array.stats()["ratio"] > 10


@pytest.mark.slow
def test_make_env_gives_seeded_channel_first_atari():
    firsts = []
    for framestack in (4, 1):
        env = make_env(
            "PongNoFrameskip-v4", 1, framestack=framestack, seed=3, full_action_space=True
        )
        firsts.append(env.reset())
        assert isinstance(env.unwrapped, DummyVecEnv)
        assert env.action_space.n == 18
        env.close()
    assert firsts[0].shape == (1, 4, 84, 84)
    assert_same(firsts[1], firsts[0][:, -1:])


@pytest.mark.slow
def test_make_env_names_an_unknown_game_before_it_starts_workers():
    with pytest.raises(Exception, match="PongNoFramskip"):
        make_env("PongNoFramskip-v4", 2)
