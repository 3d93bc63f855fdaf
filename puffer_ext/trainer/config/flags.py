"""The flags of `train`, `eval` and `sweep`: one for each setting, as upstream has it."""

from collections.abc import Sequence

from puffer_ext.runs.ini import Entry
from puffer_ext.trainer.config.values import BOOLEANS, OPTIONS

HELP_FLAGS = ("-h", "--help", "--help-all")


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


_SWITCHES = {
    flag(name) for name, (value, _) in OPTIONS.items() if value is False and "." not in name
}


def scan_flags(argv: Sequence[str]) -> tuple[list[Entry], list[str]]:
    """Split arguments into flags with their values, and the words left over.

    argparse will not do, as the flags that exist depend on `--config`. A flag with no value has the
    text "". A value may start with one dash, as -1e-3 does.
    """
    entries, others = [], []
    words = list(argv)
    while words:
        word = words.pop(0)
        if not word.startswith("--") or word in ("--", *HELP_FLAGS):
            others.append(word)
            continue
        spelling, equals, text = word.partition("=")
        if not equals and words and _is_value_of(spelling, words[0]):
            text = words.pop(0)
        entries.append(Entry(spelling[2:], text, spelling))
    return entries, others


def _is_value_of(spelling: str, word: str) -> bool:
    if spelling in _SWITCHES:  # so that `eval --json RUN_DIR` finds its run
        return word.strip("'\"").lower() in (*BOOLEANS, "0", "1")
    return not word.startswith("--") and word not in HELP_FLAGS
