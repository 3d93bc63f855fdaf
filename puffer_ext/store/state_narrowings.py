"""The narrowings in a store's state. docs/format.md specifies them."""

import math
from typing import Any

import numpy as np

from puffer_ext.codec.narrowing.base import Narrowing
from puffer_ext.codec.narrowing.casts import CAST_NAMES, casts_for
from puffer_ext.codec.narrowing.value_table import (
    CODES,
    MOST_CHANNELS,
    ValueTable,
    bits_type,
    has_tables,
)
from puffer_ext.engines.checks import Arrays, Exported, Json, NewerDataError, checked_array, require
from puffer_ext.engines.pieces import whole
from puffer_ext.engines.rows import RowType

_MOST_NARROWINGS = 64


def export(narrowings: list[Narrowing]) -> tuple[list[Json], Exported]:
    described, arrays = [], Exported()
    for number, narrowing in enumerate(narrowings):
        description: Json = {"name": narrowing.name}
        if isinstance(narrowing, ValueTable):
            description["channels"] = [*narrowing.channels]
            arrays[f"table.{number}/values"] = narrowing.values
            arrays[f"table.{number}/known"] = narrowing.is_known
        described.append(description)
    return described, arrays


def restore(described: Any, arrays: Arrays, row: RowType) -> dict[int, Narrowing]:
    require(
        type(described) is list and len(described) <= _MOST_NARROWINGS, "it has too many narrowings"
    )
    return {number: _restored(own, number, arrays, row) for number, own in enumerate(described)}


def _restored(description: Json, number: int, arrays: Arrays, row: RowType) -> Narrowing:
    name, length = description["name"], math.prod(row.shape)
    if name not in (*CAST_NAMES, ValueTable.name):
        raise NewerDataError(f"with the narrowing {name!r:.60}, which this release lacks")
    if name in CAST_NAMES:
        require(length and name in casts_for(row.dtype), f"{name} does not narrow {row.dtype}")
        return casts_for(row.dtype)[name]
    count, run = description["channels"]
    are_sizes = type(count) is type(run) is int and 0 < count <= MOST_CHANNELS and 0 < run <= length
    require(are_sizes and not length % (count * run), "a table's channels do not fit its rows")
    require(has_tables(row.dtype), f"no table narrows {row.dtype}")
    values, is_known = (
        whole(checked_array(arrays, f"table.{number}/{key}", kind, count, CODES))
        for key, kind in (("values", bits_type(row.dtype).type), ("known", np.bool_))
    )
    require(is_known.any(axis=1), "a table's channel has no value")
    return ValueTable.restored(row.dtype, length, run, values, is_known.view(np.uint8) > 0)
