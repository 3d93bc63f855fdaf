"""Every Ocean env's real observations come back from the trainer's store bit for bit."""

import numpy as np
import pytest
import torch

from puffer_ext import pufferl
from puffer_ext.trainer.config.files import upstream_envs
from puffer_ext.trainer.upstream.library import pufferlib
from tests.trainer.support import flags, in_fork

HORIZON = 32
UNAVAILABLE = {
    *("bandit", "continuous", "memory", "oldgrid", "password", "stochastic"),  # a config, no code
    "gpudrive",  # its maps are a separate download
    "impulse_wars",  # needs box2d
    "tactical",  # its binding lacks a function
}
OCEAN = sorted(
    name
    for name in upstream_envs()
    if name.startswith("puffer_") and name.removeprefix("puffer_") not in UNAVAILABLE
)


class RandomPolicy(torch.nn.Module):
    """Acts at random, and keeps a copy of everything that it is shown."""

    def __init__(self, space):
        super().__init__()
        self.space, self.seen = space, []
        self.unused = torch.nn.Parameter(torch.zeros(1))

    def forward(self, observations, state=None):
        self.seen.append(observations.numpy().copy())
        agents = len(observations)
        if isinstance(self.space, pufferlib.spaces.Box):
            logits = torch.distributions.Normal(torch.zeros(agents, *self.space.shape), 1)
        elif isinstance(self.space, pufferlib.spaces.MultiDiscrete):
            logits = [torch.zeros(agents, n) for n in self.space.nvec]
        else:
            logits = torch.zeros(agents, self.space.n)
        return logits, torch.zeros(agents)


def read_back(env_name):
    sizes = {"train.bptt-horizon": HORIZON, "train.batch-size": "auto"}
    argv = flags({"vec.backend": "Serial", "vec.num-envs": 1, "train.device": "cpu"}, sizes)
    args = pufferl.load_config(env_name, argv)
    args["train"].update(use_rnn=False, minibatch_size=HORIZON, total_timesteps=10**9)
    for key in args["env"].keys() & {"num_envs", "num_maps"}:
        args["env"][key] = min(args["env"][key], 2)
    vecenv = pufferl.load_env(env_name, args)
    policy = RandomPolicy(vecenv.single_action_space)
    trainer = pufferl.PuffeRL(args["train"], vecenv, policy)
    for _ in range(2):  # the second rollout reuses the first one's memory
        policy.seen.clear()
        trainer.evaluate()
        order = torch.randperm(trainer.segments)
        stored, shown = trainer.observations[order].numpy(), np.stack(policy.seen, 1)[order.numpy()]
        assert (stored.dtype, stored.shape) == (shown.dtype, shown.shape)
        assert stored.tobytes() == shown.tobytes()
    return stored.size


@pytest.mark.parametrize("env_name", OCEAN)
def test_observations_read_back_exactly(env_name):
    assert in_fork(read_back, env_name) > 0
