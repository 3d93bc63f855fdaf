"""Memory that kernels work in, and the batches that they fill."""

import ctypes
from functools import lru_cache
from threading import get_ident
from typing import Any

import numpy as np
from numba import types

from puffer_ext.codec.delta.records import LINE, PADDING

# A workspace is (threads, parts, bytes). Each part has room for a row, for any record that `encode`
# may write, or for the lists that `encode` and `apply` make.
ROW, RECORD, WORK = range(3)
WORKSPACE = types.Array(types.uint8, 3, "C")
_WIDEST_KEPT = 1 << 18
_BYTE = np.dtype(np.uint8)
_address: Any
_from_buffer: Any
_address, _from_buffer = ctypes.addressof, ctypes.c_char.from_buffer


def workspace(width: int, threads: int = 1) -> np.ndarray:
    """This thread's, for one kernel call. A few small ones are kept and shared by all stores."""
    return _kept(width, threads, get_ident()) if width <= _WIDEST_KEPT else _new(width, threads, 0)


def _new(width: int, threads: int, _owner: int) -> np.ndarray:
    lines = width // LINE + 1
    size = max(width + 10 * lines + 2 * PADDING, 48 * (lines + 15))
    size += -size % LINE
    return aligned_empty(threads * 3, size).reshape(threads, 3, size)


_kept = lru_cache(maxsize=32)(_new)


def aligned_empty(rows: int, size: int) -> np.ndarray:
    """Bytes aligned as torch aligns its own: BLAS may round differently on other addresses."""
    block = np.empty(rows * size + 64, _BYTE)
    return np.ndarray((rows, size), _BYTE, block, -_address(_from_buffer(block)) % 64)
