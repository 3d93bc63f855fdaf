"""The slots that a store has made room for, and the small rows that wait there."""

from typing import Any

import numpy as np

from puffer_ext.engines.rows import RowType

# Up to here, copying a write costs less than a call into an engine.
_SMALL_BYTES = 4096
# At most a hundredth of the dense size waits, but within these.
_LEAST_WAITING_BYTES, _MOST_WAITING_BYTES = 1 << 13, 1 << 16


class Backlog:
    """There is room from slot `start` to `stop`, and the slots before `next` have been written.

    While it has `rows`, those writes wait there to be stored in one call. The store does that
    before anything else, so nobody can tell that they waited.
    """

    __slots__ = "_most", "_row", "next", "rows", "start", "stop"

    def __init__(self, row: RowType, slots: int) -> None:
        most = min(max(slots * row.size // 100, _LEAST_WAITING_BYTES), _MOST_WAITING_BYTES)
        self._row, self._most = row, most // max(1, row.size)
        self.rows: np.ndarray | None = None
        self.start = self.next = self.stop = 0

    def widened(self, slots: range, most: int) -> range:
        """Those slots, and if such writes are worth gathering, further ones up to `most` in all."""
        count = min(self._most, most) // max(1, len(slots))
        if count < 2 or not 0 < len(slots) * self._row.size <= _SMALL_BYTES:
            return slots
        return range(slots.start, slots.start + count * len(slots))

    def open(self, slots: range, waits: bool) -> None:
        self.start = self.next = slots.start
        if waits:
            self.rows = np.empty((len(slots), *self._row.shape), self._row.dtype)
        self.stop = slots.stop

    def add(self, slots: range, values: tuple[Any, ...]) -> None:
        rows: Any = self.rows
        at, stop = slots.start - self.start, slots.stop - self.start
        if len(values) == 1:
            rows[at:stop] = values[0]
        else:
            middle = at + stop >> 1
            rows[at:middle], rows[middle:stop] = values
        self.next = slots.stop

    def close(self) -> None:
        self.stop, self.rows = 0, None
