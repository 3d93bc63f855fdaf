"""`puffer-ext train`, as a user types it."""

from pathlib import Path

import pytest

from puffer_ext.cli.main import main
from tests.trainer.support import TOY, WORKERS, bits, flags, load, run_dirs

BREAKOUT = {"vec.num-envs": 2, "env.num-envs": 8, "train.minibatch-size": 512}


def test_an_ocean_env_trains_quietly_and_leaves_only_its_run(python, tmp_path):
    argv = flags(BREAKOUT, {"train.total-timesteps": 4096, "train.final-eval-epochs": 2})
    job = python("-m", "puffer_ext.pufferl", "train", "puffer_breakout", *argv)
    assert job.finish() == 0, job.output
    (run_dir,) = run_dirs()
    lines = [line for line in job.output.splitlines() if "compiling kernels" not in line]
    expected = ("Training puffer_breakout", "epoch ", "Final evaluation", "The env", "Saved")
    assert all(line.startswith(expected) for line in lines), job.output
    assert "epoch 4 | " in lines[-2]
    assert "483.3 kB dense" in lines[-2]
    assert lines[-1] == f"Saved the weights to {run_dir}.pt"
    assert bits(load(f"{run_dir}.pt")) == bits(load(run_dir / "model_000004.pt"))
    assert {path.name for path in tmp_path.iterdir()} == {"experiments", "job_0.log"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train.compression": "zsdt"}, "Did you mean 'zstd'"),
        ({"train.compression": "gzip12"}, "12"),
        ({"train.batch-size": 96}, "64 or 128"),
        ({"train.total-timesteps": 10}, "at least 64"),
        ({"train.device": "cuda:99"}, "--train.device cpu"),
        ({"resume": "latest"}, "no puffer-ext checkpoint of tally"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(train_command, change, message):
    job = train_command(WORKERS, {"record": "recording"}, change)
    assert job.finish() == 2
    (line,) = job.output.splitlines()
    assert message in line
    assert not Path("experiments").exists() and not Path("recording").exists()


def test_a_data_dir_that_cannot_be_written_is_named_before_training(capsys):
    Path("taken").touch()
    assert main(["train", "tally", *flags(TOY, {"train.data-dir": "taken"})]) == 2
    output = capsys.readouterr()
    assert "train.data_dir" in output.err and "taken" in output.err
    assert not output.out


def test_recording_changes_no_weights(train_command):
    assert train_command(WORKERS).finish() == 0
    assert train_command(WORKERS, {"record": "recording"}).finish() == 0
    plain, recorded = (bits(load(f"{run_dir}.pt")) for run_dir in run_dirs())
    assert plain == recorded
    assert main(["inspect", "recording"]) == 0
