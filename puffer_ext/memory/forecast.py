"""Projecting the size of a store that is filling, to warn hours before it would not fit."""

import shutil
from pathlib import Path
from typing import ClassVar, NamedTuple
from weakref import WeakValueDictionary

from puffer_ext.errors import warn_caller
from puffer_ext.memory import limits
from puffer_ext.memory.limits import size_text

_DISK_CURES = "Make room there, or use a smaller buffer_size or another storage_dir."
_LEAST_ROWS, _LEAST_STEPS = 1000, 32  # between two measurements
_MEASUREMENTS_A_LAP = 16
_WORTH_ASKING = 1 << 24


class Size(NamedTuple):
    steps: int
    host: int
    disk: int


class Forecast:
    """All live forecasts are added up, since their stores share the RAM."""

    _all: ClassVar[WeakValueDictionary[int, "Forecast"]] = WeakValueDictionary()

    def __init__(self, steps: int, envs: int, folder: Path | None, cures: str) -> None:
        self.steps, self._envs, self._folder, self._cures = steps, envs, folder, cures
        self._now = self._full = self._measured = Size(0, 0, 0)
        self._has_new_projection = self.has_warned = False
        Forecast._all[id(self)] = self

    def update(self, now: Size) -> None:
        """A projection is judged one call later, by when the other keys have theirs too."""
        self._now, before = now, self._measured
        if self._has_new_projection and not self.has_warned:
            self._has_new_projection = False
            self._judge()
        least = max(_LEAST_ROWS // self._envs, _LEAST_STEPS)
        if now.steps - before.steps >= max(
            least, min(before.steps, self.steps // _MEASUREMENTS_A_LAP)
        ):
            self._measured = now
            if before.steps:  # the first rows also pay for what does not grow
                intervals_left = (self.steps - now.steps) / (now.steps - before.steps)
                host, disk = (
                    max(0, new - old) for new, old in zip(now[1:], before[1:], strict=True)
                )
                self._full = Size(
                    self.steps,
                    now.host + int(host * intervals_left),
                    now.disk + int(disk * intervals_left),
                )
                self._has_new_projection = True

    def _judge(self) -> None:
        alive = (ref() for ref in Forecast._all.valuerefs())  # a copy, as threads may add to it
        filling = [other for other in alive if other and other._now.steps < other._full.steps]
        sizes = [(other._now.host, other._full.host) for other in filling]
        needed = _to_come(sizes)
        if needed > _WORTH_ASKING and needed + limits.RESERVE > (room := limits.headroom()).size:
            self._warn(filling, sizes, "of memory", str(room), self._cures)
            return
        filling = [other for other in filling if other._folder == self._folder]
        sizes = [(other._now.disk, other._full.disk) for other in filling]
        folder = self._folder
        if (
            folder
            and folder.is_dir()
            and _to_come(sizes) > (free := shutil.disk_usage(folder).free)
        ):
            self._warn(
                filling, sizes, f"in {folder}", f"{size_text(free)} is free there", _DISK_CURES
            )

    def _warn(
        self,
        filling: list["Forecast"],
        sizes: list[tuple[int, int]],
        where: str,
        room: str,
        cures: str,
    ) -> None:
        for other in filling:
            other.has_warned = True
        held = sum(now for now, _ in sizes)
        warn_caller(
            f"At their present rate, the compressed observations will take "
            f"{size_text(held + _to_come(sizes))} {where} by step {self.steps * self._envs:,}. "
            f"They take {size_text(held)} after {self._now.steps * self._envs:,} steps, and only "
            f"{room}. {cures}"
        )


def _to_come(sizes: list[tuple[int, int]]) -> int:
    return sum(max(0, full - now) for now, full in sizes)
