"""How much more memory this process may take before it is refused some, or killed."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from time import monotonic
from typing import NamedTuple

RESERVE = 64 << 20  # left free when growth is refused, so that sampling and saving still work

_WORTH_CHECKING = 1 << 24
_RECENT_SECONDS, _ROUTINE_SHARE = 5.0, 16
_OWN_GROUPS, _GROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_OWN_MAPPINGS, _MOST_MAPPINGS = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
_SPARE_MAPPINGS = 64  # moving a mapping takes a few, and some are freed as the error travels


class Headroom(NamedTuple):
    size: int
    where: str

    def __str__(self) -> str:
        return f"{size_text(max(self.size, 0))} is free {self.where}"


def headroom() -> Headroom:
    """The tightest of the limits. Swap counts, and so do cached files, which the system drops."""
    if not find_spec("psutil"):  # benchmarks/gpu runs without this package
        return Headroom(sys.maxsize, "as far as is known")
    import psutil

    swap = 0
    with suppress(OSError, RuntimeError):  # Windows, with its performance counters off
        swap = psutil.swap_memory().free
    return min(
        Headroom(psutil.virtual_memory().available + swap, "on this machine"),
        Headroom(min(_container_rooms(swap), default=sys.maxsize), "in this container"),
        Headroom(address_room(), "under this process's limit"),
    )


def address_room() -> int:
    """What `ulimit -d` and `-v` leave. They count memory when it is mapped, written or not."""
    rooms = [sys.maxsize]
    if sys.platform == "linux":
        import resource

        for limit, field in ((resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5)):
            if (most := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
                pages = int(Path("/proc/self/statm").read_text().split()[field])
                rooms.append(most - pages * resource.getpagesize())
    return min(rooms)


def _container_rooms(swap: int) -> Iterator[int]:
    """One for each cgroup that limits this process. Inside a container only the root may exist."""
    lines = []
    with suppress(OSError):
        lines = _OWN_GROUPS.read_text().splitlines()
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # it is not mounted, or its limit is "max"
                if controllers:
                    yield _room_v1(_GROUP_ROOT / "memory" / group, swap)
                else:
                    yield _room_v2(_GROUP_ROOT / group, swap)


def _room_v1(group: Path, swap: int) -> int:
    room = _left(group, "memory.limit_in_bytes", "memory.usage_in_bytes") + swap
    with suppress(OSError):
        room = min(room, _left(group, "memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes"))
    return room + _cached(group, "total_")


def _room_v2(group: Path, swap: int) -> int:
    room = _left(group, "memory.max", "memory.current")
    with suppress(OSError, ValueError):
        swap = min(swap, _left(group, "memory.swap.max", "memory.swap.current"))
    return room + swap + _cached(group, "")


def _left(group: Path, limit: str, usage: str) -> int:
    return int((group / limit).read_text()) - int((group / usage).read_text())


def _cached(group: Path, prefix: str) -> int:
    counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    return sum(int(counts.get(f"{prefix}{name}", 0)) for name in ("active_file", "inactive_file"))


class _LastAnswer:
    size, at = 0, 0.0


def require_memory(size: int, is_routine: bool = False) -> None:
    """Refuse what the system would grant now and kill the process for once it is written.

    Asking takes milliseconds. So a request that comes again and again, as for a batch, is granted
    unasked if it is a small share of the room that there was a moment ago.
    """
    if size < _WORTH_CHECKING:
        return
    is_recent = monotonic() < _LastAnswer.at + _RECENT_SECONDS
    if is_routine and is_recent and size < _LastAnswer.size // _ROUTINE_SHARE:
        return
    room = headroom()
    _LastAnswer.size, _LastAnswer.at = room.size, monotonic()
    if size > room.size:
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
    is_limited = address_room() < size + RESERVE
    return MemoryError(
        f"could not map {size_text(size)} more" + " under this process's ulimit" * is_limited
    )


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.95:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
