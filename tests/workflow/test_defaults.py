"""What a Gymnasium id is trained with, and what is said of envs and keys that will not do."""

import re
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from puffer_ext import pufferl, vector
from puffer_ext.errors import UsageError
from puffer_ext.trainer import envs
from puffer_ext.trainer.compressed import checked_config
from puffer_ext.trainer.config.loading import load_command
from puffer_ext.trainer.config.sizes import checked_sizes
from puffer_ext.trainer.sweep import results
from puffer_ext.trainer.sweep.search import Search
from tests.trainer.support import TOY, flags, metrics
from tests.workflow.toys import ROOT, Counter, Leavers, ShortOrLong, toy_flags

BRIEF = ["--train.total-timesteps=128", "--train.final-eval-epochs=0", "--vec.backend=Serial"]


def test_cartpole_learns_with_no_flags(command):
    status, output, _ = command("train", "CartPole-v1")
    assert status == 0 and re.search(r"%\) \| SPS [\d,]+ \| remaining 0:\d\d:\d\d", output)
    (run_dir,) = Path("experiments").glob("*/")
    assert metrics(run_dir)[-1]["environment/episode_return"] > 450


def flat(args):
    sections = ("vec", "policy", "train")
    return {f"{name}.{key}": value for name in sections for key, value in args[name].items()}


@pytest.mark.parametrize(
    ("given", "changed"),
    [
        ("--vec.num-envs=2", {"vec.num_envs"}),
        ("--vec.backend=Multiprocessing", {"vec.backend"}),
        ("--vec.batch-size=64", {"vec.batch_size", "vec.num_envs"}),
        ("--train.bptt-horizon=64", {"train.bptt_horizon"}),
        ("--train.minibatch-size=64", {"train.minibatch_size"}),
        ("--train.total-timesteps=512", {"train.total_timesteps"}),
        ("--train.rewards=clamp", {"train.rewards"}),
        ("--policy.hidden-size=8", {"policy.hidden_size"}),
        ("--policy-class=a:B", set()),
        ("--rnn-name=Recurrent", {"train.use_rnn"}),
        ("--config=mine.ini", {"train.seed"}),
        ("--load-model-path=latest", set()),
    ],
)
@pytest.mark.parametrize("name", ["train", "sweep"])
def test_a_flag_changes_only_itself(name, given, changed):
    Path("mine.ini").write_text("[train]\nseed = 1")
    plain = flat(load_command("train", ["CartPole-v1"])[1])
    found = flat(load_command(name, ["CartPole-v1", given])[1])
    assert {key for key in found if found[key] != plain.get(key)} == changed


@pytest.mark.parametrize(
    ("given", "sizes"),
    [
        (["--vec.num-envs=3"], (96, 32, 96)),
        (["--vec.num-envs=48"], (1536, 32, 256)),
        (["--train.batch-size=512"], (512, 16, 256)),
        (["--train.total-timesteps=128"], (128, 4, 128)),
        (["--train.minibatch-size=100"], (800, 25, 100)),
        (["--train.bptt-horizon=100"], (3200, 100, 200)),
        (
            ["--vec.backend=Multiprocessing", "--vec.num-workers=3", "--vec.overwork"],
            (1056, 32, 256),
        ),
    ],
)
def test_and_the_sizes_that_follow_from_it(given, sizes, closing):
    name, args = load_command("train", ["CartPole-v1", *given])
    config = checked_config(args["train"], closing(pufferl.load_env(name, args)))
    assert (config["batch_size"], config["bptt_horizon"], config["minibatch_size"]) == sizes


def test_a_short_run_keeps_its_sizes_when_it_is_extended(command):
    assert command("train", "CartPole-v1", *BRIEF, "--run-name=a")[0] == 0
    assert command("train", "--resume=a", "--train.total-timesteps=256")[0] == 0
    assert metrics("experiments/a")[-1]["epoch"] == 2


@pytest.mark.parametrize(
    ("factory", "is_tuned"),
    [
        ("gymnasium:make", True),
        ("tests.workflow.toys:Leavers", True),
        ("tests.workflow.payers:generous", True),
        ("tests.workflow.payers:wrapped_by_hand", True),
        ("tests.workflow.payers:Native", False),
        ("tests.workflow.payers:native_without_buf", False),
    ],
)
def test_a_factory_has_those_defaults_unless_its_env_is_native(factory, is_tuned):
    tuned = load_command("train", ["CartPole-v1"])[1] if is_tuned else None
    expected = flat(tuned or pufferl.load_config("CartPole-v1", []))
    found = flat(load_command("train", ["mine", "--env-factory", factory])[1])
    assert found == expected | {"train.env": "mine"}


def test_load_config_and_pufferlibs_own_envs_keep_its_defaults():
    released = pufferl.load_config("CartPole-v1", [])
    assert (released["vec"]["num_envs"], released["train"]["optimizer"]) == (2, "muon")
    assert (released["run_name"], released["tensorboard"]) == (None, False)
    for name in ("puffer_breakout", "pong"):
        args = load_command("train", [name])[1]
        assert args == pufferl.load_config(name, [])
        assert (args["train"]["rewards"], args["train"]["truncations"]) == ("clamp", "ignore")


