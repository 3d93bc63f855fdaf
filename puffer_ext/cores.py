"""This process's cgroups, and how many processes can run without taking each other's time."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_OWN_GROUPS, _GROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def own_cgroups(controller: str) -> Iterator[tuple[Path, bool]]:
    """The folders of this process's cgroups and their parents, and whether each is of version 1.
    A container has only the root.
    """
    lines = []
    with suppress(OSError):
        lines = _OWN_GROUPS.read_text().splitlines()
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            # Controllers that are mounted together have a folder of all their names, or of each.
            for name in {controllers, controllers and controller}:
                for group in (own, *own.parents):
                    yield _GROUP_ROOT / name / group, bool(controllers)


def usable_cores() -> int:
    """The logical cores that this process may run on, or fewer under a container's quota."""
    counts = [
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    ]
    for folder, _ in own_cgroups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroups v2 and v1
            with suppress(OSError, ValueError):  # it is absent, or the quota is "max"
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                counts.append(math.ceil(int(quota) / int(period)))
    return min(count for count in counts if count > 0)  # v1 has -1 for no quota
