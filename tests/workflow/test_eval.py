import json
import math
import re
from dataclasses import asdict
from pathlib import Path

import gymnasium
import imageio.v3 as imageio
import numpy as np
import pytest
import torch

from puffer_ext import pufferl, vector
from puffer_ext.errors import UsageError
from puffer_ext.files import progress
from tests.workflow.toys import Counter, Leavers, Sampled, ShortOrLong, Spy, toy_flags


def score_of(factory, *flags, **given):
    return pufferl.eval("toy", pufferl.load_config("toy", toy_flags(factory, *flags)), **given)


def test_it_prints_the_mean_count_and_spread(command):
    status, output, errors = command("eval", "toy", *toy_flags("Counter", "--episodes", 3))
    assert status == 0
    assert "Mean episode_return: 5 over 3 episodes" in output
    assert "Standard deviation: 0, over single episodes" in output
    assert "untrained" in errors


def test_json_is_all_that_stdout_holds(command):
    chatty = ["--env.render-mode", "ansi", "--render-mode", "ansi", "--fps", 1000, "--json"]
    status, output, _ = command("eval", "toy", *toy_flags("Counter", "--episodes", 3, *chatty))
    assert status == 0
    assert json.loads(output) == asdict(score_of("Counter", "--episodes", 3))
    endless = toy_flags("Counter", "--max-steps", 2, "--json")
    assert json.loads(command("eval", "toy", *endless)[1].splitlines()[-1])["mean"] is None


def test_a_long_evaluation_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 1e-9)
    score_of("Counter", "--episodes", 4)
    assert re.search(r"Evaluating: 100%.*23 steps", capsys.readouterr().err)


def test_a_gif_is_not_written_under_another_formats_name():
    with pytest.raises(UsageError, match=r"only GIFs, and --gif-path ends in \.mp4"):
        score_of("Counter", "--env.render-mode=rgb_array", "--save-frames=2", "--gif-path=c.MP4")
    assert not list(Path().iterdir())


def test_every_env_gives_the_same_number_of_episodes_however_long():
    vecenv = vector.make([Counter] * 2, env_args=[[1], [9]], num_envs=2)
    score = score_of("Counter", "--episodes", 6, vecenv=vecenv)
    assert (score.mean, score.std, score.episodes, score.complete) == (5, 4, 6, True)


@pytest.mark.parametrize("logs", [False, True])
def test_many_agents_do_not_favour_short_episodes(logs):
    # The first 10 episodes to end all score 1.
    score = score_of("ShortOrLong", "--env.agents", 500, "--env.logs", logs, "--episodes", 10)
    assert score.mean == pytest.approx(21, abs=2.5)
    assert ("logged averages" in str(score)) == logs


def test_an_envs_own_score_is_preferred_to_its_return():
    class Scored(gymnasium.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"score": 70 + self.env.t}

    score = score_of("Counter", "--episodes", 2, vecenv=vector.make(lambda: Scored(Counter())))
    assert (score.metric, score.mean) == ("score", 75)


class Reporting(ShortOrLong):
    """Scores ten times each episode's length, and reports that in one of several ways."""

    def __init__(self, agents, style):
        super().__init__(agents)
        self.style, self.pending, self.steps = style, [], 0

    def step(self, actions):
        scores = 10.0 * (self.observations[:, 0] + 1)
        *outputs, _ = super().step(actions)
        self.pending += scores[self.terminals].tolist()
        self.steps += 1
        if self.style == "running":
            return *outputs, [{"score": score} for score in scores]
        if not self.pending or (self.style == "now and then" and self.steps % 200):
            return *outputs, [{"other": 1}]
        ended, self.pending = self.pending, []
        each = {"each": ended, "list": [ended]}.get(self.style, [np.mean(ended)])
        return *outputs, [{"score": score} for score in each]


@pytest.mark.parametrize("style", ["each", "list", "running", "mean", "now and then"])
def test_a_native_envs_score_is_the_metric_whatever_the_count(style):
    def score(agents, episodes):
        vecenv = vector.make(lambda: Reporting(agents, style))
        return score_of("Counter", "--episodes", episodes, vecenv=vecenv)

    assert score(1, 1).metric == score(1, 4).metric == score(4, 16).metric == "score"
    many = score(500, 10)
    assert (many.metric, many.mean) == ("score", pytest.approx(210, abs=25))


