"""Secrets, strangers' runs, damaged weights, and what a run could not store."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import wandb

from puffer_ext import pufferl, vector
from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.runs.liveness import RunningMark
from puffer_ext.trainer.config.loading import load_command
from puffer_ext.trainer.policies import _read_weights
from puffer_ext.trainer.sweep import results
from puffer_ext.trainer.sweep.trial import TrialError
from tests.trainer.support import advance, bits, load
from tests.workflow.toys import Counter, Plain, toy_flags

RUN = Path("experiments/a")
GUARDED = toy_flags("Counter", "--env-factory=tests.workflow.payers:guarded")
KEYS = ["--env.API-key=hunter2", "--env.login={'db': [{'password': 'hunter2'}]}"]
AGAIN = (["eval", "a"], ["train", "--resume=a"], ["train", "--config=experiments/a/config.ini"])


def files_with(text):
    return [path for path in Path().rglob("*") if path.is_file() and text in path.read_bytes()]


def store(**values):
    state = load(RUN / "trainer_state.pt")
    state["config"]["values"] |= values
    torch.save(state, RUN / "trainer_state.pt")


@pytest.fixture
def trained(command):
    assert command("train", "toy", *toy_flags("Counter", "--run-name=a"))[0] == 0


def test_a_secret_is_in_no_file_and_must_be_given_again(command, monkeypatch):
    argv = ["train", "toy", *GUARDED, *KEYS, "--env.pad-token=None", "--run-name=a"]
    monkeypatch.setattr(sys, "argv", ["puffer-ext", *argv])
    try:
        assert command(*argv, "--wandb", "--record=steps")[0] == 0
    finally:
        wandb.teardown()
    assert any(path.suffix == ".wandb" for path in files_with(b"<secret>"))
    store(wandb=False)
    for again in AGAIN:
        status, _, errors = command(*again)
        assert status == 2 and "Give --env.API-key, --env.login again" in errors
        status, *said = command(*again, "--env.api-key=hunter2-rotated", KEYS[1], "--wandb=no")
        assert status == 0 and "hunter2" not in str(said)
    assert not files_with(b"hunter2")


def test_nor_does_a_logger_that_a_script_built_send_it(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script.py", *KEYS])
    try:
        pufferl.WandbLogger(pufferl.load_config("toy", [*GUARDED, *KEYS])).wandb.finish()
    finally:
        wandb.teardown()
    assert files_with(b"<secret>") and not files_with(b"hunter2")


def test_nor_is_it_in_a_sweeps_settings_or_the_help(command, capsys):
    args = load_command("sweep", ["toy", *GUARDED, *KEYS])[1]
    results.begin(Path("sweep-1.jsonl"), "toy", args)
    assert not files_with(b"hunter2")
    assert "Give --env.API-key" in command("sweep", "--resume=sweep-1.jsonl")[2]
    with pytest.raises(SystemExit):
        command("train", "toy", *GUARDED, *KEYS, "--help-all")
    assert "hunter2" not in capsys.readouterr().out


def test_nor_in_the_results_when_a_trials_error_quotes_it(command, monkeypatch):
    def trial(env_name, args):
        raise TrialError(f"raised with kwargs ({args['env']})")

    monkeypatch.setattr("puffer_ext.trainer.sweep.command.run_trial", trial)
    assert command("sweep", "toy", *GUARDED, *KEYS, "--max-runs=1")[0] == 2
    assert files_with(b"raised with kwargs") and not files_with(b"hunter2")


def test_a_secret_that_an_earlier_release_stored_works_once_and_is_not_shown(command):
    assert command("train", "toy", *GUARDED, "--env.api-key=hunter2", "--run-name=a")[0] == 0
    assert command("train", "toy", *toy_flags("Counter"))[0] == 0
    store(**{"env.api_key": "hunter2"})
    (RUN / "config.ini").write_text((RUN / "config.ini").read_text().replace("<secret>", "hunter2"))
    assert "env.api_key=<secret>" in command("runs")[1]
    assert command("train", "--resume=a", "--train.total-timesteps=96")[0] == 0
    assert not files_with(b"hunter2")


def test_a_run_with_its_own_vecenv_is_refused_until_the_env_is_given(command):
    def own():
        return vector.make(Counter, env_kwargs={"pay": 9}, num_envs=4)

    args = pufferl.load_config("CartPole-v1", toy_flags("Counter", "--run-name=a")[2:])
    pufferl.train("CartPole-v1", args, vecenv=own())
    assert pufferl.eval(RUN, vecenv=own()).mean == 45
    resume = pufferl.load_config("CartPole-v1", ["--resume=a", "--train.total-timesteps=96"])
    with pytest.raises(UsageError, match="--env-factory"):
        pufferl.load_env("CartPole-v1", resume)
    pufferl.train("CartPole-v1", resume, vecenv=own())
    for again in AGAIN:
        status, _, errors = command(*again)
        assert status == 2 and "Give --env-factory again" in errors
    for again in AGAIN:
        assert command(*again, "--env-factory=tests.workflow.payers:generous")[0] == 0


def test_a_vecenv_from_other_settings_is_remembered_by_those(command):
    args = pufferl.load_config("toy", toy_flags("Counter", "--run-name=a"))
    pufferl.train("toy", args, vecenv=pufferl.load_env("toy", args | {"env": {"pay": 9}}))
    assert json.loads(command("eval", "a", "--json")[1].splitlines()[-1])["mean"] == 45


def test_so_are_its_own_policy_and_a_loop_that_built_both(command):
    args = pufferl.load_config("CartPole-v1", toy_flags("Counter", "--run-name=a"))
    pufferl.train("CartPole-v1", args, policy=Plain(vector.make(Counter)))
    assert "Give --policy-class again" in command("eval", "a")[2]
    assert command("eval", "a", "--policy-class=tests.workflow.toys:Plain")[0] == 0
    vecenv = vector.make(Counter, num_envs=4)
    trainer = pufferl.PuffeRL(args["train"], vecenv, Plain(vecenv))
    advance(trainer, 1)
    trainer.close()
    assert "Give --env-factory, --policy-class again" in command("eval", trainer.run_dir)[2]


@pytest.mark.parametrize(
    ("values", "flag"),
    [
        ({"env_factory": "os:system", "env.command": "touch sprung"}, "--env-factory"),
        ({"env_factory": "torch:os.system", "env.command": "touch sprung"}, "--env-factory"),
        ({"policy_name": "torch.os.system"}, "--policy-name"),
        ({"env_factory": "gymnasium:make", "env.ID": "this:Env-v0"}, "--env.ID"),
        ({"env_factory": "theirs:make", "code_folders": ["../author"]}, "--code-folders"),
        ({"env_factory": "theirs:make", "code_folders": [f"{RUN}/link"]}, "--code-folders"),
        ({"env_factory": "theirs:make", "code_folders": [str(RUN)]}, "--code-folders"),
        ({"env_factory": "a.theirs:make", "code_folders": ["experiments"]}, "--code-folders"),
        ({"policy_class": "experiments.a.theirs:make"}, "--policy-class"),
        ({"env_factory": "gymnasium:make", "env.id": "experiments.a.theirs:E-v0"}, "--env.id"),
    ],
)
def test_a_strangers_run_cannot_choose_code(values, flag, trained, command, monkeypatch, tmp_path):
    for folder in ("author", "work"):
        Path(folder).mkdir()
    shutil.move("experiments", "work")
    monkeypatch.chdir("work")
    (RUN / "link").symlink_to(tmp_path / "author")
    for folder in (RUN, tmp_path / "author"):
        (folder / "theirs.py").write_text("open('sprung', 'w').close()")
    store(**values)
    for again in AGAIN[:2]:
        status, _, errors = command(*again)
        assert status == 2 and flag in errors
    assert not Path("sprung").exists()


def test_nor_by_its_label_or_from_inside_its_folder_unless_the_user_says_so(
    trained, command, monkeypatch
):
    (RUN / "theirs.py").write_text("from tests.workflow.toys import Counter")
    store(env_factory=None)
    state = load(RUN / "trainer_state.pt")
    del state["config"]["values"]["env_factory"]
    torch.save(state | {"env": "experiments.a.theirs:E-v0"}, RUN / "trainer_state.pt")
    assert "run's own folder" in command("eval", "a")[2]
    store(env_factory="theirs:Counter")
    monkeypatch.chdir(RUN)
    assert "run's own folder" in command("eval", ".")[2]
    assert not any(name.endswith("theirs") for name in sys.modules)
    assert command("eval", ".", "--code-folders=.")[0] == 0
    del sys.modules["theirs"]


def test_no_flipped_bit_of_a_model_file_gives_other_weights():
    path = Path("model.pt")
    torch.save(weights := {"w": torch.arange(4.0)}, path)
    whole, refused = path.read_bytes(), 0
    for bit in range(8 * len(whole)):
        if bit % 8 in (0, 4):
            damaged = bytearray(whole)
            damaged[bit // 8] ^= 1 << bit % 8
            path.write_bytes(damaged)
            try:
                assert bits(_read_weights(path)) == bits(weights)
            except DamagedDataError:
                refused += 1
    assert refused > len(whole) / 2


@pytest.mark.parametrize("name", ["a/model_000002.pt", "a.pt", "a/trainer_state.pt"])
def test_runs_checks_every_file_of_weights_however_large(name, trained, command):
    path = Path("experiments", name)
    torch.save(load(path) | {"more": torch.zeros(3 << 20)}, path)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    assert f"a is damaged in {path.name}" in command("runs")[1]
    status, _, errors = command("eval", path)
    assert status == 1 and "is damaged" in errors


def test_a_run_that_is_running_cannot_be_resumed(trained, command):
    (mark := RunningMark()).set(RUN)
    assert "is still running" in command("train", "--resume=a")[2]
    mark.clear()


@pytest.mark.parametrize("label", ["""it's "mine" # 100%""", "\x1b[2Jred\x07", "two\nlines"])
def test_a_label_and_a_path_stay_text_and_repeat(label, command, monkeypatch):
    folder = "odd\x1b[31m'\""
    own = toy_flags("Counter", "--run-name=a", "--train.data-dir", folder)
    said = [command("train", label, *own)]
    said += [command("train", "--config", f"{folder}/a/config.ini", "--run-name=b")]
    said += [command("eval", "latest", "--train.data-dir", folder), command("runs", folder)]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    dashboard = command("train", "--resume", f"{folder}/a")[1]
    assert [status for status, *_ in said] == [0] * 4
    assert not {"\x1b", "\x07"} & set("".join(out + errors for _, out, errors in said))
    assert "\x1b[2Jred" not in dashboard and "odd\x1b" not in dashboard
    assert load(f"{folder}/b/trainer_state.pt")["env"] == label
    assert bits(load(f"{folder}/b.pt")) == bits(load(f"{folder}/a.pt"))


def test_a_config_of_a_later_release_is_refused_by_name(trained, command):
    path = RUN / "config.ini"
    path.write_text(path.read_text().replace("version 2", "version 3"))
    assert "has version 3" in command("train", "--config", path)[2]
