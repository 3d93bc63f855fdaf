"""`compress` gives back what it was given, as a small value that cannot be changed."""

import copy
import json
import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import h5py
import numpy as np
import psutil
import pytest
import torch
import xxhash
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import puffer_ext
from puffer_ext import compress
from puffer_ext.auto.episodes import Plan
from puffer_ext.codec import series
from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.store import episode_writer
from puffer_ext.store.episodes import SIZE, EpisodeStore
from tests.core.indices import assert_reads_alike, indices
from tests.core.reference import assert_same, drifting, scrolling
from tests.core.test_frames import ORDERS, RGB
from tests.core.test_narrowed import IMAGE, SCALINGS, latents
from tests.loops.test_zeros import as_numpy

pytestmark = pytest.mark.filterwarnings("error", "ignore:You are using `torch.load`")  # torch 2.4

METHODS = "auto", "delta", "none", "zstd1", "lz4-block", "gzip1", "rle"


def size(episode):
    return len(pickle.dumps(episode))


def assert_exact(episode, dense, seed=0):
    random = np.random.default_rng(seed)
    episode.store.check()
    assert_same(np.asarray(episode), dense)
    for start, stop in np.sort(random.integers(len(dense), size=(6, 2))).tolist():
        for index in (
            start,
            slice(start, stop + 1),
            random.integers(len(dense), size=stop - start),
        ):
            assert_same(np.asarray(episode[index]), np.asarray(dense[index]))


@settings(max_examples=4 * settings().max_examples)
@given(
    hnp.array_shapes(min_dims=1, max_dims=4, min_side=0, max_side=7),
    st.sampled_from(["u1", "i2", "i8", "f2", "f4", ">f4", "c8", "?", "S3", "M8[s]", "u1,f4"]),
    st.sampled_from(METHODS),
    st.data(),
)
def test_any_array_reads_alike_under_any_index(shape, dtype, method, data):
    dtype = np.dtype(dtype)
    raw = drifting(0, shape[0] + 1, (*shape[1:], dtype.itemsize), 0.1)[1:]
    dense = np.ascontiguousarray(raw & (1 if dtype.kind == "b" else 255), "u1").view(dtype)[..., 0]
    episode = pickle.loads(pickle.dumps(compress(dense, method)))
    assert (episode.shape, episode.dtype, len(episode)) == (shape, dtype, shape[0])
    assert_same(np.asarray(episode), dense)
    if dense.size and dtype.kind in "uifcb" and dtype.isnative:
        assert_reads_alike(episode, dense, data.draw(indices(shape)))


@given(
    st.sampled_from([series.RAW, series.SHUFFLED, series.DELTAS, series.PIXELS]),
    st.booleans(),
    st.sampled_from([1, 2, 7, 100]),
    st.sampled_from([*ORDERS.values()]),
    st.sampled_from([np.uint8, np.int16, np.float32]),
    st.sampled_from([1, 5, 1000]),
)
def test_every_kind_of_chunk_in_pieces_of_any_length(kind, seals, length, order, dtype, rows):
    """Two episodes end to end, with noise in one frame, so that their stacks have breaks."""
    frames = scrolling(0, 30, RGB)
    frames[11] = drifting(0, 1, frames[11].shape, 1)
    dense = np.concatenate([order(frames), order(frames[::-1])])[:, 0].astype(dtype) * dtype(1.5)
    dense *= dtype(1 if dtype == np.uint8 else 131)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(episode_writer, "plan_for", lambda *_: Plan(kind, seals, length, 1))
        patch.setattr(episode_writer, "_PIECE_BYTES", rows * dense[0].nbytes)
        assert_exact(compress(dense), dense)


@pytest.mark.parametrize("order", ORDERS)
def test_a_stack_holds_each_frame_once(order):
    frames = drifting(0, 200, (1, *RGB), 1)
    dense = ORDERS[order](frames)[:, 0]
    episode = compress(dense)
    assert size(episode) < 1.05 * frames.nbytes
    assert_exact(episode, dense)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_it_narrows_as_the_others_do(scaling):
    frames = scrolling(0, 300, IMAGE)[:, 0]
    scaled = SCALINGS[scaling](frames)
    episode = pickle.loads(pickle.dumps(compress(scaled)))
    assert size(episode) < 1.2 * size(compress(frames)) + 4000
    assert_exact(episode, scaled)


def test_an_odd_row_costs_only_its_own_piece(monkeypatch):
    monkeypatch.setattr(episode_writer, "_PIECE_BYTES", 1 << 16)
    dense = latents(0, 2000, 100).astype(np.float16).astype(np.float64)
    dense[900] = np.pi
    episode = compress(dense)
    assert episode.stats()["ratio"] > 3.5
    assert_exact(episode, dense)


