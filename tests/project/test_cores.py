"""A container's CPU quota bounds the processes that are started unasked."""

import os

import psutil
import pytest

from puffer_ext import cores
from puffer_ext.engines import compiling
from puffer_ext.memory import limits
from puffer_ext.trainer.vec.sizes import worker_sizes

V1 = {"cpu,cpuacct/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/pod/job", {"pod/cpu.max": "350000 100000", "pod/job/cpu.max": "max 100000"}, 4),
        ("3:cpu,cpuacct:/docker/x", V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "200000\n"}, 2),
        ("3:cpu,cpuacct:/", V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, 64),
    ],
)
def test_helpers_and_workers_fit_the_quota(groups, files, expected, tmp_path, monkeypatch):
    for name, text in (files | {"own": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(cores, "_GROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(limits, "headroom", lambda: limits.Headroom(1 << 40, "here"))
    assert compiling.helper_count() == expected
    assert worker_sizes(64, "auto", "all", False)[0] == expected
    assert worker_sizes(64, 32, "all", False)[0] == 32
