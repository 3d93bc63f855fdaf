"""How an observation's bytes are read as frames of planes, judged from its shape alone."""

from typing import NamedTuple

from puffer_ext.codec.pixel.canvas import Geometry
from puffer_ext.codec.planes import Interleaving
from puffer_ext.engines.rows import RowType
from puffer_ext.engines.stacks import Stack

_LEAST_IMAGE_BYTES = 1024


class Framing(NamedTuple):
    """A wrong guess costs memory, and never exactness."""

    stack: Stack
    order: Interleaving  # once that is undone, the frames lie end to end
    geometry: Geometry


def framing_for(row: RowType, stack: Stack) -> Framing:
    axes, cell = [length for length in row.shape if length > 1], row.dtype.itemsize
    width, order, interleaved = row.size // stack.frames, stack.order(row.size), stack.pixels > 1
    stacked_planes = len(axes) == 3 and stack.frames > 1
    if len(axes) >= 3 and (interleaved or (axes[-1] < axes[-3] and not stacked_planes)):
        rows, columns, channels = axes[-3:]
        if cell > 1 or (interleaved and len(axes) > 3):
            pixel = channels * cell // order.channels
            return Framing(stack, order, Geometry(width, pixel, columns * pixel))
        order = Interleaving(rows * columns, channels)
    elif len(axes) >= 2 and not interleaved:
        rows, columns = axes[-2:]
    else:
        return Framing(stack, order, Geometry(width))
    plane = rows * columns * cell
    return Framing(stack, order, Geometry(width, cell, columns * cell, plane * (plane < width)))


def is_image(row: RowType, stack: Stack) -> bool:
    axes = [length for length in row.shape if length > 1]
    return len(axes) >= 2 + (stack.frames > 1) and row.size >= stack.frames * _LEAST_IMAGE_BYTES
