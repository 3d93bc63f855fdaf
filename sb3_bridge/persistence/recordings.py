"""Fills a replay buffer from a PufferLib recording."""

import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import DictReplayBuffer

from puffer_ext.atomic import StrPath
from puffer_ext.errors import UsageError
from puffer_ext.files import Recording, Transitions
from puffer_ext.files.dict_rows import DictRows
from puffer_ext.files.progress import progress
from puffer_ext.files.transitions import concatenated
from sb3_bridge.observations import parts_of
from sb3_bridge.options import require_count

BATCH_BYTES = 2**22


def import_recording(
    buffer_class: Any, directory: StrPath, buffer_size: int | None, n_envs: int, **kwargs: Any
) -> Any:
    require_count("n_envs", n_envs)
    if buffer_size is not None:
        require_count("buffer_size", buffer_size)
    if not kwargs.get("handle_timeout_termination", True):
        raise UsageError(
            "from_recording marks as timeouts the places where an agent's steps break off, so it "
            "cannot take handle_timeout_termination=False. Leave that out."
        )
    recording = Recording(directory)
    available = len(recording)
    if available < n_envs:
        raise UsageError(
            f"{directory} holds {available} true transitions, too few for a buffer with "
            f"n_envs={n_envs}. Record for longer."
        )
    space = recording.observation_space
    keys = _keys_of(recording, directory) if issubclass(buffer_class, DictReplayBuffer) else None
    buffer = buffer_class(
        buffer_size or available,
        keys.space if keys else space,
        recording.action_space,
        n_envs=n_envs,
        **kwargs,
    )
    if not recording.episode_ends:
        warnings.warn(
            f"No step in {directory} is flagged as the end of an episode. If the env resets "
            "without saying so, some transitions run from one episode into the next.",
            stacklevel=3,
        )
    kept = min(available // n_envs, buffer.buffer_size) * n_envs
    observation_bytes = math.prod(space.shape or ()) * np.dtype(space.dtype).itemsize
    batch_size = max(BATCH_BYTES // max(observation_bytes, 64), 1) * n_envs
    with progress("Importing a recording", kept, " transitions") as bar:
        for batch in _whole_rows(recording._flat_batches(batch_size, available - kept), n_envs):
            _append(buffer, batch, keys)
            bar.update(len(batch.rewards))
    return buffer


def _keys_of(recording: Recording, directory: StrPath) -> DictRows:
    if (rows := recording._dict_rows) is None:
        raise UsageError(
            f"{directory} does not say where a Dict's keys lie: its env's observations were not a "
            "flat Dict, or an earlier release recorded it. Use CompressedReplayBuffer."
            "from_recording, which gives flat rows."
        )
    return rows


def _whole_rows(batches: Iterable[Transitions], n_envs: int) -> Iterator[Transitions]:
    """Regroup batches so that each has a multiple of `n_envs` transitions."""
    left_over: Transitions | None = None
    for batch in batches:
        if left_over is not None:
            batch = concatenated([left_over, batch])
        count = len(batch.rewards)
        whole = count - count % n_envs
        left_over = Transitions(*(field[whole:] for field in batch)) if whole < count else None
        if whole:
            yield Transitions(*(field[:whole] for field in batch))


def _append(buffer: Any, batch: Transitions, keys: DictRows | None) -> None:
    """Give each env of the buffer a run of consecutive transitions, so that they share frames."""
    envs = buffer.n_envs
    count = len(batch.rewards) // envs
    rows = slice(buffer.pos, buffer.pos + count)

    def by_env(field: np.ndarray, *shape: int) -> np.ndarray:
        return field.reshape(envs, count, *shape).swapaxes(0, 1)

    columns = [
        parts_of(keys.split(flat) if keys else flat)
        for flat in (batch.observations, batch.next_observations)
    ]
    for key, array in parts_of(buffer.observations).items():
        pair = (by_env(column[key], *array.shape[2:]) for column in columns)
        array.store.write_steps(rows.start, *pair)
    buffer.actions[rows] = by_env(batch.actions, buffer.action_dim)
    buffer.rewards[rows] = by_env(batch.rewards)
    buffer.dones[rows] = by_env(batch.terminals | batch.truncations)
    # A timeout ends an n-step return and still lets it bootstrap. That is just what is needed
    # wherever the next row is not the same agent's next step.
    breaks_off = by_env(batch.truncations | ~batch.continues)
    if envs > 1:
        breaks_off[-1] = True
    buffer.timeouts[rows] = breaks_off & ~by_env(batch.terminals)
    buffer.full = rows.stop == buffer.buffer_size
    buffer.pos = rows.stop % buffer.buffer_size
