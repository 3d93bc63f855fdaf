"""What is on disk after a kill or a full disk."""

import errno
import itertools
import os
import random
import signal
import time

import numpy as np
import pytest

from puffer_ext.atomic import atomic_write
from puffer_ext.errors import UsageError
from puffer_ext.files import Recording
from puffer_ext.files.report import inspect_path
from puffer_ext.files.vecenv import record
from puffer_ext.store import HostStore
from tests.files.support import (
    Counter,
    assert_counter_rows,
    assert_same,
    joined,
    load,
    make,
    record_counter,
    step_counter,
)
from tests.forking import FORK
from tests.limits import file_size_limit


def kill_during(work, is_under_way, seed):
    process = FORK.Process(target=work, daemon=True)
    process.start()
    try:
        deadline = time.monotonic() + 60
        while not is_under_way():
            assert process.is_alive() and time.monotonic() < deadline
            time.sleep(0.0002)
        time.sleep(random.Random(seed).uniform(0, 0.01))
    finally:
        process.kill()
        process.join()
    assert process.exitcode == -signal.SIGKILL


@pytest.mark.linux
def test_a_kill_during_a_save_leaves_the_old_buffer_or_the_new(tmp_path):
    buffers = {
        steps: make("plain", steps, rows=400, compression_method="none") for steps in (9, 399)
    }
    path = tmp_path / "buffer"
    buffers[9].save(path)

    def save_for_ever():
        for buffer in itertools.cycle(buffers.values()):
            buffer.save(path)

    for seed in range(12):
        before = set(tmp_path.iterdir())
        kill_during(save_for_ever, lambda before=before: set(tmp_path.iterdir()) - before, seed)
        loaded = load(path)
        assert_same(loaded, buffers[loaded.pos])
    assert list(tmp_path.glob(".*.partial")), "no kill landed inside a write"


@pytest.mark.linux
def test_a_kill_during_a_recording_leaves_whole_shards(tmp_path, short_shards):
    record_counter(tmp_path / "warm", 25)
    for seed in range(12):
        folder = tmp_path / str(seed)
        kill_during(
            lambda folder=folder: record_counter(folder, 10**9),
            lambda folder=folder: list(folder.glob("rank*")),
            seed,
        )
        report = inspect_path(folder)
        assert report["whole"]
        rows = joined(Recording(folder).batches(every_step=True))
        assert len(rows.steps) == report["shards"] * 20 * 3
        assert_counter_rows(rows)


@pytest.mark.parametrize("limit", [0, 100, 5000])
@pytest.mark.linux
def test_a_full_disk_leaves_the_earlier_file_and_says_so(limit, tmp_path):
    path, larger = tmp_path / "buffer", make("plain", 30, compression_method="none")
    make("plain", 5).save(path)
    larger.save(tmp_path / "warm")
    with pytest.raises(OSError) as caught, file_size_limit(limit):
        larger.save(path)
    assert f"{path}: File too large. The earlier file is unchanged" in str(caught.value)
    assert sorted(os.listdir(tmp_path)) == ["buffer", "warm"]
    assert_same(load(path), make("plain", 5))


def test_a_disk_that_turns_out_full_only_at_the_sync(tmp_path, monkeypatch):
    def refuse(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.raises(OSError, match="buffer: No space left on device") as caught:
        make("plain", 5).save(tmp_path / "buffer")
    assert caught.value.errno == errno.ENOSPC
    assert not os.listdir(tmp_path)


@pytest.mark.linux
def test_a_recording_survives_a_full_disk_and_can_go_on(tmp_path, short_shards):
    vecenv = record(Counter(), tmp_path)
    vecenv.reset()
    step_counter(vecenv, 40)
    with pytest.raises(OSError, match=r"step0*20\.shard.*File too large"), file_size_limit(200):
        step_counter(vecenv, 1)
    assert inspect_path(tmp_path)["steps"] == 3 * 20
    step_counter(vecenv, 5)
    with pytest.raises(OSError, match="File too large"), file_size_limit(200):
        vecenv.close()
    assert vecenv.closed
    rows = joined(Recording(tmp_path).batches(every_step=True))
    assert np.unique(rows.steps).tolist() == list(range(40))
    assert_counter_rows(rows)


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def run_out_of_memory():
    raise MemoryError


@pytest.mark.parametrize(
    ("fault", "error", "steps"),
    [(press_ctrl_c, KeyboardInterrupt, 26), (run_out_of_memory, MemoryError, 20)],
)
def test_a_fault_inside_a_write_leaves_no_false_shard(
    fault, error, steps, tmp_path, short_shards, monkeypatch
):
    vecenv, write = record(Counter(), tmp_path), HostStore.write
    vecenv.reset()
    step_counter(vecenv, 25)
    monkeypatch.setattr(HostStore, "write", lambda *args: fault() or write(*args))
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(error):
            step_counter(vecenv, 1)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, earlier)
    vecenv.close()
    rows = joined(Recording(tmp_path).batches(every_step=True))
    assert len(rows.steps) == 3 * steps
    assert_counter_rows(rows)


@pytest.mark.linux
def test_writing_keeps_links_and_modes_and_makes_folders(tmp_path):
    target, link = tmp_path / "new" / ("x" * 250), tmp_path / "link"
    with atomic_write(target) as file:
        file.write(b"one")
    target.chmod(0o600)
    link.symlink_to(target)
    with atomic_write(link) as file:
        file.write(b"two")
    assert (link.is_symlink(), target.read_bytes()) == (True, b"two")
    assert target.stat().st_mode & 0o777 == 0o600


def test_a_folder_is_not_replaced(tmp_path):
    with pytest.raises(UsageError, match="Give a file name"):
        make("plain").save(tmp_path)
