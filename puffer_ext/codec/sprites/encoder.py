"""Finding a frame's runs in an atlas, and deciding which frames join the atlas.

At each pixel the encoder takes the run that saves most. It tries the latest shifts first, and asks
an index of the atlas only if those give a short run. Nothing that is stored depends on this tuning.
"""

from statistics import median

import numpy as np
from numba import types

from puffer_ext.codec.delta.records import Bytes
from puffer_ext.codec.pixel.canvas import Geometry, space_for
from puffer_ext.codec.runtime import simd
from puffer_ext.codec.runtime.image_simd import BLOCK, copy_block, differing_block, trailing_zeros
from puffer_ext.codec.runtime.jit import BYTES, INPUT, INT, INTS, inline, kernel, out_of_line
from puffer_ext.codec.sprites import records as r
from puffer_ext.codec.sprites.records import CODE_BITS, LENGTHS, SHEET, SHIFT_MASK, Sheet

# What the encoder knows of a stream: where its last whole frame is in the atlas, its smallest
# record since, and the bytes that its records have taken beyond that one's.
KEY, LEAST, DEBT = range(3)
_MOST_DEBT = 1.2  # frames, after which the stream's next frame joins the atlas
_LARGEST_SHARE = 3  # a frame joins at once if its record would pass this share of its bytes

_CODES = np.searchsorted(LENGTHS, np.arange(LENGTHS[-1] + 1), "right") - 1  # of the longest within
_LONGEST, _LONGEST_LITERAL = int(LENGTHS[-1]), 24
_ENOUGH = 16  # pixels in a run, after which no other is tried
_FUTILE = 3  # bytes. A run that saves no more is not worth the time to draw it.
_HASHED = 8  # pixels
_ODD = 0x1E3779B97F4A7C15
_TAG_BITS = 8  # of a hash, which the index keeps so that few false hints cost a look in the atlas
_TRIED_FRAMES, _TRIAL_INDEX_BYTES = 3, 1 << 18


@inline
def _run(
    space: Bytes, at: int, source: Bytes, start: int, pixels: int, planes: int, most: int
) -> int:
    """How many of the frame's pixels from `at` on equal the source's, up to `most`."""
    length = 0
    while True:
        differing = 1 << BLOCK
        for plane in range(planes):
            offset = plane * pixels + length
            differing |= differing_block(space, at + offset, source, start + offset)
        equal = trailing_zeros(differing)
        length += equal
        if equal < BLOCK or length >= most:
            return min(length, most)


@inline
def _hint(space: Bytes, at: int, pixels: int, planes: int, index: Bytes) -> tuple[int, int]:
    """The place in the index for the pixels from `at` on, and their tag."""
    total = 0
    for plane in range(planes):
        total = (total ^ total >> 29) + simd.load_word(space, at + plane * pixels) * _ODD
    total = (total ^ total >> 32) * _ODD
    return total >> 32 & len(index) - 4, total >> 56 & (1 << _TAG_BITS) - 1


@inline
def _literal(space: Bytes, to: int, at: int, count: int, pixels: int, planes: int) -> int:
    """Write a token for the `count` pixels before `at`, and return its end."""
    simd.store_byte(space, to, r.LITERAL << CODE_BITS | count - 1)
    for plane in range(planes):
        copy_block(space, to + 1 + plane * count, space, at - count + plane * pixels)
    return to + 1 + planes * count


@inline
def _encode(
    space: Bytes, sheet: Sheet, planes: int, atlas: Bytes, used: int, index: Bytes, key: int
) -> int:
    pixels, above, to = sheet.pixels, sheet.above, sheet.record + r.SHIFT_BYTES
    limit = sheet.record + sheet.width // _LARGEST_SHARE
    last_start = used - (planes - 1) * pixels
    latest = second = third = key
    simd.store_position(space, sheet.record, key)
    r.fill_shifts(space, sheet.listed, sheet.path, key)
    done = literals = column = 0
    while done < pixels and to <= limit:
        most, length, saved, kind, shift = min(pixels - done, _LONGEST), 0, _FUTILE, r.LITERAL, 0
        while column >= above:
            column -= above
        for choice in range(r.REPEAT + 1):
            if choice == r.LITERAL:
                continue
            cost, tried = 0, latest if choice == r.LATEST else second
            if choice == r.THIRD:
                tried = third
            elif choice == r.LISTED:  # a sprite's next row lies under its last one in the atlas too
                cost, tried = 1, simd.load_position(space, sheet.columns + 4 * column)
            elif choice == r.NEW:
                place, tag = _hint(space, done, pixels, planes, index)
                hint = simd.load_position(index, place)
                if hint & (1 << _TAG_BITS) - 1 != tag:
                    continue
                cost, tried = r.SHIFT_BYTES + 1, (hint >> _TAG_BITS) - done & SHIFT_MASK
            if choice <= r.NEW:
                start = tried + done & SHIFT_MASK
                if start + most > last_start:
                    continue
                run = _run(space, done, atlas, start, pixels, planes, most)
            else:
                start = done - (above if choice == r.ABOVE else 1)
                if start < 0:
                    continue
                run = _run(space, done, space, start, pixels, planes, most)
            if run * planes - cost > saved:
                length, saved, kind, shift = run, run * planes - cost, choice, tried
            if length >= _ENOUGH:
                break
        if kind == r.LITERAL:
            done, column, literals = done + 1, column + 1, literals + 1
            if literals == _LONGEST_LITERAL or done == pixels:
                to, literals = _literal(space, to, done, literals, pixels, planes), 0
            continue

        if kind == r.NEW:  # the index has only some pixels, so the run may have begun earlier
            start = shift + done & SHIFT_MASK
            while literals and length < _LONGEST:
                start -= 1
                if start < 0 or not _run(space, done - 1, atlas, start, pixels, planes, 1):
                    break
                done, column, literals, length = done - 1, column - 1, literals - 1, length + 1
            column += above if column < 0 else 0
        if literals:
            to, literals = _literal(space, to, done, literals, pixels, planes), 0
        if kind <= r.NEW:
            place, operand = r.place_in_list(shift), shift
            if kind >= r.LISTED:
                kind = r.NEW
                if simd.load_position(space, sheet.listed + 4 * place) == shift:
                    kind, operand = r.LISTED, place
                at = sheet.columns + 4 * column
                r.fill_shifts(space, at, at + 4 * min(length, BLOCK), shift)
            simd.store_position(space, to + 1, operand)
            simd.store_position(space, sheet.listed + 4 * place, shift)
            third = second if kind > r.SECOND else third
            latest, second = shift, latest if kind > r.LATEST else second
        code = _CODES[length]
        simd.store_byte(space, to, kind << CODE_BITS | code)
        to += 1 + r.operand_bytes(kind, 0, planes)
        done, column = done + LENGTHS[code], column + LENGTHS[code]
    return to - sheet.record


