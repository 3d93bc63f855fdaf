"""A wrapper that streams a PufferLib vecenv's steps to disk. It does not import PufferLib."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from puffer_ext.atomic import StrPath
from puffer_ext.codec import Method, parse_method
from puffer_ext.errors import UsageError
from puffer_ext.files.dict_rows import describe_keys
from puffer_ext.files.endings import write_ending
from puffer_ext.files.recorder import BlockRecorder
from puffer_ext.files.recording import read_info, require_same_env, shard_paths
from puffer_ext.files.shard import Source
from puffer_ext.files.spaces import build_space, describe_space


def record(
    vecenv: Any,
    directory: StrPath,
    *,
    method: str | Method = "auto",
    rank: int = 0,
    settings: dict[str, str] | None = None,
) -> "RecordingVecEnv":
    """Wrap a PufferLib vecenv so that its steps are added to the recording in `directory`.

    `settings` tell the env from others of its class. A folder takes only one env.
    """
    source = Source(
        observation_space=describe_space(vecenv.single_observation_space),
        action_space=describe_space(vecenv.single_action_space),
        final_observations=bool(vecenv.emulated),
        rank=rank,
        started=time.time_ns() // 1000,
        keys=describe_keys(vecenv),
        env={"name": _name_of_env(vecenv), "settings": settings},
    )
    method = parse_method(method)
    return RecordingVecEnv(vecenv, _prepare_folder(directory, source), source, method)


def flush_recording(vecenv: Any) -> None:
    """If the vecenv records, even under a wrapper, put every step that it has seen on disk."""
    if flush := getattr(vecenv, "flush_recording", None):
        flush()


def _name_of_env(vecenv: Any) -> str:
    """Its Gymnasium id, or else its class. A script's module has no lasting name."""
    env = getattr(vecenv, "driver_env", vecenv)
    if vecenv.emulated:
        env = getattr(env, "env", env)
    env = getattr(env, "unwrapped", env)
    return getattr(getattr(env, "spec", None), "id", None) or type(env).__name__


def _prepare_folder(directory: StrPath, source: Source) -> Path:
    """Find out now, not at the first shard, whether the recording can go there."""
    folder = Path(directory).expanduser().absolute()
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"Cannot record to {directory}: it is a file. Give a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK | os.X_OK):
        raise UsageError(f"Cannot record to {directory}: it is read-only. Give another folder.")
    for path in shard_paths(folder):
        require_same_env(read_info(path).source, str(path), source, "this env")
    return folder


@contextmanager
def _ctrl_c_held() -> Iterator[None]:
    """Raise a Ctrl-C only after the block: in the middle of a write it would cost the open shard.

    A handler that someone else has set, as the trainer does, is left in charge.
    """
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    pressed = []
    signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if pressed:
        raise KeyboardInterrupt


class RecordingVecEnv:
    """Behaves as the vecenv it wraps. `close` writes the last shards."""

    def __init__(self, vecenv: Any, folder: Path, source: Source, method: Method) -> None:
        self._vecenv = vecenv
        self._folder = folder
        self._source = source
        self._method = method
        self._observation_space = build_space(vars(source), "observation_space")
        self._action_space = build_space(vars(source), "action_space")
        # Without zero-copy a batch is any set of workers, so only a worker's agents stay together.
        pooled = np.ndim(vecenv.agent_ids) == 2 and not getattr(vecenv, "zero_copy", False)
        self._agents_per_worker = vecenv.agent_ids.shape[1] if pooled else None
        self._blocks: dict[int, BlockRecorder] = {}
        self._awaiting_actions: list[tuple[BlockRecorder, slice]] = []

    def __getattr__(self, name: str) -> Any:
        if name == "_vecenv":  # Absent while a copy is being made.
            raise AttributeError(name)
        return getattr(self._vecenv, name)

    def async_reset(self, *args: Any, **kwargs: Any) -> None:
        self._finish_shards()
        self._vecenv.async_reset(*args, **kwargs)

    def recv(self) -> tuple[Any, ...]:
        batch = self._vecenv.recv()
        observations, rewards, terminals, truncations, _, agent_ids, masks = batch
        size = self._agents_per_worker or len(agent_ids)
        self._awaiting_actions = [
            (self._block(int(agent_ids[start]), size), slice(start, start + size))
            for start in range(0, len(agent_ids), size)
        ]
        arrays = (observations, rewards, terminals, truncations, masks)
        with _ctrl_c_held():
            for block, rows in self._awaiting_actions:
                block.observe(*(array[rows] for array in arrays))
        return batch

    def send(self, actions: np.ndarray) -> None:
        for block, rows in self._awaiting_actions:
            block.act(np.asarray(actions)[rows])
        self._vecenv.send(actions)
        self._awaiting_actions = []

    # The wrapped vecenv's own `reset` and `step` would go past the recorder.
    def reset(self, seed: int | None = 42) -> tuple[Any, ...]:
        self.async_reset(seed)
        observations, _, _, _, infos, _, _ = self.recv()
        return observations, infos

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        self.send(np.asarray(actions))
        return self.recv()[:5]

    def flush_recording(self) -> None:
        with _ctrl_c_held():
            for block in self._blocks.values():
                block.flush()
        self._write_ending()

    def close(self) -> None:
        try:
            self._finish_shards()
            self._write_ending()
        finally:
            self._blocks = {}
            self._vecenv.close()

    def _write_ending(self) -> None:
        if spans := [block.written for block in self._blocks.values() if block.written.steps]:
            write_ending(self._folder, self._source, spans)

    def _block(self, first_agent: int, size: int) -> BlockRecorder:
        if first_agent not in self._blocks:
            self._blocks[first_agent] = BlockRecorder(
                self._folder,
                self._source,
                self._observation_space,
                self._action_space,
                self._method,
                agents=range(first_agent, first_agent + size),
                total_agents=self._vecenv.num_agents,
            )
        return self._blocks[first_agent]

    def _finish_shards(self) -> None:
        self._awaiting_actions = []
        with ExitStack() as stack:  # One block's failure must not cost the others their steps.
            for block in self._blocks.values():
                stack.callback(block.finish)
