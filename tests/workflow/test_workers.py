import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from puffer_ext import vector
from tests.workflow.toys import Counter, GlobalNoise

SIZES = {"backend": "Multiprocessing", "num_envs": 2, "num_workers": 2, "overwork": True}
ACTIONS = np.zeros(2, int)


def workers(factory=Counter, **keywords):
    return vector.make(factory, env_kwargs=keywords, **SIZES)


def all_end(pids, seconds=20):
    def running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + seconds
    while any(map(running, pids)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not any(map(running, pids))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise", r"(?s)toys.py.*RuntimeError: the reactor leaks"),
        ("crash", "killed by SIGKILL"),
        ("exit", "exited with status 3"),
        ("unpicklable", "pickle|local object"),
    ],
)
def test_a_failing_worker_raises_its_cause_and_ends_the_others(fault, cause, closing):
    vecenv = closing(workers(fault=fault))
    vecenv.reset()
    with pytest.raises(vector.WorkerError, match=cause):
        vecenv.step(ACTIONS)
    assert not any(process.is_alive() for process in vecenv.processes)


def test_a_factory_that_fails_only_in_the_worker_is_reported(closing):
    parent = os.getpid()

    def make_env():
        if os.getpid() != parent:
            raise OSError("the port is taken")
        return Counter()

    with pytest.raises(vector.WorkerError, match="the port is taken"):
        closing(workers(make_env)).reset()


@pytest.mark.parametrize("call", [lambda v: v.reset(), lambda v: v.step(ACTIONS)])
def test_a_worker_that_was_killed_while_idle_is_noticed(call, closing):
    vecenv = closing(workers())
    vecenv.reset()
    vecenv.processes[1].terminate()
    vecenv.processes[1].join()
    with pytest.raises(vector.WorkerError, match=r"worker 1 .*signal 15"):
        call(vecenv)


def test_workers_leave_ctrl_c_to_the_parent(closing):
    vecenv = closing(workers())
    vecenv.reset()
    os.kill(vecenv.processes[0].pid, signal.SIGINT)
    assert vecenv.step(ACTIONS)[0][:, 0].tolist() == [1, 1]


def test_reset_works_after_a_step_that_gave_infos(closing):
    vecenv = closing(workers(length=1))
    vecenv.reset()
    assert len(vecenv.step(ACTIONS)[-1]) == 2
    assert vecenv.reset()[0][:, 0].tolist() == [0, 0]


def test_close_lets_each_worker_close_its_env_and_may_be_repeated():
    vecenv = workers(fault="mark_closed")
    vecenv.reset()
    vecenv.close()
    vecenv.close()
    assert all(Path(f"closed_{process.pid}").exists() for process in vecenv.processes)
    with pytest.raises(vector.WorkerError, match="closed"):
        vecenv.step(ACTIONS)


@pytest.mark.parametrize("ending", ["killed", "killed, made in a thread", "returns"])
def test_workers_end_with_their_parent(ending):
    pids, kept = multiprocessing.SimpleQueue(), []

    def start():
        kept.append(workers())

    def parent():
        if "thread" in ending:
            thread = threading.Thread(target=start)
            thread.start()
            thread.join()
        else:
            start()
        kept[0].reset()
        pids.put([process.pid for process in kept[0].processes])
        if ending != "returns":
            os.kill(os.getpid(), signal.SIGKILL)

    process = multiprocessing.Process(target=parent)
    process.start()
    assert all_end([process.pid])
    process.join()
    assert process.exitcode == (0 if ending == "returns" else -signal.SIGKILL)
    assert all_end(pids.get())


def test_workers_global_generators_differ_and_follow_the_parents_seed(closing):
    def draws(seed):
        np.random.seed(seed)
        vecenv = closing(workers(GlobalNoise))
        assert np.random.rand() == np.random.RandomState(seed).rand()
        vecenv.reset()
        return vecenv.step(ACTIONS)[0].ravel().tolist()

    assert draws(1) == draws(1)
    assert len({*draws(1), *draws(2)}) == 8
