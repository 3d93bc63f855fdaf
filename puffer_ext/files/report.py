"""Reads saved arrays, a buffer, a shard or a recording to the last byte, and says what it holds."""

from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from puffer_ext.atomic import PARTIAL_SUFFIX
from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.files import arrays, buffer, container, endings, nests, payloads, shard
from puffer_ext.files.checks import Json
from puffer_ext.files.in_place import SavedStore
from puffer_ext.files.progress import progress
from puffer_ext.files.recording import find_gaps, find_shards, require_same_env
from puffer_ext.files.spaces import build_space
from puffer_ext.store import Store

_PICKLE_PEEK_BYTES = 64
_OTHER_KINDS = {
    b"PK\x03\x04": "a zip archive, as models and checkpoints are",
    b"\x93NUMPY": "a NumPy file",
    b"\x89HDF": "an HDF5 file",
}


def inspect_path(path: Path) -> Json:
    """Return a report whose `problems` list names all damage. `inspect --help` lists its keys."""
    try:
        report = _inspect_folder(path) if path.is_dir() else _inspect_file(path)
    except DamagedDataError as error:
        report = {"problems": [str(error)]}
    return {"path": str(path), "whole": not report["problems"]} | report


def _inspect_file(path: Path) -> Json:
    with container.opened(path) as outer, _out_of_pickle(outer) as file:
        header = container.read_header(file)
        if header.kind == endings.KIND:
            raise UsageError("it only marks the end of a recording. Inspect its folder.")
        if header.kind == arrays.KIND:
            return _inspect_arrays(path, file)
        saved = None if header.kind == shard.KIND else buffer.SavedBuffer.read(file)
    if saved is None:
        return _inspect_shards([path], folder=None) | {"kind": shard.KIND}
    return {
        "kind": buffer.KIND,
        "version": container.VERSION,
        "variant": saved.variant,
        "observation_space": str(saved.observation_space),
        "action_space": str(saved.action_space),
        "transitions": saved.transitions,
        "capacity": saved.rows * saved.envs,
        "envs": saved.envs,
        "settings": saved.settings,
        **_sizes(_raw_bytes(saved.stores), _chunk_bytes(header), path.stat().st_size),
        "problems": [],
    }


def _inspect_arrays(path: Path, file: BinaryIO) -> Json:
    """One store is in memory at a time. Each damaged array is a problem of its own."""
    saved = arrays.SavedArrays(path, file)
    listed, problems, sizes = {}, [], {}
    nest = nests.decoded(saved.nest, len(saved.arrays), lambda number: saved.arrays[number])
    with progress("Checking", len(saved.arrays), " arrays") as bar:
        for name, numbers in nests.arrays_by_name(nest):
            entry, first = saved.entries[numbers.item(0)], numbers.item(1)
            try:
                store = SavedStore(entry, saved.spans(entry, first))
                if store.is_plain:
                    shape, held = store.lead + store.shape, "plain"
                else:
                    shape = sum(arrays.checked_layout(entry, store.shape, store.grid.slots)[:2], ())
                    held = "zeros" if "spans" in entry else "episode"
                dtype = str(entry.get("torch", store.dtype))
                listed[name] = {"shape": [*shape], "dtype": dtype, "held": held}
                store.check()
                if not store.is_plain:
                    sizes[first] = store.stats()["raw_bytes"], store.stats()["disk_bytes"]
            except DamagedDataError as error:
                problems.append(f"{path} is damaged in {name!r:.200}: {error}")
            bar.update()
    raw_bytes, stored_bytes = (sum(own[n] for own in sizes.values()) for n in range(2))
    return {
        "kind": arrays.KIND,
        "version": saved.version,
        "arrays": listed,
        **_sizes(raw_bytes, stored_bytes, path.stat().st_size),
        "problems": problems,
    }


def _out_of_pickle(file: BinaryIO) -> BinaryIO:
    """Return the file that a compressed buffer's pickle holds, without running the pickle."""
    start = file.read(_PICKLE_PEEK_BYTES)
    file.seek(0)
    for mark, kind in _OTHER_KINDS.items():  # anything else may be ours, and damaged
        if start.startswith(mark):
            raise UsageError(f"it is {kind}, not saved arrays, a buffer or a recording.")
    if not (start.startswith(container.PICKLE_STARTS) and b"sb3_bridge.persistence" in start):
        return file
    return payloads.find_in_pickle(file)


def _inspect_folder(folder: Path) -> Json:
    unfinished = sum(path.name.endswith(PARTIAL_SUFFIX) for path in folder.iterdir())
    report = _inspect_shards(find_shards(folder), folder)
    return report | {"unfinished_files": unfinished}


def _inspect_shards(paths: list[Path], folder: Path | None) -> Json:
    """Sum up the shards that are whole. Those of a `folder` should leave no gaps."""
    infos: dict[Path, shard.ShardInfo] = {}
    problems = []
    raw_bytes = chunk_bytes = 0
    with progress("Checking", len(paths), " shards") as bar:
        for path in paths:
            try:
                with container.opened(path) as file:
                    header = container.read_header(file, shard.KIND)
                    store = shard.Shard.read(file).observations
                info = shard.ShardInfo.parse(header.meta)
                first_path, first = next(iter(infos.items()), (path, info))
                require_same_env(first.source, str(first_path), info.source, str(path))
            except (DamagedDataError, UsageError, OSError) as error:
                problems.append(str(error))
            else:
                infos[path] = info
                raw_bytes += _raw_bytes([store])
                chunk_bytes += _chunk_bytes(header)
            bar.update()
    if not infos:
        return {"kind": "recording", "problems": problems}
    whole = list(infos.values())
    source = whole[0].source
    blocks = {(info.source.rank, info.span.first_agent): info.span.agents for info in whole}
    return {
        "kind": "recording",
        "version": container.VERSION,
        "observation_space": str(build_space(vars(source), "observation_space")),
        "action_space": str(build_space(vars(source), "action_space")),
        "final_observations": source.final_observations,
        "shards": len(whole),
        "ranks": len({info.source.rank for info in whole}),
        "agents": sum(blocks.values()),
        "steps": sum(info.span.steps * info.span.agents for info in whole),
        "transitions": sum(info.transitions for info in whole),
        "episode_ends": sum(info.episode_ends for info in whole),
        **_sizes(raw_bytes, chunk_bytes, sum(path.stat().st_size for path in infos)),
        "problems": problems + (find_gaps(whole, folder) if folder else []),
    }


def _raw_bytes(stores: Iterable[Store]) -> int:
    return sum(store.stats()["raw_bytes"] for store in stores)


def _chunk_bytes(header: container.Header) -> int:
    return sum(e.stop - e.start for e in header.entries if e.name.startswith("observations"))


def _sizes(raw_bytes: int, stored_bytes: int, file_bytes: int) -> Json:
    return {
        "raw_bytes": raw_bytes,
        "stored_bytes": stored_bytes,
        "ratio": raw_bytes / stored_bytes if raw_bytes and stored_bytes else None,
        "file_bytes": file_bytes,
    }
