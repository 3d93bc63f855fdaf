"""The stores: a lock, the parts that hold the rows, and the one route by which rows get there."""

from puffer_ext.memory.limits import size_text
from puffer_ext.store.base import Store
from puffer_ext.store.host import HostStore
from puffer_ext.store.segments import SegmentStore
from puffer_ext.store.stats import Stats, sum_stats

__all__ = ["HostStore", "SegmentStore", "Stats", "Store", "size_text", "sum_stats"]
