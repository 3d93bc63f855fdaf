import subprocess
import sys

import pytest

from puffer_ext.trainer.upstream.library import stock
from tests.workflow.toys import ROOT

CHECK_SIDE_EFFECTS = """
import os, signal, sys, threading, warnings
def process_state():
    return list(warnings.filters), signal.getsignal(signal.SIGINT), sys.excepthook, os.listdir()
before = process_state()
thread = threading.Thread(target=__import__, args=["puffer_ext.trainer"])
thread.start()
thread.join()
assert "pufferlib.pufferl" in sys.modules
assert process_state() == before
"""


def python(*argv):
    return subprocess.run([sys.executable, *argv], capture_output=True, text=True, timeout=300)


def test_importing_is_silent_and_changes_nothing_even_from_a_thread():
    result = python("-c", CHECK_SIDE_EFFECTS)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise ModuleNotFoundError(name='pufferlib')", "PufferLib is not installed"),
        ("raise OSError('undefined symbol: _ZN3c10')", "undefined symbol: _ZN3c10"),
        ("import a_dependency", "No module named 'a_dependency'"),
        ("__version__ = 4.0", "From 4.0 on its trainer is native CUDA"),
    ],
)
def test_an_unusable_pufferlib_is_named_with_the_cure(source, cause, tmp_path, monkeypatch):
    (tmp_path / "pufferlib.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT}")
    result = python("-m", "puffer_ext.cli", "eval", "puffer_breakout")
    assert result.returncode == 2
    assert cause in result.stderr
    assert "puffer-ext setup" in result.stderr
    assert "Traceback" not in result.stderr


def test_the_cuda_advantage_kernel_is_used_only_where_it_was_built():
    kernels = stock.torch._C._dispatch_dump("pufferlib::compute_puff_advantage")
    assert "CPU:" in kernels
    assert ("CUDA:" in kernels) == stock.ADVANTAGE_CUDA
