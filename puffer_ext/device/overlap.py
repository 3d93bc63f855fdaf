"""Encoding a step on another thread while the policy runs on it."""

import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np

from puffer_ext.device.uploads import on_host
from puffer_ext.store import SegmentStore


@cache
def _encoder(pid: int) -> ThreadPoolExecutor:
    """Keyed by process, as a forked child inherits the pool but not its thread."""
    return ThreadPoolExecutor(1, thread_name_prefix="puffer-ext-encode")


def _memory_of(array: np.ndarray) -> tuple[Any, ...]:
    return array.__array_interface__["data"][0], array.shape, array.dtype


class EarlyWriter:
    """Makes each of PuffeRL's writes before it is asked for, and checks it when it is.

    PuffeRL names a step's place only after the forward pass, from counters on the device. These
    are copies of its `ep_indices`, `ep_lengths` and `free_idx`.
    """

    def __init__(self, store: SegmentStore, agents: int) -> None:
        self._store, self._agents = store, agents
        self._running: Future[None] | None = None
        self.rewind()

    def rewind(self) -> None:
        """Begin a rollout."""
        self._rows = np.arange(self._agents, dtype=np.int64)
        self._steps = np.zeros(self._agents, np.int64)
        self._free_row = self._agents
        self._unclaimed: tuple[range, np.ndarray] | None = None

    def start(self, step: Any, agent_ids: Sequence[int]) -> None:
        observations = on_host(step)
        self.wait()
        place = self._advance(int(agent_ids[0]), int(agent_ids[-1]) + 1)
        self._unclaimed = place, observations
        self._running = _encoder(os.getpid()).submit(self._store.write, place, observations)

    def wait(self) -> None:
        """Return once the observations have been read, raising what the write raised."""
        if self._running:
            try:
                self._running.result()
            finally:
                if self._running.done():  # not so after Ctrl-C
                    self._running = None

    def claim(self, slots: range, value: Any) -> bool:
        """Whether this write was started already. If another one was, that is an error."""
        if self._unclaimed is None:
            return False
        (place, observations), self._unclaimed = self._unclaimed, None
        if slots != place:
            raise RuntimeError(
                f"A step was stored at {self._named(place)} ahead of time, but is written to "
                f"{self._named(slots)}. Call clear() before each rollout, and prefetch() only for "
                "PuffeRL's own writes."
            )
        if _memory_of(np.asarray(on_host(value))) != _memory_of(observations):
            raise RuntimeError(
                f"The observations written to {self._named(slots)} are not the array that was "
                "prefetched. Write that array itself, or leave out prefetch()."
            )
        return True

    def _named(self, slots: range) -> str:
        step, first = divmod(slots.start, self._store.envs)
        return f"[{first}:{first + len(slots)}, {step}]"

    def _advance(self, first: int, stop: int) -> range:
        step = self._steps.item(first)
        slots = self._store.batch(step)[self._rows.item(first) : self._rows.item(stop - 1) + 1]
        self._steps[first:stop] += 1
        if step + 1 >= self._store.steps:
            self._rows[first:stop] = self._free_row + np.arange(stop - first, dtype=np.int64)
            self._steps[first:stop] = 0
            self._free_row += stop - first
        return slots
