"""`compress` and `concatenate`: read-only, compressed copies of arrays. See docs/episodes.md."""

import math
import mmap
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial, reduce
from typing import Any

import numpy as np

from puffer_ext.arrays.layout import Layout, Shape
from puffer_ext.arrays.ndarray import StoredArray
from puffer_ext.arrays.nesting import is_mapping, map_nest
from puffer_ext.arrays.shared import Shared
from puffer_ext.codec import Method, parse_method
from puffer_ext.codec.delta.records import LINE, MAX_WIDTH
from puffer_ext.engines.pieces import Pieces, blocks, rows_a_piece, whole
from puffer_ext.engines.rows import RowType
from puffer_ext.errors import UsageError
from puffer_ext.forking import unforked
from puffer_ext.memory.mappings import trim_heap
from puffer_ext.store.episode_writer import EpisodeWriter
from puffer_ext.store.episodes import EpisodeStore

_MOST_UNTRIMMED_BYTES = 1 << 26
# Less would be outweighed by an episode's own objects, and a smaller saving by its slower reads.
_LEAST_WORTHWHILE_BYTES, _LEAST_WORTHWHILE_RATIO = 1 << 12, 1.1


def compress(array: Any, compression: str = "auto", *, views: bool = False) -> Any:
    """Make a read-only, compressed copy of an array whose first axis is time, or of a nest of them.

    Args:
        array: A tensor, or whatever NumPy takes. An array in a file, such as a `np.memmap` or an
            h5py dataset, is read 4 MB at a time. Or a nest of mappings, such as an h5py or zarr
            group, with lists and tuples among them, at most 64 deep.
        compression: The name of a method. `auto` favours quick reads, and a compressor such as
            `zstd3` favours memory.
        views: Whether integers and slices stay compressed until they are used.

    Returns:
        A tensor for a tensor, and else a NumPy array. Its rows are read-only too. Its bytes stay
        on the host, even for a CUDA tensor. A nest gives one of dicts, lists and tuples. There an
        array is a plain copy if it has under 4 kB, has rows of under 64 bytes, or would not
        shrink by a tenth, and any other value stays as it is.

    Raises:
        UsageError: An array holds objects, is masked or ragged, or has no axis, or a nest
            contains itself.
    """
    method = parse_method(compression)
    if is_mapping(array) or (isinstance(array, list | tuple) and any(map(is_mapping, array))):
        return map_nest(partial(_leaf, method=method, views=views), array)
    return _episode([array], method, views)


def concatenate(arrays: Iterable[Any], compression: str = "auto", *, views: bool = False) -> Any:
    """Join arrays along time, a few megabytes at once, into one as `compress` gives.

    Args:
        arrays: NumPy arrays or else tensors, compressed or not, whose rows have one shape. Their
            dtypes are promoted as usual.
        compression: The name of a method.
        views: Whether integers and slices stay compressed until they are used.

    Raises:
        UsageError: There is no array, or they do not fit together.
    """
    if is_mapping(arrays) or not (arrays := [*arrays]):
        raise UsageError(f"concatenate got {arrays!r:.60}. Give it a list of one or more arrays.")
    return _episode(arrays, parse_method(compression), views)


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_array(value: Any) -> bool:
    """A tensor, or an array with NumPy's dtype that is in memory or in a file."""
    has_dtype = isinstance(getattr(value, "dtype", None), np.dtype)
    is_like_numpy = has_dtype and hasattr(value, "shape") and not isinstance(value, np.generic)
    return is_like_numpy or is_tensor(value)


def _leaf(value: Any, method: Method, views: bool) -> Any:
    if not is_array(value):
        return value
    value = readable(value)
    if (episode := worthwhile_episode(value, method, views)) is not None:
        return episode
    return value.detach().clone() if is_tensor(value) else _copy_of(value)


def _copy_of(array: Any) -> np.ndarray:
    return whole(in_pieces(array)) if array.shape else np.array(array)


def worthwhile_episode(
    array: Any, method: Method, views: bool = False, advance: Callable[[int], Any] | None = None
) -> Any:
    """The array compressed, or None if it is better left plain."""
    row_bytes = math.prod(array.shape[1:]) * array.dtype.itemsize
    has_rows = array.shape and LINE <= row_bytes <= MAX_WIDTH
    if (
        method.name == "none"
        or not has_rows
        or array.shape[0] * row_bytes < _LEAST_WORTHWHILE_BYTES
    ):
        return None
    episode = _episode([array], method, views, advance)
    return episode if episode.stats()["ratio"] >= _LEAST_WORTHWHILE_RATIO else None


