"""What needs a process of its own: the real compiler, and the command for a GPU machine."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from benchmarks.gpu import __main__ as gpu
from benchmarks.gpu import training
from benchmarks.gpu.measure import Setup
from puffer_ext.device import decoder, launch
from tests.device.support import ROOT

pytestmark = pytest.mark.triton

TINY = ["--device=cpu", "--segments=6", "--minibatch=2", "--repeats=1", "--quick"]
WITH_FEW_PACKAGES = """
import runpy, sys
absent = "zstandard lz4 isal rich gymnasium pufferlib stable_baselines3"
sys.modules.update(dict.fromkeys(absent.split()))
from tests.device.interpreter import speed_up
speed_up()
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""


def python(*argv, **environment):
    done = subprocess.run(
        [sys.executable, *argv],
        env=os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"} | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("architectures", "widths"),
    [("75,120", [1707]), ("80", [68]), ("90", [936, 7056])],
)
def test_the_kernels_compile_to_one_binary_a_width(tmp_path, architectures, widths):
    output = python(
        *("-m", "tests.device.compile_kernels", architectures, *map(str, widths)),
        TRITON_INTERPRET="0",
        TRITON_CACHE_DIR=str(tmp_path),
    )
    binaries = {tuple(json.loads(line)) for line in output.splitlines()}
    assert sorted(binary[:3] for binary in binaries) == [
        (kernel, architecture, width)
        for kernel in sorted(launch._MODULES)
        for architecture in json.loads(f"[{architectures}]")
        for width in widths
    ]


@pytest.fixture
def small_file(captured):
    parts = {
        "ocean-breakout": captured["ocean-breakout"][:3],
        "atari-MsPacman": captured["atari-MsPacman"][:, :4],
    }
    np.savez("small.npz", **parts)
    return "small.npz"


def test_the_reads_run_with_only_torch_triton_numba_and_numpy(small_file):
    output = python("-c", WITH_FEW_PACKAGES, small_file, *TINY, "--only=reads")
    assert "| breakout |" in output and "encoding there, GB/s" in output
    assert output.startswith("Interpreter") and output.endswith("Every batch was exact.\n")


def test_the_benchmark_of_buffers(small_file, capsys):
    assert gpu.main([small_file, *TINY, "--only=buffers"]) == 0
    assert capsys.readouterr().out.count("| storage=device |") == 2


@pytest.mark.parametrize("job", ["PuffeRL breakout", "DQN, batch 32"])
def test_the_benchmark_of_training(job):
    rows = training.compare(job, Setup(torch.device("cpu"), 0, 0, 0, True), training.one_run)
    assert {row["weights"] for row in rows} == {"stock's"}


@pytest.mark.parametrize("right_batches", [0, decoder.CHECKED_BATCHES])
def test_the_benchmark_fails_on_a_wrong_decoder(small_file, monkeypatch, capsys, right_batches):
    decode_into, calls = decoder.decode_into, iter(range(100))

    def wrong(out, work):
        decode_into(out, work)
        out[0, 0] += next(calls) >= right_batches

    monkeypatch.setattr(decoder, "decode_into", wrong)
    assert gpu.main([small_file, *TINY, "--only=reads"]) == 1
    printed = capsys.readouterr()
    assert "differ" in printed.err and "exact" not in printed.out


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["missing.npz"], "--capture"),
        (["--repeats=0"], "at least 1"),
        (["--segments=4"], "more than --segments 4"),
        ([__file__, "--device=mps"], "no mps device"),
    ],
)
def test_the_benchmark_names_what_is_wrong(capsys, argv, message):
    with pytest.raises(SystemExit):
        gpu.main(argv)
    assert message in capsys.readouterr().err
