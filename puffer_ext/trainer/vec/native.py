"""Native envs that do not write where PufferLib reads."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from puffer_ext.trainer.upstream.library import pufferlib
from puffer_ext.trainer.vec.running_scores import NativeScores

Buffers = dict[str, np.ndarray]

_OUTPUTS = ("observations", "rewards", "terminals", "truncations", "masks")


class ReturnedOutputs:
    """Puts what `step` and `reset` return in the arrays that PufferLib reads, which ignores it.

    The env may keep its state in those arrays, so what they held is put back before its next call.
    """

    def __init__(self, env: Any, buf: Buffers | None) -> None:
        self._env, self._buf = env, buf
        self._displaced: list[tuple[np.ndarray, np.ndarray]] = []
        self._scores = NativeScores()
        self._is_inside = False
        env.reset = partial(self._outermost, self._after_reset, env.reset)
        env.step = partial(self._outermost, self._after_step, env.step)

    def _outermost(self, after: Any, own: Any, *args: Any, **kwargs: Any) -> Any:
        """Stay out of the way when the env calls itself, as `step` may call `reset`."""
        if self._is_inside:
            return own(*args, **kwargs)
        while self._displaced:
            target, held = self._displaced.pop()
            target[...] = held
        self._is_inside = True
        try:
            return after(own(*args, **kwargs))
        finally:
            self._is_inside = False

    def _after_reset(self, result: Any) -> Any:
        observations, infos = result
        self._deliver([observations])
        return observations, self._scores.at_reset(infos)

    def _after_step(self, result: Any) -> Any:
        *returned, infos = result
        read = self._deliver(returned)
        ended = np.logical_or(read["terminals"], read["truncations"])
        return *returned, self._scores.at_step(infos, ended)

    def _deliver(self, returned: Sequence[Any]) -> Buffers:
        read = self._buf or {name: getattr(self._env, name) for name in _OUTPUTS}
        for name, given in zip_longest(_OUTPUTS, returned):
            target = read[name]
            is_array = not isinstance(given, Mapping | None)
            if not (is_array and np.asarray(given).size == np.size(target)):
                given = getattr(self._env, name)  # a placeholder; the env may have rebound its own
            if given is not target:
                self._displaced.append((target, target.copy()))
                target[...] = np.asarray(given).reshape(target.shape)
        return read


class CopyingEnv(pufferlib.PufferEnv):  # type: ignore[name-defined]
    """A native env that was built without `buf`. C code may point at its arrays, so they stay."""

    def __init__(self, env: Any, buf: Buffers | None) -> None:
        self._env = env
        pufferlib.set_buffers(self, buf)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_env"), name)

    @property
    def unwrapped(self) -> Any:
        return self._env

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
