"""An env may report its `score` at every step, as a running total. Only an episode's last counts.

The trainer averages every number in every info, so the others must not reach it.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

# A native env that flags no end for so long may have no episodes. Its scores then all count.
_PATIENT_STEPS = 1024


def each_ones_score(scores: np.ndarray, ended: np.ndarray) -> np.ndarray | None:
    """Return a score for each episode that has just ended, if the step's infos have that."""
    if len(scores) == ended.sum():
        return scores
    if len(scores) == len(ended):
        return scores[ended]
    return scores[-1:] if len(ended) == 1 and ended[0] and len(scores) else None


def scores_in(infos: list[Any]) -> np.ndarray:
    """An info's `score` may be one number or a list of them, as in training."""
    given = [info["score"] for info in infos if "score" in info]
    values = [value for own in given for value in np.ravel(own).tolist()]
    return np.array([value for value in values if isinstance(value, int | float)], float)


def _without_score(info: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in info.items() if name != "score"}


class EmulatedScores:
    """Moves the latest score to the episode's last info. With several agents, it is their mean."""

    def __init__(self, env: Any) -> None:
        self._env, self._reset, self._step = env, env.reset, env.step
        self._agents = getattr(env, "possible_agents", ())
        self._latest: dict[Any, Any] = {}  # by agent, and under None the env's own
        env.reset, env.step = self.reset, self.step

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        observations, info = self._reset(*args, **kwargs)
        self._latest = {}
        return observations, self._held_back(info)

    def step(self, action: Any) -> Any:
        *outputs, given = self._step(action)
        info = self._held_back(given)
        if self._latest and self._env.done:
            own = self._latest.pop(None, None)
            for agent, score in self._latest.items():
                info = {**info, agent: {**info.get(agent, {}), "score": score}}
            scores = scores_in([{"score": score} for score in self._latest.values()])
            if own is not None or len(scores):
                info = {**info, "score": scores.mean() if own is None else own}
        return *outputs, info

    def _held_back(self, info: Any) -> Any:
        if not isinstance(info, Mapping):
            return info
        if "score" in info:
            self._latest[None], info = info["score"], _without_score(info)
        for agent in self._agents:
            if isinstance(own := info.get(agent), Mapping) and "score" in own:
                self._latest[agent], info = own["score"], {**info, agent: _without_score(own)}
        return info


class NativeScores:
    """Filters the infos of a native env, for as long as it reports a score at every step."""

    def __init__(self) -> None:
        self._is_running_total, self._has_ended, self._steps = True, False, 0

    def at_reset(self, infos: Any) -> Any:
        return [_without_score(info) for info in infos] if isinstance(infos, list) else infos

    def at_step(self, infos: Any, ended: np.ndarray) -> Any:
        self._is_running_total &= isinstance(infos, list) and any(
            "score" in info and "n" not in info for info in infos
        )
        self._has_ended |= bool(ended.any())
        self._steps += 1
        if not self._is_running_total or (self._steps > _PATIENT_STEPS and not self._has_ended):
            return infos
        others = [_without_score(info) for info in infos]
        if not ended.any():
            return others
        own = each_ones_score(scores_in(infos), ended)
        return infos if own is None else [*others, {"score": own.tolist()}]
