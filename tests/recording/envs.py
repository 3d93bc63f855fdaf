"""Envs whose observations are (agent, episode, step), and which log their own true transitions."""

import json
import os
from collections import defaultdict
from pathlib import Path

import gymnasium
import numpy as np
import pettingzoo
import torch

from puffer_ext.trainer.upstream.library import pufferlib

OBSERVATIONS = gymnasium.spaces.Box(0, 2**62, (3,), np.int64)
ACTIONS = gymnasium.spaces.Discrete(4)


class Life:
    """One agent. Its episodes last 1 to 5 steps, and every third ends by truncation."""

    def __init__(self, log, offset=0):
        self.name = int.from_bytes(os.urandom(7))  # Unique among workers and ranks.
        self.log = Path(log, f"{self.name}.jsonl")
        self.episode = offset

    def begin(self):
        self.episode, self.step = self.episode + 1, 0
        return self.observation()

    def observation(self):
        return np.array([self.name, self.episode, self.step])

    def act(self, action):
        """Return reward, terminal and truncated. Rewards lie outside the trainer's clamp."""
        self.step += 1
        ended = self.step > self.episode % 5
        truncated = ended and self.episode % 3 == 0
        return 10.0 * self.step - 7 * float(np.sum(action)), ended and not truncated, truncated

    def write(self, before, action, reward, terminal, truncated):
        row = [before, action, reward, self.observation(), terminal, truncated]
        with self.log.open("a") as file:
            print(json.dumps([np.asarray(item).tolist() for item in row]), file=file)

    def logged_step(self, action):
        before, outcome = self.observation(), self.act(action)
        self.write(before, action, *outcome)
        return self.observation(), *outcome, {}


class Solo(gymnasium.Env):
    observation_space, action_space = OBSERVATIONS, ACTIONS

    def __init__(self, log=""):
        self.life = Life(log)

    def reset(self, seed=None, options=None):
        return self.life.begin(), {}

    def step(self, action):
        return self.life.logged_step(action)


class Party(pettingzoo.ParallelEnv):
    """Its agents leave at different times, so emulation masks their rows."""

    possible_agents = ("a", "b", "c")
    render_mode = None

    def __init__(self, log=""):
        self.lives = {name: Life(log, at) for at, name in enumerate(self.possible_agents)}

    def observation_space(self, agent):
        return OBSERVATIONS

    def action_space(self, agent):
        return ACTIONS

    def reset(self, seed=None, options=None):
        self.agents = list(self.lives)
        return {name: life.begin() for name, life in self.lives.items()}, {}

    def step(self, actions):
        steps = {name: self.lives[name].logged_step(actions[name]) for name in self.agents}
        self.agents = [name for name, step in steps.items() if not (step[2] or step[3])]
        return *({name: step[at] for name, step in steps.items()} for at in range(4)), {}


class Native(pufferlib.PufferEnv):
    """Resets within the last step, as Ocean does, so a truncation has no final observation."""

    def __init__(self, log="", continuous=False, buf=None, seed=0):
        self.single_observation_space, self.num_agents = OBSERVATIONS, 2
        self.single_action_space = gymnasium.spaces.Box(-1, 1, (2,)) if continuous else ACTIONS
        self.lives = [Life(log, offset) for offset in range(self.num_agents)]
        super().__init__(buf)

    def reset(self, seed=None):
        self.observations[:] = [life.begin() for life in self.lives]
        return self.observations, []

    def step(self, actions):
        for at, life in enumerate(self.lives):
            before, outcome = life.observation(), life.act(actions[at])
            self.rewards[at], self.terminals[at], self.truncations[at] = outcome
            self.observations[at] = life.begin() if any(outcome[1:]) else life.observation()
            if not self.truncations[at]:
                life.write(before, actions[at], self.rewards[at], *outcome[1:])
        return self.observations, self.rewards, self.terminals, self.truncations, []

    def close(self):
        pass


class Policy(torch.nn.Module):
    def __init__(self, env, hidden_size=4):
        super().__init__()
        self.layer = torch.nn.Linear(1, ACTIONS.n + 1)

    def forward_eval(self, observations, state=None):
        output = self.layer(observations.reshape(-1, 3)[:, 2:].float())
        return output[:, 1:], output[:, :1]

    forward = forward_eval


def assert_equal_to_log(recording, log, agents):
    """Each agent's transitions are those it logged, but for a last step that nobody received."""
    recorded = defaultdict(list)
    for batch in recording.batches():
        for row in zip(*(field.tolist() for field in batch[:6]), strict=True):
            recorded[row[0][0]].append(list(row))
    logged = {
        int(path.stem): [json.loads(line) for line in path.read_text().split("\n")[:-1]]
        for path in Path(log).glob("*.jsonl")
    }
    assert recorded.keys() == logged.keys()
    assert len(logged) == agents
    for name, rows in logged.items():
        assert recorded[name] in (rows, rows[:-1])
        assert any(terminal for *_, terminal, _ in recorded[name])
