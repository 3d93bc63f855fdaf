"""The pixel envs in the layouts and scalings that training code gives them, beside plain uint8."""

import copy
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean
from typing import Any

import numpy as np
import torch
from torch import Tensor

import puffer_ext
from benchmarks.kinds import Played, is_captured, missing_row
from benchmarks.measure import Row, Size, Tables, interleaved, resident_growth, seconds, speedup
from benchmarks.other_envs import PIXELS, SOURCES

_ENVS, _STEPS, _BATCH = 8, 128, 256
_MEAN, _STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
_BYTES, _WHOLE = "uint8", "float32, whole numbers"


def _normalised(frames: Tensor) -> Tensor:
    channels = torch.arange(frames.shape[-3]) % 3
    return (frames / 255 - _MEAN[channels, None, None]) / _STD[channels, None, None]


SCALINGS: dict[str, Callable[[Tensor], Tensor]] = {
    _BYTES: lambda x: x,
    _WHOLE: lambda x: x.float(),
    "float32 x/255": lambda x: x / 255,
    "float32 x/127.5 - 1": lambda x: x / 127.5 - 1,
    "float32, normalised by channel": _normalised,
    "the same, channel-last": lambda x: _normalised(x).movedim(-3, -1).contiguous(),
    "float64 x/255": lambda x: x.double() / 255,
    "float16 x/255": lambda x: (x / 255).half(),
    "bfloat16 x/255": lambda x: (x / 255).bfloat16(),
    "int64": lambda x: x.long(),
}


class Rollout:
    """(steps, envs, *image) data in one layout. `place` gives the index of a step and its value."""

    def __init__(self, data: Tensor, make: Any, place: Any = lambda step, batch: (step, batch)):
        self._make = partial(make, data.shape[2:], data.dtype)
        self.array = self._make()
        self._writes = [place(step, batch) for step, batch in enumerate(data)]
        self._row = self._writes[0][1].shape[1:]

    def anew(self) -> "Rollout":
        twin = copy.copy(self)
        twin.array = self._make()
        return twin

    def write(self) -> "Rollout":
        for index, value in self._writes:
            self.array[index] = value
        return self

    def read(self) -> None:
        for rows in torch.randperm(_STEPS * _ENVS).split(_BATCH):
            self.array.reshape(-1, *self._row)[rows]

    def require_exact(self) -> None:
        for index, value in self._writes:
            both = (own.clone().flatten().view(torch.uint8) for own in (self.array[index], value))
            if not torch.equal(*both):
                raise AssertionError("puffer-ext changed the observations")


_time_first = partial(puffer_ext.zeros, (_STEPS, _ENVS))
_env_first = partial(puffer_ext.zeros, (_ENVS, _STEPS), time_axis=1)
LAYOUTS: dict[str, tuple[Any, ...]] = {
    "time first": (_time_first,),
    "envs first": (_env_first, lambda step, x: ((slice(None), step), x)),
    "envs take turns": (
        lambda *kind: _time_first(*kind).flatten(0, 1),
        lambda step, x: (slice(step * _ENVS, (step + 1) * _ENVS), x),
    ),
    "envs in blocks": (
        lambda *kind: _env_first(*kind).flatten(0, 1),
        lambda step, x: (torch.arange(_ENVS) * _STEPS + step, x),
    ),
    "flat images": (
        lambda *kind: _time_first(*kind).flatten(2),
        lambda step, x: (step, x.flatten(1)),
    ),
}


def data_sets(size: Size) -> list[str]:
    return []  # `make bench-data` captures them


def _frames(name: str) -> Tensor:
    """Each env plays another stretch of the capture."""
    obs = torch.from_numpy(np.ascontiguousarray(Played.load(name).obs[: _STEPS * _ENVS]))
    return obs.view(_ENVS, _STEPS, *obs.shape[1:]).swapaxes(0, 1).contiguous()


def _compare(builders: dict[str, Callable[[], Rollout]], pace: str, rounds: int) -> dict[str, Row]:
    """Memory beside the first one's, and speed beside that of `pace`."""
    rollouts = {name: build().write() for name, build in builders.items()}
    held = {name: own.array.stats()["held_bytes"] for name, own in rollouts.items()}
    resident = {
        name: resident_growth(lambda own=own: own.anew().write()) for name, own in rollouts.items()
    }
    turns = {
        name: lambda own=own: (seconds(own.write), seconds(own.read))
        for name, own in rollouts.items()
    }
    times = {name: np.array(own).T for name, own in interleaved(turns, rounds).items()}
    for own in rollouts.values():
        own.require_exact()
    first = next(iter(builders))
    return {
        name: {
            "bytes held": held[name] / held[first],
            "resident": resident[name] / resident[first],
            "write": speedup(times[pace][0], times[name][0]),
            "read": speedup(times[pace][1], times[name][1]),
        }
        for name in builders
    }


def _means(by_env: list[dict[str, Row]]) -> list[Row]:
    return [
        {
            "form": name,
            **{key: geometric_mean(own[name][key] for own in by_env) for key in row},
            "most bytes held": max(own[name]["bytes held"] for own in by_env),
        }
        for name, row in by_env[0].items()
    ]


def _widened_rows(rounds: int) -> list[Row]:
    """Humanoid's states, rounded to a narrow type and then stored in a wider one."""
    states = torch.from_numpy(Played.load("humanoid").obs[: _STEPS * _ENVS])
    states = states.view(_ENVS, _STEPS, -1).swapaxes(0, 1).contiguous()
    rows = []
    for narrow, wide in (
        (states.bfloat16(), torch.float32),
        (states.half(), torch.float32),
        (states.float(), torch.float64),
        (states.to(torch.int16), torch.int64),
        (states, torch.float64),
    ):
        both = {"narrow": narrow, "wide": narrow.to(wide)}
        name = f"{narrow.dtype} as {wide}".replace("torch.", "")
        if narrow is states:  # beside the same bytes in a type that is never narrowed
            both["narrow"], name = states.view(torch.complex64), "float64 that does not narrow"
        builders = {name: partial(Rollout, data, _time_first) for name, data in both.items()}
        rows.append({"form": name, **_compare(builders, "narrow", rounds)["wide"]})
    return rows


def run(size: Size) -> Tables:
    names = [name for name, source in SOURCES.items() if source.group == PIXELS]
    if size.quick:
        return {}
    if missing := [name for name in (*names, "humanoid") if not is_captured(name)]:
        return {"Layouts and scalings": [missing_row(missing[0])]}
    layouts, scalings = [], []
    for frames in map(_frames, names):
        builders = {name: partial(Rollout, frames, *layout) for name, layout in LAYOUTS.items()}
        layouts.append(_compare(builders, "time first", size.rounds))
        builders = {
            name: partial(Rollout, scale(frames), _time_first) for name, scale in SCALINGS.items()
        }
        scalings.append(_compare(builders, _WHOLE, size.rounds))
    return {
        "Layouts, beside time first": _means(layouts),
        "Scalings: memory beside uint8, and speed beside whole numbers": _means(scalings),
        "Widened numbers, beside their narrow form": _widened_rows(size.rounds),
    }
