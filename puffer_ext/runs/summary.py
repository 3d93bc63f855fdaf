"""What `puffer-ext runs` says of each run, and the settings in which they differ."""

import io
import json
import math
import pickle
import zipfile
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from puffer_ext.runs import archives, ini, names
from puffer_ext.runs.liveness import is_running
from puffer_ext.runs.masking import masked

_RUN_FILES = names.CONFIG_NAME, names.METRICS_NAME, names.STATE_NAME
_TAIL_BYTES = 64 << 10
_UNSAID = {"ranks": 1, **names.BEFORE_THEY_WERE_SETTINGS}  # only a checkpoint has the ranks
# Settings that start so say where a run's files and logs go, or belong to other commands.
_NOT_COMPARED = (
    *("code_folders", "env_name", "record", "train.data_dir", "train.env", "vec.seed"),
    *("neptune", "tensorboard", "wandb", "max_runs", "max_suggestion_cost"),
    *("episodes", "fps", "gif_path", "max_steps", "render_mode", "save_frames"),
)


@dataclass
class Run:
    name: str
    folder: str
    env: str | None = None
    steps: int | None = None
    metric: str | None = None
    score: float | None = None
    ratio: float | None = None
    saved_bytes: int | None = None
    state: str = "unsaved"
    problem: str | None = None
    differences: dict[str, Any] = field(default_factory=dict)


def runs_in(folder: Path) -> list[Run]:
    """Those directly in it, by name. It may also be one run's own folder."""
    places = sorted(filter(_is_run, folder.iterdir())) or [folder] * _is_run(folder)
    found = [_read(place) for place in places]
    by_env = defaultdict(list)
    for run, settings in found:
        if settings:
            by_env[run.env].append((run, settings))
    for alike in by_env.values():
        for name in sorted({name for _, settings in alike for name in settings}):
            values = [settings.get(name, _UNSAID.get(name)) for _, settings in alike]
            if not name.startswith(_NOT_COMPARED) and any(own != values[0] for own in values):
                for (run, _), value in zip(alike, values, strict=True):
                    run.differences[name] = value
    return [run for run, _ in found]


def _is_run(folder: Path) -> bool:
    with suppress(OSError):
        return any((folder / name).is_file() for name in _RUN_FILES)
    return False


def _read(folder: Path) -> tuple[Run, dict[str, Any]]:
    run, settings = Run(folder.resolve().name, str(folder)), dict[str, Any]()
    is_live = is_running(folder)
    readers = (_add_config, _add_logs, _add_checkpoint)
    files = {folder / name: read for name, read in zip(_RUN_FILES, readers, strict=True)}
    models = [names.final_weights(folder.resolve()), *sorted(folder.glob("model_*.pt"))]
    for path, read in (dict.fromkeys(models, _check_model) | files).items():
        try:
            if path.is_file():
                read(path, run, settings, is_live)
        except Exception as error:  # damaged bytes can make these readers raise anything
            run.problem = f"{path.name}: {str(error).partition(chr(10))[0][:200] or repr(error)}"
    run.state = "damaged" if run.problem else "running" if is_live else run.state
    return run, masked(settings)  # earlier releases stored secrets


def _check_model(path: Path, run: Run, settings: dict[str, Any], is_live: bool) -> None:
    with path.open("rb") as file:
        archives.verify(file)


def _add_config(path: Path, run: Run, settings: dict[str, Any], is_live: bool) -> None:
    for name, text, _ in ini.entries_of(ini.read_text(path), Path(path.name)):
        value = ini.literal(names.decoded(text) or text)
        settings[name] = json.loads(json.dumps(value, default=str))
    settings.setdefault("train.use_rnn", settings.get("rnn_name") is not None)
    run.env = str(settings.get("env_name", "")) or None


def _add_logs(path: Path, run: Run, settings: dict[str, Any], is_live: bool) -> None:
    with path.open("rb") as file:
        start = file.seek(max(0, file.seek(0, io.SEEK_END) - _TAIL_BYTES))
        lines = file.read().split(b"\n")[bool(start) : -1]  # either end may be cut off
    logs = [json.loads(line) for line in lines if line.strip()]
    if not logs:
        return
    last = logs[-1]
    run.steps, run.ratio = int(last["agent_steps"]), float(last["memory/ratio"])
    run.saved_bytes = int(last["memory/raw_bytes"] - last["memory/held_bytes"])
    for metric in names.SCORE_NAMES:
        if scores := [own for log in logs if (own := log.get(f"environment/{metric}")) is not None]:
            run.metric, run.score = metric, float(scores[-1])
            return


def _add_checkpoint(path: Path, run: Run, settings: dict[str, Any], is_live: bool) -> None:
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        archives.verify(file)
        (outline,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        state = _WithoutObjects(io.BytesIO(archive.read(outline))).load()
    if state.get("format") != names.CHECKPOINT_FORMAT:
        run.state, run.steps = "stock", int(state["global_step"])
        return
    if state["version"] != names.CHECKPOINT_VERSION:
        run.state = "newer"
        return
    fixed = state["settings"]
    stored = fixed.get("keywords", {}) | {name: fixed[name] for name in fixed if "." in name}
    stored |= (state.get("config") or {}).get("values", {})
    if not settings:  # the first releases wrote no config.ini
        settings.update(json.loads(json.dumps(stored, default=str)))
    settings["ranks"] = fixed["ranks"]
    run.env = str(state["env"])
    if not is_live:  # the logs also count the final evaluation, and steps that were not saved
        run.steps = int(state["global_step"] * fixed["ranks"])
    # The first releases did not say.
    is_past_total = state["global_step"] >= stored.get("train.total_timesteps", math.inf)
    run.state = "finished" if state.get("finished", is_past_total) else "stopped"


class _Inert(dict[Any, Any]):
    """Stands in for every class and function in a checkpoint, so that reading it runs no code."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __call__(self, *arguments: Any) -> "_Inert":
        return self

    def __setstate__(self, state: Any) -> None:
        pass


class _WithoutObjects(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _Inert

    def persistent_load(self, saved_id: Any) -> None:
        """That is how torch refers to a tensor's bytes."""