def test_calm_data_shrinks_and_a_compressor_puts_memory_first():
    dense = drifting(0, 1000, (24, 80), 0.002)
    assert compress(dense).stats()["ratio"] > 40
    assert size(compress(dense, "zstd19")) <= size(compress(dense)) < size(compress(dense, "none"))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.bfloat16, torch.bool])
def test_a_tensor_gives_a_tensor(dtype):
    dense = torch.from_numpy(drifting(0, 50, (4, 30), 0.05)).to(dtype).transpose(1, 2)
    episode = compress(dense.requires_grad_() if dtype is torch.float32 else dense)
    for own in (episode, pickle.loads(pickle.dumps(episode)), copy.deepcopy(episode)):
        assert isinstance(own, torch.Tensor) and own.stats()["raw_bytes"] == dense.nbytes
        for index in (3, slice(5, 20), torch.tensor([9, 2, 9]), (4, 1)):
            torch.testing.assert_close(own[index], dense[index].detach(), rtol=0, atol=0)
    assert size(episode) < episode.stats()["held_bytes"] + 500


def test_a_compiled_function_takes_its_slices():
    dense = torch.arange(4000.0).reshape(40, 100)
    episode, doubled = compress(dense), torch.compile(lambda rows: rows * 2, backend="eager")
    for index in (slice(3, 5), 7):
        assert torch.equal(doubled(episode[index]), dense[index] * 2)


@pytest.mark.parametrize("order", ["channel-last", "stack, channel-first"])
def test_a_still_camera_takes_no_more_than_in_zeros(order):
    random = np.random.default_rng(0)
    frames = np.repeat(random.integers(256, size=(1, 1, 3, 64, 64), dtype=np.uint8), 600, axis=0)
    for step, frame in enumerate(frames):
        frame[..., 20:26, step % 50 :][..., :6] = random.integers(256, size=(3, 6, 6))
    dense = ORDERS[order](frames)[:, 0]
    ring = puffer_ext.zeros(len(dense), dense.shape[1:], dense.dtype)
    ring[:] = dense
    assert_exact(episode := compress(dense), dense)
    assert size(episode) <= ring.stats()["held_bytes"]


@pytest.mark.parametrize("seed", range(4))
def test_a_quiet_grid_with_rare_screens_takes_less_than_in_blocks_of_zstd(seed):
    """As NetHack's terminal, whose menus come and go where a sample may not look."""
    random = np.random.default_rng(seed)
    screens = np.where(random.random((4, 24, 80)) < 0.2, random.integers(127, size=(4, 24, 80)), 32)
    dense = screens[random.integers(4, size=900) * (random.random(900) < 0.02)].astype(np.uint8)
    dense[np.arange(900), 12, np.cumsum(random.integers(-1, 2, 900)) % 80] = 64
    blocks = (zstandard.compress(dense[at : at + 68].tobytes(), 1) for at in range(0, 900, 68))
    assert size(compress(dense)) < sum(map(len, blocks))


def test_lists_and_compressed_arrays_are_taken_too():
    dense = drifting(0, 40, (2, 100), 0.05)
    ring = puffer_ext.zeros((40, 2), 100, np.uint8)
    ring[:] = dense
    for given_as in (list(dense), dense.tolist(), ring, compress(dense)):
        assert np.array_equal(compress(given_as), dense)
    tensor = puffer_ext.zeros((40, 2), 100, torch.uint8)
    tensor[:] = torch.from_numpy(dense)
    assert_same(as_numpy(compress(tensor[:, 1])), dense[:, 1])


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (np.array([{}, None]), "dtype object"),
        ([np.zeros(3), np.zeros(4)], "differ in shape.*Pad"),
        ({"a": {"obs": np.array([{}, None])}}, "At 'a/obs'.*ragged or holds objects"),
        (np.float32(3), "no axis of time"),
        (torch.tensor(3), "no axis of time"),
        (np.ma.masked_all(3), "mask"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused(bad, message):
    with pytest.raises(UsageError, match=message):
        compress(bad)


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_no_write_changes_it(make):
    dense = drifting(0, 20, (100,), 0.1)
    episode = compress(make(dense))
    writes = ["e[3] = 0", "e[:] = 1", "e[[1, 2], 5] = 7", "e[3] += 1", "e += 1"]
    for write in [*writes, "e.fill(0)" if make is np.array else "e.zero_()"]:
        with pytest.raises(ValueError, match=r"cannot be changed|read-only"):
            exec(write, {"e": episode})
    assert_same(as_numpy(episode), dense)


def test_it_does_not_follow_its_source():
    dense = drifting(0, 20, (100,), 0.1)
    episode, expected = compress(dense, "none"), dense.copy()
    dense[:] = 0
    with pytest.raises(ValueError, match="read-only"):
        episode[3][:] = 0
    assert_same(np.asarray(episode), expected)


@pytest.mark.linux
@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_it_is_a_small_value(make):
    dense, process = make(scrolling(0, 20, IMAGE)[:, 0]), psutil.Process()
    compress(dense)[3]
    before = process.num_fds(), len(process.memory_maps(grouped=False))
    tracemalloc.start()
    episodes = [compress(dense) for _ in range(200)]
    held = tracemalloc.get_traced_memory()[0] / len(episodes)
    tracemalloc.stop()
    assert process.num_fds() == before[0]
    assert len(process.memory_maps(grouped=False)) < before[1] + 20
    assert abs(held - episodes[0].stats()["held_bytes"]) < 1500
    assert held < size(episodes[0]) + 2000


def test_threads_read_side_by_side():
    dense = scrolling(0, 200, IMAGE)[:, 0]
    episode = compress(dense)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: assert_exact(episode, dense, seed), range(16)))


