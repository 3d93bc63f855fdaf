"""Loans under threads, forks, other processes, signals and limits."""

import copy
import gc
import itertools
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.reduction import ForkingPickler

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

import puffer_ext
from puffer_ext.codec.runtime import jit
from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.memory.window import FileWindow
from puffer_ext.store import loans
from puffer_ext.store.dropping import when_dropped
from tests.core.reference import assert_same, drifting
from tests.core.test_interrupts import is_interrupted
from tests.forking import PATIENCE, in_fork
from tests.limits import file_size_limit, lowered

FRAME = 4, 84, 84


@pytest.fixture(params=["mapping", "file"])
def any_window(request, monkeypatch):
    if request.param == "file":
        monkeypatch.setattr(loans, "new_window", FileWindow)


def together(*works):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    pool = ThreadPoolExecutor(len(works))
    try:
        for future in [pool.submit(work) for work in works]:
            future.result(PATIENCE)
    finally:
        sys.setswitchinterval(interval)
        pool.shutdown(wait=False)


WRITERS = {
    "index": lambda a, t, half: a.__setitem__((t, half), t + 1),
    "view": lambda a, t, half: a[t][half].__iadd__(t + 1),
    "batch": lambda a, t, half: a.__setitem__(([t], half), t + 1),
}


@pytest.mark.parametrize("dtype", [np.int32, torch.int32])
@pytest.mark.parametrize(
    "writers", ["index index", "view view", "batch batch", "index view", "batch view"]
)
def test_threads_that_write_halves_of_one_row_lose_nothing(writers, dtype):
    array, barrier = puffer_ext.zeros(300, (2, 40), dtype), threading.Barrier(2)

    def write(writer, half):
        for t in range(300):
            barrier.wait(PATIENCE)
            WRITERS[writer](array, t, half)

    together(*(partial(write, writer, half) for half, writer in enumerate(writers.split())))
    assert (np.asarray(array[[*range(300)]]) == np.arange(1, 301)[:, None, None]).all()


@pytest.mark.parametrize("is_dropped", [False, True])
def test_a_write_to_part_of_a_batch_undoes_no_write_through_a_view(is_dropped, any_window):
    array = puffer_ext.zeros(4, 6, np.int32)
    views = [array[1]]

    class WritesMeanwhile:
        """It is converted between the read of the batch and its write, as a thread might run."""

        def __int__(self):
            views[0][[0, 5]] = 256, 9
            if is_dropped:
                views.clear()
            return 7

    array[[1, 3], 0] = np.array(WritesMeanwhile())
    assert array[[1, 3]].tolist() == [[7, 0, 0, 0, 0, 9], [7, 0, 0, 0, 0, 0]]
    assert is_dropped or views[0].tolist() == [7, 0, 0, 0, 0, 9]


def test_a_thread_that_holds_rows_undoes_no_write_to_their_neighbours():
    array = puffer_ext.zeros(3, 8, np.int64)

    def through_loans():
        for _ in range(1000):
            first, last = array[0], array[2]
            first += 1
            last += 1
            del first, last

    def by_assignment():
        for _ in range(1000):
            array[[1]] += 1

    together(through_loans, by_assignment)
    assert (array[[0, 1, 2]] == 1000).all()


@pytest.mark.parametrize("part", [..., slice(1)], ids=["whole", "small view"])
def test_threads_that_save_two_arrays_in_opposite_orders_both_finish(part, tmp_path):
    arrays = [puffer_ext.zeros(50, 100, np.uint8, views=True) for _ in range(2)]
    done = threading.Semaphore(0)

    def save(first, second):
        for _ in range(40):
            puffer_ext.save(tmp_path / str(first), {"a": arrays[first], "b": arrays[second][part]})
        done.release()

    def write(array):
        for step in itertools.count():
            array[step % 50] = step % 256
            if done.acquire(blocking=False):
                return

    together(partial(save, 0, 1), partial(save, 1, 0), *(partial(write, own) for own in arrays))
    assert puffer_ext.load(tmp_path / "0")["a"].shape == (50, 100)


