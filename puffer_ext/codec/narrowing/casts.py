"""Numbers that a narrower type holds as well. No cast takes NaN, or a float below 2 ** -126, since
processors and their settings differ in what they make of those.
"""

from functools import cache
from typing import Any

import numba
import numpy as np
from numba import types

from puffer_ext.codec.narrowing.base import Narrowing, aligned_view
from puffer_ext.codec.planes import Interleaving
from puffer_ext.codec.runtime import simd
from puffer_ext.codec.runtime.jit import Kernel, inline
from puffer_ext.codec.runtime.teams import TEAM, Team, team_for, teamwork

_INTEGER, _WHOLE, _UNIT, _BFLOAT16, _FLOAT16, _FLOAT32 = range(6)
# The narrowest first. Floats are held as the unsigned integers that have their bits.
_CASTS = {
    "uint8": (_WHOLE, np.uint8),
    "int8": (_WHOLE, np.int8),
    "uint8/255": (_UNIT, np.uint8),
    "uint16": (_WHOLE, np.uint16),
    "int16": (_WHOLE, np.int16),
    "bfloat16": (_BFLOAT16, np.uint16),
    "float16": (_FLOAT16, np.uint16),
    "int32": (_WHOLE, np.int32),
    "float32": (_FLOAT32, np.uint32),
}
CAST_NAMES = tuple(_CASTS)
_CHECKED_TOGETHER = 4096
_LEAST_NORMAL, _LEAST_NORMAL_HALF = np.float32(2.0**-126), np.float32(2.0**-14)
_HALF_UNIT, _HALF_UNITS = np.float32(2.0**-24), np.float32(2.0**24)  # of the subnormal ones
_HALF_BIAS = (127 - 15) << 23


class Cast(Narrowing):
    def __init__(self, name: str, wide: np.dtype) -> None:
        kind, narrow = _CASTS[name]
        super().__init__(wide, np.dtype(narrow))
        self.name, self._kind = name, kind if wide.kind == "f" else _INTEGER
        # Unsigned integers are narrowed as the signed ones are that have their bits.
        self._seen_as = np.dtype(f"i{wide.itemsize}") if wide.kind == "u" else wide
        self._narrow_kernel, self._widen_kernel = _kernels(self._kind, self._seen_as, self.narrow)

    def could_fit(self, values: np.ndarray) -> bool:
        """NumPy's guess, which saves compiling kernels for the casts that do not."""
        with np.errstate(all="ignore"):
            if self._kind == _UNIT:
                back = np.rint(values * 255).astype(self.narrow).astype(self.wide) / 255
            elif self._kind == _BFLOAT16:
                back = (values.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)
            else:
                back = values.astype(self.name)
            return back.astype(self.wide).tobytes() == values.tobytes()

    def covers(self, other: Narrowing | None) -> bool:
        if not isinstance(other, Cast) or other is self:
            return other is self
        if "bfloat16" in (self.name, other.name):
            return other.name in ("uint8", "int8") or self.name == "float32"
        return _UNIT not in (self._kind, other._kind) and np.can_cast(other.name, self.name)

    def narrowed(self, data: np.ndarray, order: Interleaving) -> np.ndarray | None:
        values = aligned_view(data, self._seen_as)
        small = np.empty(len(values), self.narrow)
        fits = self._narrow_kernel.unchecked(self._kind, values, small)
        return small.view(np.uint8) if fits else None

    def _widen(self, data: np.ndarray, out: np.ndarray) -> None:
        small, values = data.view(self.narrow), out.view(self._seen_as)
        self._widen_kernel.unchecked(team_for(len(out)), self._kind, small, values)


@cache
def casts_for(wide: np.dtype) -> dict[str, Cast]:
    """By name, the narrowest first."""
    if wide.isnative and wide.kind in "iu":
        names = [name for name, (kind, _) in _CASTS.items() if kind == _WHOLE]
    else:
        names = [*_CASTS] if wide in (np.float32, np.float64) else []
    return {
        name: Cast(name, wide)
        for name in names
        if np.dtype(narrow := _CASTS[name][1]).itemsize < wide.itemsize
        and np.can_cast(narrow, wide)
    }


@cache
def _kernels(kind: int, wide: np.dtype, narrow: np.dtype) -> tuple[Kernel, Kernel]:
    given, made = (
        [types.Array(numba.from_dtype(own), 1, "C", readonly=flag) for own in (wide, narrow)]
        for flag in (True, False)
    )
    constant = types.literal(kind)  # so that a kernel has only its own kind's code
    return (
        Kernel(_narrow, (constant, given[0], made[1])),
        Kernel(_widen, (TEAM, constant, given[1], made[0])),
    )


@inline
def _to_small(kind: int, value: Any, wide: np.ndarray) -> Any:
    """Any integer will do for a value that does not fit."""
    number = wide.dtype.type
    if kind == _INTEGER:
        return np.int32(value)
    if kind == _UNIT:
        value = number(value * number(255) + number(0.5))
    if kind <= _UNIT:
        return np.int32(value if abs(value) < number(2**31) else number(0))
    single = np.float32(value)
    bits, size = np.int32(simd.bits_of(single)), abs(single)
    if kind == _FLOAT16:
        half = np.int32(((bits & 0x7FFFFFFF) - _HALF_BIAS) >> 13)
        tiny = np.int32((size if size < _LEAST_NORMAL_HALF else np.float32(0)) * _HALF_UNITS)
        half = tiny if size < _LEAST_NORMAL_HALF else np.int32(min(half, np.int32(0x7C00)))
        return np.int32(half | (bits >> 16) & 0x8000)
    bits = bits if size >= _LEAST_NORMAL else np.int32(bits & -0x80000000)
    return np.int32(bits >> 16) if kind == _BFLOAT16 else bits


@inline
def _to_wide(kind: int, small: Any, wide: np.ndarray) -> Any:
    number = wide.dtype.type
    if kind <= _WHOLE:
        return number(small)
    if kind == _UNIT:
        return number(number(small) / number(255))
    bits = np.uint32(small)
    if kind == _BFLOAT16:
        bits = np.uint32(bits << 16)
    elif kind == _FLOAT16:
        size = np.int32(bits & 0x7FFF)
        normal = np.uint32((size << 13) + (_HALF_BIAS if size < 0x7C00 else 2 * _HALF_BIAS))
        tiny = np.uint32(simd.bits_of(np.float32(size) * _HALF_UNIT))
        bits = np.uint32((normal if size >= 0x400 else tiny) | np.uint32((bits & 0x8000) << 16))
    return number(np.uint32(bits).view(np.float32))


def _narrow(kind: int, values: np.ndarray, small: np.ndarray) -> bool:
    for start in range(0, len(values), _CHECKED_TOGETHER):
        stop = start + _CHECKED_TOGETHER
        given, made, differs = values[start:stop], small[start:stop], np.uint32(0)
        for at in range(len(given)):
            value = given[at]
            made[at] = own = small.dtype.type(_to_small(kind, value, values))
            wrong = simd.bits_of(_to_wide(kind, own, values)) ^ simd.bits_of(value)
            differs = np.uint32(differs | np.uint32(wrong) | np.uint32(wrong >> np.uint64(32)))
        if differs:
            return False
    return True


@teamwork
def _widen_some(start: int, stop: int, _: int, kind: int, small: Any, values: np.ndarray) -> int:
    given, made = small[start:stop], values[start:stop]
    for at in range(len(given)):
        made[at] = _to_wide(kind, given[at], values)
    return 0


def _widen(team: Team, kind: int, small: np.ndarray, values: np.ndarray) -> None:
    _widen_some(team, len(small), (kind, small, values))
