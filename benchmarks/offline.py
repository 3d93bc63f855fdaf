"""Datasets in files: `load(mmap=True)` beside zarr and h5py, and the cost of opening one."""

import copy
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import numpy as np
import psutil
import torch
from torch.utils.data import DataLoader, Dataset

import puffer_ext
from benchmarks import datasets
from benchmarks.contenders import OURS
from benchmarks.episodes import with_means
from benchmarks.kinds import is_captured, missing_row
from benchmarks.measure import Row, Size, Tables, interleaved, resident_bytes, seconds, speedup

_CAPTURED = "pusht", "arm-fixed", "arm-wrist"
_STEPS, _WINDOWS, _READS = 3000, (2, 16), 100
_BATCH, _BATCHES, _WORKERS = 16, 24, 2
_FILE_BYTES = 2_000_000_000
_AS_IN_MEMORY = f"{OURS}, compress and then save"

Opener = Callable[[], Any]


def data_sets(size: Size) -> list[str]:
    return [] if size.quick else [datasets.play_name("MsPacman", size.transitions)]


def _ours(prepare: Callable[[np.ndarray], Any], steps: np.ndarray, path: Path) -> Opener:
    puffer_ext.save(path, {"obs": prepare(steps)}, compression="auto")
    return lambda: puffer_ext.load(path, mmap=True)["obs"]


def _zarr(codec: str, chunk_bytes: int, steps: np.ndarray, path: Path) -> Opener:
    """With diffusion_policy's settings for Blosc."""
    zarr = import_module("zarr")
    shuffle = "bitshuffle" if codec == "zstd" else "noshuffle"
    blosc = zarr.codecs.BloscCodec(cname=codec, clevel=5, shuffle=shuffle)
    chunks = max(1, chunk_bytes // steps[0].nbytes), *steps.shape[1:]
    zarr.create_array(str(path), data=steps, chunks=chunks, compressors=blosc)
    return partial(zarr.open_array, str(path), mode="r")


def _h5py(codec: str, steps: np.ndarray, path: Path) -> Opener:
    h5py = import_module("h5py")
    with h5py.File(path, "w") as file:
        file.create_dataset("obs", data=steps, chunks=(1, *steps.shape[1:]), compression=codec)
    return lambda: h5py.File(path, "r", rdcc_nbytes=0)["obs"]


_CONTENDERS: dict[str, Callable[[np.ndarray, Path], Opener]] = {
    OURS: partial(_ours, np.asarray),
    _AS_IN_MEMORY: partial(_ours, puffer_ext.compress),
    **{
        f"zarr, blosc-{codec}, {name}": partial(_zarr, codec, size)
        for codec in ("lz4", "zstd")
        for name, size in (("1 frame", 0), ("2 MB", 2_000_000))
    },
    **{f"h5py, {codec}": partial(_h5py, codec) for codec in ("lzf", "gzip")},
}


def _bytes_at(path: Path) -> int:
    return sum(own.stat().st_size for own in (path, *path.rglob("*")) if own.is_file())


class _Windows(Dataset[np.ndarray]):
    """Each worker opens the file itself, as h5py needs."""

    def __init__(self, opener: Opener, starts: list[int]) -> None:
        self._opener, self._starts, self._array = opener, starts, None

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, number: int) -> np.ndarray:
        if self._array is None:
            self._array = self._opener()
        return self._array[self._starts[number] : self._starts[number] + _WINDOWS[-1]]


def _windows_a_second(opener: Opener, starts: list[int]) -> float:
    """In the second pass, when the workers have started and opened the file."""
    loader = DataLoader(
        _Windows(opener, starts),
        _BATCH,
        num_workers=_WORKERS,
        collate_fn=lambda windows: torch.from_numpy(np.stack(windows)),
        multiprocessing_context="fork",
        persistent_workers=True,
    )
    return len(starts) / [seconds(lambda: sum(map(len, loader))) for _ in range(2)][-1]


def _read(array: Any, starts: list[int], length: int) -> None:
    for start in starts:
        array[start : start + length]


