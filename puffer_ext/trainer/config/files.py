"""Finding and reading .ini files: upstream's, the shipped ones and the user's."""

import codecs
import configparser
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from puffer_ext.errors import UsageError, suggestion
from puffer_ext.runs.names import CONFIG_MARK, CONFIG_VERSION, RETIRED_SETTINGS
from puffer_ext.trainer.config.values import literal
from puffer_ext.trainer.upstream.library import PACKAGE_DIR

MAX_FILE_BYTES = 2**20
INCOMPLETE_MARK = "# This file cannot repeat the run, as it lacks these Python objects:"

_UPSTREAM_DIR = PACKAGE_DIR / "config"
_SECTION = re.compile(r"\[([^\[\]=,]+)\]\s*(?:[#;].*)?")
_KEY = re.compile(r"(\w[\w.\-]*)\s*[=:](.*)")
# A quoted string is matched as well, so that a "#" inside it is not taken for a comment.
_STRING_OR_COMMENT = re.compile(r"""(?<!\w)("[^"]*"|'[^']*')|(?<=\s)[#;].*""")


class Entry(NamedTuple):
    """A value that the user gave, not yet parsed."""

    name: str
    text: str
    origin: str  # "my.ini, line 3" or "--train.seed", for messages


def _read_upstream(path: Path) -> dict[str, Any]:
    parser = configparser.ConfigParser()
    parser.read(path, encoding="utf-8")
    return {
        key if section == "base" else f"{section}.{key}": literal(text)
        for section in parser.sections()
        for key, text in parser[section].items()
    }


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
    text = _read_text(path)
    mark = re.match(rf"{CONFIG_MARK}, version (\d{{1,9}})", text)
    if mark and int(mark[1]) > CONFIG_VERSION:
        raise UsageError(
            f"{path} has version {mark[1]}, and this puffer-ext reads up to version "
            f"{CONFIG_VERSION}. Upgrade puffer-ext."
        )
    lacking = re.search(f"^{INCOMPLETE_MARK}(.*)", text, re.MULTILINE)
    unsaved = lacking[1].replace(",", " ").split() if lacking else []
    entries = [own for own in _entries(text, path) if own.name not in RETIRED_SETTINGS or not mark]
    return ConfigFile(entries, bool(mark), unsaved)


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is over 1 MiB, which is too large to be an .ini config.")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise UsageError(f"{path} is not a text file. Save the config as UTF-8.")
    return re.sub("[\ufeff\u200b\x1a]", "", text)


def _entries(text: str, path: Path) -> Iterator[Entry]:
    """Yield a user's settings in order.

    configparser will not do here: it joins an indented key to the value above it, cuts a quoted
    string at "#", and cannot say which line a value came from.
    """
    section = None
    lines = enumerate(text.splitlines(), start=1)
    for number, raw in lines:
        line, origin = raw.strip(), f"{path}, line {number}"
        if not line or line.startswith(("#", ";")):
            continue
        if header := _SECTION.fullmatch(line):
            section = header[1].strip()
        elif not (setting := _KEY.fullmatch(line)):
            raise UsageError(f"{origin}: expected `[section]` or `key = value`, not {line[:80]!r}.")
        elif section is None and "." not in setting[1]:
            raise UsageError(f"{origin}: put {setting[1]!r} under a section, such as [train].")
        else:
            name = setting[1]
            if section is not None and section.lower() != "base":
                name = f"{section}.{name}"
            yield Entry(name, _whole_value(setting[2], lines, origin), origin)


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
