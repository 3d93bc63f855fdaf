"""Files and pickles pass through memory a piece at a time."""

import copy
import pickle
import tracemalloc
from pathlib import Path
from threading import Event, Thread
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces

from puffer_ext.engines import pieces
from puffer_ext.errors import DamagedDataError
from puffer_ext.files import payloads
from puffer_ext.files.report import inspect_path
from puffer_ext.memory import limits
from sb3_bridge import CompressedReplayBuffer, CompressedRolloutBuffer
from tests.core.reference import scrolling
from tests.files.support import KINDS, assert_same, feed, load, make
from tests.limits import file_size_limit
from tests.sb3.support import ACTIONS, add

FIXTURES = Path(__file__).parents[1] / "fixtures/files"


@pytest.fixture
def tiny_pieces(monkeypatch):
    def shrink():
        monkeypatch.setattr(pieces, "PIECE_BYTES", 300)
        monkeypatch.setattr(pieces, "BLOCK_ROWS", 5)
        monkeypatch.setattr(payloads, "MOST_PLAIN_BYTES", 0)
        monkeypatch.setattr(payloads, "_PIECE_BYTES", 1001)

    return shrink


def unpickled(data):
    buffer = pickle.loads(data)
    buffer.env = KINDS["her"][3]["env"]
    return buffer


@pytest.mark.parametrize("method", ["auto", "none", "zstd1"])
@pytest.mark.parametrize("kind", ["plain", "dict", "her"])
def test_the_size_of_the_pieces_changes_nothing(kind, method, tiny_pieces, tmp_path):
    buffer = make(kind, 100, compression_method=method)
    buffer.save(tmp_path / "large")
    tiny_pieces()
    buffer.save(tmp_path / "small")
    assert (tmp_path / "small").read_bytes() == (tmp_path / "large").read_bytes()
    twins = [unpickled(pickle.dumps(buffer, protocol)) for protocol in (0, 2, 4, 5)]
    twins += [load(tmp_path / "small"), unpickled(pickle._dumps(buffer, 5))]
    feed(buffer, 100, 110)
    for twin in twins:
        assert_same(feed(twin, 100, 110), buffer)


BUFFERS = sorted(path for path in FIXTURES.glob("v*/*.safetensors") if "arrays" not in path.stem)


@pytest.mark.parametrize("path", BUFFERS, ids=lambda path: path.name)
def test_frozen_files_load_in_pieces_too(path, tiny_pieces):
    expected = load(path)
    tiny_pieces()
    assert_same(load(path), expected)


@pytest.mark.parametrize("protocol", [4, 5])
def test_a_frozen_pickle_in_pieces_opens_and_is_inspected(protocol, tmp_path):
    path = FIXTURES / f"v2/pieces-protocol{protocol}.pkl"
    assert_same(pickle.loads(path.read_bytes()), make("plain", 100))
    assert inspect_path(path)["transitions"] == 80
    damaged = bytearray(path.read_bytes())
    damaged[damaged.index(b"replay-buffer") + 2500] ^= 1
    (tmp_path / "damaged").write_bytes(damaged)
    assert not inspect_path(tmp_path / "damaged")["whole"]
    with pytest.raises(DamagedDataError):
        pickle.loads(damaged)


def test_copies_and_rollouts_come_through_pieces(tiny_pieces):
    tiny_pieces()
    buffer = make("plain", 100)
    assert_same(copy.copy(buffer), buffer)
    assert_same(copy.deepcopy(buffer), buffer)
    rollout = CompressedRolloutBuffer(40, buffer.observation_space, ACTIONS, "cpu", n_envs=2)
    rollout.observations[:] = buffer.observations
    assert np.array_equal(pickle.loads(pickle.dumps(rollout)).observations, buffer.observations)


@pytest.mark.linux
def test_with_no_room_for_a_temporary_file_a_pickle_passes_through_memory(tiny_pieces):
    tiny_pieces()
    buffer = make("plain", 100)
    with file_size_limit(1000):
        data = pickle.dumps(buffer)
    assert_same(pickle.loads(data), buffer)
    data = pickle.dumps(buffer)
    with file_size_limit(2500):
        twin = pickle.loads(data)
    assert_same(twin, buffer)


