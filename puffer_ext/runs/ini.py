"""The one reader of .ini files: PufferLib's, the user's and a run's own.

configparser will not do: it joins an indented key to the value above it, cuts a quoted string at
"#", and cannot say which line a value came from.
"""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from puffer_ext.errors import UsageError

MAX_FILE_BYTES = 2**20

_SECTION = re.compile(r"\[([^\[\]=,]+)\]\s*(?:[#;].*)?")
_KEY = re.compile(r"(\w[\w.\-]*)\s*[=:](.*)")
# A quoted string is matched as well, so that a "#" inside it is not taken for a comment.
_STRING_OR_COMMENT = re.compile(r"""(?<!\w)("[^"]*"|'[^']*')|(?<=\s)[#;].*""")


class Entry(NamedTuple):
    """A value that the user gave, not yet parsed."""

    name: str
    text: str
    origin: str  # "my.ini, line 3" or "--train.seed", for messages


def literal(text: str) -> Any:
    """Read a value as upstream does: a Python literal, or else the text itself."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text


def read_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is over 1 MiB, which is too large to be an .ini config.")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save the config as UTF-8.") from None
    if "\0" in text:  # as in UTF-16 with no byte order mark
        raise UsageError(f"{path} is not a text file. Save the config as UTF-8.")
    return re.sub("[\ufeff\u200b\x1a]", "", text)


def entries_of(text: str, path: Path, wraps: bool = False) -> list[Entry]:
    """Return the settings in order.

    With `wraps`, as in PufferLib's files, an indented line with no key adds to the value above it.
    """
    section, entries = None, list[Entry]()
    lines = enumerate(text.splitlines(), start=1)
    for number, raw in lines:
        line, origin = raw.strip(), f"{path}, line {number}"
        if not line or line.startswith(("#", ";")):
            continue
        if header := _SECTION.fullmatch(line):
            section = header[1].strip()
        elif not (setting := _KEY.fullmatch(line)):
            if not (wraps and entries and raw[0].isspace()):
                raise UsageError(
                    f"{origin}: expected `[section]` or `key = value`, not {line[:80]!r}."
                )
            entries[-1] = entries[-1]._replace(text=f"{entries[-1].text} {line}".strip())
        elif section is None and "." not in setting[1]:
            raise UsageError(f"{origin}: put {setting[1]!r} under a section, such as [train].")
        else:
            name = setting[1]
            if section is not None and section.lower() != "base":
                name = f"{section}.{name}"
            entries.append(Entry(name, _whole_value(setting[2], lines, origin), origin))
    return entries


def _whole_value(first: str, lines: Iterator[tuple[int, str]], origin: str) -> str:
    """Return a value without its comment, taking more lines while a list or dict is open."""
    parts: list[str] = []
    depth, line = 0, first
    while True:
        parts.append(_STRING_OR_COMMENT.sub(lambda match: match[1] or "", line).strip())
        code = _STRING_OR_COMMENT.sub("", parts[-1])
        depth += sum(map(code.count, "[({")) - sum(map(code.count, "])}"))
        if depth <= 0 or not parts[0].startswith(("[", "(", "{")):
            return " ".join(parts)
        following = next(lines, None)
        if following is None:
            raise UsageError(f"{origin}: the bracket that opens this value is never closed.")
        line = f" {following[1]}"


def reads_back(text: str) -> bool:
    """Whether a file can hold that value as it is. Its strings have no escapes."""
    with suppress(UsageError):
        return text.isprintable() and _whole_value(text, iter(()), "") == text
    return False
