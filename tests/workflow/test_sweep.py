import copy
import itertools
import json
import re
import shutil
from functools import partial
from pathlib import Path

import pyro.contrib.gp
import pytest
import torch

from puffer_ext import pufferl
from puffer_ext.errors import UsageError
from puffer_ext.trainer.config import files
from puffer_ext.trainer.sweep import command as sweep_module
from puffer_ext.trainer.sweep.search import Search
from puffer_ext.trainer.sweep.trial import TrialError
from puffer_ext.trainer.upstream.library import pufferlib
from tests.trainer.subclasses import Copied
from tests.trainer.support import in_fork
from tests.workflow.test_loggers import wandb_history
from tests.workflow.toys import ROOT, toy_flags

FROZEN = ROOT / "tests/fixtures/sweep_v1.jsonl"


def sweep_args(*flags, method="Random", runs=3, **pay):
    """A sweep of env.pay alone."""
    argv = toy_flags("crashes_when_paid_two", "--max-runs", runs, "--sweep.method", method, *flags)
    args = pufferl.load_config("toy", argv)
    args["sweep"] = {key: value for key, value in args["sweep"].items() if key != "train"}
    args["sweep"]["env"] = {"pay": {"distribution": "uniform", "min": 0, "max": 4} | pay}
    return args


