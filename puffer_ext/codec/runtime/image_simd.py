"""The vector instructions for images, under the rules in `simd`."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from puffer_ext.codec.runtime.jit import WIDE
from puffer_ext.codec.runtime.simd import (
    I1,
    I8,
    I32,
    I64,
    LANES,
    LINE,
    LINE_MASK,
    WORD,
    Emitter,
    instruction,
)

TILE = 16
SPLIT_PIXELS = BLOCK = 32

_BLOCK = ir.VectorType(I8, BLOCK)
_WORDS = ir.VectorType(I64, 8)
# Three swaps turn a word's 8 by 8 bits over: how far the bits move, and which ones.
_SWAPS = (7, 0x00AA00AA00AA00AA), (14, 0x0000CCCC0000CCCC), (28, 0x00000000F0F0F0F0)


def _pick(e: Emitter, left: Any, right: Any, places: Iterable[int]) -> Any:
    order = [I32(place) for place in places]
    return e.ir.shuffle_vector(left, right, ir.VectorType(I32, len(order))(order))


def _end_to_end(e: Emitter, vectors: list[Any]) -> Any:
    """A power of two of them, end to end."""
    while len(vectors) > 1:
        whole = range(2 * vectors[0].type.count)
        vectors = [_pick(e, vectors[i], vectors[i + 1], whole) for i in range(0, len(vectors), 2)]
    return vectors[0]


def _all(kind: ir.VectorType, value: int) -> Any:
    return kind([kind.element(value)] * kind.count)


def _row(e: Emitter, first: Any, stride: Any, number: Any) -> Any:
    return e.ir.add(first, e.ir.mul(stride, I64(number) if isinstance(number, int) else number))


def _least(e: Emitter, one: Any, other: Any) -> Any:
    return e.ir.select(e.ir.icmp_signed("<", one, other), one, other)


def splitter(channels: int) -> Callable[..., Any]:
    def split(e: Emitter, target: Any, to: Any, stride: Any, source: Any, at: Any) -> None:
        """Reads 32 pixels, and writes channel c of them at to + c * stride."""
        size = SPLIT_PIXELS * channels
        kind = ir.VectorType(I8, size)
        pixels = e.ir.load(e.address(source, at, size, kind), align=1)
        for channel in range(channels):
            plane = _pick(e, pixels, kind(ir.Undefined), range(channel, size, channels))
            e.store(target, _row(e, to, stride, channel), plane)

    return instruction(split)


def joiner(channels: int) -> Callable[..., Any]:
    def join(e: Emitter, target: Any, to: Any, source: Any, at: Any, stride: Any) -> None:
        """The inverse of a splitter, for up to four channels."""
        kind, size = ir.VectorType(I8, SPLIT_PIXELS), SPLIT_PIXELS * channels
        planes = [e.load(source, _row(e, at, stride, c), kind) for c in range(channels)]
        planes += [kind(ir.Undefined)] * (4 - channels)
        order = (i % channels * SPLIT_PIXELS + i // channels for i in range(size))
        pixels = _pick(e, _end_to_end(e, planes[:2]), _end_to_end(e, planes[2:]), order)
        e.ir.store(pixels, e.address(target, to, size, pixels.type), align=1)

    return instruction(join)


def _turned(e: Emitter, rows: list[Any]) -> list[Any]:
    """16 by 16 bytes, transposed."""
    halves = [[i // 2 + i % 2 * TILE + half for i in range(TILE)] for half in (0, TILE // 2)]
    for _ in range(4):
        rows = [_pick(e, rows[i], rows[i + 8], half) for i in range(8) for half in halves]
    return rows


@instruction
def split_tile(
    e: Emitter, target: Any, to: Any, stride: Any, source: Any, at: Any, step: Any, channels: Any
) -> None:
    """Reads 16 bytes at each of 16 pixels, `step` apart, and writes the first channels' planes."""
    planes = _turned(e, [e.load(source, _row(e, at, step, i), LANES) for i in range(TILE)])
    last = e.ir.sub(channels, I64(1))
    for channel in reversed(range(TILE)):  # those that are not wanted are written over
        e.store(target, _row(e, to, stride, _least(e, I64(channel), last)), planes[channel])


@instruction
def join_tile(
    e: Emitter, target: Any, to: Any, step: Any, source: Any, at: Any, stride: Any, channels: Any
) -> None:
    """The inverse. It writes all 16 bytes at each pixel, in order."""
    last = e.ir.sub(channels, I64(1))
    starts = (_row(e, at, stride, _least(e, I64(channel), last)) for channel in range(TILE))
    for i, pixel in enumerate(_turned(e, [e.load(source, start, LANES) for start in starts])):
        e.store(target, _row(e, to, step, i), pixel)


def _prediction(e: Emitter, space: Any, at: Any, sources: Any) -> Any:
    """a + b - c, whose distances from `at` are the three words at `sources`."""
    distances = (e.load(space, e.ir.add(sources, I64(8 * i)), I64) for i in range(3))
    a, b, c = (e.load(space, e.ir.add(at, distance), LINE) for distance in distances)
    return e.ir.sub(e.ir.add(a, b), c)


def _zigzag(e: Emitter, line: Any) -> Any:
    return e.ir.xor(e.ir.add(line, line), e.ir.ashr(line, _all(LINE, 7)))


def _bits_turned(e: Emitter, line: Any) -> Any:
    words = e.ir.bitcast(line, _WORDS)
    for distance, mask in _SWAPS:
        shift = _all(_WORDS, distance)
        moved = e.ir.and_(e.ir.xor(words, e.ir.lshr(words, shift)), _all(_WORDS, mask))
        words = e.ir.xor(e.ir.xor(words, moved), e.ir.shl(moved, shift))
    return e.ir.bitcast(words, LINE)


