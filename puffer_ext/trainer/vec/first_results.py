"""Saying why an env's first results will not do: Gym's older interface, or a wrong observation."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from puffer_ext.errors import UsageError
from puffer_ext.trainer.upstream.library import pufferlib
from puffer_ext.trainer.upstream.overlay import Overlay

_RESULTS = {
    "reset": ("observation", "info"),
    "step": ("observation", "reward", "terminated", "truncated", "info"),
}


@contextmanager
def _explaining(emulated: Any, method: str) -> Iterator[None]:
    env, names, observations = emulated.env, _RESULTS[method], []
    advice = f"The env's {method} must return ({', '.join(names)}), as in Gymnasium"

    def checked(*args: Any, **kwargs: Any) -> Any:
        try:
            result = getattr(env, method)(*args, **kwargs)
        except ValueError as error:
            if "(expected 5, got 4)" in str(error):  # one of its wrappers met that first
                raise UsageError(f"{advice}, but it gave 4 values.") from error
            raise
        if not isinstance(result, tuple | list) or len(result) != len(names):
            gave = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
            raise UsageError(f"{advice}, but it gave {gave}.")
        observations.append(result[0])
        return result

    emulated.env = Overlay(env, **{method: checked})
    try:
        yield
    except pufferlib.APIUsageError as error:  # which prints every number, and no reason
        if observations and (misfit := next(_misfits(observations[0], _space_of(env)), None)):
            raise UsageError(
                f"The env's {misfit}. Change the env or its space to match."
            ) from error
        raise
    finally:
        emulated.env = env


def _space_of(env: Any) -> Any:
    if hasattr(env, "possible_agents"):
        return {agent: env.observation_space(agent) for agent in env.agents}
    return env.observation_space


def _misfits(value: Any, space: Any, name: str = "observation") -> Iterator[str]:
    parts = getattr(space, "spaces", space)
    if isinstance(parts, Mapping):
        if not isinstance(value, Mapping) or value.keys() != parts.keys():
            given = list(value) if isinstance(value, Mapping) else type(value).__name__
            yield f"{name} is {given}, but its space has the keys {list(parts)}"
        else:
            for key, part in parts.items():
                yield from _misfits(value[key], part, f"{name}[{key!r}]")
    elif isinstance(parts, tuple):
        for place, (item, part) in enumerate(zip(value, parts, strict=False)):
            yield from _misfits(item, part, f"{name}[{place}]")
    elif not space.contains(value):
        array = np.asarray(value)
        if not np.can_cast(array.dtype, space.dtype):
            yield f"{name} is {array.dtype}, but its space says {space.dtype}"
        elif array.shape != space.shape:
            yield f"{name} has the shape {array.shape}, but its space says {space.shape}"
        else:
            yield f"{name} has values from {array.min()} to {array.max()}, outside {space!s:.200}"


class CheckedOnce:
    """Checks the form of what the env's first `step` and first `reset` return."""

    _has_reset = _has_stepped = False

    def reset(self, seed: int | None = None) -> Any:
        if self._has_reset:
            return super().reset(seed)  # type: ignore[misc]
        self._has_reset = True
        with _explaining(self, "reset"):
            return super().reset(seed)  # type: ignore[misc]

    def step(self, action: Any) -> Any:
        if self._has_stepped:
            return super().step(action)  # type: ignore[misc]
        self._has_stepped = True
        with _explaining(self, "step"):
            return super().step(action)  # type: ignore[misc]
