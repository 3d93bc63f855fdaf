"""Whole training loops beside stock's. Run as a module, it prints one side's peak memory."""

import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial
from io import StringIO
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import numpy as np
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.capture import atari_env, ocean_config
from benchmarks.datasets import ROOT
from benchmarks.measure import Row, Size, Tables, interleaved, process_bytes, seconds
from sb3_bridge import with_compression

_RACE_SECONDS = 60
_LEAST_ROUNDS = 12
_DQN_STEPS = 64
_SAC_STEPS = 100  # the first round then fills the buffer as far as learning needs


class Clock:
    """Adds up the time spent in storage."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            began = perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                self.seconds += perf_counter() - began

        return timed


class _TimedObservations:
    def __init__(self, observations: Any, clock: Clock) -> None:
        self._observations = observations
        self._read = clock.around(observations.__getitem__)
        self._write = clock.around(observations.__setitem__)
        if hasattr(observations, "clear"):
            self.clear = clock.around(observations.clear)

    def __getitem__(self, index: Any) -> Any:
        return self._read(index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self._write(index, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._observations, name)


# Each of these gives a function that trains for one round. `side` is stock, ours or recording.


@contextmanager
def _puffer(env: str, agents: int, side: str, clock: Clock) -> Iterator[Callable[[], None]]:
    from puffer_ext import pufferl
    from puffer_ext.files.vecenv import record
    from puffer_ext.trainer.upstream.library import stock

    args = ocean_config(env, agents)
    if env == "breakout":  # its own policy; nmmo3's is so large that it would hide any storage
        args.update(rnn_name="Recurrent")
        args["train"]["use_rnn"] = True
    with TemporaryDirectory() as folder:
        args["train"].update(minibatch_size=2048, total_timesteps=10**9, data_dir=folder)
        vecenv = pufferl.load_env(f"puffer_{env}", args)
        policy = pufferl.load_policy(args, vecenv)
        if side == "recording":
            vecenv = record(vecenv, f"{folder}/recording")
        trainer = (stock if side == "stock" else pufferl).PuffeRL(args["train"], vecenv, policy)
        trainer.observations = _TimedObservations(trainer.observations, clock)

        def epoch() -> None:
            trainer.evaluate()
            trainer.train()

        try:
            yield epoch
        finally:
            trainer.close()


@contextmanager
def _sb3(algorithm: Any, side: str, clock: Clock) -> Iterator[Callable[[], None]]:
    build = algorithm if side == "stock" else with_compression(algorithm)
    if algorithm is PPO:
        env, steps = atari_env("MsPacman", 8), 8 * 32
        model = build("CnnPolicy", env, n_steps=32, batch_size=256, n_epochs=4, seed=0)
        buffer, get = model.rollout_buffer, model.rollout_buffer.get

        def timed_get(size: int) -> Iterator[Any]:
            return iter(clock.around(partial(next, get(size), None)), None)

        buffer.get, buffer.reset = timed_get, clock.around(buffer.reset)
    else:
        if algorithm is DQN:
            env, steps = atari_env("MsPacman"), _DQN_STEPS
            model = build("CnnPolicy", env, buffer_size=100_000, learning_starts=32, seed=0)
        else:
            env, steps = make_vec_env("Humanoid-v4"), _SAC_STEPS
            model = build("MlpPolicy", env, seed=0)
        buffer = model.replay_buffer
        buffer.sample = clock.around(buffer.sample)
    buffer.add = clock.around(buffer.add)
    yield partial(model.learn, steps, reset_num_timesteps=False)
    env.close()


JOBS: dict[str, Any] = {
    "PuffeRL breakout": partial(_puffer, "breakout", 256),
    "PuffeRL nmmo3": partial(_puffer, "nmmo3", 1024),
    "PPO MsPacman": partial(_sb3, PPO),
    "DQN MsPacman": partial(_sb3, DQN),
    "SAC Humanoid": partial(_sb3, SAC),
}


def data_sets(size: Size) -> list[str]:
    return []


def _race(job: str, baseline: str, side: str) -> tuple[Row, dict[str, float]]:
    """The speed of `side` against the baseline, and each one's share of time in storage."""
    clocks = {baseline: Clock(), side: Clock()}
    with ExitStack() as stack, redirect_stdout(StringIO()):
        rounds = {name: stack.enter_context(JOBS[job](name, clocks[name])) for name in clocks}
        turns = {name: partial(seconds, train) for name, train in rounds.items()}
        # The first round loads kernels and touches memory. The second says how many will fit.
        both = sum(last for *_, last in interleaved(turns, 1).values())
        for clock in clocks.values():
            clock.seconds = 0
        times = interleaved(turns, max(_LEAST_ROUNDS, round(_RACE_SECONDS / both)), warm=0)
    theirs, ours = np.array(times[baseline]), np.array(times[side])
    resampled = np.random.default_rng(0).integers(len(ours), size=(2000, len(ours)))
    low, high = np.percentile(theirs[resampled].sum(1) / ours[resampled].sum(1), [2.5, 97.5])
    speed = {
        "speed": f"{theirs.sum() / ours.sum():.3f}",
        "95% interval": f"{low:.3f} to {high:.3f}",
        "rounds": len(ours),
    }
    return speed, {name: 100 * clocks[name].seconds / sum(times[name]) for name in clocks}


