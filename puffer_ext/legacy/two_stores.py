"""Version 1 of narrowed float32 images, which were a uint8 store beside a float32 one.

They are described as {"narrowed": 1, "narrow": store, "wide": store}, with arrays under narrow/ and
wide/. The bool array is_wide, if present, marks the filled slots that the second holds.
"""

import numpy as np

from puffer_ext.engines.checks import Arrays, Json, require_version
from puffer_ext.errors import DamagedDataError
from puffer_ext.store.host import HostStore


def as_one_store(meta: Json, arrays: Arrays, narrow: HostStore, wide: HostStore) -> HostStore:
    """One store that has the rows of both."""
    require_version(meta["narrowed"], 1, "its float32 images have")
    sizes = "steps", "envs", "columns", "shape"
    alike = all(getattr(narrow, name) == getattr(wide, name) for name in sizes)
    if not alike or (narrow.dtype, wide.dtype) != (np.uint8, np.float32):
        raise DamagedDataError("the two stores of its float32 images do not match")
    count = max(narrow.filled, wide.filled) * wide.columns * wide.envs
    flags = arrays.get("is_wide", np.broadcast_to(False, count))
    if (flags.dtype, flags.shape) != (bool, (count,)):
        raise DamagedDataError("it does not say which store has each image")

    store = HostStore(
        wide.steps, wide.envs, wide.shape, wide.dtype, wide.method, wide.columns, wide.folder
    )

    def read(slots: np.ndarray) -> np.ndarray:
        rows, is_wide = narrow.read(slots).astype(np.float32), flags[slots[0] : slots[-1] + 1]
        rows[is_wide] = wide.read(slots[is_wide])
        return rows

    store.copy_rows(read, count)
    return store
