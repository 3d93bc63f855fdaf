"""Finding and reading .ini files: upstream's, the shipped ones and the user's."""

import re
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from puffer_ext.errors import UsageError, suggestion
from puffer_ext.runs.ini import Entry, entries_of, literal, read_text
from puffer_ext.runs.names import CONFIG_MARK, CONFIG_VERSION, RETIRED_SETTINGS
from puffer_ext.trainer.upstream.library import PACKAGE_DIR

INCOMPLETE_MARK = "# This file cannot repeat the run, as it lacks these Python objects:"

_UPSTREAM_DIR = PACKAGE_DIR / "config"


def _read_upstream(path: Path) -> dict[str, Any]:
    entries = entries_of(read_text(path), path, wraps=True)
    return {entry.name.lower(): literal(entry.text) for entry in entries}


@cache
def upstream_envs() -> dict[str, Path]:
    """Map each env that PufferLib has a config for to that config's file."""
    return {
        env: path
        for path in sorted(_UPSTREAM_DIR.rglob("*.ini"))
        for env in str(_read_upstream(path).get("env_name") or "").split()
    }


def upstream_settings(env_name: str | None = None) -> dict[str, Any]:
    """Return the settings in PufferLib's file for an env or, with no name, in its default.ini."""
    return _read_upstream(upstream_envs()[env_name] if env_name else _UPSTREAM_DIR / "default.ini")


def find_config(name: str) -> Path:
    """Return the file that `--config` means: a path, or else the name of a shipped config."""
    path = Path(name).expanduser()
    shipped = {p.stem: p for p in Path(str(files("puffer_ext.configs"))).glob("*.ini")}
    if path.exists() and not path.is_dir():
        return path
    if path.stem in shipped and path.parent in (Path(), Path("configs")):
        return shipped[path.stem]
    nearby = [*shipped, *(str(p) for p in path.parent.glob("*.ini"))]
    raise UsageError(
        f"--config {name!r} is neither a file nor a shipped config "
        f"({', '.join(sorted(shipped))}).{suggestion(name, nearby)}"
    )


class ConfigFile(NamedTuple):
    entries: list[Entry]
    is_of_a_run: bool  # then it names all that differs from PufferLib's defaults
    unsaved: list[str]  # what that run could not write in it


def read_config(path: Path) -> ConfigFile:
    text = read_text(path)
    mark = re.match(rf"{CONFIG_MARK}, version (\d{{1,9}})", text)
    if mark and int(mark[1]) > CONFIG_VERSION:
        raise UsageError(
            f"{path} has version {mark[1]}, and this puffer-ext reads up to version "
            f"{CONFIG_VERSION}. Upgrade puffer-ext."
        )
    lacking = re.search(f"^{INCOMPLETE_MARK}(.*)", text, re.MULTILINE)
    unsaved = lacking[1].replace(",", " ").split() if lacking else []
    entries = [
        own for own in entries_of(text, path) if own.name not in RETIRED_SETTINGS or not mark
    ]
    return ConfigFile(entries, bool(mark), unsaved)
