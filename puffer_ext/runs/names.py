"""What a run's files are called, and how a run comes by its folder.

DATA_DIR/RUN/config.ini          the settings, as `train --config` takes them
DATA_DIR/RUN/model_000200.pt     the weights at an epoch, as stock PufferLib writes them
DATA_DIR/RUN/trainer_state.pt    all that the newest checkpoint needs, its weights included
DATA_DIR/RUN/metrics.jsonl       one line for each log
DATA_DIR/RUN/.lock               empty, and locked while the run trains
DATA_DIR/RUN.pt                  the weights when the run last ended
"""

import os
import re
import shlex
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from puffer_ext.atomic import StrPath
from puffer_ext.errors import UsageError
from puffer_ext.runs.liveness import LOCK_NAME

CHECKPOINT_FORMAT = "puffer-ext checkpoint"
CHECKPOINT_VERSION = 1
CONFIG_NAME = "config.ini"
CONFIG_MARK = "# puffer-ext run config"  # how one starts that is ours to replace
CONFIG_VERSION = 2
STATE_NAME = "trainer_state.pt"
METRICS_NAME = "metrics.jsonl"
# How a run trained that an earlier release stored.
BEFORE_THEY_WERE_SETTINGS = {"train.rewards": "clamp", "train.truncations": "ignore"}
# Settings that an earlier release stored, and that no longer exist.
RETIRED_SETTINGS = ("neptune", "neptune_name", "neptune_project")
# The first of these that an env reports is what runs are scored by.
SCORE_NAMES = ("score", "episode_return")

_MOST_NAME_BYTES = 200


def model_name(epoch: int) -> str:
    return f"model_{epoch:06d}.pt"


def encoded(text: str) -> str:
    """How config.ini, whose strings have no escapes, holds what it could not read back."""
    return f"percent-encoded({quote(text, safe='')})"


def decoded(text: str) -> str | None:
    found = re.fullmatch(r"percent-encoded\((.*)\)", text)
    return unquote(found[1]) if found else None


def final_weights(run_dir: Path) -> Path:
    return run_dir.with_name(f"{run_dir.name}.pt")


def named_folder(data_dir: StrPath, name: object) -> Path:
    """Return the folder for `--run-name`, if that is a plain file name."""
    if not (
        isinstance(name, str)
        and name.isprintable()
        and 0 < len(name.encode()) <= _MOST_NAME_BYTES
        and name == name.strip()
        and not (name.startswith((".", "-", "~")) or {"/", "\\"} & set(name))
    ):
        raise UsageError(
            f"--run-name {name!r:.80} is not a plain file name. Give up to {_MOST_NAME_BYTES} "
            "bytes with no slash, that start with none of . - ~ and a space. --train.data-dir "
            "names the folder above."
        )
    if name == "latest" or name.endswith(".pt"):
        meaning = "the newest run" if name == "latest" else "a run's weights"
        raise UsageError(f"--run-name {name!r} would be taken for {meaning}. Give another name.")
    return Path(data_dir, name)


def check_free(run_dir: Path) -> None:
    if os.path.lexists(run_dir) or os.path.lexists(final_weights(run_dir)):
        raise _taken(run_dir)


def claim(run_dir: Path) -> None:
    """Of several runs that ask for one folder at once, one gets it."""
    run_dir.parent.mkdir(parents=True, exist_ok=True)
    try:
        run_dir.mkdir()
    except FileExistsError:
        raise _taken(run_dir) from None


def claim_run_id(data_dir: StrPath, run_id: str) -> str:
    """Make a new run's folder, under the next free number if another run has just taken this."""
    while True:
        try:
            claim(Path(data_dir, run_id))
        except UsageError:
            run_id = str(int(run_id) + 1)
        else:
            return run_id


def give_back(run_dir: Path) -> None:
    """Free the name of a run that ended before its first log, so that it can be tried again."""
    with suppress(OSError):
        files = list(run_dir.iterdir())
        if all(is_our_config(file) or file.name == LOCK_NAME for file in files):
            for file in files:
                file.unlink()
            run_dir.rmdir()


def is_our_config(file: Path) -> bool:
    return file.name == CONFIG_NAME and file.read_bytes().startswith(CONFIG_MARK.encode())


def _taken(run_dir: Path) -> UsageError:
    resume = f", or go on with `train --resume {shlex.quote(str(run_dir))}`"
    return UsageError(
        f"The run name {run_dir.name!r} is taken in {run_dir.parent}. Give another --run-name"
        f"{resume if (run_dir / STATE_NAME).exists() else ''}."
    )
