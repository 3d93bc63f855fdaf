"""The store behind `compress`: one string of bytes, which is the same in memory, pickles and files.

    | "PXEP" | version: u8 | the parts | description: JSON | its size: u32 | XXH3-64 of all that |

docs/format.md specifies the description. Each part is an `EpisodeEngine`, for the rows that follow
those of the part before it.
"""

import json
import math
import struct
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_digest

from puffer_ext.codec import parse_method
from puffer_ext.codec.delta.records import LINE
from puffer_ext.codec.delta.workspace import aligned_empty
from puffer_ext.codec.narrowing.base import Narrowing
from puffer_ext.codec.narrowing.value_table import CODES, ValueTable, bits_type
from puffer_ext.codec.pixel.canvas import Geometry
from puffer_ext.codec.planes import Interleaving
from puffer_ext.codec.series import Series
from puffer_ext.engines.base import Grid
from puffer_ext.engines.checks import (
    Exported,
    Json,
    NewerDataError,
    as_damage,
    dtype_from,
    read_stack,
    require,
)
from puffer_ext.engines.episode import PAIR_BYTES, EpisodeEngine, Form, bytes_in, is_in_memory
from puffer_ext.engines.rows import RowType
from puffer_ext.engines.stacks import FLAT
from puffer_ext.errors import UsageError
from puffer_ext.memory.slots import Slots
from puffer_ext.store import state_narrowings
from puffer_ext.store.base import MOST_SLOTS, Store
from puffer_ext.store.notices import Notices
from puffer_ext.store.stats import Stats, make_stats

MAGIC, VERSION = b"PXEP", 1
SIZE = struct.Struct("<I")
_CHECKSUM_BYTES = 8
_OBJECT_BYTES, _PART_BYTES = 650, 250  # as resident memory shows


class ReadOnlyStore(Store):
    """It never changes, so it has no lock. There may be very many, so it has little else."""

    envs = columns = 1
    is_read_only = True
    _REFUSAL: str

    @property
    def grid(self) -> Grid:  # type: ignore[override]
        return Grid(self.steps, self.columns, self.envs)

    @property
    def filled(self) -> int:
        return self.steps

    def write(self, slots: Slots, *values: Any) -> None:
        raise UsageError(self._REFUSAL)

    def _write(self, slots: Slots, values: tuple[Any, ...]) -> None:
        self.write(slots)


