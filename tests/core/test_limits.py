"""The memory that is left, from the files that Linux keeps for containers."""

from types import SimpleNamespace

import psutil
import pytest

from puffer_ext.memory import limits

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
    monkeypatch.setattr(limits, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(limits, "_GROUP_ROOT", tmp_path)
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
