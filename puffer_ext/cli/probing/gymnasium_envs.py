"""Observations of a Gymnasium env under a random policy, as SB3 would see them."""

import importlib
import inspect
import sys
from collections.abc import Callable
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from time import monotonic
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack, VecTransposeImage

from puffer_ext.cli.probing.samples import MOST_BYTES, MOST_SECONDS, Replay
from puffer_ext.errors import UsageError
from sb3_bridge.training_utils import atari

_STEPS = 4096
_LEAST_STEPS = 8
_STORABLE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def registered() -> dict[str, str]:
    """Every Gymnasium id by its spellings: in full, and without a version for the newest."""
    if find_spec("ale_py"):
        importlib.import_module("ale_py")
    specs = sorted(gymnasium.registry.values(), key=lambda spec: spec.version or 0)
    newest = {spec.id.removesuffix(f"-v{spec.version}"): spec.id for spec in specs}
    return newest | {spec.id: spec.id for spec in specs}


def import_named(module_name: str, name: str) -> str:
    """The id for `module:Name`: one made for the module's class or factory, or else that name."""
    sys.path.append(str(Path.cwd()))
    try:
        module = importlib.import_module(module_name)
    except (ImportError, ValueError, TypeError) as error:
        raise UsageError(f"Cannot import {module_name!r}: {error}") from error
    if not callable(factory := getattr(module, name, None)):
        return name
    own_id = f"{module_name.replace('.', '-')}/{name}"  # a class may be called Taxi, as an id is
    gymnasium.register(
        own_id, partial(_gymnasium_env, factory, module_name, name), order_enforce=False
    )
    return own_id


def _gymnasium_env(factory: Callable[[], Any], module_name: str, name: str) -> gymnasium.Env:
    try:
        inspect.signature(factory).bind()
    except TypeError as error:
        raise UsageError(f"Cannot call {name}(): {error}. Name a function that makes it.") from None
    env = factory()
    if not isinstance(env, gymnasium.Env):
        raise UsageError(
            f"{name}() gave a {type(env).__name__}, not a Gymnasium env. Probe a PettingZoo or "
            f"Puffer env with `puffer-ext probe LABEL --env-factory {module_name}:{name}`."
        )
    return env


def capture(env_id: str, frame_stack: int | None, replay_size: int) -> Replay:
    try:
        with closing(_make(env_id, frame_stack)) as env:
            transitions = _play(env)
    except (gymnasium.error.Error, ImportError) as error:
        raise UsageError(f"Cannot run {env_id!r}: {error}") from error
    before, after = (map(np.stack, zip(*side, strict=True)) for side in transitions)
    return Replay(list(zip(before, after, strict=True)), replay_size)


def _make(env_id: str, frame_stack: int | None) -> VecEnv:
    spec = gymnasium.spec(env_id)
    if "AtariEnv" in str(spec.entry_point) and spec.kwargs.get("obs_type", "rgb") == "rgb":
        # SB3's wrappers skip frames, so the game itself must not.
        return atari.make_env(env_id, 1, framestack=frame_stack or 4, seed=0, frameskip=1)

    single = gymnasium.make(env_id, disable_env_checker=True)
    parts = _parts(getattr(single.observation_space, "spaces", single.observation_space))
    stacked = frame_stack is not None and frame_stack > 1
    is_tuple = isinstance(single.observation_space, spaces.Tuple)
    if not all(isinstance(part, _STORABLE) for part in parts):
        problem = "Only arrays and numbers, or one Dict or Tuple of them, can be stored."
    elif stacked and (is_tuple or not all(isinstance(part, spaces.Box) for part in parts)):
        problem = "Only Box observations can be stacked, so leave out --frame-stack."
    else:
        env: VecEnv = DummyVecEnv([lambda: single])
        env.seed(0)
        images = [part for part in parts if is_image_space(part)]
        if images and not is_tuple and not any(map(is_image_space_channels_first, images)):
            env = VecTransposeImage(env)
        return VecFrameStack(env, frame_stack or 1) if stacked else env
    single.close()
    raise UsageError(f"{env_id!r} has observations of {single.observation_space}. {problem}")


def _parts(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [value[key] for key in sorted(value)]
    return list(value) if isinstance(value, tuple) else [value]


def _play(env: VecEnv) -> tuple[list[list[np.ndarray]], list[list[np.ndarray]]]:
    """Each step's obs and next_obs, as lists of parts, with real final observations."""
    env.action_space.seed(0)
    obs = [part.copy() for part in _parts(env.reset())]
    steps = min(_STEPS, MOST_BYTES // max(1, 2 * sum(part.nbytes for part in obs)))
    before: list[list[np.ndarray]] = []
    after = []
    deadline = monotonic() + MOST_SECONDS
    while len(before) < _LEAST_STEPS or (len(before) < steps and monotonic() < deadline):
        following, _, (done,), (info,) = env.step([env.action_space.sample()])  # type: ignore[arg-type]
        before.append(obs)
        obs = [part.copy() for part in _parts(following)]
        if done:
            final = zip(_parts(info["terminal_observation"]), obs, strict=True)
            after.append([np.array(part, like.dtype).reshape(like.shape) for part, like in final])
        else:
            after.append(obs)
    return before, after
