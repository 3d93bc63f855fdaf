"""Files of one JSON object a line, which grow as a run goes on."""

import json
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any


def dumps(entry: Mapping[str, Any]) -> str:
    """JSON has no NaN or infinity, so those values become null."""
    return json.dumps({name: _or_null(value) for name, value in entry.items()})


def append(path: Path, entry: Mapping[str, Any]) -> None:
    """Add a line, in place of a last one that a kill or a full disk cut off."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        if file.read(1) not in (b"", b"\n"):
            file.seek(0)
            before, newline, last = file.read().rpartition(b"\n")
            if _is_whole(last):  # an editor dropped the line's end
                file.write(b"\n")
            else:
                file.truncate(len(before + newline))
        file.write(f"{dumps(entry)}\n".encode())


def drop_last(path: Path, is_stale: Callable[[Any], bool]) -> None:
    """Remove the entries at the end that `is_stale` picks, and a last line that is cut off."""
    with suppress(FileNotFoundError), path.open("r+b") as file:
        lines = file.readlines()
        if lines and not lines[-1].endswith(b"\n") and not _is_whole(lines[-1]):
            lines.pop()
        while lines and _is_whole(lines[-1]) and is_stale(json.loads(lines[-1])):
            lines.pop()
        file.truncate(sum(map(len, lines)))


def read(path: Path) -> list[Any]:
    """Return the lines' values, less a last one that is cut off. Other damage is a ValueError."""
    *lines, last = path.read_bytes().split(b"\n")
    return [json.loads(line) for line in [*lines, *[last] * _is_whole(last)] if line.strip()]


def _is_whole(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True


def _or_null(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
