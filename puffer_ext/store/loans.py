"""Rows on loan: plain memory that stands for some of a store's rows while anybody holds it.

Lent rows are decoded into a window, at the places that a dense array would give them. Anything may
then write there. So before the store reads such a row, and when its last loan is dropped, the
ledger compares a hash and stores the row if it has changed. After a write it decodes the row again.

The window is the truth for the rows that a block lists. A block's digest is that of the *stored*
rows, or None if that is not known. Each step keeps both true, so Ctrl-C may come anywhere.
"""

import math
from bisect import bisect
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar
from weakref import ref

import numpy as np
from xxhash import xxh3_128_digest as digest_of

from puffer_ext.engines.pieces import PIECE_BYTES
from puffer_ext.memory.mappings import PAGE
from puffer_ext.memory.slots import Slots, as_array, compact, runs
from puffer_ext.memory.window import FileWindow, Window, new_window
from puffer_ext.store.dropping import when_dropped
from puffer_ext.store.order import Shape

if TYPE_CHECKING:
    from puffer_ext.store.base import Store

T = TypeVar("T")

_BLOCK_BYTES = 1 << 15  # small rows share a digest, as each one costs a call
_LOADED_AT_ONCE = 1 << 19  # so that the bytes are still in the cache when they are copied
# Dropped loans keep their pages until all stores together have so many bytes of them, since a new
# page costs more than decoding into it.
KEPT_BYTES = 30_000_000
# While a store has lent less, its dropped loans wait for its next use, which is quicker.
_MOST_WAITING_BYTES = 1 << 20
_FEW_SLOTS = 16  # for so many, Python's integers are quicker than NumPy

Span = tuple[int, int]  # of places


class _Block:
    """Neighbouring places. Those from `start` to `stop` are in the window."""

    __slots__ = "digest", "loans", "start", "stop"

    def __init__(self) -> None:
        self.start = self.stop = 0
        self.digest: bytes | None = None
        self.loans: set[int] = set()


