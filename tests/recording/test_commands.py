"""`--record` on the real commands, and the example."""

import io
import os
import re
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

from puffer_ext.cli.main import main
from puffer_ext.files import Recording
from puffer_ext.files.report import inspect_path
from tests.limits import file_size_limit
from tests.recording.envs import assert_equal_to_log
from tests.trainer.support import PATIENCE, ROOT, bits, flags, fork_ranks, in_fork, load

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
    assert (report["whole"], report["ranks"], report["shards"]) == (True, 2, 4)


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