def _nonzero(e: Emitter, vector: Any) -> Any:
    flags = e.ir.icmp_unsigned("!=", vector, vector.type(None))
    return e.ir.zext(e.ir.bitcast(flags, ir.IntType(vector.type.count)), I64)


@instruction
def residual_sizes(e: Emitter, space: Any, at: Any, sources: Any) -> Any:
    """Reads the line and its prediction. The bytes that its residual takes with their byte masks:
    as it is, plus 256 times as bit planes.
    """
    residual = e.ir.sub(e.load(space, at, LINE), _prediction(e, space, at, sources))
    # A word has a bit plane for each bit that any of its bytes has.
    halves = e.ir.bitcast(_zigzag(e, residual), ir.VectorType(I32, 16))
    used = e.ir.or_(*(_pick(e, halves, halves, range(odd, 16, 2)) for odd in (0, 1)))
    for distance in (16, 8):
        used = e.ir.or_(used, e.ir.lshr(used, _all(used.type, distance)))
    used = e.ir.trunc(used, WORD)
    words = e.ir.ctpop(_nonzero(e, used))
    plain = e.ir.add(words, e.ir.ctpop(_nonzero(e, residual)))
    planes = e.ir.add(words, e.ir.ctpop(e.ir.bitcast(used, I64)))
    return e.ir.or_(plain, e.ir.shl(planes, I64(8)))


@instruction
def store_residual(e: Emitter, space: Any, to: Any, at: Any, sources: Any, as_planes: Any) -> Any:
    """Writes 64 bytes: the line's residual. Bit i of the result is set where byte i is not zero."""
    residual = e.ir.sub(e.load(space, at, LINE), _prediction(e, space, at, sources))
    planes = _bits_turned(e, _zigzag(e, residual))
    residual = e.ir.select(e.ir.icmp_unsigned("!=", as_planes, I64(0)), planes, residual)
    e.store(space, to, residual)
    return _nonzero(e, residual)


def _ranks_table(e: Emitter) -> Any:
    """For each 8-bit mask, two shuffles whose sum spreads 16 bytes: one for when it is the mask of
    the first word, and one for the second. 128 and more stand for zero.
    """
    name = "puffer_ext_ranks"
    if name not in e.ir.module.globals:
        bits = (np.arange(256)[:, None] >> np.arange(8)) & 1
        ranks = np.where(bits, np.cumsum(bits, axis=1) - 1, 128)
        counts = np.repeat(bits.sum(axis=1, keepdims=True), 8, axis=1)
        table = np.vstack([np.hstack([ranks, counts]), np.hstack([0 * ranks, ranks])])
        constant = cgutils.make_bytearray(table.astype(np.uint8).tobytes())
        cgutils.global_constant(e.ir.module, name, constant).align = 64
    return e.ir.bitcast(e.ir.module.globals[name], LANES.as_pointer())


def _expanded(e: Emitter, data: Any, at: Any, mask: Any) -> Any:
    if WIDE:
        packed, picks = e.address(data, at, e.ir.ctpop(mask)), e.ir.bitcast(mask, LINE_MASK)
        return e.call("llvm.masked.expandload.v64i8", LINE, packed, picks, LINE(None))
    table, parts = _ranks_table(e), []
    for first in range(0, 64, 16):
        low, high = (e.ir.and_(e.ir.lshr(mask, I64(first + i)), I64(255)) for i in (0, 8))
        rows = low, e.ir.add(high, I64(256))
        order = e.ir.add(*(e.ir.load(e.ir.gep(table, [row])) for row in rows))
        before = e.ir.ctpop(e.ir.and_(mask, I64((1 << first) - 1)))
        parts.append(e.look_up(e.load(data, e.ir.add(at, before), LANES), order))
    return _end_to_end(e, parts)


@instruction
def restore_line(
    e: Emitter, space: Any, at: Any, sources: Any, as_planes: Any, packed: Any, mask: Any
) -> None:
    """Undoes `store_residual`, from the bytes that `mask` picked. Reads 64 bytes at `packed`."""
    residual = _expanded(e, space, packed, mask)
    zigzag = _bits_turned(e, residual)
    signs = e.ir.neg(e.ir.and_(zigzag, _all(LINE, 1)))
    planes = e.ir.xor(e.ir.lshr(zigzag, _all(LINE, 1)), signs)
    residual = e.ir.select(e.ir.icmp_unsigned("!=", as_planes, I64(0)), planes, residual)
    e.store(space, at, e.ir.add(residual, _prediction(e, space, at, sources)))


@instruction
def differing_block(e: Emitter, left: Any, left_at: Any, right: Any, right_at: Any) -> Any:
    """Reads 32 bytes of each array. Bit i is set where byte i differs."""
    blocks = e.load(left, left_at, _BLOCK), e.load(right, right_at, _BLOCK)
    return e.ir.zext(e.ir.bitcast(e.ir.icmp_unsigned("!=", *blocks), I32), I64)


@instruction
def copy_block(e: Emitter, target: Any, to: Any, source: Any, at: Any) -> None:
    """Reads and writes 32 bytes."""
    e.store(target, to, e.load(source, at, _BLOCK))


@instruction
def fill_block(e: Emitter, target: Any, to: Any, byte: Any) -> None:
    """Writes 32 bytes."""
    first = e.ir.insert_element(_BLOCK(None), e.ir.trunc(byte, I8), I32(0))
    e.store(target, to, _pick(e, first, first, [0] * BLOCK))


@instruction
def trailing_zeros(e: Emitter, word: Any) -> Any:
    return e.ir.cttz(word, I1(0))
