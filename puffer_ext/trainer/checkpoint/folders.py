"""Write a checkpoint, read one back whole or not at all, and find the latest."""

import io
import os
import pickle
import sys
import zipfile
from pathlib import Path
from typing import Any

import torch

from puffer_ext.atomic import PARTIAL_SUFFIX, StrPath, atomic_write
from puffer_ext.engines.checks import require_version
from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.runs import archives
from puffer_ext.runs.names import CHECKPOINT_FORMAT as FORMAT
from puffer_ext.runs.names import CHECKPOINT_VERSION as VERSION
from puffer_ext.runs.names import STATE_NAME
from puffer_ext.tables import say

State = dict[str, Any]


def write(run_dir: Path, state: State) -> None:
    """Write the model file and then the state, whose rename is what completes a checkpoint."""
    write_tensors(run_dir / state["model_name"], state["model_state_dict"])
    write_tensors(run_dir / STATE_NAME, {"format": FORMAT, "version": VERSION, **state})
    for leftover in run_dir.glob(f".*{PARTIAL_SUFFIX}"):  # from a process killed while writing
        leftover.unlink(missing_ok=True)


def write_tensors(path: Path, content: Any) -> None:
    buffer = io.BytesIO()  # torch.save would report a full disk as an internal error
    torch.save(content, buffer)
    with atomic_write(path) as file:
        file.write(buffer.getbuffer())


def read(run_dir: Path) -> State:
    """Return the state in a run folder, having verified its checksums and version."""
    path = run_dir / STATE_NAME
    state = load(path)
    if state is None:
        raise UsageError(
            f"{path} was not written by puffer-ext, and does not hold enough to resume. "
            "Start from that run's weights with --load-model-path."
        )
    require_version(state.get("version"), VERSION, f"{path} has checkpoint")
    return state


def unsaved_in(state: State) -> list[str]:
    """What the run was given as Python objects. The first releases did not say."""
    if "config" not in state:
        return []
    return state["config"]["unsaved"] if state["config"] else ["vecenv", "policy"]


def find_run(run: StrPath, data_dir: StrPath, env_name: str | None, quiet: bool = False) -> Path:
    """Return the folder that `--resume` names. With no env, "latest" is any env's."""
    if run != "latest":
        is_name = not Path(run).expanduser().exists() and is_run_name(run, data_dir)
        return run_folder(Path(data_dir, run) if is_name else run)
    run_dir = _latest(data_dir, env_name, quiet)[0]
    return run_dir if quiet else _chosen(run_dir / STATE_NAME).parent


def is_run_name(name: StrPath, data_dir: StrPath) -> bool:
    return Path(data_dir, name, STATE_NAME).expanduser().is_file()


def run_folder(run: StrPath) -> Path:
    """Return the run folder that a path to it or to its state file names."""
    path = Path(run).expanduser().resolve()
    run_dir = path.parent if path.name == STATE_NAME else path
    if not (run_dir / STATE_NAME).is_file():
        raise UsageError(
            f"There is no checkpoint to resume in {run}. "
            f"Give a run folder, which holds a {STATE_NAME}."
        )
    return run_dir


def run_of_weights(path: Path) -> Path | None:
    """Return the run folder that a model file lies in, or beside."""
    places = path.with_suffix(""), path.parent
    return next((place.resolve() for place in places if (place / STATE_NAME).is_file()), None)


def model_file(path: StrPath, data_dir: StrPath, env_name: str) -> Path:
    """Return the file that `--load-model-path` means. "latest" is this env's newest run."""
    if path == "latest":
        run_dir, state = _latest(data_dir, env_name)
        return _chosen(run_dir / state["model_name"])
    path = Path(path).expanduser()
    if not (path / STATE_NAME).is_file():
        return path
    model = path / read(path)["model_name"]  # unlike the state, it stays when that run goes on
    return model if model.is_file() else path / STATE_NAME


def _chosen(path: Path) -> Path:
    say(f"latest is {path}", file=sys.stderr)
    return path


def check_writable(folder: StrPath) -> None:
    """Find out now, and not at the first checkpoint, whether checkpoints can go in a folder."""
    path = Path(folder).absolute()
    existing = next(place for place in (path, *path.parents) if place.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise UsageError(
            f"Cannot save checkpoints in {folder}: {existing} is not a writable folder. "
            "Give another train.data_dir, or resume from a copy of the run."
        )


def _latest(data_dir: StrPath, env_name: str | None, quiet: bool = False) -> tuple[Path, State]:
    paths = Path(data_dir).expanduser().resolve().glob(f"*/{STATE_NAME}")
    others = set()
    for path in sorted(paths, key=lambda path: (path.stat().st_mtime_ns, path), reverse=True):
        try:
            state = load(path)
        except DamagedDataError as error:
            if not quiet:
                say(f"Passing over a run: {error}", file=sys.stderr)
            continue
        if state is not None:
            if env_name in (None, state.get("env")):
                return path.parent, state
            others.add(str(state.get("env")))
    found = f" It has runs of {', '.join(sorted(others))}." if others else ""
    raise UsageError(
        f"There is no puffer-ext checkpoint of {env_name or 'any env'} in {data_dir}.{found} "
        "Give a path in place of latest, or the right --train.data-dir."
    )


def load(path: Path, kind: str = FORMAT) -> State | None:
    """Return the file's state, or None if it is whole but another program's."""
    content = io.BytesIO(path.read_bytes())  # once, since a live run may replace the file
    try:
        archives.verify(content)
        state = torch.load(content, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:  # stock's Muon state holds Python objects
        return None
    except (zipfile.BadZipFile, EOFError, RuntimeError, ValueError) as error:
        raise DamagedDataError(
            f"{path} is damaged ({error}). "
            "A model file beside it can still start a run, with --load-model-path."
        ) from error
    return state if isinstance(state, dict) and state.get("format") == kind else None
