"""Moving a store to a device."""

import numpy as np
import torch

from puffer_ext.device.storage import self_test
from puffer_ext.device.storage.narrowed import NarrowedDeviceStore
from puffer_ext.device.storage.store import DeviceStore, TensorStore, is_coded
from puffer_ext.engines.framing import is_image
from puffer_ext.engines.rows import RowType
from puffer_ext.engines.stacks import FLAT
from puffer_ext.errors import UsageError
from puffer_ext.store import HostStore, Store


def on_device(store: Store, device: torch.device, narrows: bool = False) -> Store:
    """A copy of it on that device. If the kernels fail there, it warns and gives the store.

    With `narrows`, float32 images are held as bytes while they fit, at a wait for each write.
    """
    if isinstance(store, TensorStore):
        return store
    if store.method.stage:
        raise UsageError(f"{store.method} cannot be stored on a device. Use 'auto' or 'delta'.")
    likes = [store]
    is_float = store.dtype == np.float32 and store.method.name != "none"
    if narrows and is_float and is_image(RowType(store.shape, np.uint8), FLAT):
        sizes = store.steps, store.envs, store.shape
        likes.insert(0, HostStore(*sizes, np.uint8, store.method, store.columns))
    for like in likes:
        if not self_test.passes(device, like.row_type.size, FLAT if is_coded(like) else None):
            return store
    empty = [DeviceStore(like, device) for like in likes]
    placed = NarrowedDeviceStore(*empty) if len(empty) > 1 else empty[0]
    placed.order = store.order
    placed.copy_rows(store.read, store.filled * store.columns * store.envs)
    return placed
