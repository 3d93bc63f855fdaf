"""When a store looks for a narrowing of its rows, and which one it takes. It owns no storage.

The first rows that are not one constant decide. After that, the narrower looks whenever a write
does not fit, and at growing intervals for a narrower narrowing. Rows in several parts are sampled
more slowly, so a narrower one is taken only once two looks in a row have found it.

Those intervals can outlast many laps of a small store. So several times a lap the narrower also
glances at a few numbers, and looks at once if they are of another kind than at the last glance.
"""

import copy
import math
from collections.abc import Collection, Iterator

import numpy as np

from puffer_ext.auto.chooser import NEVER
from puffer_ext.codec.delta.records import LINE
from puffer_ext.codec.narrowing.base import Narrowing
from puffer_ext.codec.narrowing.casts import casts_for
from puffer_ext.codec.narrowing.value_table import (
    CODES,
    MOST_CHANNELS,
    Channels,
    ValueTable,
    bits_type,
    distinct,
    has_tables,
)
from puffer_ext.engines.rows import Rows, RowType, in_planes, narrowed

_LONGEST_WAIT, _LONGEST_CONSTANT_WAIT = 4096, 8  # in writes
_GLANCES_A_LAP, _LEAST_GLANCE_WAIT = 8, 16  # the latter in writes
_MOST_NARROWINGS = 4  # that a store's parts may have at once
_UNCONFIRMED_TABLES = 2  # that may be taken at first sight. Later ones must be found twice.
# How many of a write's numbers are tried first, counted for repeats, and tried in the end.
_QUICK_SAMPLE, _REPEAT_SAMPLE, _FULL_SAMPLE = 64, 1 << 12, 1 << 15
_LEAST_TABLE_LENGTH, _LEAST_TABLE_STORE_BYTES = 256, 1 << 18
_MOST_SINGLE = 0.7  # in an image, at most this share of a row's values come only once


