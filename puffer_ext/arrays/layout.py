"""Which slot stands behind each row of an array, through any reshaping of its leading axes."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]

_ALL = slice(None)


class Layout(NamedTuple):
    """Pickles hold these fields as a plain tuple, so they may only be added to."""

    lead: Shape  # the axes that pick a row
    item: Shape  # the axes within a row
    strides: Shape  # of `lead`, in slots, or in places of the first of `earlier`
    offset: int = 0
    # The (lead, strides, start) of layouts that strides alone could not reshape, the latest first.
    # The first pickles have no start there.
    earlier: tuple[tuple[Any, ...], ...] = ()
    start: int = 0  # the first row's place in the first of `earlier`

    @property
    def shape(self) -> Shape:
        return self.lead + self.item

    @property
    def levels(self) -> list[tuple[Shape, Shape, int]]:
        """As `Order` takes them."""
        earlier = ((lead, strides, sum(start)) for lead, strides, *start in self.earlier)
        *upper, (lead, strides, start) = (self.lead, self.strides, self.start), *earlier
        return [*upper, (lead, strides, start + self.offset)]

    def slots(self, coordinates: Sequence[Any]) -> np.ndarray:
        """For int64 coordinates that are in range, one for each leading axis. They broadcast."""
        return np.asarray(self.places(coordinates), np.int64)

    def places(self, coordinates: Sequence[Any]) -> Any:
        """The same in the coordinates' own kind of array."""
        places = _dot(coordinates, self.strides)
        start = self.start
        for lead, strides, *own_start in self.earlier:
            places, start = _dot(_unravel(places + start, lead), strides), sum(own_start)
        return places + self.offset if self.offset else places

    def run(self, index: Any) -> tuple[range, Shape] | None:
        """The slots and the leading shape of an index of integers and slices, if those slots are
        consecutive, as a step's are. None also for an index that is out of range.
        """
        lead, strides, axis = self.lead, self.strides, len(self.lead)
        if type(index) is int and axis and 0 <= index < lead[0] and not self.earlier:
            start = self.offset + index * strides[0]  # one step, which is the commonest index
            if axis == 1:
                return range(start, start + 1), ()
            if axis == 2 and strides[1] == 1 and lead[1]:
                return range(start, start + lead[1]), lead[1:]
        parts = index if type(index) is tuple else () if index is Ellipsis else (index,)
        if len(parts) > axis:
            return None
        shape: Shape = ()
        start, count, gap = self.start, 1, 1  # so many places, so far apart
        while axis:
            axis -= 1
            part, size = parts[axis] if axis < len(parts) else _ALL, lead[axis]
            if type(part) is slice:
                first, stop, step = part.indices(size)
                length = (stop - first + step - 1) // step
                if count == 1:
                    gap = strides[axis] * step
                if step < 1 or length < 1 or (length > 1 and strides[axis] * step != gap * count):
                    return None
                count, shape = count * length, (length, *shape)
            elif (type(part) is int or isinstance(part, np.integer)) and -size <= part < size:
                first = int(part) % size
            else:
                return None
            start += first * strides[axis]
        for lead, strides, *own_start in self.earlier:
            place = _unravel(start, lead)
            if count > 1:  # they must lie along one axis
                axis, passed = len(lead) - 1, 1
                while axis and passed * lead[axis] <= gap:
                    axis, passed = axis - 1, passed * lead[axis]
                if passed != gap or place[axis] + count > lead[axis]:
                    return None
                gap = strides[axis]
            start = _dot(place, strides) + sum(own_start)
        start += self.offset
        return (range(start, start + count), shape) if gap == 1 or count == 1 else None

    def sliced(self, parts: tuple[Any, ...]) -> "Layout | None":
        """None unless the index has only integers and forward slices, and takes whole rows."""
        if parts and parts[-1] is Ellipsis:
            parts = parts[:-1]
        count = len(self.lead)
        if len(parts) > count + len(self.item) or not all(map(is_everything, parts[count:])):
            return None
        lead, strides, moved = [], [], 0
        for part, size, stride in zip(parts, self.lead, self.strides, strict=False):
            if type(part) is int or isinstance(part, np.integer):
                moved += position(part, size) * stride
                continue
            if type(part) is not slice or (picked := range(size)[part]).step < 1:
                return None
            lead.append(len(picked))
            strides.append(stride * picked.step)
            moved += picked.start * stride
        rest = len(parts)
        picks = (*lead, *self.lead[rest:]), (*strides, *self.strides[rest:])
        return self.part(*picks, moved)

    def part(self, lead: Shape, strides: Shape, start: int) -> "Layout":
        """The rows at those strides from `start` on, all counted as `self.strides` count."""
        if self.earlier:
            return Layout(lead, self.item, strides, self.offset, self.earlier, self.start + start)
        return Layout(lead, self.item, strides, self.offset + start)

    def reshaped(self, shape: Shape) -> "Layout | None":
        """None unless some leading axes of `shape`, which has as many items, hold whole rows."""
        rows = math.prod(self.lead)
        splits = range(1 if self.lead else 0, len(shape) + 1)
        split = next((n for n in splits if math.prod(shape[:n]) == rows), None)
        if split is None:
            return None
        # Axes of one item pick rows or lie within them as they did before, where that is possible.
        if shape[split:] != self.item and shape[len(shape) - len(self.item) :] == self.item:
            split = max(split, len(shape) - len(self.item))
        lead, earlier, start = shape[:split], self.earlier, self.start
        if lead == self.lead:
            return self._replace(item=shape[split:])
        if self.strides != dense_strides(self.lead):
            earlier, start = ((self.lead, self.strides, start), *earlier), 0
        return Layout(lead, shape[split:], dense_strides(lead), self.offset, earlier, start)

    def transposed(self, axes: Sequence[int]) -> "Layout | None":
        """None if an axis within the rows would move. The axes count from 0."""
        count = len(self.lead)
        if list(axes[count:]) != list(range(count, len(axes))):
            return None
        return self.turned(axes[:count])

    def turned(self, axes: Sequence[int]) -> "Layout":
        """With the leading axes in that order."""
        lead, strides = (tuple(old[axis] for axis in axes) for old in (self.lead, self.strides))
        return self._replace(lead=lead, strides=strides)


def is_everything(part: Any) -> bool:
    return type(part) is slice and part == _ALL


def _dot(coordinates: Sequence[Any], strides: Shape) -> Any:
    terms = [at if step == 1 else at * step for at, step in zip(coordinates, strides, strict=True)]
    return sum(terms[1:], terms[0]) if terms else 0


def _unravel(places: Any, shape: Shape) -> list[Any]:
    coordinates = []
    for size in shape[:0:-1]:
        coordinates.append(places % size)
        places = places // size
    return [places, *coordinates[::-1]]


def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def position(index: Any, size: int) -> int:
    """One index, counted from the start."""
    number = operator.index(index)
    if not -size <= number < size:
        raise IndexError(f"Index {number} is out of bounds for an axis of size {size}.")
    return number % size


def positions(index: np.ndarray, size: int) -> np.ndarray:
    """Integers of any shape, as a new int64 array counted from the start."""
    picked = index.astype(np.int64)
    # Seen as unsigned, a negative index is too large, so one pass finds both kinds.
    if picked.size and np.maximum.reduce(picked.view(np.uint64), None) >= size:
        position(int(index.min()), size)
        position(int(index.max()), size)
        picked %= size
    return picked
