"""Tensors that `multiprocessing` sends to another process.

Dense ones would share their memory there. Ours arrive as a copy, which is right only until either
side writes. So the copy refuses writes, and refuses reads once the original has been written.
"""

import math
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from puffer_ext.arrays.layout import Layout, dense_strides
from puffer_ext.arrays.shared import Levels, loaded
from puffer_ext.arrays.transfer import TensorRows, placed
from puffer_ext.errors import UsageError
from puffer_ext.store import HostStore, Store
from puffer_ext.store.base import holding


class StaleFlag:
    """One byte of shared memory, which the sender's store sets before its next write."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self._byte = torch.zeros(1, dtype=torch.uint8, device="cpu").share_memory_()

    @property
    def is_set(self) -> bool:
        return bool(self._byte)

    def before_source_changes(self) -> None:
        self._byte.fill_(1)


class Sending:
    """Is unpickled as `ReceivedRows`."""

    def __init__(self, rows: TensorRows, flag: StaleFlag) -> None:
        self._rows, self._flag = rows, flag

    def __reduce__(self) -> tuple[Any, ...]:
        rows = self._rows
        return _received, (rows.payload(), rows.like, rows.store.order.levels, self._flag)


_being_sent: WeakValueDictionary[tuple[TensorRows, StaleFlag], Sending] = WeakValueDictionary()


def sending(rows: TensorRows, flag: StaleFlag) -> Sending:
    """The same object while a pickler holds it, so that a pair is sent once."""
    return _being_sent.setdefault((rows, flag), Sending(rows, flag))


def flag_for(rows: TensorRows) -> StaleFlag:
    """All that is sent between two writes shares one."""
    store = rows.current_store()

    def follow() -> StaleFlag:
        if rows.stale_flag is None or rows.stale_flag.is_set:
            rows.stale_flag = StaleFlag()
        store.add_follower(rows.stale_flag)
        return rows.stale_flag

    return holding([store], follow)


def rows_of_own(rows: TensorRows, layout: Layout, values: Tensor) -> tuple[TensorRows, Layout]:
    """A small view's values, to be sent without the rest of its store."""
    count = math.prod(layout.lead)
    store = HostStore(max(1, count), 1, layout.item, rows.store.dtype, "none")
    own = TensorRows(store, rows.like)
    own.write(range(count), values)
    return own, Layout(layout.lead, layout.item, dense_strides(layout.lead))


class ReceivedRows(TensorRows):
    def __init__(self, store: Store, like: Tensor, flag: StaleFlag) -> None:
        super().__init__(store, like)
        self.stale_flag, self.can_lend = flag, False

    def current_store(self) -> Store:
        if self.stale_flag.is_set:
            raise RuntimeError(
                "The process that sent this compressed tensor has written to it since, and this "
                "copy cannot show that. Send it again, or send puffer_ext.compress(tensor)."
            )
        return self.store

    def write(self, slots: range | np.ndarray, *blocks: Tensor) -> None:
        raise UsageError(
            "This compressed tensor came from another process, which would not see the write. "
            "Write to copy.deepcopy(tensor), and send that back if it is needed there."
        )


def _received(payload: Any, like: Tensor, levels: Levels, flag: StaleFlag) -> ReceivedRows:
    store = loaded(payload, None, levels)
    return ReceivedRows(placed(store, like.device), like, flag)
