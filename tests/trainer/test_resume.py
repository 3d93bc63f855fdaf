"""Checkpoints: what they restore, which run is found, and what is refused."""

import os
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from puffer_ext import pufferl
from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.runs.names import claim_run_id
from puffer_ext.trainer.checkpoint import folders as checkpoints
from puffer_ext.trainer.upstream.library import stock
from tests.trainer.support import (
    BATCH,
    ROOT,
    advance,
    bits,
    build,
    flags,
    in_fork,
    load,
    run_dirs,
    toy_args,
)

FIXTURES = ROOT / "tests/fixtures/checkpoint_v1"
MUON = {"train.optimizer": "muon"}
LSTM = {
    "policy-class": "pufferlib.models:Default",
    "rnn-name": "Recurrent",
    **dict.fromkeys(("policy.hidden-size", "rnn.input-size", "rnn.hidden-size"), 8),
}
# Four minibatches an epoch and three to a step, so gradients carry over between epochs.
CARRIED_GRADIENTS = {"train.minibatch-size": 48, "train.max-minibatch-size": 16}


def weights(trainer):
    return bits(trainer.policy.state_dict())


def stopped_run(*groups, epochs=2):
    trainer = build(toy_args(*groups))
    advance(trainer, epochs)
    trainer.close()
    return trainer


@pytest.mark.parametrize("variant", [{}, MUON, LSTM | MUON, CARRIED_GRADIENTS])
def test_a_resumed_run_equals_one_that_never_stopped(variant):
    whole = stopped_run(variant, epochs=6)
    first_part = stopped_run(variant)
    resumed = build(toy_args(variant))
    resumed.resume(first_part.run_dir)
    assert (resumed.epoch, resumed.global_step) == (2, 2 * BATCH)
    advance(resumed, 4)
    assert weights(resumed) == weights(whole)
    assert (first_part.run_dir / "model_000006.pt").exists()


def test_random_state_and_uptime_are_restored():
    def draws():
        return random.random(), np.random.randn(), torch.rand(1).item()

    trainer = build(toy_args())
    draws()
    trainer.start_time -= 1000
    trainer.close()
    expected = draws()
    resumed = build(toy_args())
    resumed.resume("latest")
    assert draws() == expected
    assert resumed.uptime > 1000


@pytest.mark.parametrize("variant", [{}, MUON])
def test_a_finished_run_goes_on_along_the_longer_schedule(variant):
    pufferl.train("tally", toy_args(variant))
    longer = {"train.total-timesteps": 12 * BATCH}
    resumed, whole = build(toy_args(variant, longer)), stopped_run(variant, longer, epochs=7)
    resumed.resume(run_dirs()[0])
    assert resumed.global_step == 6 * BATCH  # the final evaluation's steps do not count
    advance(resumed, 1)
    assert resumed.scheduler.get_last_lr() == pytest.approx(whole.scheduler.get_last_lr())


def test_resuming_a_finished_run_changes_no_weights():
    pufferl.train("tally", toy_args())
    (run_dir,) = run_dirs()
    before = bits(load(f"{run_dir}.pt"))
    pufferl.train("tally", toy_args({"resume": run_dir / "trainer_state.pt"}))
    assert bits(load(f"{run_dir}.pt")) == before
    assert run_dirs() == [run_dir]


def test_a_policy_of_another_shape_is_named():
    run_dir = stopped_run().run_dir
    trainer = build(toy_args({"policy.hidden-size": 5}))
    with pytest.raises(UsageError, match=r"body.weight was \(4, 200\) and is now \(5, 200\)"):
        trainer.resume(run_dir)
    trainer.release()


def test_a_data_dir_may_start_at_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    at_home = {"train.data-dir": "~/runs"}
    pufferl.train("tally", toy_args(at_home))
    pufferl.train("tally", toy_args(at_home, {"resume": "latest"}))
    assert len(list(tmp_path.glob("home/runs/*/trainer_state.pt"))) == 1
    assert not (tmp_path / "~").exists()


def test_logging_between_rollouts_leaves_their_stats_usable():
    trainer = build(toy_args())
    trainer.evaluate()["wins"].extend([1.0, 3.0])
    assert trainer.mean_and_log()["environment/wins"] == 2
    assert trainer.evaluate()["wins"] == [1.0, 3.0]
    trainer.release()


def test_a_moved_run_goes_on_where_it_lies_under_another_method():
    moved = shutil.move(stopped_run().run_dir, "my run [1].v2")
    pufferl.train("tally", toy_args({"resume": moved, "train.compression": "zstd3"}))
    assert bits(load(f"{moved}.pt")) == bits(load(f"{moved}/model_000006.pt"))
    assert not run_dirs()