def saved_results():
    (path,) = Path("experiments").glob("sweep-*.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def quick_trials(monkeypatch):
    """Replace training by a formula, for the tests of the search around it."""

    clock = itertools.count(1.0)

    def install(score):
        def run_trial(env_name, args):
            logs = {"environment/score": score(args)}
            return [logs | {"agent_steps": 100 * n, "uptime": next(clock)} for n in range(1, 11)]

        monkeypatch.setattr(sweep_module, "run_trial", run_trial)

    return install


def test_real_trials_outlive_a_crash_and_reach_wandb(monkeypatch):
    suggestions = iter([{"env.pay": 2}, {"env.pay": 3}])
    monkeypatch.setattr(sweep_module.Search, "suggest", lambda self: next(suggestions))
    args = sweep_args("--wandb", runs=2)
    results = pufferl.sweep(args, "toy", trainer_class=Copied)

    assert results == saved_results()
    assert "killed by SIGKILL" in results[0]["error"]
    frozen = json.loads(FROZEN.read_text())
    assert (results[1] | {"seconds": frozen["seconds"]}).items() >= frozen.items()
    assert pufferl.eval(results[1]["run_dir"]).mean == 15
    state = torch.load(Path(results[1]["run_dir"], "trainer_state.pt"))
    assert state["config"]["values"]["trainer_class"] == "tests.trainer.subclasses:Copied"
    assert wandb_history(state["run_id"])[-1]["environment/episode_return"] == 15


def test_an_interrupted_sweep_goes_on_with_the_trial_that_it_was_in(command, monkeypatch):
    def train_here(env_name, args):
        started.append(args)
        if len(started) == 2:  # as a Ctrl-C leaves it
            pufferl.train(env_name, args | {"train": args["train"] | {"total_timesteps": 32}})
            raise KeyboardInterrupt
        return in_fork(pufferl.train, env_name, args)  # which seeds the search's generators

    started = []
    monkeypatch.setattr(sweep_module, "run_trial", train_here)
    with pytest.raises(KeyboardInterrupt):
        pufferl.sweep(sweep_args(min=3), "toy")
    (path,) = Path("experiments").glob("sweep-*.jsonl")
    with path.open("a") as file:
        file.write('{"version": 1, "en')
    status, _, errors = command("sweep", "--resume", path)
    assert status == 0, errors
    assert f"To go on, use: sweep --resume {path}" in errors
    pays = [result["values"]["env.pay"] for result in saved_results()]
    assert [args["env"]["pay"] for args in started] == [pays[0], pays[1], pays[1], pays[2]]
    assert len(set(pays)) == 3
    assert [bool(args["resume"]) for args in started] == [False, False, True, False]
    assert [Path(result["run_dir"]).name[-8:] for result in saved_results()] == [
        f"trial00{n}" for n in (1, 2, 3)
    ]

    assert command("sweep", "toy", "--resume", "latest", "--max-runs", 4)[0] == 0
    assert len(saved_results()) == 4
    wider = [
        "--sweep.train.gamma." + bound for bound in ("min=0.1", "max=1", "distribution=uniform")
    ]
    assert "did not vary train.gamma" in command("sweep", "--resume", path, *wider)[2]


@pytest.mark.parametrize("with_settings", [False, True])
def test_a_frozen_sweep_goes_on(with_settings, quick_trials, command):
    quick_trials(lambda args: 1.0)
    Path("experiments").mkdir()
    path = shutil.copy(FROZEN, "experiments/sweep-1.jsonl")
    if with_settings:
        shutil.copy(FROZEN.with_suffix(".settings"), "experiments/sweep-1.settings")
        assert command("sweep", "--resume", path)[0] == 0
    else:
        assert "Repeat the command" in command("sweep", "--resume", path)[2]
        pufferl.sweep(sweep_args(method="ParetoGenetic") | {"resume": path}, "toy")
    assert [(r["trial"], r["score"]) for r in saved_results()] == [(2, 15), (3, 1), (4, 1)]


def test_a_resumed_sweep_starts_its_trials_from_the_same_weights(quick_trials, command):
    starts = []
    quick_trials(lambda args: starts.append(args["load_model_path"]) or 1.0)
    pufferl.sweep(sweep_args("--load-model-path", "first.pt", runs=1), "toy")
    assert command("sweep", "--resume", "latest", "--max-runs", 2)[0] == 0
    assert starts == ["first.pt", str(Path("first.pt").absolute())]


def test_the_manuals_sweep_varies_what_it_says(quick_trials, command):
    page = (ROOT / "docs/pufferlib.md").read_text()
    (line,) = re.findall(r"(?m)^puffer-ext (sweep puffer_breakout .*)", page)
    quick_trials(lambda args: args["train"]["learning_rate"])
    assert command(*line.split(), "--sweep.method", "Random")[0] == 0
    trials = [result["values"] for result in saved_results()]
    assert {name: len({trial[name] for trial in trials}) > 5 for name in trials[0]} == {
        "train.learning_rate": True,
        "train.gamma": True,
    }


@pytest.mark.parametrize("method", ["Random", "ParetoGenetic", "Protein"])
def test_each_method_moves_on_from_a_first_failure(method, quick_trials, monkeypatch):
    tried = []

    def score(args):
        tried.append(args["env"]["pay"])
        if len(tried) == 1:
            raise TrialError("out of luck")
        return args["env"]["pay"]

    quick_trials(score)
    # Protein fits two Gaussian processes for 1000 steps at each suggestion.
    fit = pyro.contrib.gp.util.train
    monkeypatch.setattr(pyro.contrib.gp.util, "train", partial(fit, num_steps=5))
    args = sweep_args(method=method)
    before = copy.deepcopy(args)
    results = pufferl.sweep(args, "toy")
    assert [result["score"] for result in results] == [None, *tried[1:]]
    assert len(set(tried)) == 3 and all(0 <= pay <= 4 for pay in tried)
    assert args == before


def test_the_command_sweeps_upstreams_ranges_but_not_what_was_given(quick_trials, command):
    def score(args):
        assert args["train"]["gamma"] == 0.5
        assert type(args["train"]["total_timesteps"]) is int
        return args["train"]["learning_rate"]

    quick_trials(score)
    flags = "--max-runs 4 --sweep.method ParetoGenetic --sweep.goal minimize --train.gamma 0.5"
    status, output, errors = command("sweep", "pong", *flags.split())
    assert status == 0, errors
    best = min(saved_results(), key=lambda result: result["score"])
    assert f"Best: Trial {best['trial']}:" in output


def test_it_gives_up_when_every_trial_fails_alike(quick_trials):
    quick_trials(lambda args: 1.0)
    with pytest.raises(UsageError, match=r"All 3 trials failed.*Did you mean 'score'"):
        pufferl.sweep(sweep_args("--sweep.metric", "scor", runs=50), "toy")


def test_a_score_that_is_not_finite_fails_its_trial(quick_trials):
    scores = iter([float("nan"), 1.0])
    quick_trials(lambda args: next(scores))
    assert [result["score"] for result in pufferl.sweep(sweep_args(runs=2), "toy")] == [None, 1]


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ({"min": 4}, "min below max"),
        ({"distribution": "log_normal"}, "min must be above 0"),
        ({"distribution": "logit_normal"}, "max must be below 1"),
    ],
)
def test_a_range_that_cannot_work_is_named_before_any_trial(bounds, message):
    with pytest.raises(UsageError, match=rf"\[sweep.env.pay\].*{message}"):
        pufferl.sweep(sweep_args(**bounds), "toy")
    assert not Path("experiments").exists()


