"""The record: the bytes that turn one row into another row of the same width.

A row is at least 64 bytes wide. It is cut into lines of 64 bytes, and a line into 8 words of 8
bytes. The last line is the row's last 64 bytes, so it may overlap the one before; bytes in the
overlap count with the earlier line. No mask can therefore point outside the row.

    delta record   | line mask | word masks | byte masks | bytes |
    raw record     | 0x01      | the whole row                   |

    line mask    lines // 8 + 1 bytes. Bit 0 is clear; bit i + 1 is set if line i changes.
    word masks   one byte for each changed line: which of its words change.
    byte masks   one byte for each changed word: which of its bytes change.
    bytes        the new value of each changed byte.

Bits count from the lowest, and every section is in the row's order. The length of a section is the
number of bits set in the one before it, so a prefix sum finds any byte.
"""

import numpy as np

from puffer_ext.codec.runtime import simd
from puffer_ext.codec.runtime.jit import WIDE, inline

Bytes = np.ndarray

LINE = 64
RAW = 1
MAX_WIDTH = 1 << 28
# Records are read and written a vector at a time, so their buffers end with this much to spare.
PADDING = 64
DAMAGED = -1
_READ_AHEAD = 2048

_bits = (np.arange(256)[:, None] >> np.arange(8)) & 1


