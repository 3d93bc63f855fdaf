"""Memory follows what is stored, not the capacity or the number of laps."""

import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO

from sb3_bridge import with_compression
from tests.sb3.envs import Chase
from tests.sb3.support import add, assert_same_rows, replay_pair


@pytest.mark.slow
def test_a_million_atari_rows_under_a_cap_and_flat_resident_memory():
    result = subprocess.run(
        [sys.executable, str(Path(__file__).with_name("capped_memory.py"))],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    million, samples, laps = (int(growth) for growth in result.stdout.split())
    assert million < 50e6  # Stock would take 113 MB for these 2,000 rows alone.
    assert samples < 8e6
    assert laps < 8e6


@pytest.mark.parametrize(
    ("space", "rows"),
    [(spaces.Box(0, 255, (4, 42, 42), np.uint8), 300), (spaces.Box(-1, 1, (4,), np.float32), 3000)],
    ids=["noise frames", "cart pole"],
)
def test_what_does_not_compress_costs_at_most_five_percent_over_dense(space, rows):
    ours, stock = replay_pair(space, rows)
    rng = np.random.default_rng(0)
    for _ in range(2 * rows):
        pair = rng.uniform(space.low, space.high, (2, *space.shape)).astype(space.dtype)
        add((ours, stock), *pair)
    assert_same_rows(ours, stock)
    dense = stock.observations.nbytes + stock.next_observations.nbytes
    assert ours.stats()["peak_bytes"] <= 1.05 * dense
    assert ours.observations.stats() == ours.next_observations.stats() == ours.stats()


@pytest.mark.parametrize(
    ("algorithm", "policy", "size_argument"),
    [
        (DQN, "CnnPolicy", "buffer_size"),
        (DQN, "MultiInputPolicy", "buffer_size"),
        (PPO, "CnnPolicy", "n_steps"),
        (MaskablePPO, "MultiInputPolicy", "n_steps"),
        (RecurrentPPO, "CnnLstmPolicy", "n_steps"),
        (RecurrentPPO, "MultiInputLstmPolicy", "n_steps"),
    ],
)
def test_with_compression_never_allocates_the_stock_buffer(algorithm, policy, size_argument):
    def build(rows):
        env = Chase("dict" if "Multi" in policy else "image")
        small = {"lstm_hidden_size": 2} if "Lstm" in policy else {}
        return with_compression(algorithm)(
            policy, env, policy_kwargs=small, **{size_argument: rows}
        )

    rows = 2**17
    build(128)  # Tracing is slow, so what loads on first use is loaded before it.
    tracemalloc.start()  # NumPy reports every array to it, touched or not.
    try:
        build(rows)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < rows * 36 * 36 * 3 / 8
