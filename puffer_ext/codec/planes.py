"""Moving interleaved channels into planes and back, so that each plane's bytes lie together."""

from typing import NamedTuple

import numpy as np
from numba import types

from puffer_ext.codec.delta.records import Bytes
from puffer_ext.codec.runtime import image_simd, simd
from puffer_ext.codec.runtime.image_simd import SPLIT_PIXELS, TILE
from puffer_ext.codec.runtime.jit import BYTES, INPUT, INT, inline, kernel, out_of_line


class Interleaving(NamedTuple):
    """Bytes as blocks of (pixels, channels, cell), which as planes are (channels, pixels, cell)."""

    pixels: int = 1
    channels: int = 1
    cell: int = 1


PLANAR = Interleaving()
INTERLEAVING = types.NamedUniTuple(INT, 3, Interleaving)

_split_three, _split_four = image_simd.splitter(3), image_simd.splitter(4)
_join_three, _join_four = image_simd.joiner(3), image_simd.joiner(4)


def to_planes(rows: np.ndarray, order: Interleaving) -> np.ndarray:
    """Rows of bytes, each of whole blocks, as planes. They are not copied if they are that."""
    if order.pixels == 1 or not rows.size:
        return rows
    out = np.empty(rows.shape, np.uint8)
    _to_planes(rows.ravel(), order, out.ravel())
    return out


def from_planes(rows: np.ndarray, order: Interleaving) -> np.ndarray:
    """Undo `to_planes`, in place."""
    if order.pixels > 1 and rows.size:
        block = np.empty(order.pixels * order.channels * order.cell, np.uint8)
        _from_planes(rows.reshape(-1), order, block)
    return rows


def is_colour_frame(order: Interleaving, width: int) -> bool:
    """Whether `join_colours` undoes `to_planes` for a frame of that many bytes."""
    return order == (width / 3, 3, 1) and order.pixels >= SPLIT_PIXELS


@inline
def join_colours(out: Bytes, to: int, planes: Bytes, at: int, stride: int, pixels: int) -> None:
    """Interleave three planes, which start `stride` apart, into another array."""
    for pixel in range(0, pixels, SPLIT_PIXELS):
        first = min(pixel, pixels - SPLIT_PIXELS)
        _join_three(out, to + 3 * first, planes, at + first, stride)


@inline
def _move_cells(
    out: Bytes, to: int, out_step: int, data: Bytes, at: int, step: int, count: int, cell: int
) -> None:
    for byte in range(cell):
        for i in range(count):
            simd.store_byte(
                out, to + i * out_step + byte, simd.load_byte(data, at + i * step + byte)
            )


@inline
def _vector_pixels(order: Interleaving) -> int:
    """How many of a block's pixels whole vectors can move without leaving the block."""
    if order.cell > 1:
        return 0
    if 3 <= order.channels <= 4:
        return order.pixels & -SPLIT_PIXELS
    return max(0, order.pixels - (TILE - 1) // order.channels) & -TILE


@out_of_line
def split(data: Bytes, start: int, size: int, order: Interleaving, out: Bytes) -> None:
    """Put the `size` bytes at `start` into `out`, as planes."""
    pixels, channels, cell = order
    done, tiled = _vector_pixels(order), min(channels, TILE)
    for to in range(0, size, pixels * channels * cell):
        at = start + to
        if channels == 3:
            for pixel in range(0, done, SPLIT_PIXELS):
                _split_three(out, to + pixel, pixels, data, at + 3 * pixel)
        elif channels == 4:
            for pixel in range(0, done, SPLIT_PIXELS):
                _split_four(out, to + pixel, pixels, data, at + 4 * pixel)
        else:
            for pixel in range(0, done, TILE):
                for group in range(0, channels, TILE):
                    first = min(group, channels - tiled)
                    plane, source = to + first * pixels + pixel, at + pixel * channels + first
                    image_simd.split_tile(out, plane, pixels, data, source, channels, tiled)
        for channel in range(channels):
            plane, source = (
                to + (channel * pixels + done) * cell,
                at + (done * channels + channel) * cell,
            )
            _move_cells(out, plane, cell, data, source, channels * cell, pixels - done, cell)


@kernel(INPUT, INTERLEAVING, BYTES)
def _to_planes(data: Bytes, order: Interleaving, out: Bytes) -> None:
    split(data, 0, len(data), order, out)


@kernel(BYTES, INTERLEAVING, BYTES)
def _from_planes(data: Bytes, order: Interleaving, block: Bytes) -> None:
    pixels, channels, cell = order
    done, tiled = _vector_pixels(order), min(channels, TILE)
    for to in range(0, len(data), len(block)):
        simd.copy(block, 0, data, to, len(block))
        if channels == 3:
            join_colours(data, to, block, 0, pixels, done)
        elif channels == 4:
            for pixel in range(0, done, SPLIT_PIXELS):
                _join_four(data, to + 4 * pixel, block, pixel, pixels)
        else:
            for pixel in range(0, done, TILE):
                for group in range(0, channels, TILE):
                    first = min(group, channels - tiled)
                    target, plane = to + pixel * channels + first, first * pixels + pixel
                    image_simd.join_tile(data, target, channels, block, plane, pixels, tiled)
        for channel in range(channels):
            target, plane = (
                to + (done * channels + channel) * cell,
                (channel * pixels + done) * cell,
            )
            _move_cells(data, target, channels * cell, block, plane, cell, pixels - done, cell)
