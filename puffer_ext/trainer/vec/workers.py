"""Upstream's Multiprocessing backend, with workers that can neither hang nor outlive the parent."""

import multiprocessing
import os
import threading
import time
from collections.abc import Sequence
from functools import partial
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from typing import Any

import numpy as np

from puffer_ext.trainer.processes import describe_exit
from puffer_ext.trainer.upstream.library import pufferlib
from puffer_ext.trainer.upstream.overlay import rebound
from puffer_ext.trainer.vec.worker_loop import REPORT_BYTES, run_worker

_IDLE, _HAS_INFOS, _CLOSE = pufferlib.vector.MAIN, pufferlib.vector.INFO, pufferlib.vector.CLOSE
_CHECK_SECONDS = 0.05
_CLOSE_SECONDS = 2.0


class WorkerError(ChildProcessError):
    """An env worker raised or was killed. The message holds the cause."""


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
    """PufferLib's backend, which here cannot miss a worker's death. Give it to `make`.

    It waits for its workers itself, before upstream's loops would spin.

    Raises:
        WorkerError: At the next step, if a worker has raised or was killed.
    """

    def __init__(self, env_creators: Sequence[Any], *args: Any, num_workers: int, **kwargs: Any):
        self._reports = [multiprocessing.RawArray("c", REPORT_BYTES) for _ in range(num_workers)]
        state: Any = np.random.get_state(legacy=False)["state"]  # read, not drawn from
        entropy = [int(word) for word in (*state.get("key", ())[:8], state.get("pos", 0))]
        from_main_thread = threading.current_thread() is threading.main_thread()
        worker = partial(run_worker, os.getpid(), from_main_thread, entropy, self._reports)
        # Upstream starts the workers in its constructor, and has no other hook for them.
        construct = rebound(pufferlib.vector.Multiprocessing.__init__, _worker_process=worker)
        try:
            construct(self, env_creators, *args, num_workers=num_workers, **kwargs)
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
        try:
            _wait(self, workers, self._reports)
        except WorkerError:
            self.close()
            raise


def wait_for_batch(vecenv: Any) -> None:
    """For a vecenv from upstream's own `make`: raise where its `recv` would spin for ever."""
    unwatched = getattr(vecenv, "sync_traj", False) and not hasattr(vecenv, "_reports")
    if unwatched and vecenv.flag == pufferlib.vector.RECV:
        _wait(vecenv, vecenv.waiting_workers[: vecenv.workers_per_batch], reports=())


def _wait(vecenv: Any, workers: Sequence[int], reports: Sequence[Any]) -> None:
    """Return once those workers have answered, or raise WorkerError for one that is found dead."""
    semaphores, everyone = vecenv.buf["semaphores"], range(vecenv.num_workers)
    next_check = time.monotonic() + _CHECK_SECONDS
    for worker in workers:
        while semaphores[worker] < _IDLE:
            os.sched_yield()
            if time.monotonic() > next_check:
                _require_alive(vecenv, everyone, reports)
                next_check = time.monotonic() + _CHECK_SECONDS
        if semaphores[worker] == _HAS_INFOS:
            while not vecenv.recv_pipes[worker].poll(_CHECK_SECONDS):
                _require_alive(vecenv, everyone, reports)
            _require_alive(vecenv, [worker], reports)  # or the rest of its message never comes


def _require_alive(vecenv: Any, workers: Sequence[int], reports: Sequence[Any]) -> None:
    for worker in workers:
        process = vecenv.processes[worker]
        if (status := process.exitcode) is not None:
            report = reports[worker].value.decode(errors="replace").rstrip() if reports else ""
            cause = f"raised an exception:\n{report}" if report else describe_exit(status)
            raise WorkerError(f"Env worker {worker} (pid {process.pid}) {cause}")
