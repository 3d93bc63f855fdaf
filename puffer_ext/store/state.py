"""A store's parts as plain arrays, and back. docs/format.md specifies them.

They hold only chunks that never change, each naming its codec, and nothing of how a writer was
tuned. The store's kernels trust their tables, so everything from outside is checked here first.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from puffer_ext.engines.base import Grid, ReadOnlyEngine
from puffer_ext.engines.checks import (
    Arrays,
    Exported,
    Json,
    NewerDataError,
    as_damage,
    checked_array,
    require,
    under,
)
from puffer_ext.engines.owned import Owned
from puffer_ext.engines.pieces import Pieces, blocks, whole
from puffer_ext.engines.registry import LAYOUTS
from puffer_ext.engines.rows import RowType
from puffer_ext.legacy import state_v1
from puffer_ext.store import state_narrowings
from puffer_ext.store.parts import Parts

VERSION = 3
MOST_PARTS = 64


def export(parts: Parts) -> tuple[Json, Exported]:
    """The arrays are made as they are read, so nothing may be written to the parts until then."""
    owners = parts.owners()
    owned = {number: Owned(owners, number) for number in parts.by_number}
    # The current part comes last, and is there even if it has no row yet.
    kept = {
        n: part for n, part in parts.by_number.items() if owned[n].count or part is parts.current
    }
    numbers = sorted(kept, key=lambda number: kept[number] is parts.current)
    described, arrays = [], Exported()
    if len(numbers) > 1:
        places = np.zeros(max(numbers) + 1, np.uint8)
        places[numbers] = range(len(numbers))
        arrays["owners"] = Pieces(
            owners.shape, places.dtype, lambda: (places[owners[at]] for at in blocks(len(owners)))
        )
    narrowings = parts.narrowings
    for place, number in enumerate(numbers):
        description, own = kept[number].export(owned[number])
        if narrowing := kept[number].narrowing:
            description["narrowing"] = narrowings.index(narrowing)
        described.append(description)
        arrays |= {f"{place}/{name}": array for name, array in own.items()}
    listed, tables = state_narrowings.export(narrowings)
    return {"parts": described, "narrowings": listed}, arrays | tables


@contextmanager
def reading(meta: Json) -> Iterator[None]:
    """Refuse a newer version by name, and report any other fault in the state as damage."""
    version = meta.get("version") if isinstance(meta, dict) else None
    if type(version) is int and version > VERSION:
        raise NewerDataError(
            f"in store format version {version}, and this release reads up to version {VERSION}"
        )
    require(type(version) is int and version > 0, f"its version is {version!r}")
    with as_damage():
        yield


def restore(meta: Json, arrays: Arrays, grid: Grid, row: RowType, folder: Path | None) -> Parts:
    run = grid.envs if meta["version"] < 3 else 1  # the slots that an owner stands for
    narrowings = state_narrowings.restore(meta.get("narrowings", []), arrays, row)
    if meta["version"] == 1:
        meta, arrays = state_v1.upgraded(meta, arrays, row.size, grid.envs)
    described = meta["parts"]
    require(
        type(described) is list and 0 < len(described) <= MOST_PARTS,
        "it has too few or too many parts",
    )
    if len(described) > 1:
        owners = whole(checked_array(arrays, "owners", np.uint8, None))
        require(owners.max(initial=0) < len(described), "a row is in no part")
    else:
        held = arrays["0/rows" if described[0]["layout"] == "dense" else "0/slots"]
        owners = np.broadcast_to(np.uint8(0), held.shape[0] // run)
    require(len(owners) * run <= grid.slots, "it holds more rows than it has")

    engines = []
    for number, description in enumerate(described):
        require(description["layout"] in LAYOUTS, "a part is of no known layout")
        narrowing = narrowings[description["narrowing"]] if "narrowing" in description else None
        own = under(str(number), arrays), Owned(owners, number, run), grid, row.under(narrowing)
        engines.append(LAYOUTS[description["layout"]].restore(description, *own, folder))
        engines[-1].encoding = engines[-1].encoding.under(narrowing)
    require(not isinstance(engines[-1], ReadOnlyEngine), "no part takes new rows")
    return Parts.of(engines, owners, run)
