"""Finding the episodes that a recording has from their first step to their last."""

from collections.abc import Iterable, Iterator

import numpy as np

from puffer_ext.files.shard import Shard
from puffer_ext.files.transitions import ShardRows, Transitions, concatenated
from puffer_ext.memory.slots import as_array

Begun = list[tuple[ShardRows, np.ndarray]]  # an episode's slots so far, shard by shard


def whole_episodes(shards: Iterable[Shard]) -> Iterator[Transitions]:
    """Of shards in the order of their steps. Only those with an unfinished episode are kept."""
    blocks: dict[tuple[int, ...], _Block] = {}
    for shard in shards:
        source = shard.source
        # A rank's runs follow each other, and what one has left open never ends.
        blocks = {
            key: own
            for key, own in blocks.items()
            if key[0] != source.rank or key[1] == source.started
        }
        key = source.rank, source.started, shard.span.first_agent, shard.span.agents
        yield from blocks.setdefault(key, _Block()).episodes_of(ShardRows(shard))


class _Block:
    """Agents that step together."""

    def __init__(self) -> None:
        self._next_step, self._latest = 0, b""
        self._begun: dict[int, Begun] = {}  # for each agent whose episode's start is known

    def episodes_of(self, rows: ShardRows) -> Iterator[Transitions]:
        shard, span, store = rows.shard, rows.shard.span, rows.shard.observations
        first, last = (
            store.read(as_array(store.batch(step))).tobytes() for step in (0, span.steps)
        )
        if span.first_step != self._next_step:  # a shard is missing
            self._begun = {}
        elif first != self._latest or not span.first_step:  # the envs were reset
            self._begun = {agent: [] for agent in range(span.agents)}
        self._next_step, self._latest = span.first_step + span.steps, last

        edges = (rows.slots % span.agents).searchsorted(np.arange(span.agents + 1, dtype=np.int64))
        for agent, ends in enumerate(shard.ends().T):
            slots = rows.slots[edges[agent] : edges[agent + 1]]
            stops = slots.searchsorted(np.flatnonzero(ends) * span.agents + agent, "right")
            for number, own in enumerate(np.split(slots, stops)):
                if (begun := self._begun.get(agent)) is not None and len(own):
                    begun.append((rows, own))
                if number < len(stops):
                    self._begun[agent] = []
                    if begun:
                        yield _episode(begun)


def _episode(begun: Begun) -> Transitions:
    episode = concatenated([rows.run(slots) for rows, slots in begun])
    return episode._replace(continues=np.append(np.diff(episode.steps) == 1, False))
