"""The frames that were stored lately, by hash. A match is only a hint, which the writer checks.

Each hash has one bucket, and the newest frame takes it. Older frames than `window` bytes are not
offered, or a few of them would keep extents alive that are otherwise free.
"""

import numpy as np

from puffer_ext.codec.delta.records import Bytes
from puffer_ext.codec.runtime import simd
from puffer_ext.codec.runtime.jit import inline
from puffer_ext.engines.frames import tables as t
from puffer_ext.engines.frames.tables import Tables

HASH, ENTRY, STAMP = range(3)
COLUMNS = 3
LEAST_BUCKETS, MOST_BUCKETS = 1 << 7, 1 << 16

_LOW = (1 << 32) - 1
_POSITIVE = (1 << 31) - 1
_ODD = 0x1E3779B97F4A7C15
_STAMP_SHIFT = 6


@inline
def frame_hash(data: Bytes, at: int, width: int) -> int:
    total, salt = simd.load_word(data, at + width - 8), _ODD
    for word in range(width >> 3):
        value = simd.load_word(data, at + 8 * word)
        salted = value ^ salt
        total += (salted & _LOW) * (salted >> 32 & _LOW) + value
        salt += _ODD
    total = (total ^ total >> 32) * _ODD
    return total >> 33 & _POSITIVE


@inline
def candidate(tables: Tables, seen: np.ndarray, window: int, digest: int) -> int:
    """It may have been freed since."""
    counters = tables.counters
    bucket = digest & counters[t.BUCKETS] - 1
    entry = seen[bucket, ENTRY]
    age = (counters[t.WRITTEN] >> _STAMP_SHIFT) - seen[bucket, STAMP] & _POSITIVE
    is_recent = seen[bucket, HASH] == digest and age << _STAMP_SHIFT <= window
    return entry if is_recent else 0


@inline
def remember(tables: Tables, seen: np.ndarray, digest: int, entry: int) -> None:
    """The table doubles, as far as `seen` has room, for as long as it finds frames."""
    counters = tables.counters
    buckets = counters[t.BUCKETS]
    bucket = digest & buckets - 1
    seen[bucket, HASH], seen[bucket, ENTRY] = digest, entry
    seen[bucket, STAMP] = counters[t.WRITTEN] >> _STAMP_SHIFT & _POSITIVE
    counters[t.INSERTS] += 1
    if 4 * counters[t.INSERTS] < buckets:
        return
    if 8 * counters[t.HITS] >= counters[t.INSERTS] and 2 * buckets <= len(seen):
        for bucket in range(buckets):
            for column in range(COLUMNS):
                seen[buckets + bucket, column] = seen[bucket, column]
        counters[t.BUCKETS] = 2 * buckets
    counters[t.INSERTS] = counters[t.HITS] = 0
