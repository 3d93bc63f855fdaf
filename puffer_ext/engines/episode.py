"""Consecutive rows that never change, as chunks of frames in one string of bytes.

Two tables of int64 pairs find them. `chunks` has each chunk's first frame and first byte, and then
the ends of both. `breaks` has each row that does not follow from the one before by one new frame,
and its oldest frame. The first row is one of them.
"""

from bisect import bisect_right
from typing import Any, NamedTuple

import numpy as np

from puffer_ext.codec.delta.workspace import aligned_empty
from puffer_ext.codec.narrowing.base import Narrowing
from puffer_ext.codec.planes import Interleaving, from_planes
from puffer_ext.codec.series import RAW, Series
from puffer_ext.engines.base import ReadOnlyEngine
from puffer_ext.engines.checks import require
from puffer_ext.engines.pieces import blocks, rows_a_piece
from puffer_ext.engines.rows import NO_IDS
from puffer_ext.memory.slots import Slots, as_array, compact

PAIR_BYTES = 16
MOST_CHUNK_BYTES = 1 << 28
_LONG_CHUNK_BYTES = 1 << 16


def is_in_memory(data: Any) -> bool:
    """Else an episode's bytes are in a file, as a `files.spans.Span`."""
    return isinstance(data, bytes | np.ndarray)


def bytes_in(data: Any, start: int, stop: int) -> memoryview:
    return memoryview(data)[start:stop] if is_in_memory(data) else data.read(start, stop)


class Form(NamedTuple):
    """What the episodes of one env have in common, and so share."""

    size: int  # of a row
    depth: int  # frames in a row
    order: Interleaving  # of those frames
    series: Series


class EpisodeEngine(ReadOnlyEngine):
    """There may be very many, so it has none of the attributes that only writing needs."""

    def __init__(
        self, data: Any, form: Form, narrowing: Narrowing | None, rows: int, tables: tuple[int, ...]
    ) -> None:
        """`tables` says where in `data` `chunks` and `breaks` start, and where they end."""
        self._data, self._form, self.narrowing = data, form, narrowing
        self.rows, self._end = rows, tables[0]
        self._index, self._tables = data, tables
        if not is_in_memory(data):  # every read needs the tables, so they are kept
            self._index = bytes(data.read(tables[0], tables[2]))
            self._tables = tuple(at - tables[0] for at in tables)

    @property
    def held_bytes(self) -> int:
        _, ends = self._chunks()
        return ends[-1] - ends[0] + self._tables[2] - self._tables[0]

    def _chunks(self) -> tuple[memoryview, memoryview]:
        pairs = memoryview(self._index)[self._tables[0] : self._tables[1]].cast("q")
        return pairs[::2], pairs[1::2]

    def _breaks(self) -> np.ndarray:
        _, start, stop = self._tables
        return np.ndarray(((stop - start) // PAIR_BYTES, 2), np.int64, self._index, start)

    def read(self, slots: Slots, run: int = 1) -> np.ndarray:
        """Each chunk is opened once. A range of rows takes the least time."""
        (size, depth, order, _), count = self._form, len(slots)
        if not (count and size):
            return aligned_empty(count, size)
        if depth == 1 and isinstance(slots, range):
            return self._frames(slots)
        has_breaks = self._tables[2] - self._tables[1] > PAIR_BYTES
        if isinstance(slots, range) and (count == 1 or not has_breaks):
            start = self._oldest_frames(slots.start) if has_breaks else slots.start
            frames = self._frames(range(start, start + count + depth - 1))
            if count == 1:
                return from_planes(frames.reshape(1, size), order)
            out = aligned_empty(count, size)
            out[:] = np.ndarray(out.shape, np.uint8, frames, strides=frames.strides)  # they overlap
            return from_planes(out, order)
        oldest = self._oldest_frames(as_array(slots)) if has_breaks else as_array(slots)
        every = np.add.outer(oldest, np.arange(depth, dtype=np.int64)).ravel()
        wanted = np.unique(every)
        frames = self._frames(compact(wanted))
        if depth == 1 and np.array_equal(wanted, every):
            return frames
        out = aligned_empty(len(slots), size)
        frames.take(wanted.searchsorted(every), 0, out.reshape(len(every), -1), "clip")
        return from_planes(out, order)

    def _oldest_frames(self, slots: Any) -> Any:
        rows, frames = self._breaks().T
        places = rows.searchsorted(slots, "right") - 1
        return frames[places] + (slots - rows[places])

    def _frames(self, wanted: Slots) -> np.ndarray:
        """Those ascending frames."""
        series, data, count = self._form.series, self._data, len(wanted)
        out, (firsts, starts) = aligned_empty(count, series.geometry.width), self._chunks()
        view = memoryview(data) if data is self._index else None
        at = 0
        while at < count:
            number = bisect_right(firsts, frame := int(wanted[at])) - 1
            first, end = firsts[number], firsts[number + 1]
            if isinstance(wanted, range):
                stop, skipped, picks = min(count, at + end - frame), frame - first, NO_IDS
            else:
                stop = int(wanted.searchsorted(end))
                skipped, picks = -first, wanted[at:stop]
            start, last = starts[number], starts[number + 1]
            own = out if stop - at == count else out[at:stop]
            if view is None and self._is_long_and_raw(start, last, end - first):
                data.gather(start + 1 - first * out.shape[1], wanted[at:stop], own)
            else:
                chunk = data.read(start, last) if view is None else view[start:last]
                series.decode(chunk, end - first, skipped, picks, own)
            at = stop
        return out

    def _is_long_and_raw(self, start: int, stop: int, frames: int) -> bool:
        """Of such a chunk in a file, only the frames that are wanted are read."""
        fits = _LONG_CHUNK_BYTES < stop - start == 1 + frames * self._form.series.geometry.width
        return fits and self._data.read(start, start + 1)[0] == RAW

    def check_tables(self) -> None:
        """What a read trusts. A chunk is checked whenever it is decoded."""
        (first, middle, _), (size, depth, _, series) = self._tables, self._form
        chunks: Any = np.ndarray(((middle - first) // PAIR_BYTES, 2), np.int64, self._index, first)
        breaks = self._breaks()
        require(len(chunks) and len(breaks), "an episode has no tables")
        require(chunks.min() >= 0 and breaks.min() >= 0, "a table has a negative entry")
        steps, longest = np.diff(chunks, axis=0), MOST_CHUNK_BYTES // max(1, series.geometry.width)
        require(steps > 0, "a chunk is empty")
        require(steps[:, 0] <= longest, "a chunk is too long")
        require(
            chunks[0, 0] == 0 and chunks[-1, 1] <= self._end, "a chunk lies outside its episode"
        )
        lengths = np.diff(breaks[:, 0], append=self.rows)
        require(not breaks[0].any() and lengths.min() > 0, "a row has no frames")
        frames = chunks[-1, 0]
        is_within = not size or (breaks[:, 1] <= frames - depth + 1 - lengths).all()
        require(is_within and (depth > 1 or len(breaks) == 1), "a row has no frames")

    def check(self) -> None:
        self.check_tables()
        for block in blocks(self.rows, min(rows_a_piece(self._form.size), 1 << 20)):
            self.read(range(block.start, block.stop))
