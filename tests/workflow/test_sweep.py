import copy
import itertools
import json
import sys
from pathlib import Path

import pytest

from puffer_ext import pufferl
from puffer_ext.errors import UsageError
from puffer_ext.trainer.sweep import command as sweep_module
from puffer_ext.trainer.sweep.search import Search
from puffer_ext.trainer.sweep.trial import TrialError
from tests.workflow.toys import ROOT, toy_flags

MOCK_WANDB = """
import types
def note(*words):
    with open("wandb.log", "a") as log:
        print(*words, file=log)
def init(id, project, config, **others):
    note("init", project, config["env"]["pay"])
util = types.SimpleNamespace(generate_id=lambda: "mock")
run = types.SimpleNamespace(id="mock", log_artifact=lambda artifact: None)
Artifact = lambda *args, **kwargs: types.SimpleNamespace(add_file=lambda path: None)
log = lambda logs, step: note("log", step)
finish = lambda: note("finish")
"""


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


def test_real_trials_outlive_a_crash_and_reach_wandb(tmp_path, monkeypatch):
    (tmp_path / "wandb.py").write_text(MOCK_WANDB)
    monkeypatch.syspath_prepend(tmp_path)  # trials are new processes, which inherit the path
    suggestions = iter([{"env.pay": 2}, {"env.pay": 3}])
    monkeypatch.setattr(sweep_module.Search, "suggest", lambda self: next(suggestions))
    results = pufferl.sweep(sweep_args("--wandb", "--wandb-project", "toys", runs=2), "toy")

    assert results == saved_results()
    assert "killed by SIGKILL" in results[0]["error"]
    assert (results[1]["metric"], results[1]["score"]) == ("episode_return", 15)
    calls = Path("wandb.log").read_text().splitlines()
    assert calls[:2] == ["init toys 2", "init toys 3"]
    assert calls[-2:] == ["log 96", "finish"]
    frozen = json.loads((ROOT / "tests/fixtures/sweep_v1.jsonl").read_text())
    assert results[1] | {"seconds": frozen["seconds"]} == frozen


def test_load_id_downloads_through_upstreams_neptune_logger(monkeypatch, command):
    class Run(dict):
        _sys_id = "RUN-1"

        def __missing__(self, key):
            return self

        def append(self, value):
            pass

        def download(self, destination):
            Path(destination).mkdir()
            next(Path("experiments").glob("*.pt")).rename(f"{destination}/RUN-1.pt")

    opened = []
    mock = type(sys)("neptune")
    mock.init_run = lambda with_id, mode, **others: opened.append((with_id, mode)) or Run()
    monkeypatch.setitem(sys.modules, "neptune", mock)
    assert command("train", "toy", *toy_flags("Counter"))[0] == 0
    flags = toy_flags("Counter", "--neptune", "--load-id", "RUN-1", "--episodes", 1)
    status, _, errors = command("eval", "toy", *flags)
    assert (status, errors, opened) == (0, "", [("RUN-1", "read-only")])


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
    monkeypatch.setattr("pyro.contrib.gp.util.train", lambda *args: None)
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
