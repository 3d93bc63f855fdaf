"""The kernels that decode the jobs of `codec.delta.chunks`.

A record starts where the one before it ends, and that is the only serial part of the format. So
`index_records` walks each job's masks, touching no row, and notes where every block of 64 words
finds its own. `decode_blocks` then runs once for each block of each job. It keeps the block in
registers, needs one prefix sum a record, and writes each output byte once.

The index has one entry of int64 for each record of each job:

    | values | words, masks, before |   the last three repeat for each block

    values   where the record's new bytes start in the data; negated if the record is raw
    words    bit w is set if the block's word w changes
    masks    where the block's byte masks start in the data
    before   how many new bytes belong to earlier blocks

Positions in the data and the output are 64-bit; those within one record fit in 32. Every load of
a record stops at its chunk's end.
"""

import triton
import triton.language as tl

from puffer_ext.codec.delta import chunks, records
from puffer_ext.device.kernels.bits import bits_in_byte

BASE, START, END = tl.constexpr(chunks.BASE), tl.constexpr(chunks.START), tl.constexpr(chunks.END)
SKIP, COUNT, DEST = tl.constexpr(chunks.SKIP), tl.constexpr(chunks.COUNT), tl.constexpr(chunks.DEST)
JOB_COLUMNS, ZEROS = tl.constexpr(chunks.JOB_COLUMNS), tl.constexpr(chunks.ZEROS)
RAW = tl.constexpr(records.RAW)


@triton.jit
def _bits_in_word(word: tl.tensor) -> tl.tensor:
    pairs = word - ((word >> 1) & 0x5555555555555555)
    nibbles = (pairs & 0x3333333333333333) + ((pairs >> 2) & 0x3333333333333333)
    octets = (nibbles + (nibbles >> 4)) & 0x0F0F0F0F0F0F0F0F
    return ((octets * 0x0101010101010101) >> 56).to(tl.int32)


