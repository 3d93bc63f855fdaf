"""The envs that users bring, and the list of those that PufferLib brings."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from puffer_ext import pufferl
from puffer_ext.errors import UsageError
from puffer_ext.trainer import catalog
from puffer_ext.vector import WorkerError
from tests.workflow.toys import Counter, Leavers, Sampled, toy_flags

FLAGS = spaces.Box(0, 1, (70,), bool)


def train_on(factory, *flags):
    args = pufferl.load_config("toy", toy_flags("Counter", *flags))
    return pufferl.train("toy", args | {"env_factory": factory})


def test_a_gymnasium_id_trains_and_evaluates(command):
    assert command("train", "CartPole-v1", *toy_flags("")[2:])[0] == 0
    (state,) = Path("experiments").glob("*/trainer_state.pt")
    assert json.loads(command("eval", state.parent, "--json", "--episodes=3")[1])["mean"] > 7


@pytest.mark.parametrize("backend", ["Serial", "Multiprocessing"])
@pytest.mark.parametrize(
    "env_spaces",
    [
        (FLAGS,),
        (spaces.Dict(flags=FLAGS, place=spaces.Box(0, 1, (2,))),),
        (Counter.observation_space, spaces.Box(-1, 1, (2,), np.float64)),
    ],
    ids=["bool", "bool key", "float64 actions"],
)
def test_dtypes_that_upstream_trips_on_train(env_spaces, backend):
    logs = train_on(lambda: Sampled(*env_spaces), "--vec.backend", backend)
    assert np.isfinite(logs[-1]["losses/value_loss"])


class FourValues(Counter):
    def step(self, action):
        return *super().step(action)[:3], {}


class FourValuesTogether(Leavers):
    def step(self, actions):
        return *super().step(actions)[:3], {}


class BareReset(Counter):
    def reset(self, seed=None, options=None):
        return super().reset()[0]


@pytest.mark.parametrize(
    ("factory", "backend", "message"),
    [
        (FourValues, "Serial", "step must return .*truncated.* gave 4 values"),
        (FourValues, "Multiprocessing", "step must return .* gave 4 values"),
        (lambda: gymnasium.wrappers.TimeLimit(FourValues(), 9), "Serial", "gave 4 values"),
        (FourValuesTogether, "Serial", "gave 4 values"),
        (BareReset, "Serial", r"reset must return \(observation, info\).* gave ndarray"),
    ],
)
def test_an_env_for_the_older_gym_is_refused_with_the_cause(factory, backend, message):
    with pytest.raises((UsageError, WorkerError), match=message) as refusal:
        train_on(factory, "--vec.backend", backend, "--train.total-timesteps", 96)
    assert "Traceback" not in str(refusal.value)
    assert not list(Path().glob("experiments/*"))


def test_envs_lists_what_works_and_why_the_rest_does_not(command, monkeypatch):
    names = ("puffer_squared", "puffer_bandit", "puffer_gpudrive", "adventure", "nethack")
    some = [family for family in catalog.families() if family.names[0] in names]
    monkeypatch.setattr(catalog, "families", lambda: some)
    status, output, _ = command("envs")
    working, broken = (" ".join(part.split()) for part in output.split("cannot be trained"))
    assert status == 0
    assert {"puffer_squared", "adventure", "pong"} <= set(working.split())
    assert not {"puffer_bandit", "combat", "nethack"} & set(working.split())
    for reason in ("'puffer_bandit' broken", "map_000.bin not found", "warlords ale-py", "'nle'"):
        assert reason in broken
    assert not list(Path().iterdir())
