"""Run scripts in forks of one process that has imported the slow libraries.

Each line of input is a script's path; each line of output is its exit status. A script runs in its
own folder and prints to `output.txt` there.
"""

import importlib
import os
import runpy
import signal
import sys
from contextlib import suppress
from pathlib import Path

LIMIT_SECONDS = 240


def become(script):
    os.setsid()
    signal.alarm(LIMIT_SECONDS)
    os.chdir(script.parent)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open("output.txt", os.O_WRONLY | os.O_CREAT), 1)
    os.dup2(1, 2)
    sys.argv[:] = [str(script)]
    sys.path[0] = str(script.parent)
    runpy.run_path(str(script), run_name="__main__")
    sys.exit()


if __name__ == "__main__":
    for library in ("numba", "torch._dynamo", "stable_baselines3"):
        importlib.import_module(library)
    while line := sys.stdin.readline():
        if (child := os.fork()) == 0:
            become(Path(line.rstrip("\n")))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)  # any workers that it left
        print(status, flush=True)
