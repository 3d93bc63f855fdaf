"""A subclass with its own copies of `evaluate` and `train`, and weights that stop being numbers."""

import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from puffer_ext import pufferl
from puffer_ext.errors import UsageError
from tests.trainer import subclasses, toys
from tests.trainer.support import (
    BATCH,
    advance,
    bits,
    build,
    load,
    metrics,
    run_dirs,
    saved_epoch,
    toy_args,
)
from tests.trainer.test_failures import signal_at_call


@pytest.mark.parametrize("name", ["Copied", "CopiedForStock"])
def test_a_subclass_that_is_stopped_and_resumed_ends_as_the_plain_trainer_does(train_command, name):
    arm = signal_at_call(toys.Tally, "step", 28, signal.SIGINT)
    assert (
        train_command({"trainer-class": f"tests.trainer.subclasses:{name}"}, before=arm).finish()
        == 130
    )
    state = load(run_dirs()[0] / "trainer_state.pt")
    assert (state["update"], state["global_step"]) == (3, 3 * BATCH)
    resumed = train_command({"resume": "latest"})
    assert resumed.finish() == train_command().finish() == 0
    assert f"trainer_class 'tests.trainer.subclasses:{name}'" in resumed.output
    subclassed, plain = (bits(load(f"{run_dir}.pt")) for run_dir in run_dirs())
    assert subclassed == plain
    last = metrics(run_dirs()[0])[-1]
    assert last["epoch"] == 6 and last["memory/ratio"] > 3


def test_copied_rollouts_are_compressed_again_after_noise():
    class Moody(toys.Tally):
        noisy = True

        def step(self, actions):
            outputs = super().step(actions)
            self.observations[:] = torch.rand(self.observations.shape) * self.noisy
            return outputs

    args = toy_args({"train.bptt-horizon": 32, "train.total-timesteps": 10**6})
    env = Moody(64)
    trainer = subclasses.Copied(args["train"], env, toys.Policy(None))
    advance(trainer, 3)
    assert trainer.observations.stats()["ratio"] == pytest.approx(1, abs=0.01)
    env.noisy = False
    advance(trainer, 3)
    assert trainer.observations.stats()["ratio"] > 5 and not trainer.observations[:].any()


class Decaying(pufferl.PuffeRL):
    """It has an optimizer and a schedule of its own, and goes on after ours has saved."""

    def __init__(self, *args):
        super().__init__(*args)
        self.optimizer = torch.optim.AdamW(self.policy.parameters(), self.config["learning_rate"])
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)

    def train(self):
        logs = super().train()
        self._update()
        return logs

    def _update(self):
        self.policy.body.weight.data *= 0.9


def test_a_checkpoint_has_all_that_a_subclass_did_and_its_rate_may_change():
    pufferl.train("tally", toy_args(), trainer_class=Decaying)
    (run_dir,) = run_dirs()
    assert bits(load(run_dir / "trainer_state.pt")["model_state_dict"]) == bits(
        load(f"{run_dir}.pt")
    )
    longer = {"resume": run_dir, "train.total-timesteps": 7 * BATCH, "train.learning-rate": 0.001}
    assert pufferl.train("tally", toy_args(longer))[-1]["learning_rate"] == pytest.approx(
        0.001 / 2**7
    )


def test_a_logger_needs_no_run_id_until_a_checkpoint():
    logged = []
    logger = SimpleNamespace(log=lambda logs, step: logged.append(step))
    trainer = pufferl.PuffeRL(toy_args()["train"], toys.Tally(8), toys.Policy(None), logger)
    trainer.last_log_time = 0
    advance(trainer, 1)
    assert logged == [BATCH]


@pytest.mark.parametrize(("rate", "cause"), [(1000, "learning_rate"), (0.01, "observation")])
@pytest.mark.parametrize("validates", [True, False], ids=["checked", "as after torch.compile"])
def test_a_continuous_policy_that_breaks_is_explained_too(rate, cause, validates, monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", validates)
    args = toy_args({"train.learning-rate": rate})
    args |= {"env_factory": "gymnasium:make", "env": {"id": "Pendulum-v1"}, "policy_class": None}
    args["vec"].update(num_envs=8, batch_size=8)
    trainer = build(args)
    if cause == "observation":
        trainer.vecenv.observations[3] = float("nan")
    with pytest.raises(FloatingPointError, match=cause):
        advance(trainer, 6)


def test_a_class_that_is_no_trainer_is_refused():
    with pytest.raises(UsageError, match="is not a subclass of PuffeRL"):
        pufferl.train("tally", toy_args(), trainer_class=dict)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"trainer-class": "tests.trainer.subclasses:Copied"},
        {"train.minibatch-size": 48, "train.max-minibatch-size": 16},
    ],
)
def test_a_nan_reward_stops_the_run_and_keeps_the_last_sound_checkpoint(
    train_command, monkeypatch, settings
):
    monkeypatch.setenv("TOY_NAN_REWARD_0", "20")
    job = train_command({"train.checkpoint-interval": 1}, settings)
    assert job.finish() == 1
    assert "reward that is NaN" in job.output and "last sound checkpoint" in job.output
    assert "Traceback" not in job.output and "Saved" not in job.output
    assert saved_epoch() == 2
    for path in Path("experiments").rglob("*.pt"):
        weights = load(path).get("model_state_dict") or load(path)
        assert all(weight.isfinite().all() for weight in weights.values())


@pytest.mark.parametrize(
    ("env", "rate", "cause"),
    [
        ("CartPole-v1", 1e30, r"learning_rate \(1e\+30\) is too high"),
        ("tally", 0.01, "observation"),
    ],
)
def test_other_causes_are_told_apart_and_closing_saves_nothing(env, rate, cause):
    args = toy_args({"train.learning-rate": rate})
    if env != "tally":
        args |= {"env_factory": "gymnasium:make", "env": {"id": env}, "policy_class": None}
        args["vec"].update(num_envs=8, batch_size=8)
    vecenv = pufferl.load_env(env, args)
    trainer = pufferl.PuffeRL(args["train"], vecenv, pufferl.load_policy(args, vecenv))
    if env == "tally":
        vecenv.observations[:, -1] = float("nan")
    with pytest.raises(FloatingPointError, match=cause):
        advance(trainer, 3)
    with pytest.raises(FloatingPointError, match="were not saved"):
        trainer.close()
    assert not list(Path().rglob("*.pt"))
