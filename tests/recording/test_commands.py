"""`--record` on the real commands, and the example."""

import io
import json
import os
import re
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path

import gymnasium
import pytest

from puffer_ext import vector
from puffer_ext.cli.main import main
from puffer_ext.files import Recording
from puffer_ext.files.recording import shard_paths
from puffer_ext.files.report import inspect_path
from puffer_ext.files.vecenv import record
from puffer_ext.pufferl import PuffeRL
from tests.limits import file_size_limit
from tests.recording.envs import Solo, assert_equal_to_log
from tests.trainer.support import (
    PATIENCE,
    ROOT,
    bits,
    flags,
    fork_command,
    fork_ranks,
    in_fork,
    load,
)

SETTINGS = {
    "env-factory": "tests.recording.envs:Solo",
    "policy-class": "tests.recording.envs:Policy",
    "env.log": ".",
    "vec.backend": "Serial",
    "vec.num-envs": 4,
    "vec.batch-size": 4,
    "train.device": "cpu",
    "train.optimizer": "adam",
    "train.bptt-horizon": 8,
    "train.minibatch-size": 32,
    "train.total-timesteps": 128,
    "train.final-eval-epochs": 1,
}
RECORD = {"record": "recording"}
WORKERS = {
    "vec.backend": "Multiprocessing",
    "vec.num-workers": 2,
    "vec.batch-size": 2,
    "vec.overwork": True,
}


@pytest.fixture(autouse=True)
def in_temp_dir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(command, *groups):
    return in_fork(main, [command, "lives", *flags(SETTINGS, *groups)])


def test_train_records_its_steps_and_learns_the_same_weights():
    assert run("train", RECORD, {"train.data-dir": "with"}) == 0
    assert_equal_to_log(Recording("recording"), ".", agents=4)
    assert run("train", {"train.data-dir": "without"}) == 0
    recorded, plain = (next(Path(name).glob("*.pt")) for name in ("with", "without"))
    assert bits(load(recorded)) == bits(load(plain))


@pytest.mark.parametrize("variant", [{}, WORKERS])
def test_a_killed_run_has_recorded_every_step_up_to_its_checkpoint(variant):
    often = {"train.checkpoint-interval": 2, "train.total-timesteps": 192}

    def kill_in_epoch_six():
        evaluate = PuffeRL.evaluate
        PuffeRL.evaluate = lambda self: evaluate(self) if self.epoch < 5 else os._exit(9)

    argv = ["train", "lives", *flags(SETTINGS, RECORD, variant, often)]
    assert fork_command(argv, Path("log"), kill_in_epoch_six).finish() == 9
    report = inspect_path(Path("recording"))
    assert (report["whole"], report["steps"]) == (True, 4 * 32 - 4)  # the first shows no step
    logged = {line for path in Path().glob("*.jsonl") for line in path.read_text().splitlines()}
    for batch in Recording("recording").batches():
        rows = zip(*(field.tolist() for field in batch[:6]), strict=True)
        assert {json.dumps(row) for row in rows} <= logged
    last = shard_paths("recording")[-1]
    assert in_fork(main, ["train", "--resume=latest"]) == 0
    report = inspect_path(Path("recording"))
    assert (report["whole"], report["steps"]) == (True, 7 * 32 - 8)
    last.unlink()
    assert not inspect_path(Path("recording"))["whole"]


def test_shards_past_the_last_checkpoint_are_no_damage():
    vecenv = record(vector.make(Solo, ["."]), "recording")
    for _ in range(2):
        vecenv.reset()
        vecenv.step([0])
        vecenv.flush_recording()
    vecenv.step([0])
    vecenv.reset()  # which writes a shard and no ending
    assert inspect_path(Path("recording"))["whole"]


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        (["Other-v0"], "the env (CartPole-v1 and Other-v0)"),
        (["CartPole-v1", "--env.max-episode-steps=5"], "env.max_episode_steps (unset and 5)"),
    ],
)
def test_a_folder_takes_only_one_env(other, difference, capsys, monkeypatch):
    spec = replace(gymnasium.spec("CartPole-v1"), id="Other-v0")
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    brief = ["--record=recording", "--episodes=1", "--train.total-timesteps=64"]
    assert main(["train", "CartPole-v1", *brief, "--train.final-eval-epochs=0"]) == 0
    assert main(["eval", "latest", *brief, "--train.seed=3"]) == 0
    before = os.listdir("recording")
    assert main(["train", *other, *brief]) == 2
    assert difference in capsys.readouterr().err and os.listdir("recording") == before


def test_eval_records_its_steps():
    party = {"env-factory": "tests.recording.envs:Party", "episodes": 6}
    assert run("eval", RECORD, party) == 0
    assert_equal_to_log(Recording("recording"), ".", agents=3)


def test_a_full_disk_ends_the_command_with_the_cause():
    def evaluate():
        with file_size_limit(1000), redirect_stdout(io.StringIO()) as out, redirect_stderr(out):
            status = main(["eval", "puffer_squared", "--record=recording", "--train.device=cpu"])
        return status, out.getvalue()

    status, message = in_fork(evaluate)
    assert status == 1
    assert re.search(r"Could not write .*rank000.*: File too large", message)
    assert not os.listdir("recording")


def test_two_ranks_with_workers_record_one_set_each():
    jobs = fork_ranks([["train", "lives", *flags(SETTINGS, RECORD, WORKERS)]] * 2, ".")
    try:
        assert [job.finish() for job in jobs] == [0, 0], jobs[0].output
    finally:
        for job in jobs:
            job.kill()
    assert_equal_to_log(Recording("recording"), ".", agents=8)
    report = inspect_path(Path("recording"))
    assert (report["whole"], report["ranks"], report["shards"]) == (True, 2, 8)


def test_the_example_teaches_dqn_from_a_recording():
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / "record_then_dqn.py"],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    before, after = map(float, re.findall(r"DQN scores (\S+)", done.stdout))
    assert after > max(2 * before, 50)
