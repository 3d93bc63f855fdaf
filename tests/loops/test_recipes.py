"""Each recipe learns the weights that it does with its one line changed back."""

import numpy as np
import pytest
import torch

import puffer_ext
from tests.core.reference import drifting
from tests.loops.recipes import run_both

pytestmark = pytest.mark.slow


def assert_same_weights(ours, stock):
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_ppo_in_one_loop(tmp_path):
    ours, stock = run_both("loop_ppo.py", tmp_path, 2, 24)
    assert_same_weights(ours["network"], stock["network"])
    assert type(stock["obs"]) is torch.Tensor and ours["obs"].stats()["ratio"] > 10


def test_a_replay_that_is_filled_with_copyto_as_in_drq(tmp_path):
    ours, stock = run_both("drq_replay.py", tmp_path, 80)
    assert_same_weights(ours["network"], stock["network"])
    assert type(stock["replay"].obses) is np.ndarray and ours["replay"].obses.stats()["ratio"] > 10


def test_prioritized_dqn(tmp_path):
    ours, stock = run_both("sb3_prioritized.py", tmp_path, 120)
    assert_same_weights(ours["network"], stock["network"])
    ours, stock = ours["model"].replay_buffer, stock["model"].replay_buffer
    assert np.array_equal(ours.priorities, stock.priorities) and len(set(ours.priorities)) > 10
    assert type(stock.observations) is np.ndarray and ours.stats()["ratio"] > 10


def test_sequences_on_torchrl(tmp_path):
    imports = "from torchrl.data import LazyTensorStorage"
    ours, stock = run_both("torchrl_sequences.py", tmp_path, 2, imports=imports)
    assert_same_weights(ours["network"], stock["network"])
    assert ours["storage"].stats()["ratio"] > 5


def learned(batches):
    torch.manual_seed(0)
    network = torch.nn.Conv2d(2, 1, 5)
    optimizer = torch.optim.SGD(network.parameters(), 1e-3)
    for batch in batches:
        optimizer.zero_grad()
        network(batch / 255).square().mean().backward()
        optimizer.step()
    return network


def test_a_rollout_that_is_written_with_copy_as_in_rsl_rl():
    frames = torch.from_numpy(np.stack([drifting(env, 48, (2, 16, 16), 0.1) for env in (0, 1)], 1))

    def batches(observations):
        for rollout in frames.split(24):
            for step, batch in enumerate(rollout):
                observations[step].copy_(batch)
            yield from (observations.flatten(0, 1)[rows] for rows in torch.randperm(48).chunk(3))

    arrays = puffer_ext.zeros((24, 2), (2, 16, 16), torch.float32), torch.zeros(24, 2, 2, 16, 16)
    assert_same_weights(*(learned(batches(array)) for array in arrays))


def test_a_replay_whose_next_obs_is_three_steps_ahead_as_in_rainbow():
    frames = drifting(0, 103, (2, 16, 16), 0.1)

    def batches(obs, next_obs):
        for step in range(100):
            obs[step % 40], next_obs[step % 40] = frames[step], frames[None, step + 3]
            rows = torch.randint(min(step + 1, 40), (4,)).tolist()
            yield torch.from_numpy(np.concatenate([obs[rows], next_obs[rows]]))

    pairs = puffer_ext.zeros_pair(40, (2, 16, 16), np.uint8), np.zeros((2, 40, 2, 16, 16), np.uint8)
    assert_same_weights(*(learned(batches(*pair)) for pair in pairs))
