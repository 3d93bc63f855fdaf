"""float32 pixels that are bytes in disguise."""

import numpy as np
from numba import types

from puffer_ext.codec.runtime.jit import BYTES, kernel

_FLOATS = types.Array(types.float32, 1, "C", readonly=True)
_BITS = types.Array(types.uint32, 1, "C", readonly=True)
_BITS_OF_255 = np.float32(255).view(np.uint32)
_CHECKED_TOGETHER = 4096


def as_bytes(values: np.ndarray) -> np.ndarray | None:
    """The uint8 array that casts back to the very bits of these float32 values, if there is one."""
    floats = np.require(values, requirements=["C", "A"]).reshape(-1)
    small = np.empty(len(floats), np.uint8)
    return small.reshape(values.shape) if _narrow(floats, floats.view(np.uint32), small) else None


@kernel(_FLOATS, _BITS, BYTES)
def _narrow(floats: np.ndarray, bits: np.ndarray, small: np.ndarray) -> bool:
    for start in range(0, len(floats), _CHECKED_TOGETHER):
        stop, wrong = start + _CHECKED_TOGETHER, np.uint32(0)
        values, patterns, out = floats[start:stop], bits[start:stop], small[start:stop]
        for at in range(len(values)):
            # By its bits, so that -0.0 and NaN are out of range too.
            whole = np.int32(values[at] if patterns[at] <= _BITS_OF_255 else np.float32(0))
            out[at] = whole
            wrong = np.uint32(wrong | (np.float32(whole).view(np.uint32) ^ patterns[at]))
        if wrong:
            return False
    return True
