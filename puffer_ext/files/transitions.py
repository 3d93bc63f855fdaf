"""The rows that a recording gives, and taking them from one shard."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from puffer_ext.files.shard import Shard


class Transitions(NamedTuple):
    """A tuple of arrays, with one row for each transition.

    Attributes:
        observations: What the agent saw.
        actions: What it did.
        rewards: The env's reward for that, not clamped.
        next_observations: What the agent saw next. Ocean shows no final observation, so after a
            terminal step this is the first of a new episode.
        terminals: Whether the episode ended.
        truncations: Whether it was cut short.
        masks: Whether the agent is taking part.
        acted: Whether the env used the action.
        ranks: The rank that recorded the row.
        agents: The agent's number on that rank.
        steps: The step's number.
        continues: Whether the next row is the same agent's next step.
    """

    observations: Any
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: Any
    terminals: np.ndarray
    truncations: np.ndarray
    masks: np.ndarray
    acted: np.ndarray
    ranks: np.ndarray
    agents: np.ndarray
    steps: np.ndarray
    continues: np.ndarray


class ShardRows:
    """A shard's true transitions, or all its steps. They go agent by agent, so that neighbouring
    rows share frames.
    """

    def __init__(self, shard: Shard, every_step: bool = False) -> None:
        self.shard = shard
        wanted = np.ones_like(shard.arrays["masks"]) if every_step else shard.true_transitions()
        agents, steps = np.nonzero(wanted.T)
        self.slots = steps.astype(np.int64) * shard.span.agents + agents
        self._continued = np.zeros_like(wanted)
        self._continued[:-1] = wanted[1:]

    def fields(self, slots: np.ndarray) -> dict[str, np.ndarray]:
        """All but the observations."""
        shard, (steps, agents) = self.shard, np.divmod(slots, self.shard.span.agents)
        return {
            "ranks": np.full(len(slots), shard.source.rank, np.int64),
            "agents": agents + shard.span.first_agent,
            "steps": steps + shard.span.first_step,
            "continues": self._continued[steps, agents],
            **{name: array[steps, agents] for name, array in shard.arrays.items()},
        }

    def run(self, slots: np.ndarray) -> Transitions:
        """Some of `self.slots`, in their order."""
        store, fields = self.shard.observations, self.fields(slots)
        observations = store.read(slots)
        # Most next observations are already decoded, one row further on.
        next_observations = np.roll(observations, -1, axis=0)
        others = np.append(np.flatnonzero(~fields["continues"][:-1]), len(slots) - 1)
        next_observations[others] = store.read(slots[others] + store.envs)
        return Transitions(observations=observations, next_observations=next_observations, **fields)

    def batches(self, size: int, skip: int) -> Iterator[Transitions]:
        return (self.run(self.slots[at : at + size]) for at in range(skip, len(self.slots), size))


def concatenated(parts: Sequence[Transitions]) -> Transitions:
    return Transitions(*map(np.concatenate, zip(*parts, strict=True)))
