"""Choosing and checking the worker count and batch size of a vectorized env."""

import os
from typing import Any

import psutil

from puffer_ext.cores import usable_cores
from puffer_ext.errors import UsageError

MAX_ENVS = 2**20


def cores() -> int:
    """Return the physical cores that this process may run on."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(psutil.cpu_count(logical=False) or allowed or 1, allowed or 1)


def cores_per_rank() -> int:
    """For the workers that nobody has counted out, which also keep to a container's quota."""
    return max(1, min(cores(), usable_cores()) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def check_count(name: str, value: Any) -> int:
    """Return `value` as an int, if it is a count that a vectorized env can have."""
    if isinstance(value, str | None) or not 1 <= value <= MAX_ENVS or value != int(value):
        raise UsageError(f"vec.{name} must be a whole number from 1 to {MAX_ENVS}, not {value!r}.")
    return int(value)


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _either(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers))


def serial_size(num_envs: int, batch_size: int | str | None) -> int:
    """Return how many envs Serial runs: one batch of them, as upstream has it."""
    if batch_size == "auto":
        return max(1, num_envs // 2)
    size = check_count("batch_size", num_envs if batch_size in (None, "all") else batch_size)
    if size > num_envs:
        raise UsageError(f"vec.batch_size {size} must be at most vec.num_envs {num_envs}.")
    return size


def worker_sizes(
    num_envs: int, num_workers: int | str | None, batch_size: int | str | None, overwork: bool
) -> tuple[int, int]:
    """Return (workers, envs in a batch). Only "auto" and None are replaced; numbers are checked.

    Each worker holds an equal share of the envs, a batch is made of whole workers, and whole
    batches make up the envs.
    """
    divisors = _divisors(num_envs)
    workers = None
    if num_workers not in ("auto", None):
        workers = check_count("num_workers", num_workers)
        if num_envs % workers:
            raise UsageError(
                f"vec.num_workers {workers} must divide vec.num_envs {num_envs}: "
                f"use one of {_either(divisors)}."
            )
        if workers > cores() and not overwork:
            raise UsageError(
                f"vec.num_workers is {workers}, but there are {cores()} cores to run on. Use fewer "
                "workers, or allow it with `--vec.overwork true` (overwork=True in Python)."
            )

    batches = [n for n in divisors if workers is None or n % (num_envs // workers) == 0]
    if batch_size == "auto":  # half of the envs step while the policy acts on the other half
        batch = max((n for n in batches if n <= num_envs // 2), default=num_envs)
    else:
        batch = check_count("batch_size", num_envs if batch_size in (None, "all") else batch_size)
    if batch not in batches:
        raise UsageError(
            f"vec.batch_size {batch} does not split vec.num_envs {num_envs} into equal batches of "
            f"whole workers: use one of {_either(batches)}."
        )

    if workers is None:
        possible = [n for n in divisors if batch % (num_envs // n) == 0]
        workers = max((n for n in possible if n <= cores_per_rank()), default=possible[0])
    return workers, batch
