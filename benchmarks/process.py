"""The peak memory of a whole training process. Run as a module, it prints one side's.

Stock's side imports nothing that loads numba, so that cost counts against us.
"""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from importlib import import_module
from io import StringIO
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

from benchmarks import datasets
from benchmarks.measure import FULL, Size, Tables, process_bytes

_TRANSITIONS = 100_000
_GAMES = ("MsPacman", "ViZDoom")
_JOBS = (*_GAMES, "Humanoid", "breakout")


def data_sets(size: Size) -> list[str]:
    return [] if size.quick else [datasets.play_name(game, size.transitions) for game in _GAMES]


def _played_in_circles(game: str) -> Iterator[tuple[np.ndarray, np.ndarray, bool]]:
    """The capture is far longer than the codec can look back."""
    while True:
        yield from datasets.load_play(datasets.play_name(game, FULL.transitions)).transitions()


def _sb3(job: str, ours: bool) -> int:
    """Fill a replay and learn from it. Return the bytes of its observations."""
    algorithm: Any = DQN if job in _GAMES else SAC
    if ours:
        from sb3_bridge import with_compression

        algorithm = with_compression(algorithm)
    if job in _GAMES:
        env = VecFrameStack(make_atari_env("ale_py:MsPacmanNoFrameskip-v4"), 4)
        model = algorithm("CnnPolicy", env, buffer_size=_TRANSITIONS, seed=0)
        for obs, next_obs, done in islice(_played_in_circles(job), _TRANSITIONS):
            model.replay_buffer.add(obs[None], next_obs[None], *np.zeros((2, 1)), [done], [{}])
        Path("/proc/self/clear_refs").write_text("5")  # forget the peak of loading the capture
        model.learn(200)
    else:
        sizes = {"buffer_size": _TRANSITIONS, "learning_starts": _TRANSITIONS - 50}
        model = algorithm("MlpPolicy", make_vec_env("Humanoid-v4", 10), **sizes, seed=0)
        model.learn(_TRANSITIONS)
    buffer = model.replay_buffer
    return buffer.stats()["held_bytes"] if ours else 2 * buffer.observations.nbytes


def _breakout(ours: bool) -> int:
    """One epoch of PufferLib's default config, with two workers."""
    from puffer_ext.trainer.upstream.library import stock

    pufferl = import_module("puffer_ext.pufferl") if ours else stock
    del sys.argv[1:]
    with TemporaryDirectory() as folder, redirect_stdout(StringIO()):
        args = pufferl.load_config("puffer_breakout")
        args["vec"].update(num_workers=2, overwork=True)
        args["train"].update(device="cpu", data_dir=folder, env="puffer_breakout")
        vecenv = pufferl.load_env("puffer_breakout", args)
        trainer = pufferl.PuffeRL(args["train"], vecenv, pufferl.load_policy(args, vecenv))
        trainer.evaluate()
        trainer.train()
        held = trainer.observations.stats()["held_bytes"] if ours else trainer.observations.nbytes
        trainer.close()
    return held


def run(size: Size) -> Tables:
    rows = []
    for job in () if size.quick else _JOBS:
        row: dict[str, Any] = {"data": job}
        for side in ("stock", "ours", "ours"):  # the first of ours may have to compile kernels
            command = [sys.executable, "-m", __name__, job, side]
            printed = subprocess.check_output(command, cwd=datasets.ROOT, stderr=subprocess.DEVNULL)
            held, peak = (round(int(word) / 1e6) for word in printed.split()[-2:])
            row |= {f"observations MB, {side}": held, f"process MB, {side}": peak}
        rows.append(row)
    return {"A whole process": rows}


if __name__ == "__main__":
    job, is_ours = sys.argv[1], sys.argv[2] == "ours"
    print(_breakout(is_ours) if job == "breakout" else _sb3(job, is_ours), process_bytes("VmHWM"))
