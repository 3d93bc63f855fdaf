"""One trial of a sweep, in a process of its own, so that no crash or leak outlasts it."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from numbers import Real
from pathlib import Path
from typing import Any

import cloudpickle

from puffer_ext.errors import DivergedError, UsageError
from puffer_ext.trainer.processes import describe_exit, die_with
from puffer_ext.trainer.run import Logs, train


class TrialError(Exception):
    """A trial gave no score. The message is the cause."""


def run_trial(env_name: str, args: dict[str, Any]) -> Logs:
    """Train in a new process and return its logs. A fork would not survive CUDA or OpenMP."""
    with tempfile.TemporaryDirectory(prefix="puffer-ext-trial-") as folder:
        job, result = Path(folder, "job"), Path(folder, "result")
        from_main_thread = threading.current_thread() is threading.main_thread()
        # cloudpickle carries a factory or policy class that the user's script defines itself.
        job.write_bytes(cloudpickle.dumps((os.getpid(), from_main_thread, env_name, args)))
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        process = subprocess.Popen([sys.executable, "-m", __name__, job, result], env=environment)
        try:
            status = process.wait()
        except BaseException:
            process.terminate()  # on which it saves a checkpoint
            process.wait()
            raise
        if status in (128 + signal.SIGINT, 128 + signal.SIGTERM):
            raise SystemExit(status)
        if not result.exists():
            raise TrialError(f"The trial {describe_exit(status)}")
        outcome = pickle.loads(result.read_bytes())
    if isinstance(outcome, str):
        raise TrialError(outcome)
    return outcome


def _main(job: Path, result: Path) -> None:
    parent, from_main_thread, env_name, args = pickle.loads(job.read_bytes())
    die_with(parent, from_main_thread)
    outcome: Logs | str
    try:
        outcome = [_numbers(entry) for entry in train(env_name, args)]
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        if not isinstance(error, UsageError | DivergedError | OSError):
            traceback.print_exc()
        outcome = f"{type(error).__name__}: {error}"
    result.write_bytes(pickle.dumps(outcome))


def _numbers(entry: dict[str, Any]) -> dict[str, float]:
    return {key: float(value) for key, value in entry.items() if isinstance(value, Real)}


if __name__ == "__main__":
    _main(*map(Path, sys.argv[1:]))
