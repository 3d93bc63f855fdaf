"""PPO from rsl_rl on Pong's pixels. It needs `pip install rsl-rl-lib ale-py`.

Usage: python examples/rsl_rl_ppo.py [ITERATIONS]
"""

import sys

import ale_py
import gymnasium
import torch
from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from stable_baselines3.common.env_util import make_atari_env
from tensordict import TensorDict

import puffer_ext

gymnasium.register_envs(ale_py)


def compress(storage):
    for key, dense in list(storage.observations.items()):
        lead, shape = dense.shape[:2], dense.shape[2:]
        storage.observations[key] = puffer_ext.zeros(lead, shape, dense.dtype, device=dense.device)


class Camera(VecEnv):
    """It gives images from 0 to 1, and plays the action that has the largest number."""

    num_envs, num_actions, max_episode_length, device, cfg = 16, 6, 27_000, "cpu", None

    def __init__(self):
        self.games = make_atari_env("PongNoFrameskip-v4", self.num_envs, seed=0)
        self.frames = self.games.reset()

    def get_observations(self):
        images = torch.from_numpy(self.frames).permute(0, 3, 1, 2) / 255
        return TensorDict({"camera": images}, [self.num_envs])

    def step(self, actions):
        self.frames, rewards, dones, _ = self.games.step(actions.argmax(1).numpy())
        return self.get_observations(), torch.from_numpy(rewards), torch.from_numpy(dones), {}


torch.manual_seed(0)
layers = {"output_channels": [8, 16], "kernel_size": [8, 4], "stride": [4, 2]}
model = {"class_name": "CNNModel", "hidden_dims": [64], "cnn_cfg": layers}
settings = {
    "num_steps_per_env": 512,
    "obs_groups": {"actor": ["camera"], "critic": ["camera"]},
    "algorithm": {"class_name": "PPO", "num_learning_epochs": 2, "num_mini_batches": 32},
    "actor": model | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
    "critic": model,
}
runner = OnPolicyRunner(Camera(), settings)
# was: pass
compress(runner.alg.storage)
runner.learn(int(sys.argv[1]) if len(sys.argv) > 1 else 20)
network = runner.alg.actor
