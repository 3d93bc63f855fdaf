"""Rows on loan: plain memory that stands for some of a store's rows while anybody holds it.

Lent rows are decoded into a window, where they lie as in a dense array. Anything may then write
there. So before the store reads such a row, and when its last loan is dropped, the ledger compares
a hash and stores the row if it has changed. After a write it decodes the row again.

The window is the truth for the rows that a block has. A block's digest is that of the *stored*
rows, or None if that is not known. Each step keeps both true, so Ctrl-C may come anywhere.
"""

import math
from bisect import bisect, bisect_left, insort
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar
from weakref import ref

import numpy as np
from xxhash import xxh3_128_digest as digest_of

from puffer_ext.errors import UsageError
from puffer_ext.forking import unforked
from puffer_ext.memory.mappings import PAGE
from puffer_ext.memory.slots import Slots, as_array, compact, runs
from puffer_ext.memory.window import Window, new_window
from puffer_ext.store.dropping import when_dropped
from puffer_ext.store.order import Shape

if TYPE_CHECKING:
    from puffer_ext.store.base import Store

T = TypeVar("T")

_BLOCK_BYTES = 1 << 18  # rows share a digest, as each one costs a call
_PIECE_BYTES = 1 << 19  # so that decoded bytes are still in the cache when they are copied
# Dropped loans keep their pages until all stores together have so many bytes of them, since a new
# page costs more than decoding into it.
KEPT_BYTES = 30_000_000
_KEPT_UNIT = 1 << 15
# While a store has lent less, its dropped loans wait for its next use, which is quicker.
_MOST_WAITING_BYTES = 1 << 20
_FEW_SLOTS = 8  # for so many, Python's integers are quicker than NumPy
_REFUSALS = MemoryError, OSError, RuntimeError, ValueError  # of a write

Span = tuple[int, int]  # of places


class _Block:
    """Consecutive places that are in the window, and the loans that have any of them."""

    __slots__ = "digest", "loans", "start", "stop"

    def __init__(self, start: int, stop: int, digest: bytes, loan: "_Loan") -> None:
        self.start, self.stop, self.loans = start, stop, {id(loan)}
        self.digest: bytes | None = digest


class _Loan(ref):  # type: ignore[type-arg]
    """A weak reference to the array that was lent."""

    __slots__ = "are_pages_kept", "blocks", "is_large"
    blocks: list[_Block]
    is_large: bool  # whether it is taken back as soon as it is dropped
    are_pages_kept: bool  # whether its pages are among the kept ones already


