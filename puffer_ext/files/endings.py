"""How far a recorder had got at its last checkpoint or its close, so that a lost shard shows."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from puffer_ext.atomic import atomic_write
from puffer_ext.errors import DamagedDataError
from puffer_ext.files import checks, container
from puffer_ext.files.shard import Source, Span

KIND = "recording-end"
SUFFIX = ".end.safetensors"


class Ending(NamedTuple):
    """One recorder wrote these spans, each from a block of agents' first step on."""

    rank: int
    started: int
    spans: list[Span]


def write_ending(folder: Path, source: Source, spans: Iterable[Span]) -> None:
    blocks = np.array([(span.first_agent, span.agents, span.steps) for span in spans], np.int64)
    meta = {"rank": source.rank, "started": source.started}
    with atomic_write(folder / f"rank{source.rank:03}-{source.started}{SUFFIX}") as file:
        container.write(file, container.Contents(KIND, meta, {"blocks": blocks}), "Recording")


def read_ending(path: Path) -> Ending:
    with container.opened(path) as file:
        _, meta, arrays = container.read(file, KIND, "Reading")
        blocks = arrays.get("blocks", np.zeros(0))
        if blocks.dtype != np.int64 or blocks.shape[1:] != (3,):
            raise DamagedDataError("it has no table of blocks")
        spans = [Span(first, agents, 0, steps) for first, agents, steps in blocks.tolist()]
        return Ending(checks.integer(meta, "rank"), checks.integer(meta, "started"), spans)