IN_PARTS = """
import sys, h5py, numpy as np, puffer_ext
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) << 10
path = sys.argv[1]
source = h5py.File(path)["obs"] if path.endswith("h5") else np.load(path, mmap_mode="r")
puffer_ext.compress(source[:40])[3]
open("/proc/self/clear_refs", "w").write("5")
before = peak()
episode = puffer_ext.compress(source)
assert peak() - before < episode.stats()["held_bytes"] + 64e6, peak() - before
assert np.array_equal(episode[[7, -1]], source[[7, len(source) - 1]])
"""


@pytest.mark.linux
@pytest.mark.slow
@pytest.mark.parametrize("name", ["steps.npy", "steps.h5"])
def test_a_file_is_read_in_parts(name, tmp_path):
    dense, path = np.tile(drifting(0, 500, (4, 84, 84), 0.002), (16, 1, 1, 1)), tmp_path / name
    if name.endswith("h5"):
        with h5py.File(path, "w") as file:
            file["obs"] = dense
    else:
        np.save(path, dense)
    subprocess.run([sys.executable, "-c", IN_PARTS, path], check=True, timeout=200)


def test_changes_to_a_private_mapping_stay(tmp_path):
    np.save(tmp_path / "steps.npy", np.zeros((3000, 4000), np.uint8))
    source = np.load(tmp_path / "steps.npy", mmap_mode="c")
    source[-1] = 5
    assert compress(source)[-1].min() == source[-1].min() == 5


def signed(data):
    return bytes(data[:-8]) + xxhash.xxh3_64_digest(bytes(data[:-8]))


def test_damage_to_a_pickle_is_refused():
    episode = compress(drifting(0, 20, (100,), 0.1))
    pickled = bytearray(pickle.dumps(episode))
    pickled[pickled.index(episode.store.data) + 40] ^= 1
    with pytest.raises(DamagedDataError, match="checksum"):
        pickle.loads(pickled)
    with pytest.raises(UsageError, match=r"version 2.*Upgrade"):
        EpisodeStore(signed(b"PXEP\x02" + episode.store.data[5:]))


SAMPLES = [
    lambda: ORDERS["stack, channel-last"](scrolling(0, 12, (3, 19, 21)))[[0, 1, 2, 3, 7, 8], 0],
    lambda: drifting(0, 30, (200,), 0.02),
    lambda: SCALINGS["by channel"](scrolling(0, 50, IMAGE)[:, 0]),
]


@cache
def bytes_of(sample, method):
    return compress(sample(), method).store.data


@settings(max_examples=5 * settings().max_examples)
@given(st.sampled_from(SAMPLES), st.sampled_from(["auto", "delta"]), st.data())
def test_forged_bytes_never_do_worse_than_raise(sample, method, data):
    forged = bytearray(bytes_of(sample, method))
    start = len(forged) - 12 - SIZE.unpack_from(forged, len(forged) - 12)[0]
    if data.draw(st.booleans()):
        near = data.draw(st.sampled_from([start, json.loads(forged[start:-12])[3][0][1][2], 400]))
        forged[data.draw(st.integers(max(5, near - 400), near))] = data.draw(st.integers(0, 255))
    else:
        described = node = json.loads(forged[start:-12])
        while isinstance(node[at := data.draw(st.integers(0, len(node) - 1))], list):
            node = node[at]
        node[at] = data.draw(st.sampled_from([-1, 0, 1, 3, 64, 2**31, 2**70, None, "x", 1.5, []]))
        text = json.dumps(described).encode()
        forged[start:] = text + SIZE.pack(len(text)) + bytes(8)
    try:
        store = EpisodeStore(signed(forged))
        store.check()
    except (DamagedDataError, UsageError):
        return
    assert len(store.read(np.arange(min(store.steps, 50)))) == min(store.steps, 50)
