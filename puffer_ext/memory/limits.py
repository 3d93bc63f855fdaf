"""How much more memory this process may take before it is refused some, or killed."""

import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from time import monotonic
from typing import NamedTuple

import psutil

from puffer_ext.cores import own_cgroups
from puffer_ext.forking import unforked

if sys.platform == "linux":
    import resource

RESERVE = 64 << 20  # left free when growth is refused, so that sampling and saving still work

_WORTH_CHECKING = 1 << 24
_RECENT_SECONDS = 5.0
UNASKED_SHARE = 16  # of the free memory, which may be taken before the system is asked again
# Past `high` a process is not killed, but is slowed to a crawl.
_LIMITS_V2 = (
    ("max", "current", "memory"),
    ("high", "current", "memory"),
    ("swap.max", "swap.current", "swap"),
)
_LIMITS_V1 = (
    ("limit_in_bytes", "usage_in_bytes", "memory"),
    ("memsw.limit_in_bytes", "memsw.usage_in_bytes", "both"),
)
_OWN_MAPPINGS, _MOST_MAPPINGS = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
_SPARE_MAPPINGS = 64  # moving a mapping takes a few, and some are freed as the error travels


class Headroom(NamedTuple):
    size: int
    where: str

    def __str__(self) -> str:
        return f"{size_text(max(self.size, 0))} is free {self.where}"


def headroom() -> Headroom:
    """The tightest of the limits. Swap counts, and so do cached files, which the system drops."""
    swap = 0
    with suppress(OSError, RuntimeError, Warning):  # as on Windows, with its counters off
        swap = psutil.swap_memory().free if _knows_swap(psutil.swap_memory) else 0
    return min(
        Headroom(psutil.virtual_memory().available + swap, "on this machine"),
        Headroom(_container_room(swap), "in this container"),
        Headroom(address_room(), "under this process's limit"),
    )


@cache
def _knows_swap(ask: Callable[[], object]) -> bool:
    """Whether `swap_memory` works without the warning that some sandboxes give at every call."""
    with unforked, warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        ask()
    return not given


def address_room() -> int:
    """What `ulimit -d` and `-v` leave. They count memory when it is mapped, written or not."""
    rooms = [sys.maxsize]
    if sys.platform == "linux":
        for limit, field in ((resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5)):
            if (most := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
                pages = int(Path("/proc/self/statm").read_text().split()[field])
                rooms.append(most - pages * resource.getpagesize())
    return min(rooms)


def _container_room(swap: int) -> int:
    """Each of a process's cgroups may limit its memory, its swap, or under v1 their sum."""
    memory, both = sys.maxsize, sys.maxsize
    for group, is_v1 in own_cgroups("memory"):
        cached = partial(_cached, group, "total_" if is_v1 else "")
        for limit, usage, kind in _LIMITS_V1 if is_v1 else _LIMITS_V2:
            with suppress(OSError, ValueError):  # it is not mounted, or its limit is "max"
                left = _left(group, f"memory.{limit}", f"memory.{usage}")
                if kind == "swap":
                    swap = min(swap, max(0, left))
                elif kind == "both":
                    both = min(both, left + cached())
                else:
                    memory = min(memory, left + cached())
    return min(memory + swap, both)


def _left(group: Path, limit: str, usage: str) -> int:
    return int((group / limit).read_text()) - int((group / usage).read_text())


def _cached(group: Path, prefix: str) -> int:
    counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    return sum(int(counts.get(f"{prefix}{name}", 0)) for name in ("active_file", "inactive_file"))


class LastAnswer:
    """What the system last said was free, and when. Asking it takes milliseconds."""

    size, at = 0, 0.0

    @classmethod
    def renew(cls) -> Headroom:
        room = headroom()
        cls.size, cls.at = room.size, monotonic()
        return room

    @classmethod
    def age(cls) -> float:
        return monotonic() - cls.at


def require_memory(size: int, is_routine: bool = False) -> None:
    """Refuse what the system would grant now and kill the process for once it is written.

    A request that comes again and again, as for a batch, is granted without asking the system if it
    is a small share of the room that there was a moment ago.
    """
    if size < _WORTH_CHECKING:
        return
    if (
        is_routine
        and LastAnswer.age() < _RECENT_SECONDS
        and size < LastAnswer.size // UNASKED_SHARE
    ):
        return
    if size > (room := LastAnswer.renew()).size:
        raise MemoryError(f"needs {size_text(size)} more, and {room}")


class TooManyMappingsError(MemoryError):
    """Smaller arrays would not help."""


class TooManyFilesError(OSError):
    def __init__(self, code: int, *_: object) -> None:
        super().__init__(
            code,
            "Too many open files: each array in a storage_dir keeps a few. Raise the limit with "
            "`ulimit -n`, or keep the observations in fewer, larger arrays.",
        )


def refused_mapping(size: int) -> MemoryError:
    """Why the system would not map that many more bytes."""
    with suppress(OSError, ValueError), _OWN_MAPPINGS.open("rb") as mappings:
        most = int(_MOST_MAPPINGS.read_text())
        if sum(1 for _ in mappings) > most - _SPARE_MAPPINGS:
            return TooManyMappingsError(
                f"This process has used up its {most:,} memory mappings, and each compressed array "
                "takes a few. Keep the observations in fewer, larger arrays, or raise the limit "
                "with `sysctl vm.max_map_count`."
            )
    cause = " under this process's ulimit" if address_room() < size + RESERVE else ""
    return MemoryError(f"could not map {size_text(size)} more{cause}")


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.95:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
