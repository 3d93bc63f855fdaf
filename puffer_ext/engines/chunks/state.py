"""The `chunks` layout: the engine as plain arrays, and back, a piece at a time."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from puffer_ext.codec.compressors.stages import Stage
from puffer_ext.codec.delta.chunks import count_records
from puffer_ext.codec.delta.records import PADDING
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
from puffer_ext.engines.chunks import tables as t
from puffer_ext.engines.chunks.census import add_slot_users
from puffer_ext.engines.encoding import Codec, Encoding
from puffer_ext.engines.owned import Owned
from puffer_ext.engines.pieces import Pieces, blocks, rows_a_piece, runs_of, sizes_and_runs
from puffer_ext.engines.rows import RowType
from puffer_ext.engines.table import (
    BASE,
    FORM,
    KIND_BITS,
    NEWEST,
    OLDER,
    USERS,
    TableEngine,
    counts_of,
    kinds_of,
)
from puffer_ext.memory.extents import SIZE

_COLUMNS = 5  # codec, frames, previous, anchor, size
_PLAIN = {"unused": t.UNUSED, "raw": t.RAW_FRAME, "delta": t.CLOSED, "delta-tail": t.TAIL}
_STAGED = {"delta": t.PACKET}


def numbered_codecs(stage: Stage | None) -> tuple[list[str], np.ndarray]:
    """The codecs' names, and for each kind of entry the number of its name."""
    codecs = codec_names(_PLAIN, _STAGED, stage)
    numbers = np.full(t.TAIL + 1, -1)
    numbers[[*codecs.values()]] = range(len(codecs))
    numbers[t.OPEN] = numbers[t.TAIL]
    return [*codecs], numbers


def export(engine: TableEngine, owned: Owned) -> tuple[Json, Exported]:
    """Each open chunk gets its newest frame as an anchor. Those come last, in the chunks' order."""
    count, width = len(engine.entries), engine.width
    codecs, numbers = numbered_codecs(engine.stage)
    newest = engine.streams[:, NEWEST]
    streams = np.argsort(newest)[np.count_nonzero(newest == 0) :]

    def table() -> Iterator[np.ndarray]:
        anchor, entries = count, engine.entries
        for block in blocks(count):
            form = kinds_of(entries, block), counts_of(entries, block)
            rows = np.column_stack([*form, entries[block][:, [OLDER, BASE]], engine.sizes(block)])
            rows[rows[:, 0] == t.UNUSED] = 0
            tails = np.flatnonzero(rows[:, 0] == t.OPEN)
            rows[tails, 3] = anchor + np.arange(len(tails), dtype=np.int64)
            anchor += len(tails)
            rows[:, 0] = numbers[rows[:, 0]]
            yield rows.astype(np.int32)
        yield np.tile(np.array([numbers[t.RAW_FRAME], 1, 0, 0, width], np.int32), (len(streams), 1))

    def data() -> Iterator[np.ndarray]:
        for ids, _ in sizes_and_runs(count, engine.sizes):
            yield engine.read_entries(ids)[0]
        for block in blocks(len(streams), rows_a_piece(width)):
            yield engine.latest.reshape(len(newest), -1)[streams[block], -width:].ravel()
        yield np.zeros(PADDING, np.uint8)

    size = sum(int(engine.sizes(block).sum()) for block in blocks(count))
    stack = engine.encoding.stack
    return {"layout": "chunks", "stack": [stack.frames, stack.pixels], "codecs": codecs}, {
        "bytes": Pieces((size + len(streams) * width + PADDING,), np.dtype(np.uint8), data),
        "chunks": Pieces((count + len(streams), _COLUMNS), np.dtype(np.int32), table),
        "slots": owned.exported(engine.slots.take, np.uint16, t.SLOT_COLUMNS),
    }


def read_description(description: Json, row: RowType) -> tuple[np.ndarray, Encoding]:
    """The kind that each of its codecs stands for, and its encoding."""
    stack = read_stack(description, row)
    kinds, stage = read_codecs(description["codecs"], _PLAIN, _STAGED)
    return kinds, Encoding(Codec.DELTA, stage, stack)


def load(engine: TableEngine, kinds: np.ndarray, arrays: Arrays, owned: Owned) -> None:
    """Fill a new engine. The tables are checked in place."""
    chunks = checked_array(arrays, "chunks", np.int32, None, _COLUMNS)
    data = checked_array(arrays, "bytes", np.uint8, None)
    slot_rows = checked_array(arrays, "slots", np.uint16, owned.count, t.SLOT_COLUMNS)
    count = chunks.shape[0]
    require(count, "the chunk table is empty")
    entries = engine.blank_entries(count)
    for block in blocks(count):
        rows = chunks[block]
        require(rows >= 0, "a chunk has a negative field")
        require(rows[:, 1] <= t.MOST_FRAMES, "a chunk has too many frames")
        entries[block, FORM] = kinds[rows[:, 0]] | rows[:, 1] << KIND_BITS
        entries[block, [OLDER, BASE, SIZE]] = rows[:, 2:]
    require(entries[0, FORM] == t.UNUSED, "the chunk table is empty")
    for block in blocks(count):
        _check_fields(entries, block, engine.width)
    size = int(entries[:, SIZE].sum(dtype=np.int64))
    require(size + PADDING == data.shape[0], "the bytes are not as long as their chunks")

    for slots, rows in owned.paired_with(slot_rows):
        add_slot_users(entries, entries[:, USERS], rows, engine.depth)
        engine.slots.put_rows(slots, rows)
    engine.load_bytes(data, PADDING, partial(_checked_forms, engine))


def _check_fields(entries: np.ndarray, block: slice, width: int) -> None:
    rows, count = entries[block], len(entries)
    kind, (previous, anchor, size) = kinds_of(entries, block), rows[:, [OLDER, BASE, SIZE]].T
    require(rows[kind == t.UNUSED] == 0, "an unused chunk is not empty")
    require((kind == t.UNUSED) | (counts_of(entries, block) > 0), "a chunk has no frames")
    require((previous < count) & (anchor < count), "a chunk points outside the table")
    anchored = (kind != t.RAW_FRAME) & (kinds_of(entries, anchor) == t.RAW_FRAME)
    require(anchored | ((anchor == 0) & (kind != t.TAIL)), "an anchor is no frame")
    require(size[kind == t.RAW_FRAME] == width, "an anchor has the wrong size")


def _checked_forms(
    engine: TableEngine, ids: np.ndarray, data: np.ndarray, spans: np.ndarray
) -> np.ndarray:
    """Every chunk decodes to as many frames as it claims."""
    forms, width = engine.entries[ids, FORM].astype(np.int64), engine.width
    kind, frames = kinds_of(engine.entries, ids), forms >> KIND_BITS
    plain = (kind == t.CLOSED) | (kind == t.TAIL)
    found = count_records(data, spans[plain], width)
    require(found == (frames - (kind == t.TAIL))[plain], "a chunk does not decode")
    if engine.stage is None:
        return forms
    spans, frames = spans[kind == t.PACKET], frames[kind == t.PACKET]
    limits = frames * (width + 1)  # every record raw
    for run in runs_of(limits):
        opened = [
            engine.stage.unseal(data.data[start:end], limit)
            for (start, end), limit in zip(spans[run].tolist(), limits[run].tolist(), strict=True)
        ]
        records = np.frombuffer(b"".join([*opened, bytes(PADDING)]), np.uint8)
        edges = np.cumsum([0, *map(len, opened)], dtype=np.int64)
        found = count_records(records, np.column_stack([edges[:-1], edges[1:]]), width)
        require(found == frames[run], "a packet does not decode")
    return forms