@out_of_line
def encode(
    space: Bytes, sheet: Sheet, atlas: Bytes, used: int, index: Bytes, stream: np.ndarray
) -> tuple[int, bool]:
    """Code the frame at the start of `space`. Returns the size of its record, and whether the
    frame should `join` the atlas instead. The record may then be unfinished.
    """
    if sheet.planes == 3:  # so that the loops over the planes of a colour image are unrolled
        size = _encode(space, sheet, 3, atlas, used, index, stream[KEY])
    else:
        size = _encode(space, sheet, sheet.planes, atlas, used, index, stream[KEY])
    stream[LEAST] = min(stream[LEAST] or size, size)
    stream[DEBT] += size - stream[LEAST]
    return size, size > sheet.width // _LARGEST_SHARE or stream[DEBT] > _MOST_DEBT * sheet.width


@out_of_line
def join(
    space: Bytes, sheet: Sheet, size: int, atlas: Bytes, used: int, index: Bytes, stream: np.ndarray
) -> int:
    """Put the frame after the atlas's `used` bytes. Returns the size of its new record, which
    replaces the one of `size` bytes. The index gets only the pixels that were not in a long run.
    """
    pixels, planes, at, done = sheet.pixels, sheet.planes, sheet.record + r.SHIFT_BYTES, 0
    simd.copy(atlas, used, space, 0, sheet.width)
    stream[KEY], stream[LEAST], stream[DEBT] = used, 0, 0
    while done < pixels:
        kind, length = r.LITERAL, pixels - done
        if at < sheet.record + size:
            token = simd.load_byte(space, at)
            kind, length = token >> CODE_BITS, LENGTHS[token & (1 << CODE_BITS) - 1]
            at += 1 + r.operand_bytes(kind, length, planes)
        first = done if kind == r.LITERAL or length < _HASHED - 2 else done + length - 3
        done += length
        for pixel in range(first, min(done, pixels - _HASHED)):
            if (pixel + pixel // sheet.above) & 1:  # half of them, as on a chessboard
                place, tag = _hint(space, pixel, pixels, planes, index)
                simd.store_position(index, place, used + pixel << _TAG_BITS | tag)
    simd.store_position(space, sheet.record, used)
    size, done = r.SHIFT_BYTES, 0
    while done < pixels:
        code = _CODES[min(pixels - done, _LONGEST)]
        simd.store_byte(space, sheet.record + size, r.LATEST << CODE_BITS | code)
        size, done = size + 1, done + LENGTHS[code]
    return size


def least_bytes(frames: np.ndarray, geometry: Geometry) -> float:
    """The median record among the last of some frames, with the earlier ones in the atlas.

    The last ones stay out of it, or a frame that only drifts would seem to cost one step's change.
    """
    sheet, tried = r.sheet_for(geometry), min(_TRIED_FRAMES, len(frames) // 2)
    atlas, index = np.empty(frames.size + r.PADDING, np.uint8), np.zeros(_TRIAL_INDEX_BYTES, "u1")
    sizes, stream = np.zeros(len(frames), np.int64), np.zeros(3, np.int32)
    _try(
        frames.ravel(), len(frames) - tried, space_for(sheet)[0], sheet, atlas, index, stream, sizes
    )
    return median(sizes[-tried:].tolist())


@kernel(INPUT, INT, BYTES, SHEET, BYTES, BYTES, types.Array(types.int32, 1, "C"), INTS)
def _try(
    frames: Bytes,
    first: int,
    space: Bytes,
    sheet: Sheet,
    atlas: Bytes,
    index: Bytes,
    stream: np.ndarray,
    sizes: np.ndarray,
) -> None:
    for frame in range(len(sizes)):
        at = frame * sheet.width
        simd.copy(space, 0, frames, at, sheet.width)
        if frame < first:
            join(space, sheet, 0, atlas, at, index, stream)
        else:
            size = encode(space, sheet, atlas, first * sheet.width, index, stream)[0]
            sizes[frame] = sheet.width if size > sheet.width // _LARGEST_SHARE else size