# Sizes that vary by batch are not specialised on: the binary that was checked is the one that runs.
@triton.jit(do_not_specialize=["job_count", "most_records"])
def index_records(
    data: tl.tensor,
    jobs: tl.tensor,
    index: tl.tensor,
    job_count: tl.tensor,
    most_records: tl.tensor,
    WIDTH: tl.constexpr,
    LINES: tl.constexpr,
    BLOCKS: tl.constexpr,
    TASKS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Index TASKS jobs, SPAN blocks at a time. Axes: (job, block, line or word)."""
    job = tl.program_id(0).to(tl.int64) * TASKS + tl.arange(0, TASKS)[:, None]
    fields, real = jobs + job * JOB_COLUMNS, job < job_count
    at = tl.load(fields + START, real, other=0)
    end = tl.load(fields + END, real, other=0)
    needed = tl.load(fields + SKIP, real, other=0) + tl.load(fields + COUNT, real, other=0) - 1
    entry = index + job * most_records * (1 + 3 * BLOCKS)
    span = tl.arange(0, SPAN)[None, :]
    line = tl.arange(0, 8)[None, None, :]
    word = tl.arange(0, 64)[None, None, :]

    record = 0
    longest = tl.max(needed)
    while record < longest:
        live = record < needed
        source = data + at
        left = tl.where(live, tl.minimum(end - at, 1 << 30), 0).to(tl.int32)
        raw = tl.load(source, left > 0, other=0) == RAW
        left = tl.where(raw, 0, left)  # a raw record has no masks, so they all read as zeros
        flag_bytes = tl.minimum(left, LINES // 8 + 1)

        masks_at = tl.full((TASKS, 1), LINES // 8 + 1, tl.int32)
        for first in range(0, LINES // 8 + 1, 2 * SPAN):
            flag_at = first + tl.arange(0, 2 * SPAN)[None, :]
            all_flags = tl.load(source + flag_at, flag_at < flag_bytes, other=0).to(tl.int32)
            masks_at += tl.sum(bits_in_byte(all_flags), 1, keep_dims=True)

        next_line = tl.full((TASKS, 1), LINES // 8 + 1, tl.int32)
        next_word = masks_at
        next_byte = tl.full((TASKS, 1), 0, tl.int32)
        for first in range(0, BLOCKS, SPAN):
            block = first + span
            low = tl.load(source + block, block < flag_bytes, other=0).to(tl.int32)
            high = tl.load(source + block + 1, block + 1 < flag_bytes, other=0).to(tl.int32)
            flags = (low >> 1 | high << 7) & 255
            lines = bits_in_byte(flags)
            line_at = next_line + tl.cumsum(lines, 1) - lines

            places = line_at[:, :, None] + bits_in_byte(flags[:, :, None] & ((1 << line) - 1))
            changed = ((flags[:, :, None] >> line) & 1 != 0) & (places < left[:, :, None])
            word_masks = tl.load(source[:, :, None] + places, changed, other=0).to(tl.int64)
            word_bits = tl.sum(word_masks << (8 * line).to(tl.int64), 2)
            words = _bits_in_word(word_bits)
            word_at = next_word + tl.cumsum(words, 1) - words

            wanted = word < tl.minimum(words, left - word_at)[:, :, None]
            byte_masks = tl.load((source + word_at)[:, :, None] + word, wanted, other=0)
            new_bytes = tl.sum(bits_in_byte(byte_masks.to(tl.int32)), 2)
            before = next_byte + tl.cumsum(new_bytes, 1) - new_bytes

            kept = live & (block < BLOCKS)
            tl.store(entry + 1 + 3 * block, word_bits, kept)
            tl.store(entry + 2 + 3 * block, at + word_at, kept)
            tl.store(entry + 3 + 3 * block, before.to(tl.int64), kept)
            next_line += tl.sum(lines, 1, keep_dims=True)
            next_word += tl.sum(words, 1, keep_dims=True)
            next_byte += tl.sum(new_bytes, 1, keep_dims=True)

        tl.store(entry, tl.where(raw, -(at + 1), at + next_word), live)
        at += tl.where(raw, 1 + WIDTH, next_word + next_byte)
        entry += 1 + 3 * BLOCKS
        record += 1


@triton.jit(do_not_specialize=["job_count", "most_records", "job_rows"])
def decode_blocks(
    data: tl.tensor,
    jobs: tl.tensor,
    index: tl.tensor,
    out: tl.tensor,
    job_count: tl.tensor,
    most_records: tl.tensor,
    job_rows: tl.tensor,
    WIDTH: tl.constexpr,
    LINES: tl.constexpr,
    BLOCKS: tl.constexpr,
    TASKS: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """Decode TASKS blocks of WORDS words. Axes: (task, word, byte).

    Job j writes `j * job_rows` rows further on than its DEST says.
    """
    task = tl.program_id(0).to(tl.int64) * TASKS + tl.arange(0, TASKS)[:, None]
    job, block = task // BLOCKS, (task % BLOCKS).to(tl.int32)
    fields, real = jobs + job * JOB_COLUMNS, job < job_count
    base = tl.load(fields + BASE, real, other=ZEROS)
    end = tl.load(fields + END, real, other=0)
    skip = tl.load(fields + SKIP, real, other=0)
    rows = skip + tl.load(fields + COUNT, real, other=0)
    target = out + (tl.load(fields + DEST, real, other=0) + job * job_rows + skip) * WIDTH
    entry = index + job * most_records * (1 + 3 * BLOCKS)

    word = tl.arange(0, WORDS)[None, :]
    byte = tl.arange(0, 8)[None, None, :]
    line = block * 8 + (word >> 3)
    # The last line is the row's last 64 bytes. What it shares with the line before is not its own.
    column = (tl.minimum(line * 64, WIDTH - 64) + (word & 7) * 8)[:, :, None] + byte
    own = (line < LINES)[:, :, None] & (column >= (line * 64)[:, :, None])
    word_bit = tl.full((1, WORDS), 1, tl.int64) << word.to(tl.int64)

    has_base = own & (base != ZEROS)[:, :, None]
    state = tl.load((data + base)[:, :, None] + column, has_base, other=0)
    tl.store(target[:, :, None] + column, state, own & ((skip == 0) & (rows > 0))[:, :, None])

    row = 1
    longest = tl.max(rows)
    while row < longest:
        live = row < rows
        values = tl.load(entry, live, other=0)
        word_bits = tl.load(entry + 1 + 3 * block, live, other=0)
        masks = tl.load(entry + 2 + 3 * block, live, other=0)
        before = tl.load(entry + 3 + 3 * block, live, other=0).to(tl.int32)
        raw = values < 0
        values = tl.where(raw, -values, values)

        mask_at = masks + _bits_in_word(word_bits & (word_bit - 1))
        changed = (word_bits & word_bit != 0) & (mask_at < end)
        byte_mask = tl.load(data + mask_at, changed, other=0).to(tl.int32)
        new_bytes = bits_in_byte(byte_mask)
        first = before + tl.cumsum(new_bytes, 1) - new_bytes

        # A raw record changes every byte, and has each in its own column.
        byte_mask = tl.where(raw, 255, byte_mask)[:, :, None]
        packed_at = first[:, :, None] + bits_in_byte(byte_mask & ((1 << byte) - 1))
        place = tl.where(raw[:, :, None], column, packed_at)
        left = tl.minimum(end - values, 1 << 30).to(tl.int32)
        is_new = own & ((byte_mask >> byte) & 1 != 0) & (place < left[:, :, None])
        new = tl.load((data + values)[:, :, None] + place, is_new, other=0)
        state = tl.where(is_new, new, state)

        target -= WIDTH
        tl.store(target[:, :, None] + column, state, own & (live & (row >= skip))[:, :, None])
        entry += 1 + 3 * BLOCKS
        row += 1
