"""Noticing that time runs along the axis which an array takes for its envs."""

from puffer_ext.memory.slots import Slots
from puffer_ext.store import Store

_FIRST_CHECK = 32  # envs in turn. The later checks come at twice as many each time.
_LEAST_RATIO = 2


class Stepping:
    """Such writes go to several steps of one env, then to those of the next env, and so on.

    Whole episodes that are written env by env do the same, so only a poor ratio makes it a mistake.
    """

    def __init__(self, store: Store) -> None:
        self._store, self._step_slots = store, store.columns * store.envs
        self._env = self._step = -1  # where the writes to the latest env began
        self._has_moved = False  # whether they have reached another step
        self._turns = self._rows = 0
        self._next_check = _FIRST_CHECK

    def note(self, slots: Slots) -> None:
        """Call this after each write."""
        envs = self._store.envs
        if isinstance(slots, range):
            first = last = slots.start
            count = len(slots)
            is_one_env = count == 1
        else:
            count = slots.size
            first, last = (slots.item(0), slots.item(-1)) if count else (0, 1)
            is_one_env = first % envs == last % envs and not ((slots - first) % envs).any()
        self._rows += count
        if not is_one_env:
            self._has_moved = False
            return
        if first % envs != self._env:
            self._turn_to(first)
        self._has_moved |= last // self._step_slots != self._step or self._store.steps == 1
        if self._turns >= self._next_check:
            self._check()

    def _turn_to(self, slot: int) -> None:
        env = slot % self._store.envs
        is_next = self._has_moved and env == (self._env + 1) % self._store.envs
        self._turns = self._turns + 1 if is_next else 0
        self._env, self._step, self._has_moved = env, slot // self._step_slots, False

    def _check(self) -> None:
        store, self._next_check = self._store, 2 * self._next_check
        # The ratio in `stats` would count the envs that have not been written yet.
        written = min(self._rows, store.grid.slots) * store.row_type.size
        if written < _LEAST_RATIO * store.stats()["held_bytes"]:
            store.notices.stepping_along_envs(store.steps, store.envs)
