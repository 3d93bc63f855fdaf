"""Distinct numbers of items, as a range where they are consecutive and else as an int64 array."""

from collections.abc import Iterator

import numpy as np

Slots = range | np.ndarray


def as_array(slots: Slots) -> np.ndarray:
    if isinstance(slots, range):
        return np.arange(slots.start, slots.stop, dtype=np.int64)
    return slots


def as_index(slots: Slots) -> slice | np.ndarray:
    return slice(slots.start, slots.stop) if isinstance(slots, range) else slots


def compact(slots: np.ndarray) -> Slots:
    """As a range, if they are one."""
    if len(slots) and (np.diff(slots) == 1).all():
        return range(slots.item(0), slots.item(-1) + 1)
    return slots


def end_of(slots: Slots) -> int:
    """One more than the highest."""
    return slots.stop if isinstance(slots, range) else int(slots.max(initial=-1)) + 1


def last_of_each(slots: np.ndarray) -> np.ndarray:
    """Without those that come again later."""
    from_end = np.unique(slots[::-1], return_index=True)[1]
    return slots[np.sort(len(slots) - 1 - from_end)]


def runs(slots: Slots) -> Iterator[tuple[range, slice]]:
    """Each run of consecutive slots, and its places among them."""
    if isinstance(slots, range):
        yield from [(slots, slice(0, len(slots)))] if slots else ()
        return
    starts = np.flatnonzero(np.diff(slots, prepend=-2) != 1).tolist()
    for start, stop in zip(starts, [*starts[1:], len(slots)], strict=False):
        yield range(slots.item(start), slots.item(stop - 1) + 1), slice(start, stop)