class Loans:
    """One store's ledger. The store calls `settle` and `overwrite` while there are `blocks`."""

    _all: ClassVar[set["ref[Loans]"]] = set()  # a WeakSet cannot be read while a thread adds to it
    _kept_bytes = 0

    def __init__(self, store: "Store") -> None:
        self._store, self._lock, self._order = ref(store), store._lock, store.order
        self._dtype, self._size = store.dtype, store.row_type.size
        self._block_rows = max(1, _BLOCK_BYTES // self._size)
        self._block_bytes = self._block_rows * self._size
        self.blocks: dict[int, _Block] = {}
        self._loans: dict[int, tuple[ref[np.ndarray], list[int]]] = {}  # with their blocks
        self._dropped: deque[ref[np.ndarray]] = deque()
        self._kept: set[int] = set()  # blocks that may have pages and no loan
        self._window: Window | FileWindow | None = None
        Loans._all.add(ref(self, Loans._all.discard))

    def lend(self, first: int, lead: Shape, strides: Shape, item: Shape) -> np.ndarray:
        """The rows from place `first` on, at those strides of places, as one plain array."""
        return self._lock.keep_books(self._lend, first, lead, strides, item)

    def settle(self, slots: Slots | None) -> None:
        """Store what has been written to the loans of those slots, or of all."""
        self._lock.keep_books(self._settle, slots)

    def overwrite(self, slots: Slots, write: Callable[[], T]) -> T:
        """Make a write to the store, and show it in the loans."""
        return self._lock.keep_books(self._overwrite, slots, write)

    def distrust(self) -> None:
        """The stored rows are about to be erased. Those on loan will be stored again."""
        for block in self.blocks.values():
            block.digest = None

    def contains(self, array: np.ndarray) -> bool:
        return self._window is not None and self._window.contains(array)

    # Lending.

    def _lend(self, first: int, lead: Shape, strides: Shape, item: Shape) -> np.ndarray:
        if self._dropped:
            self._take_back()
        if Loans._kept_bytes > KEPT_BYTES:
            self._trim_all()
        size, blocks = self._size, self.blocks
        window = self._window = self._window or new_window(self._order.rows * size)
        start, stop = first, first + 1
        for length, stride in zip(lead, strides, strict=True):
            if stride < 0:
                start += (length - 1) * stride
            else:
                stop += (length - 1) * stride
        spans = self._spans(start, stop, lead, strides)
        overlaps = not blocks.keys().isdisjoint(spans)
        mapping, at = window.mapping_for(start * size, stop * size, overlaps)
        byte_strides = *(stride * size for stride in strides), *_strides(item, self._dtype.itemsize)
        # Its base is no array, so NumPy makes it the base of all its views, and it outlives them.
        loan = np.ndarray(
            lead + item, self._dtype, mapping, at + (first - start) * size, byte_strides
        )

        reference, numbers = ref(loan, self._dropped.append), [*spans]
        self._loans[id(reference)] = reference, numbers
        if (len(blocks) + len(spans)) * self._block_bytes > _MOST_WAITING_BYTES:
            when_dropped(loan, partial(self._take_back_now, reference))
        else:
            self._keep(numbers)
        self._hold(id(reference), spans)
        return loan

    def _spans(self, start: int, stop: int, lead: Shape, strides: Shape) -> dict[int, Span]:
        """For each block that has some of those rows, the places from the first to the last."""
        rows = self._block_rows
        if stop - start == math.prod(lead):
            if start // rows == (stop - 1) // rows:
                return {start // rows: (start, stop)}
            spans = {n: (n * rows, n * rows + rows) for n in range(start // rows, -(-stop // rows))}
            spans[start // rows] = start, spans[start // rows][1]
            spans[(stop - 1) // rows] = spans[(stop - 1) // rows][0], stop
            return spans
        axes = np.indices(lead, np.int64, sparse=True)
        steps = (axis * abs(stride) for axis, stride in zip(axes, strides, strict=True))
        places = np.sort(sum(steps, np.int64(start)), axis=None)
        firsts = np.flatnonzero(np.diff(places // rows, prepend=-1))
        starts, lasts = places[firsts].tolist(), places[np.append(firsts[1:], 0) - 1].tolist()
        return {low // rows: (low, last + 1) for low, last in zip(starts, lasts, strict=True)}

    def _hold(self, loan: int, spans: dict[int, Span]) -> None:
        """Give those blocks to a loan, and bring into the window what it lacks of them."""
        blocks, new = self.blocks, list[Span]()
        for number, span in spans.items():
            if (block := blocks.get(number)) is None:
                block = blocks[number] = _Block()
            block.loans.add(loan)
            if not block.stop:
                new.append(span)
            elif span[0] < block.start or block.stop < span[1]:
                self._extend(block, min(span[0], block.start), max(span[1], block.stop))
        for piece in self._pieces(new, _LOADED_AT_ONCE):
            self._load(piece)

    def _extend(self, block: _Block, start: int, stop: int) -> None:
        block.digest = None
        for span in ((start, block.start), (block.stop, stop)):
            if span[0] < span[1]:
                self._put(span[0], self._stored([span]))
        block.start, block.stop = start, stop

    def _load(self, spans: list[Span]) -> None:
        """Each span becomes all that its block has."""
        data, at, size = self._stored(spans), 0, self._size
        is_one_run = spans[-1][1] - spans[0][0] == len(data) // size
        if is_one_run:
            self._put(spans[0][0], data)
        for start, stop in spans:
            own, block = (
                data[at : at + (stop - start) * size],
                self.blocks[start // self._block_rows],
            )
            if not is_one_run:
                self._put(start, own)
            block.digest, block.start, block.stop = digest_of(own), start, stop
            at += len(own)

    def _put(self, place: int, data: memoryview) -> None:
        assert self._window
        self._window.put(place * self._size, data)

    def _stored(self, spans: list[Span]) -> memoryview:
        store = self._store()
        assert store
        return store.read_stored(as_array(self._slots(spans))).reshape(-1).view(np.uint8).data

    def _slots(self, spans: list[Span]) -> Slots:
        """Of spans that ascend."""
        start, stop = spans[0][0], spans[-1][1]
        if len(spans) == 1 or stop - start == sum(high - low for low, high in spans):
            return self._order.slots_between(start, stop)
        starts, stops = np.array(spans, np.int64).T
        ends = np.cumsum(stops - starts, dtype=np.int64)
        places = np.repeat(stops - ends, stops - starts) + np.arange(ends[-1], dtype=np.int64)
        return self._order.slots(places)

    def _pieces(self, spans: list[Span], most_bytes: int) -> Iterable[list[Span]]:
        step = max(1, most_bytes // self._block_bytes)
        return (spans[at : at + step] for at in range(0, len(spans), step))

    # Keeping the window and the store alike.

    def _settle(self, slots: Slots | None) -> None:
        if self._dropped:
            self._take_back()
        if slots is None:
            self._store_changes(self.blocks)
        elif self.blocks:
            rows = self._block_rows
            self._store_changes({place // rows for place in self._lent_places(slots)})

    def _lent_places(self, slots: Slots) -> list[int]:
        """The places of those slots whose blocks are on loan."""
        rows, blocks = self._block_rows, self.blocks
        if isinstance(slots, range) and len(slots) <= _FEW_SLOTS:
            return [place for place in map(self._order.places, slots) if place // rows in blocks]
        places = self._order.places(as_array(slots).ravel())
        lent = [*blocks.keys() & (places // rows).tolist()]
        return places[np.isin(places // rows, lent)].tolist() if lent else []

    def _store_changes(self, numbers: Iterable[int]) -> None:
        window, size, changed = self._window, self._size, list[Span]()
        if window is None or (store := self._store()) is None:
            return
        for number in numbers:
            block = self.blocks[number]
            start, stop = block.start, block.stop
            if stop and digest_of(window.view(start * size, stop * size)) != block.digest:
                changed.append((start, stop))
        for spans in self._pieces(sorted(changed), PIECE_BYTES):
            # From a copy, so that the digest is of what is stored, whatever other threads write.
            copies = [bytes(window.view(start * size, stop * size)) for start, stop in spans]
            blocks = [self.blocks[start // self._block_rows] for start, _ in spans]
            slots, rows = self._slots(spans), np.frombuffer(b"".join(copies), np.uint8)
            rows = rows.reshape(len(slots), size)
            if len(slots) > 1 or blocks[0].digest is None:  # else that one row is known to differ
                stored = np.frombuffer(self._stored(spans), np.uint8).reshape(rows.shape)
                differing = np.flatnonzero((rows != stored).any(axis=1))
                differing = differing[as_array(slots)[differing].argsort()]
                slots, rows = compact(as_array(slots)[differing]), rows[differing]
            for block in blocks:
                block.digest = None
            if len(slots):
                store.write_stored(slots, rows.view(self._dtype).reshape(len(slots), *store.shape))
            for block, copy in zip(blocks, copies, strict=True):
                block.digest = digest_of(copy)

    def _overwrite(self, slots: Slots, write: Callable[[], T]) -> T:
        if self._dropped:
            self._take_back()
        places = []
        for place in self._lent_places(slots):
            block = self.blocks[place // self._block_rows]
            if block.start <= place < block.stop:
                block.digest = None
                places.append(place)
        result = write()
        step = max(1, _LOADED_AT_ONCE // self._size)
        for run, _ in runs(np.sort(places)) if places else ():
            for start in run[::step]:
                self._put(start, self._stored([(start, min(start + step, run.stop))]))
        return result

    # Taking loans back.

    def _take_back(self) -> None:
        """If a changed row cannot be stored, its loan waits for the next try."""
        blocks, dropped = self.blocks, self._dropped
        while dropped:
            loan = id(dropped[0])
            numbers = self._loans[loan][1] if loan in self._loans else ()
            ending = []
            for number in numbers:
                if block := blocks.get(number):
                    block.loans.discard(loan)
                    if not block.loans:
                        ending.append(number)
            self._store_changes(ending)
            self._keep(ending)
            for number in ending:
                del blocks[number]
            self._loans.pop(loan, None)
            dropped.popleft()

    def _take_back_now(self, reference: "ref[np.ndarray]") -> None:
        """As a loan is dropped, which may be in any thread and in the middle of anything."""
        self._dropped.append(reference)  # whose own callback may come only after this one
        with suppress(MemoryError, OSError, RuntimeError, ValueError):  # the next use raises it
            self._lock.keep_books_if_free(self._take_back_and_trim)

    def _take_back_and_trim(self) -> None:
        self._take_back()
        if Loans._kept_bytes > KEPT_BYTES:
            self._trim_all()

    def _keep(self, numbers: list[int]) -> None:
        before = len(self._kept)
        self._kept.update(numbers)
        if added := len(self._kept) - before:
            is_one_run = numbers[-1] - numbers[0] < len(numbers)
            Loans._kept_bytes += added * self._block_bytes + PAGE * (1 if is_one_run else added)

    def _trim_all(self) -> None:
        for ledger in [reference() for reference in Loans._all.copy()]:
            if ledger is self:
                self._trim()
            elif ledger and ledger._kept:
                with suppress(MemoryError, OSError, RuntimeError, ValueError):  # as above
                    ledger._lock.keep_books_if_free(ledger._trim)
        Loans._kept_bytes = 0

    def _trim(self) -> None:
        self._take_back()
        if not self.blocks:
            self._window = None
        elif self._window:
            lent, size = [-1, *sorted(self.blocks), self._order.rows], self._block_bytes
            for gap in {bisect(lent, number) for number in self._kept - self.blocks.keys()}:
                self._window.release((lent[gap - 1] + 1) * size, lent[gap] * size)
        self._kept = set()


def _strides(shape: Shape, size: int) -> Any:
    strides = [size] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return strides
