"""The files in examples/ run, briefly, and do what they say."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from stable_baselines3 import DQN, PPO

from sb3_bridge import CompressedReplayBuffer, CompressedRolloutBuffer

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"

# Eight workers that each import torch would take a minute. Their fork server imports it once.
WITH_PRELOADED_WORKERS = """
import multiprocessing, runpy, sys
multiprocessing.set_forkserver_preload(["sb3_bridge.training_utils.atari"])
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture
def run(monkeypatch, capsys):
    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run_example


def ratio(name, output):
    return float(re.search(rf"{name}:.* ratio ([\d.]+)", output)[1])


def test_custom_env(run):
    output = run("sb3_custom_env.py", "400")
    assert ratio("DQN", output) > 5
    assert ratio("PPO", output) > 5


def test_checkpoints(run):
    # The checkpoint is taken before the last step of each of the two envs is stored.
    assert "148 transitions after 150 steps" in run("sb3_checkpoints.py", "120")


def test_her(run):
    assert re.search(r"buffer/.*held_bytes.*success_rate", run("sb3_her.py", "200"), re.DOTALL)


def test_atari_dqn(run):
    assert ratio("dqn", run("sb3_atari.py", "dqn", "100")) > 5
    assert type(DQN.load("dqn_mspacman").replay_buffer) is CompressedReplayBuffer


def test_atari_ppo_with_eight_workers():
    command = [
        sys.executable,
        "-c",
        WITH_PRELOADED_WORKERS,
        EXAMPLES / "sb3_atari.py",
        "ppo",
        "128",
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr
    assert "Eval num_timesteps=128" in result.stdout
    assert ratio("ppo", result.stdout) > 2
    assert type(PPO.load("ppo_mspacman").rollout_buffer) is CompressedRolloutBuffer
