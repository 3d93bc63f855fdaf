"""Any rows of a recording, from shards that stay compressed in memory once they have been read."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np

from puffer_ext.codec import Method
from puffer_ext.engines.pieces import blocks, rows_a_piece
from puffer_ext.files.shard import Shard, ShardInfo
from puffer_ext.files.transitions import ShardRows, Transitions
from puffer_ext.store import HostStore, Store

_OBSERVATIONS = "observations", "next_observations"
_PLACES = "ranks", "agents", "steps"
# A store in a folder keeps a few files open, so more shards than this are coded into one store.
_MOST_STORES_IN_A_FOLDER = 32


class Shuffled:
    """All but the observations lie in arrays for the whole recording, so that a batch costs one
    read for each of its shards, and little else.
    """

    def __init__(
        self,
        infos: Sequence[ShardInfo],
        read: Callable[[Path | None, int], Shard],
        folder: Path | None,
    ) -> None:
        """`read` takes the folder for a shard's observations, and the shard's number."""
        self._read, self._folder = read, folder
        self._starts = np.cumsum([0, *(info.transitions for info in infos)], dtype=np.int64)
        self._stores: dict[int, Store] = {}
        self._shares_a_store = bool(folder) and len(infos) > _MOST_STORES_IN_A_FOLDER
        self._all_rows = sum((info.span.steps + 1) * info.span.agents for info in infos)
        self._rows_taken, self._loading = 0, Lock()
        self._shared: dict[Method, Store] = {}
        # Each shard's rank, first agent, first step and agents. And then where it lies in its
        # store: its first slot, and the slots from one step to the next and one agent to the next.
        self._origins = np.zeros((len(infos), 7), np.int64)
        self._slots = np.empty(self._starts[-1], np.uint32)
        self._fields: dict[str, np.ndarray] = {}

    def take(self, indices: np.ndarray) -> Transitions:
        """For flat int64 indices that are in range."""
        owners = self._starts.searchsorted(indices, "right") - 1
        counts = np.bincount(owners).tolist() if len(indices) else [1]
        numbers = [number for number, count in enumerate(counts) if count]
        with self._loading if self._shares_a_store else nullcontext():
            stores = [self._stores.get(number) or self._load(number) for number in numbers]
        ranks, first_agents, first_steps, widths, first, a_step, an_agent = self._origins[owners].T
        steps, agents = np.divmod(self._slots[indices].astype(np.int64), widths)
        slots = first + steps * a_step + agents * an_agent
        pairs = np.array([slots, slots + a_step])
        if all(store is stores[0] for store in stores):
            both = stores[0].read(pairs, paired=True)
        else:
            both = np.empty((2, len(slots), *stores[0].shape), stores[0].dtype)
            order, at = owners.argsort(), 0
            for number, store in zip(numbers, stores, strict=True):
                places, at = order[at : at + counts[number]], at + counts[number]
                both[:, places] = store.read(pairs.take(places, 1), paired=True)
        fields: dict[str, Any] = {name: own.take(indices, 0) for name, own in self._fields.items()}
        fields |= zip(
            _PLACES, (ranks.copy(), agents + first_agents, steps + first_steps), strict=True
        )
        return Transitions(**fields, **dict(zip(_OBSERVATIONS, both, strict=True)))

    def _load(self, number: int) -> Store:
        shard = self._read(None if self._shares_a_store else self._folder, number)
        rows = ShardRows(shard)
        place, span = slice(*self._starts[number : number + 2]), shard.span
        for name, values in rows.fields(rows.slots).items():
            if name not in _PLACES:
                every = np.empty((len(self._slots), *values.shape[1:]), values.dtype)
                self._fields.setdefault(name, every)[place] = values
        self._slots[place] = rows.slots
        store: Store = shard.observations
        layout = 0, span.agents, 1
        if self._shares_a_store:
            store, first = self._add_to_shared(shard)
            layout = first, 1, span.steps + 1
        self._origins[number] = (
            shard.source.rank,
            span.first_agent,
            span.first_step,
            span.agents,
            *layout,
        )
        return self._stores.setdefault(number, store)

    def _add_to_shared(self, shard: Shard) -> tuple[Store, int]:
        """Append its observations agent by agent. Return the store and their first slot."""
        own, steps, agents = shard.observations, shard.span.steps + 1, shard.span.agents
        if own.method not in self._shared:
            sizes = self._all_rows, 1, own.shape, own.dtype
            self._shared[own.method] = HostStore(*sizes, own.method, folder=self._folder)
        store, first = self._shared[own.method], self._rows_taken
        slots = np.arange(steps * agents, dtype=np.int64).reshape(steps, agents).T.ravel()
        for block in blocks(len(slots), rows_a_piece(own.row_type.size)):
            store.write_steps(first + block.start, own.read(slots[block])[:, None])
        self._rows_taken += len(slots)
        return store, first
