"""What other systems do differently, simulated here."""

import mmap
import sys
import warnings
from functools import wraps

import numpy as np
import pytest
import torch
from gymnasium import spaces

from puffer_ext.device import decoder, launch
from puffer_ext.memory import mappings, region
from sb3_bridge import CompressedReplayBuffer
from tests.sb3.support import (
    IMAGE,
    Drift,
    assert_same_rows,
    assert_same_samples,
    play,
    replay_pair,
)

PICTURE = spaces.Box(0, 255, (3, 32, 32), np.uint8)


def lives_as_stock(space, method, path):
    ours, stock = replay_pair(space, 150, 2, method)
    drift = Drift(space, 2)
    play((ours, stock), drift, 200)
    assert_same_samples(ours, stock)
    ours.save(path)
    loaded = CompressedReplayBuffer.load(path, "cpu")
    play((loaded, stock), drift, 20)
    assert_same_rows(loaded, stock)


def with_int32(function, dtype_place):
    @wraps(function)
    def narrowed(*args, **kwargs):
        result = function(*args, **kwargs)
        told = len(args) > dtype_place or "dtype" in kwargs
        wide_input = any(getattr(arg, "dtype", None) == np.int64 and np.ndim(arg) for arg in args)
        if told or wide_input or getattr(result, "dtype", None) != np.int64:
            return result
        is_ours = sys._getframe(1).f_globals["__name__"].startswith(("puffer_ext", "s"))
        return result.astype(np.int32) if is_ours else result

    return narrowed


@pytest.mark.parametrize("space", [IMAGE, PICTURE], ids=["stack", "picture"])
def test_numpy_whose_default_integer_has_32_bits(space, method, monkeypatch, tmp_path):
    lives_as_stock(space, method, tmp_path / "first")  # numba compiles with the real functions
    for name, dtype_place in {"arange": 3, "array": 1, "full": 2, "cumsum": 2}.items():
        monkeypatch.setattr(np, name, with_int32(getattr(np, name), dtype_place))
    monkeypatch.setattr(np.random, "randint", with_int32(np.random.randint, 3))
    lives_as_stock(space, method, tmp_path / "second")


def test_a_system_that_cannot_resize_a_mapping_or_give_pages_back(method, monkeypatch, tmp_path):
    class Fixed(mmap.mmap):
        def resize(self, size):
            self.close()  # as Windows does when it fails
            raise OSError("The paging file is too small")

    monkeypatch.setattr(mmap, "mmap", Fixed)
    monkeypatch.delattr(mmap, "MADV_DONTNEED", raising=False)
    monkeypatch.setattr(mappings, "sys", type("sys", (), {"platform": "win32"}))
    lives_as_stock(PICTURE, method, tmp_path / "buffer")


def test_growth_that_fails_there_keeps_the_array(monkeypatch):
    monkeypatch.setattr(mappings, "sys", type("sys", (), {"platform": "win32"}))
    held = region.Region(np.uint8)
    held.reserve(100)
    held.array[:100] = range(100)

    def refuse(*args):
        raise OSError("The paging file is too small")

    monkeypatch.setattr(mmap, "mmap", refuse)
    with pytest.raises(MemoryError):
        held.reserve(10**6)
    assert held.array[:100].tolist() == [*range(100)]


def test_cuda_where_triton_has_no_build_decodes_on_the_host_quietly(monkeypatch):
    monkeypatch.setattr(launch, "sys", type("sys", (), {"platform": "win32"}))
    monkeypatch.setattr(launch, "find_spec", lambda name: None)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert decoder.decoder_for("auto", torch.device("cuda")) is None
