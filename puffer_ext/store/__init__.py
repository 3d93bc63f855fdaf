"""Compressed observations, and the NumPy arrays that stand for them."""

from puffer_ext.store.array.ndarray import StoredArray
from puffer_ext.store.memory.limits import size_text
from puffer_ext.store.ring.base import Ring
from puffer_ext.store.ring.ring import FrameRing
from puffer_ext.store.segments.store import SegmentStore
from puffer_ext.store.stats import Stats, sum_stats

__all__ = ["FrameRing", "Ring", "SegmentStore", "Stats", "StoredArray", "size_text", "sum_stats"]
