"""The names of `sb3_extra_buffers.compressed`, so that scripts written for it run unchanged."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from puffer_ext.codec import parse_method
from sb3_bridge.array import CompressedArray
from sb3_bridge.compressed.compression_methods import has_igzip, has_numba
from sb3_bridge.replay import CompressedDictReplayBuffer, CompressedReplayBuffer
from sb3_bridge.rollout import CompressedDictRolloutBuffer, CompressedRolloutBuffer

__all__ = [
    "CompressedArray",
    "CompressedDictReplayBuffer",
    "CompressedDictRolloutBuffer",
    "CompressedReplayBuffer",
    "CompressedRolloutBuffer",
    "DummyCls",
    "find_buffer_dtypes",
    "find_smallest_dtype",
    "has_igzip",
    "has_numba",
    "init_jit",
]


def find_buffer_dtypes(
    obs_shape: int | tuple[int, ...],
    elem_dtype: DTypeLike = np.uint8,
    compression_method: str = "rle",
) -> dict[str, Any]:
    """Make a value for the buffers' `dtypes` argument, which they accept and do not need.

    Args:
        obs_shape: The shape of one observation.
        elem_dtype: The observations' dtype.
        compression_method: The name of a method. If it ends in "-jit", `init_jit` is called.

    Returns:
        A dict of `elem_type` and `runs_type`.

    Raises:
        UsageError: The method is unknown.
    """
    parse_method(compression_method)
    if compression_method.endswith("-jit"):
        init_jit()
    return {"elem_type": elem_dtype, "runs_type": find_smallest_dtype(int(np.prod(obs_shape)))}


def find_smallest_dtype(max_val: float, signed: bool = False, fallback: Any = np.float32) -> Any:
    """Find the narrowest type that reaches a value.

    Args:
        max_val: That value.
        signed: Whether integer types are to be signed.
        fallback: The answer if no type reaches it.

    Returns:
        An integer type if one does, and else a float type.
    """
    integers = [np.dtype(f"{'i' if signed else 'u'}{size}").type for size in (1, 2, 4, 8)]
    limits: dict[type, float] = {integer: np.iinfo(integer).max for integer in integers}
    limits |= {real: float(np.finfo(real).max) for real in (np.float32, np.float64)}
    return next((dtype for dtype, limit in limits.items() if max_val <= limit), fallback)


def init_jit(elem_type: DTypeLike = np.uint8, runs_type: DTypeLike = np.uint16) -> None:
    """Compile the basic kernels now, and not at the first step.

    Args:
        elem_type: It has no effect, since the kernels work on bytes.
        runs_type: It has no effect either.
    """
    frames = CompressedArray(2, np.uint8, (16, 16), compression_method="rle-jit")
    frames[:] = np.eye(16)
    frames[:]


class DummyCls:
    """Takes any arguments and does nothing, in place of a buffer class that is not needed."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass
