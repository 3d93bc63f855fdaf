"""Bringing a Gymnasium, PettingZoo or Puffer env to the form that upstream's backends step."""

from typing import Any

import gymnasium
import numpy as np

from puffer_ext.errors import UsageError
from puffer_ext.trainer.upstream import import_quietly, pufferlib

Buffers = dict[str, np.ndarray]

_emulation, _spaces = pufferlib.emulation, pufferlib.spaces
_EMULATED = (_emulation.GymnasiumPufferEnv, _emulation.PettingZooPufferEnv)
_OUTPUTS = ("observations", "rewards", "terminals", "truncations", "masks")


def is_puffer_env(env: Any) -> bool:
    return isinstance(env, (pufferlib.PufferEnv, *_EMULATED))


def as_puffer_env(env: Any, buf: Buffers | None) -> Any:
    """Return `env`, emulated if it needs that, and writing its outputs into `buf`."""
    if isinstance(env, pufferlib.PufferEnv):
        return env if _writes_to(env, buf) else _CopyingEnv(env, buf)
    if isinstance(env, _emulation.PettingZooPufferEnv):
        _check_agents(env.env)
    elif not is_puffer_env(env):
        env = _emulate(env)
    _fix_observation_space(env)
    if not _writes_to(env, buf):
        _use_buffers(env, buf)
    return env


def _writes_to(env: Any, buf: Buffers | None) -> bool:
    return buf is None or np.may_share_memory(env.observations, buf["observations"])


def _use_buffers(env: Any, buf: Buffers | None) -> None:
    pufferlib.set_buffers(env, buf)
    observations = env.observations
    env.obs_struct = observations.view(env.obs_dtype) if env.is_obs_emulated else observations


def _fix_observation_space(env: Any) -> None:
    """Upstream writes Discrete observations as int32, but sizes and types their row as int64."""
    layout, space = env.obs_dtype, env.single_observation_space
    if env.is_obs_emulated and space.dtype == np.int64 and _leaf_dtypes(layout) != {space.dtype}:
        dtype = np.int32 if len(_leaf_dtypes(layout)) == 1 else np.uint8
        limits, length = np.iinfo(dtype), layout.itemsize // np.dtype(dtype).itemsize
        space = gymnasium.spaces.Box(limits.min, limits.max, (length,), dtype)
        env.single_observation_space = space
        if isinstance(env, _emulation.GymnasiumPufferEnv):
            env.observation_space = space
        env.emulated["observation_dtype"] = space.dtype
    if env.is_obs_emulated and layout.names is None:
        env.obs_dtype = layout.base  # NumPy cannot view a row as a bare sub-array
    if env.observations.shape[1:] != space.shape or env.observations.dtype != space.dtype:
        _use_buffers(env, None)


def _leaf_dtypes(layout: np.dtype) -> set[np.dtype]:
    if layout.names is None:
        return {layout.base}
    return {leaf for name in layout.names for leaf in _leaf_dtypes(layout[name])}


def _emulate(env: Any) -> Any:
    if hasattr(env, "possible_agents"):
        if hasattr(env, "agent_iter"):
            env = _parallel(env)
        _check_agents(env)
        agent = env.possible_agents[0]
        _check_spaces(env.observation_space(agent), env.action_space(agent))
        return _PettingZooEnv(env)
    if isinstance(env, gymnasium.vector.VectorEnv) or not isinstance(env, gymnasium.Env):
        raise UsageError(
            f"The env factory returned {type(env).__name__}. It must return one Gymnasium env, "
            "PettingZoo parallel env or PufferEnv; vec.num_envs makes the copies."
        )
    _check_spaces(env.observation_space, env.action_space)
    return _GymnasiumEnv(env)


def _parallel(env: Any) -> Any:
    if not getattr(env, "metadata", {}).get("is_parallelizable"):
        raise UsageError(
            f"{env} is a turn-based PettingZoo env, and PufferLib steps all agents at once. "
            "Return a ParallelEnv; pettingzoo.utils.turn_based_aec_to_parallel makes one."
        )
    return import_quietly("pettingzoo.utils").aec_to_parallel(env)


def _check_agents(env: Any) -> None:
    first, *others = env.possible_agents
    for kind in ("observation", "action"):
        space_of = getattr(env, f"{kind}_space")
        if odd := [agent for agent in others if space_of(agent) != space_of(first)]:
            raise UsageError(
                f"All agents share one policy, so they need the same {kind} space, but {first!r} "
                f"has {space_of(first)} and {odd[0]!r} has {space_of(odd[0])} (differing: "
                f"{', '.join(map(str, odd))}). Pad the spaces to match, as SuperSuit's wrappers do."
            )


def _check_spaces(observations: Any, actions: Any) -> None:
    fixed_size = (*_spaces.Box, *_spaces.Discrete, *_spaces.MultiDiscrete, *_spaces.MultiBinary)
    for leaf in _emulation.flatten_space(observations):
        if not isinstance(leaf, fixed_size):
            raise UsageError(f"Observations must be numbers of a fixed shape, not {leaf}.")
    leaves = _emulation.flatten_space(actions)
    is_flat = isinstance(actions, _spaces.Box + _spaces.MultiDiscrete) and len(actions.shape) == 1
    if not is_flat and not all(isinstance(leaf, _spaces.Discrete) for leaf in leaves):
        raise UsageError(
            f"PufferLib cannot sample actions from {actions}. Use Discrete, a one-dimensional "
            "MultiDiscrete or Box, or a Dict or Tuple of Discrete."
        )
    if any(np.any(getattr(leaf, "start", 0)) for leaf in leaves):
        raise UsageError(f"PufferLib numbers actions from 0, but {actions} starts elsewhere.")


class _GymnasiumEnv(_emulation.GymnasiumPufferEnv):  # type: ignore[name-defined]
    """Adds each episode's return and length to its last info, so that a run has a score to show."""

    def reset(self, seed: int | None = None) -> Any:
        self._return, self._length = 0.0, 0
        return super().reset(seed)

    def step(self, action: Any) -> Any:
        *outputs, info = super().step(action)
        self._return += float(self.rewards[0])
        self._length += 1
        if self.done:
            info = {"episode_return": self._return, "episode_length": self._length, **info}
        return *outputs, info


class _PettingZooEnv(_emulation.PettingZooPufferEnv):  # type: ignore[name-defined]
    """The same for PettingZoo, where an episode's return is the mean over its agents."""

    def reset(self, seed: int | None = None) -> Any:
        self._return, self._length = 0.0, 0
        return super().reset(seed)

    def step(self, actions: Any) -> Any:
        *outputs, infos = super().step(actions)
        self._return += float(self.rewards.mean())
        self._length += 1
        if self.done:
            infos = {"episode_return": self._return, "episode_length": self._length, **infos}
        return *outputs, infos


class _CopyingEnv(pufferlib.PufferEnv):  # type: ignore[name-defined]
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
