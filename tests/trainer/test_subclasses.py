"""What users' code does with a trainer, on a real env. Upstream's class is the oracle."""

import copy

import pytest
import torch

from puffer_ext import pufferl
from puffer_ext.trainer.upstream.library import stock
from tests.trainer.support import advance, bits, in_fork
from tests.trainer.test_equal_to_stock import seed, stock_args, train_on_stock_parts

pytestmark = pytest.mark.usefixtures("no_stock_dashboard")


def looks_at(observations):
    idx = torch.tensor([5, 0, 5])
    return {
        "a step of some": observations[idx, 3],
        "all but the last step": observations[idx, :-1],
        "a step of all": observations[:, 0],
        "flat": observations.view(-1, observations.size(2))[idx],
        "mean": observations.float().mean(),
        "equal": observations == 0,
        "like": torch.zeros_like(observations),
        "copy": copy.deepcopy(observations),
    }


@pytest.mark.parametrize("method", ["none", "auto", "zstd1"])
def test_observations_are_upstreams_tensor(method):
    def run(trainer_class):
        env_name, args = stock_args("uint8", "serial", compression=method, env="puffer_squared")
        seed(7)
        vecenv = stock.load_env(env_name, args)
        trainer = trainer_class(args["train"], vecenv, stock.load_policy(args, vecenv))
        advance(trainer, 2)
        seen = bits(looks_at(trainer.observations))
        trainer.close()
        return seen

    assert in_fork(run, pufferl.PuffeRL) == in_fork(run, stock.PuffeRL)


class Theirs(stock.PuffeRL):
    """Written for upstream: it sizes a tensor from the observations, and edits them."""

    def __init__(self, config, vecenv, policy, logger=None):
        super().__init__(config, vecenv, policy, logger)
        self.visits = torch.zeros_like(self.observations[0, 0], dtype=torch.float32)
        assert self.visits.shape == self.vecenv.single_observation_space.shape

    def evaluate(self):
        assert not self.config["cpu_offload"]
        stats = super().evaluate()
        self.visits += (self.observations > 0).sum((0, 1))
        self.observations[::2, 1:3, self.visits.argmax()] += 1
        return stats

    def train(self):
        self.observations[:4] = self.observations[4:8].flip(1)
        return super().train()


@pytest.mark.parametrize("method", ["auto", "zstd1"])
@pytest.mark.parametrize("bases", [(pufferl.PuffeRL, Theirs), (Theirs, pufferl.PuffeRL)])
def test_a_class_that_was_written_for_upstream_behaves_as_it_does_alone(bases, method):
    def run(trainer_class):
        settings = stock_args("uint8", "serial", compression=method, env="puffer_squared")
        return train_on_stock_parts(trainer_class, *settings)

    mixed = in_fork(run, type("Mixed", bases, {}))
    assert mixed == in_fork(run, Theirs)
    assert mixed != in_fork(run, stock.PuffeRL)
