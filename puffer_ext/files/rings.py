"""A FrameRing's compressed chunks as named arrays in a file."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from puffer_ext.errors import DamagedDataError
from puffer_ext.files import checks, container, payloads
from puffer_ext.files.checks import Arrays, Json
from puffer_ext.store import FrameRing, Ring
from puffer_ext.store.checks import Exported, under
from puffer_ext.store.ring.base import holding
from puffer_ext.store.ring.narrowed import NarrowedRing

KIND = "observations"


def pack_ring(ring: Ring, prefix: str) -> tuple[Json, Exported]:
    """Call this, and read the arrays, within `holding`."""
    meta, arrays = ring.export()
    return meta, {f"{prefix}/{name}": array for name, array in arrays.items()}


def pack_rings(rings: Iterable[Ring]) -> tuple[list[Json], Exported]:
    """The rings of one observation's parts."""
    packed = [pack_ring(ring, f"observations.{n}") for n, ring in enumerate(rings)]
    chunks = {name: array for _, arrays in packed for name, array in arrays.items()}
    return [meta for meta, _ in packed], chunks


def unpack_ring(
    meta: Json,
    arrays: Arrays,
    prefix: str,
    shape: tuple[int, ...],
    dtype: np.dtype,
    columns: int,
    folder: Path | None = None,
) -> FrameRing:
    """Restore a ring, which must have `columns` columns of `shape`: (rows, envs, *obs)."""
    # Compared first, since the ring sizes its tables by these.
    expected = {"rows": shape[0], "envs": shape[1], "shape": list(shape[2:]), "columns": columns}
    for name, value in (expected | {"dtype": dtype.str}).items():
        if meta.get(name) != value:
            raise DamagedDataError(f"{prefix!r} has {name} {meta.get(name)!r:.60}, not {value!r}")
    return FrameRing.from_state(meta, under(prefix, arrays), folder)


def _restored(meta: Any, arrays: Arrays, folder: Path | None) -> Ring:
    if not (isinstance(meta, dict) and "narrowed" in meta):
        return FrameRing.from_state(meta, arrays, folder)
    narrow, wide = (
        FrameRing.from_state(checks.field(meta, name, dict), under(name, arrays), folder)
        for name in ("narrow", "wide")
    )
    return NarrowedRing.from_parts(meta, arrays, narrow, wide)


def dump_rings(rings: Iterable[Ring], folder: Path | None = None) -> Any:
    """The payload of a file of only those rings, so that a pickle names no class of the core."""
    return _with_contents(rings, {}, lambda contents: payloads.dump(contents, "Pickling", folder))


def write_rings(file: BinaryIO, rings: Iterable[Ring], meta: Json) -> None:
    _with_contents(rings, meta, lambda contents: container.write(file, contents, "Saving"))


def _with_contents(
    rings: Iterable[Ring], meta: Json, use: Callable[[container.Contents], Any]
) -> Any:
    held = list(rings)

    def export() -> Any:
        metas, arrays = pack_rings(held)
        return use(container.Contents(KIND, meta | {"observations": metas}, arrays))

    return holding(held, export)


def load_rings(payload: payloads.Payload, folder: Path | None = None) -> list[Any]:
    with checks.naming("The pickled buffer"), payloads.opened(payload) as file:
        return read_rings(file, folder, "Unpickling")[0]


def read_rings(
    file: BinaryIO, folder: Path | None, label: str = "Loading"
) -> tuple[list[Ring], Json]:
    _, meta, arrays = container.verify(file, KIND, label)
    metas = checks.field(meta, "observations", list)
    return [
        _restored(ring, under(f"observations.{n}", arrays), folder) for n, ring in enumerate(metas)
    ], meta
