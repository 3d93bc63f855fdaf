"""Which engine serves an encoding, and which one a stored layout names."""

from pathlib import Path

from puffer_ext.engines.base import Engine, Grid
from puffer_ext.engines.chunks.engine import ChunksEngine
from puffer_ext.engines.constant import ConstantEngine
from puffer_ext.engines.dense import DenseEngine
from puffer_ext.engines.encoding import Codec, Encoding
from puffer_ext.engines.frames.engine import FramesEngine
from puffer_ext.engines.rows import RowType
from puffer_ext.engines.segments.dense import DenseSegmentsEngine
from puffer_ext.engines.segments.engine import SegmentsEngine

LAYOUTS: dict[str, type[Engine]] = {
    "dense": DenseEngine,
    "chunks": ChunksEngine,
    "frames": FramesEngine,
    "constant": ConstantEngine,
}
# For rows that are sampled, and for rows that are read by env.
_ENGINES: dict[Codec, tuple[type[Engine], type[Engine]]] = {
    Codec.DENSE: (DenseEngine, DenseSegmentsEngine),
    Codec.DELTA: (ChunksEngine, SegmentsEngine),
    Codec.FRAMES: (FramesEngine, FramesEngine),
    Codec.PIXELS: (FramesEngine, FramesEngine),
}


def new_engine(grid: Grid, row: RowType, encoding: Encoding, folder: Path | None = None) -> Engine:
    """`row` is as the store is given it, before any narrowing."""
    sampled, by_env = _ENGINES[encoding.codec]
    return (by_env if grid.by_env else sampled)(
        grid, row.under(encoding.narrowing), encoding, folder
    )
