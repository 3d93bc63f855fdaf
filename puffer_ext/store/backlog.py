"""The slots that a store has made room for, and the small rows that wait there."""

import numpy as np

from puffer_ext.engines.rows import RowType

# Up to here, copying a write costs less than a call into an engine.
_SMALL_BYTES = 1 << 13
# The rows that wait may take a hundredth of the dense size, kept within these two sizes, but never
# more than an eighth of it.
_LEAST_WAITING_BYTES, _MOST_WAITING_BYTES = 1 << 15, 1 << 17
_FEW_WRITES = 4  # room is reserved for so many small writes, where they cannot be buffered


class Backlog:
    """There is room from slot `start` to `stop`, and the slots before `next` have been written.

    While it has `rows`, those writes wait there to be stored in one call. If it has `unpaired` too,
    the rows are bytes for those slots of one column, and wait for the other column's. The store
    flushes them before any read or other write, so nobody can tell that they waited.
    """

    __slots__ = "_most_waiting", "_row", "next", "rows", "start", "stop", "unpaired"

    def __init__(self, row: RowType, slots: int) -> None:
        most = min(max(slots * row.size // 100, _LEAST_WAITING_BYTES), _MOST_WAITING_BYTES)
        self._row, self._most_waiting = row, min(most, slots * row.size // 8)
        self.rows: np.ndarray | None = None
        self.unpaired: np.ndarray | None = None
        self.start = self.next = self.stop = 0

    def room_for(self, slots: range, most: int, credit: int, may_wait: bool) -> tuple[range, bool]:
        """The slots for this write and more like it, at most `most`, and whether their rows wait.

        The room for large writes also stays within `credit` bytes.
        """
        count, size = len(slots), max(1, len(slots) * self._row.size)
        writes, is_small = credit // size, size <= _SMALL_BYTES
        if is_small:
            writes = self._most_waiting // size if may_wait else _FEW_WRITES
        writes = max(1, min(writes, most // count))
        waits = is_small and may_wait and writes > 1
        return range(slots.start, slots.start + writes * count), waits

    def open(self, room: range, waits: bool) -> None:
        self.start = self.next = room.start
        if waits:
            self.rows = np.empty((len(room), *self._row.shape), self._row.dtype)
        self.stop = room.stop

    def close(self) -> None:
        self.stop, self.rows, self.unpaired = 0, None, None
