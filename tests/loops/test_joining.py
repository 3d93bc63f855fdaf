"""`concatenate`, `new[:] = old` and views decode little, and our arrays pass for NumPy's."""

import pickle

import cv2
import numba
import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

import puffer_ext
from puffer_ext import compress, concatenate
from puffer_ext.errors import UsageError
from puffer_ext.store import HostStore
from puffer_ext.store.episodes import EpisodeStore
from tests.core.reference import assert_same, drifting

KINDS = pytest.mark.parametrize("make", [np.array, torch.tensor])


@pytest.fixture
def decoded(monkeypatch):
    """The bytes of each read."""
    sizes = []

    def counting(read):
        def counted(store, slots, *rest):
            sizes.append(np.size(slots) * store.row_type.size)
            return read(store, slots, *rest)

        return counted

    for kind in (HostStore, EpisodeStore):
        for name in ("read_stored", "read_run"):
            monkeypatch.setattr(kind, name, counting(getattr(kind, name)))
    return sizes


def plain(array):
    return array.clone().numpy() if isinstance(array, torch.Tensor) else np.array(array)


def ring_of(dense, axes=1, **options):
    ring = puffer_ext.zeros(dense.shape[:axes], dense.shape[axes:], dense.dtype, **options)
    ring[:] = dense
    return ring


@pytest.fixture(scope="module")
def steps():
    """13 MB, which is several pieces."""
    return np.tile(drifting(0, 100, (4, 4096), 0.005), (8, 1, 1))


@KINDS
def test_concatenate_joins_all_kinds_a_piece_at_a_time(make, steps, decoded):
    dense = make(steps)
    parts = [compress(dense[:1]), dense[:0], ring_of(dense, 2), dense[5:9], compress(dense)]
    decoded.clear()
    joined = concatenate(iter(parts))
    assert 0 < max(decoded) <= 1 << 22
    assert isinstance(joined, dense.__class__) and joined.stats()["ratio"] > 20
    assert_same(plain(joined), np.concatenate([*map(plain, parts)]))
    with pytest.raises(UsageError, match="cannot be changed"):
        joined[0] = 0


@KINDS
def test_concatenate_promotes_and_refuses_as_its_library_does(make):
    small, wide = make(drifting(0, 9, (70,), 0.1)), make(np.full((2, 70), 0.5, np.float32))
    stock = (np.concatenate if make is np.array else torch.cat)([small, wide])
    assert_same(plain(concatenate([compress(small), wide])), plain(stock))
    for bad in (
        [],
        {"a": small},
        [small, small[:, :3]],
        [np.ones(3), torch.ones(3)],
        [small[0, 0]],
    ):
        with pytest.raises(UsageError, match=r"list of one or more|Cannot join|no axis"):
            concatenate(bad)


def test_many_short_episodes_join_as_well_as_one_long_one(steps):
    joined = concatenate([compress(own) for own in np.split(steps[:200], 100)])
    assert joined.store.data == compress(steps[:200]).store.data


ASSIGNMENTS = [
    "new[:] = old",
    "new[1:] = old[:-1]",
    "new[:] = old[:, :1]",
    "new[:, 1:] = old[:, :3]",
    "new[np.arange(799, -1, -1)] = old",
    "new[:] = old; new[1:] = new[:-1]",
    "new[:] = old; new[:-9] = new[9:]",
    "np.copyto(new, old) if isinstance(new, np.ndarray) else new.copy_(old)",
]


@KINDS
@pytest.mark.parametrize("statement", ASSIGNMENTS)
def test_an_assignment_decodes_a_piece_at_a_time(make, statement, steps, decoded):
    expected, dense = np.zeros_like(steps), make(steps)
    exec(statement, {"new": expected, "old": steps, "np": np})
    new = puffer_ext.zeros((800, 4), 4096, dense.dtype, views=True)
    exec(statement, {"new": new, "old": ring_of(dense, 2, views=True), "np": np})
    assert 0 < max(decoded) <= 1 << 22
    assert_same(plain(new), expected)
    assert new.stats()["ratio"] > 10


@KINDS
def test_so_does_one_from_an_episode_or_with_time_second_or_a_cast(make, steps, decoded):
    by_env = make(steps.swapaxes(0, 1))
    wide = make(np.float32(0)).dtype
    for old, new in [
        (compress(make(steps)), puffer_ext.zeros((800, 4), 4096, by_env.dtype)),
        (ring_of(by_env, 2, time_axis=1), puffer_ext.zeros((4, 800), 4096, wide, time_axis=1)),
    ]:
        decoded.clear()
        new[:] = old
        assert 0 < max(decoded) <= 1 << 22
        assert np.array_equal(plain(new), plain(old)) and new.stats()["ratio"] > 10
    with pytest.raises((ValueError, RuntimeError)):
        new[:, 1:] = old
    assert np.array_equal(plain(new), plain(old))


@KINDS
def test_views_slice_without_decoding(make, decoded, tmp_path):
    dense = drifting(0, 50, (100,), 0.1)
    episode = compress({"obs": make(dense)}, views=True)["obs"]
    puffer_ext.save(tmp_path / "x", [episode])
    loaded = [puffer_ext.load(tmp_path / "x", mmap=mmap)[0] for mmap in (False, True)]
    for own in (
        episode,
        pickle.loads(pickle.dumps(episode)),
        concatenate([episode], views=True),
        *loaded,
    ):
        decoded.clear()
        view = own[10:40][::2]
        assert not decoded
        assert_same(plain(view[[3, 1]]), dense[10:40:2][[3, 1]])
        assert sum(decoded) == 200


def test_our_arrays_are_instances_and_compiled_code_is_not_misled():
    dense = drifting(0, 12, (10, 3), 0.1)
    for array in (compress(dense), ring_of(dense)):
        assert isinstance(array, np.ndarray) and not isinstance(array, np.ma.MaskedArray)
        assert_same(default_collate([array, array])[1].numpy(), dense)
        uses = [torch.from_numpy, memoryview, np.ndarray.copy, lambda own: cv2.flip(own, 0)]
        for use in [*uses, numba.njit(lambda own: own[0, 0, 0])]:
            with pytest.raises(
                (TypeError, cv2.error), match=r"ndarray|bytes-like|numpy array|unbox"
            ):
                use(array)


def test_setflags_takes_only_what_is_true():
    episode, ring = compress(np.ones((3, 2))), puffer_ext.zeros(3, 2, np.uint8)
    for array, is_writable in ((episode, False), (ring, True)):
        array.setflags(write=is_writable)
        assert array.flags.writeable is is_writable
        with pytest.raises(UsageError, match="setflags"):
            array.setflags(write=not is_writable)
