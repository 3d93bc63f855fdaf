"""Play a model for some episodes, and keep its transitions in replay buffers."""

from collections.abc import Iterable
from time import perf_counter
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import (
    VecEnv,
    VecMonitor,
    is_vecenv_wrapped,
    unwrap_vec_normalize,
)

from puffer_ext.errors import UsageError
from puffer_ext.files.progress import progress
from sb3_bridge.observations import from_parts, parts_of

__all__ = ["eval_model"]

Buffers = ReplayBuffer | Iterable[ReplayBuffer] | None


def eval_model(
    n_eps: int,
    eval_env: VecEnv,
    eval_model: BaseAlgorithm,
    close_env: bool = True,
    buffer: Buffers = None,
) -> tuple[list[float], list[float]]:
    """Play a model's most likely actions, and keep the transitions.

    Args:
        n_eps: The least number of episodes.
        eval_env: The envs to play in.
        eval_model: The model.
        close_env: Whether to close the envs at the end.
        buffer: A replay buffer to add to, or a list of them. One with fewer envs than `eval_env`
            takes each step in several parts.

    Returns:
        The episodes' returns, and each buffer's seconds in `add`.

    Raises:
        UsageError: A buffer's number of envs does not divide that of `eval_env`.
    """
    buffers = listed(buffer)
    for each in buffers:
        if eval_env.num_envs % each.n_envs:
            raise UsageError(
                f"A buffer has {each.n_envs} env(s), and the env has {eval_env.num_envs}. "
                f"Give the env a multiple of {each.n_envs}."
            )
    if buffers and buffers[0].observation_space != eval_env.observation_space:
        eval_env = eval_model._wrap_env(eval_env)  # images go channel-first, as for its own replay
    # Only a monitor can tell the end of a game from a lost life, and knows the unclipped score.
    monitored = is_vecenv_wrapped(eval_env, VecMonitor) or eval_env.env_is_wrapped(Monitor)[0]
    returns: list[float] = []
    seconds, running = [0.0] * len(buffers), np.zeros(eval_env.num_envs)
    obs: Any = eval_env.reset()
    before = _as_stored(eval_env, obs)
    with progress("Evaluating", n_eps, " episodes") as bar:
        while len(returns) < n_eps:
            action, _ = eval_model.predict(obs, deterministic=True)
            obs, reward, done, infos = eval_env.step(action)
            if normalizer := unwrap_vec_normalize(eval_env):
                reward = normalizer.get_original_reward()
            running += reward
            scores = [info["episode"]["r"] for info in infos if "episode" in info]
            ended = scores if monitored else running[done]
            returns += map(float, ended)
            bar.update(len(ended))
            running[done] = 0
            if buffers:
                after = _as_stored(eval_env, obs)
                final = _with_final_observations(eval_env, after, infos)
                step = before, final, _scaled(eval_model, action), reward, done, infos
                seconds = [took + _add(b, step) for took, b in zip(seconds, buffers, strict=True)]
                before = after
    if close_env:
        eval_env.close()
    return returns, seconds


def listed(buffer: Buffers) -> list[Any]:
    return [] if buffer is None else list(buffer) if isinstance(buffer, Iterable) else [buffer]


def _as_stored(env: VecEnv, obs: Any) -> Any:
    """A replay holds observations as they were before VecNormalize, in arrays of its own."""
    normalizer = unwrap_vec_normalize(env)
    return _copied(normalizer.get_original_obs() if normalizer else obs)


def _copied(obs: Any) -> Any:
    return from_parts({key: part.copy("K") for key, part in parts_of(obs).items()})


def _with_final_observations(env: VecEnv, obs: Any, infos: list[dict[str, Any]]) -> Any:
    obs, normalizer = _copied(obs), unwrap_vec_normalize(env)
    for number, info in enumerate(infos):
        if (final := info.get("terminal_observation")) is not None:
            for key, part in parts_of(
                normalizer.unnormalize_obs(final) if normalizer else final
            ).items():
                parts_of(obs)[key][number] = part
    return obs


def _scaled(model: BaseAlgorithm, action: np.ndarray) -> np.ndarray:
    """Off-policy algorithms learn from continuous actions between -1 and 1."""
    is_continuous = isinstance(model.action_space, spaces.Box)
    return model.policy.scale_action(action) if is_continuous else action


def _add(buffer: Any, step: tuple[Any, ...]) -> float:
    began = perf_counter()
    for start in range(0, len(step[-1]), buffer.n_envs):
        envs = slice(start, start + buffer.n_envs)
        buffer.add(
            *(from_parts({k: v[envs] for k, v in parts_of(field).items()}) for field in step)
        )
    return perf_counter() - began
