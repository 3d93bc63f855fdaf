"""What rows on loan cost, on MsPacman and on small rows. It uses only the public names, so that it
can also be run on another commit.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import puffer_ext
from benchmarks import datasets
from benchmarks.measure import Row, Size, Tables, interleaved, process_bytes, seconds, speedup

_KEPT, _HEAD, _CALLS = 10_000, 1000, 2000
_SMALL_BYTES = 420


def data_sets(size: Size) -> list[str]:
    return [] if size.quick else [datasets.play_name("MsPacman", size.transitions)]


def _works(array: Any, rows: np.ndarray) -> dict[str, tuple[int, Callable[[], object]]]:
    """Each one's number of calls, and the work."""
    random = np.random.default_rng(0)
    picks, batch = random.integers(len(rows), size=_CALLS).tolist(), random.integers(_HEAD, size=32)

    def index(steps: Any) -> None:
        for step in steps:
            array[step]

    def hold_the_last() -> None:
        for step in picks:
            row = array[step]
        del row

    def copy_to() -> None:
        for step in range(_CALLS):
            np.copyto(array[step], rows[step + 1 if step % 2 else step])
        array[:_CALLS] = rows[:_CALLS]

    return {
        "a[i], in order": (_CALLS, partial(index, range(_CALLS))),
        "a[i], at random": (_CALLS, partial(index, picks)),
        "row = a[i], at random": (_CALLS, hold_the_last),
        "a[:1000][batch]": (8, lambda: [array[:_HEAD][batch] for _ in range(8)]),
        "np.copyto(a[i], x)": (_CALLS, copy_to),
    }


def _times(name: str, rows: np.ndarray, rounds: int) -> list[Row]:
    ours = puffer_ext.zeros(len(rows), rows.shape[1:], rows.dtype)
    ours[:] = rows
    batch = np.random.default_rng(0).integers(len(rows), size=(_CALLS // 10, 32))
    table = []
    for label, (calls, work) in _works(ours, rows).items():
        times = interleaved({label: partial(seconds, work)}, rounds)[label]
        table.append({"rows": name, "work": label, "µs": 1e6 * float(np.median(times)) / calls})

    def sample(kept: int) -> float:
        held = [ours[step] for step in range(kept)]
        time = seconds(lambda: [ours[picks] for picks in batch])
        del held
        return time

    times = interleaved({"none": partial(sample, 0), "one": partial(sample, 1)}, rounds)
    time, beside = np.median(times["one"]) / len(batch), speedup(times["none"], times["one"])
    row = {"rows": name, "work": "a[batch] while a row is held", "µs": 1e6 * float(time)}
    return [*table, row | {"speed beside none held": beside}]


def _keeping(name: str, rows: np.ndarray) -> Row:
    """No garbage is collected and the heap is not trimmed, as a program would do neither."""
    ours, kept = puffer_ext.zeros(len(rows), rows.shape[1:], rows.dtype), list[np.ndarray]()
    for step, row in enumerate(rows):
        ours[step] = row
    before, tenth = process_bytes("RssAnon"), _KEPT // 10
    times = [
        seconds(lambda start=start: kept.extend(ours[step] for step in range(start, start + tenth)))
        for start in range(0, _KEPT, tenth)
    ]
    held = process_bytes("RssAnon") - before
    kept.clear()
    return {
        "rows": name,
        "first third, µs a row": 1e6 * float(np.median(times[:3])) / tenth,
        "last third, µs a row": 1e6 * float(np.median(times[-3:])) / tenth,
        "MB while kept": held / 1e6,
        "MB once dropped": (process_bytes("RssAnon") - before) / 1e6,
    }


def run(size: Size) -> Tables:
    if size.quick:
        return {}
    stacks = datasets.load_play(data_sets(size)[0]).stacks()[0]
    small = stacks[:, 0].reshape(len(stacks), -1)[:, 2000 : 2000 + _SMALL_BYTES].copy()
    both = {"MsPacman": stacks, f"{_SMALL_BYTES} bytes": small}
    return {
        "Keeping 10,000 rows": [_keeping(name, rows) for name, rows in both.items()],
        "Rows on loan": [row for name in both for row in _times(name, both[name], size.rounds)],
    }
