"""Keeping secrets out of whatever a run stores, prints or sends."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

SECRET = "<secret>"


def is_secret(name: object) -> bool:
    letters = str(name).lower().replace("_", "").replace("-", "")
    return letters.endswith(("apikey", "token", "secret", "password"))


def masked(value: Any, name: object = "") -> Any:
    """Return a copy with a marker for each secret, however deep in dicts and lists it lies."""
    is_blank = value is None or isinstance(value, bool) or (isinstance(value, str) and not value)
    if is_secret(name) and not is_blank:
        return SECRET
    if isinstance(value, dict):
        return {key: masked(item, key) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(masked, value))
    return value


def scrubbed(text: str, value: Any, name: object = "") -> str:
    """Take the secrets in `value` out of a message, as an error may quote an env's arguments."""
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else ((name, item) for item in value)
        for key, item in items:
            text = scrubbed(text, item, key)
    elif masked(value, name) is SECRET:
        text = text.replace(str(value), SECRET)
    return text


@contextmanager
def command_line_hidden() -> Iterator[None]:
    """wandb sends the program's arguments as it starts, and they may hold a secret."""
    with patch.object(sys, "argv", sys.argv[:1]):
        yield
