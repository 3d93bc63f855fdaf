"""Compiling and loading kernels, in new processes."""

import errno
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numba
import numpy as np
import pytest

import puffer_ext
from puffer_ext.cli.main import main
from puffer_ext.codec.narrowing.casts import casts_for
from puffer_ext.codec.runtime import caching, jit
from puffer_ext.errors import UsageError
from tests.limits import file_size_limit
from tests.project.repository import ROOT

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


def is_compiled_anew():
    kernel = jit.Kernel(doubled, (jit.INT,))
    assert kernel(21) == 42
    return not kernel._compiled.stats.cache_hits


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("fault", ["emptied", "zeros inside", "full disk"])
@pytest.mark.linux
def test_a_broken_cache_costs_only_a_compilation(fault, cache):
    if fault == "full disk":
        with file_size_limit(100):
            assert is_compiled_anew()
    else:
        assert is_compiled_anew()
        (path,) = cache.rglob("*.nbc")
        data = path.read_bytes()
        path.write_bytes(b"" if fault == "emptied" else data[:200] + bytes(4096) + data[4296:])
    assert is_compiled_anew() and not is_compiled_anew()


def test_a_numba_that_asks_more_of_a_cache_still_compiles(cache, monkeypatch):
    monkeypatch.delattr(caching.KernelFile, "load_overload")
    assert is_compiled_anew()


def test_a_read_only_cache_is_used(cache, monkeypatch):
    assert is_compiled_anew()
    monkeypatch.setattr(caching, "is_writable", lambda folder: False)
    assert not is_compiled_anew()


@pytest.mark.linux
def test_a_file_system_with_no_locks_still_caches(cache, monkeypatch):
    monkeypatch.setattr("fcntl.lockf", Mock(side_effect=OSError(errno.ENOSYS, "no locks")))
    assert is_compiled_anew() and not is_compiled_anew()


def run_at_once(count, script, **variables):
    started = [
        subprocess.Popen(
            [sys.executable, "-c", script],
            env=os.environ | {name: str(value) for name, value in variables.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for _ in range(count)
    ]
    outputs = [process.communicate(timeout=300) for process in started]
    assert [process.returncode for process in started] == [0] * count, outputs
    return outputs


TO_PLANES = """
import numpy as np
from puffer_ext.codec import planes
assert planes.to_planes(np.arange(6, dtype="u1"), planes.Interleaving(2, 3))[1] == 3
print(len(planes._to_planes._compiled.stats.cache_misses))
"""


@pytest.mark.slow
@pytest.mark.linux
def test_eight_processes_on_one_cache_compile_a_kernel_once(tmp_path):
    outputs = run_at_once(8, TO_PLANES, NUMBA_CACHE_DIR=tmp_path)
    assert sum(int(printed) for printed, _ in outputs) == 1


@pytest.mark.slow
def test_a_cache_from_another_cpu_is_passed_over_and_kept(tmp_path):
    other = {"NUMBA_CPU_NAME": "generic"}
    for cpu, compiles in [(other, True), ({}, True), (other, False), ({}, False)]:
        ((printed, said),) = run_at_once(1, TO_PLANES, NUMBA_CACHE_DIR=tmp_path, **cpu)
        assert int(printed) == ("compiling kernels for this CPU" in said) == compiles


FIRST_RUN = """
import numpy as np, psutil, puffer_ext
from puffer_ext.codec.runtime.jit import Kernel
from puffer_ext.engines import compiling
from tests.core.reference import scrolling
compiling.helper_count = lambda: 2
obs = puffer_ext.zeros((300, 1), (3, 40, 40), np.uint8)
for step, batch in enumerate(frames := scrolling(0, 300, (3, 40, 40))):
    obs[step] = batch
assert np.array_equal(obs[[5, 200]], frames[[5, 200]]) and not psutil.Process().children()
used = [kernel._compiled for kernel in Kernel.by_name.values() if kernel._compiled]
assert len(used) > 6 and not any(own.stats.cache_misses for own in used)
"""


@pytest.mark.slow
def test_first_runs_on_images_pause_once_and_leave_no_helper(tmp_path):
    for _, said in run_at_once(2, FIRST_RUN, NUMBA_CACHE_DIR=tmp_path, PYTHONPATH=ROOT):
        assert said.count("compiling kernels") == 1 and "store and sample" in said


@pytest.mark.slow
def test_the_command_compiles_every_kernel_in_the_source(capsys):
    assert main(["compile"]) == main(["compile"]) == 0
    assert "kernels are compiled for this CPU" in capsys.readouterr().out.splitlines()[-1]
    listing = "from puffer_ext.engines.compiling import *; print(*(k.name for k in every_kernel()))"
    names = run_at_once(1, listing)[0][0].split()
    assert all(jit.Kernel.by_name[name].is_cached for name in names)
    for path in Path(puffer_ext.__file__).parent.rglob("*.py"):
        if re.search(r"^@kernel\(|[ =]Kernel\(_", path.read_text(), re.MULTILINE):
            assert any(f"{path.parent.name}.{path.stem}." in name for name in names), path
    for dtype in np.typecodes["All"]:
        for cast in casts_for(np.dtype(dtype)).values():
            assert {cast._narrow_kernel.name, cast._widen_kernel.name} <= {*names}


FORK_DURING = """
import os, sys, threading, time
import puffer_ext

class Slow:
    def find_spec(self, name, *_):
        if name == sys.argv[1]:
            inside.set()
            time.sleep(1)

def use():
    obs = puffer_ext.zeros((5000, 1), 9000, "u1")
    obs[:2000] = 3
    assert puffer_ext.compress(obs[:2000])[7].min() == 3

inside = threading.Event()
if sys.argv[1] == "a kernel":
    from puffer_ext.codec.runtime.caching import KernelFile
    load = KernelFile.load_overload
    KernelFile.load_overload = lambda *args: Slow().find_spec("a kernel") or load(*args)
sys.meta_path.insert(0, Slow())
threading.Thread(target=use).start()
assert inside.wait(60)
sys.argv[1] = ""
if not (child := os.fork()):
    __import__("signal").alarm(120)
    use()
    os._exit(0)
sys.exit(os.waitpid(child, 0)[1] != 0)
"""


@pytest.mark.slow
@pytest.mark.linux
@pytest.mark.parametrize(
    "during", ["a kernel", "numba.core.types", "psutil._common", "zstandard.backend_c"]
)
def test_a_child_that_is_forked_during_another_threads_first_use_works(during):
    subprocess.run([sys.executable, "-c", FORK_DURING, during], check=True, timeout=300)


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
