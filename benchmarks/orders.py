"""`zeros` when it is written one env at a time, and at random rows."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import puffer_ext
from benchmarks.kinds import Played, is_captured, missing_row
from benchmarks.measure import (
    Row,
    Size,
    Tables,
    interleaved,
    process_bytes,
    resident_bytes,
    seconds,
)

_ENVS, _LAPS = 4, 8
_SCATTERED_BYTES = 128


def data_sets(size: Size) -> list[str]:
    return []  # `make bench-data` captures them


def _small_steps(name: str, rounds: int) -> list[Row]:
    """In microseconds, as NumPy's `a[t]` is a view that copies nothing."""
    states = Played.load(name).obs.astype(np.float32)
    by_step = np.ascontiguousarray(states.reshape(_ENVS, -1, states.shape[1]).swapaxes(0, 1))
    steps = list(by_step)
    cells = [(place, by_step[place]) for place in np.ndindex(by_step.shape[:2])]

    def timed(array: Any) -> dict[str, float]:
        writes = {"a[t] = x": list(enumerate(steps)), "a[t, e] = x": cells}
        times = {
            key: seconds(partial(_assign, array, pairs)) / len(pairs)
            for key, pairs in writes.items()
        }
        return times | {"a[t]": seconds(lambda: list(array)) / len(steps)}

    arrays = {
        "dense": np.zeros_like(by_step),
        "puffer-ext": puffer_ext.zeros(by_step.shape[:2], states.shape[1:], np.float32),
    }
    turns = interleaved({key: partial(timed, array) for key, array in arrays.items()}, rounds)
    return [
        {
            "data": name,
            "storage": key,
            **{f"{work}, µs": 1e6 * np.median([turn[work] for turn in own]) for work in own[0]},
        }
        for key, own in turns.items()
    ]


def _assign(array: Any, pairs: list[tuple[Any, np.ndarray]]) -> None:
    for index, value in pairs:
        array[index] = value


def _rewritten(name: str) -> Row:
    """A lap in order, and then laps of random rows, of which nine in ten fall in one tenth."""
    data, random = np.ascontiguousarray(Played.load(name).obs), np.random.default_rng(0)
    count = len(data)
    rows = random.integers(count, size=_LAPS * count)
    rows = np.append(np.arange(count), np.where(random.random(len(rows)) < 0.9, rows // 10, rows))
    writes = [(row, data[number % count]) for number, row in enumerate(rows.tolist())]
    live = sorted({row: number for number, (row, _) in enumerate(writes)}.values())

    array, fresh = (puffer_ext.zeros(count, data.shape[1:], data.dtype) for _ in range(2))
    time = seconds(partial(_assign, array, writes))
    _assign(fresh, [writes[number] for number in live])
    if array[np.arange(count)].tobytes() != fresh[np.arange(count)].tobytes():
        raise AssertionError("the rewrites changed the observations")
    stats = array.stats()
    return {
        "data": name,
        "held, of dense": stats["held_bytes"] / data.nbytes,
        "peak, of dense": stats["peak_bytes"] / data.nbytes,
        "held, of a fresh array": stats["held_bytes"] / fresh.stats()["held_bytes"],
        "µs a write": 1e6 * time / len(writes),
    }


def _scattered(count: int) -> Row:
    """A lap in order, and then as many rewrites at random rows, a batch at a time."""
    random = np.random.default_rng(0)
    array, batch = (
        puffer_ext.zeros(count, _SCATTERED_BYTES, np.uint8),
        np.zeros((256, _SCATTERED_BYTES), np.uint8),
    )

    def write(rows: Any) -> float:
        batch[:, :2] = random.integers(256, size=(len(batch), 2))
        return seconds(partial(array.__setitem__, rows, batch))

    warm = puffer_ext.zeros(20_000, _SCATTERED_BYTES, np.uint8)  # loads the kernels
    for _ in range(400):
        batch[:, :2] = random.integers(256, size=(len(batch), 2))
        warm[random.integers(len(warm), size=len(batch))] = batch
    before = resident_bytes()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    start = process_bytes("VmHWM")
    for first in range(0, count - len(batch) + 1, len(batch)):
        write(slice(first, first + len(batch)))
    times = [write(random.integers(count, size=len(batch))) for _ in range(count // len(batch))]
    stats = array.stats()
    return {
        "rows": count,
        "held, MB": stats["held_bytes"] / 1e6,
        "peak_bytes, MB": stats["peak_bytes"] / 1e6,
        "process at the end, MB": (resident_bytes() - before) / 1e6,
        "process's peak, MB": (process_bytes("VmHWM") - start) / 1e6,
        "µs a row": 1e6 * sum(times) / count,
        "slowest write, ms": 1e3 * max(times),
    }


def run(size: Size) -> Tables:
    if size.quick:
        return {}
    return {
        "Steps of 4 envs and 420 bytes": (
            _small_steps("ant", size.rounds) if is_captured("ant") else [missing_row("ant")]
        ),
        "Scattered rewrites": [_scattered(count) for count in (1_000_000, 10_000_000)],
        "Skewed rewrites": [
            _rewritten(name) if is_captured(name) else missing_row(name)
            for name in ("ant", "humanoid", "minigrid", "car-racing")
        ],
    }