def _python(*arguments: str) -> float:
    """The number that a new interpreter prints last."""
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    return float(done.stdout.split()[-1])


_START_UP = """
import time, gymnasium, numpy, torch
from stable_baselines3.common.buffers import ReplayBuffer
def use(buffer_class):
    spaces = gymnasium.spaces.Box(0, 255, (4, 84, 84), numpy.uint8), gymnasium.spaces.Discrete(2)
    buffer, obs = buffer_class(100, *spaces, "cpu"), numpy.ones((1, 4, 84, 84), numpy.uint8)
    buffer.add(obs, obs, *numpy.zeros((3, 1)), [{}])
    buffer.sample(1)
use(ReplayBuffer)
began = time.perf_counter()
from sb3_bridge import CompressedReplayBuffer
use(CompressedReplayBuffer)
print(time.perf_counter() - began)
"""
_PUFFER_START_UP = """
import time, numpy
from puffer_ext.trainer.upstream.library import stock
began = time.perf_counter()
from puffer_ext import pufferl
from puffer_ext.arrays.segments import segments_tensor
store = segments_tensor(4, 64, (118,), numpy.float32)
store[:, 0] = store[:, 1] = 1
store[0]
print(time.perf_counter() - began)
"""


def run(size: Size) -> Tables:
    if size.quick:
        return {}
    rows = []
    for job in JOBS:
        speed, shares = _race(job, "stock", "ours")
        peaks = {side: _python("-m", __name__, job, side) / 1e6 for side in shares}
        rows.append(
            {
                "training": job,
                **speed,
                **{f"% in storage, {side}": share for side, share in shares.items()},
                **{f"peak MB, {side}": round(peak) for side, peak in peaks.items()},
            }
        )
    starts = {"sb3_bridge": _START_UP, "puffer_ext.pufferl": _PUFFER_START_UP}
    return {
        "End to end": rows,
        "Recording": [
            {"training": "PuffeRL breakout", **_race("PuffeRL breakout", "ours", "recording")[0]}
        ],
        "Start-up": [
            {
                "import": name,
                "seconds added": statistics.median(_python("-c", code) for _ in range(3)),
            }
            for name, code in starts.items()
        ],
    }


if __name__ == "__main__":
    with JOBS[sys.argv[1]](sys.argv[2], Clock()) as one_round:
        for _ in range(16 if sys.argv[1].startswith("DQN") else 2):
            one_round()
    print(process_bytes("VmHWM"))