@pytest.mark.parametrize(
    ("env", "change", "message"),
    [
        ("tally", {"train.gamma": 0.5}, "train.gamma was 0.995 and is now 0.5"),
        ("tally", MUON, "train.optimizer was 'adam' and is now 'muon'"),
        ("tally", {"env.num-agents": 16}, r"env\.num_agents was 8 and is now 16"),
        ("tally", {"env.masked": True}, r"env\.masked was 'unset' and is now True"),
        ("tally", {"policy.hidden-size": 5}, r"policy\.hidden_size was 'unset' and is now 5"),
        ("other", {}, "env was 'tally' and is now 'other'"),
        ("tally", {"load-model-path": "latest"}, "Give only one"),
        ("tally", {"resume": "nowhere"}, "no checkpoint to resume in nowhere"),
        ("other", {"resume": "latest"}, "no puffer-ext checkpoint of other.*runs of tally"),
    ],
)
def test_a_resume_that_cannot_work_is_named_and_changes_nothing(env, change, message):
    pufferl.train("tally", toy_args())
    files = {path: path.read_bytes() for path in Path().rglob("*.pt")}
    with pytest.raises(UsageError, match=message):
        pufferl.train(env, toy_args({"resume": run_dirs()[0]}, change))
    assert {path: path.read_bytes() for path in Path().rglob("*.pt")} == files


def test_latest_is_the_newest_run_of_the_same_env():
    place = {"train.data-dir": "runs [*]"}
    for age, (env, seed) in enumerate([("a", 1), ("a", 2), ("b", 3)]):
        pufferl.train(env, toy_args(place, {"train.seed": seed}))
        newest = max(Path("runs [*]").glob("*/trainer_state.pt"))
        os.utime(newest, (age, age))
    _, wanted, _ = sorted(Path("runs [*]").glob("*.pt"))
    args = toy_args(place, {"load-model-path": "latest"})
    policy = pufferl.load_policy(args, pufferl.load_env("a", args), "a")
    assert bits(policy.state_dict()) == bits(load(wanted))
    assert checkpoints.find_run("latest", "runs [*]", "a").name == wanted.stem


def test_runs_that_start_together_get_folders_of_their_own():
    assert [claim_run_id("experiments", "5") for _ in range(2)] == ["5", "6"]


@pytest.mark.parametrize("damage", ["flipped bit", "cut off", "empty"])
def test_a_damaged_checkpoint_is_named_and_passed_over(capsys, damage):
    older, trainer = stopped_run(epochs=1), stopped_run()
    path = trainer.run_dir / "trainer_state.pt"
    content = bytearray(path.read_bytes())
    content[content.index(weights(trainer)["body.weight"][2])] ^= 1
    path.write_bytes({"flipped bit": content, "cut off": content[:-99], "empty": b""}[damage])
    with pytest.raises(DamagedDataError, match=r"trainer_state\.pt is damaged"):
        build(toy_args()).resume(trainer.run_dir)
    assert checkpoints.find_run("latest", "experiments", "tally") == older.run_dir.resolve()
    assert "is damaged" in capsys.readouterr().err


def test_a_newer_version_is_refused_by_name():
    run_dir = stopped_run().run_dir
    path = run_dir / "trainer_state.pt"
    torch.save(load(path) | {"version": 2}, path)
    with pytest.raises(UsageError, match=r"version 2.*Upgrade"):
        build(toy_args()).resume(run_dir)


@pytest.mark.parametrize("variant", [{}, MUON])
def test_a_stock_run_is_refused_with_the_way_to_use_its_weights(variant):
    args = toy_args(variant)
    vecenv = pufferl.load_env("tally", args)
    theirs = stock.PuffeRL(args["train"], vecenv, pufferl.load_policy(args, vecenv))
    theirs.close()
    with pytest.raises(UsageError, match=r"not written by puffer-ext.*--load-model-path"):
        build(toy_args(variant)).resume(run_dirs()[0])


def test_model_files_open_in_stock_pufferlib():
    sizes = {"vec.backend": "Serial", "vec.num-envs": 1, "env.num-envs": 4, "train.device": "cpu"}

    def train():
        argv = flags(sizes, {"train.minibatch-size": 256, "train.total-timesteps": 256})
        pufferl.train("puffer_squared", pufferl.load_config("puffer_squared", argv))

    def open_in_stock(path):
        sys.argv = ["puffer", *flags(sizes, {"load-model-path": path})]
        args = stock.load_config("puffer_squared")
        return bits(stock.load_policy(args, stock.load_env("puffer_squared", args)).state_dict())

    in_fork(train)
    model = run_dirs()[0] / "model_000001.pt"
    assert in_fork(open_in_stock, model) == in_fork(open_in_stock, "latest") == bits(load(model))


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_version_1_still_resumes(optimizer):
    run_dir = shutil.copytree(FIXTURES / optimizer, "run")
    saved = load(f"{run_dir}/trainer_state.pt")
    trainer = build(toy_args({"train.optimizer": optimizer, "policy.hidden-size": 1}))
    trainer.resume(run_dir)
    assert (trainer.epoch, trainer.global_step) == (2, 2 * BATCH)
    assert weights(trainer) == bits(saved["model_state_dict"])
    assert trainer.optimizer.param_groups[0]["lr"] == pytest.approx(0.75 * 0.015)
    advance(trainer, 4)
    assert load("run/trainer_state.pt")["update"] == 6
