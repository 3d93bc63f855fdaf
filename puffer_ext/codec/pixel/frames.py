"""Encoding and checking pixel records from Python."""

import numpy as np
from numba import types

from puffer_ext.codec.delta.records import DAMAGED, Bytes
from puffer_ext.codec.pixel import records
from puffer_ext.codec.pixel.canvas import CANVAS, Canvas, Geometry, canvas_for, space_for
from puffer_ext.codec.runtime import simd
from puffer_ext.codec.runtime.jit import BYTES, INPUT, INTS, kernel, table


def encoded(frame: Bytes, base: Bytes | None, geometry: Geometry) -> tuple[Bytes, int]:
    """The frame's record, which is good until this thread's next, and the lines that it lists."""
    canvas = canvas_for(geometry)
    space = space_for(canvas)[0]
    space[canvas.frame :][: canvas.width] = frame
    space[canvas.base :][: canvas.width] = 0 if base is None else base
    size, lines = _encode(space, canvas, base is not None)
    return space[canvas.record :][:size], lines


def listed_lines(data: Bytes, spans: np.ndarray, geometry: Geometry) -> np.ndarray:
    """Decode the record in each (start, end) span. The lines that it lists, or -1 for damage."""
    canvas, lines = canvas_for(geometry), np.empty(len(spans), np.int64)
    _check(data, np.ascontiguousarray(spans, np.int64), space_for(canvas)[0], canvas, lines)
    return lines


@kernel(BYTES, CANVAS, types.boolean)
def _encode(space: Bytes, canvas: Canvas, has_base: bool) -> tuple[int, int]:
    return records.encode(space, canvas, has_base)


@kernel(INPUT, table(types.int64), BYTES, CANVAS, INTS)
def _check(data: Bytes, spans: np.ndarray, space: Bytes, canvas: Canvas, lines: np.ndarray) -> None:
    for i in range(len(spans)):
        start, size = spans[i, 0], spans[i, 1] - spans[i, 0]
        lines[i] = DAMAGED
        if 0 <= size <= canvas.width and 0 <= start <= len(data) - size:
            simd.copy(space, canvas.record, data, start, size)
            lines[i] = records.apply(space, canvas, size)
