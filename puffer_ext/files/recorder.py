"""Streams the steps of one block of agents to shards, with one shard in memory at a time."""

from functools import partial
from pathlib import Path

import numpy as np
from gymnasium import spaces

from puffer_ext.atomic import atomic_write
from puffer_ext.codec import Method
from puffer_ext.files.shard import Shard, Source, Span, step_layout
from puffer_ext.memory.slots import as_array
from puffer_ext.store import HostStore

# What one recorder holds for all of its agents before it writes shards.
SHARD_TRANSITIONS = 2**20
SHARD_OBSERVATION_BYTES = 64 * 2**20
# Each shard starts from whole observations, so very short ones would compress badly.
MIN_SHARD_STEPS = 15
MAX_SHARD_STEPS = 2**14


class BlockRecorder:
    """Takes `observe`, `act`, `observe`, ... for agents that always step together."""

    def __init__(
        self,
        directory: Path,
        source: Source,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        method: Method,
        agents: range,
        total_agents: int,
    ) -> None:
        self._directory = directory
        self._source = source
        self._agents = agents
        self._capacity = min(
            max(SHARD_TRANSITIONS // total_agents, MIN_SHARD_STEPS), MAX_SHARD_STEPS
        )
        self._byte_budget = SHARD_OBSERVATION_BYTES * len(agents) // total_agents
        shape, dtype = observation_space.shape or (), np.dtype(observation_space.dtype)
        self._new_store = partial(HostStore, self._capacity + 1, len(agents), shape, dtype, method)
        self._arrays = {
            name: np.zeros((self._capacity, len(agents), *shape), dtype)
            for name, (dtype, shape) in step_layout(action_space).items()
        }
        self._first_step = 0
        # Steps of the open shard whose outcome has arrived.
        self._steps = 0
        # Who will carry out the next action. None until the first observation after a reset.
        self._listening: np.ndarray | None = None

    def observe(
        self,
        observations: np.ndarray,
        rewards: np.ndarray,
        terminals: np.ndarray,
        truncations: np.ndarray,
        masks: np.ndarray,
    ) -> None:
        if self._listening is None:
            self._open_shard(observations)
        else:
            step, arrays = self._steps, self._arrays
            try:
                self._store.write(self._store.batch(step + 1), observations)
            except BaseException:
                # The store may be half written. A gap is reported; a false shard might not be.
                self._first_step, self._steps, self._listening = (
                    self._first_step + step + 1,
                    0,
                    None,
                )
                raise
            arrays["rewards"][step] = rewards
            arrays["terminals"][step] = terminals
            arrays["truncations"][step] = truncations
            arrays["masks"][step] = masks
            arrays["acted"][step] = self._listening
            self._steps += 1
        self._listening = np.array(masks, bool)
        if self._source.final_observations:
            # An env that shows its final observation spends the next step on its reset.
            self._listening &= ~np.logical_or(terminals, truncations)

    def act(self, actions: np.ndarray) -> None:
        """Note the actions. A full shard is written first: if that fails, nothing has changed."""
        if self._is_full():
            self._next_shard()
        row = self._arrays["actions"][self._steps]
        row[...] = actions.reshape(row.shape)

    def flush(self) -> None:
        """Write what is held, and go on. An action that awaits its outcome opens the next shard."""
        if steps := self._steps:
            self._next_shard()
            if steps < self._capacity:
                self._arrays["actions"][0] = self._arrays["actions"][steps]

    def finish(self) -> None:
        """Write what is held. The next observation does not follow from the last action."""
        if self._steps:
            self._write_shard()
        self._listening = None

    @property
    def written(self) -> Span:
        return Span(self._agents.start, len(self._agents), 0, self._first_step)

    def _is_full(self) -> bool:
        if self._steps == self._capacity:
            return True
        time_to_weigh = self._steps > 0 and self._steps % MIN_SHARD_STEPS == 0
        return time_to_weigh and self._store.stats()["held_bytes"] >= self._full_bytes

    def _next_shard(self) -> None:
        latest = self._store.read(as_array(self._store.batch(self._steps)))
        self._write_shard()
        self._open_shard(latest)

    def _open_shard(self, observations: np.ndarray) -> None:
        # A cleared store would keep its memory, and so look full from the start.
        self._store = self._new_store()
        self._store.write(self._store.batch(0), observations)
        self._full_bytes = self._store.stats()["held_bytes"] + self._byte_budget

    def _write_shard(self) -> None:
        span = Span(self._agents.start, len(self._agents), self._first_step, self._steps)
        arrays = {name: array[: self._steps] for name, array in self._arrays.items()}
        shard = Shard(self._source, span, self._store, arrays)
        with atomic_write(self._directory / shard.file_name()) as file:
            shard.write(file)
        self._first_step, self._steps = self._first_step + self._steps, 0
