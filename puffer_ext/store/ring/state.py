"""A ring's storage as plain arrays, and back. docs/format.md specifies them.

They hold only chunks that never change, each naming its codec, and nothing of how a writer was
tuned. The ring's kernels trust their tables, so everything from outside is checked here first.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from puffer_ext.errors import DamagedDataError
from puffer_ext.store.checks import (
    Arrays,
    Exported,
    Json,
    NewerDataError,
    checked_array,
    require,
    under,
)
from puffer_ext.store.dense import DenseRows
from puffer_ext.store.memory.limits import require_memory
from puffer_ext.store.owned import Owned
from puffer_ext.store.pieces import Pieces, blocks, whole
from puffer_ext.store.pool import state as pool_state
from puffer_ext.store.pool.pool import FramePool
from puffer_ext.store.ring import chunk_state, state_v1
from puffer_ext.store.ring.coded import CodedFrames
from puffer_ext.store.ring.parts import Part, Parts
from puffer_ext.store.rows import RowType
from puffer_ext.store.stacks import FLAT, Stack, possible_stacks

VERSION = 2
MOST_PARTS = 64


def export(parts: Parts, envs: int) -> tuple[Json, Exported]:
    """The arrays are made as they are read, so nothing may be written to the parts until then."""
    owned = {number: Owned(parts.owners(), number, envs) for number in parts.by_number}
    # The current part comes last, and is there even if it has no batch yet.
    kept = {
        n: part for n, part in parts.by_number.items() if owned[n].count or part is parts.current
    }
    numbers = sorted(kept, key=lambda number: kept[number] is parts.current)
    described, arrays = [], Exported()
    if len(numbers) > 1:
        places = np.zeros(max(numbers) + 1, np.uint8)
        places[numbers] = range(len(numbers))
        arrays["owners"] = Pieces(
            (parts.filled,),
            places.dtype,
            lambda: (places[parts.owners()[at]] for at in blocks(parts.filled)),
        )
    for place, number in enumerate(numbers):
        part = kept[number]
        if isinstance(part, CodedFrames):
            description, own = chunk_state.export(part, owned[number])
        elif isinstance(part, FramePool):
            description, own = pool_state.export(part, owned[number])
        else:
            description = {"layout": "dense"}
            own = {"rows": owned[number].exported(part.read, np.uint8, part.size)}
        described.append(description)
        arrays |= {f"{place}/{name}": array for name, array in own.items()}
    return {"parts": described}, arrays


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


def restore(
    meta: Json, arrays: Arrays, row: RowType, grid: tuple[int, int], folder: Path | None
) -> Parts:
    """`grid` is the ring's batches and envs."""
    most_batches, envs = grid
    if meta["version"] == 1:
        meta, arrays = state_v1.upgraded(meta, arrays, row.size, envs)
    described = meta["parts"]
    require(type(described) is list and 0 < len(described) <= MOST_PARTS, "it has no parts")
    if len(described) > 1:
        owners = whole(checked_array(arrays, "owners", np.uint8, None))
        require(owners.max(initial=0) < len(described), "a row is in no part")
    else:
        held = arrays["0/rows" if described[0]["layout"] == "dense" else "0/slots"]
        owners = np.broadcast_to(np.uint8(0), held.shape[0] // envs)
    require(len(owners) <= most_batches, "it holds more rows than it has")

    found: list[Part] = []
    for number, description in enumerate(described):
        own, owned = under(str(number), arrays), Owned(owners, number, envs)
        if description["layout"] == "dense":
            found.append(_restore_dense(own, row.size, owned, folder))
            continue
        known = description["layout"] in ("chunks", "frames") and row.size
        require(known, "a part is of no known layout")
        stacks = [FLAT, *possible_stacks(row.shape, row.size)]
        stack = stacks[stacks.index(Stack(*description["stack"]))]
        if description["layout"] == "chunks":
            found.append(
                chunk_state.restore(description, own, stack, (envs, row.size), owned, folder)
            )
        else:
            sizes = most_batches * envs, envs, row.size
            found.append(pool_state.restore(description, own, stack, sizes, owned, folder))
    parts = Parts(envs, found[0])
    parts.adopt(found, owners)
    return parts


def _restore_dense(arrays: Arrays, size: int, owned: Owned, folder: Path | None) -> DenseRows:
    stored = checked_array(arrays, "rows", np.uint8, owned.count, size)
    part = DenseRows(size, folder=folder)
    if not folder:
        require_memory(owned.count * size)
    part.rows.reserve(owned.count + 1)
    for slots, rows in owned.paired_with(stored):
        part.write(slots, rows)
    return part
