"""Processes: which rank this one is, ending children with it, and saying how one ended."""

import ctypes
import os
import signal
import sys
import threading
import time

_PR_SET_PDEATHSIG = 1


def under_torchrun() -> bool:
    return "LOCAL_RANK" in os.environ


def launch_rank() -> int:
    """This process's rank, which is known before the job is joined."""
    return int(os.environ.get("RANK", 0)) if under_torchrun() else 0


def launch_command(ranks: int) -> str:
    """What a user types before `train`."""
    torchrun = f"torchrun --standalone --nproc-per-node={ranks} -m puffer_ext.pufferl"
    return torchrun if ranks > 1 else "puffer-ext"


def die_with(parent: int, forked_by_main_thread: bool) -> None:
    """End this process when `parent` ends, however that happens."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    # The kernel's signal also ends a worker that is stuck in C, but it follows the forking thread
    # rather than the process.
    if sys.platform == "linux" and forked_by_main_thread:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)
    else:
        threading.Thread(target=watch, daemon=True).start()


def describe_exit(status: int) -> str:
    """Finish a sentence about a process that ended with this `exitcode`."""
    if status == -signal.SIGKILL:
        return "was killed by SIGKILL. If nobody killed it, the machine probably ran out of memory."
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})."
    return f"exited with status {status}."
