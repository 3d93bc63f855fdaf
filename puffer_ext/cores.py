"""How many processes can run at once without taking each other's time."""

import math
import os
from contextlib import suppress
from pathlib import Path

_OWN_GROUPS, _GROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """The logical cores that this process may run on, or fewer under a container's quota."""
    counts = [
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    ]
    folders = []
    with suppress(OSError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            folders += [_GROUP_ROOT / controllers / group for group in (own, *own.parents)]
    for folder in folders:
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroups v2 and v1
            with suppress(OSError, ValueError):  # it is absent, or the quota is "max"
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                counts.append(math.ceil(int(quota) / int(period)))
    return min(count for count in counts if count > 0)  # v1 has -1 for no quota
