"""imitation's behaviour cloning on compressed episodes. Run it with the number of episodes.

Given trajectories, imitation would join them with `np.concatenate`, which decodes them all. So this
joins them itself, and hands it transitions.
"""

import sys

import numpy as np
import torch
from gymnasium import spaces
from imitation.algorithms.bc import BC
from imitation.data.types import Trajectory, Transitions
from stable_baselines3.common.policies import ActorCriticCnnPolicy

import puffer_ext

STEPS, SIDE = 500, 84
# was: compress, concatenate = np.asarray, np.concatenate
compress, concatenate = lambda obs: puffer_ext.compress(obs, views=True), puffer_ext.concatenate


def collect(random):
    """The expert steers a dot to the middle. Put your own episodes here."""
    places = np.cumsum(random.integers(-2, 3, STEPS + 1)) % SIDE
    obs = np.full((STEPS + 1, 3, SIDE, SIDE), 40, np.uint8)
    obs[np.arange(STEPS + 1), :, 40:44, places] = 255
    return Trajectory(compress(obs), (places[:-1] < SIDE // 2).astype(np.int64), None, True)


torch.manual_seed(0)
random = np.random.default_rng(0)
episodes = [collect(random) for _ in range(int(sys.argv[1]) if len(sys.argv) > 1 else 40)]
transitions = Transitions(
    obs=concatenate([episode.obs[:-1] for episode in episodes]),
    next_obs=concatenate([episode.obs[1:] for episode in episodes]),
    acts=np.concatenate([episode.acts for episode in episodes]),
    dones=np.tile(np.arange(STEPS) == STEPS - 1, len(episodes)),
    infos=np.array([{}] * STEPS * len(episodes)),
)
images, actions = spaces.Box(0, 255, (3, SIDE, SIDE), np.uint8), spaces.Discrete(2)
network = ActorCriticCnnPolicy(images, actions, lambda _: 1e-3)
cloning = BC(
    observation_space=images,
    action_space=actions,
    policy=network,
    demonstrations=transitions,
    rng=random,
)
cloning.train(n_batches=20)