class EpisodeStore(ReadOnlyStore):
    _REFUSAL = (
        "An array from compress cannot be changed. Change a copy, such as np.array(episode) or "
        "episode.clone(), and compress that, or use zeros."
    )

    def __init__(self, data: Any, folder: Path | None = None) -> None:
        """`data` is bytes, an array of them in `folder`, or a span of a file, which checks each of
        its reads itself. Nothing in it is trusted.
        """
        read, end = partial(bytes_in, data), len(data) - _CHECKSUM_BYTES
        require(end > len(MAGIC) + SIZE.size, "it is no episode")
        *magic, version = read(0, len(MAGIC) + 1)
        require(bytes(magic) == MAGIC, "it is no episode")
        if is_in_memory(data):
            checksum = xxh3_64_digest(read(0, end))
            require(checksum == read(end, len(data)), "it does not match its checksum")
        if version != VERSION:
            raise NewerDataError(
                f"in episode format version {version}, and this release reads version {VERSION}"
            )
        with as_damage():
            end -= SIZE.size
            start = end - SIZE.unpack(read(end, end + SIZE.size))[0]
            require(start > len(MAGIC), "its description is too long")
            shape, dtype, method, parts = json.loads(bytes(read(start, end)))
            self.row_type, self.method = _kind(json.dumps([shape, dtype]), method)
            self._parts = tuple(self._part(data, start, *part) for part in parts)
        self.data, self.folder, self.notices = data, folder, Notices()
        self.shape, self.dtype = self.row_type.shape, self.row_type.dtype
        self.steps = sum(part.rows for part in self._parts)
        require(self.steps <= MOST_SLOTS, "it has too many rows")

    def _part(self, data: Any, end: int, *described: Any) -> EpisodeEngine:
        rows, tables, coding, narrowing = described
        are_numbers = all(type(number) is int for number in (rows, *tables))
        require(are_numbers and len(tables) == 3 and 0 < rows <= MOST_SLOTS, "a part has no rows")
        require(0 < tables[0] < tables[1] < tables[2] <= end, "a table lies outside its episode")
        require(not any((at - tables[0]) % PAIR_BYTES for at in tables), "a table is cut off")
        own = self._narrowing(narrowing, data, tables[2]) if narrowing else None
        form = form_of(self.row_type.shape, self.row_type.under(own).dtype, json.dumps(coding))
        engine = EpisodeEngine(data, form, own, rows, tuple(tables))
        engine.check_tables()
        return engine

    def _narrowing(self, description: Json, data: Any, at: int) -> Narrowing:
        """A table's values and flags follow the part's own tables."""
        arrays = {}
        if description["name"] == ValueTable.name:
            shape = description["channels"][0], CODES
            bits = bits_type(self.row_type.dtype)
            stop = at + math.prod(shape) * (bits.itemsize + 1)
            require(at < stop <= len(data), "a table lies outside its episode")
            table = bytes_in(data, at, stop)
            values: Any = np.ndarray(shape, bits, table)
            known: Any = np.ndarray(shape, bool, table, values.nbytes)
            arrays = {"table.0/values": values, "table.0/known": known}
        return state_narrowings.restore([description], arrays, self.row_type)[0]

    def read_stored(self, slots: np.ndarray, paired: bool = False) -> np.ndarray:
        rows = slots.ravel()
        data = self._parts[0].read_wide(rows) if len(self._parts) == 1 else self._from_parts(rows)
        return np.ndarray(slots.shape + self.shape, self.dtype, data)

    def read_run(self, slots: range) -> np.ndarray:
        if len(self._parts) > 1:
            return super().read_run(slots)
        return self._parts[0].read_wide(slots)

    def _from_parts(self, rows: np.ndarray) -> np.ndarray:
        firsts = np.cumsum([0, *(part.rows for part in self._parts)], dtype=np.int64)
        out, owners = (
            aligned_empty(len(rows), self.row_type.size),
            firsts.searchsorted(rows, "right"),
        )
        for number in np.unique(owners - 1).tolist():
            places = owners == number + 1
            out[places] = self._parts[number].read_wide(rows[places] - firsts[number])
        return out

    def stats(self) -> Stats:
        beside = _OBJECT_BYTES + _PART_BYTES * len(self._parts)
        beside += sum(part.narrowing.held_bytes for part in self._parts if part.narrowing)
        disk = len(self.data) if self.folder else 0
        raw = self.steps * self.row_type.size
        return make_stats(raw, len(self.data) - disk + beside, 0, 0.0, disk=disk)

    def check(self) -> None:
        for part in self._parts:
            part.check()

    def export(self) -> tuple[Json, Exported]:
        return {"episode": VERSION}, {"bytes": np.frombuffer(self.data, np.uint8)}


@lru_cache(maxsize=64)
def _kind(described: str, method: str) -> tuple[RowType, Any]:
    shape, dtype = json.loads(described)
    require(all(type(size) is int for size in shape), "its shape is not of whole numbers")
    return RowType(shape, dtype_from(dtype)), parse_method(method)


@lru_cache(maxsize=256)
def form_of(shape: tuple[int, ...], dtype: np.dtype, coding: str) -> Form:
    """For rows that are held in that dtype, and a part's description of its coding."""
    row = RowType(shape, dtype)
    stack, channels, steps, stage = json.loads(coding)
    stack = read_stack({"stack": stack}, row) if stack != [1, 1] else FLAT
    width = row.size // stack.frames
    order, geometry = Interleaving(*channels), Geometry(width, *steps)
    require(all(type(size) is int for size in (*order, *geometry)), "a size is no whole number")
    require(min(order) > 0 and not width % math.prod(order), "its channels do not fit its frames")
    require(min(steps[:2]) > 0 <= steps[2] and max(steps) <= row.size + LINE, "it has no geometry")
    cell = row.dtype.itemsize if not width % row.dtype.itemsize else 1
    series = Series(geometry, order, cell, stage and parse_method(stage).stage)
    return Form(row.size, stack.frames, stack.order(row.size), series)
