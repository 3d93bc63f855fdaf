"""`puffer-ext compress SOURCE OUT`: an HDF5, zarr or .npz dataset as a file that `load` opens."""

import os
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from puffer_ext.cli.parser import Parser
from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.tables import say, table

_MOST_LISTED = 40


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="puffer-ext compress",
        description="Convert a dataset to a file that puffer_ext.load opens, and compare the two.",
        epilog='Attributes go under ".attrs" in a group, and under "NAME.attrs" beside an array.',
    )
    parser.add_argument("source", type=Path, help="an HDF5 or .npz file, or a zarr folder or zip")
    parser.add_argument("out", type=Path, help="the file to write")
    parser.add_argument("--compression", default="auto", help="a method (default: auto)")
    args = parser.parse_args(argv)

    from puffer_ext.arrays.loading import load
    from puffer_ext.arrays.saving import save
    from puffer_ext.arrays.sources import opened

    out = Path(os.path.realpath(args.out))
    _require_free(out, args.source)
    with opened(args.source) as source:
        out.parent.mkdir(parents=True, exist_ok=True)
        # An earlier file is replaced only by one that has been compared.
        with TemporaryDirectory(".partial", ".", out.parent) as folder:
            save(written := Path(folder, out.name), source, args.compression)
            sizes = _compare(source, load(written, mmap=True))
            os.replace(written, out)
    print(_as_table(sizes, out.stat().st_size))
    say(f"{args.out} was read back, and equals {args.source}.")
    return 0


def _require_free(out: Path, source: Path) -> None:
    from puffer_ext.files.container import begins_here, opened

    if not source.exists():
        raise UsageError(f"{source} does not exist. Give an HDF5, zarr or .npz dataset.")
    if out.is_relative_to(source.resolve()):
        raise UsageError(f"Writing {out} would change the source. Give another name.")
    if out.exists():
        with opened(out) as file:
            is_ours = begins_here(file)
        if not is_ours:
            raise UsageError(f"{out} exists, and is no puffer-ext file. Give another name.")
        if not os.access(out, os.W_OK):  # A rename would not ask.
            raise UsageError(f"{out} is read-only. Give another name.")


def _compare(source: Any, loaded: Any) -> list[tuple[str, int, int]]:
    """Returns each array's name, its plain size and its size in the file."""
    from puffer_ext.arrays.episodes import in_pieces
    from puffer_ext.files.nests import arrays_by_name
    from puffer_ext.files.progress import progress

    copies, sizes = [*arrays_by_name(loaded)], []
    with progress("Comparing", sum(copy.nbytes for _, copy in copies), "B") as bar:
        for (name, array), (_, copy) in zip(arrays_by_name(source), copies, strict=True):
            is_same = (array.shape, array.dtype) == (copy.shape, copy.dtype)
            for one, other in zip(in_pieces(array).make(), in_pieces(copy).make(), strict=False):
                is_same = is_same and one.tobytes() == other.tobytes()
                bar.update(one.nbytes)
            if not is_same:
                raise DamagedDataError(
                    f"{name} was read back unlike the source, so nothing was written. Is another "
                    "program changing the source?"
                )
            if ".attrs/" not in name:
                sizes.append((name, copy.nbytes, copy.stats()["disk_bytes"]))
    return sizes


def _as_table(sizes: list[tuple[str, int, int]], file_bytes: int) -> str:
    """If there are many keys, those that differ only in their numbers share a line."""
    from puffer_ext.memory.limits import size_text

    sums: dict[str, Any] = {}
    for name, *own in sizes:
        key = re.sub(r"\d+(?=/)|(?<![^/_])\d+$", "*", name) if len(sizes) > _MOST_LISTED else name
        sums[key] = sums.get(key, 0) + np.array([1, *own], np.int64)
    sums["the whole file"] = len(sizes), sum(plain for _, plain, _ in sizes), file_bytes
    rows = [
        [key, f"{count:,}", size_text(plain), size_text(stored), f"{plain / max(1, stored):.1f}x"]
        for key, (count, plain, stored) in sums.items()
    ]
    return table(["key", "arrays", "plain", "stored", "ratio"], rows)
