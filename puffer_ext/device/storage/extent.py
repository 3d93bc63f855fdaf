"""A growing piece of a log on the device, whose use the host follows without waiting for it."""

from collections import deque
from contextlib import suppress
from typing import Any

import torch


class Extent:
    """Sizes are in words. Kernels count those in use in the first word.

    The host knows only a bound: the count that it saw last, plus the most that later writes took.
    """

    def __init__(self, address: torch.Tensor) -> None:
        """`address` is where kernels that read look for the extent."""
        self._address = address
        self._move_to(address.new_ones(1, dtype=torch.int32))
        self.written = self.users = 0  # slots
        self.seen = self.bound = 1
        self._reserved = 0  # in all
        self._counts: deque[tuple[torch.Tensor, Any, int]] = deque()  # on their way to the host

    def take(self, most: int) -> None:
        """Call this before a write of at most that size."""
        self.reserve(most)
        self._reserved, self.bound = self._reserved + most, self.bound + most

    def reserve(self, most: int) -> None:
        """Make room for a write of at most that size. It never waits for the write before it."""
        counts = self._counts
        while counts and (
            counts[0][1].query() or (len(counts) > 1 and self.bound + most > len(self.words))
        ):
            count, arrived, reserved = counts.popleft()
            arrived.synchronize()
            self.seen = int(count)
            self.bound = self.seen + self._reserved - reserved
        if self.bound + most > len(self.words):
            grown = self.words.new_empty(self.seen + self.seen // 4 + 2 * most + self._unseen)
            grown[: self.bound] = self.words[: self.bound]
            self._move_to(grown)

    @property
    def _unseen(self) -> int:
        return self.bound - self.seen

    def follow(self) -> None:
        """After a write: start to copy the count, if the room may soon run out."""
        if 3 * self._unseen >= len(self.words) - self.seen:
            backend = torch.get_device_module(self.words.device)
            count, arrived = self.words[0].to("cpu", non_blocking=True, copy=True), backend.Event()
            arrived.record(backend.current_stream(self.words.device))
            self._counts.append((count, arrived, self._reserved))

    def close(self) -> None:
        """Give back the room that was never used. This does wait for the device."""
        self._counts.clear()
        self.seen = self.bound = int(self.words[0])
        with suppress(torch.OutOfMemoryError):
            self._move_to(self.words[: self.seen].clone())

    def _move_to(self, words: torch.Tensor) -> None:
        try:
            self.words = words
        finally:  # a Ctrl-C must not leave the address of freed memory
            self._address.fill_(words.data_ptr())
