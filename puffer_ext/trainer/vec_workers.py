"""Upstream's Multiprocessing backend, with workers that can neither hang nor outlive the parent."""

import ctypes
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from functools import partial
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from typing import Any, NoReturn
from unittest.mock import patch

import numpy as np

from puffer_ext.trainer.upstream import pufferlib

_stock_worker = pufferlib.vector._worker_process
_WORKER_INDEX_ARGUMENT = 10  # of _stock_worker
_IDLE, _HAS_INFOS, _CLOSE = pufferlib.vector.MAIN, pufferlib.vector.INFO, pufferlib.vector.CLOSE
_PR_SET_PDEATHSIG = 1
_REPORT_BYTES = 8192
_CHECK_SECONDS = 0.05
_CLOSE_SECONDS = 2.0
_SPIN_SECONDS = 0.5


class WorkerError(ChildProcessError):
    """An env worker raised or was killed. The message holds the cause."""


def die_with(parent: int, forked_by_main_thread: bool) -> None:
    """End this process when `parent` ends, however that happens."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    # The kernel's signal also ends a worker that is stuck in C, but it follows the forking thread
    # rather than the process.
    if sys.platform == "linux" and forked_by_main_thread:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)
    else:
        threading.Thread(target=watch, daemon=True).start()


def describe_exit(status: int) -> str:
    """Finish a sentence about a process that ended with this `exitcode`."""
    if status == -signal.SIGKILL:
        return "was killed by SIGKILL. If nobody killed it, the machine probably ran out of memory."
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})."
    return f"exited with status {status}."


class _YieldingClock:
    """Stands in for `time` in a worker, so that it offers its core to others while it is idle.

    Upstream's loop spins until `time()` says that it has idled a while, and then calls `sleep`.
    With as many workers as cores, the spinning takes the trainer's core. Here it is always late.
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


def _run_worker(
    parent: int, from_main_thread: bool, entropy: list[int], reports: Sequence[Any], *args: Any
) -> None:
    """Run upstream's worker loop, and leave its traceback in shared memory if it raises."""
    index = args[_WORKER_INDEX_ARGUMENT]
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if multiprocessing.get_start_method() == "forkserver":
        parent = os.getppid()  # the server, which ends when the trainer does
    die_with(parent, from_main_thread)

    # A fork gives every worker the same NumPy state, and Python's generator an unrepeatable one.
    seed = int(np.random.SeedSequence([*entropy, index]).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    pufferlib.vector.time = _YieldingClock()  # in this process only
    try:
        _stock_worker(*args)
    except Exception:
        reports[index].value = traceback.format_exc().encode(errors="replace")[1 - _REPORT_BYTES :]
        sys.exit(1)


def _stop(processes: Sequence[BaseProcess], semaphores: np.ndarray) -> None:
    """Let the workers close their envs, and kill those that do not in time."""
    deadline = time.monotonic() + _CLOSE_SECONDS
    while time.monotonic() < deadline and any(process.is_alive() for process in processes):
        semaphores[:] = _CLOSE  # again each time: a worker that ends a step overwrites its own
        time.sleep(0.002)
    for process in processes:
        process.kill()
        process.join()


class Multiprocessing(pufferlib.vector.Multiprocessing):  # type: ignore[name-defined]
    """Waits for its workers itself, watching for deaths, before upstream's loops would spin."""

    def __init__(self, env_creators: Sequence[Any], *args: Any, num_workers: int, **kwargs: Any):
        self._reports = [multiprocessing.RawArray("c", _REPORT_BYTES) for _ in range(num_workers)]
        state: Any = np.random.get_state(legacy=False)["state"]  # read, not drawn from
        entropy = [int(word) for word in (*state.get("key", ())[:8], state.get("pos", 0))]
        from_main_thread = threading.current_thread() is threading.main_thread()
        worker = partial(_run_worker, os.getpid(), from_main_thread, entropy, self._reports)
        try:
            # Upstream starts the workers in its constructor, and has no other hook for them.
            with patch.object(pufferlib.vector, "_worker_process", worker):
                super().__init__(env_creators, *args, num_workers=num_workers, **kwargs)
        except BaseException:
            if hasattr(self, "processes"):
                _stop(self.processes, self.buf["semaphores"])
            raise
        # Also runs at exit, ahead of the join that would otherwise wait for ever.
        self._stop = Finalize(self, _stop, (self.processes, self.buf["semaphores"]), exitpriority=1)
        self._closed = False

    def recv(self) -> Any:
        # Upstream serves the workers strictly in turn, so these make up the next batch.
        batch = self.waiting_workers[: self.workers_per_batch]
        if self.flag == pufferlib.vector.RECV:
            self._wait_for(batch)
        result = super().recv()
        for worker in batch:  # else a reset would wait for infos that were just read
            self.buf["semaphores"][worker] = _IDLE
        return result

    def async_reset(self, seed: int = 0) -> None:
        self._wait_for(self.waiting_workers)
        try:
            super().async_reset(seed)
        except BrokenPipeError:
            self._wait_for(range(self.num_workers))
            raise

    def close(self) -> None:
        self._stop()
        if not self._closed:
            self._closed = True
            self.driver_env.close()

    def _wait_for(self, workers: Sequence[int]) -> None:
        if self._closed:
            raise WorkerError("The env workers have been closed.")
        semaphores = self.buf["semaphores"]
        next_check = time.monotonic() + _CHECK_SECONDS
        for worker in workers:
            while semaphores[worker] < _IDLE:
                os.sched_yield()
                if time.monotonic() > next_check:
                    self._check(range(self.num_workers))
                    next_check = time.monotonic() + _CHECK_SECONDS
            if semaphores[worker] == _HAS_INFOS:
                while not self.recv_pipes[worker].poll(_CHECK_SECONDS):
                    self._check(range(self.num_workers))
                self._check([worker])  # the rest of a message that it died sending never comes

    def _check(self, workers: Sequence[int]) -> None:
        for worker in workers:
            if (status := self.processes[worker].exitcode) is not None:
                self._fail(worker, status)

    def _fail(self, worker: int, status: int) -> NoReturn:
        if report := self._reports[worker].value.decode(errors="replace").rstrip():
            cause = f"raised an exception:\n{report}"
        else:
            cause = describe_exit(status)
        self.close()
        raise WorkerError(f"Env worker {worker} (pid {self.processes[worker].pid}) {cause}")
