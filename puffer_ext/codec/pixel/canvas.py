"""The memory in which one thread codes frames of one geometry.

    | zeros | frame | zeros | base | zeros | record | sections | sources | lines | path |

Predictions reach outside a frame and find zeros there, so no kernel has to test for an edge. Only
the frames and what follows them are ever written, and untouched pages take no memory.
"""

import mmap
from functools import lru_cache
from threading import get_ident
from typing import NamedTuple, Protocol

import numpy as np
from numba import types

from puffer_ext.codec.delta.records import LINE
from puffer_ext.codec.runtime.jit import INT, table

MOST_MOVE = 2**15 - 1
SOURCE_BYTES = 24  # a predictor's three distances
PREDICTORS = 8
PATH_BYTES = 2048
SPACE = table(types.uint8)  # a canvas for each thread
_PRIVATE = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
_WIDEST_KEPT = 1 << 20


class Geometry(NamedTuple):
    """In bytes. They only guide the predictions, so any frame can be coded with any geometry."""

    width: int  # of a frame
    pixel: int = 1
    row: int = LINE
    plane: int = 0  # 0 if a frame has only one


class Canvas(NamedTuple):
    width: int
    pixel: int
    row: int
    above: int  # the nearest whole rows back that lie in earlier lines
    plane: int  # at least `above`
    # Where things start.
    frame: int
    base: int
    record: int
    sections: int
    sources: int
    lines: int
    path: int  # for the caller
    size: int


CANVAS = types.NamedUniTuple(INT, len(Canvas._fields), Canvas)


def _whole_lines(size: int) -> int:
    return size + -size % LINE


@lru_cache(maxsize=256)
def canvas_for(geometry: Geometry) -> Canvas:
    width, pixel, row, plane = geometry
    above = row * -(-LINE // row)
    plane, padded = max(plane, above), _whole_lines(width)
    lines = padded // LINE
    zeros = _whole_lines(plane + above + MOST_MOVE + LINE)
    longest = _whole_lines(padded + 10 * lines + 4 * LINE)
    sizes = [zeros, padded + zeros, padded + zeros, longest, longest + 2 * LINE]
    sizes += _whole_lines(PREDICTORS * SOURCE_BYTES), _whole_lines(4 * lines + 2 * LINE), PATH_BYTES
    return Canvas(width, pixel, row, above, plane, *np.cumsum(sizes).tolist())


class Layout(Protocol):
    @property
    def width(self) -> int: ...
    @property
    def size(self) -> int: ...
    def __hash__(self) -> int: ...


def space_for(canvas: Layout, threads: int = 1) -> np.ndarray:
    """This thread's, for one kernel call. A few are kept and shared by all stores."""
    return (_kept if canvas.width <= _WIDEST_KEPT else _new)(canvas, threads, get_ident())


def _new(canvas: Layout, threads: int, _owner: int) -> np.ndarray:
    try:
        memory = mmap.mmap(-1, threads * canvas.size, **_PRIVATE)
    except OSError as error:
        raise MemoryError(f"no room to code frames of {canvas.width:,} bytes") from error
    return np.frombuffer(memory, np.uint8).reshape(threads, canvas.size)


_kept = lru_cache(maxsize=32)(_new)
