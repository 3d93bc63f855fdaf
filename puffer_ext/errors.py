"""The errors that the command line reports as one message, with no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

__all__ = ["DamagedDataError", "UsageError"]


class UsageError(ValueError):
    """A value that the user gave cannot work. The message names the value and the fix."""


class DamagedDataError(ValueError):
    """Stored bytes are not what was written."""


class DivergedError(FloatingPointError):
    """A policy's weights are no longer finite."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the known word nearest to `word`, or "" if none is near."""
    nearest = get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
