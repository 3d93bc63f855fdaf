"""The `frames` layout: the engine as plain arrays, and back, a piece at a time."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from puffer_ext.codec.delta.records import LINE
from puffer_ext.codec.pixel.canvas import Geometry
from puffer_ext.codec.pixel.frames import listed_lines
from puffer_ext.codec.planes import Interleaving
from puffer_ext.codec.sprites.records import MOST_ATLAS_BYTES
from puffer_ext.engines import table
from puffer_ext.engines.checks import (
    Arrays,
    Exported,
    Json,
    checked_array,
    codec_names,
    read_codecs,
    read_stack,
    require,
)
from puffer_ext.engines.encoding import Codec, Encoding
from puffer_ext.engines.frames import tables as t
from puffer_ext.engines.frames.atlases import OWNER, USED, Atlases, all_decode
from puffer_ext.engines.frames.packets import Packets
from puffer_ext.engines.framing import Framing
from puffer_ext.engines.owned import Owned
from puffer_ext.engines.pieces import Pieces, blocks, rows_a_piece, sizes_and_runs, whole
from puffer_ext.engines.rows import RowType
from puffer_ext.engines.stacks import Stack
from puffer_ext.engines.table import TableEngine
from puffer_ext.memory.extents import SIZE

_PLAIN = {"raw": t.RAW, "pixels": t.PIXELS, "alias": t.ALIAS}
_STAGED = {"pixels": t.PIXELS_PACKET, "raw": t.RAW_PACKET, "interleaved": t.INTERLEAVED_PACKET}
_SPRITES = {"raw": t.RAW, "alias": t.ALIAS, "sprites": t.SPRITES, "atlas": t.ATLAS}
_COLUMNS = 4  # codec, older, base, size
_WALKED_AT_ONCE = 1 << 17


def export(
    engine: TableEngine, framing: Framing, atlases: Atlases | None, owned: Owned
) -> tuple[Json, Exported]:
    """Entries keep their numbers. A free one is stored as raw, with no bytes."""
    count, coded = len(engine.entries), engine.encoding.codec is not Codec.FRAMES
    codecs = _SPRITES if atlases else codec_names(_PLAIN, _STAGED, engine.stage)

    def sizes(block: slice) -> np.ndarray:
        return engine.entries[block, SIZE]

    def rows_of_table() -> Iterator[np.ndarray]:
        for block in blocks(count):
            entries = engine.entries[block]
            frames = np.zeros((len(entries), _COLUMNS), np.int32)
            frames[:, 1], frames[:, 3] = entries[:, table.OLDER], entries[:, SIZE]
            if coded:
                kinds = table.kinds_of(entries, slice(None))
                frames[:, 0] = np.searchsorted([*codecs.values()], kinds)
                frames[:, 2] = entries[:, table.BASE]
            frames[entries[:, table.USERS] == 0] = 0
            yield frames

    def data() -> Iterator[np.ndarray]:
        return (engine.read_entries(ids)[0] for ids, _ in sizes_and_runs(count, sizes))

    description = {
        "layout": "frames",
        "stack": [framing.stack.frames, framing.stack.pixels],
        "interleaving": [*framing.order],
        "geometry": [*framing.geometry[1:]],
        "codecs": [*codecs] if coded else ["raw"],
    }
    return description, {
        "bytes": Pieces((int(sizes(slice(None)).sum(dtype=np.int64)),), np.dtype(np.uint8), data),
        "frames": Pieces((count, _COLUMNS), np.dtype(np.int32), rows_of_table),
        "slots": owned.exported(engine.slots.take, np.int32),
        **(_exported_atlases(engine.entries, atlases) if atlases else {}),
    }


def _exported_atlases(entries: np.ndarray, atlases: Atlases) -> Exported:
    live = np.flatnonzero(atlases.are_live(entries))
    slabs = live[atlases.slabs[live, OWNER].argsort()]  # in the order of their entries
    sizes = atlases.slabs[slabs, USED]
    pieces = partial(map, atlases.bytes_of, slabs.tolist())
    return {
        "atlas_sizes": sizes,
        "atlases": Pieces((int(sizes.sum(dtype=np.int64)),), np.dtype(np.uint8), pieces),
    }


def atlas_sizes(arrays: Arrays) -> np.ndarray:
    sizes = whole(checked_array(arrays, "atlas_sizes", np.int32, None))
    require((sizes >= 0) & (sizes <= MOST_ATLAS_BYTES), "an atlas has the wrong size")
    return sizes


def read_description(description: Json, row: RowType) -> tuple[np.ndarray, Encoding, Framing]:
    """The kind that each of its codecs stands for, its encoding and its framing."""
    framing = _read_framing(description, read_stack(description, row), row.size)
    kinds, stage = read_codecs(description["codecs"], _PLAIN | _SPRITES, _STAGED)
    codec = Codec.PIXELS if (kinds != t.RAW).any() else Codec.FRAMES
    if (kinds >= t.SPRITES).any():
        require(np.isin(kinds, [*_SPRITES.values()]), "sprites are mixed with pixel records")
        codec = Codec.SPRITES
    return kinds, Encoding(codec, stage, framing.stack), framing


def load(
    engine: TableEngine,
    framing: Framing,
    atlases: Atlases | None,
    kinds: np.ndarray,
    arrays: Arrays,
    owned: Owned,
) -> None:
    """Fill a new engine. The tables are checked in place."""
    frames = checked_array(arrays, "frames", np.int32, None, _COLUMNS)
    data = checked_array(arrays, "bytes", np.uint8, None)
    slot_rows = checked_array(arrays, "slots", np.int32, owned.count)
    count = frames.shape[0]
    require(count, "its first frame is not the blank one")
    entries = engine.blank_entries(count)
    for block in blocks(count):
        _adopt_rows(entries, block, frames[block], kinds, engine.width)
    if engine.encoding.codec is not Codec.FRAMES:
        for block in blocks(count):
            _check_bases(entries, block)
    size = int(entries[:, SIZE].sum(dtype=np.int64))
    require(size == data.shape[0], "the bytes are not as long as their frames")

    for slots, newest in owned.paired_with(slot_rows):
        require((newest >= 0) & (newest < count), "an observation points outside the table")
        if atlases:
            require(entries[newest, table.FORM] != t.ATLAS, "an observation is an atlas")
        for part in blocks(len(newest), 1 + _WALKED_AT_ONCE // engine.depth):
            table.add_users(
                entries, entries[:, table.USERS], t.observed(entries, newest[part], engine.depth)
            )
        engine.slots.put_rows(slots, newest)
    if atlases:
        _load_atlases(entries, atlases, arrays)
        engine.load_bytes(data, 0, partial(_checked_sprites, engine, atlases))
    else:
        engine.load_bytes(data, 0, partial(_checked_forms, engine, framing.geometry))


def _load_atlases(entries: np.ndarray, atlases: Atlases, arrays: Arrays) -> None:
    """Give a slab to each one that a frame still uses."""
    ids, sizes = np.flatnonzero(entries[:, table.FORM] == t.ATLAS), atlas_sizes(arrays)
    require(len(ids) == len(sizes), "its atlases are miscounted")
    ends = np.cumsum(sizes, dtype=np.int64)
    data = checked_array(arrays, "atlases", np.uint8, int(sizes.sum(dtype=np.int64)))
    used = np.flatnonzero(entries[ids, table.USERS])
    atlases.grow(len(used))
    for slab, own in enumerate(used.tolist()):
        atlases.slabs[slab] = ids[own], sizes[own], sizes[own]
        atlases.bytes_of(slab)[:] = data[int(ends[own] - sizes[own]) : int(ends[own])]
        entries[ids[own], table.FORM] |= slab << table.KIND_BITS


def _checked_sprites(
    engine: TableEngine, atlases: Atlases, ids: np.ndarray, data: np.ndarray, spans: np.ndarray
) -> np.ndarray:
    entries, starts, sizes = engine.entries, spans[:, 0], spans[:, 1] - spans[:, 0]
    forms, is_used = entries[ids, table.FORM].astype(np.int64), entries[ids, table.USERS] > 0
    require(sizes[is_used & (forms == t.RAW)] > 0, "a frame is missing")
    own = is_used & (forms == t.SPRITES)
    sound = all_decode(entries, atlases.for_kernels(), ids[own], data, starts[own], sizes[own])
    require(sound, "a frame does not decode")
    return forms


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
    has_base = np.isin(kind, [t.PIXELS, t.PIXELS_PACKET, t.ALIAS, t.SPRITES])
    require(base[~has_base] == 0, "a raw frame has a base")
    require(length[kind == t.SPRITES] <= width, "a frame has the wrong size")
    require(length[kind == t.ATLAS] == 0, "an atlas is wrong")
    require(((base > 0) & (length == 0))[kind == t.ALIAS], "an alias is wrong")
    require(((length == 0) | (length == width))[kind == t.RAW], "a frame has the wrong size")
    entries[block, table.OLDER], entries[block, SIZE] = older, length
    if entries.shape[1] > table.BASE:
        entries[block, table.BASE], entries[block, table.FORM] = base, kind


def _check_bases(entries: np.ndarray, block: slice) -> None:
    bases = entries[block, table.BASE]
    require(entries[bases, table.FORM] != t.ALIAS, "a base is an alias")
    is_sprites = entries[block, table.FORM] == t.SPRITES
    require((entries[bases, table.FORM] == t.ATLAS) == is_sprites, "a frame has the wrong base")
    require(entries[entries[block, table.OLDER], table.FORM] != t.ATLAS, "a frame is an atlas")
    reached = bases[entries[block, table.FORM] != t.ALIAS]
    for _ in range(t.MOST_CHAIN - 1):
        reached = entries[reached[reached > 0], table.BASE]
    require(reached == 0, "a chain of frames is too long")


def _checked_forms(
    engine: TableEngine, geometry: Geometry, ids: np.ndarray, data: np.ndarray, spans: np.ndarray
) -> np.ndarray:
    """Decode every frame, to learn the lines that each one's record lists."""
    entries, stage, width = engine.entries, engine.stage, geometry.width
    kind = np.full(len(ids), t.RAW, np.int64)
    if entries.shape[1] > table.BASE:
        kind[:] = entries[ids, table.FORM]
    is_empty = (kind == t.RAW) & (spans[:, 0] == spans[:, 1])
    require(entries[ids[is_empty], table.USERS] == 0, "a frame is missing")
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
    return kind | lines << table.KIND_BITS
