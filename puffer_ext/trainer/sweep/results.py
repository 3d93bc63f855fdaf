"""A sweep's files, from which it can go on.

DATA_DIR/sweep-TIME-PID.jsonl       one line for each trial that has ended
DATA_DIR/sweep-TIME-PID.settings    what the sweep was started with
DATA_DIR/sweep-TIME-PID-trial007/   a trial's run folder
"""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from puffer_ext.atomic import StrPath
from puffer_ext.engines.checks import require_version
from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.trainer import jsonl
from puffer_ext.trainer.checkpoint import folders
from puffer_ext.trainer.config.remembered import Remembered, remember

VERSION = 1

_SETTINGS_FORMAT = "puffer-ext sweep settings"
_FIELDS = {"env", "trial", "metric", "score", "error", "seconds", "values"}

Result = dict[str, Any]


def new_path(data_dir: StrPath) -> Path:
    return (
        Path(data_dir).expanduser() / f"sweep-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.jsonl"
    )


def trial_folder(path: Path, trial: int) -> Path:
    return path.with_name(f"{path.stem}-trial{trial:03}")


def begin(path: Path, env_name: str, args: Mapping[str, Any]) -> None:
    header = {"format": _SETTINGS_FORMAT, "version": VERSION, "env": env_name}
    folders.write_tensors(path.with_suffix(".settings"), header | remember(args, is_sweep=True))
    path.touch()


def find(resume: StrPath, data_dir: StrPath, env_name: str | None) -> Path:
    """Return the results file that `--resume` names. With no env, "latest" is any env's."""
    if resume != "latest":
        path = Path(resume).expanduser()
        if not path.is_file() or path.suffix != ".jsonl":
            raise UsageError(f"{resume} is not a sweep's results. Give a sweep-*.jsonl, or latest.")
        return path
    paths = Path(data_dir).expanduser().glob("sweep-*.jsonl")
    for path in sorted(paths, key=lambda path: (path.stat().st_mtime_ns, path), reverse=True):
        with suppress(UsageError, DamagedDataError):
            if env_name in (None, recall(path).env):
                return path
    raise UsageError(
        f"There is no sweep of {env_name or 'any env'} in {data_dir}. "
        "Give a path in place of latest, or the right --train.data-dir."
    )


def read(path: Path) -> list[Result]:
    try:
        results = jsonl.read(path)
    except ValueError as error:
        raise DamagedDataError(f"{path} is damaged ({error}). Remove the broken line.") from error
    for result in results:
        if isinstance(result, dict):
            _check_version(path, result)
        if not (isinstance(result, dict) and result.keys() >= _FIELDS):
            raise UsageError(f"{path} is not a sweep's results. Give a sweep-*.jsonl, or latest.")
    return results


def recall(path: Path) -> Remembered:
    beside = path.with_suffix(".settings")
    if beside.is_file() and (stored := folders.load(beside, _SETTINGS_FORMAT)):
        _check_version(beside, stored)
        return Remembered.of(path, stored["env"], stored)
    if results := read(path):
        return Remembered(path, results[0]["env"], {}, [], False)
    raise UsageError(f"{path} holds no trial, and {beside} is missing. Start a new sweep.")


def _check_version(path: Path, stored: Mapping[str, Any]) -> None:
    require_version(stored.get("version", VERSION), VERSION, f"{path} has")
