"""Other libraries learn the same weights from compressed arrays, in a smaller process."""

import os
import subprocess
import sys

import pytest
import torch

from tests.loops.recipes import EXAMPLES, twin_of

RUN = """
import runpy, sys, torch
from benchmarks.measure import process_bytes, resident_bytes
out, *sys.argv = sys.argv[1:]
found = runpy.run_path(sys.argv[0], run_name="__main__")
torch.save((found["network"].state_dict(), resident_bytes(), process_bytes("VmHWM")), out)
"""
IMAGE = 84 * 84
OWN_ENVIRONMENTS = "d3rlpy", "imitation"  # which `make recipes` makes


def outcome(python, script, argument, folder):
    """The weights, and the resident bytes at the end and at most."""
    line = python, "-c", RUN, folder / "outcome.pt", script, str(argument)
    environment = os.environ | {"PYTHONPATH": str(EXAMPLES.parent)}
    done = subprocess.run(
        line, cwd=folder, env=environment, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr
    assert "compressed observations" not in done.stderr.lower()
    return torch.load(folder / "outcome.pt")


@pytest.mark.linux
@pytest.mark.parametrize(
    ("name", "warm_up", "argument", "dense_bytes"),
    [
        ("rsl_rl_ppo.py", 1, 2, 512 * 16 * IMAGE * 4),
        ("skrl_dqn.py", 1000, 3000, 3000 * 2 * 4 * IMAGE * 4),
        ("tianshou_dqn.py", 2000, 6000, 6000 * 2 * 4 * IMAGE),
        ("d3rlpy_cql.py", 1, 40, 40 * 500 * 3 * IMAGE),
        ("imitation_bc.py", 1, 40, 3 * 40 * 500 * 3 * IMAGE),
    ],
)
def test_a_library(name, warm_up, argument, dense_bytes, tmp_path, capsys):
    python, library = sys.executable, name.partition("_")[0]
    if library in OWN_ENVIRONMENTS:
        python = EXAMPLES.parent / "build" / library / "bin/python"
    outcome(python, EXAMPLES / name, warm_up, tmp_path)  # a process that compiles kernels is larger
    ours, stock = (
        outcome(python, script, argument, tmp_path)
        for script in (EXAMPLES / name, twin_of(name, tmp_path))
    )
    with capsys.disabled():
        sizes = (
            f"{b / 1e6:,.0f} to {a / 1e6:,.0f} MB" for a, b in zip(ours[1:], stock[1:], strict=True)
        )
        print("\n{}: from {} at the end, and from {} at the peak".format(name, *sizes))
    assert ours[0]
    torch.testing.assert_close(ours[0], stock[0], rtol=0, atol=0)
    assert stock[1] - ours[1] > 0.6 * dense_bytes
