"""A run remembers its settings, so its folder is all that resume and eval need."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from puffer_ext import pufferl
from puffer_ext.files import Recording
from tests.trainer.support import TOY, bits, flags, load, metrics, run_dirs
from tests.workflow.toys import ROOT, Counter, Plain, toy_flags

FIXTURES = ROOT / "tests/fixtures/checkpoint_v1"


@pytest.fixture
def run_dir(command):
    assert command("train", "tally", *flags(TOY, {"train.gamma": 0.9}))[0] == 0
    return run_dirs()[0]


def test_own_code_beside_a_config_is_found_again_from_anywhere(command, monkeypatch, tmp_path):
    Path("project/conf").mkdir(parents=True)
    Path("project/conf/my_code.py").write_text("from tests.workflow.toys import Counter, Plain")
    Path("project/conf/my.ini").write_text("[base]\npolicy_class = my_code:Plain\n[env]\npay = 3")
    monkeypatch.chdir("project")
    own = ["--config", "conf/my.ini", "--env-factory", "my_code:Counter", "--record", "steps"]
    clean_path = list(sys.path)
    assert command("train", "mine", *toy_flags("Counter", *own))[0] == 0
    Path("conf/my.ini").unlink()
    run_dir = run_dirs()[0]

    def anew(folder, *argv):
        monkeypatch.chdir(folder)
        sys.path[:] = clean_path
        del sys.modules["my_code"]
        status, output, errors = command(*argv)
        assert status == 0, errors
        assert "env_factory 'my_code:Counter', policy_class 'my_code:Plain'" in errors
        return output

    anew(tmp_path, "train", "--resume", "project" / run_dir, "--train.total-timesteps", 128)
    assert metrics("project" / run_dir)[-1]["epoch"] == 4
    shards = len(list(Path("project/steps").iterdir()))
    assert shards == 6 and [path.name for path in Path().iterdir()] == ["project"]
    score = json.loads(anew(shutil.move("project", "moved"), "eval", "--json", run_dir))
    assert (score["mean"], score["episodes"]) == (15, 100)
    assert json.loads(anew(".", "eval", run_dir, "--json", "--env.pay", 1))["mean"] == 5
    assert len(list(Path("steps").iterdir())) == shards
    del sys.modules["my_code"]


def test_stored_code_is_named_before_it_is_imported(run_dir, command):
    state = load(run_dir / "trainer_state.pt")
    state["config"]["values"]["env_factory"] = "strangers:make"
    state["config"]["values"]["env.id"] = "theirs:Env-v0"
    torch.save(state, run_dir / "trainer_state.pt")
    status, _, errors = command("eval", run_dir)
    assert status == 2
    assert errors.index("import env_factory 'strangers:make'") < errors.index("no module")
    assert "env.id 'theirs:Env-v0'" in errors


def test_eval_plays_the_runs_weights(run_dir, command):
    by_return = ["--env.silent=true", "--json"]
    by_file = command("eval", "tally", *flags(TOY), "--load-model-path", "latest", *by_return)
    assert f"latest is {run_dir.resolve()}/model_000006.pt" in by_file[2]
    untrained = command("eval", "tally", *flags(TOY), *by_return)
    assert command("eval", run_dir, *by_return)[1] == by_file[1] != untrained[1]


def test_latest_beside_a_run_folder_is_among_that_runs_neighbours(run_dir, command):
    moved = Path("experiments").rename("elsewhere") / run_dir.name
    assert f"latest is {moved.resolve()}" in command("eval", moved, "--load-model-path=latest")[2]
    shutil.copy(f"{moved}.pt", "alone.pt")
    assert "give `--load-model-path alone.pt`" in command("eval", "alone.pt")[2]


def test_eval_takes_any_of_a_runs_files_and_plays_that_one(command):
    assert command("train", "tally", *flags(TOY, {"train.checkpoint-interval": 1}))[0] == 0
    (run_dir,) = run_dirs()

    def actions(*argv):
        assert command("eval", *argv, "--record", "steps", "--episodes", 40)[0] == 0
        taken = Recording("steps")[:].actions.tolist()
        shutil.rmtree("steps")
        return taken

    newest, first = actions(run_dir), run_dir / "model_000001.pt"
    for name in ("latest", f"{run_dir}.pt", run_dir / "model_000006.pt"):
        assert actions(name) == newest
    assert actions("tally", *flags(TOY), "--load-model-path", run_dir) == newest
    assert actions(first) == actions(run_dir, "--load-model-path", first) != newest


def test_latest_needs_no_env_and_says_what_it_chose(run_dir, command):
    status, _, errors = command("train", "--resume", "latest")
    assert status == 0
    assert errors.count(f"latest is {run_dir.resolve()}/trainer_state.pt") == 1


@pytest.mark.parametrize("anneal", [True, False])
def test_a_resume_may_change_the_learning_rate_and_the_minibatch(command, anneal):
    assert command("train", "tally", *flags(TOY, {"train.anneal-lr": anneal}))[0] == 0
    (run_dir,) = run_dirs()
    changes = ["--train.learning-rate=0.001", "--train.minibatch-size=16"]
    status, _, errors = command(
        "train", "--resume", run_dir, *changes, "--train.total-timesteps=768"
    )
    assert status == 0
    assert "train.learning_rate was 0.015 and is now 0.001" in errors
    optimizer = load(run_dir / "trainer_state.pt")["optimizer_state_dict"]
    assert optimizer["state"][0]["step"] == 6 * 2 + 6 * 4

    args = pufferl.load_config("tally", ["--resume", str(run_dir), "--train.total-timesteps=1536"])
    vecenv = pufferl.load_env("tally", args)
    trainer = pufferl.PuffeRL(args["train"], vecenv, pufferl.load_policy(args, vecenv))
    trainer.resume(run_dir)
    assert trainer.optimizer.param_groups[0]["lr"] == pytest.approx(0.0005 if anneal else 0.001)


def test_a_gpu_run_opens_where_there_is_none(run_dir, command, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    state = load(run_dir / "trainer_state.pt")
    state["config"]["values"] |= {"train.device": "cuda:3", "vec.num_workers": 4096}
    torch.save(state, run_dir / "trainer_state.pt")
    assert command("train", "--resume", run_dir)[0] == command("eval", run_dir)[0] == 0


@pytest.mark.parametrize("name", ["puffer_squared", "CartPole-v1"])
def test_an_envs_name_wins_over_a_folder(run_dir, command, name):
    run_dir.rename(name)
    assert "untrained" in command("eval", name, "--episodes", 1)[2]
    assert "Using the settings" in command("eval", f"./{name}", "--episodes", 1)[2]


def test_a_folder_without_resume_is_pointed_to_it(run_dir, command):
    assert "put --resume before it" in command("train", run_dir)[2]


def test_what_python_alone_knew_is_named(command):
    args = pufferl.load_config("toy", toy_flags("Counter"))
    args |= {"env_factory": lambda pay: Counter(), "policy_class": Plain, "env": {"pay": object()}}
    pufferl.train("toy", args)
    status, _, errors = command("eval", run_dirs()[0])
    assert status == 2
    assert "Give --env.pay again" in errors
    assert (
        "give `--env-factory module:attribute`" in command("eval", run_dirs()[0], "--env.pay=1")[2]
    )
    given = ["--env.pay=1", "--env-factory=tests.workflow.toys:Counter"]
    assert command("eval", run_dirs()[0], *given)[0] == 0
    assert command("train", "--resume", run_dirs()[0], *given)[0] == 0


def test_a_run_without_settings_resumes_with_its_flags(command):
    run_dir = shutil.copytree(FIXTURES / "adam", "run")
    status, _, errors = command("train", "--resume", run_dir)
    assert status == 2 and "`puffer-ext train tally [flags]`" in errors
    own = flags(TOY, {"policy.hidden-size": 1})
    assert command("train", "tally", *own, "--resume", run_dir)[0] == 0
    assert command("eval", run_dir)[0] == 0


def test_a_frozen_run_with_settings_resumes_by_its_folder(command):
    run_dir = shutil.copytree(FIXTURES / "remembering", "run")
    before = load("run/trainer_state.pt")
    assert command("train", "--resume", run_dir, "--train.total-timesteps", 512)[0] == 0
    after = load("run/trainer_state.pt")
    assert (before["update"], after["update"]) == (6, 8)
    assert bits(before["model_state_dict"]) != bits(after["model_state_dict"])
