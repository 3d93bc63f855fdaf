"""What a sprite record is, and how it is drawn. docs/format.md has the specification.

A record is its first shift, and then tokens, each of which gives the next pixels in every plane.
A shift is added to a pixel's place in the frame, to find that pixel in the atlas. No record depends
on another record, so a read follows no chain.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numba import types

from puffer_ext.codec.delta.records import DAMAGED, LINE, Bytes
from puffer_ext.codec.pixel.canvas import PATH_BYTES, Geometry
from puffer_ext.codec.planes import join_colours
from puffer_ext.codec.runtime import simd
from puffer_ext.codec.runtime.image_simd import BLOCK, copy_block, fill_block
from puffer_ext.codec.runtime.jit import INT, inline, out_of_line

# A token is `kind << 5 | code`. The first three kinds take one of the latest three shifts.
LATEST, SECOND, THIRD, LISTED, NEW, LITERAL, ABOVE, REPEAT = range(8)
CODE_BITS = 5
LENGTHS = np.array([*range(1, 25), 28, 32, 40, 48, 64, 96, 128, 256])  # in pixels, for each code
SHIFT_BYTES = 3
MOST_ATLAS_BYTES = 1 << 8 * SHIFT_BYTES
SHIFT_MASK = MOST_ATLAS_BYTES - 1
PADDING = LINE  # that must be readable after an atlas

_LISTED_SHIFTS, _MOST_PLANES = 256, 16


class Sheet(NamedTuple):
    """The memory in which one thread codes frames. Here a pixel is one byte in each plane."""

    width: int
    planes: int
    pixels: int  # in a plane
    above: int  # the nearest whole rows back that are at least a block away
    # Where things start. The frame is at 0, with a line of room after each plane.
    record: int
    listed: int
    columns: int  # for the encoder: the shift that each column was last given
    path: int  # for the caller
    size: int


SHEET = types.NamedUniTuple(INT, len(Sheet._fields), Sheet)


@lru_cache(maxsize=256)
def sheet_for(geometry: Geometry) -> Sheet:
    width, _, row, plane = geometry
    has_planes = plane and width % plane == 0 and width // plane <= _MOST_PLANES
    pixels, above = plane if has_planes else width, row * -(-BLOCK // row)
    planes = width // pixels
    sizes = [width + planes * LINE, width + 2 * planes * LINE, 4 * _LISTED_SHIFTS]
    sizes += 4 * (above + LINE), PATH_BYTES
    starts = np.cumsum([size + -size % LINE for size in sizes]).tolist()
    return Sheet(width, planes, pixels, above, *starts)


@inline
def place_in_list(shift: int) -> int:
    return (shift ^ shift >> 8 ^ shift >> 16) & _LISTED_SHIFTS - 1


@inline
def fill_shifts(space: Bytes, start: int, stop: int, shift: int) -> None:
    for at in range(start, stop, BLOCK):
        simd.store_positions(space, at, 0, shift)


@inline
def operand_bytes(kind: int, length: int, planes: int) -> int:
    """What follows a token."""
    size = length * planes if kind == LITERAL else 0
    size = SHIFT_BYTES if kind == NEW else size
    return 1 if kind == LISTED else size


@inline
def _draw(space: Bytes, sheet: Sheet, planes: int, size: int, atlas: Bytes, used: int) -> bool:
    pixels, at, end, done = sheet.pixels, sheet.record + SHIFT_BYTES, sheet.record + size, 0
    gap, last_start = pixels + LINE, used - (planes - 1) * pixels
    latest = second = third = simd.load_position(space, sheet.record) & SHIFT_MASK
    fill_shifts(space, sheet.listed, sheet.columns, latest)
    while at < end:
        token, operand = simd.load_byte(space, at), simd.load_position(space, at + 1)
        kind, length = token >> CODE_BITS, LENGTHS[token & (1 << CODE_BITS) - 1]
        after = at + 1 + operand_bytes(kind, length, planes)
        if after > end or done + length > pixels:
            return False
        if kind <= NEW:
            shift = simd.load_position(space, sheet.listed + 4 * (operand & 255))
            shift = operand & SHIFT_MASK if kind == NEW else shift
            shift = third if kind == THIRD else shift
            shift = second if kind == SECOND else shift
            shift = latest if kind == LATEST else shift
            third = second if kind > SECOND else third
            latest, second = shift, latest if kind > LATEST else second
            simd.store_position(space, sheet.listed + 4 * place_in_list(shift), shift)
            source, start, stride = atlas, shift + done & SHIFT_MASK, pixels
            if start + length > last_start:
                return False
            for plane in range(planes):  # a sprite's next row lies under this one
                simd.prefetch(atlas, start + plane * pixels + sheet.above)
        else:
            source, start = space, at + 1 if kind == LITERAL else done - sheet.above
            stride = length if kind == LITERAL else gap
            if (done - 1 if kind == REPEAT else start) < 0:
                return False
        # Whole blocks are written. The next token writes over what that adds.
        block = 0
        while not block or block < length:  # most runs are one block, so the first is not tested
            for plane in range(planes):
                to = plane * gap + done + block
                if kind == REPEAT:
                    fill_block(space, to, simd.load_byte(space, to - 1))
                else:
                    copy_block(space, to, source, start + plane * stride + block)
            block += BLOCK
        at, done = after, done + length
    return done == pixels


@out_of_line
def draw(space: Bytes, sheet: Sheet, size: int, atlas: Bytes, used: int) -> int:
    """Draw the sheet's record of `size` bytes, from an atlas that has `used`. Or return DAMAGED."""
    if sheet.planes == 3:  # so that the loop over the planes of a colour image is unrolled
        return 0 if _draw(space, sheet, 3, size, atlas, used) else DAMAGED
    return 0 if _draw(space, sheet, sheet.planes, size, atlas, used) else DAMAGED


@inline
def copy_frame(space: Bytes, sheet: Sheet, out: Bytes, to: int, interleaves: bool) -> None:
    """The frame that was drawn. With `interleaves`, it must have three planes."""
    if interleaves:
        join_colours(out, to, space, 0, sheet.pixels + LINE, sheet.pixels)
        return
    for plane in range(sheet.planes):
        at = plane * (sheet.pixels + LINE)
        simd.copy(out, to + plane * sheet.pixels, space, at, sheet.pixels)
