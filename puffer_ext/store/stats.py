"""What a store reports about its memory."""

from collections.abc import Iterable
from typing import TypedDict


class Stats(TypedDict):
    """The dict that `stats()` returns, on every buffer and array. It covers only the observations.

    Attributes:
        raw_bytes: What the filled rows take uncompressed.
        held_bytes: All that is held, with slack and indexes.
        peak_bytes: The most that has been held.
        ratio: `raw_bytes / held_bytes`. Rows that `fill_` has set count as filled, so it is huge
            until they are overwritten.
        host_bytes: The held bytes that are in RAM.
        device_bytes: Those on a GPU.
        disk_bytes: Those in `storage_dir`, or in a file that is opened in place.
        codec_seconds: The time spent writing and reading, without compiling.
    """

    raw_bytes: int
    held_bytes: int
    peak_bytes: int
    ratio: float
    host_bytes: int
    device_bytes: int
    disk_bytes: int
    codec_seconds: float


def make_stats(
    raw: int, host: int, peak: int, seconds: float, device: int = 0, disk: int = 0
) -> Stats:
    held = host + device + disk
    return Stats(
        raw_bytes=raw,
        held_bytes=held,
        peak_bytes=max(peak, held),
        ratio=raw / held if held else 1.0,
        host_bytes=host,
        device_bytes=device,
        disk_bytes=disk,
        codec_seconds=seconds,
    )


def sum_stats(parts: Iterable[Stats]) -> Stats:
    parts = list(parts)
    return make_stats(
        raw=sum(part["raw_bytes"] for part in parts),
        host=sum(part["host_bytes"] for part in parts),
        peak=sum(part["peak_bytes"] for part in parts),
        seconds=sum(part["codec_seconds"] for part in parts),
        device=sum(part["device_bytes"] for part in parts),
        disk=sum(part["disk_bytes"] for part in parts),
    )


def device_ratio(stats: Stats) -> float:
    """The saving in device memory alone, where `ratio` counts the host's copy too."""
    return stats["raw_bytes"] / max(1, stats["device_bytes"])


def for_logs(stats: Stats) -> dict[str, object]:
    return {**stats, **({"device_ratio": device_ratio(stats)} if stats["device_bytes"] else {})}
