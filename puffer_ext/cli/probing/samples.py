"""Real observations, laid out as a trainer would store them, and what a method makes of them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from time import perf_counter
from typing import TypedDict

import numpy as np

from puffer_ext.arrays.ndarray import column_of
from puffer_ext.codec import Method
from puffer_ext.store import HostStore, SegmentStore

# Capturing ends at whichever of these comes first.
MOST_BYTES = 128_000_000
MOST_SECONDS = 4.0

_REPEATS = 3
_REPLAY_BATCH = 256


class Result(TypedDict):
    method: str
    ratio: float
    writes_per_second: float
    reads_per_second: float
    exact: bool
    predicted_bytes: int


@dataclass
class Rollout:
    """What PuffeRL holds: written a step at a time, read in whole segments."""

    observations: np.ndarray  # (horizon, segments, *obs)
    size: int  # the steps in the configured batch
    kind = "rollout"

    @property
    def count(self) -> int:
        return self.observations.shape[0] * self.observations.shape[1]

    @property
    def dense_bytes(self) -> int:
        return self.observations.nbytes // self.count * self.size

    def describe(self) -> str:
        return f"a batch of {self.size:,} steps at horizon {len(self.observations)}"

    def measure(self, method: Method) -> Result:
        data = self.observations
        horizon, segments, *shape = data.shape
        store = SegmentStore(segments, horizon, shape, data.dtype, method)
        order = np.random.default_rng(0).permutation(segments)

        def write() -> None:
            store.clear()
            for step in range(horizon):
                store.write(store.batch(step), data[step])

        write_seconds = _fastest(write)
        held = store.stats()["held_bytes"]
        return Result(
            method=str(method),
            ratio=data.nbytes / held,
            writes_per_second=self.count / write_seconds,
            reads_per_second=self.count / _fastest(lambda: store.read_segments(order)),
            exact=_same(store.read_segments(order), data.swapaxes(0, 1)[order]),
            predicted_bytes=held * self.size // self.count,
        )


@dataclass
class Replay:
    """What an SB3 replay buffer holds: written a transition at a time, read at random."""

    parts: list[tuple[np.ndarray, np.ndarray]]  # by key: obs and next_obs, (rows, envs, *obs)
    size: int  # the transitions in the full buffer
    kind = "replay"

    @property
    def count(self) -> int:
        rows, envs = self.parts[0][0].shape[:2]
        return rows * envs

    @property
    def dense_bytes(self) -> int:
        return self._raw_bytes // self.count * self.size

    @property
    def _raw_bytes(self) -> int:
        return sum(obs.nbytes + next_obs.nbytes for obs, next_obs in self.parts)

    def describe(self) -> str:
        return f"a replay buffer of {self.size:,} transitions"

    def measure(self, method: Method) -> Result:
        rows, envs = self.parts[0][0].shape[:2]
        order = np.divmod(np.random.default_rng(0).permutation(self.count), envs)
        batches = [
            (order[0][at : at + _REPLAY_BATCH], order[1][at : at + _REPLAY_BATCH])
            for at in range(0, self.count, _REPLAY_BATCH)
        ]
        stores: list[HostStore] = []
        held: list[int] = []  # when half full, and when full
        halves: list[float] = []  # the seconds of each half of each run

        def columns() -> Iterable[tuple]:
            for store, pair in zip(stores, self.parts, strict=True):
                yield from ((column_of(store, index), data) for index, data in enumerate(pair))

        def write() -> None:
            capacity = max(rows, self.size // envs)  # `auto` weighs its choices by this.
            stores[:] = [
                HostStore(capacity, envs, obs.shape[2:], obs.dtype, method, columns=2)
                for obs, _ in self.parts
            ]
            held.clear()
            for half in (range(rows // 2), range(rows // 2, rows)):
                began = perf_counter()
                for row in half:
                    for store, (obs, next_obs) in zip(stores, self.parts, strict=True):
                        store.write(store.step(row), obs[row], next_obs[row])
                held.append(sum(store.stats()["held_bytes"] for store in stores))
                halves.append(perf_counter() - began)

        def read() -> None:
            for column, _ in columns():
                for batch in batches:
                    column[batch]

        for _ in range(_REPEATS):
            write()
        # Reference frames, open chunks and `auto`'s first trials cost the same at any size, so
        # only the second half counts.
        later = self.count - rows // 2 * envs
        growth = (held[1] - held[0]) / later
        predicted = held[1] * self.size / self.count
        if self.size > self.count and growth > 0:
            predicted = held[1] + growth * (self.size - self.count)
        return Result(
            method=str(method),
            ratio=self.dense_bytes / predicted,
            writes_per_second=later / min(halves[1::2]),
            reads_per_second=self.count / _fastest(read),
            exact=all(_same(column[at], data[at]) for column, data in columns() for at in batches),
            predicted_bytes=round(predicted),
        )


Sample = Rollout | Replay


def _fastest(work: Callable[[], object]) -> float:
    """The least time of a few runs. The first one compiles, and lets `auto` see the data."""
    times = []
    for _ in range(_REPEATS):
        began = perf_counter()
        work()
        times.append(perf_counter() - began)
    return min(times[1:])


def _same(got: np.ndarray, expected: np.ndarray) -> bool:
    alike = (got.shape, got.dtype) == (expected.shape, expected.dtype)
    return alike and got.tobytes() == expected.tobytes()
