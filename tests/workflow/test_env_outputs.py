"""The trainer sees what a native env returned, and a running score only at an episode's end."""

import json

import numpy as np
import pytest

from puffer_ext import vector
from tests.trainer.support import metrics
from tests.workflow.payers import Native, native_without_buf
from tests.workflow.toys import toy_flags


@pytest.mark.parametrize("style", ["returns", "rebinds", "rebinds and returns nothing"])
@pytest.mark.parametrize("factory", [Native, native_without_buf])
@pytest.mark.parametrize("backend", [None, "Serial", "Multiprocessing"])
def test_a_native_env_is_taken_at_what_it_returns(style, factory, backend, closing):
    vecenv = closing(vector.make(factory, [style], backend=backend))
    vecenv.async_reset(0)
    seen = []
    for _ in range(5):
        observations, rewards, _, truncations, *_ = vecenv.recv()
        seen.append((observations[0, 0] - 7 * (style == "returns"), rewards[0], truncations[0]))
        vecenv.send(np.zeros(2, np.int32))
    assert seen == [(0, 0, False), (1, 10, False), (2, 20, False), (0, 30, True), (1, 10, False)]


@pytest.mark.parametrize(
    ("factory", "style", "score"),
    [
        ("Scorer", None, 44),
        ("wrapped_by_hand", None, 44),
        ("Pair", None, 55),
        *(("Native", style, 44) for style in ("list", "array", "each", "mean")),
    ],
)
def test_a_running_score_counts_at_the_episodes_end(factory, style, score, command):
    own = [f"--env-factory=tests.workflow.payers:{factory}", "--run-name=a"]
    own += [f"--env.score={style}"] if style else []
    assert command("train", "toy", *toy_flags("Counter", *own))[0] == 0
    assert {line["environment/score"] for line in metrics("experiments/a")} == {score}
    assert json.loads(command("runs", "--json")[1])[0]["score"] == score
    result = json.loads(command("eval", "a", "--json", "--episodes=4")[1])
    assert (result["metric"], result["mean"]) == ("score", score)


def test_also_when_its_step_calls_its_reset():
    env = vector.make(Native, ["returns", "mean"])
    env.reset()
    seen = [env.step(np.zeros(2)) and env.observations[0, 0] for _ in range(4)]
    assert seen == [8, 9, 7, 8]


def test_a_native_env_that_never_ends_keeps_its_score():
    env = vector.make(Native, env_kwargs={"score": "list"})
    env.lengths[:] = 10**6
    env.reset()
    infos = [env.step(np.zeros(2))[4] for _ in range(1025)]
    assert "score" in infos[-1][0]
