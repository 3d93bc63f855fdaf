"""DQN from skrl on Pong. It needs `pip install skrl ale-py`.

Usage: python examples/skrl_dqn.py [STEPS]
"""

import sys

import ale_py
import gymnasium
import torch
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation
from skrl.agents.torch.dqn import DQN
from skrl.envs.wrappers.torch import wrap_env
from skrl.memories.torch import RandomMemory
from skrl.models.torch import DeterministicMixin, Model
from skrl.trainers.torch import SequentialTrainer
from skrl.utils import set_seed
from torch import nn

import puffer_ext

gymnasium.register_envs(ale_py)
SHAPE = 4, 84, 84


def compress(memory):
    """Before the agent starts, which then finds these tensors and makes none of its own."""
    lead = memory.memory_size, memory.num_envs
    pair = puffer_ext.zeros_pair(lead, SHAPE, torch.float32, device=memory.device)
    for name, images in zip(("observations", "next_observations"), pair, strict=True):
        memory.tensors[name] = images.flatten(2)
        memory.tensors_view[name] = images.flatten(2).flatten(0, 1)


class QNetwork(DeterministicMixin, Model):
    def __init__(self, **spaces):
        Model.__init__(self, **spaces)
        DeterministicMixin.__init__(self)
        convolutions = nn.Conv2d(4, 8, 8, 4), nn.ReLU(), nn.Conv2d(8, 16, 4, 2), nn.ReLU()
        self.layers = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(1296, self.num_actions))

    def compute(self, inputs, role=""):
        return self.layers(inputs["observations"].view(-1, *SHAPE) / 255), {}


steps = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000
set_seed(0)
game = FrameStackObservation(AtariPreprocessing(gymnasium.make("PongNoFrameskip-v4")), 4)
env = wrap_env(game)
spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
network = QNetwork(**spaces, device=env.device)
models = {"q_network": network, "target_q_network": QNetwork(**spaces, device=env.device)}
memory = RandomMemory(memory_size=steps, num_envs=env.num_envs, device=env.device)
# was: pass
compress(memory)
settings = {
    "learning_starts": 100,
    "update_interval": 8,
    "exploration_scheduler": lambda step, steps: max(0.1, 1 - step / steps),
    "experiment": {"write_interval": 0, "checkpoint_interval": 0},
}
agent = DQN(models=models, memory=memory, cfg=settings, device=env.device, **spaces)
SequentialTrainer(env=env, agents=agent, cfg={"timesteps": steps, "headless": True}).train()
