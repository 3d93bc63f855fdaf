"""The recipes for recordings and episodes, run as a user would."""

import os
import re
import subprocess
import sys

import gymnasium
import numpy as np
import pytest

from puffer_ext import vector
from puffer_ext.files.vecenv import record
from tests.loops.recipes import EXAMPLES

pytestmark = pytest.mark.slow


def run(*arguments, **variables):
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    line = [sys.executable, *map(str, arguments)]
    done = subprocess.run(line, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return done.stdout


def recorded(folder, make_env, act, steps):
    vecenv = record(vector.make(make_env, num_envs=4), folder)
    obs, _ = vecenv.reset(seed=0)
    for _ in range(steps):
        obs = vecenv.step(act(obs))[0]
    vecenv.close()
    return folder


def test_behaviour_cloning_has_a_falling_loss(tmp_path):
    def balance(obs):
        return (obs[:, 2] + obs[:, 3] > 0).astype(np.int32)

    recorded(tmp_path, lambda: gymnasium.make("CartPole-v1"), balance, 2000)
    losses = [
        *map(float, re.findall(r"loss (\S+)", run(EXAMPLES / "behaviour_cloning.py", tmp_path)))
    ]
    assert (
        len(losses) == 5 and losses == sorted(losses, reverse=True) and losses[-1] < 0.7 * losses[0]
    )


def test_episodic_replay_in_workers():
    found = re.findall(
        r"takes (\d+) times less.*\(16, 8, 84, 84, 1\)", run(EXAMPLES / "episodic_replay.py")
    )
    assert len(found) == 5 and min(map(int, found)) > 10


def test_a_learner_gets_the_same_weights_from_far_fewer_bytes():
    torchrun = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    ours, dense = (
        re.search(r"(\d+) steps came as (\d+) bytes.*\n.* to (\S+)\.", output).groups()
        for flags in ([], ["--dense"])
        for output in [run(*torchrun, EXAMPLES / "actors_and_learner.py", "--rounds=2", *flags)]
    )
    assert (ours[0], ours[2]) == (dense[0], dense[2])
    assert 100 * int(ours[1]) < int(dense[1])
