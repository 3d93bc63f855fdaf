"""`zeros` and `zeros_pair`: compressed arrays for any training loop. See docs/any-loop.md."""

import operator
from collections.abc import Iterable
from typing import Any

from puffer_ext.arrays.ndarray import StoredArray
from puffer_ext.arrays.shared import Shared, empty_store, layouts_of
from puffer_ext.atomic import StrPath
from puffer_ext.errors import UsageError

Sizes = int | Iterable[int]


def zeros(
    leading: Sizes,
    obs_shape: Sizes,
    dtype: Any,
    *,
    device: Any = None,
    compression: str = "auto",
    storage_dir: StrPath | None = None,
) -> Any:
    """A compressed array of zeros with the shape `(*leading, *obs_shape)`.

    `leading` is `(steps,)` or `(steps, envs)`. A torch dtype gives a tensor on `device`, and any
    other dtype a NumPy array.
    """
    return _columns(1, leading, obs_shape, dtype, device, compression, storage_dir)[0]


def zeros_pair(
    leading: Sizes,
    obs_shape: Sizes,
    dtype: Any,
    *,
    device: Any = None,
    compression: str = "auto",
    storage_dir: StrPath | None = None,
) -> tuple[Any, Any]:
    """Two such arrays, for observations and next observations, which share their frames."""
    first, second = _columns(2, leading, obs_shape, dtype, device, compression, storage_dir)
    return first, second


def _columns(
    count: int,
    leading: Sizes,
    obs_shape: Sizes,
    dtype: Any,
    device: Any,
    compression: str,
    folder: StrPath | None,
) -> list[Any]:
    lead, item = _sizes("leading", leading), _sizes("obs_shape", obs_shape)
    if not lead or min(lead) < 1:
        raise UsageError(f"leading is {leading!r}. Use (steps,) or (steps, envs), each at least 1.")
    if type(dtype).__module__ == "torch":
        from puffer_ext.arrays.tensor import new_tensors

        return new_tensors(count, lead, item, dtype, device, compression, folder)
    if device is not None and str(device) != "cpu":
        raise UsageError(
            f"device={device!r} needs a torch dtype, and {dtype!r} makes a NumPy array. "
            "Pass one such as torch.uint8, or leave device out."
        )
    shared = Shared(empty_store(count, lead, item, dtype, compression, folder))
    return [StoredArray(shared.store, layout, shared) for layout in layouts_of(shared.store, lead)]


def _sizes(name: str, sizes: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, sizes if isinstance(sizes, Iterable) else [sizes]))
    except TypeError:
        raise UsageError(f"{name} is {sizes!r}. Use a tuple of whole numbers.") from None
