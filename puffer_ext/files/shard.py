"""One file of a recording: some consecutive steps of one block of agents."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from gymnasium import spaces

from puffer_ext.engines.checks import checked_array
from puffer_ext.engines.pieces import whole
from puffer_ext.errors import DamagedDataError
from puffer_ext.files import checks, container
from puffer_ext.files.checks import Arrays, Json
from puffer_ext.files.spaces import build_space
from puffer_ext.files.stores import pack_store, unpack_store
from puffer_ext.store import HostStore
from puffer_ext.store.base import holding

KIND = "recording-shard"
SUFFIX = ".shard.safetensors"
MAX_STEPS = 2**20


@dataclass(frozen=True)
class Source:
    """What is the same in every shard that one recorder writes."""

    observation_space: Json
    action_space: Json
    final_observations: bool  # False: the env resets itself within an episode's last step.
    rank: int
    started: int  # Microseconds since 1970. It tells apart the runs that share a folder.
    keys: Json | None = None  # Where a Dict observation's keys lie in a row. See dict_rows.py.
    env: Json | None = None  # Its `name`, and the `settings` that it was built with if known.


@dataclass(frozen=True)
class Span:
    """Which agents and steps a shard holds."""

    first_agent: int
    agents: int
    first_step: int
    steps: int


@dataclass(frozen=True)
class ShardInfo:
    """A shard's description, which is enough to plan a read without touching its arrays."""

    source: Source
    span: Span
    transitions: int
    episode_ends: int

    @classmethod
    def parse(cls, meta: Json) -> "ShardInfo":
        source = Source(
            checks.field(meta, "observation_space", dict),
            checks.field(meta, "action_space", dict),
            checks.field(meta, "final_observations", bool),
            checks.integer(meta, "rank"),
            checks.integer(meta, "started"),
            None if meta.get("keys") is None else checks.field(meta, "keys", dict),
            None if meta.get("env") is None else checks.field(meta, "env", dict),
        )
        steps = checks.integer(meta, "steps", 1, MAX_STEPS)
        agents = checks.integer(meta, "agents", 1, checks.MAX_TRANSITIONS // steps)
        first_agent = checks.integer(meta, "first_agent", 0, 2**62)
        span = Span(first_agent, agents, checks.integer(meta, "first_step", 0, 2**62), steps)
        transitions = checks.integer(meta, "transitions", 0, steps * agents)
        return cls(source, span, transitions, checks.integer(meta, "episode_ends"))


def step_layout(action_space: spaces.Space) -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
    """Return the dtype and the shape, for one agent and step, of each array beside observations."""
    # PufferLib hands discrete actions to its envs as int32.
    action_dtype = action_space.dtype if isinstance(action_space, spaces.Box) else np.int32
    flag = (np.dtype(bool), ())
    return {
        "actions": (np.dtype(action_dtype), action_space.shape or ()),
        "rewards": (np.dtype(np.float32), ()),
        "terminals": flag,
        "truncations": flag,
        "masks": flag,
        "acted": flag,
    }


@dataclass(frozen=True)
class Shard:
    """Row t of `arrays`, (steps, agents, ...), lies between rows t and t + 1 of `observations`."""

    source: Source
    span: Span
    observations: HostStore
    arrays: Arrays

    def true_transitions(self) -> np.ndarray:
        """Mark, as (steps, agents), the rows that a learner may take at face value."""
        true = self.arrays["acted"] & self.arrays["masks"]
        if not self.source.final_observations:
            # A truncation is bootstrapped from its final observation; a terminal step is not.
            true &= self.arrays["terminals"] | ~self.arrays["truncations"]
        return true

    def ends(self) -> np.ndarray:
        """Mark the last step of each episode."""
        return self.arrays["acted"] & (self.arrays["terminals"] | self.arrays["truncations"])

    def counts(self) -> dict[str, int]:
        return {
            "transitions": int(np.count_nonzero(self.true_transitions())),
            "episode_ends": int(np.count_nonzero(self.ends())),
        }

    def file_name(self) -> str:
        source, span = self.source, self.span
        return (
            f"rank{source.rank:03}-{source.started}-agent{span.first_agent:06}"
            f"-step{span.first_step:010}{SUFFIX}"
        )

    def write(self, file: BinaryIO) -> None:
        holding([self.observations], lambda: self._write(file))

    def _write(self, file: BinaryIO) -> None:
        store_meta, chunks = pack_store(self.observations, "observations")
        meta = asdict(self.source) | asdict(self.span) | self.counts()
        meta |= {"rows": self.observations.steps, "observations": store_meta}
        container.write(file, container.Contents(KIND, meta, self.arrays | chunks), "Recording")

    @classmethod
    def read(cls, file: BinaryIO, folder: Path | None = None) -> "Shard":
        _, meta, stored = container.verify(file, KIND, "Reading a shard")
        info = ShardInfo.parse(meta)
        steps, agents = info.span.steps, info.span.agents
        arrays = {
            name: whole(checked_array(stored, name, dtype, steps, agents, *shape))
            for name, (dtype, shape) in step_layout(build_space(meta, "action_space")).items()
        }
        space = build_space(meta, "observation_space")
        shape = (checks.integer(meta, "rows", steps + 1), agents, *(space.shape or ()))
        store_meta = checks.field(meta, "observations", dict)
        dtype = np.dtype(space.dtype)
        store = unpack_store(store_meta, stored, "observations", shape, dtype, 1, folder)
        if store.filled <= steps:
            raise DamagedDataError(f"it has {store.filled} observations an agent for {steps} steps")
        shard = cls(info.source, info.span, store, arrays)
        for name, count in shard.counts().items():
            if meta[name] != count:
                raise DamagedDataError(f"it claims {meta[name]} {name} but holds {count}")
        return shard
