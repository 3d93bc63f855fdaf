"""A run may be a stranger's, so what it stores does not decide where code is imported from."""

import os
import sys
from pathlib import Path

from puffer_ext.errors import UsageError
from puffer_ext.trainer.config.code import refuse_standard_library
from puffer_ext.trainer.config.flags import flag
from puffer_ext.trainer.config.values import Settings

_MODULE_SUFFIXES = (".py", ".pyc", ".so", ".pyd")


def trusted_folders(stored: list[str], run_dir: Path) -> list[str]:
    """Keep those in the working directory, unless they would make the run's files importable.

    A link in the working directory is the user's own, wherever else it leads.
    """
    places = [Path(os.path.abspath(folder)) for folder in stored]
    return [
        str(place)
        for place in places
        if place.is_relative_to(Path.cwd())
        and place.resolve() != run_dir.parent
        and not any(step.resolve().is_relative_to(run_dir) for step in (place, *place.parents))
    ]


def check_modules(code: Settings, folders: list[str], run_dir: Path) -> None:
    """Refuse stored names of modules that importing could find in the run's own folder."""
    has_code = any(
        path.suffix in _MODULE_SUFFIXES or path.is_symlink() for path in run_dir.rglob("*")
    )
    for name, spec in code.items():
        parts = spec.partition(":")[0].split(".")
        refuse_standard_library(parts[0], name, spec)
        places = (
            Path(folder, *parts[:depth]).resolve()
            for folder in (".", *folders, *sys.path)
            for depth in range(len(parts) + 1)
        )
        if has_code and any(place.is_relative_to(run_dir) for place in places):
            raise UsageError(
                f"{name} {spec!r} could import from the run's own folder, {run_dir}. If you trust "
                f"that code, give `{flag(name)} {spec}` or `--code-folders FOLDER` yourself."
            )