@pytest.mark.linux
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_forked_child_has_its_own_copy_of_rows_on_loan(any_window, on_disk, tmp_path):
    array = puffer_ext.zeros(50, 5000, np.uint8, storage_dir=tmp_path if on_disk else None)
    array[:] = 1
    rows = array[3:6]
    rows[0] = 2

    def child():
        rows[1] = 3
        array[5] = 4
        return array[[3, 4, 5], 0].tolist(), rows[:, 0].tolist()

    assert in_fork(child) == ([2, 3, 4], [2, 3, 4])
    assert array[[3, 4, 5], 0].tolist() == rows[:, 0].tolist() == [2, 1, 1]


@pytest.mark.linux
def test_a_fork_while_another_thread_borrows_leaves_the_child_a_whole_array(any_window):
    array, stop = puffer_ext.zeros(64, 5000, np.uint8), threading.Event()
    array[:] = np.arange(64)[:, None]

    def borrow():
        while not stop.is_set():
            assert array[10:40][5, 0] == 15

    def fork():
        try:
            for _ in range(10):
                assert in_fork(lambda: array[:][:, -1].tolist()) == [*range(64)]
        finally:
            stop.set()

    together(borrow, fork)


@pytest.mark.linux
def test_a_child_does_not_write_to_the_room_that_a_refused_write_left(tmp_path):
    array = puffer_ext.zeros(9, 100, np.uint8, compression="none", storage_dir=tmp_path)
    array[:] = 1
    with pytest.raises(ValueError, match="invalid literal"):
        array[3] = np.full(100, "x")
    in_fork(array.__setitem__, 3, np.full(100, 2, np.uint8))
    assert (array[[3]] == 1).all()


@pytest.mark.linux
def test_views_share_their_memory_under_a_limit_on_address_space():
    def work():
        array = puffer_ext.zeros(2_000_000, FRAME, np.uint8)
        array[0] = array[[0]][0]
        with lowered("RLIMIT_AS", psutil.Process().memory_info().vms + (1 << 30)):
            kept = [array[step] for step in range(1500)]
            some = array[998:1002]
            np.copyto(array[1000], 5)
            kept[999] += 1
            array[998:1001] += array[999:1002]
            return some[:, 0, 0, 0].tolist(), int(kept[999].max()), int(array[[999]].max())

    array = puffer_ext.zeros(
        20, FRAME, np.uint8
    )  # so that the child loads no kernel under the limit
    array[:] = drifting(0, 20, FRAME, 0.01)
    assert in_fork(work) == ([1, 6, 5, 0], 6, 6)


@pytest.mark.linux
def test_a_change_that_a_full_disk_refuses_is_raised_by_the_next_use_and_kept(tmp_path):
    array = puffer_ext.zeros(500, 5000, np.uint8, compression="none", storage_dir=tmp_path)
    with file_size_limit(1 << 16):
        array[:].fill(7)
        with pytest.raises(OSError, match="Could not store"):
            array[[499]]
    assert (array[np.arange(500)] == 7).all()


def resident():
    gc.collect()
    return psutil.Process().memory_info().rss


