"""`puffer-ext runs [DIR]`: how did each run do, and how do they differ?"""

import json
from dataclasses import asdict
from pathlib import Path

from puffer_ext.cli.parser import Parser
from puffer_ext.errors import UsageError
from puffer_ext.memory.limits import size_text
from puffer_ext.runs.summary import Run, runs_in
from puffer_ext.tables import say, table

_HEADER = "name", "env", "steps", "score", "memory saved", "state", "differs in"


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="puffer-ext runs",
        description="List the runs in a folder, and the settings in which an env's runs differ.",
    )
    parser.add_argument(
        "folder", nargs="?", default="experiments", metavar="DIR", help="[%(default)s]"
    )
    parser.add_argument("--json", action="store_true", help="print the runs as one JSON list")
    args = parser.parse_args(argv)
    folder = Path(args.folder).expanduser()
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder. Give the one that train.data_dir named.")
    runs = runs_in(folder)
    if args.json:
        print(json.dumps([asdict(run) for run in runs], indent=2))
    elif not runs:
        say(f"There is no run in {folder}.")
    else:
        print(table(_HEADER, [_row(run) for run in runs]))
        for run in runs:
            if run.problem:
                say(f"{run.name} is damaged in {run.problem}")
    return 0


def _row(run: Run) -> list[str]:
    saved = run.saved_bytes
    return [
        run.name,
        run.env or "-",
        "-" if run.steps is None else f"{run.steps:,}",
        "-" if run.score is None else f"{run.score:.5g}",
        "-" if saved is None else f"{size_text(max(saved, 0))} ({run.ratio:.1f}x)",
        run.state,
        " ".join(f"{name}={_short(value)}" for name, value in run.differences.items()),
    ]


def _short(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
