"""A run's log files, and the online loggers with their real clients offline."""

import fcntl
import json
import struct
from pathlib import Path

import pytest
import torch
import wandb
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from wandb.proto.wandb_internal_pb2 import Record

from puffer_ext import pufferl
from puffer_ext.errors import UsageError
from puffer_ext.runs.liveness import LOCK_NAME, is_running
from puffer_ext.trainer import jsonl
from puffer_ext.trainer.loggers import TensorBoard
from puffer_ext.trainer.upstream.library import stock
from tests.trainer.support import advance, build, toy_args
from tests.workflow.toys import toy_flags


@pytest.fixture(autouse=True)
def fresh_client():
    yield
    wandb.teardown()  # it keeps the first test's folder otherwise


def wandb_records(path):
    """The file is a LevelDB log: blocks of 32 KiB, in which each piece has a 7-byte header."""
    data, at, message = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
        size, kind = struct.unpack_from("<HB", data, at + 4)
        message, at = message + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(message)
            message = b""


def wandb_history(run_id):
    paths = sorted(Path("wandb").glob(f"offline-run-*/run-{run_id}.wandb*"))
    rows = [record.history.item for path in paths for record in wandb_records(path)]
    return [
        {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in row}
        for row in rows
        if row
    ]


def run_dirs():
    return sorted(path for path in Path("experiments").iterdir() if path.is_dir())


def test_a_run_logs_and_its_resume_joins_it(command):
    assert command("train", "toy", *toy_flags("Counter", "--wandb"))[0] == 0
    (run_dir,) = run_dirs()
    last = wandb_history(run_dir.name)[-1]
    assert (last["environment/episode_return"], last["_step"]) == (5, 96)
    assert "losses/value_loss" in last and "memory/ratio" in last
    assert command("train", "--resume", run_dir, "--train.total-timesteps", 160)[0] == 0
    assert run_dirs() == [run_dir]
    assert 5 in [row["epoch"] for row in wandb_history(run_dir.name)]
    assert command("eval", run_dir, "--episodes", 1)[0] == 0
    assert {path.stem for path in Path("wandb").glob("off*/*.wandb")} == {f"run-{run_dir.name}"}


def test_a_named_run_has_its_name_there_too_and_its_resume_finds_it(command):
    assert command("train", "toy", *toy_flags("Counter", "--wandb", "--run-name=mine"))[0] == 0
    assert command("train", "--resume=experiments/mine", "--train.total-timesteps", 160)[0] == 0
    assert run_dirs() == [Path("experiments/mine")]
    paths = sorted(Path("wandb").glob("off*/*.wandb"))
    assert len({path.stem for path in paths}) == 1
    assert "mine" in [record.run.display_name for record in wandb_records(paths[0])]


def test_the_exported_logger_serves_a_loop_of_ones_own():
    args = pufferl.load_config("toy", toy_flags("Counter"))
    logger = pufferl.WandbLogger(args)
    logs = pufferl.train("toy", args, logger=logger)
    assert wandb_history(logger.run_id)[-1]["agent_steps"] == logs[-1]["agent_steps"]


def test_a_logger_of_the_later_branch_gets_what_it_asks_for(command, monkeypatch):
    """That branch is on no index, so the released logger is given its two demands."""
    start, close, seen = stock.WandbLogger.__init__, stock.WandbLogger.close, []

    def later_start(self, args, *rest):
        seen.append(args["no_model_upload"])
        start(self, args, *rest)

    def later_close(self, model_path, early_stop):
        seen.append(early_stop)
        close(self, model_path)

    monkeypatch.setattr(stock.WandbLogger, "__init__", later_start)
    monkeypatch.setattr(stock.WandbLogger, "close", later_close)
    assert command("train", "toy", *toy_flags("Counter", "--wandb"))[0] == 0
    assert seen == [False, False]


def test_a_run_that_fails_is_not_joined_by_the_next():
    with pytest.raises(RuntimeError, match="the reactor leaks"):
        flags = toy_flags("Counter", "--wandb", "--env.fault", "raise")
        pufferl.train("toy", pufferl.load_config("toy", flags))
    assert wandb.run is None


