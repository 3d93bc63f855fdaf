"""What a store reports about its memory."""

from collections.abc import Iterable
from typing import TypedDict


class Stats(TypedDict):
    raw_bytes: int  # what dense storage takes for the same observations
    held_bytes: int  # pages with their slack, indexes and reference rows, on host, device and disk
    peak_bytes: int
    ratio: float  # raw_bytes / held_bytes
    host_bytes: int
    device_bytes: int
    disk_bytes: int  # in the files under storage_dir
    codec_seconds: float  # spent in writes and reads so far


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
