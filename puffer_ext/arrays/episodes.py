"""`compress`: a read-only, compressed copy of an array. See docs/episodes.md."""

import mmap
import sys
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from puffer_ext.arrays.layout import Layout, Shape
from puffer_ext.arrays.ndarray import StoredArray
from puffer_ext.arrays.shared import Shared
from puffer_ext.codec import parse_method
from puffer_ext.engines.pieces import blocks
from puffer_ext.engines.rows import RowType
from puffer_ext.errors import UsageError
from puffer_ext.forking import unforked
from puffer_ext.memory.mappings import trim_heap
from puffer_ext.store.episode_writer import EpisodeWriter
from puffer_ext.store.episodes import EpisodeStore

_MOST_UNTRIMMED_BYTES = 1 << 26


def compress(array: Any, compression: str = "auto") -> Any:
    """Make a read-only, compressed copy of an array whose first axis is time.

    Args:
        array: A tensor, or whatever NumPy takes. An array in a file, such as a `np.memmap` or an
            h5py dataset, is read 4 MB at a time.
        compression: The name of a method. `auto` favours quick reads, and a compressor such as
            `zstd3` favours memory.

    Returns:
        A tensor for a tensor, and else a NumPy array. Its rows are read-only too. Its bytes stay
        on the host, even for a CUDA tensor.

    Raises:
        UsageError: The array holds objects, is masked or ragged, or has no axis.
    """
    method, torch = parse_method(compression), sys.modules.get("torch")
    is_tensor = torch is not None and isinstance(array, torch.Tensor)
    as_numpy: Any
    if is_tensor:
        with unforked:
            from puffer_ext.arrays import transfer

        dtype, as_numpy = transfer.held_as(array.dtype), transfer.as_held
    else:
        array = _sliceable(array)
        dtype, as_numpy = array.dtype, np.asarray
    if not array.shape:
        raise UsageError(
            f"{array!r:.60} has no axis of time. Give an array with a row for each step."
        )
    steps, row = array.shape[0], RowType(array.shape[1:], dtype)
    writer = EpisodeWriter(row, steps, method)
    for piece in _pieces(array, writer.piece_rows):
        writer.add(as_numpy(piece))
    store = EpisodeStore(writer.finish())
    _Heap.note(steps * row.size)
    layout = _layout(steps, store.shape)
    if not is_tensor:
        return StoredArray(store, layout, Shared(store))
    with unforked:
        from puffer_ext.arrays.tensor import StoredTensor

    return StoredTensor.of(transfer.rows_for(store, array.new_empty(0).detach()), layout)


class _Heap:
    """An episode's small objects land in the hole that the array before it left, and the next
    array no longer fits there. So the heap grows by each array's size, unless it is trimmed.
    """

    _untrimmed = 0

    @classmethod
    def note(cls, compressed_bytes: int) -> None:
        cls._untrimmed += compressed_bytes
        if cls._untrimmed > _MOST_UNTRIMMED_BYTES:
            cls._untrimmed = 0
            trim_heap()


def _sliceable(array: Any) -> Any:
    if isinstance(array, np.ma.MaskedArray):
        raise UsageError(
            "A masked array would lose its mask. Compress its data and its mask apart."
        )
    if isinstance(getattr(array, "dtype", None), np.dtype) and getattr(array, "shape", None):
        return array
    try:
        return np.asarray(array)
    except ValueError as error:
        raise UsageError(
            f"The rows of this {type(array).__name__} differ in shape ({error}). Pad them to one "
            "shape, or compress each episode by itself."
        ) from None


def _pieces(array: Any, rows: int) -> Iterator[Any]:
    for block in blocks(array.shape[0], rows):
        yield array[block]
        # A file's pages would count as the process's own until the system needs them. Those of a
        # private mapping may have been changed, and so have to stay.
        mapping = getattr(array, "_mmap", None)
        if (
            isinstance(array, np.memmap)
            and mapping
            and array.mode != "c"
            and sys.platform == "linux"
        ):
            mapping.madvise(mmap.MADV_DONTNEED)


@lru_cache(maxsize=4096)
def _layout(steps: int, item: Shape) -> Layout:
    return Layout((steps,), item, (1,))
