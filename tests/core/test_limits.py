"""The memory that is left, from the files that Linux keeps for containers."""

import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from puffer_ext import cores
from puffer_ext.memory import limits, mappings
from puffer_ext.memory.region import SparseRegion

V1 = {
    "memory.limit_in_bytes": 1000,
    "memory.usage_in_bytes": 900,
    "memory.stat": "cache 70\ninactive_file 1\ntotal_inactive_file 40\ntotal_active_file 10",
}
V2 = {"memory.max": 1000, "memory.current": 900, "memory.stat": "inactive_file 40\nactive_file 10"}
NO_SWAP_V1 = {"memory.memsw.limit_in_bytes": 1000, "memory.memsw.usage_in_bytes": 900}
NO_SWAP_V2 = {"memory.swap.max": 0, "memory.swap.current": 0}


@pytest.mark.parametrize(
    ("own", "groups", "expected"),
    [
        ("0::/", {"": V2 | NO_SWAP_V2}, 150),
        ("0::/", {"": V2 | NO_SWAP_V2 | {"memory.swap.max": "max"}}, 157),
        ("0::/job/step", {"job": V2 | NO_SWAP_V2, "job/step": V2 | {"memory.max": "max"}}, 150),
        ("5:cpu:/a\n4:memory:/docker/1f\n0::/", {"memory": V1 | NO_SWAP_V1}, 150),
        ("4:cpu,memory:/job", {"memory/job": V1}, 157),
        ("0::/", {"": V2 | {"memory.max": "max"}}, 5007),
        ("0::/gone", {}, 5007),
        ("0::/job/step", {"job": V2, "job/step": V2 | NO_SWAP_V2 | {"memory.max": "max"}}, 150),
        ("0::/job/step", {"job": NO_SWAP_V2, "job/step": V2}, 150),
        ("0::/", {"": V2 | NO_SWAP_V2 | {"memory.max": "max", "memory.high": 950}}, 100),
    ],
)
def test_the_tightest_limit_counts_with_its_cache_and_swap(
    own, groups, expected, tmp_path, monkeypatch
):
    (tmp_path / "own").write_text(own)
    for group, files in groups.items():
        (tmp_path / group).mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            (tmp_path / group / name).write_text(f"{value}\n")
    monkeypatch.setattr(cores, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(cores, "_GROUP_ROOT", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5000))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=7))
    assert limits.headroom() == (
        expected,
        "on this machine" if expected > 999 else "in this container",
    )


def test_swap_that_cannot_be_counted_is_left_out(monkeypatch):
    def counters_are_off():
        raise RuntimeError("PdhAddEnglishCounterW failed")

    monkeypatch.setattr(psutil, "swap_memory", counters_are_off)
    assert 0 < limits.headroom().size <= psutil.virtual_memory().total


@pytest.mark.parametrize("action", ["error", "always"])
def test_a_warning_about_swap_has_no_effect(action, monkeypatch):
    def in_a_sandbox():
        warnings.warn("'sin' and 'sout' couldn't be determined", RuntimeWarning, stacklevel=1)
        return SimpleNamespace(free=0)

    monkeypatch.setattr(psutil, "swap_memory", in_a_sandbox)
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter(action)
        assert limits.headroom().size > 0 < limits.headroom().size
    assert not given


@pytest.mark.linux
def test_memory_that_can_be_given_back_takes_no_huge_pages():
    region = SparseRegion(np.uint8)
    region.reserve(1 << 24)
    smaps = Path("/proc/self/smaps").read_text()
    flags = smaps[smaps.index(f"{region.array.ctypes.data:x}-") :].split("VmFlags:")[1]
    has_huge_pages = Path("/sys/kernel/mm/transparent_hugepage").exists()
    assert ("nh" in flags.splitlines()[0].split()) == has_huge_pages


def test_where_growing_copies_it_is_counted_and_leaves_zeros_out(monkeypatch):
    asked = []
    monkeypatch.setattr(mappings, "_resized", lambda *_: False)
    monkeypatch.setattr(limits, "require_memory", asked.append)
    region = SparseRegion(np.uint8)
    region.put_rows(range(1 << 26, (1 << 26) + (1 << 20)), 7)
    region.reserve(1 << 28)
    assert asked[-1] == 1 << 20 and region.array[: 1 << 27].sum() == 7 << 20
