"""NumPy array stand-ins that hold observations compressed."""

from puffer_ext.store.columns import FlatColumn, RingColumn, RingView
from puffer_ext.store.memory.region import size_text
from puffer_ext.store.ring.ring import FrameRing
from puffer_ext.store.segments.store import SegmentStore
from puffer_ext.store.stats import Stats, sum_stats

__all__ = [
    "FlatColumn",
    "FrameRing",
    "RingColumn",
    "RingView",
    "SegmentStore",
    "Stats",
    "size_text",
    "sum_stats",
]
