"""The flags of `train`, `eval` and `sweep`: one for each setting, as upstream has it."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from puffer_ext.errors import UsageError
from puffer_ext.trainer.config.files import Entry
from puffer_ext.trainer.config.values import CHOICES, OPTIONS

HELP_FLAGS = ("-h", "--help")


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def scan_flags(argv: Sequence[str]) -> tuple[list[Entry], list[str]]:
    """Split arguments into flags with their values, and the words left over.

    This comes before argparse, as the flags that exist depend on `--config`. A flag with no value
    has the text "". A value may start with one dash, as -1e-3 does.
    """
    entries, others = [], []
    words = list(argv)
    while words:
        word = words.pop(0)
        if not word.startswith("--") or word in ("--", *HELP_FLAGS):
            others.append(word)
            continue
        spelling, equals, text = word.partition("=")
        if not equals and words and not words[0].startswith("--") and words[0] not in HELP_FLAGS:
            text = words.pop(0)
        entries.append(Entry(spelling[2:], text, spelling))
    return entries, others


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. Flags are written like `--train.seed 1`; see --help.")


def check_leftovers(env_name: str, settings: dict[str, Any], words: Sequence[str]) -> None:
    """Print the help and exit if `words` ask for it, and refuse any other stray word."""
    env = "ENV" if env_name == "default" else env_name.replace("%", "%%")
    parser = _Parser(
        prog="puffer-ext",
        usage=f"puffer-ext train|eval|sweep {env} [flags]",
        description="Each flag is also a key in a --config file. Values in force are in brackets.",
    )
    groups: dict[str, Any] = {}
    for name, value in settings.items():
        section = name.partition(".")[0] if "." in name else "base"
        if section not in groups:
            groups[section] = parser.add_argument_group(f"[{section}]")
        purpose = OPTIONS[name][1] if name in OPTIONS else ""
        groups[section].add_argument(
            flag(name),
            metavar="|".join(CHOICES.get(name, "X")),
            help=f"{purpose} [{str(value)[:60]}]".replace("%", "%%"),
        )
    parser.parse_args(words)
