"""The pixel record: the bytes that make a frame from a base frame and from its own earlier lines.

A frame is padded with zeros to whole lines of 64 bytes, and all around it lie zeros as well.

    | move: i16 | line mask | modes | word masks | byte masks | bytes |

    line mask    a bit for each line. One that is not listed equals the base's.
    modes        4 bits for each listed line: its predictor, plus 8 if it is held as bit planes.
    word masks   one byte for each listed line: which words of its residual are not zero.
    byte masks   one byte for each of those words: which of its bytes are not zero.
    bytes        those bytes.

The residual is the line minus its prediction, byte by byte. For bit planes it is zigzagged (0, -1,
1, -2, ...) and each word's 8 by 8 bits are transposed, so small residuals leave most bytes zero.
With x the frame and b the base, the predictors of byte i are:

    0  b[i]                4  b[i] + x[i - plane] - b[i - plane]
    1  b[i + move]         5  b[i + move] + x[i - plane] - b[i + move - plane]
    2  x[i - above]        6  x[i - plane]
    3  x[i - above] + x[i - plane] - x[i - plane - above]
    7  b[i] + x[i - above] - b[i - above]

Prefix sums find every residual at once, and a line needs only lines at least `above` bytes back.
"""

import numpy as np

from puffer_ext.codec.delta.records import DAMAGED, LINE, PLACES, RANKS, SELECT, Bytes
from puffer_ext.codec.pixel.canvas import SOURCE_BYTES, Canvas
from puffer_ext.codec.pixel.motion import find_move
from puffer_ext.codec.runtime import image_simd, simd
from puffer_ext.codec.runtime.jit import WIDE, inline, out_of_line

_AS_PLANES = 8
# The predictors worth trying, one a hex digit from the lowest, and then an F. They are indexed by
# what the base offers (nothing, itself, or also a move) and by whether there is a plane before.
_CANDIDATES = np.array([[0xF20, 0xF0623], [0xF720, 0xF672340], [0xF7201, 0xF67234501]])
_GOOD_ENOUGH = 2  # bytes


@inline
def _set_sources(space: Bytes, at: int, a: int, b: int, c: int) -> None:
    simd.store_word(space, at, a)
    simd.store_word(space, at + 8, b)
    simd.store_word(space, at + 16, c)


@inline
def _set_predictors(space: Bytes, canvas: Canvas, move: int) -> None:
    """Each is a + b - c, at those distances from the line."""
    at, base, up, back = canvas.sources, canvas.base - canvas.frame, -canvas.above, -canvas.plane
    moved = base + move
    _set_sources(space, at, base, base, base)
    _set_sources(space, at + SOURCE_BYTES, moved, base, base)
    _set_sources(space, at + 2 * SOURCE_BYTES, up, base, base)
    _set_sources(space, at + 3 * SOURCE_BYTES, up, back, back + up)
    _set_sources(space, at + 4 * SOURCE_BYTES, base, back, base + back)
    _set_sources(space, at + 5 * SOURCE_BYTES, moved, back, moved + back)
    _set_sources(space, at + 6 * SOURCE_BYTES, back, base, base)
    _set_sources(space, at + 7 * SOURCE_BYTES, base, up, base + up)


@inline
def _line_count(canvas: Canvas) -> int:
    return (canvas.width + LINE - 1) >> 6


@inline
def _best_mode(space: Bytes, canvas: Canvas, at: int, candidates: int) -> int:
    best = 1 << 16  # size * 16 + mode
    while candidates != 0xF and best >= 16 * (_GOOD_ENOUGH + 1):
        predictor = candidates & 15
        sizes = image_simd.residual_sizes(space, at, canvas.sources + predictor * SOURCE_BYTES)
        best = min(best, (sizes & 255) << 4 | predictor, sizes >> 8 << 4 | _AS_PLANES | predictor)
        candidates >>= 4
    return best & 15


@inline
def _pack_line(space: Bytes, to: int, at: int, mask: int) -> None:
    if WIDE:
        simd.compress_line(space, to, space, at, mask)
    else:
        for word in range(8):
            picks = mask >> 8 * word & 255
            simd.store_word(
                space, to, simd.shuffle(simd.load_word(space, at + 8 * word), PLACES[picks])
            )
            to += simd.popcount(picks)


