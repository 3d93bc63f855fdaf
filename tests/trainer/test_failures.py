"""`puffer-ext train` when it is stopped or something breaks: it ends, says why, and resumes."""

import errno
import os
import signal
import stat
from itertools import count

import pytest

from tests.trainer import toys
from tests.trainer.support import (
    BATCH,
    ENDLESS,
    WORKERS,
    bits,
    load,
    run_dirs,
    saved_epoch,
    wait_until,
)

EVERY_EPOCH = {"train.checkpoint-interval": 1}
DEADLINE = 30


@pytest.fixture
def assert_resumes(train_command):
    def check(*groups):
        (run_dir,), epoch = run_dirs(), saved_epoch()
        further = {"resume": "latest", "train.total-timesteps": (epoch + 2) * BATCH}
        job = train_command(*groups, further)
        assert job.finish() == 0, job.output
        assert f"Resuming at epoch {epoch}:" in job.output
        assert (run_dirs(), saved_epoch()) == ([run_dir], epoch + 2)
        assert not list(run_dir.glob(".*.partial"))

    return check


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_exits_non_zero(train_command, assert_resumes, number, kill):
    job = train_command(WORKERS, ENDLESS, {"train.checkpoint-interval": 10**6})
    job.wait_until(lambda: "epoch " in job.output)
    kill(job.process.pid, number)
    assert job.finish(DEADLINE) == 128 + number
    assert f"Stopped by {number.name} and saved epoch {saved_epoch()}" in job.output
    assert "Traceback" not in job.output
    state = load(run_dirs()[0] / "trainer_state.pt")
    assert state["global_step"] == state["update"] * BATCH > 0
    assert_resumes(WORKERS)


def signal_at_call(owner, name, call, number):
    def arm():
        original, calls = getattr(owner, name), count(1)

        def hooked(*args):
            if next(calls) == call:
                os.kill(os.getpid(), number)
            return original(*args)

        setattr(owner, name, hooked)

    return arm


# In the third update, which must finish, and in the fourth rollout, which is dropped.
@pytest.mark.parametrize("moment", [(toys.Policy, "forward", 5), (toys.Tally, "step", 28)])
def test_a_run_that_had_a_signal_ends_as_if_unbroken(train_command, moment):
    first = train_command(before=signal_at_call(*moment, signal.SIGTERM))
    assert first.finish() == 143
    assert saved_epoch() == 3
    assert train_command({"resume": "latest"}).finish() == train_command().finish() == 0
    resumed, unbroken = (bits(load(f"{run_dir}.pt")) for run_dir in run_dirs())
    assert resumed == unbroken


def test_a_signal_does_not_wait_for_the_rollout(train_command):
    long_rollout = {"train.batch-size": BATCH * 10**4}
    arm = signal_at_call(toys.Tally, "step", 3, signal.SIGINT)
    job = train_command(ENDLESS, long_rollout, before=arm)
    assert job.finish(DEADLINE) == 130
    assert saved_epoch() == 0


def test_a_second_ctrl_c_ends_a_run_whose_env_is_stuck(train_command, monkeypatch):
    monkeypatch.setenv("TOY_DELAY_0", "1000")
    job = train_command(WORKERS)
    job.wait_until(lambda: "Training" in job.output)

    def press_until_it_ends():
        os.killpg(job.process.pid, signal.SIGINT)
        return "interrupted" in job.output

    wait_until(press_until_it_ends, DEADLINE)
    assert job.finish(DEADLINE) != 0


def test_a_killed_worker(train_command, assert_resumes):
    job = train_command(WORKERS, ENDLESS, EVERY_EPOCH)
    job.wait_until(lambda: saved_epoch() > 0)
    worker = job.descendants()[0]
    worker.kill()
    assert job.finish(DEADLINE) == 1
    assert f"(pid {worker.pid}) was killed by SIGKILL" in job.output
    assert_resumes(WORKERS)


def test_an_exception_in_the_policy(train_command, assert_resumes):
    job = train_command(
        WORKERS, ENDLESS, EVERY_EPOCH, before=lambda: os.environ.update(TOY_FAIL_AFTER="5")
    )
    wait_until(lambda: "Traceback" in job.output or "error" in job.output)
    assert job.finish(DEADLINE) == 1
    assert "ArithmeticError: the policy broke" in job.output
    assert saved_epoch() == 2
    assert_resumes(WORKERS)


# After config.ini, each checkpoint renames two files into place: the model, then the state.
@pytest.mark.parametrize("rename", [6, 7])
def test_sigkill_during_a_checkpoint(train_command, assert_resumes, rename):
    arm = signal_at_call(os, "replace", rename, signal.SIGKILL)
    job = train_command(WORKERS, EVERY_EPOCH, before=arm)
    assert job.finish(DEADLINE) == -signal.SIGKILL
    assert saved_epoch() == 2
    assert list(run_dirs()[0].glob(".*.partial"))
    assert_resumes(WORKERS)


def test_a_full_disk_is_named_and_keeps_the_last_checkpoint(train_command, assert_resumes):
    def fill_disk_after_epoch_two():
        def fsync(descriptor):
            if saved_epoch() == 2 and not stat.S_ISDIR(os.fstat(descriptor).st_mode):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        os.fsync = fsync

    job = train_command(EVERY_EPOCH, before=fill_disk_after_epoch_two)
    assert job.finish(DEADLINE) == 1
    assert "model_000003.pt: No space left on device" in job.output
    assert_resumes()


UPSTREAMS_WORKERS = """
from puffer_ext import pufferl
import pufferlib.vector
from tests.trainer import toys

vecenv = pufferlib.vector.make(toys.Tally, backend="Multiprocessing", num_envs=1)
config = pufferl.load_config("default")["train"] | {"minibatch_size": 64, "device": "cpu"}
trainer = pufferl.PuffeRL(config, vecenv, toys.Policy(None))
trainer.evaluate()
"""


@pytest.mark.parametrize(
    ("fault", "messages"),
    [
        ("raise LookupError('the script broke')", ["LookupError: the script broke"]),
        (
            "vecenv.processes[0].kill(); trainer.evaluate()",
            ["WorkerError: Env worker 0", "was killed by SIGKILL"],
        ),
    ],
)
def test_a_failure_ends_a_script_even_with_upstreams_own_workers(python, fault, messages):
    job = python("-c", UPSTREAMS_WORKERS + fault)
    wait_until(lambda: "Traceback" in job.output)
    assert job.finish(DEADLINE) == 1
    for message in messages:
        assert message in job.output
