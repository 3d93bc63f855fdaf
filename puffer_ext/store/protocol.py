"""What every way of holding observations offers. tests/core/test_contract.py holds each to it."""

from typing import Any, Protocol

import numpy as np

from puffer_ext.codec import Packed

Slots = range | np.ndarray


class Storage(Protocol):
    """Numbered slots, each holding a row of `size` bytes. A slot that was never written is zeros.

    A storage has no lock: its store lets in many readers or one writer.
    """

    @property
    def held_bytes(self) -> int:
        """All the memory that it keeps resident."""

    def write(self, slots: Slots, rows: np.ndarray) -> None:
        """Copy (len(slots), size) bytes into ascending slots. A range may take a faster way."""

    def erase(self, slots: range) -> None:
        """Make consecutive slots zeros again."""

    def read(self, ids: np.ndarray, run: int = 1) -> np.ndarray:
        """New, aligned (ids.size * run, size) bytes: `run` slots from each `id * run` on.

        Ids that are likely to share their bytes decode faster in one column of a 2-D array.
        """

    def pack(self, ids: np.ndarray, run: int = 1) -> Packed | None:
        """The same rows, still coded, for another decoder. None if only `read` can give them."""

    def check(self) -> None:
        """Assert its invariants."""


def slots_of(ids: np.ndarray, run: int) -> np.ndarray:
    """Every slot that `read(ids, run)` covers."""
    return (
        ids if run == 1 else np.add.outer(ids.ravel() * run, np.arange(run, dtype=np.int64)).ravel()
    )


def as_array(slots: Slots) -> np.ndarray:
    return (
        np.arange(slots.start, slots.stop, slots.step, dtype=np.int64)
        if isinstance(slots, range)
        else slots
    )


def consecutive(slots: Slots, rows: Any) -> list[tuple[range, Any]]:
    """Ascending slots and their rows, cut wherever a slot is left out."""
    if not len(slots):
        return []
    if isinstance(slots, range) and slots.step == 1:
        return [(slots, rows)]
    slots = as_array(slots)
    starts = [0, *(np.flatnonzero(np.diff(slots) != 1) + 1).tolist()]
    return [
        (range(slots.item(start), slots.item(stop - 1) + 1), rows[start:stop])
        for start, stop in zip(starts, [*starts[1:], len(slots)], strict=True)
    ]
