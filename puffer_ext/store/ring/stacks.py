"""Frame stacks, found by comparing the bytes of consecutive observations."""

import math
from dataclasses import dataclass

import numpy as np

from puffer_ext.codec.delta.planes import to_planes
from puffer_ext.codec.delta.records import LINE

MOST_FRAMES = 32  # a limit of the format: stored rings are checked against `possible_stacks`


@dataclass(frozen=True)
class Stack:
    """An observation's bytes as (pixels, frames, rest). With one pixel, frames lie end to end."""

    frames: int = 1
    pixels: int = 1

    def split(self, rows: np.ndarray) -> np.ndarray:
        """(count, size) bytes, with each row's frames end to end, the oldest first."""
        return rows if self.pixels == 1 else to_planes(rows, self.pixels, self.frames)

    def join(self, rows: np.ndarray) -> np.ndarray:
        """Undo `split`, in place."""
        if self.pixels > 1 and rows.size:
            cell = np.dtype((np.void, rows.shape[1] // (self.pixels * self.frames)))
            for part in np.array_split(rows.view(cell), min(len(rows), 1 + (rows.size >> 18))):
                planes = part.reshape(-1, self.frames, self.pixels).copy()
                for frame in range(self.frames):
                    part[:, frame :: self.frames] = planes[:, frame]
        return rows


FLAT = Stack()


def possible_stacks(shape: tuple[int, ...], size: int) -> list[Stack]:
    """Stacks along the first and last axis of an observation of `size` bytes, the deepest first."""
    long = [length for length in shape if length > 1] or [1]
    axes = {1: long[0], math.prod(long[:-1]): long[-1]}  # pixels: length of the axis
    return [
        Stack(frames, pixels)
        for frames in range(min(MOST_FRAMES, size // LINE), 1, -1)
        for pixels, length in axes.items()
        if length % frames == 0
    ]


def find_stack(shape: tuple[int, ...], before: np.ndarray, after: np.ndarray) -> Stack | None:
    """The stack that slid by one frame between two observations, given as bytes."""
    for stack in possible_stacks(shape, before.size):
        axes = stack.pixels, stack.frames, -1
        old, new = before.reshape(axes), after.reshape(axes)
        if not np.array_equal(old[:, -1], new[:, -2]):
            continue
        kept = new[:, :-1]
        # Frames that did not move line up under any shift, and prove nothing.
        if np.array_equal(old[:, 1:], kept) and (kept != old[:, :-1]).any():
            return stack
    return None
