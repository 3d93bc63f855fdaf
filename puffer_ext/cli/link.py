"""`puffer-ext link`: make this environment's `puffer` command use compressed storage.

Upstream has no hook for its trainer class, so one import in its console script is swapped. The
script stays PufferLib's file, and falls back to upstream's entry once puffer-ext is uninstalled.
"""

import importlib
import importlib.metadata
import sys
from pathlib import Path

from puffer_ext.atomic import atomic_write
from puffer_ext.cli import main as cli
from puffer_ext.cli.parser import Parser
from puffer_ext.errors import UsageError
from puffer_ext.tables import say

# Scripts linked by earlier releases hold these bytes, so they and `puffer` below cannot change.
_STOCK = b"\nfrom pufferlib.pufferl import main\n"
_LINKED = b"""
try:  # Added by `puffer-ext link`; `puffer-ext link --undo` takes it out.
    from puffer_ext.cli.link import puffer as main
except ModuleNotFoundError as missing:
    if missing.name.partition(".")[0] != "puffer_ext":
        raise
    from pufferlib.pufferl import main
"""
_ONLY_UPSTREAM_HAS = ("autotune", "profile", "export")


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="puffer-ext link",
        description="Make `puffer train`, `eval` and `sweep` in this environment run puffer-ext's. "
        "Uninstalling puffer-ext has the same effect as --undo.",
    )
    parser.add_argument("--undo", action="store_true", help="restore upstream's `puffer` command")
    linked = not parser.parse_args(argv).undo
    changed = set_linked(linked)
    runs = "puffer-ext, with compressed storage" if linked else "upstream's PufferLib"
    say(f"{_script()} {'now' if changed else 'already'} runs {runs}.")
    return 0


def puffer() -> int:
    """What a linked `puffer` script runs."""
    if len(sys.argv) > 1 and sys.argv[1] in _ONLY_UPSTREAM_HAS:
        return importlib.import_module("puffer_ext.trainer.upstream.library").stock.main()
    return cli.main()


def is_linked() -> bool:
    script = _script()
    return script is not None and _LINKED in script.read_bytes()


def set_linked(linked: bool) -> bool:
    """Link or unlink the script, and return whether that changed it."""
    script = _script()
    if script is None:
        raise UsageError("This environment has no `puffer` command. Run `puffer-ext setup` first.")
    old, new = (_STOCK, _LINKED) if linked else (_LINKED, _STOCK)
    text = script.read_bytes()
    if new in text:
        return False
    if old not in text:
        raise UsageError(
            f"{script} is not the script that PufferLib 3 installs, so it was left as it is. "
            "Use `puffer-ext` in place of `puffer`, or run `puffer-ext setup --rebuild`."
        )
    try:
        with atomic_write(script) as file:
            file.write(text.replace(old, new))
    except OSError as error:
        raise UsageError(
            f"{error.strerror or error} Run this as its owner, or use `puffer-ext` in place of "
            "`puffer`."
        ) from error
    return True


def _script() -> Path | None:
    """PufferLib's own script, by its install record: `puffer` on PATH may be another env's."""
    for package in importlib.metadata.distributions(name="pufferlib"):
        for file in package.files or ():
            if file.name == "puffer" and (path := Path(file.locate())).is_file():
                return path.resolve()
    return None
