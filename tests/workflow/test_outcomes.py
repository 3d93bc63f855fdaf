"""`train.rewards` and `train.truncations`, judged by the advantages that upstream computes."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from puffer_ext import pufferl
from puffer_ext.errors import UsageError
from puffer_ext.files import Recording
from puffer_ext.trainer.upstream.library import stock
from tests.trainer.subclasses import Copied
from tests.trainer.support import advance, bits, flags, fork_ranks, load, metrics
from tests.workflow.toys import ROOT, toy_flags

BOTH = {"train.rewards": "scale", "train.truncations": "bootstrap"}
LSTM = {"rnn-name": "Recurrent"}
WORKERS = {"vec.backend": "Multiprocessing", "vec.batch-size": 2, "vec.overwork": True}
TWO_SEGMENTS_EACH = {"train.batch-size": 64}
GAMMA = 0.9


def payer(name, *groups):
    own = {"env-factory": f"tests.workflow.payers:{name}", "train.gamma": GAMMA}
    return [*toy_flags(name), *flags(own, *groups)]


@pytest.fixture
def rolled_out():
    trainers = []

    def build(name, *groups, kind=pufferl.PuffeRL):
        args = pufferl.load_config("toy", payer(name, {"train.total-timesteps": 640}, *groups))
        vecenv = pufferl.load_env("toy", args)
        trainers.append(kind(args["train"], vecenv, pufferl.load_policy(args, vecenv)))
        trainers[-1].evaluate()
        return trainers[-1]

    yield build
    for trainer in trainers:
        trainer.release()


def advantages(trainer, gae_lambda=0.0):
    ones, out = torch.ones_like(trainer.values), torch.zeros_like(trainer.values)
    arrays = trainer.values, trainer.rewards, trainer.terminals, ones, out
    return pufferl.compute_puff_advantage(*arrays, GAMMA, gae_lambda, 1, 1)


def expected_advantages(trainer, pay, gae_lambda):
    """Worked out from the observations of `Timed`, which say all that happened."""
    steps, kinds = trainer.observations[:].clone().unbind(-1)
    values, expected = trainer.values, torch.zeros_like(trainer.values)
    for row in range(len(values)):
        for t in reversed(range(values.shape[1] - 1)):
            step, later = steps[row, t + 1], values[row, t + 1]
            if step != steps[row, t] + 1 or (steps[row, t] == kinds[row, t] == 0 == step):
                continue  # a reset, or an agent that has left
            if step < 3:
                later = later + gae_lambda * expected[row, t + 1]
            elif kinds[row, t] != 1:
                later = 0
            expected[row, t] = pay(10 * step) + GAMMA * later - values[row, t]
    return expected


@pytest.mark.parametrize("variant", [{}, LSTM, WORKERS, WORKERS | LSTM | TWO_SEGMENTS_EACH])
@pytest.mark.parametrize("kind", [pufferl.PuffeRL, Copied])
def test_only_a_time_limit_bootstraps_and_a_reset_teaches_nothing(variant, kind, rolled_out):
    trainer = rolled_out("Timed", BOTH, variant, kind=kind)
    for _ in range(3):
        expected = expected_advantages(trainer, lambda reward: reward / 30, 0.8)
        torch.testing.assert_close(advantages(trainer, 0.8), expected)
        trainer.train()
        trainer.evaluate()


def test_so_it_is_for_agents_that_leave_one_by_one(rolled_out):
    trainer = rolled_out("Pair", BOTH, {"train.bptt-horizon": 16})
    steps = trainer.observations[:].clone()[..., 0]
    expected = expected_advantages(trainer, lambda reward: reward / 30, 0.8)
    expected[1::2][steps[1::2] == 0] = 0  # the padding after agent b, which starts at step 1
    torch.testing.assert_close(advantages(trainer, 0.8), expected)
    assert expected[1].count_nonzero() == 8


def test_each_setting_works_without_the_other(rolled_out):
    clamped = rolled_out("Timed", {"train.truncations": "bootstrap"})
    torch.testing.assert_close(advantages(clamped), expected_advantages(clamped, lambda _: 1, 0))
    scaled, plain = rolled_out("Timed", {"train.rewards": "scale"}), rolled_out("Timed")
    assert scaled.rewards[0].tolist() == pytest.approx([0, 1 / 3, 2 / 3, 1] * 2)
    assert torch.equal(scaled.terminals, plain.terminals)


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_a_reset_has_no_advantage_in_any_minibatch(optimizer, rolled_out, monkeypatch):
    sizes = {"train.update-epochs": 4, "train.bptt-horizon": 16}
    trainer = rolled_out("Timed", BOTH, sizes, {"train.optimizer": optimizer})
    resets, seen = trainer.observations[:].clone()[..., 0] == 3, []

    def spy(*args):
        found = pufferl.compute_puff_advantage(*args)
        if found.shape == resets.shape:
            seen.append(found[resets].abs().max().item())
        return found

    monkeypatch.setattr(stock, "compute_puff_advantage", spy)
    trainer.train()
    assert seen == [0] * 16


def test_a_native_envs_time_limit_lets_nothing_of_the_next_episode_in(rolled_out):
    trainer = rolled_out("Native", BOTH)
    values, found = trainer.values[0], advantages(trainer, 1)[0]
    assert found[2] == 0
    assert found[1].item() == pytest.approx((20 / 40 + GAMMA * values[2] - values[1]).item())


def test_small_rewards_stay_and_the_scale_never_falls(rolled_out):
    scale = {"train.rewards": "scale"}
    trainer = rolled_out("Timed", scale, {"env.last-pay": -80})
    for env in trainer.vecenv.envs:
        env.env.pays = [8, 8, 8]
    advance(trainer, 2)
    assert trainer.rewards.max().item() == pytest.approx(0.1)
    small = {"env-factory": "tests.workflow.toys:Counter", "env.pay": 0.25}
    assert rolled_out("Timed", scale, small).rewards.max() == 0.25


@pytest.mark.parametrize(("pay", "word"), [("nan", "NaN"), ("-inf", "infinite")])
@pytest.mark.parametrize("rewards", ["scale", "clamp"])
def test_a_reward_that_is_not_finite_is_refused(pay, word, rewards, command):
    own = {"env.last-pay": f"'{pay}'", "train.rewards": rewards}
    status, _, errors = command("train", "toy", *payer("Timed", own))
    assert status == 1 and f"reward that is {word}" in errors
    assert not list(Path().rglob("*.pt"))


def test_a_copied_loop_with_rewards_of_its_own_does_not_lose_them(rolled_out):
    class Curious(pufferl.PuffeRL):
        def evaluate(self):
            stock.PuffeRL.evaluate(self)
            self.rewards += 5

    class Later(pufferl.PuffeRL):
        def evaluate(self):
            super().evaluate()
            self.rewards += 5

    with pytest.raises(UsageError, match=r"rewards of its own.*--train.rewards clamp"):
        rolled_out("Timed", BOTH, kind=Curious)
    assert rolled_out("Timed", BOTH, kind=Later).rewards[0, 1].item() == pytest.approx(5 + 1 / 3)


def test_the_command_learns_that_100_beats_2_and_reports_the_envs_own_rewards(command):
    bandit = ["--env-factory=tests.workflow.payers:Bandit", "--train.total-timesteps=8192"]
    brief = ["--train.final-eval-epochs=1", "--run-name=a", "--record=steps"]
    assert command("train", "bandit", *bandit, *brief)[0] == 0
    assert 450 < metrics("experiments/a")[-1]["environment/episode_return"] <= 500
    assert json.loads(command("eval", "a", "--json", "--deterministic")[1])["mean"] == 500
    assert set(Recording("steps")[:].rewards.tolist()) == {2, 100}


def test_a_resume_keeps_the_scale_and_both_settings(rolled_out):
    first = rolled_out("Timed", BOTH, {"env.last-pay": 80})
    first.train()
    first.close()
    resumed = rolled_out("Timed", BOTH)
    resumed.resume(first.run_dir)
    resumed.evaluate()
    assert resumed.rewards[0, 1].item() == 10 / 80
    with pytest.raises(UsageError, match="rewards was 'scale' and is now 'clamp'"):
        rolled_out("Timed").resume(first.run_dir)


@pytest.mark.slow
def test_ranks_share_the_scale_and_a_refusal():
    def both(*argv):
        jobs = fork_ranks([["train", *argv]] * 2, ".")
        try:
            return [job.finish() for job in jobs], [job.output for job in jobs]
        finally:
            for job in jobs:
                job.kill()

    assert both("toy", *payer("Timed", {"run-name": "a"}))[0] == [0, 0]
    assert load("experiments/a/trainer_state.pt")["reward_scale"] == 60  # which rank 1 was paid
    assert both("--resume=a", "--train.total-timesteps=128")[0] == [0, 0]
    statuses, outputs = both("toy", *payer("Timed", {"env.last-pay": 3e38}))
    assert statuses == [1, 1]
    assert all("on rank 1 the env gave a reward that is infinite" in text for text in outputs)


def test_a_run_from_before_these_settings_repeats_and_resumes_with_stocks(command, monkeypatch):
    shutil.copytree(ROOT / "tests/fixtures/checkpoint_v1/clamped", "old")
    assert command("train", "--config=old/config.ini", "--run-name=again")[0] == 0
    args = pufferl.load_config("c", ["--config=old/config.ini"])
    vecenv = pufferl.load_env("c", args)
    monkeypatch.setattr(stock.PuffeRL, "print_dashboard", lambda *args, **kwargs: None)
    theirs = stock.PuffeRL(args["train"], vecenv, pufferl.load_policy(args, vecenv))
    theirs.utilization.stop()
    advance(theirs, 2)
    again = load("experiments/again.pt")
    assert bits(again) == bits(theirs.policy.state_dict())
    torch.testing.assert_close(again, load("old/trainer_state.pt")["model_state_dict"])

    errors = command("train", "--resume=old", "--train.rewards=scale")[2]
    assert "train.rewards was 'clamp' and is now 'scale'" in errors
    for run in ("old", "experiments/again"):
        assert command("train", "--resume", run, "--train.total-timesteps=256")[0] == 0
    torch.testing.assert_close(load("old.pt"), load("experiments/again.pt"))


def test_a_frozen_run_with_a_scale_and_a_secret_repeats_and_resumes(command):
    shutil.copytree(ROOT / "tests/fixtures/checkpoint_v1/scaled", "old")
    for argv in (["--config=old/config.ini", "--run-name=again"], ["--resume=old"]):
        assert "Give --env.api-key again" in command("train", *argv)[2]
        longer = ["--env.api-key=hunter2", "--train.total-timesteps=128"]
        assert command("train", *argv, *longer)[0] == 0
    for run in ("old", "experiments/again"):
        state = load(f"{run}/trainer_state.pt")
        assert (state["env"], state["update"], state["reward_scale"]) == ("""it's "c\"""", 4, 3)
    assert Recording("old/steps")[:].rewards.tolist()[:2] == [3, 3]


def test_train_and_sweep_have_the_commands_defaults_when_they_load_the_config(monkeypatch):
    brief = ["--train.total-timesteps=128", "--train.final-eval-epochs=0"]
    monkeypatch.setattr(sys, "argv", ["script.py", *brief])
    pufferl.train("CartPole-v1")
    (path,) = Path("experiments").glob("*/config.ini")
    assert "rewards = scale\ntruncations = bootstrap" in path.read_text()

    def trial(env_name, args):
        raise SystemExit(args)

    monkeypatch.setattr("puffer_ext.trainer.sweep.command.run_trial", trial)
    with pytest.raises(SystemExit) as stop:
        pufferl.sweep(env_name="CartPole-v1")
    train = stop.value.code["train"]
    assert [train[key] for key in ("rewards", "truncations", "optimizer")] == [
        *BOTH.values(),
        "adam",
    ]
