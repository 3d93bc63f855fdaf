"""Two ranks under the real launcher, over gloo on loopback."""

import re
import signal
import socket
from pathlib import Path

import pytest
import torch

from puffer_ext.errors import UsageError
from puffer_ext.trainer import distributed
from tests.trainer.support import (
    BATCH,
    ENDLESS,
    TOY,
    WORKERS,
    bits,
    flags,
    load,
    run_dirs,
    saved_epoch,
)

DEADLINE = 30
ONE_NODE = ("--standalone", "--nproc-per-node=2")
# Rank 1 masks half of its agents, so the ranks' mean is 48 steps an epoch, and there are 8 epochs.
MASKED = {"env.masked": True, "train.checkpoint-interval": 3}


@pytest.fixture
def torchrun(python):
    def start(launcher, *groups, **environment):
        command = ["-m", "puffer_ext.pufferl", "train", "tally", *flags(TOY, WORKERS, *groups)]
        launch = ["-m", "torch.distributed.run", "--local-addr=127.0.0.1", *launcher]
        return python(*launch, *command, **environment)

    return start


def final_weights(*jobs):
    """Wait for a job to succeed, and return the weights that both ranks and its one run share."""
    for job in jobs:
        assert job.finish() == 0, job.output
    (run_dir,) = run_dirs()
    first, second = load("rank_0.pt"), load("rank_1.pt")
    assert abs(first["seed"] - second["seed"]) > 10**5
    assert bits(first["weights"]) == bits(second["weights"]) == bits(load(f"{run_dir}.pt"))
    return bits(first["weights"])


def rank_process(job, rank):
    return next(p for p in job.process.children() if p.environ().get("RANK") == str(rank))


def test_ranks_agree_whatever_the_method_the_pace_or_the_layout(torchrun, tmp_path, monkeypatch):
    def enter(name):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)

    enter("dense")
    expected = final_weights(torchrun(ONE_NODE, MASKED, {"train.compression": "none"}))

    enter("slow rank")
    job = torchrun(ONE_NODE, MASKED, {"record": "recording"}, TOY_DELAY_1="0.02")
    assert final_weights(job) == expected
    assert job.output.count("Training tally") == job.output.count("Saved the weights") == 1
    last_line = re.findall(r"epoch .*", job.output)[-1]
    assert f"steps {9 * (64 + 32)} " in last_line
    assert "102.4 kB dense" in last_line
    assert sorted(path.name for path in run_dirs()[0].iterdir()) == [
        *(f"model_00000{epoch}.pt" for epoch in (3, 6, 8)),
        "trainer_state.pt",
    ]
    assert list(Path("recording").iterdir())

    enter("two nodes")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    nodes = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    jobs = [torchrun([*nodes, f"--node-rank={node}"], MASKED) for node in (0, 1)]
    assert final_weights(*jobs) == expected
    assert "epoch" not in jobs[1].output

    enter("interrupted")
    job = torchrun(ONE_NODE, MASKED, TOY_DELAY_0="0.05")
    job.wait_until(lambda: saved_epoch() > 0)
    rank_process(job, 1).send_signal(signal.SIGINT)
    assert job.finish(DEADLINE) != 0
    assert f"Stopped by SIGINT and saved epoch {saved_epoch()}" in job.output
    assert final_weights(torchrun(ONE_NODE, MASKED, {"resume": "latest"})) == expected


def test_a_killed_rank_ends_the_job_and_the_last_checkpoint_resumes(torchrun):
    job = torchrun(ONE_NODE, ENDLESS, {"train.checkpoint-interval": 1})
    job.wait_until(lambda: saved_epoch() > 0)
    rank_process(job, 1).kill()
    assert job.finish(DEADLINE) != 0
    assert "SIGKILL" in job.output
    epoch = saved_epoch()
    further = {"resume": "latest", "train.total-timesteps": (epoch + 2) * BATCH}
    final_weights(torchrun(ONE_NODE, further))
    assert saved_epoch() == epoch + 2


@pytest.fixture
def second_rank_of_two_gpus(monkeypatch):
    chosen = []
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    return chosen


def test_each_rank_takes_its_own_gpu(second_rank_of_two_gpus):
    assert distributed.rank_device("cpu") == "cpu"
    assert distributed.rank_device("cuda") == "cuda:1"
    assert second_rank_of_two_gpus == [1]


def test_ranks_cannot_share_a_gpu(second_rank_of_two_gpus, monkeypatch):
    with pytest.raises(UsageError, match="a GPU of its own"):
        distributed.rank_device("cuda:0")
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(UsageError, match="--nproc-per-node=2"):
        distributed.rank_device("cuda")
