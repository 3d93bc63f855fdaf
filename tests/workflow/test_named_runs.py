"""Runs that are named, repeated from their config.ini, and compared."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from puffer_ext import pufferl
from puffer_ext.trainer.config.files import upstream_envs
from puffer_ext.trainer.config.loading import load_command
from puffer_ext.trainer.config.remembered import remember
from puffer_ext.trainer.config.writing import config_text
from tests.trainer.support import (
    ENDLESS,
    TOY,
    WORKERS,
    advance,
    bits,
    build,
    flags,
    fork_command,
    load,
    metrics,
    run_dirs,
    toy_args,
)
from tests.workflow.toys import ROOT, toy_flags

FIXTURES = ROOT / "tests/fixtures/checkpoint_v1"


@pytest.fixture
def train(command):
    def run(name, *argv):
        status, _, errors = command("train", *argv, "--run-name", name)
        assert status == 0, errors
        return bits(load(f"experiments/{name}.pt"))

    return run


@pytest.fixture
def runs(command):
    return lambda: {run["name"]: run for run in json.loads(command("runs", "--json")[1])}


@pytest.mark.parametrize("name", ["none", "007", "a b.c", "[red]100%$(x)", "läuft"])
def test_the_name_is_the_folder(name, train, command):
    train(name, "tally", *flags(TOY))
    assert run_dirs() == [Path("experiments", name)]
    assert command("eval", f"experiments/{name}.pt", "--episodes=1")[0] == 0
    assert command("runs")[1].splitlines()[1].startswith(f"{name}  ")


@pytest.mark.parametrize(
    "name", ["", "..", ".a", "a/b", "/a", "a\\b", "~", "a\nb", "a" * 201, "latest", "a.pt", "-a"]
)
def test_any_other_name_is_refused_before_an_env_is_made(name):
    args = toy_args() | {"run_name": name, "env_factory": pytest.fail}
    with pytest.raises(ValueError, match="--run-name"):
        pufferl.train("tally", args)
    assert not os.listdir()


def test_a_name_is_taken_once(train, command):
    first = train("a", "tally", *flags(TOY))
    status, _, errors = command("train", "tally", "--env-factory=no:such", "--run-name=a")
    assert status == 2 and "train --resume experiments/a" in errors
    assert "would be ignored" in command("train", "--resume=latest", "--run-name=b")[2]
    assert train("a", "--resume=latest") == first
    shutil.rmtree("experiments/a")
    assert "is taken" in command("train", "tally", *flags(TOY), "--run-name=a")[2]
    assert "--run-name" in command("sweep", "tally", *flags(TOY), "--run-name=b")[2]


def test_a_run_that_fails_at_once_leaves_its_name_free(train):
    broken = toy_flags("Counter", "--env.fault=raise", "--run-name=a", "--tensorboard")
    with pytest.raises(RuntimeError, match="reactor"):
        pufferl.train("toy", pufferl.load_config("toy", broken))
    train("a", "toy", *toy_flags("Counter"))


@pytest.mark.parametrize(
    "argv",
    [
        ["my tally", *flags(TOY, {"train.seed": 3, "record": "steps"})],
        ["tally", *flags(TOY, WORKERS, {"vec.num-workers": "auto"})],
        ["CartPole-v1", "--train.total-timesteps=2048", "--train.final-eval-epochs=0"],
        ["CartPole-v1", "--train.total-timesteps=256", "--train.final-eval-epochs=0"],
        ["corridor", "--config", ROOT / "examples/puffer_gymnasium.ini", "--env.length=5"],
    ],
    ids=["recorded", "workers", "the command's defaults", "a shorter horizon", "own code"],
)
def test_the_config_alone_gives_the_same_weights(argv, train, command):
    first = train("a", *argv)
    recorded = sorted(Path().glob("steps/*"))
    text = Path("experiments/a/config.ini").read_text()
    assert not any(f"\n{key} =" in text for key in ("run_name", "resume", "record"))
    assert ("num_workers = auto" in text) == ("backend = Serial" in text)
    status, output, errors = command("train", "--config", "experiments/a/config.ini")
    assert (status, errors) == (0, "")
    assert bits(load(output.split()[-1])) == first
    assert len(run_dirs()) == 2 and sorted(Path().glob("steps/*")) == recorded


def test_the_config_keeps_the_first_weights_and_follows_a_resume(train):
    start = train("start", "tally", *flags(TOY))
    tuned = train("tuned", "tally", *flags(TOY), "--load-model-path=latest")
    assert train("again", "--config=experiments/tuned/config.ini") == tuned != start
    assert train("by folder", "tally", *flags(TOY), "--load-model-path=experiments/start") == tuned
    train("start", "--resume=start", "--train.total-timesteps=512")
    assert train("still", "--config=experiments/by folder/config.ini") == tuned
    train("tuned", "--resume=experiments/tuned", "--train.total-timesteps=512")
    assert "# It was resumed" in Path("experiments/tuned/config.ini").read_text()
    args = load_command("train", ["--config=experiments/tuned/config.ini"])[1]
    assert args["train"]["total_timesteps"] == 512
    assert args["load_model_path"].endswith("start/model_000006.pt")


def test_a_config_of_the_users_own_is_neither_replaced_nor_hides_runs(train, runs):
    train("a", "tally", *flags(TOY))
    for path in (Path("experiments/a/config.ini"), Path("experiments/config.ini")):
        path.write_text("[train]\ntotal_timesteps = 512\n")
    with pytest.warns(UserWarning, match="a file of your own"):
        train("a", "--resume=a", "--config=experiments/a/config.ini")
    assert Path("experiments/a/config.ini").read_text() == path.read_text()
    assert [(run["name"], run["steps"]) for run in runs().values()] == [("a", 512)]


def test_what_only_a_script_knew_does_not_spoil_the_config(train, command):
    args = toy_args({"run-name": "a"}) | {"notes": "hi"}
    args["train"]["my_coef"] = 3
    pufferl.train("tally", args)
    assert train("b", "--config=experiments/a/config.ini") == bits(load("experiments/a.pt"))
    args["run_name"] = "c"
    pufferl.train("tally", args, vecenv=pufferl.load_env("tally", args))
    assert train("d", "--config=experiments/c/config.ini") == bits(load("experiments/c.pt"))
    assert command("eval", "c", "--episodes=1")[0] == 0


def test_a_run_of_an_earlier_release_differs_only_where_it_does(train, runs):
    shutil.copytree(FIXTURES / "remembering", "experiments/old")
    train("new", "tally", *flags(TOY, {"policy.hidden-size": 1, "train.seed": 7}))
    assert runs()["new"]["differences"] == {"train.seed": 7}


def test_a_frozen_config_still_trains(train):
    moved = "--trainer-class", "tests.trainer.subclasses:Counting"
    assert train("a", "--config", FIXTURES / "extra_state/config.ini", *moved)
    assert metrics("experiments/a")[-1]["epoch"] == 2


def read_back(name, args, path):
    values = remember(args)["values"] | {"env_name": name}
    path.write_text(config_text(values, [], []))
    return load_command("train", ["--config", str(path)])[1]


def test_every_config_of_pufferlibs_reads_back(tmp_path):
    for name in {path: name for name, path in upstream_envs().items()}.values():
        args = pufferl.load_config(name, [])
        args["train"]["anneal_lr"] = bool(args["train"]["anneal_lr"])
        again = read_back(name, args, tmp_path / "config.ini")
        for key in ("package", "policy_name", "rnn_name", "env", "policy", "rnn", "vec", "train"):
            assert again[key] == args[key], (name, key)


LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=9)
)
TEXTS = st.text("a1 #;'\"[]=%\\.", max_size=6) | st.sampled_from(["None", "true", "1e3"])


@given(st.recursive(LEAVES | TEXTS, lambda part: st.lists(part) | st.dictionaries(TEXTS, part)))
def test_any_argument_of_an_env_reads_back_or_is_named(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "any.ini"
    values = {"env_name": "toy", "env_factory": "a:b", "env.Some_key": value}
    path.write_text(text := config_text(values, [], []))
    found = load_command("train", ["--config", str(path)])[1]["env"]
    assert found == {"Some_key": "<python object>" if "objects: env.Some_key" in text else value}


def test_a_loop_of_ones_own_remembers_what_it_was_built_from(command):
    args = pufferl.load_config("toy", toy_flags("Counter"))
    args["env"]["pay"] = 3
    trainer = build(args, "toy")
    args["env"]["pay"] = 4
    advance(trainer, 2)
    weights = bits(load(trainer.close()))
    _, output, errors = command("eval", trainer.run_dir, "--json")
    assert json.loads(output.splitlines()[-1])["mean"] == 15 and "Using the settings" in errors
    output = command("train", "--config", trainer.run_dir / "config.ini")[1]
    assert bits(load(output.split()[-1])) == weights


def test_a_run_that_stored_too_little_says_so(command):
    errors = command("eval", FIXTURES / "adam", *flags(TOY, {"policy.hidden-size": 1}))[2]
    assert "does not hold all of its settings" in errors and "Using the settings" not in errors


def test_runs_shows_how_those_of_one_env_differ(train, runs, command):
    train("a", "toy", *toy_flags("Counter", "--env.pay=2"))
    train("b", "toy", *toy_flags("Counter", "--train.gamma=0.5"))
    train("c", "tally", *flags(TOY))
    found = runs()
    assert found["a"]["differences"] == {"env.pay": 2, "train.gamma": 0.97}
    assert found["b"]["differences"] == {"env.pay": None, "train.gamma": 0.5}
    assert [(run["env"], run["steps"], run["metric"], run["score"]) for run in found.values()] == [
        ("toy", 64, "episode_return", 10),
        ("toy", 64, "episode_return", 5),
        ("tally", 384, "score", 0),
    ]
    last = metrics("experiments/c")[-1]
    assert found["c"]["saved_bytes"] == last["memory/raw_bytes"] - last["memory/held_bytes"] > 0
    assert command("runs", "experiments/c")[1].split()[-1] == "finished"
    row = command("runs")[1].splitlines()[2].split()
    assert " ".join(row[:4] + row[-3:]) == "b toy 64 5 finished env.pay=None train.gamma=0.5"


@pytest.mark.parametrize("name", ["trainer_state.pt", "metrics.jsonl", "config.ini"])
@pytest.mark.parametrize("damage", ["flipped", "zeroed"])
def test_runs_lists_a_damaged_one_beside_the_others(name, damage, train, runs, command):
    train("a", "tally", *flags(TOY))
    path = shutil.copytree("experiments/a", Path("experiments/b")) / name
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0x80
    path.write_bytes(data if damage == "flipped" else bytes(99) + b"\n")
    assert [run["state"] for run in runs().values()] == ["finished", "damaged"]
    assert f"b is damaged in {name}" in command("runs")[1]


@pytest.mark.parametrize(
    ("how", "state"), [(signal.SIGTERM, "stopped"), (signal.SIGKILL, "unsaved")]
)
def test_runs_knows_one_that_is_running(how, state, runs):
    argv = flags(TOY, WORKERS, ENDLESS, {"run-name": "a", "train.checkpoint-interval": 10**9})
    job = fork_command(["train", "tally", *argv], Path("log"))
    try:
        job.wait_until(lambda: Path("experiments/a").exists() and runs().get("a", {}).get("steps"))
        assert (runs()["a"]["state"], runs()["a"]["env"]) == ("running", "tally")
        job.process.send_signal(how)
        job.finish()
    finally:
        job.kill()
    assert runs()["a"]["state"] == state


class Trap:
    def __reduce__(self):
        return Path("sprung").touch, ()


def test_runs_reads_old_and_other_runs_with_no_framework_and_runs_no_code():
    shutil.copytree(FIXTURES, "experiments")
    Path("experiments/stock").mkdir()
    torch.save({"global_step": 7, "optimizer": Trap()}, "experiments/stock/trainer_state.pt")
    script = (
        "import sys; from puffer_ext.cli.main import main; main(['runs', '--json']);"
        "assert not {'torch', 'numba', 'numpy', 'pufferlib'} & set(sys.modules)"
    )
    found = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    states = {run["name"]: (run["env"], run["steps"], run["state"]) for run in found}
    assert states["remembering"] == ("tally", 384, "finished")
    assert states["muon"][0] == "tally" and states["stock"] == (None, 7, "stock")
    assert not Path("sprung").exists()


def test_runs_needs_a_folder(command):
    assert command("runs")[0] == 2
    assert command("runs", ".")[:2] == (0, "There is no run in ..\n")


def test_tensorboard_has_the_logs_and_a_resume_goes_on_from_its_step(train):
    train("a", "tally", *flags(TOY, {"train.final-eval-epochs": 9}), "--tensorboard")
    first = metrics("experiments/a")
    train("a", "--resume=latest", "--train.total-timesteps=512")
    lines = metrics("experiments/a")
    lines.remove(first[-1])  # the first final evaluation, whose steps are taken again
    board = EventAccumulator("experiments/a").Reload()
    for name in ("losses/value_loss", "memory/ratio", "environment/score"):
        expected = [(line["agent_steps"], pytest.approx(line[name])) for line in lines]
        assert [(event.step, event.value) for event in board.Scalars(name)] == expected


def test_a_missing_tensorboard_is_named_before_training(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    status, _, errors = command("train", "tally", *flags(TOY), "--tensorboard")
    assert status == 2 and "pip install tensorboard" in errors and not os.listdir()
