"""Frame stacks, found by comparing the bytes of consecutive observations."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from puffer_ext.codec.delta.records import LINE
from puffer_ext.codec.planes import PLANAR, Interleaving

MOST_FRAMES = 32  # a limit of the format: stored stores are checked against `possible_stacks`


@dataclass(frozen=True)
class Stack:
    """An observation's bytes as (pixels, frames, rest). With one pixel, frames lie end to end."""

    frames: int = 1
    pixels: int = 1

    def order(self, size: int) -> Interleaving:
        """How the frames lie in an observation of that many bytes."""
        if self.pixels == 1:
            return PLANAR
        return Interleaving(self.pixels, self.frames, size // (self.pixels * self.frames))


FLAT = Stack()


@lru_cache
def possible_stacks(shape: tuple[int, ...], size: int) -> tuple[Stack, ...]:
    """Stacks along the first and last axis of an observation of `size` bytes, the deepest first."""
    long = [length for length in shape if length > 1] or [1]
    axes = {1: long[0], math.prod(long[:-1]): long[-1]}  # pixels: length of the axis
    return tuple(
        Stack(frames, pixels)
        for frames in range(min(MOST_FRAMES, size // LINE), 1, -1)
        for pixels, length in axes.items()
        if length % frames == 0
    )


def find_stack(shape: tuple[int, ...], before: np.ndarray, after: np.ndarray) -> Stack | None:
    """The stack that slid by one frame between two observations, given as bytes."""
    for stack in possible_stacks(shape, before.size):
        rest = before.size // (stack.pixels * stack.frames)
        step = stack.frames * rest  # from one pixel to the next
        middle = stack.pixels // 2 * step + rest // 2
        if before.item(rest) != after.item(0) or before.item(middle + rest) != after.item(middle):
            continue  # which rules most out at once
        axes = stack.pixels, stack.frames, -1
        old, new = before.reshape(axes), after.reshape(axes)
        # A frame that equals its neighbour, as the sky's rows do, lines up under any shift.
        moved = np.array_equal(old[:, -1], new[:, -2]) and (old[:, -1] != old[:, -2]).any()
        if moved and np.array_equal(old[:, 1:], new[:, :-1]):
            return stack
    return None
