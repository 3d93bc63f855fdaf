"""What an env worker runs: upstream's loop, seeded, tied to its parent and reporting its error."""

import multiprocessing
import os
import random
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from inspect import signature
from typing import Any

import numpy as np

from puffer_ext.errors import UsageError
from puffer_ext.trainer.processes import die_with
from puffer_ext.trainer.upstream.library import pufferlib
from puffer_ext.trainer.upstream.overlay import rebound

REPORT_BYTES = 8192
_INDEX_ARGUMENT = list(signature(pufferlib.vector._worker_process).parameters).index("worker_idx")
_SPIN_SECONDS = 0.5


class _YieldingClock:
    """Stands in for `time` in a worker, so that it offers its core to others while it is idle.

    Upstream's loop spins until `time()` says that it has idled a while, and then calls `sleep`.
    With as many workers as cores, the spinning takes the trainer's core. This clock gains a second
    at each reading, so the loop sleeps at once.
    """

    def __init__(self) -> None:
        self._readings, self._reading_at_sleep, self._idle_since = 0, 0, 0.0

    def time(self) -> int:
        self._readings += 1
        return self._readings

    def sleep(self, seconds: float) -> None:
        if self._readings > self._reading_at_sleep + 1:  # the extra reading began a step
            self._idle_since = time.monotonic()
        self._reading_at_sleep = self._readings
        if time.monotonic() < self._idle_since + _SPIN_SECONDS:
            os.sched_yield()
        else:
            time.sleep(seconds)


def run_worker(
    parent: int, from_main_thread: bool, entropy: list[int], reports: Sequence[Any], *args: Any
) -> None:
    """Run upstream's worker loop, and leave its traceback in shared memory if it raises."""
    index = args[_INDEX_ARGUMENT]
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if multiprocessing.get_start_method() == "forkserver":
        parent = os.getppid()  # the server, which ends when the trainer does
    die_with(parent, from_main_thread)

    # A fork gives every worker the same NumPy state, and Python's generator an unrepeatable one.
    seed = int(np.random.SeedSequence([*entropy, index]).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    try:
        rebound(pufferlib.vector._worker_process, time=_YieldingClock())(*args)
    except Exception as error:
        report = str(error) if isinstance(error, UsageError) else traceback.format_exc()
        reports[index].value = report.encode(errors="replace")[1 - REPORT_BYTES :]
        sys.exit(1)
