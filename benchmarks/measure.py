"""Timing and memory measurement that every section shares."""

import ctypes
import gc
import multiprocessing
import statistics
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any, TypeVar

import torch

Row = dict[str, Any]
Tables = dict[str, list[Row]]
T = TypeVar("T")


@dataclass(frozen=True)
class Size:
    """How much each section does."""

    quick: bool
    rounds: int
    agents: int
    transitions: int


FULL = Size(quick=False, rounds=7, agents=4096, transitions=20_000)
QUICK = Size(quick=True, rounds=1, agents=256, transitions=1_000)


def seconds(work: Callable[[], object]) -> float:
    began = perf_counter()
    work()
    return perf_counter() - began


def interleaved(
    contenders: Mapping[str, Callable[[], T]], rounds: int, warm: int = 1
) -> dict[str, list[T]]:
    """Each contender's results, taking turns in an order that rotates, after rounds to warm up."""
    names = list(contenders)
    results: dict[str, list[T]] = {name: [] for name in names}
    for turn in range(-warm, rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            result = contenders[name]()
            if turn >= 0:
                results[name].append(result)
    return results


def speedup(baseline: Iterable[float], times: Iterable[float]) -> float:
    """The median over rounds, so that a slow spell of the machine falls on both sides."""
    return statistics.median(base / time for base, time in zip(baseline, times, strict=True))


def process_bytes(field: str) -> int:
    """A line of Linux's account of this process, such as RssAnon or VmHWM."""
    lines = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(lines[field].split()[0])


def resident_bytes() -> int:
    """Resident memory that belongs to no file, once malloc has returned what is free."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return process_bytes("RssAnon")


def peak_growth(work: Callable[[], object]) -> tuple[float, float]:
    """The seconds that it takes, and the most MB of private memory beyond what is held after it."""
    done, seen = threading.Event(), [resident_bytes()]

    def watch() -> None:
        while not done.wait(0.002):
            seen.append(process_bytes("RssAnon"))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        time = seconds(work)
    finally:
        done.set()
        watcher.join()
    return time, max(0, max(seen) - resident_bytes()) / 1e6


def resident_growth(build: Callable[[], object]) -> int:
    """The resident memory that what `build` returns keeps, measured in a child process."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def child() -> None:
        torch.set_num_threads(1)  # torch's own threads do not survive a fork
        before = resident_bytes()
        kept = build()
        sender.send(resident_bytes() - before)
        del kept

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    sender.close()
    try:
        return receiver.recv()
    finally:
        process.join()
