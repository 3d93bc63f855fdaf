"""Work on torch's threads, each time in a process of its own, since the tests run on one thread."""

import os
import subprocess
import sys

import pytest

from puffer_ext.codec.runtime import pool
from tests.project.repository import ROOT

pytestmark = pytest.mark.slow

STORES = """
import multiprocessing, threading, numpy as np, pytest, torch
torch.set_num_threads(3)
torch.ones(1 << 20).sum()  # so that there are threads for a fork to lose

def use_stores(threads):
    from puffer_ext.codec.delta import chunks
    from puffer_ext.codec.runtime import teams
    from puffer_ext.errors import DamagedDataError
    from tests.core.reference import assert_same, drifting
    from tests.core.test_store import replay, stacked
    from tests.core.test_segments import fill, store_for

    assert teams.team_for(1 << 20)[teams.THREADS] == threads
    series = drifting(0, 16, (601, 300), 0.2)
    for method in ("none", "zstd1", "delta"):
        store = store_for(series, method)
        for rollout in (series, series[::-1]):
            fill(store, rollout)
            store.check()
        if threads > 1 and threading.current_thread() is threading.main_thread():
            in_a_fork(lambda: fill(store, series))  # a child takes over the store
            assert_same(store.read_segments(np.arange(601)), series[::-1].swapaxes(0, 1))
        replay(stacked(drifting(0, 101, (2, 1, 3000), 0.2), 4, 2), method)

    packed = store.pack_segments(np.arange(601)).packed
    packed.jobs[[200, 500], chunks.END] -= 1
    with pytest.raises(DamagedDataError, match=f"bytes {packed.jobs[200, chunks.START]} to"):
        packed.decode(np.empty(series.size, np.uint8))

def in_a_fork(work=lambda: use_stores(1)):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(100)
    child.kill()
    assert child.exitcode == 0

in_a_fork()  # which is the first to import puffer_ext
use_stores(3)
in_a_fork()
in_a_fork(lambda: torch.ones(1 << 20).sum())
assert torch.get_num_threads() == 3
from concurrent.futures import ThreadPoolExecutor
list(ThreadPoolExecutor(2).map(use_stores, [3, 3]))
print("same bytes")
"""


def test_teams_give_the_same_bytes_and_neither_a_fork_nor_other_threads_hang():
    run = subprocess.run(
        [sys.executable, "-c", STORES],
        cwd=ROOT,
        env={**os.environ, "OMP_NUM_THREADS": "3", "OMP_WAIT_POLICY": "passive"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert run.stdout == "same bytes\n", run.stderr


def test_the_pool_keeps_the_order_and_passes_on_an_error(monkeypatch):
    monkeypatch.setattr(pool, "thread_count", lambda: 3)
    assert pool.map_on_threads(str, range(500), 1 << 30) == [str(n) for n in range(500)]
    with pytest.raises(ZeroDivisionError):
        pool.map_on_threads(lambda n: 1 / (n - 250), range(500), 1 << 30)
