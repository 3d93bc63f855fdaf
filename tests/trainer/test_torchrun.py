"""Two ranks over gloo on loopback, under the real launcher or forked as it would start them."""

import re
import signal
from contextlib import chdir
from pathlib import Path

import pytest
import torch

from puffer_ext.errors import UsageError
from puffer_ext.files.recording import read_info, shard_paths
from puffer_ext.trainer import distributed
from tests.trainer.support import (
    TOY,
    WORKERS,
    bits,
    flags,
    fork_ranks,
    free_port,
    load,
    metrics,
    run_dirs,
    saved_epoch,
)

DEADLINE = 30
ONE_NODE = ("--standalone", "--nproc-per-node=2")
# Rank 1 masks half of its agents, so the ranks' mean is 48 steps an epoch, and there are 8 epochs.
MASKED = {"env.masked": True, "train.checkpoint-interval": 3}


def launch(launcher, *groups):
    torchrun = ["-m", "torch.distributed.run", "--local-addr=127.0.0.1", *launcher]
    settings = flags(TOY, WORKERS, MASKED, *groups)
    return [*torchrun, "-m", "puffer_ext.pufferl", "train", "tally", *settings]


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


@pytest.fixture(scope="module")
def uncompressed_weights(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("uncompressed")):
        argv = ["train", "tally", *flags(TOY, WORKERS, MASKED, {"train.compression": "none"})]
        jobs = fork_ranks([argv, argv], ".")
        try:
            return final_weights(*jobs)
        finally:
            for job in jobs:
                job.kill()


def test_a_slow_rank_changes_nothing_and_rank_0_reports_for_both(ranks, uncompressed_weights):
    settings = flags(TOY, WORKERS, MASKED, {"record": "recording"})
    job, second = ranks("tally", *settings, TOY_DELAY_1="0.02")
    assert final_weights(job, second) == uncompressed_weights
    assert not second.output
    assert job.output.count("Training tally") == job.output.count("Saved the weights") == 1
    last_line = re.findall(r"epoch .*", job.output)[-1]
    assert f"steps {9 * (64 + 32) + 4} " in last_line  # nothing is masked before the first step
    assert "score 0.500" in last_line  # each rank reports its own number
    assert "102.4 kB dense" in last_line
    assert sorted(path.name for path in run_dirs()[0].iterdir()) == [
        ".lock",
        "config.ini",
        "metrics.jsonl",
        *(f"model_00000{epoch}.pt" for epoch in (3, 6, 8)),
        "trainer_state.pt",
    ]
    assert {read_info(path).source.rank for path in shard_paths(Path("recording"))} == {0, 1}


def test_two_launchers(python, uncompressed_weights):
    nodes = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    jobs = [python(*launch([*nodes, f"--node-rank={node}"])) for node in (0, 1)]
    assert final_weights(*jobs) == uncompressed_weights
    assert "epoch" not in jobs[1].output


def test_a_job_that_is_killed_and_then_interrupted_ends_as_if_unbroken(
    python, ranks, uncompressed_weights
):
    job = python(*launch(ONE_NODE, {"train.checkpoint-interval": 1}), TOY_DELAY_0="0.1")
    job.wait_until(lambda: saved_epoch() > 0)
    rank_process(job, 1).kill()
    assert job.finish(DEADLINE) != 0
    assert "SIGKILL" in job.output

    killed_at, resume = saved_epoch(), ("--resume", run_dirs()[0])
    first, second = ranks(*resume, "--train.checkpoint-interval=99", TOY_DELAY_0="0.05")
    first.wait_until(lambda: "steps" in first.output)
    second.process.send_signal(signal.SIGINT)
    assert first.finish(DEADLINE) == second.finish(DEADLINE) == 130
    assert f"Stopped by SIGINT and saved epoch {saved_epoch()}" in first.output
    assert killed_at < saved_epoch() < 8

    assert final_weights(*ranks(*resume)) == uncompressed_weights


def test_a_subclass_with_its_own_loops_keeps_the_ranks_together(ranks, uncompressed_weights):
    subclassed = flags(TOY, WORKERS, MASKED, {"trainer-class": "tests.trainer.subclasses:Copied"})
    first, second = ranks("tally", *subclassed)
    assert final_weights(first, second) == uncompressed_weights
    assert metrics(run_dirs()[0])[-1]["environment/score"] == 0.5


def test_one_ranks_bad_reward_stops_every_rank_with_the_cause(ranks):
    for job in ranks("tally", *flags(TOY, MASKED), TOY_NAN_REWARD_1="30"):
        assert job.finish(DEADLINE) == 1
        assert "on rank 1 the env gave a reward that is NaN" in job.output
    assert saved_epoch() == 3


def test_a_node_without_the_run_folder_needs_the_runs_flags(ranks):
    settings = flags(TOY, {"train.learning-rate": 0.001})
    assert [job.finish() for job in ranks("tally", *settings)] == [0, 0]
    resume = ("--resume", run_dirs()[0])
    for job in ranks(*resume, second=["tally", *flags(TOY), "--resume=elsewhere"]):
        assert job.finish(DEADLINE) == 2
        assert "Rank 1 has another train.learning_rate than rank 0" in job.output
    jobs = ranks(*resume, second=["tally", *settings, "--resume=elsewhere"])
    assert [job.finish() for job in jobs] == [0, 0]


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


def test_a_lone_process_makes_its_gpu_the_current_one(second_rank_of_two_gpus, monkeypatch):
    monkeypatch.delenv("LOCAL_RANK")
    assert distributed.rank_device("cuda:1") == "cuda:1"
    assert second_rank_of_two_gpus == [1]


def test_ranks_cannot_share_a_gpu(second_rank_of_two_gpus, monkeypatch):
    with pytest.raises(UsageError, match="a GPU of its own"):
        distributed.rank_device("cuda:0")
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(UsageError, match="--nproc-per-node=2"):
        distributed.rank_device("cuda")
