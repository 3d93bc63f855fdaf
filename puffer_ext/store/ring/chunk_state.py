"""Coded frames as plain arrays, and back, a piece at a time. docs/format.md specifies them."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from puffer_ext.codec.compressors.stages import Stage
from puffer_ext.codec.delta.chunks import count_records
from puffer_ext.codec.delta.records import PADDING
from puffer_ext.store.checks import (
    Arrays,
    Exported,
    Json,
    checked_array,
    codec_names,
    read_codecs,
    require,
)
from puffer_ext.store.memory.extents import SIZE
from puffer_ext.store.owned import Owned
from puffer_ext.store.pieces import Pieces, Sliceable, blocks, rows_a_piece, runs_of, sizes_and_runs
from puffer_ext.store.ring import groups as g
from puffer_ext.store.ring.census import add_anchor_users, add_slot_users
from puffer_ext.store.ring.coded import MOST_GROUP_FRAMES, CodedFrames
from puffer_ext.store.stacks import Stack

_COLUMNS = 5  # codec, frames, previous, anchor, size
_FIELDS = [g.KIND, g.FRAMES, g.PREVIOUS, g.ANCHOR]
_PLAIN = {"unused": g.FREE, "raw": g.RAW_FRAME, "delta": g.CLOSED, "delta-tail": g.TAIL}
_STAGED = {"delta": g.PACKET}


def numbered_codecs(stage: Stage | None) -> tuple[list[str], np.ndarray]:
    """The codecs' names, and for each kind of group the number of its name."""
    codecs = codec_names(_PLAIN, _STAGED, stage)
    numbers = np.full(g.TAIL + 1, -1)
    numbers[[*codecs.values()]] = range(len(codecs))
    numbers[g.OPEN] = numbers[g.TAIL]
    return [*codecs], numbers


def export(part: CodedFrames, owned: Owned) -> tuple[Json, Exported]:
    """Each open group gets its newest frame as an anchor. Those come last, in the groups' order."""
    count, width = len(part.groups), part.width
    codecs, numbers = numbered_codecs(part.stage)
    open_groups = part.streams[:, g.OPEN_GROUP]
    envs = np.argsort(open_groups)[np.count_nonzero(open_groups == 0) :]

    def table() -> Iterator[np.ndarray]:
        anchor = count
        for block in blocks(count):
            rows = np.column_stack([part.groups[block][:, _FIELDS], part.group_sizes(block)])
            rows[rows[:, 0] == g.FREE] = 0
            tails = np.flatnonzero(rows[:, 0] == g.OPEN)
            rows[tails, 3], anchor = (
                anchor + np.arange(len(tails), dtype=np.int64),
                anchor + len(tails),
            )
            rows[:, 0] = numbers[rows[:, 0]]
            yield rows.astype(np.int32)
        yield np.tile(np.array([numbers[g.RAW_FRAME], 1, 0, 0, width], np.int32), (len(envs), 1))

    def data() -> Iterator[np.ndarray]:
        for ids, _ in sizes_and_runs(count, part.group_sizes):
            yield part.read_groups(ids)[0]
        for block in blocks(len(envs), rows_a_piece(width)):
            yield part.latest.reshape(len(open_groups), -1)[envs[block], -width:].ravel()
        yield np.zeros(PADDING, np.uint8)

    def slot_rows(slots: np.ndarray) -> np.ndarray:
        return part.slots.array[: part.slots.top + 1].take(slots, axis=0, mode="clip")

    size = sum(int(part.group_sizes(block).sum()) for block in blocks(count))
    stack = [part.stack.frames, part.stack.pixels]
    return {"layout": "chunks", "stack": stack, "codecs": codecs}, {
        "bytes": Pieces((size + len(envs) * width + PADDING,), np.dtype(np.uint8), data),
        "chunks": Pieces((count + len(envs), _COLUMNS), np.dtype(np.int32), table),
        "slots": owned.exported(slot_rows, np.uint16, g.SLOT_COLUMNS),
    }


