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
    # Compared first, since the ring sizes its tables by these.
    expected = {"rows": shape[0], "envs": shape[1], "shape": list(shape[2:]), "columns": columns}
    for name, value in (expected | {"dtype": dtype.str}).items():
        if meta.get(name) != value:
            raise DamagedDataError(f"{prefix!r} has {name} {meta.get(name)!r:.60}, not {value!r}")
    own = {
        name.removeprefix(f"{prefix}/"): array
        for name, array in arrays.items()
        if name.startswith(f"{prefix}/")
    }
    return FrameRing.from_state(meta, own)
