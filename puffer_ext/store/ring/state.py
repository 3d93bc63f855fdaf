"""A ring's storage as plain arrays, and back. docs/format.md specifies them.

They hold only chunks that never change, each naming its codec, and nothing of how a writer was
tuned. The ring's kernels trust their tables, so everything from outside is checked here first.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import numpy as np

from puffer_ext.codec.compressors.stages import Stage
from puffer_ext.codec.delta.chunks import count_records
from puffer_ext.codec.delta.records import PADDING
from puffer_ext.errors import DamagedDataError
from puffer_ext.store.checks import (
    Arrays,
    Json,
    NewerDataError,
    checked_array,
    read_codecs,
    require,
)
from puffer_ext.store.dense import DenseRows
from puffer_ext.store.pool import state as pool_state
from puffer_ext.store.pool.pool import FramePool
from puffer_ext.store.protocol import slots_of
from puffer_ext.store.ring import groups as g
from puffer_ext.store.ring import state_v1
from puffer_ext.store.ring.census import count_users
from puffer_ext.store.ring.chunk_table import CHUNK_COLUMNS, CODECS, STAGED_CODECS, with_tails
from puffer_ext.store.ring.coded import MOST_GROUP_FRAMES, CodedFrames
from puffer_ext.store.ring.parts import Part, Parts
from puffer_ext.store.rows import RowType
from puffer_ext.store.stacks import FLAT, Stack, possible_stacks

VERSION = 2
MOST_PARTS = 64

_OPENED_AT_ONCE_BYTES = 1 << 24


def export(parts: Parts, envs: int) -> tuple[Json, Arrays]:
    owners = parts.owners()
    # The current part comes last, and is there even if it has no batch yet.
    kept = {n: part for n, part in parts.by_number.items() if n in owners or part is parts.current}
    numbers = sorted(kept, key=lambda number: kept[number] is parts.current)
    described, arrays = [], {}
    if len(numbers) > 1:
        arrays["owners"] = np.zeros_like(owners)
    for place, number in enumerate(numbers):
        part, slots = kept[number], _slots_owned(owners, number, envs)
        if len(numbers) > 1:
            arrays["owners"][owners == number] = place
        if isinstance(part, CodedFrames):
            description, own = _export_chunks(part, slots)
        elif isinstance(part, FramePool):
            description, own = pool_state.export(part, slots)
        else:
            whole = len(slots) <= part.rows.top and len(numbers) == 1
            rows = part.rows.array[: len(slots)] if whole else part.read(slots)
            description, own = {"layout": "dense"}, {"rows": rows}
        described.append(description)
        arrays |= {f"{place}/{name}": array for name, array in own.items()}
    return {"parts": described}, arrays


def _slots_owned(owners: np.ndarray, number: int, envs: int) -> np.ndarray:
    return slots_of(np.flatnonzero(owners == number).astype(np.int64), envs)


def _export_chunks(part: CodedFrames, slots: np.ndarray) -> tuple[Json, Arrays]:
    groups, open_groups = part.groups, part.streams[:, g.OPEN_GROUP]
    newest = part.latest.reshape(len(open_groups), -1)[open_groups > 0, -part.width :]
    data, sizes = part.read_groups(np.arange(len(groups), dtype=np.int64), newest.size + PADDING)
    table = np.column_stack([groups[:, [g.KIND, g.FRAMES, g.PREVIOUS, g.ANCHOR]], sizes])
    table[groups[:, g.KIND] == g.FREE] = 0
    chunks, codecs = with_tails(table, open_groups[open_groups > 0], newest, data, part.stage)
    rows = part.slots.array.take(slots, axis=0, mode="clip")
    rows[slots >= part.slots.top] = 0
    stack = [part.stack.frames, part.stack.pixels]
    description = {"layout": "chunks", "stack": stack, "codecs": codecs}
    return description, {"bytes": data, "chunks": chunks, "slots": rows}


@contextmanager
def reading(meta: Json) -> Iterator[None]:
    """Refuse a newer version by name, and report any other fault in the state as damage."""
    version = meta.get("version") if isinstance(meta, dict) else None
    if type(version) is int and version > VERSION:
        raise NewerDataError(
            f"in ring format version {version}, and this release reads up to version {VERSION}"
        )
    try:
        require(type(version) is int and version > 0, f"its version is {version!r}")
        yield
    except (DamagedDataError, NewerDataError):
        raise
    except (ValueError, TypeError, LookupError, ArithmeticError, SyntaxError) as error:
        raise DamagedDataError(f"The stored observations are damaged: {error}") from error


def restore(meta: Json, arrays: Arrays, row: RowType, envs: int, most_batches: int) -> Parts:
    if meta["version"] == 1:
        meta, arrays = state_v1.upgraded(meta, arrays, row.size, envs)
    described = meta["parts"]
    require(type(described) is list and 0 < len(described) <= MOST_PARTS, "it has no parts")
    if len(described) > 1:
        owners = checked_array(arrays, "owners", np.uint8, None)
        require(owners < len(described), "a row is in no part")
    else:
        held = arrays["0/rows" if described[0]["layout"] == "dense" else "0/slots"]
        require(held.ndim and (held.size or len(held) <= most_batches * envs), "it is too long")
        owners = np.zeros(len(held) // envs, np.uint8)
    require(len(owners) <= most_batches, "it holds more rows than it has")

    found: list[Part] = []
    for number, description in enumerate(described):
        prefix, slots = f"{number}/", _slots_owned(owners, number, envs)
        own = {
            name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)
        }
        if description["layout"] == "dense":
            found.append(DenseRows(row.size))
            found[-1].write(slots, checked_array(own, "rows", np.uint8, len(slots), row.size))
            continue
        known = description["layout"] in ("chunks", "frames") and row.size
        require(known, "a part is of no known layout")
        stacks = [FLAT, *possible_stacks(row.shape, row.size)]
        stack = stacks[stacks.index(Stack(*description["stack"]))]
        if description["layout"] == "chunks":
            found.append(_restore_chunks(description, own, stack, row.size, envs, slots))
        else:
            sizes = most_batches * envs, envs
            found.append(pool_state.restore(description, own, stack, row.size, sizes, slots))
    parts = Parts(envs, row.size, found[0])
    parts.by_number = dict(enumerate(found))
    parts.set_owners(owners)
    parts.switch(found[-1])
    return parts


def _restore_chunks(
    description: Json, arrays: Arrays, stack: Stack, size: int, envs: int, slots: np.ndarray
) -> CodedFrames:
    kinds, stage = read_codecs(description["codecs"], CODECS, STAGED_CODECS)
    part = CodedFrames(envs, size, stack, stage)
    chunks = checked_array(arrays, "chunks", np.int32, None, CHUNK_COLUMNS).astype(np.int64)
    data = checked_array(arrays, "bytes", np.uint8, None)
    rows = checked_array(arrays, "slots", np.uint16, len(slots), g.SLOT_COLUMNS)
    require(chunks >= 0, "a chunk has a negative field")
    chunks[:, 0] = kinds[chunks[:, 0]]
    _check_chunks(chunks, data, part.width, stage)

    groups = np.zeros((len(chunks), g.GROUP_COLUMNS), np.int32)
    groups[:, [g.KIND, g.FRAMES, g.PREVIOUS, g.ANCHOR]] = chunks[:, :-1]
    groups[:, g.USERS] = count_users(groups, rows, stack.frames)
    groups[groups[:, g.USERS] == 0] = 0  # what only the writer still needed
    part.adopt_tables(groups, slots, rows)
    sizes, ids = chunks[:, -1], np.flatnonzero(groups[:, g.USERS]).astype(np.int64)
    starts = np.cumsum(sizes) - sizes
    part.replace_groups(ids, chunks[ids, 0], data, starts[ids], sizes[ids])
    return part


def _check_chunks(chunks: np.ndarray, data: np.ndarray, width: int, stage: Stage | None) -> None:
    """Every chunk's fields are in range, and it decodes to as many frames as it claims."""
    kind, frames, previous, anchor, size = chunks.T
    require(len(chunks) and kind[0] == g.FREE, "the chunk table is empty")
    require(chunks[kind == g.FREE] == 0, "an unused chunk is not empty")
    require((kind == g.FREE) | (frames > 0), "a chunk has no frames")
    require(frames <= MOST_GROUP_FRAMES, "a chunk has too many frames")
    require((previous < len(kind)) & (anchor < len(kind)), "a chunk points outside the table")
    anchored = (kind != g.RAW_FRAME) & (kind[anchor] == g.RAW_FRAME)
    require(anchored | ((anchor == 0) & (kind != g.TAIL)), "an anchor is no frame")
    require(size[kind == g.RAW_FRAME] == width, "an anchor has the wrong size")
    require(size.sum() + PADDING == len(data), "the bytes are not as long as their chunks")

    ends = np.cumsum(size)
    spans = np.column_stack([ends - size, ends])
    plain = (kind == g.CLOSED) | (kind == g.TAIL)
    found = count_records(data, spans[plain], width)
    require(found == (frames - (kind == g.TAIL))[plain], "a chunk does not decode")
    packets = np.flatnonzero(kind == g.PACKET)
    if stage is None:
        return
    limits = frames * (width + 1)  # every record raw
    batches = np.cumsum(limits[packets]) // _OPENED_AT_ONCE_BYTES
    for part in np.split(packets, np.flatnonzero(np.diff(batches)) + 1):
        opened = [
            stage.unseal(data.data[start:end], limit)
            for (start, end), limit in zip(spans[part].tolist(), limits[part].tolist(), strict=True)
        ]
        records = np.frombuffer(b"".join([*opened, bytes(PADDING)]), np.uint8)
        edges = np.array([*pairwise(np.cumsum([0, *map(len, opened)]))]).reshape(-1, 2)
        require(count_records(records, edges, width) == frames[part], "a packet does not decode")