def restore(
    description: Json,
    arrays: Arrays,
    stack: Stack,
    sizes: tuple[int, int],
    owned: Owned,
    folder: Path | None,
) -> CodedFrames:
    """`sizes` are the envs, and the bytes of an observation. The tables are checked in place."""
    kinds, stage = read_codecs(description["codecs"], _PLAIN, _STAGED)
    chunks = checked_array(arrays, "chunks", np.int32, None, _COLUMNS)
    data = checked_array(arrays, "bytes", np.uint8, None)
    slot_rows = checked_array(arrays, "slots", np.uint16, owned.count, g.SLOT_COLUMNS)
    part, count = CodedFrames(*sizes, stack, stage, folder), chunks.shape[0]
    require(count, "the chunk table is empty")
    groups = part.blank_groups(count)
    for block in blocks(count):
        rows = chunks[block]
        require(rows >= 0, "a chunk has a negative field")
        groups[block, [*_FIELDS, SIZE]] = np.column_stack([kinds[rows[:, 0]], rows[:, 1:]])
    require(groups[0, g.KIND] == g.FREE, "the chunk table is empty")
    for block in blocks(count):
        _check_fields(groups, block, part.width)
    size = int(groups[:, SIZE].sum(dtype=np.int64))
    require(size + PADDING == data.shape[0], "the bytes are not as long as their chunks")

    for slots, rows in owned.paired_with(slot_rows):
        add_slot_users(groups, groups[:, g.USERS], rows, stack.frames)
        part.slots.put_rows(slots, rows)
    add_anchor_users(groups, groups[:, g.USERS])
    part.reserve_bytes(size)
    _fill(part, data)
    part.link_free_groups()
    return part


def _check_fields(groups: np.ndarray, block: slice, width: int) -> None:
    rows, count = groups[block], len(groups)
    kind, frames, previous, anchor, size = rows[:, [*_FIELDS, SIZE]].T
    require(rows[kind == g.FREE] == 0, "an unused chunk is not empty")
    require((kind == g.FREE) | (frames > 0), "a chunk has no frames")
    require(frames <= MOST_GROUP_FRAMES, "a chunk has too many frames")
    require((previous < count) & (anchor < count), "a chunk points outside the table")
    anchored = (kind != g.RAW_FRAME) & (groups[anchor, g.KIND] == g.RAW_FRAME)
    require(anchored | ((anchor == 0) & (kind != g.TAIL)), "an anchor is no frame")
    require(size[kind == g.RAW_FRAME] == width, "an anchor has the wrong size")


def _fill(part: CodedFrames, data: Sliceable) -> None:
    """Give the groups their bytes, whose sizes stand in their spans until then."""
    groups, at = part.groups, 0
    for ids, sizes in sizes_and_runs(len(groups), lambda block: groups[block, SIZE]):
        ends = np.cumsum(sizes, dtype=np.int64)
        run = np.ascontiguousarray(data[at : at + int(ends[-1]) + PADDING])
        at += int(ends[-1])
        kind, frames, users = groups[ids][:, [g.KIND, g.FRAMES, g.USERS]].T.astype(np.int64)
        _check_bytes(run, np.column_stack([ends - sizes, ends]), kind, frames, part)
        used = users > 0
        groups[ids, SIZE] = 0
        groups[ids[~used]] = 0  # what only the writer still needed
        part.replace_groups(ids[used], kind[used], run, (ends - sizes)[used], sizes[used])


def _check_bytes(
    data: np.ndarray, spans: np.ndarray, kind: np.ndarray, frames: np.ndarray, part: CodedFrames
) -> None:
    """Every chunk decodes to as many frames as it claims."""
    plain, width = (kind == g.CLOSED) | (kind == g.TAIL), part.width
    found = count_records(data, spans[plain], width)
    require(found == (frames - (kind == g.TAIL))[plain], "a chunk does not decode")
    if part.stage is None:
        return
    spans, frames = spans[kind == g.PACKET], frames[kind == g.PACKET]
    limits = frames * (width + 1)  # every record raw
    for run in runs_of(limits):
        opened = [
            part.stage.unseal(data.data[start:end], limit)
            for (start, end), limit in zip(spans[run].tolist(), limits[run].tolist(), strict=True)
        ]
        records = np.frombuffer(b"".join([*opened, bytes(PADDING)]), np.uint8)
        edges = np.cumsum([0, *map(len, opened)], dtype=np.int64)
        found = count_records(records, np.column_stack([edges[:-1], edges[1:]]), width)
        require(found == frames[run], "a packet does not decode")
