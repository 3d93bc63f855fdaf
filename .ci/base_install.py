"""Check an install that has no extra and no PufferLib. Run by .ci/wheel."""

import importlib.util
import json
import os
import subprocess

import gymnasium
import numpy as np
from stable_baselines3 import DQN

import puffer_ext
from sb3_bridge import CompressedReplayBuffer

print(f"numpy {np.__version__}, gymnasium {gymnasium.__version__}, {puffer_ext.__file__}")
assert importlib.util.find_spec("pufferlib") is None
assert not os.access(os.path.dirname(puffer_ext.__file__), os.W_OK)

model = DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=CompressedReplayBuffer).learn(200)
assert model.replay_buffer.stats()["raw_bytes"] > 0

train = subprocess.run(["puffer-ext", "train", "puffer_breakout"], capture_output=True, text=True)
assert train.returncode == 2, train.stderr
assert "puffer-ext setup" in train.stderr and "Traceback" not in train.stderr, train.stderr

report = json.loads(subprocess.check_output(["puffer-ext", "probe", "CartPole-v1", "--json"]))
assert report["methods"] and all(method["exact"] for method in report["methods"])
