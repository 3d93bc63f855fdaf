"""The benchmark's quick mode, on real envs. Exactness and sizes are asserted, and never timings."""

import json
import os
import subprocess
import sys
from pathlib import Path


def test_quick_mode_is_exact_and_small(tmp_path):
    run = subprocess.run(
        [sys.executable, "-m", "benchmarks", "--quick", "--threads", "1", "--out", tmp_path],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "PUFFER_EXT_BENCH_DATA": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert run.returncode == 0, run.stderr
    tables = json.loads((tmp_path / "results.json").read_text())

    ocean = {row["env"]: row for row in tables["Ocean, random policy"]}
    assert ocean["breakout"]["memory"] > 18
    assert ocean["breakout"]["memory, resident"] > 12  # whole pages weigh on so small a store
    assert ocean["drone"]["memory"] >= 1 / 1.05

    replay = {row["buffer"]: row for row in tables["MsPacman replay"]}
    assert all(row["exact"] for row in replay.values())
    assert replay["stock SB3"]["bytes a transition"] > 56_000
    assert replay["puffer-ext"]["bytes a transition"] < 560

    assert all("missing" in row["memory"] for row in tables["Pixel envs"])
