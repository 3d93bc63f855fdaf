"""`puffer-ext inspect PATH`: what is in this file or recording, and is it whole?"""

import io
import json
import warnings
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

from puffer_ext.cli.parser import Parser
from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.tables import printable

_MOST_LISTED = 20
_LABELS = {
    "raw_bytes": "observations, dense",
    "stored_bytes": "observations, stored",
    "file_bytes": "size on disk",
}


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="puffer-ext inspect",
        description="Describe saved arrays, a buffer or a recording, and verify every checksum.",
        epilog="The JSON always has path, whole and problems. Whatever could be read has kind, "
        "version, file_bytes, and for its observations raw_bytes, stored_bytes and ratio. Saved "
        "arrays add arrays, with each one's shape, dtype and how it is held. The others add "
        "observation_space, action_space and transitions. A buffer also has variant, capacity, "
        "envs and settings. A shard or a recording has shards, ranks, agents, steps, episode_ends "
        "and final_observations, and a recording has unfinished_files.",
    )
    parser.add_argument("path", type=Path, help="a saved file, a recording or one shard")
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")
    args = parser.parse_args(argv)
    if not args.path.exists():
        raise UsageError(
            f"{args.path} does not exist. Give a saved buffer or a recording's folder."
        )

    # Importing Gymnasium loads its plug-ins, whose complaints say nothing about this file.
    with warnings.catch_warnings(record=True), redirect_stderr(io.StringIO()):
        from puffer_ext.files.report import inspect_path

    report = inspect_path(args.path)
    print(json.dumps(report, indent=2) if args.json else _as_table(report))
    if report["problems"]:
        raise DamagedDataError("\n".join(report["problems"]))
    return 0


def _as_table(report: dict[str, Any]) -> str:
    rows = {name: value for name, value in report.items() if name != "problems"}
    rows["whole"] = rows.pop("whole")  # The verdict reads best last.
    lines = []
    for name, value in rows.items():
        label = _LABELS.get(name, name.replace("_", " "))
        for text in _as_lines(name, value):
            lines.append(f"{label:<22}{printable(text)}")
            label = ""
    return "\n".join(lines)


def _as_lines(name: str, value: Any) -> list[str]:
    if name != "arrays":
        return [_as_text(name, value)]
    lines = [
        f"{key}: {own['dtype']} {tuple(own['shape'])}, {own['held']}" for key, own in value.items()
    ]
    rest = f"and {len(lines) - _MOST_LISTED:,} more, which --json lists"
    return lines[:_MOST_LISTED] + [rest] * (len(lines) > _MOST_LISTED) or ["none"]


def _as_text(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if name == "ratio":
        return "-" if value is None else f"{value:.1f}x"
    if isinstance(value, int):
        return f"{value:,} bytes" if name.endswith("_bytes") else f"{value:,}"
    if isinstance(value, dict):
        return ", ".join(f"{key}={item}" for key, item in value.items())
    return " ".join(str(value).split()) if name.endswith("_space") else str(value)
