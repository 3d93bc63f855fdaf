"""The errors that the command line reports as one message, with no traceback, and warnings."""

import sys
import warnings
from collections.abc import Iterable
from difflib import get_close_matches
from types import FrameType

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


def warn_caller(message: str) -> None:
    """Warn at the nearest line that is neither ours nor in a library that only passed it on."""
    passing = ("puffer_ext", "sb3_bridge", "numpy", "torch", "stable_baselines3")
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in passing:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
