"""What needs a process of its own: the real compiler, and the command for a GPU machine."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from benchmarks import gpu
from puffer_ext.device import decoder
from tests.device.support import ROOT

pytestmark = pytest.mark.triton

TINY = ["--device=cpu", "--segments=6", "--minibatch=2", "--repeats=1"]
WITH_FOUR_PACKAGES = """
import runpy, sys
absent = "zstandard lz4 isal psutil xxhash rich tqdm gymnasium pufferlib stable_baselines3"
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


def test_the_kernels_compile_for_sm_80_and_sm_90_to_one_binary_a_width(tmp_path):
    widths = [68, 1707, 40_000]
    output = python(
        "-m",
        "tests.device.compile_kernels",
        *map(str, widths),
        TRITON_INTERPRET="0",
        TRITON_CACHE_DIR=str(tmp_path),
    )
    binaries = {tuple(json.loads(line)) for line in output.splitlines()}
    assert sorted(binary[:3] for binary in binaries) == [
        (kernel, architecture, width)
        for kernel in ("decode_blocks", "index_records")
        for architecture in (80, 90)
        for width in widths
    ]


@pytest.fixture
def small_file(captured):
    parts = {
        "ocean-breakout": captured["ocean-breakout"][:3],
        "atari-Pong": captured["atari-Pong"][:, :4],
    }
    np.savez("small.npz", **parts)
    return "small.npz"


def test_the_benchmark_runs_with_only_torch_triton_numba_and_numpy(small_file):
    lines = python("-c", WITH_FOUR_PACKAGES, small_file, *TINY).splitlines()
    assert lines[1].startswith("ocean-breakout: exact") and "offload GB/s" in lines[1]
    assert lines[2].startswith("atari-Pong: exact")
    assert [line.split(":")[0] for line in lines[3:]] == list(gpu.TARGETS)
    assert all(line.endswith("not judged") for line in lines[3:])


@pytest.mark.parametrize("right_batches", [0, decoder.CHECKED_BATCHES])
def test_the_benchmark_fails_on_a_wrong_decoder(small_file, monkeypatch, capsys, right_batches):
    decode_into, calls = decoder.decode_into, iter(range(100))

    def wrong(out, work):
        decode_into(out, work)
        out[0, 0] += next(calls) >= right_batches

    monkeypatch.setattr(decoder, "decode_into", wrong)
    assert gpu.main([small_file, *TINY]) == 1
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
