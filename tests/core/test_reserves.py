"""An array reserves in proportion to its size, and names the limit that refuses it more."""

import os

import numpy as np
import psutil
import pytest

import puffer_ext
from puffer_ext.memory import limits
from tests.core.reference import assert_same, drifting
from tests.core.test_any_order import DATA, states
from tests.forking import in_fork
from tests.limits import lowered, open_files

pytestmark = pytest.mark.linux

EPISODE = states(0, 50, 840).view(np.float64)


def episode(**options):
    array = puffer_ext.zeros(50, 105, np.float64, **options)
    for step, row in enumerate(EPISODE):
        array[step] = row
    return array


def episodes_until_refused(kind, **options):
    """The error, once the arrays that were made before it have proved whole."""
    arrays = []
    with pytest.raises(kind) as refusal:
        while len(arrays) < 5000:
            arrays.append(episode(**options))
    del arrays[3:]
    assert len(arrays) == 3
    for array in arrays:
        assert_same(array[:], EPISODE)
    return str(refusal.value)


def test_a_small_array_takes_little_address_space():
    episode()
    before = psutil.Process().memory_info().vms
    arrays = [episode() for _ in range(200)]
    assert (psutil.Process().memory_info().vms - before) / len(arrays) < 5 * EPISODE.nbytes


def test_a_small_array_takes_the_disk_that_it_reports(tmp_path):
    arrays = [episode(storage_dir=tmp_path) for _ in range(20)]
    reported, taken = (
        sum(array.stats()["disk_bytes"] for array in arrays),
        sum(open_files(tmp_path)),
    )
    assert reported == pytest.approx(taken, rel=0.1)
    assert taken < 1.5 * len(arrays) * EPISODE.nbytes


@pytest.mark.parametrize("method", ["auto", "delta"])
def test_the_disk_comes_back_when_the_data_calms_down(method, tmp_path):
    array = puffer_ext.zeros(2000, 4000, np.uint8, compression=method, storage_dir=tmp_path)
    array[:] = DATA["noise"](0, 2000, 4000)
    full = sum(open_files(tmp_path))
    for step, row in enumerate(calm := DATA["calm"](0, 6000, 4000)):
        array[step % 2000] = row
    assert_same(array[:], calm[-2000:])
    assert sum(open_files(tmp_path)) < full / 4
    assert array.stats()["disk_bytes"] == pytest.approx(sum(open_files(tmp_path)), rel=0.1)


@pytest.mark.parametrize("in_files", [False, True])
def test_past_the_address_limit_it_is_a_memory_error(in_files, tmp_path):
    def refusal():
        options = {"storage_dir": tmp_path} if in_files else {}
        noise, arrays = drifting(0, 100, (40_000,), 1), []

        def fill():
            arrays.append(puffer_ext.zeros(100, 40_000, np.uint8, **options))
            arrays[-1][:] = noise

        fill()
        with (
            lowered("RLIMIT_AS", psutil.Process().memory_info().vms + 100_000_000),
            pytest.raises(MemoryError) as error,
        ):
            while len(arrays) < 100:
                fill()
        assert_same(arrays[0][:], noise)
        return str(error.value)

    assert "under this process's" in in_fork(refusal)


@pytest.mark.parametrize("spare", range(20, 25))  # so that each file in turn is the one too many
def test_past_the_limit_on_open_files_that_limit_is_named(spare, tmp_path):
    def refusal():
        with lowered("RLIMIT_NOFILE", max(map(int, os.listdir("/proc/self/fd"))) + spare):
            return episodes_until_refused(OSError, storage_dir=tmp_path)

    episode(storage_dir=tmp_path)
    assert "ulimit -n" in (message := in_fork(refusal)) and "Make room" not in message


def test_past_the_limit_on_mappings_that_limit_is_named(tmp_path, monkeypatch):
    """The system's limit may be millions, so another refuses, and the count is near a mock's."""

    def refusal():
        (tmp_path / "most").write_text(str(len(psutil.Process().memory_maps(grouped=False))))
        monkeypatch.setattr(limits, "_MOST_MAPPINGS", tmp_path / "most")
        array = puffer_ext.zeros(10**6, 1000, np.uint8, compression="none")
        with (
            lowered("RLIMIT_AS", psutil.Process().memory_info().vms + 100_000_000),
            pytest.raises(MemoryError) as error,
        ):
            array[-1] = 1
        return str(error.value)

    assert "vm.max_map_count" in (message := in_fork(refusal)) and "smaller" not in message
