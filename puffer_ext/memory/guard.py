"""Refusing a store's growth while there is still memory to save it."""

from typing import ClassVar
from weakref import WeakSet

from puffer_ext.memory import limits
from puffer_ext.memory.limits import LastAnswer, size_text

# All stores together may grow by an allowance before the system is asked again. The allowance is a
# share of the free memory, within these two sizes. After STEP_BYTES, it is renewed every second.
STEP_BYTES, _MOST_UNASKED_BYTES = 1 << 22, 1 << 26
_MOST_UNASKED_SECONDS = 1.0
MOST_CREDIT = _MOST_UNASKED_BYTES // 4
_STEADY_BYTES = 1 << 20  # a full store's size may wander by so much without that being growth


class Guard:
    """The store takes each write's bytes from `credit`, and calls `check` once that is used up."""

    _all: ClassVar[WeakSet["Guard"]] = WeakSet()
    _unasked = 0  # by how much all stores have grown since a guard last asked the system

    def __init__(self, most_credit: int = MOST_CREDIT) -> None:
        self.credit, self._most_credit, self._held, self._usual = 0, most_credit, -1, 0
        Guard._all.add(self)
        # Much may have been allocated along with a new store, so the last answer is void.
        LastAnswer.size, Guard._unasked = 0, min(Guard._unasked, STEP_BYTES)

    def take_as_usual(self, held: int) -> None:
        """Growing to what a store was loaded with, or held in its last rollout, is no growth."""
        self._held = self._usual = held + _STEADY_BYTES

    def check(self, held: int, incoming: int) -> None:
        """Raise MemoryError if a store that is growing could take the reserve with that write."""
        if held > self._held:
            unasked = Guard._unasked + held - self._held
            is_stale = unasked >= STEP_BYTES and LastAnswer.age() > _MOST_UNASKED_SECONDS
            if is_stale or unasked + incoming >= _allowance():
                _require_reserve(incoming)
                unasked = 0
            Guard._unasked = unasked
        if held >= self._usual - 2 * _STEADY_BYTES:
            self._usual = 0  # the store has reached its usual size, so from here on it is growing
        self._held = max(self._usual, min(max(self._held, held), held + _STEADY_BYTES))
        self.credit = min(self._most_credit, max(STEP_BYTES, _allowance() // 4) // len(Guard._all))


def _allowance() -> int:
    share = (LastAnswer.size - limits.RESERVE) // limits.UNASKED_SHARE
    return max(STEP_BYTES, min(share, _MOST_UNASKED_BYTES))


def _require_reserve(incoming: int) -> None:
    if (room := LastAnswer.renew()).size < limits.RESERVE + incoming:
        raise MemoryError(
            f"{room}, and {size_text(limits.RESERVE)} is kept for sampling and saving"
        )


def out_of_memory(
    error: MemoryError, shape: tuple[int, ...], dense: int, held: int, cures: str
) -> MemoryError:
    if isinstance(error, limits.TooManyMappingsError):
        return error
    return MemoryError(
        f"Out of memory for observations of shape {shape}: {str(error) or 'allocation failed'}. "
        f"The store holds {size_text(held)}; dense storage would take {size_text(dense)}. {cures}"
    )
