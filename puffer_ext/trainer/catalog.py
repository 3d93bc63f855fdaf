"""Which of PufferLib's envs work on this machine, found by trying each in a process of its own."""

import multiprocessing
import os
import signal
import tempfile
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, closing
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch

from puffer_ext.errors import UsageError
from puffer_ext.files.progress import progress
from puffer_ext.trainer.config.files import upstream_envs, upstream_settings
from puffer_ext.trainer.config.loading import load_config
from puffer_ext.trainer.envs import load_env, missing_game
from puffer_ext.trainer.evaluation.command import Actor, one_small_env
from puffer_ext.trainer.policies import load_policy, prepare_policy
from puffer_ext.trainer.processes import describe_exit, die_with
from puffer_ext.trainer.vec.sizes import cores_per_rank

PATIENCE_SECONDS = 60


class Family(NamedTuple):
    """Envs that share their code and their config."""

    package: str
    names: list[str]


def families() -> list[Family]:
    """Ocean's envs come first. Each of them has code of its own, even where configs are shared."""
    by_file = defaultdict(list)
    for name, path in upstream_envs().items():
        by_file[path].append(name)
    found = []
    for names in by_file.values():
        package = upstream_settings(names[0])["package"]
        groups = [[name] for name in names] if package == "ocean" else [names]
        found += [Family(package, group) for group in groups]
    return sorted(found, key=lambda family: (family.package != "ocean", family))


def obstacles(found: list[Family]) -> Iterator[tuple[str, str | None]]:
    """Yield each env's name, and why it cannot be trained or None.

    A family's first env is tried, and stands for the others unless their files are lacking.
    """
    firsts = dict(_tried([family.names[0] for family in found]))
    for package, names in found:
        for name in names:
            yield name, firsts[names[0]] or missing_game(name, package)


def _tried(names: list[str]) -> Iterator[tuple[str, str | None]]:
    running: deque[_Attempt] = deque()
    at_once = cores_per_rank()
    with ExitStack() as cleanup, progress("Trying envs", len(names), " envs") as bar:
        for name in [*names, *[None] * at_once]:
            if running and (name is None or len(running) == at_once):
                yield running[0].env_name, running.popleft().obstacle()
                bar.update()
            if name is not None:
                running.append(cleanup.enter_context(closing(_Attempt(name))))


class _Attempt:
    """A child process, since some envs end theirs when they cannot start."""

    def __init__(self, env_name: str) -> None:
        context = multiprocessing.get_context("fork")
        self.env_name = env_name
        self._folder = tempfile.TemporaryDirectory(prefix="puffer-ext-envs-")
        self._answer, theirs = context.Pipe(duplex=False)
        job = (env_name, self._folder.name, os.getpid(), theirs)
        self._child = context.Process(target=_try, args=job)
        with theirs:
            self._child.start()

    def obstacle(self) -> str | None:
        try:
            if not self._answer.poll(PATIENCE_SECONDS):
                return f"It did not start within {PATIENCE_SECONDS} seconds."
            return self._answer.recv()
        except EOFError:
            self._child.join()
            output = Path(self._folder.name, "output").read_text(errors="replace")
            last_words = output.strip().rpartition("\n")[2]
            return (
                f"As it started, it {describe_exit(self._child.exitcode or 0)} {last_words}".strip()
            )
        finally:
            self.close()

    def close(self) -> None:
        self._child.kill()
        self._child.join()
        self._answer.close()
        self._folder.cleanup()


def _try(env_name: str, folder: str, parent: int, answer: Connection) -> None:
    die_with(parent, forked_by_main_thread=False)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.chdir(folder)
    output = os.open("output", os.O_WRONLY | os.O_CREAT)
    for stream in (1, 2):
        os.dup2(output, stream)
    torch.set_num_threads(1)
    try:
        args = one_small_env(load_config(env_name, ["--train.device", "cpu", "--episodes", "1"]))
        if "num_maps" in args["env"]:  # making them all takes a quarter of a minute
            args["env"]["num_maps"] = 1
        vecenv = load_env(env_name, args)
        vecenv.async_reset(0)
        policy = load_policy(args, vecenv, env_name)
        prepare_policy(policy, vecenv, args["train"]["use_rnn"])
        vecenv.send(Actor(policy, vecenv, args["train"]).act(vecenv.recv()))
    except Exception as error:
        answer.send(str(error) if isinstance(error, UsageError) else f"It raises {error!r}.")
    else:
        answer.send(None)
