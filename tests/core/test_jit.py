"""Compiling and loading kernels, in new processes."""

import os
import subprocess
import sys

import numba
import pytest
from numba.core import caching

from puffer_ext.codec.runtime import jit
from puffer_ext.errors import UsageError
from tests.limits import file_size_limit

WRITE_A_STEP = """
import sys, time, numpy as np
from puffer_ext.store import SegmentStore
store = SegmentStore(4, 8, (100,), "u1", "none")
began = time.perf_counter()
store.write(store.batch(0)[0:4], 7)
share = store.stats()["codec_seconds"] / (time.perf_counter() - began)
print(store.read(np.array(0))[0], "numba.np.linalg" in sys.modules, share)
"""


@pytest.mark.slow
def test_compiling_is_announced_and_not_counted_and_loading_needs_no_compiler(tmp_path):
    env = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    first, second = (
        subprocess.run(
            [sys.executable, "-c", WRITE_A_STEP], env=env, capture_output=True, text=True
        )
        for _ in range(2)
    )
    assert "compiling kernels" in first.stderr
    assert first.stdout.split()[:2] == ["7", "True"]
    assert 0 < float(first.stdout.split()[2]) < 0.5
    assert (second.stdout.split()[:2], second.stderr) == (["7", "False"], "")


@pytest.mark.parametrize("fault", ["*.nbi", "*.nbc", "full disk"])
@pytest.mark.linux
def test_a_broken_cache_costs_only_a_compilation(fault, tmp_path, monkeypatch):
    def compiled():
        kernel = jit.Kernel(doubled, (jit.INT,))
        assert kernel(21) == 42
        return not kernel._compiled.stats.cache_hits

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    if fault == "full disk":
        with file_size_limit(100):
            assert compiled()
    else:
        assert compiled()
        (path,) = tmp_path.rglob(fault)
        path.write_bytes(b"")
    assert compiled() and not compiled()


@pytest.mark.parametrize("change", ["renamed", "no private loader"])
def test_a_numba_with_another_private_cache_still_caches(change, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    if change == "renamed":
        monkeypatch.delattr(caching, "FunctionCache")
    else:
        monkeypatch.setattr(caching.Cache, "load_overload", caching.Cache._load_overload)
        monkeypatch.delattr(caching.Cache, "_load_overload")
    kernels = [jit.Kernel(doubled, (jit.INT,)) for _ in range(2)]
    assert [kernel(21) for kernel in kernels] == [42, 42]
    assert [bool(kernel._compiled.stats.cache_hits) for kernel in kernels] == [False, True]


def test_an_llvm_that_would_abort_takes_the_portable_path(monkeypatch):
    monkeypatch.setattr(jit.binding, "llvm_version_info", (15, 0, 7))
    monkeypatch.setattr(jit.binding, "get_host_cpu_features", lambda: {"avx512vbmi2": True})
    monkeypatch.setenv("PUFFER_EXT_SIMD", "auto")
    assert not jit._wants_wide_path()
    monkeypatch.setenv("PUFFER_EXT_SIMD", "wide")
    with pytest.raises(UsageError, match=r"numba 0\.62"):
        jit._wants_wide_path()


def doubled(number):
    return 2 * number
