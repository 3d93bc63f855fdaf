"""The recipes whose libraries are too large for CI. `make recipes` installs them and runs this."""

import subprocess
import sys

import jax
import numpy as np
import torch
from stable_baselines3.common.save_util import load_from_pkl, load_from_zip_file

from tests.loops.recipes import EXAMPLES, run_both, twin_of


def test_sbx(tmp_path):
    ours, stock = (found["model"] for found in run_both("sbx_sac.py", tmp_path, 400))
    weights = [jax.tree.leaves(model.policy.actor_state.params) for model in (ours, stock)]
    assert weights[0] and all(map(np.array_equal, *weights))
    assert ours.replay_buffer.stats()["ratio"] > 1.3


def zoo_life(script, folder):
    """Train, continue and enjoy. Return the last weights and buffer, and the scores enjoyed."""

    def zoo(command, *arguments):
        common = "--algo", "dqn", "--env", "PongNoFrameskip-v4", "--seed", "0", "-f", folder
        line = [sys.executable, script, command, *common, *arguments]
        done = subprocess.run(line, cwd=folder.parent, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return done.stdout

    train = "train", "-n", "200", "--eval-freq", "-1", "--save-replay-buffer"
    settings = "--hyperparams", "buffer_size:1000", "learning_starts:100"
    first, second = (folder / f"dqn/PongNoFrameskip-v4_{run}" for run in (1, 2))
    zoo(*train, *settings)
    zoo(*train, *settings, "--trained-agent", first / "PongNoFrameskip-v4.zip")
    output = zoo("enjoy", "--no-render", "-n", "1500")
    weights = load_from_zip_file(second / "PongNoFrameskip-v4.zip")[1]["policy"]
    scores = [line for line in output.splitlines() if line.startswith("Atari Episode")]
    return weights, load_from_pkl(second / "replay_buffer.pkl"), scores


def test_rl_zoo(tmp_path):
    weights, buffer, scores = zoo_life(EXAMPLES / "zoo.py", tmp_path / "ours")
    stock = zoo_life(twin_of("zoo.py", tmp_path), tmp_path / "stock")
    torch.testing.assert_close(weights, stock[0], rtol=0, atol=0)
    assert buffer.size() == stock[1].size() == 400 and buffer.stats()["ratio"] > 20
    assert scores and scores == stock[2]
