"""Observations of a PufferLib env under a random policy."""

import sys
from collections import deque
from contextlib import closing
from time import monotonic
from typing import Any

import numpy as np

from puffer_ext.cli.probing.samples import MOST_BYTES, MOST_SECONDS, Replay, Rollout, Sample
from puffer_ext.errors import UsageError
from puffer_ext.tables import say
from puffer_ext.trainer.config.loading import load_settings
from puffer_ext.trainer.config.sizes import batch_and_horizon
from puffer_ext.trainer.envs import load_env
from puffer_ext.trainer.vec.sizes import serial_size

_SEGMENTS = 1024
_WARM_UP_STEPS = 192  # Just after a reset every agent sees the same, unusually quiet scene.
_REPLAY_AGENTS = 4
_REPLAY_STEPS = 1024


def capture(env_name: str, flags: list[str], replay_size: int | None) -> Sample:
    args = load_settings("train", env_name, flags, tuned=True)
    vec = args["vec"]
    copies = vec["num_envs"]
    if vec["backend"] == "Serial":
        copies = serial_size(copies, vec["batch_size"])
    # No bar could move meanwhile, as an env's C code keeps Python's lock.
    say(
        f"Building and playing {env_name}. An env that makes maps can take a minute.",
        file=sys.stderr,
    )
    with closing(load_env(env_name, {**args, "vec": {"backend": "Serial"}})) as vecenv:
        seed, agents = args["train"]["seed"], vecenv.num_agents
        space = vecenv.single_observation_space
        room = MOST_BYTES // max(1, space.dtype.itemsize * int(np.prod(space.shape)))
        if replay_size:
            agents = min(agents, _REPLAY_AGENTS)
            steps = _play(vecenv, seed, agents, 2, min(_REPLAY_STEPS, room // agents))
            return Replay([(steps[:-1], steps[1:])], replay_size)

        batch, horizon = batch_and_horizon(args["train"], agents * copies)
        if horizon > 16 * room:
            raise UsageError(
                f"A segment of {horizon:,} steps is too large to probe. "
                f"Try --train.bptt-horizon {max(2, room)}."
            )
        segments = max(1, min(_SEGMENTS, room // horizon))
        agents = min(agents, segments)
        steps = _play(vecenv, seed, agents, horizon, segments // agents * horizon)
    # An env with few agents gives several segments each, one after another.
    rounds = len(steps) // horizon
    by_round = steps[-rounds * horizon :].reshape(rounds, horizon, *steps.shape[1:])
    return Rollout(np.concatenate(list(by_round), axis=1), batch)


def _play(vecenv: Any, seed: int, agents: int, least: int, most: int) -> np.ndarray:
    """(steps, agents, *obs): the latest `most` steps, or as few as `least` if time runs out."""
    vecenv.action_space.seed(seed)
    vecenv.async_reset(seed)
    latest: deque[np.ndarray] = deque(maxlen=max(least, most))
    deadline = monotonic() + MOST_SECONDS
    for _ in range(_WARM_UP_STEPS + max(least, most)):
        latest.append(vecenv.recv()[0][:agents].copy())
        if len(latest) >= least and monotonic() > deadline:
            break
        actions = vecenv.action_space.sample()
        # As from a policy. An env with Dict or Tuple actions can unpack only int32.
        vecenv.send(actions.astype(np.int32) if actions.dtype.kind in "iu" else actions)
    return np.stack(latest)
