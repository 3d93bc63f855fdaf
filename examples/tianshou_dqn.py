"""DQN from Tianshou on Pong. It needs `pip install tianshou ale-py`.

Usage: python examples/tianshou_dqn.py [STEPS]
"""

import sys

import ale_py
import gymnasium
import numpy as np
import torch
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation
from tianshou.algorithm import DQN
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.env.atari.atari_network import DQNet
from tianshou.trainer import OffPolicyTrainerParams

import puffer_ext

gymnasium.register_envs(ale_py)
ENVS, SHAPE = 4, (4, 84, 84)


class CompressedVectorReplayBuffer(VectorReplayBuffer):
    def __init__(self, total_size, buffer_num):
        super().__init__(total_size, buffer_num)
        lead = buffer_num, self.maxsize // buffer_num  # each env has a block of rows
        pair = puffer_ext.zeros_pair(lead, SHAPE, np.uint8, time_axis=1, views=True)
        for key, blocks in zip(("obs", "obs_next"), pair, strict=True):
            vars(self._meta)[key] = blocks.reshape(-1, *SHAPE)  # `Batch` would convert it

    def hasnull(self):
        """Tianshou's own reads every observation, after each collection."""
        return bool(np.isnan(self.rew).any())


def make_game():
    return FrameStackObservation(AtariPreprocessing(gymnasium.make("PongNoFrameskip-v4")), 4)


steps = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000
np.random.seed(0)
torch.manual_seed(0)
envs = DummyVectorEnv([make_game] * ENVS)
envs.seed(0)
actions = envs.action_space[0]
actions.seed(0)
network = DQNet(*SHAPE, actions.n)
policy = DiscreteQLearningPolicy(model=network, action_space=actions, eps_training=0.3)
algorithm = DQN(
    policy=policy, optim=AdamOptimizerFactory(1e-4), n_step_return_horizon=3, target_update_freq=50
)
# was: buffer = VectorReplayBuffer(steps, ENVS)
buffer = CompressedVectorReplayBuffer(steps, ENVS)
settings = OffPolicyTrainerParams(
    training_collector=Collector(algorithm, envs, buffer, exploration_noise=True),
    max_epochs=1,
    epoch_num_steps=steps,
    collection_step_num_env_steps=200,
    update_step_num_gradient_steps_per_sample=0.02,
    batch_size=32,
)
algorithm.run_training(settings)
