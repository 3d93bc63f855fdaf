"""Refusing a store's growth while there is still memory to save it."""

from time import monotonic
from typing import ClassVar
from weakref import WeakSet

from puffer_ext.memory import limits
from puffer_ext.memory.limits import size_text

# All stores together are given this much between two checks, or more while there is much room.
STEP_BYTES = 1 << 22
# Asking the system takes milliseconds, so while there is room they may take a share of it unasked.
_UNASKED_SHARE, _MOST_UNASKED_BYTES, _MOST_UNASKED_SECONDS = 16, 1 << 26, 1.0
MOST_CREDIT = _MOST_UNASKED_BYTES // 4
_STEADY_BYTES = 1 << 20  # by which a full store's size may wander without that being growth


class Guard:
    """The store takes each write's bytes from `credit`, and calls `check` once that is used up."""

    _all: ClassVar[WeakSet["Guard"]] = WeakSet()
    _allowance, _unasked, _asked_at = STEP_BYTES, 0, 0.0

    def __init__(self, most_credit: int = MOST_CREDIT) -> None:
        self.credit, self._most_credit, self._held, self._usual = 0, most_credit, -1, 0
        Guard._all.add(self)
        Guard._allowance, Guard._unasked = STEP_BYTES, min(Guard._unasked, STEP_BYTES)

    def take_as_usual(self, held: int) -> None:
        """Growing to what a store was loaded with, or held in its last rollout, is no growth."""
        self._held = self._usual = held + _STEADY_BYTES

    def check(self, held: int, incoming: int) -> None:
        """Raise MemoryError if a store that is growing could take the reserve with that write."""
        if held > self._held:
            unasked = Guard._unasked + held - self._held
            is_stale = (
                unasked >= STEP_BYTES and monotonic() > Guard._asked_at + _MOST_UNASKED_SECONDS
            )
            if is_stale or unasked + incoming >= Guard._allowance:
                Guard._allowance, unasked = _new_allowance(incoming), 0
            Guard._unasked = unasked
        self._usual *= held < self._usual - 2 * _STEADY_BYTES  # it has served once it is reached
        self._held = max(self._usual, min(max(self._held, held), held + _STEADY_BYTES))
        self.credit = min(
            self._most_credit, max(STEP_BYTES, Guard._allowance // 4) // len(Guard._all)
        )


def _new_allowance(incoming: int) -> int:
    room, Guard._asked_at = limits.headroom(), monotonic()
    if room.size < limits.RESERVE + incoming:
        Guard._allowance = STEP_BYTES
        raise MemoryError(
            f"{room}, and {size_text(limits.RESERVE)} is kept for sampling and saving"
        )
    return max(STEP_BYTES, min((room.size - limits.RESERVE) // _UNASKED_SHARE, _MOST_UNASKED_BYTES))


def out_of_memory(
    error: MemoryError, shape: tuple[int, ...], dense: int, held: int, cures: str
) -> MemoryError:
    if isinstance(error, limits.TooManyMappingsError):
        return error
    return MemoryError(
        f"Out of memory for observations of shape {shape}: {str(error) or 'allocation failed'}. "
        f"The store holds {size_text(held)}; dense storage would take {size_text(dense)}. {cures}"
    )