def _words(lanes: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(lanes, dtype=np.uint8).view(np.int64).ravel()


# For each 8-bit mask: the set bits' places, each place's rank among them, and a byte-wide mask.
PLACES = _words(np.argsort(1 - _bits, axis=1, kind="stable"))
RANKS = _words(np.cumsum(_bits, axis=1) - _bits)
SELECT = _words(_bits * 255)


@inline
def _layout(width: int) -> tuple[int, int, int]:
    """Lines in a row, and where `work` lists masks and words. It lists lines first."""
    lines = (width + LINE - 1) >> 6
    return lines, 8 * (lines + 12), 16 * (lines + 12)


@inline
def encode(
    row: Bytes, at: int, base: Bytes, base_at: int, width: int, limit: int, out: Bytes, work: Bytes
) -> tuple[int, int, int]:
    """Write into `out` the record that turns the base into the row.

    The record is raw if a delta would take over `limit` bytes. Returns its size, the size that a
    delta takes, and the number of changed lines, which `adopt` needs.
    """
    lines, masks, words = _layout(width)
    last = width - LINE
    changed = 0
    for line in range(lines - 1):
        # The CPU's own prefetcher loses the thread while a record is being packed.
        simd.prefetch(row, at + line * LINE + _READ_AHEAD)
        simd.prefetch(base, base_at + line * LINE + _READ_AHEAD)
        mask = simd.differing_bytes(row, at + line * LINE, base, base_at + line * LINE)
        simd.store_word(work, 8 * changed, line)
        simd.store_word(work, masks + 8 * changed, mask)
        changed += mask != 0
    simd.prefetch(row, at + last + _READ_AHEAD)
    simd.prefetch(base, base_at + last + _READ_AHEAD)
    mask = simd.differing_bytes(row, at + last, base, base_at + last)
    mask &= -1 << (lines * LINE - width)
    simd.store_word(work, 8 * changed, lines - 1)
    simd.store_word(work, masks + 8 * changed, mask)
    changed += mask != 0

    word_masks = (lines >> 3) + 1
    simd.store_word(out, 0, 0)  # apart, since the loop becomes a call that most rows can skip
    for zeroed in range(8, word_masks, 8):
        simd.store_word(out, zeroed, 0)
    byte_masks = word_masks + changed
    word_count = 0
    byte_count = 0
    for i in range(changed):
        line = simd.load_word(work, 8 * i)
        mask = simd.load_word(work, masks + 8 * i)
        flags = (line + 1) >> 3
        simd.store_byte(out, flags, simd.load_byte(out, flags) | 1 << ((line + 1) & 7))
        word_mask = simd.nonzero_bytes(mask)
        places = PLACES[word_mask]
        simd.store_byte(out, word_masks + i, word_mask)
        simd.store_word(out, byte_masks + word_count, simd.shuffle(mask, places))
        if not WIDE:
            simd.store_positions(work, words + 4 * word_count, places << 3, min(line * LINE, last))
        word_count += simd.popcount(word_mask)
        byte_count += simd.popcount(mask)

    end = byte_masks + word_count
    size = end + byte_count
    if size > limit:
        simd.store_byte(out, 0, RAW)
        simd.copy(out, 1, row, at, width)
        return width + 1, size, changed
    if WIDE:
        for i in range(changed):
            mask = simd.load_word(work, masks + 8 * i)
            simd.compress_line(
                out, end, row, at + min(simd.load_word(work, 8 * i) * LINE, last), mask
            )
            end += simd.popcount(mask)
    else:
        for i in range(word_count):
            byte_mask = simd.load_byte(out, byte_masks + i)
            word = simd.load_word(row, at + simd.load_position(work, words + 4 * i))
            simd.store_word(out, end, simd.shuffle(word, PLACES[byte_mask]))
            end += simd.popcount(byte_mask)
    return size, size, changed


@inline
def adopt(
    row: Bytes, at: int, base: Bytes, base_at: int, width: int, changed: int, work: Bytes
) -> None:
    """Straight after `encode` on the same rows, make the row equal to the base."""
    for i in range(changed):
        start = min(simd.load_word(work, 8 * i) * LINE, width - LINE)
        simd.copy_line(row, at + start, base, base_at + start)


@inline
def apply(data: Bytes, at: int, end: int, row: Bytes, width: int, work: Bytes) -> int:
    """Change `row` by the record at `at`. Returns where the record ends, or DAMAGED.

    `data` must go on for PADDING bytes after `end`. Its contents may be anything.
    """
    if at >= end:
        return DAMAGED
    first = simd.load_byte(data, at)
    if first & RAW:
        if first != RAW or at + 1 + width > end:
            return DAMAGED
        simd.copy(row, 0, data, at + 1, width)
        return at + 1 + width

    # Each level is flattened into a list before the next is read: short nested loops would
    # mispredict a branch for nearly every line.
    lines, _, words = _layout(width)
    last = width - LINE
    word_masks = at + (lines >> 3) + 1
    if word_masks > end:
        return DAMAGED
    changed = 0
    for i in range(word_masks - at):
        flags = simd.load_byte(data, at + i)
        simd.store_positions(work, 4 * changed, PLACES[flags], 8 * i - 1)
        changed += simd.popcount(flags)
    if changed == 0:
        return word_masks
    byte_masks = word_masks + changed
    if byte_masks > end or simd.load_position(work, 4 * changed - 4) >= lines:
        return DAMAGED

    word_count = 0
    for i in range(changed):
        word_mask = simd.load_byte(data, word_masks + i)
        if not WIDE:
            start = min(simd.load_position(work, 4 * i) * LINE, last)
            simd.store_positions(work, words + 4 * word_count, PLACES[word_mask] << 3, start)
        word_count += simd.popcount(word_mask)
    at = byte_masks + word_count
    if at > end:
        return DAMAGED

    if WIDE:
        for i in range(changed):
            word_mask = simd.load_byte(data, word_masks + i)
            mask = simd.shuffle(simd.load_word(data, byte_masks), RANKS[word_mask])
            mask &= SELECT[word_mask]
            byte_masks += simd.popcount(word_mask)
            if at + simd.popcount(mask) > end:
                return DAMAGED
            simd.expand_line(row, min(simd.load_position(work, 4 * i) * LINE, last), data, at, mask)
            at += simd.popcount(mask)
    else:
        for i in range(word_count):
            byte_mask = simd.load_byte(data, byte_masks + i)
            start = simd.load_position(work, words + 4 * i)
            select = SELECT[byte_mask]
            new = simd.shuffle(simd.load_word(data, at), RANKS[byte_mask])
            simd.store_word(row, start, (simd.load_word(row, start) & ~select) | (new & select))
            at += simd.popcount(byte_mask)
            if at > end:
                return DAMAGED
    return at


@inline
def copy_row(out: Bytes, to: int, source: Bytes, at: int, size: int, upcoming: int) -> None:
    """Copy `size` bytes, and start fetching as many at `upcoming` in `out`, for a later row."""
    if size >= LINE:
        for start in range(0, size - LINE, LINE):
            simd.prefetch(out, upcoming + start)
            simd.copy_line(out, to + start, source, at + start)
        simd.copy_line(out, to + size - LINE, source, at + size - LINE)
    elif size >= 8:
        for start in range(0, size - 8, 8):
            simd.store_word(out, to + start, simd.load_word(source, at + start))
        simd.store_word(out, to + size - 8, simd.load_word(source, at + size - 8))
    else:
        simd.copy(out, to, source, at, size)
    simd.prefetch(out, upcoming + size - 1)


@inline
def blank_rows(data: Bytes, at: int, width: int, most: int) -> int:
    """How many rows of zeros the data starts with, up to `most`."""
    for row in range(most):
        start = at + row * width
        for offset in range(0, width, 8):
            if simd.load_word(data, start + min(offset, width - 8)):
                return row
    return most


@inline
def same(left: Bytes, left_at: int, right: Bytes, right_at: int, size: int) -> bool:
    """Whether two spans of at least 64 bytes are equal."""
    for start in range(0, size - LINE, LINE):
        if simd.differing_bytes(left, left_at + start, right, right_at + start):
            return False
    return simd.differing_bytes(left, left_at + size - LINE, right, right_at + size - LINE) == 0
