"""Refusing an env that was written for Gym's older interface, with that as the reason."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from puffer_ext.errors import UsageError
from puffer_ext.trainer.upstream.overlay import Overlay

_RESULTS = {
    "reset": ("observation", "info"),
    "step": ("observation", "reward", "terminated", "truncated", "info"),
}


@contextmanager
def _explaining_old_api(emulated: Any, method: str) -> Iterator[None]:
    """Name the cause where an env's `reset` or `step` answers as Gym's did before version 0.26."""
    env, names = emulated.env, _RESULTS[method]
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
        return result

    emulated.env = Overlay(env, **{method: checked})
    try:
        yield
    finally:
        emulated.env = env


class CheckedOnce:
    """Checks the form of what the env's first `step` and first `reset` return."""

    _has_reset = _has_stepped = False

    def reset(self, seed: int | None = None) -> Any:
        if self._has_reset:
            return super().reset(seed)  # type: ignore[misc]
        self._has_reset = True
        with _explaining_old_api(self, "reset"):
            return super().reset(seed)  # type: ignore[misc]

    def step(self, action: Any) -> Any:
        if self._has_stepped:
            return super().step(action)  # type: ignore[misc]
        self._has_stepped = True
        with _explaining_old_api(self, "step"):
            return super().step(action)  # type: ignore[misc]
