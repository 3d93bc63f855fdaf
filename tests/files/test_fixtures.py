"""Files that any release wrote must open for ever."""

import pickle

import numpy as np
import pytest
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer

from puffer_ext.arrays.ndarray import column_of
from puffer_ext.engines.chunks.writer import CHUNK_BYTES
from puffer_ext.files import Recording
from puffer_ext.store import HostStore
from sb3_bridge import with_compression
from tests.core import reference
from tests.core.reference import drifting, state_of
from tests.files.make_fixtures import (
    FIXTURES,
    STEPS,
    Weighted,
    changing,
    narrow_forms,
    pictures,
    read_rollout,
)
from tests.files.support import (
    KINDS,
    STOCK_KINDS,
    GoalRewards,
    assert_counter_rows,
    assert_same,
    feed,
    joined,
    load,
    make,
    read_contents,
)

SINCE_V2 = pytest.mark.parametrize("folder", [FIXTURES / "v2", FIXTURES / "v3"], ids=["v2", "v3"])


@pytest.fixture(params=["v1", "v2", "v3"])
def frozen(request):
    return FIXTURES / request.param


def assert_goes_on(buffer, kind):
    twin = make(kind, STEPS, stock=kind in STOCK_KINDS)
    assert_same(buffer, twin)
    assert_same(feed(buffer, STEPS, STEPS + 30), feed(twin, STEPS, STEPS + 30))


@pytest.mark.parametrize("kind", KINDS)
def test_a_buffer(frozen, kind):
    assert_goes_on(load(frozen / f"{kind}.safetensors"), kind)


def test_a_pickle(frozen):
    buffer = pickle.loads((frozen / "her.pkl").read_bytes())
    buffer.set_env(GoalRewards())
    assert_goes_on(buffer, "her")


def test_a_recording(frozen):
    rows = joined(Recording(frozen / "recording").batches())
    assert rows.ranks.tolist() == [0] * 57 + [1] * 57
    assert rows.steps.tolist() == [step for step in range(20) if step != 11] * 6
    assert_counter_rows(rows)


@SINCE_V2
def test_a_store_of_several_parts(folder):
    path = folder / "changing.safetensors"
    parts = read_contents(path).meta["observations"][0]["parts"]
    assert [part.get("stack") for part in parts][-2:] == [[1, 1], None]
    assert_same(load(path), changing(ReplayBuffer))


@SINCE_V2
def test_pools_with_every_kind_of_frame(folder):
    used = set()
    for method in ("auto", "zstd1"):
        path = folder / f"pictures-{method}.safetensors"
        assert_same(load(path), pictures(ReplayBuffer))
        _, meta, arrays = read_contents(path)
        (part,) = meta["observations"][0]["parts"]
        used |= {part["codecs"][codec] for codec in arrays["observations.0/0/frames"][1:, 0]}
    assert used == {"raw", "pixels", "alias", "pixels+zstd1", "raw+zstd1", "interleaved+zstd1"}


@SINCE_V2
def test_a_pickle_of_a_users_class(folder):
    buffer = pickle.loads((folder / "subclass.pkl").read_bytes())
    assert isinstance(buffer, Weighted)
    assert (buffer.alpha, buffer.options["compression_method"]) == (0.9, "delta")
    assert_same(feed(buffer, 25, 30), feed(Weighted(0.9), 0, 30))


@SINCE_V2
def test_a_pickle_of_a_rollout_that_has_been_read(folder):
    buffer = pickle.loads((folder / "rollout.pkl").read_bytes())
    assert np.array_equal(buffer.observations, read_rollout(RolloutBuffer).observations)
    assert len(next(buffer.get()).observations) == 12


@SINCE_V2
def test_a_pickle_of_a_wrapped_algorithm(folder):
    wrapped = pickle.loads((folder / "algorithm.pkl").read_bytes())
    assert wrapped is with_compression(DQN, compression_method="zstd1")


def test_every_narrowing():
    arrays = pickle.loads((FIXTURES / "v3/narrowed.pkl").read_bytes())
    expected = narrow_forms(lambda lead, shape, dtype: np.zeros(lead + shape, dtype))
    assert arrays.keys() == expected.keys()
    for name, array in arrays.items():
        reference.assert_same(np.asarray(array), expected[name])
        meta = state_of(array.store)[0]
        used = [own["name"] for own in meta["narrowings"]] + [p["layout"] for p in meta["parts"]]
        assert name.partition(",")[0] in used


def test_what_was_written_under_other_tuning_loads():
    """A release with longer groups would write this: the limits are the format's, not ours."""
    store = HostStore(250, 1, (64,), np.uint8, "delta")
    series = drifting(0, 250, (64,), 0.3)
    store.write_steps(0, series[:, None])
    meta, arrays = state_of(store)
    chunk = np.frombuffer(reference.chunk(series), np.uint8)
    raw, tail = (meta["parts"][0]["codecs"].index(name) for name in ("raw", "delta-tail"))
    arrays["0/chunks"] = np.int32([[0] * 5, [tail, 250, 0, 2, len(chunk)], [raw, 1, 0, 0, 64]])
    arrays["0/bytes"] = np.concatenate([chunk, series[-1], np.zeros(64, np.uint8)])
    arrays["0/slots"] = np.uint16([[1, 0, place + 256] for place in range(250)])
    assert len(chunk) > CHUNK_BYTES
    assert np.array_equal(column_of(HostStore.from_state(meta, arrays), 0)[:, 0], series)
