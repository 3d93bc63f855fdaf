"""A FrameRing's compressed chunks as named arrays in a file."""

import numpy as np

from puffer_ext.errors import DamagedDataError
from puffer_ext.files.checks import Arrays, Json
from puffer_ext.store import FrameRing


def pack_ring(ring: FrameRing, prefix: str) -> tuple[Json, Arrays]:
    meta, arrays = ring.state()
    return meta, {f"{prefix}/{name}": array for name, array in arrays.items()}


def unpack_ring(
    meta: Json, arrays: Arrays, prefix: str, shape: tuple[int, ...], dtype: np.dtype, columns: int
) -> FrameRing:
    """Restore a ring, which must have `columns` columns of `shape`: (rows, envs, *obs)."""
    own = {
        name.removeprefix(f"{prefix}/"): array
        for name, array in arrays.items()
        if name.startswith(f"{prefix}/")
    }
    ring = FrameRing.from_state(meta, own)
    column = ring.column(0)
    found, expected = (column.shape, column.dtype, ring.columns), (shape, dtype, columns)
    if found != expected:
        raise DamagedDataError(f"{prefix!r} has shape, dtype and columns {found}, not {expected}")
    return ring
