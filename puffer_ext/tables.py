"""Text for a terminal, from values that users or their files chose."""

from collections.abc import Sequence
from typing import TextIO


def printable(text: str) -> str:
    """Keep it from acting on the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def say(text: object, file: TextIO | None = None) -> None:
    """Use this in place of `print` for any message that holds a name, a path or an error."""
    print("\n".join(map(printable, str(text).split("\n"))), file=file, flush=True)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A line for each row, however long, so that `grep` and `sort` work on it."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
