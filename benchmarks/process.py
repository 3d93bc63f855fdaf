"""The peak memory of a whole process. Run as a module, it prints one side's.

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
import torch

from benchmarks import datasets
from benchmarks.measure import FULL, Row, Size, Tables, process_bytes

_GAMES = ("MsPacman", "ViZDoom")
# A job's size is in transitions, or for breakout in agents.
_FULL_SIZES = {**dict.fromkeys((*_GAMES, "Humanoid"), 100_000), "breakout": 8192}
_SMALL_SIZES = {"MsPacman": 1000, "breakout": 2048, "zeros": 2000}
_MOST_DOUBLINGS = 5


def data_sets(size: Size) -> list[str]:
    return [] if size.quick else [datasets.play_name(game, size.transitions) for game in _GAMES]


def _played_in_circles(game: str) -> Iterator[tuple[np.ndarray, np.ndarray, bool]]:
    """The capture is far longer than the codec can look back."""
    while True:
        yield from datasets.load_play(datasets.play_name(game, FULL.transitions)).transitions()


def _forget_peak() -> None:
    """That of loading the capture."""
    Path("/proc/self/clear_refs").write_text("5")


def _sb3(job: str, transitions: int, ours: bool) -> int:
    """Fill a replay and learn from it. Return the bytes of its observations."""
    from stable_baselines3 import DQN, SAC
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.vec_env import VecFrameStack

    algorithm: Any = DQN if job in _GAMES else SAC
    if ours:
        from sb3_bridge import with_compression

        algorithm = with_compression(algorithm)
    if job in _GAMES:
        env = VecFrameStack(make_atari_env("ale_py:MsPacmanNoFrameskip-v4"), 4)
        model = algorithm("CnnPolicy", env, buffer_size=transitions, seed=0)
        for obs, next_obs, done in islice(_played_in_circles(job), transitions):
            model.replay_buffer.add(obs[None], next_obs[None], *np.zeros((2, 1)), [done], [{}])
        _forget_peak()
        model.learn(200)
    else:
        sizes = {"buffer_size": transitions, "learning_starts": transitions - 50}
        model = algorithm("MlpPolicy", make_vec_env("Humanoid-v4", 10), **sizes, seed=0)
        model.learn(transitions)
    buffer = model.replay_buffer
    return buffer.stats()["held_bytes"] if ours else 2 * buffer.observations.nbytes


def _zeros(steps: int, ours: bool) -> int:
    """Fill a tensor with MsPacman and read batches from it, in a process that has only torch."""
    shape = steps, 4, 84, 84
    if ours:
        from puffer_ext import zeros

        held = zeros(shape[:1], shape[1:], torch.uint8)
    else:
        held = torch.zeros(shape, dtype=torch.uint8)
    for step, (obs, _, _) in enumerate(islice(_played_in_circles("MsPacman"), steps)):
        held[step] = torch.from_numpy(obs.copy())
    del obs
    _forget_peak()
    for batch in torch.randint(steps, (100, 32)):
        held[batch].sum()
    return held.stats()["held_bytes"] if ours else held.nbytes


def _breakout(agents: int, ours: bool) -> int:
    """One epoch of PufferLib's default config, with two workers."""
    from puffer_ext.trainer.upstream.library import stock

    pufferl = import_module("puffer_ext.pufferl") if ours else stock
    del sys.argv[1:]
    with TemporaryDirectory() as folder, redirect_stdout(StringIO()):
        args = pufferl.load_config("puffer_breakout")
        args["vec"].update(num_workers=2, overwork=True)
        args["env"]["num_envs"] = agents // args["vec"]["num_envs"]
        args["train"].update(device="cpu", data_dir=folder, env="puffer_breakout")
        vecenv = pufferl.load_env("puffer_breakout", args)
        trainer = pufferl.PuffeRL(args["train"], vecenv, pufferl.load_policy(args, vecenv))
        trainer.evaluate()
        trainer.train()
        held = trainer.observations.stats()["held_bytes"] if ours else trainer.observations.nbytes
        trainer.close()
    return held


def _compared(job: str, count: int) -> Row:
    row: Row = {"data": job, "size": count}
    for side in ("stock", "ours"):
        command = [sys.executable, "-m", __name__, job, str(count), side]
        printed = subprocess.check_output(command, cwd=datasets.ROOT, stderr=subprocess.DEVNULL)
        held, peak = (round(int(word) / 1e6) for word in printed.split()[-2:])
        row |= {f"observations MB, {side}": held, f"process MB, {side}": peak}
    return row


def _break_even(job: str, count: int) -> list[Row]:
    """Double the size until we hold less. The last row says where the line through the last two
    crosses stock's, in MB of uncompressed observations.
    """
    rows, savings = [], []
    for doubling in range(_MOST_DOUBLINGS + 1):
        rows.append(_compared(job, count << doubling) | {"even at MB": ""})
        savings.append(rows[-1]["process MB, stock"] - rows[-1]["process MB, ours"])
        if doubling and savings[-1] > 0:
            small, large = (row["observations MB, stock"] for row in rows[-2:])
            beyond = savings[-1] / (savings[-1] - savings[-2]) * (large - small)
            rows[-1]["even at MB"] = round(large - beyond)
            break
    return rows


def run(size: Size) -> Tables:
    if size.quick:
        return {}
    subprocess.run(
        [sys.executable, "-m", "puffer_ext.cli", "compile"], check=True, stdout=sys.stderr
    )
    return {
        "A whole process": [_compared(*job) for job in _FULL_SIZES.items()],
        "Small processes": [row for job in _SMALL_SIZES.items() for row in _break_even(*job)],
    }


if __name__ == "__main__":
    job, count, is_ours = sys.argv[1], int(sys.argv[2]), sys.argv[3] == "ours"
    special = {"breakout": _breakout, "zeros": _zeros}.get(job)
    held = special(count, is_ours) if special else _sb3(job, count, is_ours)
    print(held, process_bytes("VmHWM"))
