import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from puffer_ext import pufferl
from tests.trainer.support import TOY, bits, metrics
from tests.trainer.support import flags as tally_flags
from tests.workflow.toys import ROOT

EXAMPLES = ROOT / "examples"


def mean_in(output):
    return float(re.search(r"Mean \w+: (\S+)", output)[1])


# A random policy gets about 0.45 in the corridor. In recall, one with no memory gets at most 0.5.
@pytest.mark.parametrize(("name", "least"), [("gymnasium", 0.9), ("pettingzoo", 1.0)])
def test_the_scripts_learn(name, least, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example"])
    runpy.run_path(str(EXAMPLES / f"puffer_{name}.py"), run_name="__main__")
    assert mean_in(capsys.readouterr().out) > least


def test_the_auxiliary_loss_trains_as_it_does_on_dense_storage(capsys, command):
    runpy.run_path(str(EXAMPLES / "puffer_aux_loss.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) > 30
    sys.path.append(str(EXAMPLES))

    def weights(*flags):
        subclassed = ["--trainer-class", "puffer_aux_loss:Smooth", *tally_flags(TOY), *flags]
        status, output, errors = command("train", "tally", *subclassed)
        assert status == 0, errors
        return bits(torch.load(output.split()[-1]))

    assert weights() == weights("--train.compression=none") != weights("--train.smooth-coef=9")


def test_an_own_env_and_policy_train_from_the_command_line(command):
    flags = ["--config", EXAMPLES / "puffer_gymnasium.ini", "--train.total-timesteps", 256]
    assert command("train", "corridor", *flags, "--env.length", 9)[0] == 0
    (path,) = Path("experiments").glob("*.pt")
    assert torch.load(path)["body.weight"].shape == (32, 10)


def test_an_own_env_needs_no_sizes_but_one_that_is_given_must_fit(command):
    flags = ["--env-factory", "tests.workflow.toys:Counter", "--vec.backend", "Serial"]
    flags += ["--train.total-timesteps", 128, "--train.final-eval-epochs", 0]
    status, output, _ = command("train", "mine", *flags)
    assert (status, "steps 128 (100%)" in output) == (0, True)
    status, _, error = command("train", "mine", *flags, "--train.minibatch-size", 8192)
    assert (status, "at most the batch size (128)" in error) == (2, True)


def test_continuous_actions_train_and_evaluate_from_the_command_line(command):
    flags = ["--config", EXAMPLES / "puffer_continuous.ini", "--vec.backend", "Serial"]
    assert command("train", "pendulum", *flags, "--train.total-timesteps", 512)[0] == 0
    (path,) = Path("experiments").glob("*.pt")
    assert torch.load(path)["policy.decoder_logstd"].any()
    status, output, _ = command(
        "eval", "pendulum", *flags, "--load-model-path", path, "--episodes=2"
    )
    assert status == 0
    assert -2000 < mean_in(output) < -100


def test_the_quick_start_trains_with_compression():
    argv = ["--config", "quickstart", "--train.total-timesteps", "32768"]
    args = pufferl.load_config("puffer_breakout", [*argv, "--train.final-eval-epochs", "0"])
    logs = pufferl.train("puffer_breakout", args)[-1]
    assert logs["agent_steps"] == 32768
    assert logs["memory/ratio"] > 10


def test_the_large_nmmo3_batch_is_past_24_gib_dense(closing):
    args = pufferl.load_config("puffer_nmmo3", ["--config", "nmmo3_large"])
    agents = args["vec"]["num_envs"] * 1024
    args["vec"] = {"backend": "PufferEnv"}
    env = closing(pufferl.load_env("puffer_nmmo3", args))
    assert env.num_agents == 1024
    assert args["train"]["batch_size"] % (agents * args["train"]["bptt_horizon"]) == 0
    assert args["train"]["batch_size"] * env.observations[0].nbytes > 24 * 2**30


def test_the_native_env_learns_in_a_fiftieth_of_the_memory(command):
    own = ["--config", EXAMPLES / "puffer_native.ini", "--train.total-timesteps", 262_144]
    untrained = mean_in(command("eval", *own)[1])
    assert command("train", *own, "--run-name", "mown")[0] == 0
    assert metrics("experiments/mown")[-1]["memory/ratio"] > 45
    assert mean_in(command("eval", "experiments/mown")[1]) > 35 > 3 * untrained
