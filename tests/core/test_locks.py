"""The lock under every store: who may be inside together, and that nothing leaves it hanging."""

import multiprocessing
import signal
from concurrent.futures import ThreadPoolExecutor, wait
from threading import Barrier, Event

import pytest

from puffer_ext.store.locks import ReadWriteLock

PATIENCE = 30  # seconds; only a hang comes near it


def test_readers_are_inside_together():
    lock, everyone = ReadWriteLock(), Barrier(3, timeout=PATIENCE)
    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(lambda _: lock.read(everyone.wait), range(3))) == [0, 1, 2]


@pytest.mark.parametrize(
    ("first", "second"), [("read", "write"), ("write", "read"), ("write", "write")]
)
def test_a_writer_is_inside_alone(first, second):
    lock, inside, leave, order = ReadWriteLock(), Event(), Event(), []

    def stay():
        inside.set()
        leave.wait(PATIENCE)
        order.append(first)

    with ThreadPoolExecutor(2) as pool:
        pool.submit(getattr(lock, first), stay)
        inside.wait(PATIENCE)
        waiting = pool.submit(getattr(lock, second), order.append, "second")
        assert not wait([waiting], 0.05).done
        leave.set()
    assert order == [first, "second"]


@pytest.mark.parametrize(
    ("outer", "inner"), [("read", "write"), ("write", "read"), ("write", "write")]
)
@pytest.mark.linux
def test_a_signal_handler_is_refused_where_it_would_wait_for_ever(outer, inner):
    lock = ReadWriteLock()
    before = signal.signal(signal.SIGUSR1, lambda *_: getattr(lock, inner)(int))
    try:
        with pytest.raises(RuntimeError, match=r"signal handler\. Set a flag"):
            getattr(lock, outer)(signal.raise_signal, signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lock.write, int).result(PATIENCE) == 0


def test_a_reader_may_read_again():
    lock = ReadWriteLock()
    assert lock.read(lock.read, lock.read, abs, -3) == 3


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("held_for", ["read", "write"])
@pytest.mark.linux
def test_a_forked_child_does_not_wait_for_its_parents_threads(held_for):
    lock, inside, leave = ReadWriteLock(), Event(), Event()

    def child():
        if held_for == "read":
            lock.write(int)
        else:
            with pytest.raises(RuntimeError, match="forked while another thread was writing"):
                lock.read(int)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(getattr(lock, held_for), lambda: (inside.set(), leave.wait(PATIENCE)))
        inside.wait(PATIENCE)
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join(PATIENCE)
        leave.set()
    assert process.exitcode == 0
