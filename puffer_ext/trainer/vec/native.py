"""Native envs that do not write where PufferLib reads."""

import warnings
from functools import partial
from typing import Any

import numpy as np

from puffer_ext.trainer.upstream.library import pufferlib

Buffers = dict[str, np.ndarray]

_OUTPUTS = ("observations", "rewards", "terminals", "truncations", "masks")


def watch_outputs(env: Any) -> None:
    """PufferLib ignores the arrays that `step` returns, so warn if the env's own differ."""
    if "step" not in vars(env):
        env.step = partial(_watched_step, env)


def _watched_step(env: Any, actions: np.ndarray) -> Any:
    result = type(env).step(env, actions)
    foreign = {
        name: given
        for name, given in zip(_OUTPUTS[:4], result, strict=False)
        if given is not None and not np.may_share_memory(given, getattr(env, name))
    }
    stale = [name for name, given in foreign.items() if _differs(given, getattr(env, name))]
    if stale:
        warnings.warn(
            f"{type(env).__name__}.step returned {' and '.join(stale)} that are not in the env's "
            f"own arrays, which are all that PufferLib reads. Write `self.{stale[0]}[:] = ...`.",
            stacklevel=1,
        )
    # The user may have put a wrapper of their own there since.
    if (stale or not foreign) and getattr(env.step, "func", None) is _watched_step:
        del env.step
    return result


def _differs(given: Any, own: np.ndarray) -> bool:
    if np.size(given) != own.size:  # a placeholder
        return False
    cast = np.asarray(given).astype(own.dtype).reshape(own.shape)
    return not np.array_equal(cast, own, equal_nan=True)


class CopyingEnv(pufferlib.PufferEnv):  # type: ignore[name-defined]
    """A native env that was built without `buf`. C code may point at its arrays, so they stay."""

    def __init__(self, env: Any, buf: Buffers | None) -> None:
        self._env = env
        pufferlib.set_buffers(self, buf)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_env"), name)

    @property
    def done(self) -> bool:
        return self._env.done

    def reset(self, seed: int | None = None) -> Any:
        infos = (self._env.reset() if seed is None else self._env.reset(seed=seed))[1]
        return self._copy_outputs()[0], infos

    def step(self, actions: np.ndarray) -> Any:
        self._env.actions[:] = actions.reshape(self._env.actions.shape)
        infos = self._env.step(actions)[4]
        return *self._copy_outputs()[:4], infos

    def close(self) -> None:
        self._env.close()

    def _copy_outputs(self) -> list[np.ndarray]:
        for name in _OUTPUTS:
            getattr(self, name)[:] = getattr(self._env, name)
        return [getattr(self, name) for name in _OUTPUTS]
