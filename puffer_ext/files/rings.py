"""A FrameRing's compressed chunks as named arrays in a file."""

import io
from collections.abc import Iterable

import numpy as np

from puffer_ext.errors import DamagedDataError
from puffer_ext.files import checks, container
from puffer_ext.files.checks import Arrays, Json
from puffer_ext.store import FrameRing, Ring

KIND = "observations"


def pack_ring(ring: Ring, prefix: str) -> tuple[Json, Arrays]:
    meta, arrays = ring.state()
    return meta, {f"{prefix}/{name}": array for name, array in arrays.items()}


def pack_rings(rings: Iterable[Ring]) -> tuple[list[Json], Arrays]:
    """The rings of one observation's parts."""
    packed = [pack_ring(ring, f"observations.{n}") for n, ring in enumerate(rings)]
    chunks = {name: array for _, arrays in packed for name, array in arrays.items()}
    return [meta for meta, _ in packed], chunks


def unpack_ring(
    meta: Json, arrays: Arrays, prefix: str, shape: tuple[int, ...], dtype: np.dtype, columns: int
) -> FrameRing:
    """Restore a ring, which must have `columns` columns of `shape`: (rows, envs, *obs)."""
    # Compared first, since the ring sizes its tables by these.
    expected = {"rows": shape[0], "envs": shape[1], "shape": list(shape[2:]), "columns": columns}
    for name, value in (expected | {"dtype": dtype.str}).items():
        if meta.get(name) != value:
            raise DamagedDataError(f"{prefix!r} has {name} {meta.get(name)!r:.60}, not {value!r}")
    return _restored(meta, arrays, prefix)


def _restored(meta: Json, arrays: Arrays, prefix: str) -> FrameRing:
    own = {
        name.removeprefix(f"{prefix}/"): array
        for name, array in arrays.items()
        if name.startswith(f"{prefix}/")
    }
    return FrameRing.from_state(meta, own)


def dump_rings(rings: Iterable[Ring]) -> bytes:
    """The bytes of a file of only those rings, so that a pickle names no class of the core."""
    metas, arrays = pack_rings(rings)
    file = io.BytesIO()
    container.write(file, container.Contents(KIND, {"observations": metas}, arrays), "Pickling")
    return file.getvalue()


def load_rings(payload: bytes) -> list[FrameRing]:
    with checks.naming("The pickled buffer"):
        _, meta, arrays = container.read(io.BytesIO(payload), KIND, "Unpickling")
        metas = checks.field(meta, "observations", list)
        return [_restored(ring, arrays, f"observations.{n}") for n, ring in enumerate(metas)]
