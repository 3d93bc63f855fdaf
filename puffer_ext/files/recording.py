"""A folder of shards as a dataset."""

import os
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from puffer_ext.atomic import StrPath
from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.files import checks, container, endings
from puffer_ext.files.dict_rows import DictRows
from puffer_ext.files.shard import KIND, SUFFIX, Shard, ShardInfo, Source, Span
from puffer_ext.files.shuffled import Shuffled
from puffer_ext.files.spaces import build_space
from puffer_ext.files.transitions import ShardRows, Transitions
from puffer_ext.files.whole_episodes import whole_episodes
from puffer_ext.forking import cached_property
from puffer_ext.memory.scratch import checked_folder
from puffer_ext.tables import printable


class Recording:
    """The shards that a folder holds now, as a dataset of its true transitions.

    An index decodes only its rows. A shard is loaded when it is first named, and then stays in
    memory, compressed. Each worker of a `DataLoader` loads its own, so pass
    `persistent_workers=True`.

    Args:
        directory: The folder that `--record` wrote to.
        storage_dir: A folder that holds the loaded shards, in place of RAM. Over 32 shards are
            coded again as they are loaded, so that they share a few files.

    Attributes:
        observation_space (gymnasium.Space): That of one agent.
        action_space (gymnasium.Space): That of one agent.
        episode_ends (int): The number of flagged ends.
        final_observations (bool): Whether the env showed each episode's last observation.

    Raises:
        UsageError: The folder has no shards, or has those of different envs.
        DamagedDataError: A shard is not what was written. A later read may raise it too.
    """

    _folder: Path | None = None  # which the first pickles lack

    def __init__(self, directory: StrPath, storage_dir: StrPath | None = None) -> None:
        directory = os.path.expanduser(directory)  # as when it was recorded
        self._folder = None if storage_dir is None else checked_folder(storage_dir)
        shards = {path: read_info(path) for path in find_shards(directory)}
        first_path, first = next(iter(shards.items()))
        for path, info in shards.items():
            require_same_env(first.source, str(first_path), info.source, str(path))
        for gap in find_gaps(shards.values(), directory):
            warnings.warn(printable(f"{directory}: {gap}"), stacklevel=2)
        self._shards = [(path.absolute(), info) for path, info in _oldest_first(shards)]
        with checks.naming(first_path):
            self.observation_space = build_space(vars(first.source), "observation_space")
            self.action_space = build_space(vars(first.source), "action_space")
        self._keys = next((info.source.keys for info in shards.values() if info.source.keys), None)
        self.final_observations = first.source.final_observations
        self.episode_ends = sum(info.episode_ends for info in shards.values())

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Transitions:
        """Read transitions, which are numbered in the order of `batches`.

        Args:
            index: An integer for one transition, or a list, an array or a slice for a batch.

        Returns:
            The transitions. A Dict env's observations are under their keys.

        Raises:
            IndexError: The index is out of range, or of another kind.
        """
        is_slice = isinstance(index, slice)
        given = (
            np.arange(*index.indices(len(self)), dtype=np.int64) if is_slice else np.asarray(index)
        )
        if given.ndim > 1 or (given.size and given.dtype.kind not in "iu"):
            raise IndexError(
                f"{index!r:.60} is no index. Use an integer, a list of them or a slice."
            )
        indices = given.reshape(-1).astype(np.int64)
        if len(wrong := indices[(indices < -len(self)) | (indices >= len(self))]):
            raise IndexError(f"Index {wrong[0]} is out of range for {len(self):,} transitions.")
        batch = self._under_keys(self._shuffled.take(indices % max(1, len(self))))
        return batch if given.ndim else _row(batch, 0)

    def __getitems__(self, indices: list[int]) -> list[Transitions]:
        """How a `DataLoader` asks for a batch."""
        batch = self[indices]
        return [_row(batch, place) for place in range(len(indices))]

    def episodes(self) -> Iterator[Transitions]:
        """Go through the episodes whose start and end were both recorded.

        Yields:
            Each one's true transitions. A Dict env's observations are under their keys.
        """
        if not self.episode_ends:
            warnings.warn(
                "This recording flags no end of an episode, so it has none.", stacklevel=2
            )
            return iter(())
        shards = (_read_shard(self._shards, None, number) for number in range(len(self._shards)))
        return map(self._under_keys, whole_episodes(shards))

    @cached_property
    def _length(self) -> int:
        return sum(info.transitions for _, info in self._shards)

    @cached_property
    def _shuffled(self) -> Shuffled:
        infos = [info for _, info in self._shards]
        return Shuffled(infos, partial(_read_shard, self._shards), self._folder)

    @cached_property
    def _dict_rows(self) -> DictRows | None:
        with checks.naming(self._shards[0][0]):
            return DictRows(self._keys, self.observation_space) if self._keys else None

    def _under_keys(self, batch: Transitions) -> Transitions:
        if not (rows := self._dict_rows):
            return batch
        obs, next_obs = map(rows.split, (batch.observations, batch.next_observations))
        return batch._replace(observations=obs, next_observations=next_obs)

    def __getstate__(self) -> dict[str, Any]:
        """Another process reads the shards for itself."""
        return {name: value for name, value in vars(self).items() if name != "_shuffled"}

    def batches(
        self, batch_size: int = 4096, *, skip: int = 0, every_step: bool = False
    ) -> Iterator[Transitions]:
        """Go through the shards from the oldest on, agent by agent, holding one at a time.

        Args:
            batch_size: The most rows in a batch.
            skip: The number of rows to leave out at the start.
            every_step: Whether to include the steps that are not true transitions.

        Yields:
            The batches. A Dict env's observations are under their keys.

        Raises:
            UsageError: A number is out of range.
        """
        if batch_size < 1 or skip < 0:
            raise UsageError(
                f"batch_size must be 1 or more and skip 0 or more, not {batch_size} and {skip}."
            )
        return map(self._under_keys, self._flat_batches(batch_size, skip, every_step))

    def _flat_batches(
        self, size: int, skip: int, every_step: bool = False
    ) -> Iterator[Transitions]:
        for number, (_, info) in enumerate(self._shards):
            rows = info.span.steps * info.span.agents if every_step else info.transitions
            if skip < rows or not skip:  # A shard that claims no rows is checked too.
                shard = _read_shard(self._shards, None, number)
                yield from ShardRows(shard, every_step).batches(size, skip)
            skip = max(skip - rows, 0)


