"""Stores as named arrays in a file or a pickle."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from puffer_ext.engines.checks import Exported, under
from puffer_ext.errors import DamagedDataError
from puffer_ext.files import checks, container, payloads
from puffer_ext.files.checks import Arrays, Json
from puffer_ext.legacy import two_stores
from puffer_ext.store import HostStore, Store
from puffer_ext.store.base import holding

KIND = "observations"


def pack_store(store: Store, prefix: str) -> tuple[Json, Exported]:
    """Call this, and read the arrays, within `holding`."""
    meta, arrays = store.export()
    return meta, {f"{prefix}/{name}": array for name, array in arrays.items()}


def pack_stores(stores: Iterable[Store]) -> tuple[list[Json], Exported]:
    """The stores of one observation's parts."""
    packed = [pack_store(store, f"observations.{n}") for n, store in enumerate(stores)]
    chunks = {name: array for _, arrays in packed for name, array in arrays.items()}
    return [meta for meta, _ in packed], chunks


def unpack_store(
    meta: Json,
    arrays: Arrays,
    prefix: str,
    shape: tuple[int, ...],
    dtype: np.dtype,
    columns: int,
    folder: Path | None = None,
) -> HostStore:
    """Restore a store, which must have `columns` columns of `shape`: (steps, envs, *obs)."""
    # Compared first, since the store sizes its tables by these.
    expected = {"rows": shape[0], "envs": shape[1], "shape": list(shape[2:]), "columns": columns}
    for name, value in (expected | {"dtype": dtype.str}).items():
        if meta.get(name) != value:
            raise DamagedDataError(f"{prefix!r} has {name} {meta.get(name)!r:.60}, not {value!r}")
    return HostStore.from_state(meta, under(prefix, arrays), folder)


def restored(meta: Any, arrays: Arrays, folder: Path | None) -> Store:
    """Only version 2 of the state has "narrowed", for float32 images in two stores."""
    if not (isinstance(meta, dict) and "narrowed" in meta):
        return HostStore.from_state(meta, arrays, folder)
    narrow, wide = (
        HostStore.from_state(checks.field(meta, name, dict), under(name, arrays), folder)
        for name in ("narrow", "wide")
    )
    return two_stores.as_one_store(meta, arrays, narrow, wide)


def dump_stores(stores: Iterable[Store], folder: Path | None = None) -> Any:
    """The payload of a file of only those stores, so that a pickle names no class of the core."""
    return _with_contents(stores, lambda contents: payloads.dump(contents, "Pickling", folder))


def write_stores(
    file: BinaryIO,
    stores: Iterable[Store],
    meta: Json,
    kind: str = KIND,
    others: Arrays | None = None,
) -> None:
    """`others` are further arrays."""

    def write(contents: container.Contents) -> None:
        arrays = contents.arrays | (others or {})
        container.write(file, container.Contents(kind, meta | contents.meta, arrays), "Saving")

    _with_contents(stores, write)


def _with_contents(stores: Iterable[Store], use: Callable[[container.Contents], Any]) -> Any:
    held = list(stores)

    def export() -> Any:
        metas, arrays = pack_stores(held)
        return use(container.Contents(KIND, {"observations": metas}, arrays))

    return holding(held, export)


def load_stores(payload: payloads.Payload, folder: Path | None = None) -> list[Any]:
    with checks.naming("The pickled buffer"), payloads.opened(payload) as file:
        return read_stores(file, folder, "Unpickling")[0]


def read_stores(
    file: BinaryIO, folder: Path | None, label: str = "Loading"
) -> tuple[list[Store], Json]:
    _, meta, arrays = container.verify(file, KIND, label)
    metas = checks.field(meta, "observations", list)
    return [
        restored(store, under(f"observations.{n}", arrays), folder) for n, store in enumerate(metas)
    ], meta
