"""Reads a folder of shards as batches of transitions."""

import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from puffer_ext.atomic import StrPath
from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.files import checks, container, endings
from puffer_ext.files.shard import KIND, SUFFIX, Shard, ShardInfo, Source, Span
from puffer_ext.files.spaces import build_space


class Transitions(NamedTuple):
    """Arrays with one row for each transition. docs/files.md explains the fields."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray
    terminals: np.ndarray
    truncations: np.ndarray
    masks: np.ndarray
    acted: np.ndarray
    ranks: np.ndarray
    agents: np.ndarray
    steps: np.ndarray
    continues: np.ndarray


class Recording:
    """The shards that `directory` holds now. `len` is the number of true transitions."""

    def __init__(self, directory: StrPath) -> None:
        directory = os.path.expanduser(directory)  # as when it was recorded
        shards = {path: read_info(path) for path in find_shards(directory)}
        first_path, first = next(iter(shards.items()))
        for path, info in shards.items():
            require_same_env(first.source, str(first_path), info.source, str(path))
        for gap in find_gaps(shards.values(), directory):
            warnings.warn(f"{directory}: {gap}", stacklevel=2)
        self._shards = _oldest_first(shards)
        with checks.naming(first_path):
            self.observation_space = build_space(vars(first.source), "observation_space")
            self.action_space = build_space(vars(first.source), "action_space")
        self._keys = next((info.source.keys for info in shards.values() if info.source.keys), None)
        self.final_observations = first.source.final_observations
        self.episode_ends = sum(info.episode_ends for info in shards.values())

    def __len__(self) -> int:
        return sum(info.transitions for _, info in self._shards)

    def batches(
        self, batch_size: int = 4096, *, skip: int = 0, every_step: bool = False
    ) -> Iterator[Transitions]:
        """Yield up to `batch_size` rows at a time, oldest shard first, after the first `skip`.

        Rows are true transitions, or with `every_step` all that the env gave.
        """
        if batch_size < 1 or skip < 0:
            raise UsageError(
                f"batch_size must be 1 or more and skip 0 or more, not {batch_size} and {skip}."
            )
        return self._batches(batch_size, skip, every_step)

    def _batches(self, batch_size: int, skip: int, every_step: bool) -> Iterator[Transitions]:
        for path, info in self._shards:
            rows = info.span.steps * info.span.agents if every_step else info.transitions
            if skip < rows or not skip:  # A shard that claims no rows is checked too.
                with container.opened(path) as file:
                    shard = Shard.read(file)
                    yield from _shard_batches(shard, batch_size, skip, every_step)
            skip = max(skip - rows, 0)


def shard_paths(directory: StrPath, suffix: str = SUFFIX) -> list[Path]:
    # Hidden files are unfinished shards, or the "._" companions that macOS adds to copies.
    paths = Path(directory).iterdir()
    return sorted(p for p in paths if p.name.endswith(suffix) and not p.name.startswith("."))


def find_shards(directory: StrPath) -> list[Path]:
    if not Path(directory).is_dir():
        raise UsageError(f"{directory} is not a folder. Give the folder that --record wrote to.")
    if paths := shard_paths(directory):
        return paths
    raise UsageError(f"{directory} has no *{SUFFIX} files. Give the folder that --record wrote to.")


def read_info(path: Path) -> ShardInfo:
    with container.opened(path) as file:
        return ShardInfo.parse(container.read_header(file, KIND).meta)


def require_same_env(first: Source, first_name: str, other: Source, other_name: str) -> None:
    keys = ["keys"] if first.keys and other.keys else []  # Earlier releases did not note them.
    for name in ("observation_space", "action_space", "final_observations", *keys):
        if getattr(first, name) != getattr(other, name):
            raise UsageError(
                f"{first_name} and {other_name} differ in {name}, so they cannot be one "
                "recording. Give each env a folder of its own."
            )


def find_gaps(infos: Iterable[ShardInfo], directory: StrPath) -> list[str]:
    """Describe each run of steps that is missing, or that two shards both hold."""
    gaps = []
    starts = [(info.source.rank, info.source.started, info.span) for info in infos]
    for path in shard_paths(directory, endings.SUFFIX):
        try:
            rank, started, spans = endings.read_ending(path)
        except DamagedDataError as error:
            gaps.append(str(error))
        else:  # An ending stands where a next shard would start.
            starts += [(rank, started, Span(s.first_agent, s.agents, s.steps, 0)) for s in spans]
    reached: dict[tuple[int, int, int], int] = {}
    for rank, started, span in sorted(starts, key=lambda start: start[2].first_step):
        stream = (rank, started, span.first_agent)
        expected = reached.get(stream, 0)
        if span.first_step != expected:
            low, high = sorted((expected, span.first_step))
            fault = "are missing" if span.first_step > expected else "are there twice"
            gaps.append(
                f"steps {low} to {high - 1} of rank {rank}, agents {span.first_agent} to "
                f"{span.first_agent + span.agents - 1}, {fault}"
            )
        reached[stream] = span.first_step + span.steps
    return gaps


def _oldest_first(shards: dict[Path, ShardInfo]) -> list[tuple[Path, ShardInfo]]:
    """Order by run, then step. Ranks' clocks differ, so a run is its place among its rank's."""
    starts: dict[int, set[int]] = {}
    for info in shards.values():
        starts.setdefault(info.source.rank, set()).add(info.source.started)

    def age(item: tuple[Path, ShardInfo]) -> tuple[int, ...]:
        source, span = item[1].source, item[1].span
        run = sorted(starts[source.rank]).index(source.started)
        return run, span.first_step, source.rank, span.first_agent

    return sorted(shards.items(), key=age)


def _shard_batches(
    shard: Shard, batch_size: int, skip: int, every_step: bool
) -> Iterator[Transitions]:
    wanted = np.ones_like(shard.arrays["masks"]) if every_step else shard.true_transitions()
    continued = np.zeros_like(wanted)
    continued[:-1] = wanted[1:]
    # Agent by agent, so that neighbouring rows share frames.
    all_agents, all_steps = np.nonzero(wanted.T)
    store = shard.observations
    for start in range(skip, len(all_steps), batch_size):
        rows = slice(start, start + batch_size)
        steps, agents = all_steps[rows], all_agents[rows]
        continues = continued[steps, agents]
        slots = steps.astype(np.int64) * store.envs + agents
        observations = store.read(slots)
        # Most next observations are already decoded, one row further on.
        next_observations = np.roll(observations, -1, axis=0)
        others = np.append(np.flatnonzero(~continues[:-1]), len(steps) - 1)
        next_observations[others] = store.read(slots[others] + store.envs)
        yield Transitions(
            observations=observations,
            next_observations=next_observations,
            ranks=np.full(len(steps), shard.source.rank, np.int64),
            agents=agents + shard.span.first_agent,
            steps=steps + shard.span.first_step,
            continues=continues,
            **{name: array[steps, agents] for name, array in shard.arrays.items()},
        )
