"""Run trainers in processes of their own: Ocean's C `rand()` and signals are per process."""

import atexit
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from puffer_ext import pufferl
from puffer_ext.cli.main import main
from tests.forking import FORK, PATIENCE
from tests.forking import in_fork as in_fork

ROOT = Path(__file__).parents[2]
BATCH = 64
TOY = {
    "env-factory": "tests.trainer.toys:Tally",
    "policy-class": "tests.trainer.toys:Policy",
    "vec.backend": "Serial",
    "vec.num-envs": 1,
    "env.num-agents": 8,
    "train.device": "cpu",
    "train.optimizer": "adam",
    "train.bptt-horizon": 8,
    "train.minibatch-size": 32,
    "train.total-timesteps": 6 * BATCH,
    "train.final-eval-epochs": 1,
}
WORKERS = {
    "vec.backend": "Multiprocessing",
    "vec.num-envs": 2,
    "vec.num-workers": 2,
    "vec.batch-size": 1,
    "vec.overwork": True,
    "env.num-agents": 4,
}
ENDLESS = {"train.total-timesteps": 10**9}


def flags(*groups):
    merged = {name: value for group in groups for name, value in group.items()}
    return [f"--{name}={value}" for name, value in merged.items()]


def toy_args(*groups):
    return pufferl.load_config("tally", flags(TOY, *groups))


def build(args, env_name="tally"):
    vecenv = pufferl.load_env(env_name, args)
    return pufferl.PuffeRL(args["train"], vecenv, pufferl.load_policy(args, vecenv, env_name))


def advance(trainer, epochs):
    for _ in range(epochs):
        trainer.evaluate()
        trainer.train()


def bits(weights):
    return {name: (w.dtype, w.shape, w.numpy().tobytes()) for name, w in weights.items()}


def load(path):
    return torch.load(path, weights_only=True)


def metrics(run_dir):
    return [json.loads(line) for line in Path(run_dir, "metrics.jsonl").read_text().splitlines()]


def run_dirs():
    return sorted(path for path in Path("experiments").glob("*") if path.is_dir())


def saved_epoch():
    states = list(Path("experiments").glob("*/trainer_state.pt"))
    return load(states[0])["update"] if states else -1


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.02)


def running(processes):
    alive = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


class Job:
    """A process group whose output goes to a file."""

    def __init__(self, pid, status, log):
        self.process, self._status, self._log = psutil.Process(pid), status, log
        self._seen = {self.process}

    @property
    def output(self):
        return self._log.read_text()

    def descendants(self):
        with suppress(psutil.NoSuchProcess):
            found = self.process.children(recursive=True)
            self._seen.update(found)
            return found
        return []

    def wait_until(self, condition):
        wait_until(lambda: condition() or self._status() is not None)
        assert self._status() is None, self.output
        self.descendants()

    def finish(self, seconds=PATIENCE):
        """Return the exit status, having checked that no process of the job is left."""

        def ended():
            self.descendants()
            return self._status() is not None and not running(self._seen)

        try:
            wait_until(ended, seconds)
        except AssertionError:
            raise AssertionError(f"{running(self._seen)} still running:\n{self.output}") from None
        return self._status()

    def kill(self):
        self.descendants()
        for process in running(self._seen):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def fork_command(argv, log, before=None):
    def call():
        os.setsid()
        torch.set_num_threads(1)
        sys.stdout = sys.stderr = log.open("a", buffering=1)
        if before:
            before()
        atexit._clear()  # those are the parent's
        try:
            sys.exit(main(argv))
        finally:
            atexit._run_exitfuncs()

    log.touch()
    process = FORK.Process(target=call)
    process.start()
    return Job(process.pid, lambda: process.exitcode, log)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def fork_ranks(argvs, folder, **environment):
    """Start a command for each rank as torchrun would, without the half minute of its imports."""
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    environment |= {"WORLD_SIZE": str(len(argvs)), "GLOO_SOCKET_IFNAME": "lo"}

    def start(rank):
        own = environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        log = Path(folder, f"rank_{rank}_{own['MASTER_PORT']}.log").absolute()
        return fork_command(argvs[rank], log, before=lambda: os.environ.update(own))

    return [start(rank) for rank in range(len(argvs))]


def spawn_python(argv, log, environment):
    shared = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, *argv],
            env=os.environ | shared | environment,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    return Job(process.pid, process.poll, log)
