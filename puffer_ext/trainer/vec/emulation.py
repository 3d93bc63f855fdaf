"""Bringing a Gymnasium, PettingZoo or Puffer env to the form that upstream's backends step."""

from typing import Any

import gymnasium
import numpy as np

from puffer_ext.errors import UsageError
from puffer_ext.trainer.upstream.library import import_quietly, pufferlib
from puffer_ext.trainer.upstream.overlay import Overlay
from puffer_ext.trainer.vec.first_results import CheckedOnce
from puffer_ext.trainer.vec.native import Buffers, CopyingEnv, ReturnedOutputs
from puffer_ext.trainer.vec.running_scores import EmulatedScores

_emulation, _spaces = pufferlib.emulation, pufferlib.spaces
_EMULATED = (_emulation.GymnasiumPufferEnv, _emulation.PettingZooPufferEnv)


def is_puffer_env(env: Any) -> bool:
    return isinstance(env, (pufferlib.PufferEnv, *_EMULATED))


def as_puffer_env(env: Any, buf: Buffers | None) -> Any:
    """Return `env`, emulated if it needs that, and writing its outputs into `buf`."""
    if isinstance(env, pufferlib.PufferEnv):
        is_direct = _writes_to(env, buf)
        if not type(env).__module__.startswith("pufferlib."):  # its own envs are left as they are
            ReturnedOutputs(env, buf if is_direct else None)
        return env if is_direct else CopyingEnv(env, buf)
    if isinstance(env, _emulation.PettingZooPufferEnv):
        _check_agents(env.env)
    elif not is_puffer_env(env):
        env = _emulate(env)
    if not _writes_to(env, buf):
        pufferlib.set_buffers(env, buf)
        rows = env.observations
        env.obs_struct = rows.view(env.obs_dtype) if env.is_obs_emulated else rows
    EmulatedScores(env)
    return env


def _writes_to(env: Any, buf: Buffers | None) -> bool:
    return buf is None or np.may_share_memory(env.observations, buf["observations"])


def _emulate(env: Any) -> Any:
    if isinstance(env, gymnasium.Env) and not isinstance(env, gymnasium.vector.VectorEnv):
        _check_actions(env.action_space)
        space = _as_boxes(env.observation_space)
        emulated = _GymnasiumEnv(Overlay(env, observation_space=space))
    elif hasattr(env, "possible_agents"):
        env = _parallel(env) if hasattr(env, "agent_iter") else env
        _check_agents(env)
        _check_actions(env.action_space(env.possible_agents[0]))
        space = _as_boxes(env.observation_space(env.possible_agents[0]))
        emulated = _PettingZooEnv(Overlay(env, observation_space=lambda agent: space))
    else:
        raise UsageError(
            f"The env factory returned {type(env).__name__}. It must return one Gymnasium env, "
            "PettingZoo parallel env or PufferEnv; vec.num_envs makes the copies."
        )
    emulated.env = env  # the stand-in space was only for laying out the rows
    return emulated


def _as_boxes(space: Any, scalar_shape: tuple[int, ...] = (1,)) -> Any:
    """Return `space` with Box leaves. Upstream sizes a row wrongly if all leaves are discrete."""
    if isinstance(space, _spaces.Box):
        is_bool_key = space.dtype == bool and not scalar_shape  # upstream cannot unpack those
        return gymnasium.spaces.Box(0, 1, space.shape, np.uint8) if is_bool_key else space
    if isinstance(space, _spaces.Dict):
        return gymnasium.spaces.Dict([(key, _as_boxes(part, ())) for key, part in space.items()])
    if isinstance(space, _spaces.Tuple):
        return gymnasium.spaces.Tuple([_as_boxes(part, ()) for part in space])
    if isinstance(space, _spaces.MultiBinary):
        return gymnasium.spaces.Box(0, 1, space.shape, np.int8)
    if isinstance(space, _spaces.Discrete + _spaces.MultiDiscrete):
        limits = np.iinfo(np.int32)
        return gymnasium.spaces.Box(limits.min, limits.max, space.shape or scalar_shape, np.int32)
    raise UsageError(f"Observations must be numbers of a fixed shape, not {space}.")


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


def _check_actions(actions: Any) -> None:
    leaves = _emulation.flatten_space(actions)
    is_flat = isinstance(actions, _spaces.Box + _spaces.MultiDiscrete) and len(actions.shape) == 1
    if not is_flat and not all(isinstance(leaf, _spaces.Discrete) for leaf in leaves):
        raise UsageError(
            f"PufferLib cannot sample actions from {actions}. Use Discrete, a one-dimensional "
            "MultiDiscrete or Box, or a Dict or Tuple of Discrete."
        )
    if any(np.any(getattr(leaf, "start", 0)) for leaf in leaves):
        raise UsageError(f"PufferLib numbers actions from 0, but {actions} starts elsewhere.")


class _ReportsEpisodes:
    """Adds each episode's return and length to its last info, so that a run has a score to show.

    With several agents, the return is their mean.
    """

    def reset(self: Any, seed: int | None = None) -> Any:
        self._return, self._length = 0.0, 0
        return super().reset(seed)  # type: ignore[misc]

    def step(self: Any, action: Any) -> Any:
        *outputs, info = super().step(action)  # type: ignore[misc]
        self._return += sum(self.rewards.tolist()) / len(self.rewards)
        self._length += 1
        if self.done:
            info = {"episode_return": self._return, "episode_length": self._length, **info}
        return *outputs, info


class _GymnasiumEnv(_ReportsEpisodes, CheckedOnce, _emulation.GymnasiumPufferEnv):  # type: ignore[name-defined]
    pass


class _PettingZooEnv(_ReportsEpisodes, CheckedOnce, _emulation.PettingZooPufferEnv):  # type: ignore[name-defined]
    pass