@pytest.mark.linux
@pytest.mark.parametrize("pieces", [1, 5000])
def test_memory_returns_as_rows_are_dropped(pieces):
    def work():
        array = puffer_ext.zeros(5000, FRAME, np.uint8)
        array[:40] = drifting(0, 40, FRAME, 0.01)
        last, before = array[4999], resident()
        kept = [array[at : at + 5000 // pieces] for at in range(0, 5000, 5000 // pieces)]
        kept[0][0] = 9
        held = resident() - before
        del kept
        return held, resident() - before, int(array[[0]].min()), int(last.max())

    held, left, *values = in_fork(work)
    assert held > 100e6 and left < 34e6 and values == [9, 0]


@pytest.mark.linux
@pytest.mark.slow
def test_compressing_one_tensor_after_another_does_not_grow_the_heap():
    def work():
        episodes, before = [], resident()
        for number in range(40):
            frames = torch.zeros(500, 3, 64, 64, dtype=torch.uint8)
            frames[:, 0, number] = 1
            episodes.append(puffer_ext.compress(frames.float().div(255).mul(2).sub(1)))
        return resident() - before

    puffer_ext.compress(torch.arange(4096.0).remainder(9).div(7).expand(500, -1))
    assert in_fork(work) < 300e6


def test_ctrl_c_at_any_line_leaves_each_row_old_or_new_for_good(any_window, monkeypatch):
    # The tracer also cuts in at the end of a `with` block, where no signal can land.
    monkeypatch.setattr("puffer_ext.memory.window.unforked", threading.RLock())

    def work(array, held):
        array[2][:] = 1
        array[1:4] = 2
        held[1] = 3
        array[[3, 4]], array[0:6]
        array[4, :9] = 4

    for lines in itertools.count(0, 2 if loans.new_window is not FileWindow else 7):
        array = puffer_ext.zeros(6, 9000, np.uint8, compression="none")
        held = array[2:4]
        was_cut = is_interrupted(partial(work, array, held), lines)
        found = array[np.arange(6)]
        assert (found[:4] == found[:4, :1]).all()
        assert_same(held, found[2:4])
        del held
        array[5] = found[5] = 9
        assert_same(np.asarray(array), found)
        assert_same(pickle.loads(pickle.dumps(array))[np.arange(6)], found)
        if not was_cut:
            break
    assert found[:, 0].tolist() == [0, 2, 2, 3, 4, 9] and lines > 300


@pytest.mark.parametrize("error", [KeyboardInterrupt(), SystemExit(3)])
def test_a_signal_that_comes_as_a_loan_is_dropped_is_not_swallowed(error):
    def interrupt():
        raise error

    loan = np.zeros(1)
    when_dropped(loan, interrupt)
    with pytest.raises(type(error)) as raised:
        del loan
        for _ in range(1000):
            pass
    assert raised.value is error


@pytest.mark.linux
def test_ctrl_c_while_a_kernel_loads_is_raised_once_it_is_loaded(monkeypatch):
    def load(_):
        signal.raise_signal(signal.SIGINT)
        return "loaded"

    monkeypatch.setattr(jit.Kernel, "_dispatcher", load)
    monkeypatch.setattr(jit.Kernel, "by_name", {})
    kernel = jit.Kernel(load, ())
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            in_main = threading.current_thread() is threading.main_thread()
            kernel.compile(quietly=True) if in_main else in_fork(kernel.compile, True)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert kernel._compiled == "loaded"


@pytest.mark.parametrize("dtype", [np.uint8, torch.uint8])
def test_no_flipped_bit_after_a_pickles_rows_gives_other_rows(dtype):
    array = puffer_ext.zeros_pair((6, 2), 8, dtype, compression="none")[1]
    dense = np.arange(96, dtype=np.uint8).reshape(6, 2, 8)
    np.asarray(array)[:] = dense
    whole, refusals = pickle.dumps(array), []
    texts = [
        whole.index(b"[[[2,6,2]"),
        whole.index(b"[[6,2]") if dtype is np.uint8 else whole.index(b"[[[6,2]"),
    ]
    for at, bit in itertools.product([start + n for start in texts for n in range(28)], range(8)):
        try:
            loaded = pickle.loads(whole[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :])
        except Exception as error:
            refusals.append(type(error))
        else:
            assert_same(np.asarray(loaded), dense)
    assert refusals.count(DamagedDataError) > 300


def sent(value):
    """What another process would get from a queue or as an argument."""
    return pickle.loads(ForkingPickler.dumps(value))


@pytest.mark.linux
@pytest.mark.parametrize("part", [..., 1], ids=["whole", "small view"])
def test_a_tensor_that_was_sent_refuses_writes_and_stale_reads(part):
    ours, other = puffer_ext.zeros_pair((300, 2), 50, torch.uint8, compression="none")
    ours[:], other[:] = 1, 2
    theirs, second = sent((ours[part], other[part]))
    assert torch.equal(theirs, ours[part]) and (theirs._rows is second._rows) == (part is ...)
    for write in (theirs.zero_, theirs[0, 1:].zero_, partial(theirs.add_, 1)):
        with pytest.raises(UsageError, match="another process"):
            write()
    with pytest.raises(ValueError, match="read-only"):
        theirs.numpy()[0] = 0
    ours[1] = 3
    for read in (theirs.sum, lambda: theirs[[0]], partial(pickle.dumps, theirs)):
        with pytest.raises(RuntimeError, match="has written to it since"):
            read()
    assert torch.equal(sent(ours[part]), ours[part])


LOADER = """
import torch, puffer_ext
if __name__ == "__main__":
    obs = puffer_ext.zeros(8, 100, torch.uint8, compression="none")
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(obs), 4, num_workers=1, multiprocessing_context="spawn"
    )
    for epoch in range(2):
        obs[:] = epoch + torch.arange(8)[:, None]
        assert torch.equal(torch.cat([batch for batch, in loader]), obs)
"""


@pytest.mark.slow
def test_spawned_workers_of_a_loader_read_each_epochs_rows(tmp_path):
    (tmp_path / "loader.py").write_text(LOADER)
    subprocess.run([sys.executable, tmp_path / "loader.py"], check=True, timeout=PATIENCE)


def communicate(rank, path, make):
    dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=2)
    t, own = make(), torch.full((2, 40), rank + 1.0)
    t[1] = t[2] = own
    dist.recv(t[0], 0) if rank else dist.send(own, 1)
    dist.broadcast(t[1], 1)
    dist.all_reduce(t[2, 0, :9])
    dist.all_gather([t[3], t[4]], own)
    dist.gather(own, None if rank else [t[5], t[6]])
    dist.scatter(t[7], None if rank else [own, 5 * own])
    if getattr(t, "_rows", None) is None or t._rows.can_lend:
        dist.all_reduce(t[1], async_op=True).wait()
    else:
        t[1] *= 2
        with pytest.raises(UsageError, match="before it has written"):
            dist.all_reduce(t[1], async_op=True)
    dist.destroy_process_group()
    return t[[*range(8)]].numpy()


def guarded():
    """As on a GPU."""
    tensor = puffer_ext.zeros((8, 2), 40, torch.float32)
    tensor._rows.can_lend = False
    return tensor


@pytest.mark.linux
@pytest.mark.slow
def test_torch_distributed_writes_to_views(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    makers = (
        partial(torch.zeros, 8, 2, 40),
        partial(puffer_ext.zeros, (8, 2), 40, torch.float32),
        guarded,
    )

    def as_rank(rank):
        return [communicate(rank, tmp_path / str(n), make) for n, make in enumerate(makers)]

    with ThreadPoolExecutor(2) as pool:
        for dense, *ours in pool.map(partial(in_fork, as_rank), range(2)):
            for found in ours:
                assert_same(found, dense)


def test_a_guarded_view_is_stored_and_shows_later_writes():
    results = []
    for t in (guarded(), torch.zeros(8, 2, 40)):
        part, other = t[1, 0, :9], t.view(-1)[85:]
        part += 1
        t[1, 0, 0] = 5
        other[:20].add_(2)
        part.unsqueeze_(0).mul_(3)
        t[2, 1, 3:] += 4
        results.append(torch.cat([t.flatten().clone(), part[0].clone()]))
    assert torch.equal(*results)


def test_overlapping_views_share_an_address_after_a_far_row_was_lent(any_window):
    array, dense = puffer_ext.zeros(500, 20000, np.uint8), np.zeros((500, 20000), np.uint8)
    for own in (array, dense):
        own[:10] = np.arange(10, dtype=np.uint8)[:, None]
        earlier = own[0:9]
        own[400].sum()
        later = own[1:10]
        later += earlier
    assert_same(array[:10], dense[:10])


@pytest.mark.linux
def test_a_row_that_outlives_its_array_keeps_only_its_own_pages():
    kept, before = [], resident()
    for _ in range(8):
        array = puffer_ext.zeros(1000, 20000, np.uint8)
        kept.append(array[5])
        array.max()
    del array
    assert resident() - before < 35e6


def test_an_index_array_of_no_axes_gives_a_copy_as_in_numpy():
    array = puffer_ext.zeros(8, 64, np.uint8)
    row = array[np.array(1)]
    row += 1
    assert not array[1].any()


@pytest.mark.parametrize("part", [..., 1])
def test_a_shallow_copy_of_a_tensor_shares_its_rows(part):
    tensor = puffer_ext.zeros((8, 3), 64, torch.uint8)
    copy.copy(tensor[part]).add_(1)
    assert tensor[1].all()


def test_a_write_through_an_episodes_data_is_refused():
    episode = puffer_ext.compress(torch.zeros(8, 64))
    with pytest.raises(ValueError, match="cannot be changed"):
        episode[3].data[0] = 2
