"""Running a kernel on torch's own OpenMP threads.

Those spin for a while after each of torch's operations. Borrowing them costs a microsecond or two,
whereas threads of our own would have to be woken, and then fight them for the cores.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from puffer_ext.codec.runtime import simd
from puffer_ext.codec.runtime.jit import INTS, config, inline, out_of_line

# A team serves one kernel call. Its last three fields are counters.
Team = np.ndarray
TEAM = INTS
THREADS, _LAUNCHER, _MEMBERS, _ITEMS_TAKEN, _TOTAL = range(5)
ALONE = np.array([1, 0, 0, 0, 0], np.int64)

_LEAST_BYTES = 1 << 17
# Threads take ranges as they go, so one that starts late does less.
_RANGES_A_THREAD = 4
_FORKED_WITHOUT_EXEC = 0x40  # among a Linux process's flags
_SOFT_PAUSE = 1
_IMPORTING_PROCESS = os.getpid()


def thread_count() -> int:
    """torch's setting, which torchrun and users already tune. The core never imports torch."""
    torch = sys.modules.get("torch")
    return torch.get_num_threads() if torch else 1


def team_for(size: int) -> Team:
    """The team for work on that many bytes.

    It has all of torch's threads or one, since OpenMP would end those that a smaller team left out.
    """
    if size < _LEAST_BYTES or (threads := thread_count()) == 1:
        return ALONE
    launcher = _launcher(os.getpid())
    return np.array([threads, launcher, 0, 0, 0], np.int64) if launcher else ALONE


@cache
def _launcher(pid: int) -> int:
    """The address of GOMP_parallel in the runtime that torch uses, or 0 if it cannot serve."""
    # A forked child would wait for ever for its parent's threads. A failed bounds check on
    # another thread would go unreported.
    if pid != _IMPORTING_PROCESS or _is_forked() or config.BOUNDSCHECK:
        return 0
    try:
        runtime = ctypes.CDLL(sys.modules["torch._C"].__file__)
        launcher, end_threads = runtime.GOMP_parallel, runtime.omp_pause_resource_all
    except (KeyError, AttributeError, OSError):
        return 0
    # Else threads that only we had started would hang torch in a child. They restart when needed.
    os.register_at_fork(before=partial(end_threads, _SOFT_PAUSE))
    return ctypes.cast(launcher, ctypes.c_void_p).value or 0


def _is_forked() -> bool:
    with suppress(OSError):
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        return bool(int(flags) & _FORKED_WITHOUT_EXEC)
    return False


def teamwork(function: Callable[..., int]) -> Callable[..., int]:
    """Turn `function(start, stop, member, *arguments)` into `run(team, items, arguments)`.

    Kernels call `run`, which covers the items with ranges and returns the sum of their results.
    Threads that run at the same time have different member numbers, from 0 up.
    """
    work = out_of_line(function)

    @inline
    def take_ranges(team: Team, items: int, arguments: tuple[Any, ...]) -> None:
        member = simd.fetch_add(team, 8 * _MEMBERS, 1)
        step = items // (_RANGES_A_THREAD * team[THREADS]) + 1
        start = simd.fetch_add(team, 8 * _ITEMS_TAKEN, step)
        while start < items:
            place = start, min(start + step, items), member
            simd.fetch_add(team, 8 * _TOTAL, work(*(place + arguments)))
            start = simd.fetch_add(team, 8 * _ITEMS_TAKEN, step)

    launch = simd.on_each_thread(take_ranges)

    @inline
    def run(team: Team, items: int, arguments: tuple[Any, ...]) -> int:
        if team[THREADS] == 1:
            return work(0, items, 0, *arguments)
        launch(team[_LAUNCHER], team[THREADS], (team, items, arguments))
        return team[_TOTAL]

    return run
