"""Running a recipe from examples/, and its uncompressed twin."""

import re
import runpy
import sys
from pathlib import Path
from unittest import mock

EXAMPLES = Path(__file__).parents[2] / "examples"


def twin_of(name, folder, imports=""):
    """A copy in which the one changed line is what its comment says that it was."""
    text, changed = re.subn(r"# was: (.*)\n.*", r"\1", (EXAMPLES / name).read_text())
    assert changed == 1
    path = folder / f"stock_{name}"
    path.write_text(f"{imports}\n{text}")
    return path


def run_both(name, folder, *arguments, imports=""):
    """The globals that the recipe leaves, and those of its twin."""
    with mock.patch.object(sys, "argv", [name, *map(str, arguments)]):
        scripts = EXAMPLES / name, twin_of(name, folder, imports)
        return [runpy.run_path(str(script), run_name="__main__") for script in scripts]
