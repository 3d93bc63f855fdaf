"""A ViZDoom replay in `storage_dir`, under a cap on private memory of a quarter of its size."""

import gc
import mmap
import multiprocessing
import os
import resource
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import torch

from benchmarks import datasets
from benchmarks.capture import Play
from benchmarks.contenders import Sb3Replay
from benchmarks.measure import (
    Row,
    Size,
    Tables,
    interleaved,
    peak_growth,
    process_bytes,
    resident_bytes,
    seconds,
    speedup,
)
from benchmarks.replay import fill
from puffer_ext.memory.mappings import FileMapping
from sb3_bridge import CompressedReplayBuffer

CAP_BYTES = 10**9
_CAPACITIES = (120_000, 1_200_000)
_PLAY = datasets.play_name("ViZDoom", datasets.BLOCK_STEPS)
_BATCHES = 20


def data_sets(size: Size) -> list[str]:
    return [] if size.quick else [_PLAY]


def _fill(replay: Sb3Replay, play: Play) -> Row:
    """The capture is played over and over. It is far longer than the codec can look back."""
    times = np.zeros(replay.buffer.buffer_size, np.float32)
    steps = chain.from_iterable(play.transitions() for play in repeat(play))
    for number, (obs, next_obs, done) in enumerate(islice(steps, len(times))):
        began = perf_counter()
        replay.add(obs[None], next_obs[None], done, number % len(play.frames))
        times[number] = perf_counter() - began
    return {"µs an add": 1e6 * float(times.mean()), "slowest add, ms": 1e3 * float(times.max())}


def _check(replay: Sb3Replay, play: Play) -> None:
    _, following, numbers = replay.sample(256)
    if not np.array_equal(following[:, -1], play.frames[numbers.numpy().astype(int).ravel()]):
        raise AssertionError("a sampled frame is not the one that was added")


def _sampling(replay: Sb3Replay, batches: int = _BATCHES) -> float:
    return seconds(lambda: [len(replay.sample(256)) for _ in range(batches)]) / batches


def _cold_sampling(replay: Sb3Replay) -> float:
    """One batch, once the system has forgotten every cached page of the scratch files."""
    for mapping in (thing for thing in gc.get_objects() if type(thing) is FileMapping):
        mapping.map.madvise(mmap.MADV_DONTNEED)
        os.fsync(mapping._file.fileno())
        os.posix_fadvise(mapping._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return _sampling(replay, 1)


def _measure(capacity: int, threads: int, rounds: int) -> Row:
    torch.set_num_threads(threads)
    play = datasets.load_play(_PLAY)
    with TemporaryDirectory(dir=datasets.folder()) as folder:
        path = Path(folder, "replay.safetensors")
        load = partial(CompressedReplayBuffer.load, path, "cpu")
        replay = Sb3Replay(CompressedReplayBuffer, 2000, storage_dir=folder)
        fill(replay, play).buffer.save(path)  # loads the kernels
        load().sample(256)

        limits = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, limits[1]))
        replay, before = (
            Sb3Replay(CompressedReplayBuffer, capacity, storage_dir=folder),
            resident_bytes(),
        )
        row = {"transitions": capacity, **_fill(replay, play)}
        row["on disk, MB"] = replay.buffer.stats()["disk_bytes"] / 1e6
        row["times the cap"] = replay.buffer.stats()["disk_bytes"] / CAP_BYTES
        row["private MB"] = (resident_bytes() - before) / 1e6
        _check(replay, play)
        row["save, s"], row["save, more MB"] = peak_growth(partial(replay.buffer.save, path))
        del replay.buffer
        row["load, s"], row["load, more MB"] = peak_growth(
            lambda: setattr(replay, "buffer", load(storage_dir=folder))
        )
        _check(replay, play)
        row["mapped private MB"] = process_bytes("VmData") / 1e6

        resource.setrlimit(resource.RLIMIT_DATA, limits)
        in_memory = Sb3Replay(CompressedReplayBuffer, 1)
        in_memory.buffer = load()
        replay.buffer.save(path)  # reads every page, so the cache is warm
        turns = {"disk": partial(_sampling, replay), "RAM": partial(_sampling, in_memory)}
        times = interleaved(turns, 3 * rounds)
        row["sample(256), ms"] = 1e3 * statistics.median(times["disk"])
        row["warm, times RAM"] = speedup(times["RAM"], times["disk"])
        cold = statistics.median(_cold_sampling(replay) for _ in range(rounds))
        row["cold, times RAM"] = statistics.median(times["RAM"]) / cold
    return row


def run(size: Size) -> Tables:
    if size.quick:
        return {}
    rows = []
    for capacity in _CAPACITIES:  # each in a new process, as the cap counts all that one has mapped
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows.append(
                process.submit(_measure, capacity, torch.get_num_threads(), size.rounds).result()
            )
    return {"A replay larger than memory": rows}
