"""Atari environments with the usual preprocessing. They need the `atari` extra."""

from importlib.util import find_spec
from typing import Any

from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecFrameStack,
    VecTransposeImage,
)

from puffer_ext.errors import UsageError

__all__ = ["make_env"]


def make_env(
    env_id: str,
    n_envs: int,
    vec_env_cls: type[DummyVecEnv] | type[SubprocVecEnv] = SubprocVecEnv,
    framestack: int = 4,
    seed: int | None = None,
    **env_kwargs: Any,
) -> VecEnv:
    """Make Atari games with the usual preprocessing.

    Args:
        env_id: The game's Gymnasium id.
        n_envs: The number of games.
        vec_env_cls: What runs them. A single game always runs in this process.
        framestack: The frames in an observation.
        seed: The first game's seed.
        **env_kwargs: Arguments of the game.

    Returns:
        Envs whose observations have the shape `(framestack, 84, 84)`.

    Raises:
        ModuleNotFoundError: The `atari` extra is not installed.
        UsageError: `n_envs` is below 1.
    """
    for module in ("ale_py", "cv2"):
        if find_spec(module) is None:
            raise ModuleNotFoundError(
                f"Atari needs {module}. Install puffer-ext with its `atari` extra.", name=module
            )
    if n_envs < 1:
        raise UsageError(f"n_envs={n_envs!r} must be 1 or more.")
    # With the prefix, each worker process imports ale_py, which registers the games there.
    qualified = env_id if ":" in env_id else f"ale_py:{env_id}"
    if n_envs > 1 and vec_env_cls is not DummyVecEnv:
        # A wrong name or argument is reported here. From a worker it would be a broken pipe.
        make_atari_env(qualified, env_kwargs=env_kwargs).close()
    games = make_atari_env(
        qualified,
        n_envs,
        seed,
        env_kwargs=env_kwargs,
        vec_env_cls=vec_env_cls if n_envs > 1 else DummyVecEnv,
    )
    return VecTransposeImage(VecFrameStack(games, framestack) if framestack > 1 else games)