@pytest.mark.parametrize(
    ("env", "flags", "sweeps_envs"),
    [("puffer_cartpole", [], True), ("puffer_breakout", ["--vec.num-workers", "1"], False)],
)
def test_upstreams_own_ranges_can_be_searched(env, flags, sweeps_envs):
    assert ("vec.num_envs" in Search(pufferl.load_config(env, flags)).suggest()) == sweeps_envs


@pytest.mark.parametrize("goal", ["maximize", "minimize"])
def test_it_ends_with_a_ranked_table(goal, monkeypatch, capsys):
    def run_trial(env_name, args):
        args["run_dir"].mkdir()
        if args["run_dir"].name.endswith("2"):
            raise TrialError("no")
        return [{"environment/score": args["env"]["pay"], "agent_steps": 1, "uptime": 1}]

    monkeypatch.setattr(sweep_module, "run_trial", run_trial)
    results = pufferl.sweep(sweep_args("--sweep.goal", goal, runs=4), "toy")
    header, *rows = (line.split() for line in capsys.readouterr().out.splitlines()[-5:])
    failed = results.pop(1)
    results.sort(key=lambda result: result["score"], reverse=goal == "maximize")
    assert header[:5] == ["rank", "trial", "score", "seconds", "folder"]
    assert [row[4] for row in rows] == [result["run_dir"] for result in [*results, failed]]
    assert [row[0] for row in rows] == ["1", "2", "3", "-"]


def test_the_later_branch_gets_the_options_of_its_own_default_config(monkeypatch, quick_trials):
    """That branch is on no index, so the released Protein is given its demands."""
    released = files._read_upstream
    added = {"max_suggestion_cost": 60, "metric_distribution": "linear", "early_stop_quantile": 0.3}

    def later_settings(path):
        settings = {k: v for k, v in released(path).items() if not k.endswith((".mean", "_cost"))}
        own = added | {"sweep_only": "total_timesteps, gamma"}
        return settings | {f"sweep.{key}": own[key] for key in own if path.stem == "default"}

    class Later(pufferlib.sweep.Random):
        def __init__(self, config):
            assert {key: config.pop(key) for key in added} == added and config["downsample"] == 10
            super().__init__(config)
            assert [*self.hyperparameters.flat_spaces] == ["train/total_timesteps", "train/gamma"]

    monkeypatch.setattr(files, "_read_upstream", later_settings)
    monkeypatch.setattr(pufferlib.sweep, "Protein", Later)
    quick_trials(lambda args: args["train"]["gamma"])
    results = pufferl.sweep(pufferl.load_config("CartPole-v1", ["--max-runs=2"]))
    assert [result["score"] for result in results] == [r["values"]["train.gamma"] for r in results]
