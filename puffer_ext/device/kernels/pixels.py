"""The kernel that applies the records of `codec.pixel.records`, which an engine has checked."""

import triton
import triton.language as tl

from puffer_ext.device.kernels.bits import count_bits, expand
from puffer_ext.engines.frames import packing

START, LISTED = tl.constexpr(packing.START), tl.constexpr(packing.LISTED)
BASE, JOB_COLUMNS = tl.constexpr(packing.BASE), tl.constexpr(packing.JOB_COLUMNS)
RAW = tl.constexpr(packing.RAW)


@triton.jit
def _byte(record: tl.tensor, at: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(record + at, live, other=0).to(tl.int32)


@triton.jit
def _pixels(frame: tl.tensor, at: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return _byte(frame, at, live & (at >= 0) & (at < WIDTH))


@triton.jit
def _from_bit_planes(residual: tl.tensor) -> tl.tensor:
    byte = tl.arange(0, 8)[None, None, :].to(tl.int64)
    planes = tl.reshape(residual, (residual.shape[0], 8, 8)).to(tl.int64)
    bits = (tl.sum(planes << (8 * byte), 2)[:, :, None] >> byte) & 0x0101010101010101
    zigzag = tl.reshape(((bits * 0x0102040810204080) >> 56).to(tl.int32) & 255, residual.shape)
    return (zigzag >> 1) ^ -(zigzag & 1)


@triton.jit(do_not_specialize=["first_job", "stop_job"])
def decode_pixels(
    data: tl.tensor,
    jobs: tl.tensor,
    frames: tl.tensor,
    first_job: tl.int64,
    stop_job: tl.int64,
    WIDTH: tl.constexpr,
    ABOVE: tl.constexpr,
    PLANE: tl.constexpr,
    TASKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Job j makes frame j from an earlier launch's. Its listed lines are made one after another."""
    job = first_job + tl.program_id(0).to(tl.int64) * TASKS + tl.arange(0, TASKS)[:, None]
    fields, real = jobs + job * JOB_COLUMNS, job < stop_job
    record = data + tl.load(fields + START, real, other=0)
    listed = tl.load(fields + LISTED, real, other=0).to(tl.int32)
    x, b = frames + job * WIDTH, frames + tl.load(fields + BASE, real, other=0) * WIDTH
    for first in range(0, WIDTH, BLOCK):
        at = first + tl.arange(0, BLOCK)[None, :]
        own = real & (at < WIDTH)
        whole = tl.load(record + at, own & (listed == RAW), other=0)
        tl.store(x + at, whole | tl.load(b + at, own & (listed != RAW), other=0), own)

    LINES: tl.constexpr = (WIDTH + 63) // 64
    MODES: tl.constexpr = 2 + (LINES + 7) // 8
    lane, coded = tl.arange(0, 64)[None, :], listed > 0
    move = (_byte(record, 0, coded) << 16 | _byte(record, 1, coded) << 24) >> 16
    word_masks = record + MODES + (listed + 1) // 2
    byte_masks = word_masks + listed
    values = byte_masks
    first = 0
    while first < tl.max(listed):
        values += count_bits(_byte(word_masks, first + lane, first + lane < listed))
        first += 64

    line, done = tl.zeros((TASKS, 1), tl.int32), tl.zeros((TASKS, 1), tl.int32)
    while tl.max(tl.where(line < LINES, listed - done, 0)) > 0:
        ahead = line + lane
        flags = _byte(record, 2 + (ahead >> 3), (done < listed) & (ahead < LINES)) >> (ahead & 7)
        skipped = tl.min(tl.where(flags & 1 != 0, lane, 64), 1, keep_dims=True)
        live, line = skipped < 64, line + skipped
        mode = _byte(record, MODES + (done >> 1), live) >> (4 * (done & 1))
        masks, byte_masks = expand(byte_masks, _byte(word_masks, done, live))
        residual, values = expand(values, masks)
        residual = tl.where(mode & 8 != 0, _from_bit_planes(residual), residual)

        tl.debug_barrier()  # other threads wrote the lines before
        predictor, at = mode & 7, line * 64 + lane
        moved = at + tl.where((predictor == 1) | (predictor == 5), move, 0)
        back = tl.where((predictor == 2) | (predictor == 7), ABOVE, PLANE)
        from_base, from_self = live & ((0b10110011 >> predictor) & 1 != 0), live & (predictor > 1)
        both_ways = live & (predictor == 3)
        value = residual + _pixels(b, moved, from_base, WIDTH)
        value += _pixels(x, at - back, from_self, WIDTH)
        value -= _pixels(b, moved - back, from_base & from_self, WIDTH)
        value += _pixels(x, at - ABOVE, both_ways, WIDTH)
        value -= _pixels(x, at - ABOVE - PLANE, both_ways, WIDTH)
        tl.store(x + at, value.to(tl.uint8), live & (at < WIDTH))
        line, done = line + live.to(tl.int32), done + live.to(tl.int32)
