"""A pool as plain arrays, and back, a piece at a time. docs/format.md specifies them."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from puffer_ext.codec.compressors.stages import Stage
from puffer_ext.codec.delta.records import LINE
from puffer_ext.codec.pixel.canvas import Geometry
from puffer_ext.codec.pixel.frames import listed_lines
from puffer_ext.codec.planes import Interleaving
from puffer_ext.store.checks import (
    Arrays,
    Exported,
    Json,
    checked_array,
    codec_names,
    read_codecs,
    require,
)
from puffer_ext.store.framing import Framing
from puffer_ext.store.memory.extents import SIZE
from puffer_ext.store.owned import Owned
from puffer_ext.store.pieces import Pieces, Sliceable, blocks, rows_a_piece, sizes_and_runs
from puffer_ext.store.policy import Codec, Encoding
from puffer_ext.store.pool import tables as t
from puffer_ext.store.pool.packets import Packets
from puffer_ext.store.pool.pool import FramePool
from puffer_ext.store.stacks import Stack

_PLAIN = {"raw": t.RAW, "pixels": t.PIXELS, "alias": t.ALIAS}
_STAGED = {"pixels": t.PIXELS_PACKET, "raw": t.RAW_PACKET, "interleaved": t.INTERLEAVED_PACKET}
_COLUMNS = 4  # codec, older, base, size
_WALKED_AT_ONCE = 1 << 17


def export(pool: FramePool, owned: Owned) -> tuple[Json, Exported]:
    """Entries keep their numbers. A free one is stored as raw, with no bytes."""
    count, coded = len(pool.entries), pool.encoding.codec is Codec.PIXELS

    def sizes(block: slice) -> np.ndarray:
        return pool.entries[block, SIZE]

    def table() -> Iterator[np.ndarray]:
        for block in blocks(count):
            entries = pool.entries[block]
            frames = np.zeros((len(entries), _COLUMNS), np.int32)
            frames[:, 1], frames[:, 3] = entries[:, t.OLDER], entries[:, SIZE]
            if coded:  # a kind's number is its place among the names
                frames[:, 0], frames[:, 2] = t.kinds_of(entries, slice(None)), entries[:, t.BASE]
            frames[entries[:, t.USERS] == 0] = 0
            yield frames

    def data() -> Iterator[np.ndarray]:
        return (pool.read_entries(ids)[0] for ids, _ in sizes_and_runs(count, sizes))

    description = {
        "layout": "frames",
        "stack": [pool.stack.frames, pool.stack.pixels],
        "interleaving": [*pool.framing.order],
        "geometry": [*pool.framing.geometry[1:]],
        "codecs": [*codec_names(_PLAIN, _STAGED, pool.stage)] if coded else ["raw"],
    }
    return description, {
        "bytes": Pieces((int(sizes(slice(None)).sum(dtype=np.int64)),), np.dtype(np.uint8), data),
        "frames": Pieces((count, _COLUMNS), np.dtype(np.int32), table),
        "slots": owned.exported(pool.newest, np.int32),
    }


def restore(
    description: Json,
    arrays: Arrays,
    stack: Stack,
    sizes: tuple[int, int, int],
    owned: Owned,
    folder: Path | None,
) -> FramePool:
    """`sizes` are the slots, the streams and an observation's bytes."""
    framing = _read_framing(description, stack, sizes[2])
    kinds, stage = read_codecs(description["codecs"], _PLAIN, _STAGED)
    frames = checked_array(arrays, "frames", np.int32, None, _COLUMNS)
    data = checked_array(arrays, "bytes", np.uint8, None)
    slot_rows = checked_array(arrays, "slots", np.int32, owned.count)
    encoding = Encoding(Codec.PIXELS if (kinds != t.RAW).any() else Codec.FRAMES, stage)
    pool, count = FramePool(*sizes[:2], framing, encoding, folder=folder), frames.shape[0]
    require(count, "its first frame is not the blank one")
    entries = pool.blank_entries(count)
    for block in blocks(count):
        _adopt_rows(entries, block, frames[block], kinds, pool.width)
    if encoding.codec is Codec.PIXELS:
        for block in blocks(count):
            _check_bases(entries, block)
    size = int(entries[:, SIZE].sum(dtype=np.int64))
    require(size == data.shape[0], "the bytes are not as long as their frames")

    for slots, newest in owned.paired_with(slot_rows):
        require((newest >= 0) & (newest < count), "an observation points outside the table")
        for part in blocks(len(newest), 1 + _WALKED_AT_ONCE // stack.frames):
            t.add_users(
                entries, entries[:, t.USERS], t.observed(entries, newest[part], stack.frames)
            )
        pool.slots.put_rows(slots, newest)
    pool.reserve_bytes(size)
    _fill(pool, data)
    pool.link_free_entries()
    return pool


def _read_framing(description: Json, stack: Stack, size: int) -> Framing:
    width, order, image = size // stack.frames, description["interleaving"], description["geometry"]
    for numbers in (order, image):
        require(type(numbers) is list and [*map(type, numbers)] == [int] * 3, "it has no geometry")
    require(min(order) > 0 and size % math.prod(order) == 0, "its channels do not fit")
    fits = width >= LINE and min(image[:2]) > 0 and image[2] >= 0 and max(image) <= size
    require(fits, "its geometry does not fit")
    return Framing(stack, Interleaving(*order), Geometry(width, *image))


def _adopt_rows(
    entries: np.ndarray, block: slice, rows: np.ndarray, kinds: np.ndarray, width: int
) -> None:
    """Check the fields that need no other row, and put them in the table."""
    require(rows >= 0, "a frame has a negative field")
    codec, older, base, length = rows.T
    kind = kinds[codec]
    if block.start == 0:
        require(not rows[0].any(), "its first frame is not the blank one")
        kind[0] = t.RAW
    require((older < len(entries)) & (base < len(entries)), "a frame points outside the table")
    require(base[(kind == t.RAW) | (kind >= t.RAW_PACKET)] == 0, "a raw frame has a base")
    require(((base > 0) & (length == 0))[kind == t.ALIAS], "an alias is wrong")
    require(((length == 0) | (length == width))[kind == t.RAW], "a frame has the wrong size")
    entries[block, t.OLDER], entries[block, SIZE] = older, length
    if entries.shape[1] > t.BASE:
        entries[block, t.BASE], entries[block, t.FORM] = base, kind


def _check_bases(entries: np.ndarray, block: slice) -> None:
    bases = entries[block, t.BASE]
    require(entries[bases, t.FORM] != t.ALIAS, "a base is an alias")
    reached = bases[entries[block, t.FORM] != t.ALIAS]
    for _ in range(t.MOST_CHAIN - 1):
        reached = entries[reached[reached > 0], t.BASE]
    require(reached == 0, "a chain of frames is too long")


def _fill(pool: FramePool, data: Sliceable) -> None:
    """Give the entries their bytes, whose sizes stand in their spans until then."""
    entries, at = pool.entries, 0
    for ids, sizes in sizes_and_runs(len(entries), lambda block: entries[block, SIZE]):
        starts, used = np.cumsum(sizes, dtype=np.int64) - sizes, entries[ids, t.USERS] > 0
        run = np.ascontiguousarray(data[at : at + int(sizes.sum())])
        at += len(run)
        kind = np.full(len(ids), t.RAW, np.int64)
        if entries.shape[1] > t.BASE:
            kind[:] = entries[ids, t.FORM]
        require(~used | (sizes > 0) | (kind != t.RAW), "a frame is missing")
        lines = _listed_lines(kind, starts, sizes, run, pool.framing.geometry, pool.stage)
        entries[ids, SIZE] = 0
        entries[ids[~used]] = 0  # what only the writer still needed
        forms = kind | lines << t.KIND_BITS
        pool.replace_entries(ids[used], forms[used], run, starts[used], sizes[used])


def _listed_lines(
    kind: np.ndarray,
    starts: np.ndarray,
    length: np.ndarray,
    data: np.ndarray,
    geometry: Geometry,
    stage: Stage | None,
) -> np.ndarray:
    """Decode every frame, and return the lines that each one's record lists."""
    width, spans = geometry.width, np.column_stack([starts, starts + length])
    lines = np.zeros(len(kind), np.int64)
    if (plain := kind == t.PIXELS).any():
        lines[plain] = listed_lines(data, spans[plain], geometry)
    packets = np.flatnonzero(kind >= t.PIXELS_PACKET)
    for part in (packets[block] for block in blocks(len(packets), rows_a_piece(width))):
        if stage:
            sealed = [data.data[at:end] for at, end in spans[part].tolist()]
            opened, edges = Packets(stage, geometry).open(kind[part], sealed)
            records = kind[part] == t.PIXELS_PACKET
            own = np.column_stack([edges[:-1], edges[1:]])[records]
            lines[part[records]] = listed_lines(opened, own, geometry)
    require(lines >= 0, "a frame does not decode")
    return lines
