"""Whole training runs beside stock's. Run as a module, it does one and prints its figures.

Each run has a process of its own, so that its peak memory and its random numbers are its own.
"""

import hashlib
import json
import statistics
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from functools import partial
from io import StringIO
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.utils import set_random_seed

from benchmarks.capture import atari_env, ocean_config
from benchmarks.datasets import ROOT
from benchmarks.gpu.measure import Setup, WrongResult, seconds
from benchmarks.measure import Row, Tables, interleaved
from sb3_bridge import with_compression

# What a job gives: the policy, a function that trains for a while, and one that gives `stats()`.
Job = Iterator[tuple[torch.nn.Module, Callable[[], object], Callable[[], Any]]]
_TIMED_ROUNDS, _RUNS = 4, 2


@contextmanager
def _puffer(env: str, side: str, setup: Setup) -> Job:
    from puffer_ext import pufferl
    from puffer_ext.trainer.upstream.library import stock

    args = ocean_config(env, 2) if setup.quick else pufferl.load_config(f"puffer_{env}", [])
    if setup.quick:
        args["train"].update(minibatch_size=128, optimizer="adam", decode="device")
    with TemporaryDirectory() as folder:
        args["train"].update(device=str(setup.device), data_dir=folder, env=env)
        vecenv = pufferl.load_env(f"puffer_{env}", args)
        policy = pufferl.load_policy(args, vecenv)
        trainer = (stock if side == "stock" else pufferl).PuffeRL(args["train"], vecenv, policy)
        try:
            yield (
                policy,
                lambda: (trainer.evaluate(), trainer.train()),
                lambda: trainer.observations.stats(),
            )
        finally:
            trainer.close()


@contextmanager
def _sb3(algorithm: Any, batch: int, side: str, setup: Setup) -> Job:
    options = {"storage": "device"} if side == "storage=device" else {}
    build = algorithm if side == "stock" else with_compression(algorithm, **options)
    steps, batch = (4, 2) if setup.quick else (1024, batch)
    if algorithm is PPO:
        envs = 1 if setup.quick else 8
        settings = {"n_steps": steps // envs, "n_epochs": 1 if setup.quick else 4}
    else:
        envs, settings = 1, {"buffer_size": 100_000, "learning_starts": steps // 2}
    env = atari_env("MsPacman", envs)
    model = build("CnnPolicy", env, batch_size=batch, seed=0, device=setup.device, **settings)
    buffer = model.rollout_buffer if algorithm is PPO else model.replay_buffer
    yield (
        model.policy,
        partial(model.learn, steps, reset_num_timesteps=False),
        lambda: buffer.stats(),
    )
    env.close()


JOBS: dict[str, Any] = {
    **{f"PuffeRL {env}": partial(_puffer, env) for env in ("breakout", "tetris", "nmmo3")},
    "DQN, batch 32": partial(_sb3, DQN, 32),
    "DQN, batch 256": partial(_sb3, DQN, 256),
    "PPO": partial(_sb3, PPO, 256),
}
TARGETS = {"DQN, batch 32": 1.05, "DQN, batch 256": 1.7}


def one_run(job: str, side: str, setup: Setup) -> dict[str, Any]:
    set_random_seed(0, using_cuda=True)
    with redirect_stdout(StringIO()), JOBS[job](side, setup) as (policy, train, stats):
        train()  # compiles, and touches memory
        times = [seconds(train, setup, 1) for _ in range(1 if setup.quick else _TIMED_ROUNDS)]
        weights = b"".join(w.numpy(force=True).tobytes() for w in policy.state_dict().values())
        held = stats() if side != "stock" else {"device_bytes": 0}
    return {
        "seconds": statistics.median(times),
        "peak": torch.cuda.max_memory_allocated() if setup.device.type == "cuda" else 0,
        "held": held["device_bytes"],
        "weights": hashlib.sha256(weights).hexdigest(),
    }


def _in_new_process(job: str, side: str, setup: Setup) -> dict[str, Any]:
    command = [sys.executable, "-m", __name__, job, side, str(setup.device), str(int(setup.quick))]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise WrongResult(f"{job}, {side}, ended with:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def compare(job: str, setup: Setup, start: Callable[..., Any] = _in_new_process) -> list[Row]:
    sides = ["stock", "ours", *([] if job.startswith("PuffeRL") else ["storage=device"])]
    starts = {side: partial(start, job, side, setup) for side in sides}
    runs = interleaved(starts, 1 if setup.quick else _RUNS, warm=0)
    stocks = {run["weights"] for run in runs["stock"]}
    rows = []
    for side, own in runs.items():
        equal = {run["weights"] for run in own} == stocks
        if len(stocks) == 1 and not equal:
            raise WrongResult(f"{job}, {side}: the weights differ from stock's")
        times = [np.mean([run["seconds"] for run in each]) for each in (runs["stock"], own)]
        rows.append(
            {
                "training": job,
                "storage": side,
                "speed": float(times[0] / times[1]),
                "target": "" if side == "stock" else TARGETS.get(job, ""),
                "peak device MB": round(own[-1]["peak"] / 1e6),
                "ours on the device, MB": round(own[-1]["held"] / 1e6),
                "weights": "stock's" if len(stocks) == 1 else "stock does not repeat its own",
            }
        )
    return rows


def run(_: Mapping[str, np.ndarray], setup: Setup) -> Tables:
    return {"Training": [row for job in JOBS for row in compare(job, setup)]}


if __name__ == "__main__":
    warnings.filterwarnings("error", "puffer-ext cannot", UserWarning)
    job, side, device, quick = sys.argv[1:]
    print(json.dumps(one_run(job, side, Setup(torch.device(device), 0, 0, 0, quick == "1"))))