class Narrower:
    """A store calls `choose` once its `writes` reach `next_look`, and when a write does not fit."""

    def __init__(self, row: RowType, slots: int, is_on: bool) -> None:
        self._row, self._casts = row, casts_for(row.dtype)
        self._length = math.prod(row.shape)
        self._is_on, self._tables = is_on and row.size >= LINE, False
        self.writes, self.next_look = 0, 0 if self._is_on and self._casts else NEVER
        self._wait = 0  # the writes between the last two looks, or 0 before the first choice
        self._constants = 0  # the looks that saw only one constant
        self._misfit_at, self._misfit_wait = 0, 0  # the last write that did not fit, and its wait
        self._unconfirmed_tables = _UNCONFIRMED_TABLES
        self.proposed: Narrowing | None = None  # found by the last look, and not yet confirmed
        self._rows_since_glance = self._glanced_at = 0
        self._kind: tuple[bytes, bool] | None = None  # of the numbers at the last glance
        self.grow(slots)

    def grow(self, slots: int) -> None:
        """Only a large store is worth a table."""
        self._glance_rows = slots // _GLANCES_A_LAP
        is_large = slots * self._row.size >= _LEAST_TABLE_STORE_BYTES
        suits = has_tables(self._row.dtype) and self._length >= _LEAST_TABLE_LENGTH
        if self._is_on and is_large and suits and not self._tables:
            self._tables, self.next_look, self._wait = True, self.writes, 0

    def note_write(self, count: int) -> bool:
        """Count a write of so many rows, and say whether a `glance` is due."""
        self.writes += 1
        self._rows_since_glance += count
        if self._rows_since_glance < self._glance_rows or self.next_look == NEVER:
            return False
        return self.writes >= self._glanced_at + _LEAST_GLANCE_WAIT

    def glance(self, rows: Rows) -> None:
        """Look at once if the numbers' blank bytes or repeats differ from the last glance's.

        Whole and short numbers have bytes that are always blank, and images repeat values.
        """
        bits = rows[0].view(bits_type(self._row.dtype))
        some = _spread(bits, _QUICK_SAMPLE).copy()
        places = some.view(np.uint8).reshape(len(some), -1)
        blank = ((places == 0) | (places == 255)).all(axis=0)
        kind = blank.tobytes(), len({*some.tolist()}) < len(some)
        if self._kind not in (None, kind):
            self.next_look, self._wait = self.writes, min(self._wait, 1)
        self._kind, self._rows_since_glance, self._glanced_at = kind, 0, self.writes

    def copy(self) -> "Narrower":
        twin = copy.copy(self)
        twin.proposed = None
        return twin

    def put_off(self) -> None:
        self._wait = min(4 * self._wait or 1, _LONGEST_WAIT)
        self.next_look = self.writes + self._wait

    def choose(
        self, rows: Rows, current: Narrowing | None, fits: bool, held: Collection[Narrowing]
    ) -> Narrowing | None:
        """A narrowing that takes those rows, or None to keep them wide.

        `fits` says whether the current one takes them, and `held` has those of all the parts.
        """
        first, second, _ = in_planes(rows)
        bits = (second if len(second) else first).view(bits_type(self._row.dtype))
        if fits and bits[0] == bits[-1] and (bits == bits[0]).all():
            self._constants += 1
            wait = min(self._constants // _LONGEST_CONSTANT_WAIT, _LONGEST_CONSTANT_WAIT)
            self.next_look = self.writes + wait
            return current
        size = current.narrow.itemsize if current and fits else self._row.dtype.itemsize
        proposed = self.proposed
        known = proposed.is_known.sum() if isinstance(proposed, ValueTable) else 0
        options = (own for own in self._options(bits, held, size) if fits or own is not current)
        found = next((own for own in options if narrowed(rows, own)), None)

        must_decide = not fits or not self._wait  # a misfit or the first choice cannot wait
        if isinstance(found, ValueTable) and found not in held:
            # An image soon shows all its values. If new ones keep coming, the table would overflow.
            is_settled = found is proposed and 8 * found.is_known.sum() <= 9 * known
            is_sure = is_settled or (must_decide and self._unconfirmed_tables > 0)
            if is_sure:
                self._unconfirmed_tables -= 1
        else:
            is_sure = found is not None and (found is proposed or must_decide)
        self.proposed = None if is_sure else found
        chosen = found if is_sure else current if fits else None
        if not fits:
            self._after_misfit()
        elif not (self.proposed and proposed is None and self._wait):
            self.put_off()  # but not while a new proposal waits to be confirmed
        is_narrowest = chosen and chosen.narrow.itemsize == 1
        self.next_look = NEVER if is_narrowest else self.writes + self._wait
        return chosen

    def _after_misfit(self) -> None:
        """Data that goes back and forth stays wide for ever longer."""
        is_rare = self.writes - self._misfit_at > 16 * self._misfit_wait
        self._wait = self._misfit_wait = 1 if is_rare else min(2 * self._misfit_wait, _LONGEST_WAIT)
        self._misfit_at = self.writes

    def _options(
        self, bits: np.ndarray, held: Collection[Narrowing], size: int
    ) -> Iterator[Narrowing]:
        """The narrowings to fewer than `size` bytes that are worth a try, the narrowest first."""
        has_room, numbers = len(held) < _MOST_NARROWINGS, bits.view(self._row.dtype)
        samples = _spread(numbers, _QUICK_SAMPLE).copy(), _spread(numbers, _FULL_SAMPLE)
        casts = [cast for cast in self._casts.values() if has_room or cast in held]
        for own_size in (1, 2, 4):
            if own_size < size:
                alike = (cast for cast in casts if cast.narrow.itemsize == own_size)
                yield from (cast for cast in alike if all(map(cast.could_fit, samples)))
            if own_size == 1 < size and self._tables and self._is_image(bits):
                yield from (own for own in (*held, self.proposed) if isinstance(own, ValueTable))
                if has_room and (table := self._new_table(bits)):
                    yield table

    def _is_image(self, bits: np.ndarray) -> bool:
        times = np.unique(_spread(bits[-self._length :], _REPEAT_SAMPLE), return_counts=True)[1]
        return np.count_nonzero(times == 1) <= _MOST_SINGLE * len(times)

    def _new_table(self, bits: np.ndarray) -> ValueTable | None:
        """A table whose channels seem to have scales of their own, or else the fewest that fit."""
        bits = bits[-self._length * (1 + _FULL_SAMPLE // self._length) :]
        values = {
            channels: [distinct(_spread(own.ravel(), _FULL_SAMPLE)) for own in channels.of(bits)]
            for channels in _possible_channels(self._row.shape)
        }
        fitting = [channels for channels, own in values.items() if max(map(len, own)) <= CODES]
        if not fitting:
            return None
        apart = [own for own in fitting if any(map(_are_apart, values[own], values[own][1:]))]
        channels = min(apart, key=lambda own: sum(map(len, values[own]))) if apart else fitting[0]
        table = ValueTable(self._row.dtype, self._length, channels)
        return table if table.learn(bits, channels) else None


def _are_apart(one: np.ndarray, other: np.ndarray) -> bool:
    """Values on different scales meet only by chance, as in a float16."""
    return 4 * len(np.intersect1d(one, other, assume_unique=True)) < min(len(one), len(other))


def _spread(bits: np.ndarray, most: int) -> np.ndarray:
    """About `most` of the numbers, at a step that falls on every channel."""
    step = len(bits) // most
    while step > 1 and math.gcd(step, 30) > 1:
        step += 1
    return bits[:: max(1, step)]


def _possible_channels(shape: tuple[int, ...]) -> list[Channels]:
    """The ways to split a row into channels, the fewest first.

    An axis may hold a stack of colour frames, and a row may be a flattened image.
    """
    length = math.prod(shape)
    found = {Channels()}
    for axis, size in enumerate(shape):
        run = math.prod(shape[axis + 1 :])
        found |= {Channels(count, run) for count in (3, size) if not size % count}
    if max(shape) == length:
        found |= {
            Channels(count, run)
            for count in (3, 4)
            for frames in range(1, 5)
            for run in (1, length // (count * frames))
            if not length % (count * frames)
        }
    return sorted(own for own in found if own == Channels() or 1 < own.number <= MOST_CHANNELS)
