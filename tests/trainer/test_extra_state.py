"""A subclass's own state goes through a checkpoint, on every rank."""

import shutil

import numpy as np
import pytest
import torch

from puffer_ext import pufferl
from puffer_ext.cli.main import main
from puffer_ext.errors import UsageError
from tests.trainer.subclasses import Counting, Unsavable
from tests.trainer.support import BATCH, ROOT, TOY, build, flags, metrics, run_dirs, toy_args

SUBCLASS = {"trainer-class": "tests.trainer.subclasses:Counting"}


def steps(epochs):
    return {"train.total-timesteps": epochs * BATCH}


def assert_counted(rank, epochs):
    own = torch.load(f"own_{rank}.pt", weights_only=False)
    expected = np.zeros(2, np.float32)
    for _ in range(epochs):
        expected += np.float32([0.1, 0.2])
    assert own["updates"] == epochs * (1 + rank)
    assert own["mean"].dtype == np.float32 and own["mean"].tobytes() == expected.tobytes()
    assert type(own["last"]) is np.float16 and own["last"] == epochs
    assert own["more"] == [torch.ones(1), "a"]


def test_it_comes_back_with_its_types():
    pufferl.train("tally", toy_args(steps(2)), trainer_class=Counting)
    assert main(["train", "--resume", str(run_dirs()[0]), *flags(SUBCLASS, steps(5))]) == 0
    assert_counted(0, 5)


def test_a_frozen_run_gives_it_back():
    shutil.copytree(ROOT / "tests/fixtures/checkpoint_v1/extra_state", "run")
    assert main(["train", "--resume", "run", *flags(SUBCLASS, steps(3))]) == 0
    assert_counted(0, 3)


def test_each_rank_gets_its_own_and_only_rank_0_claims_the_name(ranks, capsys):
    for job in ranks("tally", *flags(TOY, SUBCLASS, steps(2), {"run-name": "pair"})):
        assert job.finish() == 0, job.output
    assert [path.name for path in run_dirs()] == ["pair"]
    assert "--nproc-per-node=2" in (run_dirs()[0] / "config.ini").read_text()

    assert main(["train", "--resume", "experiments/pair"]) == 2
    command = "torchrun --standalone --nproc-per-node=2 -m puffer_ext.pufferl train --resume /"
    assert command in capsys.readouterr().err

    for job in ranks("--resume", "experiments/pair", *flags(steps(4))):
        assert job.finish() == 0, job.output
    assert_counted(0, 4)
    assert_counted(1, 4)


def test_a_trainer_that_would_erase_it_is_refused(capsys):
    pufferl.train("tally", toy_args(SUBCLASS))
    before = (path := run_dirs()[0] / "trainer_state.pt").read_bytes()
    assert main(["train", "--resume", "latest", "--trainer-class", "None", *flags(steps(9))]) == 2
    assert "extra state, which PuffeRL would erase" in capsys.readouterr().err
    plain = build(toy_args())
    with pytest.raises(UsageError, match="would erase"):
        plain.resume("latest")
    plain.release()
    assert path.read_bytes() == before


def test_what_cannot_be_saved_is_refused_after_one_epoch():
    with pytest.raises(UsageError, match=r"Unsavable\.get_extra_state returned a dict of Profile"):
        pufferl.train("tally", toy_args(steps(10**6)), trainer_class=Unsavable)
    assert all(line["epoch"] <= 1 for run in run_dirs() for line in metrics(run))
