"""A ring's storage as plain arrays, and back. docs/format.md specifies them.

The ring's kernels trust their tables, so everything that comes from outside is checked here first.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np

from puffer_ext.codec import parse_method
from puffer_ext.codec.delta.chunks import count_records
from puffer_ext.codec.delta.records import PADDING
from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.store.ring import groups as g
from puffer_ext.store.ring.coded import CodedFrames, DenseFrames, most_group_bytes
from puffer_ext.store.ring.stacks import FLAT, Stack, possible_stacks
from puffer_ext.store.rows import RowType

VERSION = 1

_SAVED_COLUMNS = [g.KIND, g.FRAMES, g.PREVIOUS, g.ANCHOR]  # and then the size
_PART = 1 << 16  # slots that are walked at a time
_PART_BYTES = 1 << 24


def export(storage: CodedFrames | DenseFrames) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    if isinstance(storage, DenseFrames):
        return {"storage": "dense"}, {"dense": storage.rows.array[: storage.used_slots]}
    table = storage.groups.array[: storage.counters[g.GROUP_TOP]]
    sizes = storage.pages.sizes(table)
    saved = np.column_stack([table[:, _SAVED_COLUMNS], sizes]).astype(np.int32)
    saved[table[:, g.KIND] == g.FREE] = 0
    stage = storage.stage
    layout = {
        "storage": "coded",
        "stack": [storage.stack.frames, storage.stack.pixels],
        "stage": stage and [stage.name, stage.level],
        "sealing": storage.sealing,
    }
    return layout, {
        "chunks": storage.pages.read(table, np.arange(len(table)), sizes),
        "groups": saved,
        "slots": storage.slots.array[: storage.used_slots].copy(),
        "streams": storage.streams.copy(),
        "latest": storage.latest.copy(),
    }


@contextmanager
def reading(meta: dict[str, Any]) -> Iterator[None]:
    """Refuse another version by name, and report any other fault in the state as damage."""
    version = meta.get("version") if isinstance(meta, dict) else None
    if type(version) is int and version > VERSION:
        raise UsageError(
            f"These observations are stored in ring format version {version}, and this release "
            f"reads up to version {VERSION}. Upgrade puffer-ext."
        )
    try:
        _require(version == VERSION, f"its version is {version!r}")
        yield
    except DamagedDataError:
        raise
    except (ValueError, TypeError, LookupError, ArithmeticError, SyntaxError) as error:
        raise DamagedDataError(f"The stored observations are damaged: {error}") from error


def restore(
    meta: dict[str, Any], arrays: dict[str, np.ndarray], row: RowType, envs: int
) -> CodedFrames | DenseFrames:
    if meta["storage"] == "dense":
        rows = _array(arrays, "dense", np.uint8, None, row.size)
        _require(len(rows) % envs == 0, "a row is cut short")
        dense = DenseFrames(row.size)
        dense.write(0, rows)
        return dense

    _require(meta["storage"] == "coded" and row.size > 0, f"its storage is {meta['storage']!r}")
    stacks = [FLAT, *possible_stacks(row.shape, row.size)]
    stack = stacks[stacks.index(Stack(*meta["stack"]))]
    stage = None if meta["stage"] is None else parse_method(*meta["stage"]).stage
    streams = _array(arrays, "streams", np.int32, envs, g.STREAM_COLUMNS)
    storage = CodedFrames(envs, row.size, stack, stage)
    storage.sealing = bool(stage and meta["sealing"])
    storage.latest[:] = _array(arrays, "latest", np.uint8, len(storage.latest))
    storage.streams[:] = streams
    slots = _array(arrays, "slots", np.uint16, None, g.SLOT_COLUMNS)
    _require(len(slots) % envs == 0, "a row is cut short")
    storage.slots.reserve(len(slots))
    storage.slots.array[: len(slots)] = slots
    storage.used_slots = len(slots)

    saved = _array(arrays, "groups", np.int32, None, len(_SAVED_COLUMNS) + 1)
    chunks = _array(arrays, "chunks", np.uint8, None)
    _check_groups(storage, saved, chunks)
    storage.groups.reserve(len(saved))
    table = storage.groups.array[: len(saved)]
    table[:, _SAVED_COLUMNS] = saved[:, :-1]
    table[:, g.USERS] = _count_users(storage, table)
    free = np.flatnonzero(table[:, g.KIND] == g.FREE)  # starts with row 0, which ends the list
    table[free[1:], g.PREVIOUS] = free[:-1]
    storage.counters[[g.GROUP_TOP, g.FREE_GROUP]] = len(table), free[-1]
    sizes = saved[:, -1].astype(np.int64)
    storage.pages.replace(table, np.arange(len(table)), np.zeros_like(sizes), chunks, sizes)
    return storage


def check(storage: CodedFrames) -> None:
    """Assert that pages and groups are held by exactly their users."""
    table = storage.groups.array[: storage.counters[g.GROUP_TOP]]
    storage.pages.check(table)
    assert np.array_equal(table[:, g.USERS], _count_users(storage, table)), "users are miscounted"


def _require(condition: Any, fault: str) -> None:
    if not (condition.all() if isinstance(condition, np.ndarray) else condition):
        raise DamagedDataError(f"The stored observations are damaged: {fault}.")


def _array(arrays: dict[str, np.ndarray], name: str, dtype: type, *shape: int | None) -> np.ndarray:
    array = arrays[name]
    fits = array.ndim == len(shape) and array.dtype == dtype
    fits = fits and all(want in (None, size) for want, size in zip(shape, array.shape, strict=True))
    _require(fits, f"{name} is {array.dtype} of shape {array.shape}")
    return np.ascontiguousarray(array)


def _check_groups(storage: CodedFrames, saved: np.ndarray, chunks: np.ndarray) -> None:
    """Every group's fields are in range, and its chunk decodes to as many frames as it claims."""
    kind, frames, previous, anchor, size = saved.T.astype(np.int64)
    width = storage.width
    _require(len(saved) and kind[0] == g.FREE, "the group table is empty")
    _require(saved >= 0, "a group has a negative field")
    _require(saved[kind == g.FREE] == 0, "a free group is not empty")
    _require((kind <= g.RAW_FRAME) & (frames < 256), "a group is of no known kind")
    _require((kind == g.FREE) | (frames > 0), "a group has no frames")
    _require((previous < len(saved)) & (anchor < len(saved)), "a group points outside the table")
    sealed = (kind == g.SEALED) | (kind == g.STAGED)
    _require((anchor == 0) | (sealed & (kind[anchor] == g.RAW_FRAME)), "an anchor is no frame")
    _require(size[kind == g.RAW_FRAME] == width, "an anchor has the wrong size")
    _require(size <= most_group_bytes(width) + 8, "a group is too large")
    _require(size.sum() + PADDING == len(chunks), "the chunks are not as long as their groups")

    ends = np.cumsum(size)
    spans = np.column_stack([ends - size, ends])
    plain = (kind == g.OPEN) | (kind == g.SEALED)
    found = count_records(chunks, spans[plain], width)
    _require(found == (frames - (kind == g.OPEN))[plain], "a chunk does not decode")
    staged = np.flatnonzero(kind == g.STAGED)
    step = max(1, _PART_BYTES // most_group_bytes(width))
    for part in (staged[at : at + step] for at in range(0, len(staged), step)):
        if storage.stage is None:
            raise ValueError("it has packets but no second stage")
        opened = [
            storage.stage.unseal(chunks.data[start:end], most_group_bytes(width))
            for start, end in spans[part].tolist()
        ]
        data = np.frombuffer(b"".join([*opened, bytes(PADDING)]), np.uint8)
        edges = np.array(list(pairwise(np.cumsum([0, *map(len, opened)]))))
        _require(count_records(data, edges, width) == frames[part], "a packet does not decode")


def _count_users(storage: CodedFrames, table: np.ndarray) -> np.ndarray:
    """Walk every stream and slot, checking that each leads only through live groups."""
    kind, envs = table[:, g.KIND], len(storage.streams)
    users = np.zeros(len(table), np.int64)
    open_group, depth, anchor, regret = storage.streams.T.astype(np.int64)
    _require(storage.streams >= 0, "a stream has a negative field")
    _require((open_group < len(table)) & (anchor < len(table)), "a stream points outside the table")
    _require(regret <= 4 * storage.width, "a stream's counter is out of range")
    _require((open_group == 0) == (depth == 0), "a stream has no open group")
    opened = np.sort(open_group[open_group > 0])
    _require(np.array_equal(opened, np.flatnonzero(kind == g.OPEN)), "an open group has no stream")
    _require((anchor == 0) | (kind[anchor] == g.RAW_FRAME), "a stream's anchor is no frame")

    def walk(env: np.ndarray, group: np.ndarray, place: np.ndarray, frames: np.ndarray) -> None:
        _require(frames <= storage.stack.frames, "an observation has too many frames")
        while (left := frames > 0).any():
            env, group, place, frames = env[left], group[left], place[left], frames[left]
            _require(group < len(table), "an observation points outside the table")
            sealed = (kind[group] == g.SEALED) | (kind[group] == g.STAGED)
            own = (kind[group] == g.OPEN) & (group == open_group[env])
            _require((sealed | own) & (place < table[group, g.FRAMES]), "a frame is missing")
            np.add.at(users, group, 1)
            frames, group = frames - place - 1, table[group, g.PREVIOUS]
            _require((frames <= 0) | (kind[group] != g.OPEN), "groups are out of order")
            place = table[group, g.FRAMES] - 1

    walk(np.arange(envs), open_group, table[open_group, g.FRAMES] - 1, depth)
    for start in range(0, storage.used_slots, _PART):
        stop = min(start + _PART, storage.used_slots)
        low, high, packed = storage.slots.array[start:stop].T.astype(np.int64)
        _require((packed >= 256) | (low | high | packed == 0), "a blank slot is not empty")
        walk(np.arange(start, stop) % envs, low | high << 16, packed & 255, packed >> 8)
    np.add.at(users, np.concatenate([anchor, table[kind != g.FREE, g.ANCHOR]]), 1)
    users[0] = 0
    _require((users > 0) == (kind != g.FREE), "a group has no user")
    return users
