"""The rows that a store shows its chooser: up to (batches, envs, size) bytes, the oldest first.

The envs lie evenly apart, and are other ones at another `turn`.
"""

import numpy as np

from puffer_ext.engines.pieces import BLOCK_ROWS
from puffer_ext.memory.slots import last_of_each
from puffer_ext.store.journal import Journal, Runs
from puffer_ext.store.parts import Parts

_TURN_STRIDE = 7919  # a prime, so that each turn starts somewhere else
_ROWS_FROM_ANYWHERE = 12


def latest(parts: Parts, journal: Journal, turn: int, batches: int, envs: int) -> np.ndarray:
    """The rows that were written last."""
    grid, length = parts.grid, journal.open_run[1]
    in_run = min(batches, length // grid.envs)
    if in_run == batches or length == journal.length >= grid.envs:
        last = journal.next - grid.envs + _evenly_spaced(envs, grid.envs, turn)
        back = np.arange(1 - in_run, 1, dtype=np.int64) * grid.envs
        return _read(parts, np.add.outer(back, last) % grid.slots)
    runs = journal.latest(_window(parts, batches))
    return _read(parts, _before(parts, runs, len(runs), turn, batches, envs))


def before_step(parts: Parts, step: range, turn: int, batches: int, envs: int) -> np.ndarray:
    """The steps of a rollout up to the one that has those slots, from some of its segments."""
    total = parts.grid.envs
    if not step:
        return np.empty((0, 1, parts.current.size), np.uint8)
    back = np.arange(1 - min(batches, step.start // total + 1), 1, dtype=np.int64) * total
    return _read(parts, np.add.outer(back, step.start + _evenly_spaced(envs, len(step), turn)))


def of_all_ages(parts: Parts, runs: Runs, turn: int, batches: int, envs: int) -> np.ndarray:
    """Rows from all along the journal, in the order in which `Mover._recode` would code them."""
    stops = (len(runs) * (2 * n + 1) // (2 * envs) + batches * parts.grid.envs for n in range(envs))
    series = [
        _before(parts, runs, min(stop, len(runs)), turn + n, batches, 1)
        for n, stop in enumerate(stops)
    ]
    least = min(map(len, series))
    return _read(parts, np.hstack([slots[len(slots) - least :] for slots in series]))


def neighbours(parts: Parts, turn: int, batches: int, envs: int) -> np.ndarray:
    """Rows in the order of their slots, as `Mover._sweep` would code them, with no blank ones."""
    step = parts.grid.envs
    batches = max(1, min(batches, parts.filled // step))
    starts = _evenly_spaced(envs, parts.filled - (batches - 1) * step, turn * _TURN_STRIDE)
    sample = _read(parts, np.add.outer(np.arange(batches, dtype=np.int64) * step, starts))
    series = [rows[rows.any(axis=1)] for rows in sample.swapaxes(0, 1)]
    least = max(map(len, series)) // 2
    return np.stack([rows[:least] for rows in series if len(rows) >= least], axis=1)


def anywhere(parts: Parts, turn: int) -> np.ndarray:
    """A few rows from all over the store, as (count, size) bytes that are not narrowed."""
    return parts.read(_evenly_spaced(_ROWS_FROM_ANYWHERE, parts.filled, turn * _TURN_STRIDE))


def _window(parts: Parts, batches: int) -> int:
    return min(2 * batches * parts.grid.envs, BLOCK_ROWS)


def _before(parts: Parts, runs: Runs, stop: int, turn: int, batches: int, envs: int) -> np.ndarray:
    """The slots of the envs that were written the most just before that place in the runs."""
    slots = last_of_each(runs.slots(max(0, stop - _window(parts, batches)), stop))
    if not len(slots):
        return np.empty((0, 1), np.int64)
    owners = slots % parts.grid.envs
    known, counts = np.unique(owners, return_counts=True)
    batches = min(batches, int(counts.max()))
    known = known[counts >= batches]
    picked = known[_evenly_spaced(envs, len(known), turn)]
    return np.column_stack([slots[owners == env][-batches:] for env in picked])


def _evenly_spaced(count: int, among: int, turn: int) -> np.ndarray:
    count = min(count, among)
    return (turn % among + np.arange(count, dtype=np.int64) * among // count) % among


def _read(parts: Parts, slots: np.ndarray) -> np.ndarray:
    by_env = parts.read_as_current(slots.T.ravel()).reshape(*slots.T.shape, parts.current.size)
    return np.ascontiguousarray(by_env.swapaxes(0, 1))
