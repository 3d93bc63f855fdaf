"""The order in which a dense array would have a store's rows in memory."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from puffer_ext.memory.slots import Slots

Shape = tuple[int, ...]
Level = tuple[Shape, Shape, int]  # sizes, their strides, and the start


class Order:
    """A row's *place* is its number in that order.

    The first level turns a place into a number, by splitting it into its sizes and adding up its
    strides. Each further level does the same to that number, and the last gives the slot. Both
    methods take an integer or an int64 array.
    """

    def __init__(self, levels: Sequence[Level]) -> None:
        self.levels = tuple(levels)
        self.rows = math.prod(levels[0][0])
        self._forward = [(_axes(sizes, strides), start) for sizes, strides, start in levels]
        self._backward = [
            (sorted(axes, reverse=True), start) for axes, start in self._forward[::-1]
        ]
        axes = self._forward[0][0]
        self._run_length = axes[0][1] if len(levels) == 1 and axes and axes[0][0] == 1 else 1
        self.is_as_slots = self._run_length == self.rows and levels[-1][2] == 0 and len(levels) == 1

    def is_like(self, other: "Order") -> bool:
        return self._forward == other._forward

    def slots(self, places: Any) -> Any:
        for axes, start in self._forward:
            numbers = places * 0 + start
            for stride, size, passed in axes:
                numbers += places // passed % size * stride
            places = numbers
        return places

    def places(self, slots: Any) -> Any:
        if self.is_as_slots:
            return slots
        for axes, start in self._backward:
            rest, slots = slots - start, slots * 0
            for stride, _, passed in axes:
                steps, rest = divmod(rest, stride)
                slots += steps * passed
        return slots

    def is_run(self, place: int, count: int) -> bool:
        """Whether so many places from there on are sure to have consecutive slots."""
        return place % self._run_length + count <= self._run_length

    def slots_between(self, start: int, stop: int) -> Slots:
        """The slots of the places from `start` to `stop`."""
        if self.is_run(start, stop - start):
            first = self.slots(start)
            return range(first, first + stop - start)
        return self.slots(np.arange(start, stop, dtype=np.int64))


def merged_axes(sizes: Shape, strides: Shape) -> list[tuple[int, int]]:
    """The (size, stride) of the fewest axes that give the same numbers, the innermost first."""
    merged: list[tuple[int, int]] = []
    for size, stride in zip(sizes[::-1], strides[::-1], strict=True):
        if merged and stride == merged[-1][0] * merged[-1][1]:
            merged[-1] = merged[-1][0] * size, merged[-1][1]
        elif size > 1:
            merged.append((size, stride))
    return merged


def _axes(sizes: Shape, strides: Shape) -> list[tuple[int, int, int]]:
    """Each axis's stride and size, and the places that one step along it passes."""
    axes, passed = [], 1
    for size, stride in merged_axes(sizes, strides):
        axes.append((stride, size, passed))
        passed *= size
    return axes
