"""Images that have at most 256 values in each channel, however those were scaled.

A value's code counts its steps from the least value that its channel first showed, modulo 256. So
codes differ as the bytes did that the image was made from, which is all that the pixel codec looks
at. A value that lies between the steps gets the next free code.

A row of only the code 0 stands for a row of zeros, whatever the table says.
"""

import copy
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types

from puffer_ext.codec.narrowing.base import Narrowing, aligned_view
from puffer_ext.codec.planes import Interleaving
from puffer_ext.codec.runtime.jit import BYTES, INPUT, INT, Kernel, inline, table
from puffer_ext.codec.runtime.teams import TEAM, Team, team_for, teamwork

CODES, MOST_CHANNELS = 256, 16
# The least value's code. It leaves the code 0 to a grey that hardly ever fills a whole image.
_FIRST_CODE = 97
_HASH_BITS, _MULTIPLIER = 12, np.uint64(0x9E3779B97F4A7C15)
_NO_INDEX = np.empty((0, 0), np.uint8)


class Channels(NamedTuple):
    """Number `i` of a row is in channel `i // run % number`."""

    number: int = 1
    run: int = 1

    def of(self, numbers: np.ndarray) -> np.ndarray:
        """Whole rows as (number, any, run)."""
        return numbers.reshape(-1, self.number, self.run).swapaxes(0, 1)


class ValueTable(Narrowing):
    """It learns new values as they come. A code never changes its value."""

    name = "table"

    def __init__(self, wide: np.dtype, length: int, channels: Channels) -> None:
        """`length` is how many numbers a row has."""
        super().__init__(wide, np.dtype(np.uint8))
        self.length, self.channels, self._bits = length, channels, bits_type(wide)
        self.values = np.zeros((channels.number, CODES), self._bits)
        self.is_known = np.zeros((channels.number, CODES), bool)
        # For each channel, a hash table of codes, and the furthest that any lies from its place.
        # A table that is only read needs neither.
        self._index, self._reach = _NO_INDEX, -1

    @property
    def held_bytes(self) -> int:
        return self.values.nbytes + self.is_known.nbytes + self._index.nbytes

    @classmethod
    def restored(
        cls, wide: np.dtype, length: int, run: int, values: np.ndarray, is_known: np.ndarray
    ) -> "ValueTable":
        own = cls(wide, length, Channels(len(values), run))
        own.values[:], own.is_known[:] = values, is_known
        return own

    def copy(self) -> "ValueTable":
        return copy.deepcopy(self)

    def takes(self, order: Interleaving) -> bool:
        count, run = self.channels
        is_by_plane = order.pixels == run and not order.channels % count
        return count == 1 or order.pixels == 1 or is_by_plane

    def narrowed(self, data: np.ndarray, order: Interleaving) -> np.ndarray | None:
        bits = aligned_view(data, self._bits)
        channels = self.channels if order.pixels == 1 else self.channels._replace(run=1)
        codes, at = np.empty(len(bits), np.uint8), 0
        if self._reach >= 0:
            at = self._look_up(bits, channels, codes, at)
        while at < len(bits):
            stuck = at
            if not self.learn(bits[at : at + self.length], channels):
                return None
            if (at := self._look_up(bits, channels, codes, at)) == stuck:
                return None
        return codes

    def _look_up(self, bits: np.ndarray, channels: Channels, codes: np.ndarray, at: int) -> int:
        """From the row at `at` to the first that has no codes, whose place it returns."""
        known, sizes = (self.values, self._index, self._reach), (self.length, channels.run)
        return at + kernels_for(self._bits)[0].unchecked(*known, *sizes, bits[at:], codes[at:])

    def learn(self, bits: np.ndarray, channels: Channels) -> bool:
        """Give codes to all the new values in those rows, or to none."""
        values, is_known = self.values.copy(), self.is_known.copy()
        rows = bits.reshape(-1, self.length)
        by_channel = channels.of(rows[rows.any(axis=1)])
        for given, own, known in zip(by_channel, values, is_known, strict=True):
            new = np.setdiff1d(distinct(given), own[known], assume_unique=True)
            if len(new) + known.sum() > CODES:
                return False
            if len(new):
                _place(new, own, known, self.wide)
        self._reach = -1  # should Ctrl-C land here, the next write makes the index anew
        self.values[:] = values
        self.is_known[:] = is_known
        self._index = np.empty((len(values), 1 << _HASH_BITS), np.uint8)
        self._reach = max(map(_fill_index, self._index, values, is_known))
        return True

    def _widen(self, data: np.ndarray, out: np.ndarray) -> None:
        sizes, bits = (self.length, self.channels.run), out.view(self._bits)
        kernels_for(self._bits)[1].unchecked(team_for(len(out)), self.values, *sizes, data, bits)


def bits_type(wide: np.dtype) -> np.dtype:
    return np.dtype(f"u{wide.itemsize}")


def has_tables(wide: np.dtype) -> bool:
    """int16 is how a store holds torch's bfloat16."""
    return wide in (np.float16, np.float32, np.float64, np.int16)


def distinct(bits: np.ndarray) -> np.ndarray:
    """`np.unique`, which is far quicker on an image once its runs are left out."""
    flat = bits.ravel()
    return np.unique(np.append(flat[:1], flat[1:][flat[1:] != flat[:-1]]))


