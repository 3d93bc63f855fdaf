"""`zeros` and its kin: compressed arrays for any training loop. See docs/any-loop.md."""

import operator
from collections.abc import Callable, Iterable
from functools import partial
from numbers import Integral
from typing import Any

from puffer_ext.arrays.growing import resizable
from puffer_ext.arrays.layout import Layout
from puffer_ext.arrays.ndarray import StoredArray
from puffer_ext.arrays.shared import Shared, empty_store, layouts_of
from puffer_ext.arrays.views import order_of_columns
from puffer_ext.atomic import StrPath
from puffer_ext.errors import UsageError
from puffer_ext.forking import unforked

Sizes = int | Iterable[int]


def zeros(
    leading: Sizes,
    obs_shape: Sizes,
    dtype: Any,
    *,
    device: Any = None,
    compression: str = "auto",
    storage_dir: StrPath | None = None,
    time_axis: int = 0,
    views: bool = False,
) -> Any:
    """Make a compressed array of zeros with the shape `(*leading, *obs_shape)`.

    Pickles, `torch.save` and `copy.deepcopy` keep it compressed. `torch.load` needs
    `weights_only=False` for it.

    Args:
        leading: `(steps,)` or `(steps, envs)`, or `(envs, steps)` with `time_axis=1`.
        obs_shape: The shape of one observation.
        dtype: A torch dtype gives a tensor, and any other a NumPy array.
        device: The tensor's device. On CUDA the compressed bytes live there too, unless you give a
            `storage_dir` or a compressor such as `zstd1`.
        compression: The name of a method.
        storage_dir: A folder that holds the bytes, for more than fits in RAM.
        time_axis: Which of the leading axes is time.
        views: Whether integers and slices of a NumPy array stay compressed until they are used, as
            a tensor's do. Then `obs[:size][batch]` decodes only the batch.

    Returns:
        An array that is indexed and assigned to as usual, and has `stats()`. With time first and
        on the host, `resize((steps, *rest))` changes its length in place.

    Raises:
        UsageError: An argument cannot work.
        MemoryError: A limit of the system leaves no room. A later write may raise it too.
    """
    options = device, compression, storage_dir, time_axis, views
    return _columns(1, leading, obs_shape, dtype, *options)[0]


def zeros_pair(
    leading: Sizes,
    obs_shape: Sizes,
    dtype: Any,
    *,
    device: Any = None,
    compression: str = "auto",
    storage_dir: StrPath | None = None,
    time_axis: int = 0,
    views: bool = False,
) -> tuple[Any, Any]:
    """Make two arrays as `zeros` does, with the same arguments and errors, that share their frames.

    They do so even if `next_obs` is up to 10 steps ahead, and share the most if you write `obs[i]`
    and then `next_obs[i]`. A pair that is saved in one call still shares them.

    Returns:
        The arrays for `obs` and `next_obs`. The `stats()` of each covers both.
    """
    options = device, compression, storage_dir, time_axis, views
    first, second = _columns(2, leading, obs_shape, dtype, *options)
    return first, second


def zeros_segments(
    leading: Sizes, obs_shape: Sizes, dtype: Any, device: Any = None, compression: str = "auto"
) -> Any:
    """Make the store of our `PuffeRL`, for the one `torch.zeros` in a copy of `pufferl.py`.

    It is quickest when a step of a slice of segments is written at a time, and whole segments are
    read. A rollout stays until it is overwritten, so two are held while the next is written.

    Args:
        leading: `(segments, horizon)`.
        obs_shape: The shape of one observation.
        dtype: A torch dtype.
        device: Where batches are decoded to. The compressed bytes stay on the host, and a GPU keeps
            a copy of them.
        compression: The name of a method.

    Returns:
        A tensor of zeros with the shape `(segments, horizon, *obs_shape)`, which has `stats()`.

    Raises:
        UsageError: An argument cannot work.
    """
    with unforked:
        import torch

        from puffer_ext.arrays.segments import segments_tensor

    if len(lead := _sizes("leading", leading)) != 2:
        raise UsageError(f"leading is {leading!r}. Use (segments, horizon).")
    if not isinstance(dtype, torch.dtype):
        raise UsageError(f"dtype is {dtype!r}. Use one of torch's, such as torch.float32.")
    device = torch.empty(0, device=device).device
    return segments_tensor(
        lead[0], lead[1], _sizes("obs_shape", obs_shape), dtype, compression, device
    )


def _columns(
    count: int,
    leading: Sizes,
    obs_shape: Sizes,
    dtype: Any,
    device: Any,
    compression: str,
    folder: StrPath | None,
    time_axis: int,
    views: bool,
) -> list[Any]:
    lead, item = _sizes("leading", leading), _sizes("obs_shape", obs_shape)
    if not lead or min(lead) < 1:
        raise UsageError(f"leading is {leading!r}. Use (steps,) or (steps, envs), each at least 1.")
    if isinstance(time_axis, bool) or not (
        isinstance(time_axis, Integral) and 0 <= time_axis < len(lead)
    ):
        raise UsageError(
            f"time_axis is {time_axis!r}, and leading is {lead}. Give the place of the steps in "
            "leading: 0 for (steps, envs), or 1 for (envs, steps)."
        )
    time_first = lead[time_axis], *lead[:time_axis], *lead[time_axis + 1 :]
    new_store = partial(empty_store, count, time_first, item, method=compression, folder=folder)
    shared: Shared
    if type(dtype).__module__ == "torch":
        with unforked:
            import torch

            from puffer_ext.arrays.tensor import StoredTensor
            from puffer_ext.arrays.transfer import held_as, rows_for

        like = torch.empty(0, dtype=dtype, device=device)
        shared = rows = rows_for(new_store(held_as(dtype)), like)
        array_of: Callable[[Layout], Any] = partial(StoredTensor.of, rows)
    elif device is None or str(device) == "cpu":
        shared = Shared(new_store(dtype), has_views=bool(views))
        array_of = partial(StoredArray, shared.store, shared=shared)
    else:
        raise UsageError(
            f"device={device!r} needs a torch dtype, and {dtype!r} makes a NumPy array. "
            "Pass one such as torch.uint8, or leave device out."
        )
    shared.watch_axes()
    axes = *range(1, time_axis + 1), 0, *range(time_axis + 1, len(lead))
    layouts = [layout.turned(axes) for layout in layouts_of(shared.store, time_first)]
    shared.store.order = order_of_columns(shared.store, lead, layouts[0].strides)
    return [resizable(array_of(layout), shared, layout) for layout in layouts]


def _sizes(name: str, sizes: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, sizes if isinstance(sizes, Iterable) else [sizes]))
    except TypeError:
        raise UsageError(f"{name} is {sizes!r}. Use a tuple of whole numbers.") from None