def _read_shard(shards: list[tuple[Path, ShardInfo]], folder: Path | None, number: int) -> Shard:
    path, info = shards[number]
    with container.opened(path) as file:
        shard = Shard.read(file, folder)
        if (shard.source, shard.span) != (info.source, info.span):
            raise UsageError("it has been replaced. Open the recording again.")
        return shard


def _row(batch: Transitions, place: int) -> Transitions:
    return Transitions._make(
        {key: part[place] for key, part in field.items()} if type(field) is dict else field[place]
        for field in batch
    )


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
    names = ["observation_space", "action_space", "final_observations"]
    names += ["keys"] if first.keys and other.keys else []  # Earlier releases did not note them.
    differences = [name for name in names if getattr(first, name) != getattr(other, name)]
    if differences := differences or _env_differences(first.env or {}, other.env or {}):
        raise UsageError(
            f"{first_name} and {other_name} differ in {differences[0]}, so they cannot be one "
            "recording. Give each env a folder of its own."
        )


def _env_differences(first: checks.Json, other: checks.Json) -> list[str]:
    """Only what both have noted can be compared."""
    if not (first and other):
        return []
    ours, theirs = ({"the env": env.get("name")} for env in (first, other))
    if isinstance(first.get("settings"), dict) and isinstance(other.get("settings"), dict):
        ours, theirs = ours | first["settings"], theirs | other["settings"]
    return [
        f"{name} ({ours.get(name, 'unset')} and {theirs.get(name, 'unset')})"
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    ]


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
        if not span.steps and span.first_step <= expected:
            continue  # A killed run may have written shards after its last checkpoint.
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