def _episode(
    arrays: list[Any], method: Method, views: bool, advance: Callable[[int], Any] | None = None
) -> Any:
    """`save` gives `advance`, which is told of the bytes as they are read."""
    arrays = [*map(readable, arrays)]
    first = arrays[0]
    for array in arrays:
        if not array.shape:
            raise UsageError(
                f"{array!r:.60} has no axis of time. Give an array with a row for each step."
            )
        if is_tensor(array) != is_tensor(first) or array.shape[1:] != first.shape[1:]:
            one, other = (f"a {type(a).__name__} of shape {(*a.shape,)}" for a in (first, array))
            raise UsageError(
                f"Cannot join {one} and {other}. Give only NumPy arrays or only tensors, whose "
                "shapes differ only in the first axis."
            )
    dtypes, like = [*dict.fromkeys(array.dtype for array in arrays)], None
    if is_tensor(first):
        with unforked:
            import torch

            from puffer_ext.arrays import transfer
            from puffer_ext.arrays.tensor import StoredTensor

        like = torch.empty(0, dtype=reduce(torch.promote_types, dtypes), device=first.device)
        dtype = transfer.held_as(like.dtype)
    else:
        dtype = np.result_type(*dtypes) if len(dtypes) > 1 else first.dtype
    steps, row = sum(array.shape[0] for array in arrays), RowType(first.shape[1:], dtype)
    writer = EpisodeWriter(row, steps, method, is_for_file=advance is not None)
    for parts in _regrouped(arrays, writer.piece_rows):
        if like is not None:
            parts = [transfer.as_held(part.to(like.dtype)) for part in parts]
        rows = np.concatenate(parts, dtype=dtype) if len(parts) > 1 else np.asarray(parts[0], dtype)
        writer.add(rows)
        if advance:
            advance(rows.nbytes)
    store = EpisodeStore(writer.finish())
    _Heap.note(steps * row.size)
    layout = _layout(steps, store.shape)
    if like is None:
        return StoredArray(store, layout, Shared(store, bool(views)))
    shared = transfer.rows_for(store, like)
    shared.has_views = bool(views)
    return StoredTensor.of(shared, layout)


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


def readable(array: Any) -> Any:
    """An array that can be sliced, and whose values are bytes and nothing else."""
    if is_tensor(array):
        is_odd = array.is_nested or array.is_quantized or array.is_meta
        if is_odd or array.layout != sys.modules["torch"].strided:
            raise UsageError("This is no dense tensor with values. Convert it first.")
        return array
    if isinstance(array, np.ma.MaskedArray):
        raise UsageError("A masked array would lose its mask. Give its data and its mask apart.")
    if is_array(array) and array.shape is None:  # HDF5's dataset with no values
        return np.empty(0, array.dtype)
    if is_array(array) and not array.dtype.hasobject:
        return array
    try:
        values = np.asarray(array)
    except ValueError as error:
        raise UsageError(
            f"The rows of this {type(array).__name__} differ in shape ({error}). Pad them to one "
            "shape, or compress each episode by itself."
        ) from None
    if not values.dtype.hasobject:
        return values
    # HDF5 and zarr give their strings as objects.
    if not isinstance(array, np.ndarray) and {*map(type, values.flat)} in ({str}, {bytes}, set()):
        text = np.array(values.tolist()).reshape(values.shape)
        if text.tolist() == values.tolist():  # NumPy's strings cannot end in a zero
            return text
    raise UsageError(
        f"An array of dtype {values.dtype} is ragged or holds objects. Pad its rows to one shape, "
        "or give each of them a key of its own."
    )


def in_pieces(array: Any) -> Pieces:
    """The plain values of a `readable` array that is no tensor."""
    step = rows_a_piece(math.prod(array.shape[1:]) * array.dtype.itemsize)

    def pieces() -> Iterator[np.ndarray]:
        if not array.shape:
            return iter([np.asarray(array)])
        return (np.asarray(_rows(array, block)) for block in blocks(array.shape[0], step))

    return Pieces(tuple(array.shape), array.dtype, pieces)


def _regrouped(arrays: Sequence[Any], count: int) -> Iterator[list[Any]]:
    """Their rows, `count` at a time, as the writer would plan badly from a short piece."""
    parts, room = [], count
    for array in arrays:
        start = 0
        while taken := min(room, array.shape[0] - start):
            parts.append(_rows(array, slice(start, start + taken)))
            start, room = start + taken, room - taken
            if not room:
                yield parts
                parts, room = [], count
    if parts:
        yield parts


def _rows(array: Any, block: slice) -> Any:
    if isinstance(array, StoredArray) and (layout := array.layout.sliced((block,))):
        return array.rearranged(layout).decoded()
    # A file's pages would count as the process's own until the system needs them. Those of a
    # private mapping may have been changed, and so have to stay.
    mapping = getattr(array, "_mmap", None)
    if isinstance(array, np.memmap) and mapping and array.mode != "c" and sys.platform == "linux":
        mapping.madvise(mmap.MADV_DONTNEED)
    return array[block]


@lru_cache(maxsize=4096)
def _layout(steps: int, item: Shape) -> Layout:
    return Layout((steps,), item, (1,))
