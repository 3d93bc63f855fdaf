"""Timing work that a device queues, and judging the results."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from time import perf_counter

import torch

from benchmarks.measure import interleaved


class WrongResult(Exception):
    pass


@dataclass(frozen=True)
class Setup:
    device: torch.device
    segments: int
    minibatch: int
    repeats: int
    quick: bool

    @property
    def rounds(self) -> int:
        return 1 if self.quick else 5


def seconds(work: Callable[[], object], setup: Setup, repeats: int) -> float:
    """The mean time of a call, with the host's share and all that it queued on the device."""
    synchronize = torch.get_device_module(setup.device).synchronize
    synchronize(setup.device)
    began = perf_counter()
    for _ in range(repeats):
        work()
    synchronize(setup.device)
    return (perf_counter() - began) / repeats


def race(
    contenders: Mapping[str, Callable[[], object]], setup: Setup, repeats: int = 0
) -> dict[str, float]:
    """Each one's median time, taking turns. Each has been called before, to check it."""
    turns = {
        name: partial(seconds, work, setup, repeats or setup.repeats)
        for name, work in contenders.items()
    }
    times = interleaved(turns, setup.rounds, warm=0)
    return {name: statistics.median(times[name]) for name in times}


def require_equal(name: str, batch: torch.Tensor, expected: torch.Tensor) -> None:
    if not torch.equal(batch.view(torch.uint8), expected.view(torch.uint8)):
        raise WrongResult(f"what {name!r} gave differs from dense storage")