def test_load_id_starts_a_new_run(command, monkeypatch):
    assert command("train", "toy", *toy_flags("Counter", "--wandb"))[0] == 0
    (first,) = run_dirs()
    files = {path: path.read_bytes() for path in first.iterdir()}
    flags = toy_flags("Counter", "--wandb", "--load-id", first.name, "--train.learning-rate", 0)
    status, _, errors = command("train", "toy", *flags)
    assert status == 2 and "cannot fetch a model" in errors

    # Only the download needs the service.
    monkeypatch.setattr(
        pufferl.WandbLogger, "download", lambda self: f"experiments/{self.run_id}.pt"
    )
    assert command("train", "toy", *flags)[0] == 0
    (second,) = set(run_dirs()) - {first}
    assert {path: path.read_bytes() for path in first.iterdir()} == files
    old, new = (torch.load(f"{run_dir}.pt") for run_dir in (first, second))
    assert all(torch.equal(old[name], new[name]) for name in old)


def test_neptune_is_refused_and_a_run_that_used_it_still_repeats(command):
    status, _, errors = command("train", "toy", *toy_flags("Counter", "--neptune"))
    assert status == 2 and "Unknown flag --neptune" in errors
    with pytest.raises(UsageError, match="service has closed"):
        pufferl.train("tally", toy_args() | {"neptune": True})
    Path("config.ini").write_text(
        "# puffer-ext run config, version 1\n[base]\nneptune = True\nneptune_name = me\ntag = kept"
    )
    args = pufferl.load_config("puffer_breakout", ["--config", "config.ini"])
    assert (args["neptune"], args["tag"]) == (False, "kept")


def test_a_run_locks_no_file_that_holds_data():
    """On an SMB mount such a lock would block the run's own writes, and every reader."""
    trainer = build(toy_args())
    trainer.last_log_time = 0
    advance(trainer, 1)
    trainer.save_checkpoint()
    assert is_running(trainer.run_dir)
    paths = set(trainer.run_dir.iterdir()) - {trainer.run_dir / LOCK_NAME}
    assert trainer.run_dir / "metrics.jsonl" in paths
    for path in paths:
        with open(path, "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    trainer.release()
    assert not is_running(trainer.run_dir)


@pytest.mark.parametrize("by_earlier_release", [False, True])
def test_both_of_tensorboards_loaders_show_a_repeated_step_once(by_earlier_release, tmp_path):
    first, resumed = TensorBoard(tmp_path, 0), TensorBoard(tmp_path, 3)
    if by_earlier_release:
        first._writer = TensorBoard.writer_class()(tmp_path)
    for step in range(1, 6):
        first.add({"x": 0}, step)
    (path,) = tmp_path.iterdir()
    path.rename(tmp_path / "events.out.tfevents.0")  # the loaders go by the order of names
    for step in range(4, 7):
        resumed.add({"x": 1}, step)
    # Neither is closed, as after a kill.
    plain = event_accumulator.EventAccumulator(str(tmp_path)).Reload().Scalars("x")
    served = plugin_event_accumulator.EventAccumulator(str(tmp_path)).Reload().Tensors("x")
    first.close(), resumed.close()
    assert [event.value for event in plain] == [0, 0, 0, 1, 1, 1]
    assert [event.step for event in served] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("1\n2\n3\n4\n", "1\n2\n"),
        ('1\n3\n{"cut', "1\n"),
        ("3\n4", ""),
        ("1\n2", "1\n2"),
        ("3\ndamaged\n4\n", "3\ndamaged\n"),
    ],
)
def test_only_the_stale_end_of_a_log_is_dropped(text, kept):
    path = Path("log")
    jsonl.drop_last(path, bool)
    assert not path.exists()
    path.write_text(text)
    jsonl.drop_last(path, lambda epoch: epoch > 2)
    assert path.read_text() == kept