def test_a_sweep_searches_around_those_defaults_and_so_does_its_resume():
    args = load_command("sweep", ["CartPole-v1"])[1]
    for name, bounds in Search(args).ranges.items():
        if name in ("vec.num_envs", "train.minibatch_size", "train.total_timesteps", "train.gamma"):
            assert bounds["min"] <= bounds["mean"] == flat(args)[name] <= bounds["max"]
    results.begin(Path("sweep-1.jsonl"), "CartPole-v1", args)
    resumed = load_command("sweep", ["--resume=sweep-1.jsonl"])[1]
    assert (flat(resumed), resumed["sweep"]) == (flat(args), args["sweep"])
    assert checked_sizes(resumed["train"], 2, 2)["minibatch_size"] == 64


def test_an_atari_id_trains_and_is_told_once_of_convolutions(command):
    with pytest.warns(UserWarning, match="policy_class.*examples/puffer_images.py") as caught:
        assert command("train", "ALE/Pong-v5", *BRIEF, "--policy.hidden-size=2")[0] == 0
    assert sum("policy_class" in str(warning.message) for warning in caught) == 1
    sys.path.append(str(ROOT / "examples"))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*policy_class")
        assert (
            command("train", "ALE/Pong-v5", *BRIEF, "--policy-class=puffer_images:Policy")[0] == 0
        )


def test_an_atari_id_is_known_in_a_new_process():
    script = "from puffer_ext import pufferl; print(pufferl.load_config('ALE/Pong-v5', [])['env'])"
    assert "ale_py:ALE/Pong-v5" in subprocess.check_output(
        [sys.executable, "-c", script], text=True
    )


@pytest.mark.parametrize(
    ("name", "advice"), [("HalfCheetah-v4", "gymnasium:HalfCheetah-v4"), ("nethack", "module:Name")]
)
def test_pufferlibs_code_for_an_env_fails_in_one_line(name, advice, command, monkeypatch):
    def outdated(render_mode=None):
        return envs.gymnasium.make("NoLongerHere-v0")

    monkeypatch.setattr(envs, "_upstream_factory", lambda *_: outdated)
    status, _, errors = command("train", name, "--vec.backend=Serial")
    assert status == 2 and "NameNotFound" in errors.splitlines()[-1] and advice in errors


def test_a_few_games_of_connect4_train(command):
    sizes = ["--env.num-envs=4", "--vec.num-envs=1", "--train.minibatch-size=256"]
    assert (
        command("train", "puffer_connect4", *BRIEF, *sizes, "--train.total-timesteps=2048")[0] == 0
    )


@pytest.mark.parametrize(
    ("space", "said"),
    [
        (spaces.Box(0, 255, (2,), np.uint8), "observation is float32, but its space says uint8"),
        (spaces.Box(0, 1, (3,)), r"shape \(2,\), but its space says \(3,\)"),
        (spaces.Box(0, 0.5, (2,)), "values from 0.0 to 1.0, outside Box"),
        (spaces.Dict(a=spaces.Box(0, 1, (2,))), r"is ndarray, but its space has the keys \['a'\]"),
    ],
)
def test_an_observation_outside_its_space_is_explained(space, said, monkeypatch):
    monkeypatch.setattr(Counter, "observation_space", space)
    with pytest.raises(UsageError, match=said):
        vector.make(Counter).async_reset(0)


def test_so_is_one_key_of_one_agent():
    class Doubles(Leavers):
        def observe(self):
            return {agent: own | {"t": np.zeros(2)} for agent, own in super().observe().items()}

    with pytest.raises(
        UsageError, match=r"\['red'\]\['t'\] is float64, but its space says float32"
    ):
        vector.make(Doubles).async_reset(0)


def test_a_wrapper_that_the_user_puts_on_step_stays():
    env, calls = vector.make(ShortOrLong), []
    inner = env.step
    env.step = lambda actions: calls.append(1) or inner(actions)
    env.async_reset(0)
    for _ in range(3):
        env.send(np.zeros(4, np.int32))
    assert len(calls) == 3


def test_new_keys_of_a_subclass_are_listed_and_a_near_miss_warns(command):
    own = {"trainer-class": "tests.trainer.subclasses:Copied", "train.smooth-coef": 1}
    errors = command(
        "train", "tally", *flags(TOY, own, {"train.learning-rat": 1, "train.gama": 1})
    )[2]
    assert "your trainer: train.smooth_coef, train.learning_rat, train.gama." in errors
    assert re.findall("Did you mean '(.*)'", errors) == ["train.learning_rate", "train.gamma"]


def test_all_the_help_comes_in_the_order_of_the_settings(command, capsys):
    with pytest.raises(SystemExit):
        command("train", "toy", *toy_flags("Counter"), "--help-all")
    listed = re.findall(r"^  --train\.(\S+)", capsys.readouterr().out, re.MULTILINE)
    keys = [
        key.replace("_", "-") for key in pufferl.load_config("toy", toy_flags("Counter"))["train"]
    ]
    assert listed == keys[:-1]


def test_probing_a_native_env_names_the_flag_and_leaves_nothing():
    probe = [sys.executable, "-m", "puffer_ext.cli", "probe", "my_env:Mower"]
    Path("my_env.py").write_text((ROOT / "examples/puffer_native.py").read_text())
    done = subprocess.run(probe, capture_output=True, text=True)
    assert done.returncode == 2 and "--env-factory my_env:Mower" in done.stderr
    assert {path.name for path in Path().iterdir()} <= {"my_env.py", "__pycache__"}
