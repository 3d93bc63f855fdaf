"""Any rows of a recording, from shards that stay compressed in memory once they have been read."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from puffer_ext.files.shard import Shard
from puffer_ext.files.transitions import ShardRows, Transitions
from puffer_ext.store import Store

_OBSERVATIONS = "observations", "next_observations"
_PLACES = "ranks", "agents", "steps"


class Shuffled:
    """All but the observations lie in arrays for the whole recording, so that a batch costs one
    read for each of its shards, and little else.
    """

    def __init__(self, counts: Sequence[int], read: Callable[[int], Shard]) -> None:
        """`counts` are each shard's true transitions, and `read` takes a shard's number."""
        self._read, self._starts = read, np.cumsum([0, *counts], dtype=np.int64)
        self._stores: dict[int, Store] = {}
        self._origins = np.zeros(
            (len(counts), 4), np.int64
        )  # rank, first agent, first step, agents
        self._slots = np.empty(self._starts[-1], np.uint32)
        self._fields: dict[str, np.ndarray] = {}

    def take(self, indices: np.ndarray) -> Transitions:
        """For flat int64 indices that are in range."""
        owners = self._starts.searchsorted(indices, "right") - 1
        counts = np.bincount(owners).tolist() if len(indices) else [1]
        numbers = [number for number, count in enumerate(counts) if count]
        stores = [self._stores.get(number) or self._load(number) for number in numbers]
        slots = self._slots[indices].astype(np.int64)
        ranks, first_agents, first_steps, widths = self._origins[owners].T
        pairs = np.array([slots, slots + widths])
        if len(stores) == 1:
            both = stores[0].read(pairs, paired=True)
        else:
            both = np.empty((2, len(slots), *stores[0].shape), stores[0].dtype)
            order, at = owners.argsort(), 0
            for number, store in zip(numbers, stores, strict=True):
                places, at = order[at : at + counts[number]], at + counts[number]
                both[:, places] = store.read(pairs.take(places, 1), paired=True)
        steps, agents = np.divmod(slots, widths)
        fields: dict[str, Any] = {name: own.take(indices, 0) for name, own in self._fields.items()}
        fields |= zip(
            _PLACES, (ranks.copy(), agents + first_agents, steps + first_steps), strict=True
        )
        return Transitions(**fields, **dict(zip(_OBSERVATIONS, both, strict=True)))

    def _load(self, number: int) -> Store:
        rows = ShardRows(shard := self._read(number))
        place, span = slice(*self._starts[number : number + 2]), shard.span
        for name, values in rows.fields(rows.slots).items():
            if name not in _PLACES:
                every = np.empty((len(self._slots), *values.shape[1:]), values.dtype)
                self._fields.setdefault(name, every)[place] = values
        self._slots[place] = rows.slots
        self._origins[number] = shard.source.rank, span.first_agent, span.first_step, span.agents
        return self._stores.setdefault(number, shard.observations)