class Loans:
    """One store's ledger. The store calls `settle` and `overwrite` while any loan is `out`."""

    _all: ClassVar[set["ref[Loans]"]] = set()  # a WeakSet cannot be read while a thread adds to it
    _kept_bytes = 0

    def __init__(self, store: "Store") -> None:
        self._store: Callable[[], Any] = ref(store)
        self._lock, self._order = store._lock, store.order
        self._dtype, self._size = store.dtype, store.row_type.size
        self._block_rows = max(1, _BLOCK_BYTES // max(1, self._size))
        self.out: dict[int, _Loan] = {}  # by id
        self._dropped: deque[_Loan] = deque()
        self._starts: list[int] = []  # of the blocks, ascending
        self._blocks: dict[int, _Block] = {}  # by start
        self._lent_rows = 0  # about as many as the blocks have
        self._window: Window | None = None
        self._origin = 0  # the byte of the window at which place 0 lies
        self._kept: set[int] = set()  # the units of the window that may have pages and no loan
        Loans._all.add(ref(self, Loans._all.discard))

    def __del__(self) -> None:
        """A row that outlives its store keeps the window, and must not keep the spare pages."""
        if self._starts:
            self._trim()

    def lend_run(self, first: int, slots: range, shape: Shape) -> np.ndarray:
        """Those slots, which have consecutive places from `first` on, as one plain array."""
        return self._lock.update_loans(self._lend_run, first, slots, shape)

    def lend(self, first: int, lead: Shape, strides: Shape, item: Shape) -> np.ndarray:
        """The same for the rows at any strides of places."""
        return self._lock.update_loans(self._lend, first, lead, strides, item)

    def settle(self, slots: Slots | None) -> None:
        """Store what has been written to the loans of those slots, or of all."""
        self._lock.update_loans(self._settle, slots)

    def overwrite(self, slots: Slots, write: Callable[[], T]) -> T:
        """Make a write to the store, and show it in the loans."""
        return self._lock.update_loans(self._overwrite, slots, write)

    def patch(self, slots: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """Of rows that change from `before` to `after`, as (slots, size) bytes, give those on loan
        only the numbers that differ. That undoes nothing that other threads write meanwhile.
        Returns which of them are on loan. The caller writes the others.
        """

        def patch() -> np.ndarray:
            places, numbers = self._order.places(slots), (-1, self._dtype.itemsize)
            is_lent = np.isin(places, [place for place, _ in self._lent_among(slots)])
            for n in np.flatnonzero(is_lent).tolist():
                start = self._origin + places.item(n) * self._size
                assert self._window
                with unforked:  # as in `Window.put`
                    row = np.frombuffer(self._window.view(start, start + self._size), np.uint8)
                    old, new = before[n].reshape(numbers), after[n].reshape(numbers)
                    np.copyto(row.reshape(numbers), new, where=(old != new).any(1, keepdims=True))
            self._settle(slots[is_lent])
            return is_lent

        return self._lock.update_loans(patch)

    def reorder(self, change: Callable[[], None]) -> None:
        """Make a change to the store's order, which moves each row's place."""

        def reorder() -> None:
            self._take_back()
            if self.out:
                raise UsageError(
                    "These observations cannot be resized while rows of them are on loan. Drop all "
                    "that integers, slices and np.asarray gave, or keep a copy() of them."
                )
            self._window, self._kept = None, set()
            try:
                change()
            finally:
                self._order = self._store().order

        self._lock.update_loans(reorder)

    def distrust(self) -> None:
        """The stored rows are about to be erased. Those on loan will be stored again."""
        for block in self._blocks.values():
            block.digest = None

    def contains(self, array: np.ndarray) -> bool:
        return self._window is not None and self._window.contains(array)

    # Lending.

    def _lend_run(self, first: int, slots: range, shape: Shape) -> np.ndarray:
        stop = first + len(slots)
        array, loan, overlaps = self._new_loan(first, stop, first, shape, None, stop - first)
        if overlaps or stop - first > self._block_rows:
            self._hold(loan, [(first, stop)])
        else:  # as most are: one new block
            data = self._stored(slots)
            self._put(first, data)
            self._add_block(loan, first, stop, data)
        return array

    def _lend(self, first: int, lead: Shape, strides: Shape, item: Shape) -> np.ndarray:
        reaches = [(length - 1) * stride for length, stride in zip(lead, strides, strict=True)]
        start = first + sum(reach for reach in reaches if reach < 0)
        stop = first + sum(reach for reach in reaches if reach > 0) + 1
        spans = [(start, stop)]
        if stop - start > math.prod(lead):
            axes = zip(np.indices(lead, np.int64, sparse=True), strides, strict=True)
            places = np.sort(sum((at * stride for at, stride in axes), np.int64(first)), axis=None)
            # A gap that frees no page is not worth a block of its own.
            breaks = np.flatnonzero(np.diff(places) > 1 + PAGE // self._size)
            starts, stops = places[breaks + 1].tolist(), (places[breaks] + 1).tolist()
            spans = [*zip([start, *starts], [*stops, stop], strict=True)]
        within = (self._dtype.itemsize * math.prod(item[axis + 1 :]) for axis in range(len(item)))
        byte_strides = *(stride * self._size for stride in strides), *within
        rows = sum(high - low for low, high in spans)
        array, loan, _ = self._new_loan(start, stop, first, lead + item, byte_strides, rows)
        self._hold(loan, spans)
        return array

    def _new_loan(
        self, start: int, stop: int, first: int, shape: Shape, strides: Shape | None, rows: int
    ) -> tuple[np.ndarray, _Loan, bool]:
        """An array of so many `rows` between `start` and `stop`, which has no values yet.

        The flag says whether some places between the two are on loan already.
        """
        if self._dropped:
            self._take_back()
        if Loans._kept_bytes > KEPT_BYTES:
            self._trim_all()
        size, whole = self._size, self._order.rows * self._size
        window = self._window = self._window or new_window(2 * (whole + PAGE))
        if not self._starts:
            # The rows may then lie anywhere, so they go to the pages that the last such loan used.
            self._origin = (whole // PAGE + 1 - start * size // PAGE) * PAGE
            self._lent_rows = 0
        low, high = self._origin + start * size, self._origin + stop * size
        before = bisect_left(self._starts, stop)
        overlaps = before > 0 and self._blocks[self._starts[before - 1]].stop > start
        mapping, at = window.mapping_for(low, high, overlaps)
        # This array's base is no array, so all its views refer to it, and keep it alive.
        array: np.ndarray = np.ndarray(
            shape, self._dtype, mapping, at + (first - start) * size, strides
        )
        loan = _Loan(array, self._dropped.append)
        loan.blocks, loan.is_large = [], (self._lent_rows + rows) * size > _MOST_WAITING_BYTES
        self.out[id(loan)] = loan
        if loan.is_large:
            when_dropped(array, partial(self._take_back_now, loan))
        is_warm = low // _KEPT_UNIT in self._kept and (high - 1) // _KEPT_UNIT in self._kept
        if not (is_warm or overlaps) and rows == stop - start:
            window.expect(low, high)
        loan.are_pages_kept = is_warm and high - low <= _KEPT_UNIT
        return array, loan, overlaps

    def _hold(self, loan: _Loan, spans: list[Span]) -> None:
        """Give the loan the blocks that have some of those places, and new ones for the rest."""
        missing: list[Span] = []
        for start, stop in spans:
            for block in self._blocks_between(start, stop) if self._starts else ():
                loan.blocks.append(block)
                block.loans.add(id(loan))
                missing += self._cut(start, block.start)
                start = block.stop
            missing += self._cut(start, stop)
        for piece in self._pieces(missing):
            data, at = self._stored(self._slots(piece)), 0
            for start, stop in piece:
                own = data[at : at + (stop - start) * self._size]
                self._put(start, own)
                self._add_block(loan, start, stop, own)
                at += len(own)

    def _add_block(self, loan: _Loan, start: int, stop: int, data: memoryview) -> None:
        block = self._blocks[start] = _Block(start, stop, digest_of(data), loan)
        loan.blocks.append(block)
        insort(self._starts, start)
        self._lent_rows += stop - start
        if not (loan.is_large or loan.are_pages_kept):  # once dropped, it waits for the next use
            self._keep(block)

    def _blocks_between(self, start: int, stop: int) -> list[_Block]:
        """Those that have any of those places."""
        starts = self._starts
        low, high = bisect(starts, start), bisect_left(starts, stop)
        if low and self._blocks[starts[low - 1]].stop > start:
            low -= 1
        return [self._blocks[own] for own in starts[low:high]]

    def _cut(self, start: int, stop: int) -> list[Span]:
        rows = self._block_rows
        return [(at, min(at + rows, stop)) for at in range(start, stop, rows)]

    def _pieces(self, spans: list[Span]) -> Iterator[list[Span]]:
        """As many at a time as are decoded in one call."""
        first = rows = 0
        for after, (start, stop) in enumerate(spans, 1):
            rows += stop - start
            if rows * self._size >= _PIECE_BYTES or after == len(spans):
                yield spans[first:after]
                first, rows = after, 0

    def _slots(self, spans: list[Span]) -> Slots:
        """The slots of those ascending spans of places."""
        start, stop = spans[0][0], spans[-1][1]
        if len(spans) == 1 or stop - start == sum(high - low for low, high in spans):
            return self._order.slots_between(start, stop)
        starts, stops = np.array(spans, np.int64).T
        ends = np.cumsum(stops - starts, dtype=np.int64)
        places = np.repeat(stops - ends, stops - starts) + np.arange(ends[-1], dtype=np.int64)
        return self._order.slots(places)

    def _stored(self, slots: Slots) -> memoryview:
        return self._store().read_bytes(as_array(slots)).ravel().data

    def _put(self, place: int, data: memoryview) -> None:
        assert self._window
        self._window.put(self._origin + place * self._size, data)

    def _view(self, block: _Block) -> memoryview:
        assert self._window
        origin, size = self._origin, self._size
        return self._window.view(origin + block.start * size, origin + block.stop * size)

    # Keeping the window and the store alike.

    def _settle(self, slots: Slots | None) -> None:
        if self._dropped:
            self._take_back()
        if slots is None:
            self._store_changes([self._blocks[start] for start in self._starts])
        elif self._starts:
            self._store_changes({block for _, block in self._lent_among(slots)})

    def _lent_among(self, slots: Slots) -> list[tuple[int, _Block]]:
        """The place and the block of each of those slots that is on loan."""
        starts, blocks = self._starts, self._blocks
        if not starts:
            return []
        if isinstance(slots, range) and len(slots) <= _FEW_SLOTS:
            places: Any = map(self._order.places, slots)
        else:
            places = self._order.places(as_array(slots).ravel())
            if len(places) > 64:
                places = places[(starts[0] <= places) & (places < blocks[starts[-1]].stop)]
            places = places.tolist()
        first, stop = starts[0], blocks[starts[-1]].stop
        near = [(at, blocks[starts[bisect(starts, at) - 1]]) for at in places if first <= at < stop]
        return [(place, block) for place, block in near if place < block.stop]

    def _store_changes(self, blocks: Iterable[_Block]) -> None:
        changed = [(b.start, b.stop) for b in blocks if digest_of(self._view(b)) != b.digest]
        if changed and (store := self._store()):
            for spans in self._pieces(sorted(changed)):
                self._store_blocks(store, spans)

    def _store_blocks(self, store: "Store", spans: list[Span]) -> None:
        blocks, slots = [self._blocks[start] for start, _ in spans], self._slots(spans)
        # From a copy, so that each digest is of what is stored, whatever other threads write.
        copies = [bytes(self._view(block)) for block in blocks]
        rows = np.frombuffer(b"".join(copies), np.uint8).reshape(len(slots), self._size)
        if len(slots) > 1 or blocks[0].digest is None:  # else that one row is known to differ
            stored = np.frombuffer(self._stored(slots), np.uint8).reshape(rows.shape)
            slots = as_array(slots)
            differing = np.flatnonzero((rows != stored).any(axis=1))
            differing = differing[slots[differing].argsort()]
            slots, rows = compact(slots[differing]), rows[differing]
        for block in blocks:
            block.digest = None
        if len(slots):
            store.write_stored(slots, np.ndarray((len(slots), *store.shape), self._dtype, rows))
        for block, copy in zip(blocks, copies, strict=True):
            block.digest = digest_of(copy)

    def _overwrite(self, slots: Slots, write: Callable[[], T]) -> T:
        if self._dropped:
            self._take_back()
        if not (lent := self._lent_among(slots)):
            return write()
        for _, block in lent:
            block.digest = None
        result = write()
        for run, _ in runs(np.sort([place for place, _ in lent])):
            for start, stop in self._cut(run.start, run.stop):
                self._put(start, self._stored(self._order.slots_between(start, stop)))
        return result

    # Taking loans back.

    def _take_back(self) -> None:
        """If a changed row cannot be stored, its loan waits for the next try."""
        starts, blocks, dropped = self._starts, self._blocks, self._dropped
        while dropped:
            loan, ending, changed = dropped[0], [], []
            for block in loan.blocks if id(loan) in self.out else ():
                block.loans.discard(id(loan))
                if not block.loans and blocks.get(block.start) is block:
                    ending.append(block)
                    if digest_of(self._view(block)) != block.digest:
                        changed.append(block)
            if changed:
                self._store_changes({*changed})
            for block in reversed(ending):
                at = bisect_left(starts, block.start)
                if at < len(starts) and starts[at] == block.start:  # a loan may list it twice
                    del starts[at], blocks[block.start]
                    self._lent_rows -= block.stop - block.start
                if loan.is_large:
                    self._keep(block)
            self.out.pop(id(loan), None)
            dropped.popleft()

    def _take_back_now(self, loan: _Loan) -> None:
        """As a loan is dropped, which may be in any thread and in the middle of anything."""
        self._dropped.append(loan)  # the loan's own callback may run only after this one
        with suppress(*_REFUSALS):  # the store's next use raises them
            self._lock.keep_books_if_free(self._take_back_and_trim)

    def _take_back_and_trim(self) -> None:
        self._take_back()
        if Loans._kept_bytes > KEPT_BYTES:
            self._trim_all()

    def _keep(self, block: _Block) -> None:
        low, kept = self._origin + block.start * self._size, self._kept
        high, before = self._origin + block.stop * self._size, len(kept)
        kept.update(range(low // _KEPT_UNIT, (high - 1) // _KEPT_UNIT + 1))
        if len(kept) > before:
            Loans._kept_bytes += (len(kept) - before) * _KEPT_UNIT

    def _trim_all(self) -> None:
        for ledger in [reference() for reference in Loans._all.copy()]:
            if ledger is self:
                self._trim()
            elif ledger and ledger._kept:
                with suppress(*_REFUSALS):  # that store's next use raises them
                    ledger._lock.keep_books_if_free(ledger._trim)
        Loans._kept_bytes = 0

    def _trim(self) -> None:
        """Give back the pages of each gap between blocks that has a kept unit."""
        self._take_back()
        starts, origin, size = self._starts, self._origin, self._size
        if not starts:
            self._window = None
        elif self._window:
            gaps: set[int] = set()
            for unit in self._kept:
                low = (unit * _KEPT_UNIT - origin) // size
                gaps.update(
                    range(bisect(starts, low), bisect(starts, low + _KEPT_UNIT // size + 1) + 1)
                )
            for gap in gaps:
                low = origin + self._blocks[starts[gap - 1]].stop * size if gap else 0
                self._window.release(
                    low, origin + starts[gap] * size if gap < len(starts) else None
                )
        self._kept = set()
