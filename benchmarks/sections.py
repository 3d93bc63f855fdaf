"""The sections of the benchmark, each of which runs in a new process.

Memory that an earlier section freed stays resident, and would hide what a later one allocates.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks import (
    disk,
    episodes,
    forks,
    forms,
    kinds,
    loops,
    million,
    offline,
    orders,
    process,
    replay,
    rollouts,
    sprites,
    training,
    views,
)
from benchmarks.measure import Size, Tables

SECTIONS = {
    "rollouts": rollouts,
    "forks": forks,
    "replay": replay,
    "kinds": kinds,
    "sprites": sprites,
    "loops": loops,
    "views": views,
    "forms": forms,
    "orders": orders,
    "episodes": episodes,
    "offline": offline,
    "million": million,
    "disk": disk,
    "process": process,
    "training": training,
}


def run_section(name: str, size: Size, threads: int) -> Tables:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run, name, size, threads).result()


def _run(name: str, size: Size, threads: int) -> Tables:
    torch.set_num_threads(threads)
    # Importing TorchRL changed both, which the other libraries' users would not have.
    multiprocessing.set_start_method(None, force=True)
    torch.distributions.Distribution.set_default_validate_args(True)
    return SECTIONS[name].run(size)
