"""Turning an evaluation's steps into a score that does not favour short episodes.

Envs that run side by side finish their short episodes first, so the first N to end are no fair
sample. Each tally here has its own remedy.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from puffer_ext.runs.names import SCORE_NAMES
from puffer_ext.trainer.vec.running_scores import each_ones_score, scores_in

# In episodes for each agent: how many logged ones are passed over, and the least then counted.
_SETTLING_EPISODES = 2


@dataclass(frozen=True)
class Score:
    """The result of `eval`, and the object that its `--json` prints.

    Attributes:
        metric: "score" if the env reports one, and else "episode_return".
        mean: Its mean, or NaN if no episode ended.
        std: Its standard deviation over the samples.
        episodes: The episodes that were counted.
        samples: The values that stand for them: one for each, or the env's averages of several.
        steps: The steps that were played.
        complete: False if `max_steps` came first.
    """

    metric: str
    mean: float
    std: float
    episodes: int
    samples: int
    steps: int
    complete: bool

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
        if counted.any() and len(scores := scores_in(infos)):
            own = each_ones_score(scores, ended)
            self._scores.extend(
                [scores.mean()] * counted.sum() if own is None else own[counted[ended]]
            )

    def score(self, steps: int) -> Score:
        metric, values = (
            ("score", self._scores) if self._scores else ("episode_return", self._returns)
        )
        return _score(metric, [(float(value), 1) for value in values], steps, self.complete)


class LogTally:
    """Counts from a native env's logs, each an average over episodes of unknown agents. Ocean's
    say how many in `n`, and any other is taken to cover those that have ended since the last.

    Once the agents have drifted out of step, the episodes that end in any stretch of time are a
    fair sample. So the first few of each agent are passed over.
    """

    def __init__(self, agents: int, episodes: int) -> None:
        self._to_pass: float = _SETTLING_EPISODES * agents if agents > 1 else 0
        self._wanted: float = max(episodes, self._to_pass)
        self.needed = round(self._to_pass + self._wanted)
        self._metric = "score"
        self._unlogged = 0
        self.started = False  # whether a log has come that is not one episode's own score
        self._passed: list[tuple[float, float]] = []
        self._counted: list[tuple[float, float]] = []

    @property
    def seen(self) -> int:
        return self.needed - round(max(self._to_pass, 0) + max(self._wanted, 0))

    @property
    def complete(self) -> bool:
        return self._wanted <= 0

    def add(self, ended: np.ndarray, infos: list[Any]) -> None:
        self._unlogged += int(ended.sum())
        for log in infos:
            if log.get("n") and (metric := next(filter(log.__contains__, SCORE_NAMES), None)):
                self._metric, self._unlogged, self.started = metric, 0, True
                self._note(log[metric], log["n"])
        if self._unlogged and len(scores := scores_in(infos)):
            own = each_ones_score(scores, ended) if ended.any() else None
            self.started |= own is None or self._unlogged > len(own)
            self._note(float(np.mean(scores if own is None else own)), self._unlogged)
            self._unlogged = 0

    def _note(self, value: float, episodes: float) -> None:
        if self._to_pass > 0:
            self._to_pass -= episodes
            self._passed.append((value, episodes))
        else:
            self._wanted -= episodes
            self._counted.append((value, episodes))

    def score(self, steps: int) -> Score:
        return _score(self._metric, self._counted or self._passed, steps, self.complete)
