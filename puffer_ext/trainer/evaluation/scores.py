"""Turning an evaluation's steps into a score that does not favour short episodes.

Envs that run side by side finish their short episodes first, so the first N to end are no fair
sample. Each tally here has its own remedy.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

# In episodes for each agent: how many logged ones are passed over, and the least then counted.
_SETTLING_EPISODES = 2


@dataclass(frozen=True)
class Score:
    """The result of `eval`. `mean` and `std` are NaN if no episode ended."""

    metric: str  # "score" where the env reports one, else "episode_return"
    mean: float
    std: float  # over `samples` values: single episodes, or the env's averages of several
    episodes: int
    samples: int
    steps: int
    complete: bool  # false if max_steps came first

    def __str__(self) -> str:
        if not self.episodes:
            return f"No episode ended in {self.steps} steps. Raise --max-steps to get a score."
        over = "single episodes"
        if self.samples != self.episodes:
            size = self.episodes / self.samples
            over = (
                f"{self.samples} logged averages of about {size:.3g} episodes; episodes vary more"
            )
        text = (
            f"Mean {self.metric}: {self.mean:.6g} over {self.episodes} episodes "
            f"({self.steps} steps)\nStandard deviation: {self.std:.6g}, over {over}"
        )
        if not self.complete:
            text += "\nStopped by --max-steps, so long episodes may be under-counted."
        return text


def _score(metric: str, samples: list[tuple[float, float]], steps: int, complete: bool) -> Score:
    """Summarize (value, number of episodes) pairs."""
    if not samples:
        return Score(metric, math.nan, math.nan, 0, 0, steps, complete)
    values, counts = np.array(samples).T
    mean = float(np.average(values, weights=counts))
    std = math.sqrt(np.average((values - mean) ** 2, weights=counts))
    return Score(metric, mean, std, round(counts.sum()), len(samples), steps, complete)


class EpisodeTally:
    """Counts the same number of episodes from every player, however long each takes."""

    def __init__(self, players: int, episodes: int) -> None:
        self._wanted = np.full(players, math.ceil(episodes / players))
        self.needed = int(self._wanted.sum())
        self._running = np.zeros(players)
        self._returns: list[float] = []
        self._scores: list[float] = []

    @property
    def seen(self) -> int:
        return len(self._returns)

    @property
    def complete(self) -> bool:
        return not self._wanted.any()

    def add(self, rewards: np.ndarray, ended: np.ndarray, infos: list[Any]) -> None:
        self._running += rewards
        counted = ended & (self._wanted > 0)
        self._returns.extend(self._running[counted])
        self._wanted -= counted
        self._running[ended] = 0
        if len(ended) == 1 and counted[0]:  # with more players, an info may be anyone's
            scores = [info["score"] for info in infos if np.ndim(info.get("score", ())) == 0]
            self._scores.extend(scores[-1:])

    def score(self, steps: int) -> Score:
        has_scores = self._scores and len(self._scores) == len(self._returns)
        values = self._scores if has_scores else self._returns
        metric = "score" if has_scores else "episode_return"
        return _score(metric, [(float(value), 1) for value in values], steps, self.complete)


class LogTally:
    """Counts from Ocean's logs, each an average over `n` episodes of unknown agents.

    Once the agents have drifted out of step, the episodes that end in any stretch of time are a
    fair sample. So the first few of each agent are passed over.
    """

    def __init__(self, agents: int, episodes: int) -> None:
        self._to_pass = _SETTLING_EPISODES * agents if agents > 1 else 0
        self._wanted = max(episodes, self._to_pass)
        self.needed = self._to_pass + self._wanted
        self._metric = "score"
        self._passed: list[tuple[float, float]] = []
        self._counted: list[tuple[float, float]] = []

    @property
    def seen(self) -> int:
        return self.needed - round(max(self._to_pass, 0) + max(self._wanted, 0))

    @property
    def started(self) -> bool:
        return bool(self._passed or self._counted)

    @property
    def complete(self) -> bool:
        return self._wanted <= 0

    def add(self, infos: Iterable[Any]) -> None:
        for log in infos:
            metric = next((key for key in ("score", "episode_return") if key in log), None)
            if metric is None or not log.get("n"):
                continue
            self._metric = metric
            if self._to_pass > 0:
                self._to_pass -= log["n"]
                self._passed.append((log[metric], log["n"]))
            else:
                self._wanted -= log["n"]
                self._counted.append((log[metric], log["n"]))

    def score(self, steps: int) -> Score:
        return _score(self._metric, self._counted or self._passed, steps, self.complete)