def _numbers(bits: np.ndarray, wide: np.dtype) -> np.ndarray:
    if wide == np.int16:
        bits, wide = bits.astype(np.uint32) << 16, np.dtype(np.float32)
    return np.nan_to_num(bits.view(wide).astype(np.float64), nan=0, posinf=0, neginf=0)


@np.errstate(all="ignore")
def _place(new: np.ndarray, values: np.ndarray, is_known: np.ndarray, wide: np.dtype) -> None:
    """The scale is found anew each time, since a few values can suggest too large a step."""
    known = np.flatnonzero(is_known)
    levels = _levels(_numbers(np.append(values[known], new), wide))
    shifts = (known - levels[: len(known)]) % CODES
    shift = np.bincount(shifts).argmax() if len(known) else _FIRST_CODE
    codes = (levels[len(known) :] + shift) % CODES
    for at in np.argsort(is_known[codes], kind="stable"):  # those whose codes are taken come last
        code = codes[at]
        while is_known[code]:
            code = (code + 1) % CODES
        values[code], is_known[code] = new[at], True


def _levels(numbers: np.ndarray) -> np.ndarray:
    """Each one's steps from the least, on the coarsest even scale that they all lie near."""
    shares = np.nan_to_num((numbers - numbers.min()) / np.ptp(numbers))
    scaled = np.outer(np.arange(len(numbers) - 1, CODES), shares)
    errors = np.abs(scaled - scaled.round()).mean(axis=1)
    return scaled[np.argmax(errors <= errors.min() + 0.002)].round().astype(np.int64)


def _fill_index(index: np.ndarray, values: np.ndarray, is_known: np.ndarray) -> int:
    """Every place names a known code, so a lookup can never end at one that is still free."""
    codes, taken, reach = np.flatnonzero(is_known), dict[int, int](), -1
    homes = values[codes].astype(np.uint64) * _MULTIPLIER >> np.uint64(64 - _HASH_BITS)
    for code, home in zip(codes.tolist(), homes.tolist(), strict=True):
        away = 0
        while (home + away) % len(index) in taken:
            away += 1
        taken[(home + away) % len(index)], reach = code, max(reach, away)
    index[:] = codes[0] if len(codes) else 0
    index[[*taken]] = [*taken.values()]
    return reach


@cache
def kernels_for(bits: np.dtype) -> tuple[Kernel, Kernel]:
    kind = numba.from_dtype(bits)
    given, made = (types.Array(kind, 1, "C", readonly=flag) for flag in (True, False))
    return (
        Kernel(_look_up, (table(kind), table(types.uint8), INT, INT, INT, given, BYTES)),
        Kernel(_widen, (TEAM, table(kind), INT, INT, INPUT, made)),
    )


@inline
def _has_any(row: np.ndarray) -> bool:
    at = 0
    while at < len(row) and not row[at]:
        at += 1
    return at < len(row)


@inline
def _look_up_run(values: Any, index: Any, reach: int, bits: Any, codes: np.ndarray) -> bool:
    for at in range(len(bits)):
        value = bits[at]
        home = np.uint64(value) * _MULTIPLIER >> np.uint64(64 - _HASH_BITS)
        code, away = index[home], 0
        while values[code] != value:
            away += 1
            if away > reach:
                return False
            code = index[(home + np.uint64(away)) & np.uint64((1 << _HASH_BITS) - 1)]
        codes[at] = code
    return True


def _look_up(
    values: Any, index: Any, reach: int, length: int, run: int, bits: Any, codes: np.ndarray
) -> int:
    count = len(values)
    run = length if count == 1 else run
    for start in range(0, len(bits), length):
        row, own = bits[start : start + length], codes[start : start + length]
        if not _has_any(row):
            own[:] = 0
            continue
        for number in range(count if run == 1 else length // run):
            known = values[number % count], index[number % count], reach
            if run == 1:
                fits = _look_up_run(*known, row[number::count], own[number::count])
            else:
                at = number * run
                fits = _look_up_run(*known, row[at : at + run], own[at : at + run])
            if not fits:
                return start
        if not _has_any(own):
            return start
    return len(bits)


@inline
def _widen_run(values: np.ndarray, codes: np.ndarray, bits: np.ndarray) -> None:
    for at in range(len(codes)):
        bits[at] = values[codes[at]]


@teamwork
def _widen_rows(
    first: int, stop: int, _: int, values: Any, length: int, run: int, codes: Any, bits: Any
) -> int:
    count = len(values)
    run = length if count == 1 else run
    for start in range(first * length, stop * length, length):
        own, row = codes[start : start + length], bits[start : start + length]
        if not _has_any(own):
            row[:] = 0
        elif run == 1:
            for channel in range(count):
                _widen_run(values[channel], own[channel::count], row[channel::count])
        else:
            for at in range(0, length, run):
                _widen_run(values[at // run % count], own[at : at + run], row[at : at + run])
    return 0


def _widen(team: Team, values: Any, length: int, run: int, codes: Any, bits: np.ndarray) -> None:
    _widen_rows(team, len(codes) // length, (values, length, run, codes, bits))