@out_of_line
def encode(space: Bytes, canvas: Canvas, has_base: bool) -> tuple[int, int]:
    """Make the record for the canvas's frame. Returns its size, and how many lines it lists.

    Without a base, the canvas's must be zeros.
    """
    frame, record, lines = canvas.frame, canvas.record, _line_count(canvas)
    listed = 0
    for line in range(lines):
        simd.store_position(space, canvas.lines + 4 * listed, line)
        at = line * LINE
        listed += simd.differing_bytes(space, frame + at, space, canvas.base + at) != 0
    move = find_move(space, canvas, listed) if has_base else 0
    _set_predictors(space, canvas, move)
    offers = has_base + (move != 0)

    modes = record + 2 + (lines + 7 >> 3)
    word_masks = modes + (listed + 1 >> 1)
    simd.fill_zeros(space, record, word_masks - record)
    simd.store_byte(space, record, move)
    simd.store_byte(space, record + 1, move >> 8)
    byte_masks, residual = word_masks + listed, canvas.sections
    end = residual + LINE
    for i in range(listed):
        line = simd.load_position(space, canvas.lines + 4 * i)
        at = frame + line * LINE
        mode = _best_mode(space, canvas, at, _CANDIDATES[offers, int(line * LINE >= canvas.plane)])
        sources = canvas.sources + (mode & 7) * SOURCE_BYTES
        mask = image_simd.store_residual(space, residual, at, sources, mode & _AS_PLANES)
        flags, pair = record + 2 + (line >> 3), modes + (i >> 1)
        simd.store_byte(space, flags, simd.load_byte(space, flags) | 1 << (line & 7))
        simd.store_byte(space, pair, simd.load_byte(space, pair) | mode << 4 * (i & 1))
        word_mask = simd.nonzero_bytes(mask)
        simd.store_byte(space, word_masks + i, word_mask)
        simd.store_word(space, byte_masks, simd.shuffle(mask, PLACES[word_mask]))
        byte_masks += simd.popcount(word_mask)
        _pack_line(space, end, residual, mask)
        end += simd.popcount(mask)
    packed = end - residual - LINE
    simd.copy(space, byte_masks, space, residual + LINE, packed)
    return byte_masks + packed - record, listed


@out_of_line
def apply(space: Bytes, canvas: Canvas, size: int) -> int:
    """Change the canvas's frame and base, which are equal, by the `size` bytes of its record.

    Those may be anything, up to a frame's width. Returns the lines that it lists, or DAMAGED.
    """
    frame, record, lines = canvas.frame, canvas.record, _line_count(canvas)
    end, modes = record + size, record + 2 + (lines + 7 >> 3)
    listed = 0
    for i in range(lines + 7 >> 3):
        flags = simd.load_byte(space, record + 2 + i)
        simd.store_positions(space, canvas.lines + 4 * listed, PLACES[flags], 8 * i)
        listed += simd.popcount(flags)
    word_masks = modes + (listed + 1 >> 1)
    byte_masks = word_masks + listed
    if byte_masks > end:
        return DAMAGED
    if listed and simd.load_position(space, canvas.lines + 4 * listed - 4) >= lines:
        return DAMAGED
    at = byte_masks
    for i in range(0, listed, 8):
        own = -1 if listed - i >= 8 else (1 << 8 * (listed - i)) - 1
        at += simd.popcount(simd.load_word(space, word_masks + i) & own)
    _set_predictors(space, canvas, simd.load_word(space, record) << 48 >> 48)

    for i in range(listed):
        if at > end:
            break
        word_mask = simd.load_byte(space, word_masks + i)
        mask = simd.shuffle(simd.load_word(space, byte_masks), RANKS[word_mask]) & SELECT[word_mask]
        byte_masks += simd.popcount(word_mask)
        mode = simd.load_byte(space, modes + (i >> 1)) >> 4 * (i & 1)
        line = frame + simd.load_position(space, canvas.lines + 4 * i) * LINE
        sources = canvas.sources + (mode & 7) * SOURCE_BYTES
        image_simd.restore_line(space, line, sources, mode & _AS_PLANES, at, mask)
        at += simd.popcount(mask)
    simd.fill_zeros(space, frame + canvas.width, LINE)  # whatever the record made of the padding
    for i in range(listed):
        start = simd.load_position(space, canvas.lines + 4 * i) * LINE
        simd.copy_line(space, canvas.base + start, space, frame + start)
    return listed if at == end else DAMAGED
