"""How rows are held, and the tuning that engines share with `auto`. No format depends on that."""

from enum import Enum, auto
from typing import NamedTuple

from puffer_ext.codec.compressors.stages import Stage
from puffer_ext.codec.narrowing.base import Narrowing
from puffer_ext.engines.stacks import FLAT, Stack

MOST_OVERHEAD = 1.05  # of dense storage
# The least of bytes * time ** TIME_WEIGHT wins, so twice the time has to save 40% of the memory.
TIME_WEIGHT = 0.75
# Narrower frames gain too little from zstd to pay for a call into it.
WIDE_FRAME = 1024


class Codec(Enum):
    DENSE = auto()
    DELTA = auto()  # chunks of delta records
    FRAMES = auto()  # each frame once, as it is
    PIXELS = auto()  # each frame once, as a pixel record
    SPRITES = auto()  # each frame once, as runs that are copied from an atlas of earlier frames


class Encoding(NamedTuple):
    """All that is done to a row: it is narrowed, split into frames, coded, and then staged."""

    codec: Codec
    stage: Stage | None = None
    stack: Stack = FLAT
    narrowing: Narrowing | None = None

    @property
    def is_dense(self) -> bool:
        return self.codec is Codec.DENSE

    def under(self, narrowing: Narrowing | None) -> "Encoding":
        return self._replace(narrowing=narrowing)

    def for_another_store(self) -> "Encoding":
        """A narrowing's table grows as rows are written, so no two stores may share one."""
        return self.under(self.narrowing and self.narrowing.copy())


DENSE, DELTA, FRAMES, PIXELS, SPRITES = map(Encoding, Codec)


def record_limit(width: int, staged: bool) -> int:
    """The largest delta record worth keeping: compressors do better on rows than on busy deltas."""
    return max(width // 3, 64) if staged else width