@pytest.mark.parametrize(
    ("space", "logits", "action"),
    [
        (gymnasium.spaces.Discrete(3), torch.tensor([[0, 0.1, 0]]), 1),
        (gymnasium.spaces.MultiDiscrete([2, 3]), [torch.eye(2)[:1], torch.eye(3)[2:]], [0, 2]),
        (
            gymnasium.spaces.Box(-1, 1, (2,)),
            torch.distributions.Normal(torch.tensor([[0.5, 7]]), 9),
            [0.5, 1],
        ),
    ],
)
def test_deterministic_takes_the_most_likely_action(space, logits, action):
    class Fixed(torch.nn.Module):
        def forward(self, observations, state=None):
            return logits, None

    class Noting(Sampled):
        def step(self, taken):
            seen.append(np.array_equal(taken, action))
            return super().step(taken)

    for flag, always in (("--deterministic", True), ("--json", False)):
        seen = []
        vecenv = vector.make(lambda: Noting(Counter.observation_space, space))
        score_of("Counter", flag, "--max-steps", 30, vecenv=vecenv, policy=Fixed())
        assert len(seen) == 30 and all(seen) == always


def test_pettingzoo_scores_the_mean_agent_and_the_policy_sees_masks():
    args = pufferl.load_config("toy", toy_flags("Leavers", "--episodes", 2))
    policy = Spy(vector.make(Leavers))
    score = pufferl.eval("toy", args, policy=policy)
    assert (score.mean, score.episodes) == (pytest.approx(2), 2)
    assert policy.seen[2] == ([False, True, True], [True, True, False], slice(0, 3))


def test_the_step_cap_ends_it_and_says_so():
    cut = score_of("Counter", "--max-steps", 12)
    assert (cut.episodes, cut.steps, cut.complete) == (2, 12, False)
    assert "--max-steps" in str(cut)
    endless = score_of("Counter", "--env.length", 999, "--max-steps", 12)
    assert math.isnan(endless.mean)
    assert "No episode ended in 12 steps" in str(endless)


@pytest.mark.parametrize("env", ["puffer_cartpole", "puffer_snake"])
def test_ocean_is_scored_from_its_logs_with_no_display(env):
    small = ["--env.num-snakes", "4", "--env.width", "32", "--env.height", "32"]
    small += ["--env.num-food", "8"]
    args = pufferl.load_config(env, ["--episodes", "5", *(small if "snake" in env else [])])
    score = pufferl.eval(env, args)
    assert score.complete and score.episodes >= 5 and score.metric == "score"
    assert pufferl.eval(env, args) == score


def test_connect4_plays_only_the_games_that_are_asked_for():
    score = pufferl.eval(
        "puffer_connect4", pufferl.load_config("puffer_connect4", ["--episodes=5"])
    )
    assert (score.metric, score.episodes, score.complete) == ("score", 5, True)
    assert score.steps <= 5 * 22 and -1 <= score.mean < 0


def test_frames_go_to_a_gif_even_past_the_last_episode():
    flags = ["--env.render-mode", "rgb_array", "--save-frames", 4, "--gif-path", "new/a.gif"]
    score = score_of("Counter", *flags, "--env.length", 3, "--episodes", 1)
    frames = imageio.imread("new/a.gif")
    assert (frames.shape, score.episodes) == ((4, 6, 8, 3), 1)
    assert frames[:, 0, 0, 0].tolist() == [0, 40, 80, 120]


def test_text_is_shown_when_asked_for(capsys):
    flags = ["--env.render-mode", "ansi", "--episodes", 1, "--fps", 1000]
    score_of("Counter", *flags)
    assert "step 4" not in capsys.readouterr().out
    score_of("Counter", *flags, "--render-mode", "ansi")
    assert "step 4" in capsys.readouterr().out


@pytest.mark.parametrize("display", ["", "not-a-display"])
@pytest.mark.parametrize("flags", [["--render-mode", "raylib"], ["--save-frames", "3"]])
def test_ocean_with_no_display_refuses_to_draw(flags, display, command, monkeypatch):
    monkeypatch.setenv("DISPLAY", display)
    status, _, errors = command("eval", "puffer_squared", *flags)
    assert status == 2
    assert "xvfb-run" in errors


def test_a_gif_needs_an_env_that_gives_images():
    with pytest.raises(UsageError, match="Make it 'rgb_array'"):
        score_of("Counter", "--save-frames", 2)
    assert not Path("eval.gif").exists()
