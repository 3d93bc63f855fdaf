"""Minari can leave out JPEG only since 0.5.4, which needs NumPy 2, as PufferLib cannot."""

import os
import subprocess
import sys

import numpy as np
from gymnasium import spaces

import puffer_ext
from puffer_ext.files import Recording
from puffer_ext.files.vecenv import record
from tests.core.reference import assert_same, scrolling
from tests.files.support import Counter, step_counter
from tests.loops.recipes import EXAMPLES


class Camera(Counter):
    single_observation_space = spaces.Box(0, 255, (40, 40, 3), np.uint8)
    views = np.moveaxis(scrolling(0, 41, (3, 40, 40), envs=3), 2, -1)

    def recv(self):
        return self.views[self.clock], *super().recv()[1:]


def test_images_come_back_bit_for_bit(tmp_path):
    vecenv = record(Camera(), tmp_path / "steps")
    vecenv.reset()
    step_counter(vecenv, 40)
    vecenv.close()
    arguments = tmp_path / "steps", "camera-v0", tmp_path / "arrays"
    subprocess.run(
        [sys.executable, EXAMPLES / "minari_round_trip.py", *arguments],
        env=os.environ | {"MINARI_DATASETS_PATH": str(tmp_path / "minari")},
        check=True,
        timeout=300,
    )
    arrays, episodes = puffer_ext.load(arguments[2]), [*Recording(arguments[0]).episodes()]
    assert len(episodes) == 18 and len(arrays) == 5 * 18
    for number, episode in enumerate(episodes):
        seen = Camera.views[episode.steps[0] : episode.steps[-1] + 2, episode.agents[0]]
        assert_same(np.asarray(arrays[f"{number}/observations"]), seen)
        assert np.array_equal(arrays[f"{number}/rewards"], episode.steps + 1)
        assert arrays[f"{number}/terminations"][-1] != arrays[f"{number}/truncations"][-1]
