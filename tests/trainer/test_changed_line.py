"""A copy of the installed pufferl.py, with its one line changed, trains to stock's weights."""

import importlib.util
import re
from pathlib import Path

import pytest

from puffer_ext.trainer.upstream.library import stock
from tests.trainer.support import advance, bits, in_fork, load
from tests.trainer.test_equal_to_stock import seed, stock_args

DENSE = (
    r"torch\.zeros\(segments, horizon, \*obs_space\.shape,\s+dtype=(.*),\s+pin_memory.*\s+device=.*"
)
COMPRESSED = (
    r'__import__("puffer_ext").zeros_segments((segments, horizon), obs_space.shape, \1, device)'
)


@pytest.fixture
def fork(tmp_path):
    text, changed = re.subn(DENSE, COMPRESSED, Path(stock.__file__).read_text())
    assert changed == 1
    (tmp_path / "my_pufferl.py").write_text(text)
    return tmp_path / "my_pufferl.py"


def trained(path, settings):
    spec = importlib.util.spec_from_file_location("my_pufferl", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    env_name, args = stock_args(*settings)
    seed(7)
    vecenv = stock.load_env(env_name, args)
    trainer = module.PuffeRL(
        args["train"] | {"env": env_name}, vecenv, stock.load_policy(args, vecenv)
    )
    advance(trainer, 3)
    stats = getattr(trainer.observations, "stats", dict)()
    return bits(load(trainer.close()) | {"observations": trainer.observations.clone()}), stats


@pytest.mark.parametrize(
    "settings",
    [("float32", "serial", False), ("float32", "async", True, "adam", 2), ("uint8", "sync", False)],
    ids=["no LSTM", "LSTM on workers", "no LSTM on workers"],
)
def test_the_changed_copy_gives_stocks_weights(fork, settings):
    (ours, stats), (theirs, _) = (
        in_fork(trained, path, settings) for path in (fork, stock.__file__)
    )
    assert ours == theirs and stats["raw_bytes"] > 0


RANK = """
import torch, torch.distributed as dist
from tests.trainer.support import advance, toy_args
from puffer_ext import pufferl
import my_pufferl, pufferlib.pufferl

dist.init_process_group("gloo")
weights = []
for module in (my_pufferl, pufferlib.pufferl):
    class Quiet(module.PuffeRL):
        "Stock logs when each rank's own clock says so, which would part the ranks."
        mean_and_log = print_dashboard = save_checkpoint = lambda *_, **__: None

    torch.manual_seed(dist.get_rank())
    args = toy_args()
    vecenv = pufferl.load_env("tally", args)
    policy = pufferl.load_policy(args, vecenv, "tally")
    model = torch.nn.parallel.DistributedDataParallel(policy)
    model.forward_eval = policy.forward_eval
    trainer = Quiet(args["train"] | {"env": "tally", "batch_size": 64}, vecenv, model)
    advance(trainer, 3)
    trainer.utilization.stop()
    found = torch.nn.utils.parameters_to_vector(policy.parameters())
    weights.append((found, type(trainer.observations)))
assert torch.equal(weights[0][0], weights[1][0]) and weights[0][1] is not weights[1][1]
print("the same weights")
"""


@pytest.mark.slow
def test_so_it_does_under_torchrun(fork, python):
    fork.with_name("rank.py").write_text(RANK)
    job = python(
        "-m",
        "torch.distributed.run",
        "--local-addr=127.0.0.1",
        "--standalone",
        "--nproc-per-node=2",
        "rank.py",
    )
    assert job.finish() == 0, job.output
    assert job.output.count("the same weights") == 2
