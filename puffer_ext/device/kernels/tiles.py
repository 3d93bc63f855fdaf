"""The kernels of storage on a device, where frames are cut into tiles that are coded apart.

So a program needs no other program's work, and a write or a read is one launch. A record starts at
a whole word of its extent, and is named by that word's number. Record 0 is a tile of zeros.

    | base: i32 | older: i32, in a stack | line masks | word masks | byte masks | bytes |

The tile is its base's XOR those bytes, and each level of masks says which bytes of the next are not
zero. With a base of RAW, the tile itself follows the header. `older` is the same tile of the frame
before it in its stack. None of this is ever stored in a file.
"""

import triton
import triton.language as tl

from puffer_ext.device.kernels.bits import compress, count_bits, expand, masks_of, sum_before

RAW = tl.constexpr(-1)
# A chain of this many records is followed by one against the chain's root.
LONGEST_CHAIN = tl.constexpr(8)


@triton.jit
def _body(words: tl.tensor, record: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    return (words + record + (2 if DEPTH > 1 else 1)).to(tl.pointer_type(tl.uint8))


@triton.jit
def _within_observation(
    column: tl.tensor, WIDTH: tl.constexpr, DEPTH: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    """Where the oldest frame has that byte. Frames take turns, RUN bytes at a time."""
    return column if RUN == WIDTH else column // RUN * (DEPTH * RUN) + column % RUN


@triton.jit
def _load_record(
    words: tl.tensor, record: tl.tensor, live: tl.tensor, own: tl.tensor, DEPTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """What the record changes, or zeros unless it is `live`, and its base."""
    TILE: tl.constexpr = own.shape[1]
    base, body = tl.load(words + record, live, other=0), _body(words, record, DEPTH)
    lines = tl.load(body + tl.arange(0, TILE // 512)[None, :], live & (base != RAW), other=0)
    masks, at = expand(body + TILE // 512, lines.to(tl.int32))
    masks, at = expand(at, masks)
    change, at = expand(at, masks)
    raw = tl.load(body + tl.arange(0, TILE)[None, :], own & (base == RAW), other=0)
    return change.to(tl.uint8) | raw, base


@triton.jit
def _append_record(
    words: tl.tensor,
    tile: tl.tensor,
    change: tl.tensor,
    base: tl.tensor,
    older: tl.tensor,
    live: tl.tensor,
    own: tl.tensor,
    DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The new record, and its base, which is RAW if the change would take more than the tile."""
    TILE: tl.constexpr = own.shape[1]
    byte_masks = masks_of(change)
    word_masks = masks_of(byte_masks)
    line_masks = masks_of(word_masks)
    size = TILE // 512 + count_bits(line_masks) + count_bits(word_masks) + count_bits(byte_masks)
    width = tl.sum(own.to(tl.int32), 1, keep_dims=True)
    raw = size >= width
    taken = tl.where(live, (2 if DEPTH > 1 else 1) + (tl.minimum(size, width) + 3) // 4, 0)
    record = tl.atomic_add(words, tl.sum(taken), sem="relaxed") + sum_before(taken, 0)

    base, body, coded = tl.where(raw, RAW, base), _body(words, record, DEPTH), live & ~raw
    tl.store(words + record, base, live)
    if DEPTH > 1:
        tl.store(words + record + 1, older, live)
    tl.store(body + tl.arange(0, TILE)[None, :], tile, own & live & raw)
    tl.store(body + tl.arange(0, TILE // 512)[None, :], line_masks.to(tl.uint8), coded)
    at = compress(body + TILE // 512, word_masks, tl.where(coded, line_masks, 0))
    at = compress(at, byte_masks, tl.where(coded, word_masks, 0))
    compress(at, change, tl.where(coded, byte_masks, 0))
    return record, base


@triton.jit
def _count(values: tl.tensor) -> tl.tensor:
    return tl.sum((values != 0).to(tl.int32), 1, keep_dims=True)


@triton.jit
def _any(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) != 0


# Sizes that vary by call are not specialised on: the binary that was checked is the one that runs.
@triton.jit(do_not_specialize=["first_slot", "count", "streams", "extent"])
def encode_tiles(
    rows: tl.tensor,
    words: tl.tensor,
    table: tl.tensor,
    latest: tl.tensor,
    chains: tl.tensor,
    first_slot: tl.int64,
    count: tl.int64,
    streams: tl.int64,
    extent: tl.int32,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    RUN: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
    TASKS: tl.constexpr,
) -> None:
    """Write `count` consecutive slots. A task is one tile of all the rows of one stream.

    `words` is the open extent, whose first word counts those in use. For each stream, `latest` has
    its last observation, and `chains` each tile's newest record, its root and its chain's length.
    """
    task = tl.program_id(0).to(tl.int64) * TASKS + tl.arange(0, TASKS)[:, None]
    row, number = task // TILES, (task % TILES).to(tl.int32)
    real, stream = row < tl.minimum(count, streams), (first_slot + row) % streams
    column = number * TILE + tl.arange(0, TILE)[None, :]
    own, place = column < WIDTH, _within_observation(column, WIDTH, DEPTH, RUN)
    last, chain = latest + stream * (DEPTH * WIDTH) + column, chains + (stream * TILES + number) * 3
    newest, root = tl.load(chain, real, other=0), tl.load(chain + 1, real, other=0)
    length = tl.load(chain + 2, real, other=0)

    while _any(real & (row < count)):
        live = real & (row < count)
        given, wanted = rows + row * (DEPTH * WIDTH) + place, live & own
        unlike, unslid = tl.zeros((TASKS, TILE), tl.uint8), tl.zeros((TASKS, TILE), tl.uint8)
        before = tl.load(last, wanted, other=0)
        for frame in range(DEPTH):
            tile = tl.load(given + frame * RUN, wanted, other=0)
            unlike |= tile ^ before
            if frame + 1 < DEPTH:
                before = tl.load(last + (frame + 1) * WIDTH, wanted, other=0)
                unslid |= tile ^ before
        changed, slid = _count(unlike) != 0, _count(unslid) == 0
        older = tl.where(slid | ~changed, newest, 0)
        tl.debug_barrier()  # all of `latest` has been read

        for frame in range(DEPTH):
            tile = tl.load(given + frame * RUN, wanted & changed, other=0)
            tl.store(last + frame * WIDTH, tile, wanted & changed)
            new = changed & (~slid | (frame == DEPTH - 1))
            if _any(new):
                filled = _count(tile)
                new &= (filled != 0) | (older != 0)  # the blank frames after a reset take no record
                base, change = newest, tile ^ before
                restarts = new & ((length >= LONGEST_CHAIN) | (newest == 0))
                if _any(restarts):
                    tl.debug_barrier()  # the root may be this program's own last record
                    far = tile ^ _load_record(words, root, restarts & (root != 0), own, DEPTH)[0]
                    near = 2 * _count(far) < filled
                    base = tl.where(restarts, tl.where(near, root, 0), base)
                    change = tl.where(restarts, tl.where(near, far, tile), change)
                record, base = _append_record(words, tile, change, base, older, new, own, DEPTH)
                root = tl.where(new & (base <= 0), record, root)
                length = tl.where(new, tl.where(restarts | (base <= 0), 1, length + 1), length)
                newest, older = tl.where(new, record, newest), tl.where(new, record, older)
                before = tl.where(new, tile, before)
        newest = older

        entry = table + (first_slot + row) * (TILES + 1)
        tl.store(entry + number, newest, live)
        tl.store(entry + TILES, extent, live & (number == 0))
        row += streams
        tl.debug_barrier()  # all of `latest` has been written
    tl.store(chain, newest, real)
    tl.store(chain + 1, root, real)
    tl.store(chain + 2, length, real)


@triton.jit(do_not_specialize=["items", "members", "item_step", "member_step"])
def decode_tiles(
    slots: tl.tensor,
    table: tl.tensor,
    addresses: tl.tensor,
    out: tl.tensor,
    items: tl.int64,
    members: tl.int32,
    item_step: tl.int64,
    member_step: tl.int64,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    RUN: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
    TASKS: tl.constexpr,
) -> None:
    """A task is one tile of an item, whose members are likely to follow each other in time.

    Member m of item i is observation i * item_step + m * member_step of the batch. Each frame goes
    on from the one before it if that is on its chain, and so usually takes one record.
    """
    task = tl.program_id(0).to(tl.int64) * TASKS + tl.arange(0, TASKS)[:, None]
    item, number = task // TILES, (task % TILES).to(tl.int32)
    column = number * TILE + tl.arange(0, TILE)[None, :]
    real, own, place = item < items, column < WIDTH, _within_observation(column, WIDTH, DEPTH, RUN)
    tile = tl.zeros((TASKS, TILE), tl.uint8)
    drawn, drawn_extent = tl.zeros((TASKS, 1), tl.int32), tl.zeros((TASKS, 1), tl.int32)

    member = 0
    while member < members:
        observation = item * item_step + member * member_step
        entry = table + tl.load(slots + observation, real, other=0) * (TILES + 1)
        newest, extent = tl.load(entry + number, real, other=0), tl.load(entry + TILES)
        words = tl.load(addresses + extent).to(tl.pointer_type(tl.int32))
        drawn, drawn_extent = tl.where(extent == drawn_extent, drawn, 0), extent
        for frame in range(DEPTH):
            wanted = newest
            for later in range(DEPTH - 1):
                if later + frame < DEPTH - 1:
                    wanted = tl.load(words + wanted + 1, wanted != 0, other=0)
            record, changes = wanted, tl.zeros((TASKS, TILE), tl.uint8)
            while _any((record > 0) & (record != drawn)):
                live = (record > 0) & (record != drawn)
                change, base = _load_record(words, record, live, own, DEPTH)
                changes, record = changes ^ change, tl.where(live, base, record)
            tile, drawn = tl.where(record > 0, tile ^ changes, changes), wanted
            tl.store(out + observation * (DEPTH * WIDTH) + place + frame * RUN, tile, real & own)
        member += 1
