"""Array stand-ins over a ring, with the index forms that Stable-Baselines3 uses."""

import math
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from puffer_ext.store.indexing import StandIn, position, positions

if TYPE_CHECKING:
    from puffer_ext.store.ring.ring import FrameRing

_ALL = slice(None)


class RingView(StandIn):
    def __init__(self, ring: "FrameRing", column: int, shape: tuple[int, ...]) -> None:
        self.ring, self.column = ring, column
        self.shape, self.dtype = shape, ring.dtype

    @property
    def nbytes(self) -> int:
        """What the array would take. The ring's `stats` says what is held."""
        return math.prod(self.shape) * self.dtype.itemsize

    def slots(self, index: Any) -> np.ndarray:
        """The ring's slots that an index picks, in the shape of the result's leading axes."""
        raise NotImplementedError

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.ring.read(self.slots(index))

    def _slots(self, rows: Any, envs: Any) -> np.ndarray:
        ring = self.ring
        return np.asarray(rows * (ring.columns * ring.envs) + (envs + self.column * ring.envs))


class RingColumn(RingView):
    """(rows, envs, *obs), written as `[row] = batch`, read as `[rows]` or `[rows, envs]`."""

    def __init__(self, ring: "FrameRing", column: int) -> None:
        super().__init__(ring, column, (ring.rows, ring.envs, *ring.shape))

    def __setitem__(self, row: int, value: Any) -> None:
        self.ring.write(position(row, self.ring.rows), self.column, value)

    def slots(self, index: Any) -> np.ndarray:
        parts = index if isinstance(index, tuple) and index else (index,)
        rows, envs, *rest = parts if len(parts) > 1 else (*parts, _ALL)
        if len(rest) > len(self.ring.shape) or not all(_is_all(part) for part in rest):
            raise IndexError(
                f"Compressed observations are read whole, as [rows, envs], not as [{index!r}]."
            )
        if type(rows) is type(envs) is np.ndarray and rows.dtype.kind == envs.dtype.kind == "i":
            ring = self.ring
            with suppress(ValueError):  # negative or out of range, which the general way sorts out
                sizes = ring.rows, ring.columns, ring.envs
                return np.asarray(np.ravel_multi_index((rows, self.column, envs), sizes))
        picked_rows = positions(rows, self.ring.rows)
        picked_envs = positions(slice(self.ring.envs) if _is_all(envs) else envs, self.ring.envs)
        if isinstance(rows, slice) or isinstance(envs, slice):
            picked_rows = picked_rows.reshape(picked_rows.shape + (1,) * picked_envs.ndim)
        return self._slots(picked_rows, picked_envs)

    def flattened(self) -> "FlatColumn":
        return FlatColumn(self.ring, self.column)


class FlatColumn(RingView):
    """(envs * rows, *obs), one env after another, as SB3's `swap_and_flatten` orders them."""

    def __init__(self, ring: "FrameRing", column: int) -> None:
        super().__init__(ring, column, (ring.envs * ring.rows, *(ring.shape or (1,))))

    def slots(self, index: Any) -> np.ndarray:
        envs, rows = np.divmod(positions(index, len(self)), self.ring.rows)
        return self._slots(rows, envs)

    def __getitem__(self, index: Any) -> np.ndarray:
        observations = super().__getitem__(index)
        return observations if self.ring.shape else observations[..., None]


def _is_all(index: Any) -> bool:
    return isinstance(index, slice) and index == _ALL
