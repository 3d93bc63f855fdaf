"""Refusing a store's growth while there is still memory to save it."""

from typing import ClassVar
from weakref import WeakSet

from puffer_ext.store.memory import limits
from puffer_ext.store.memory.limits import size_text

# All stores together are given this much between two looks, and may grow by as much unchecked.
STEP_BYTES = 1 << 22
_STEADY_BYTES = 1 << 20  # by which a full store's size may wander without that being growth


class Guard:
    """The store takes each write's bytes from `credit`, and calls `check` once that is used up."""

    _all: ClassVar[WeakSet["Guard"]] = WeakSet()
    _unchecked = 0

    def __init__(self, most_credit: int = STEP_BYTES) -> None:
        self.credit, self._most_credit = 0, most_credit
        self._held = -1
        Guard._all.add(self)

    def check(self, held: int, incoming: int) -> None:
        """Raise MemoryError if a store that is growing could take the reserve with that write."""
        if held > self._held:
            unchecked = Guard._unchecked + held - self._held
            if unchecked + incoming >= STEP_BYTES:
                if (room := limits.headroom()).size < limits.RESERVE + incoming:
                    reserve = size_text(limits.RESERVE)
                    raise MemoryError(f"{room}, and {reserve} is kept for sampling and saving")
                unchecked = 0
            Guard._unchecked = unchecked
        self._held = min(max(self._held, held), held + _STEADY_BYTES)
        self.credit = min(self._most_credit, STEP_BYTES // len(Guard._all))


def out_of_memory(
    error: MemoryError, shape: tuple[int, ...], dense: int, held: int, cures: str
) -> MemoryError:
    return MemoryError(
        f"Out of memory for observations of shape {shape}: {str(error) or 'allocation failed'}. "
        f"The store holds {size_text(held)}; dense storage would take {size_text(dense)}. {cures}"
    )