@pytest.mark.parametrize("data", ["many small rows", "noise", "pictures"])
def test_saving_and_loading_hold_no_second_copy(data, tmp_path):
    """Python and NumPy report what they allocate. A buffer's own mappings are not among that."""
    rng = np.random.default_rng(0)
    block, rows, method = {
        "many small rows": lambda: (rng.integers(0, 2, (2**14, 1, 64), np.uint8), 2**19, "delta"),
        "noise": lambda: (rng.integers(0, 256, (500, 1, 2**14), np.uint8), 1500, "none"),
        "pictures": lambda: (
            scrolling(0, 300, (3, 40, 48)) ^ rng.integers(0, 8, (300, 1, 3, 40, 48), np.uint8),
            9000,
            "auto",
        ),
    }[data]()
    space = spaces.Box(0, 255, block.shape[2:], np.uint8)
    buffer = CompressedReplayBuffer(rows, space, ACTIONS, "cpu", compression_method=method)
    for lap, start in enumerate(range(0, rows, len(block))):
        buffer.observations.store.write_steps(start, *[block + np.uint8(lap)] * 2)
    buffer.full, path = True, tmp_path / "buffer"
    assert buffer.stats()["held_bytes"] > 25e6
    buffer.save(path)
    CompressedReplayBuffer.load(path)

    def pickled(protocol):
        with path.open("wb") as file:
            pickle.dump(buffer, file, protocol)

    def unpickle():
        with path.open("rb") as file:
            return pickle.load(file)

    works = [lambda: buffer.save(path), lambda: CompressedReplayBuffer.load(path, "cpu")]
    for protocol in (4, 5) if data == "noise" else ():
        works += [lambda protocol=protocol: pickled(protocol), unpickle]
    for work in works:
        tracemalloc.start()
        try:
            loaded = work()
            kept, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert peak - kept < 12e6
        if loaded:
            assert np.array_equal(loaded.observations[::97], buffer.observations[::97])


@pytest.mark.linux
def test_a_pickle_that_fits_neither_a_disk_nor_memory_is_refused(tiny_pieces, monkeypatch):
    tiny_pieces()
    buffer = make("plain", 100)
    data = pickle.dumps(buffer)
    monkeypatch.setattr(limits, "headroom", lambda: limits.Headroom(limits.RESERVE, "here"))
    for work in (lambda: pickle.dumps(buffer), lambda: pickle.loads(data)):
        with file_size_limit(1000), pytest.raises(MemoryError, match=r"TMPDIR.*buffer\.save"):
            work()


def test_a_writer_may_keep_what_pickle_hands_it(monkeypatch):
    monkeypatch.setattr(payloads, "MOST_PLAIN_BYTES", 0)
    buffer, kept = make("plain", 1200, rows=1200, compression_method="none"), []
    pickle.dump(buffer, SimpleNamespace(write=kept.append), 5)
    assert_same(pickle.loads(b"".join(kept)), buffer)


def test_pickling_and_n_step_sampling_do_not_wait_for_each_other_for_ever():
    class Seen(CompressedReplayBuffer):
        def to_torch(self, array, copy=True):
            return super().to_torch(array, copy)

    def sample():
        while not done.is_set():
            buffer.sample(4)

    def add_and_pickle():
        for _ in range(150):
            add([buffer], *np.ones((2, 1, 4), np.float32))
            buffer.__reduce_ex__(5)

    buffer, done = Seen(5000, spaces.Box(0, 1, (4,)), ACTIONS, "cpu", n_steps=3), Event()
    add([buffer], *np.ones((2, 1, 4), np.float32))
    sampler, saver = (Thread(target=work, daemon=True) for work in (sample, add_and_pickle))
    sampler.start()
    saver.start()
    saver.join(60)
    done.set()
    assert not saver.is_alive() and buffer.pos == 151