def _compared(name: str, steps: np.ndarray, rounds: int) -> tuple[list[Row], dict[str, Row]]:
    """A row for each contender, and each of ours beside the best of the others in each column."""
    starts = (
        np.random.default_rng(0)
        .integers(len(steps) - _WINDOWS[-1], size=_BATCH * _BATCHES)
        .tolist()
    )
    with TemporaryDirectory() as folder:
        paths = {key: Path(folder, str(number)) for number, key in enumerate(_CONTENDERS)}
        openers = {key: write(steps, paths[key]) for key, write in _CONTENDERS.items()}
        sizes = {key: _bytes_at(path) for key, path in paths.items()}
        rates = {key: _windows_a_second(opener, starts) for key, opener in openers.items()}
        arrays = {key: opener() for key, opener in openers.items()}
        for key, array in arrays.items():
            if not np.array_equal(array[:], steps):
                raise AssertionError(f"{key} changed the observations")
        times = {
            length: interleaved(
                {
                    key: partial(seconds, partial(_read, array, starts[:_READS], length))
                    for key, array in arrays.items()
                },
                rounds,
            )
            for length in _WINDOWS
        }
    rows = [
        {
            "data": name,
            "stored with": key,
            "MB": sizes[key] / 1e6,
            "times less": steps.nbytes / sizes[key],
            **{f"µs for {n} steps": 1e6 * median(times[n][key]) / _READS for n in _WINDOWS},
            "windows of 16 a second, two workers": rates[key],
        }
        for key in _CONTENDERS
    ]
    others = [key for key in _CONTENDERS if OURS not in key]
    return rows, {
        ours: {
            "data": name,
            "smaller": min(sizes[key] for key in others) / sizes[ours],
            **{
                f"{n} steps": min(speedup(times[n][key], times[n][ours]) for key in others)
                for n in _WINDOWS
            },
            "two workers": rates[ours] / max(rates[key] for key in others),
        }
        for ours in (OURS, _AS_IN_MEMORY)
    }


def _write_episodes(path: Path, steps: Any, count: int) -> None:
    """One episode many times over, as compressing so much would take minutes."""
    size = len(puffer_ext.compress(np.asarray(steps)).store.data)
    length = len(steps) * _FILE_BYTES // (size * count)
    if length > len(steps):
        episode = puffer_ext.concatenate([steps] * (length // len(steps) + 1), "none")
    else:
        episode = puffer_ext.compress(steps[:length])

    def another() -> Any:
        if isinstance(episode, np.ndarray):
            return type(episode)(copy.copy(episode.store), episode.layout)
        return episode.of(episode._rows.with_store(copy.copy(episode._store)), episode._layout)

    puffer_ext.save(path, {f"demo_{number}": another() for number in range(count)})


def _open_and_read(path: Path, warm: Path) -> Row:
    """In a new process, which has loaded its code by reading a small file."""
    puffer_ext.load(warm, mmap=True)["demo_0"][:2]
    process = psutil.Process()
    held, read, began = resident_bytes(), process.io_counters().read_chars, perf_counter()
    opened = puffer_ext.load(path, mmap=True)
    took, episode = perf_counter() - began, opened[f"demo_{len(opened) // 2}"]
    for start in range(0, min(len(episode), 1000), 100):
        episode[start : start + 100]
    read, size = process.io_counters().read_chars - read, path.stat().st_size
    return {
        "MB": size / 1e6,
        "seconds to open": took,
        "% read, with one episode or 1,000 steps": 100 * read / size,
        "% in private memory": 100 * (resident_bytes() - held) / size,
    }


def _opening_row(count: int, kind: str) -> Row:
    noise = np.random.default_rng(0).integers(256, size=(1000, 1000), dtype=np.uint8)
    steps = torch.from_numpy(noise) if kind == "torch" else noise
    with TemporaryDirectory() as folder:
        path, warm = Path(folder, "large"), Path(folder, "small")
        puffer_ext.save(warm, {"demo_0": puffer_ext.compress(steps)})
        _write_episodes(path, steps, count)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return {"episodes": count, "of": kind} | pool.submit(
                _open_and_read, path, warm
            ).result()


def observations(size: Size) -> dict[str, np.ndarray]:
    found = {name: np.load(datasets.folder() / f"{name}.npz")["observations"] for name in _CAPTURED}
    stacks = datasets.load_play(data_sets(size)[0]).stacks()[0][:_STEPS]
    # Datasets hold single frames. Stacks would favour us, as we hold each frame of them once.
    return found | {"MsPacman": np.ascontiguousarray(stacks[:, -1])}


def run(size: Size) -> Tables:
    if size.quick:
        return {}
    files = (1, "NumPy"), (2000, "NumPy"), (100_000, "NumPy"), (100_000, "torch")
    tables = {"Opening a file in place": [_opening_row(*file) for file in files]}
    if missing := [name for name in _CAPTURED if not is_captured(name)]:
        return tables | {"Datasets": [missing_row(missing[0])]}
    rows, leads = zip(*(_compared(*data, 3) for data in observations(size).items()), strict=True)
    tables["Datasets"] = [row for own in rows for row in own]
    for ours in leads[0]:
        tables[f"Datasets with {ours}, beside the best other"] = with_means(
            [own[ours] for own in leads]
        )
    return tables
