"""A run's config.ini, from which `train --config` repeats the run."""

import re
import shlex
import warnings
from collections import defaultdict
from typing import Any

from puffer_ext.atomic import atomic_write
from puffer_ext.runs.ini import literal, reads_back
from puffer_ext.runs.names import CONFIG_MARK, CONFIG_NAME, CONFIG_VERSION, encoded, is_our_config
from puffer_ext.tables import printable
from puffer_ext.trainer.config import gymnasium_ids
from puffer_ext.trainer.config.files import INCOMPLETE_MARK, upstream_envs, upstream_settings
from puffer_ext.trainer.config.remembered import named_code
from puffer_ext.trainer.config.values import KEYWORD_SECTIONS, OPTIONS, Settings
from puffer_ext.trainer.processes import launch_command
from puffer_ext.trainer.vec.sizes import cores

# The new run has its own recording. vec.seed has no effect, and env_name stands for train.env.
_LEFT_OUT = {"record", "vec.seed", "train.env", "max_suggestion_cost"}
_PLAIN_WORD = re.compile(r"[A-Za-z_][\w./:+-]*")


def write_config(trainer: Any) -> None:
    path, stored, config = trainer.run_dir / CONFIG_NAME, trainer._remembered, trainer.config
    settings = stored["values"] | stored.get("first_weights", {})
    settings |= {"env_name": config["env"], "train.data_dir": str(config["data_dir"])}
    settings.setdefault("train.minibatch_size", config["minibatch_size"])
    # "auto" follows the machine's cores, and the number of workers decides the envs' seeds.
    workers = getattr(trainer.vecenv, "num_workers", None)
    if workers and settings.get("vec.num_workers") == "auto":
        settings["vec.num_workers"] = workers
        settings["vec.overwork"] = workers > cores() or settings.get("vec.overwork", False)
    command = f"{launch_command(trainer._ranks.size)} train --config {shlex.quote(str(path))}"
    notes = [f"To repeat the run: {printable(command)}"]
    if stored.get("was_resumed"):
        notes.append("It was resumed, so a run that never stops will give other weights.")
    try:
        if path.exists() and not is_our_config(path):
            note = f"{path} is a file of your own, so it is left as it is."
            warnings.warn(printable(note), stacklevel=1)
            return
        with atomic_write(path) as file:
            file.write(config_text(settings, stored["unsaved"], notes).encode())
    except OSError as error:  # not worth the run
        warnings.warn(printable(str(error)), stacklevel=1)


def config_text(settings: Settings, unsaved: list[str], notes: list[str]) -> str:
    sections: dict[str, list[str]] = defaultdict(list, {"base": []})
    unsaved, known = list(unsaved), upstream_settings() | dict.fromkeys(OPTIONS)
    if settings["env_name"] in upstream_envs() and not settings.get("env_factory"):
        known = upstream_settings(settings["env_name"]) | known
    takes_any = (*KEYWORD_SECTIONS, *["train"] * bool(settings.get("trainer_class")))
    for name, value in settings.items():
        section, _, key = name.rpartition(".")
        if _is_left_out(name, settings) or name.startswith("sweep."):
            continue
        if isinstance(known.get(name), bool) and section not in KEYWORD_SECTIONS:
            value = bool(value)  # upstream takes the text "false" for true
        if (text := _text(value, may_be_any=section in KEYWORD_SECTIONS)) is None:
            unsaved.append(name)
        else:  # a key that only the user's script knows would be refused
            mark = "" if name in known or section in takes_any else "# "
            sections[section or "base"].append(f"{mark}{key} = {text}")
    lines = [f"{CONFIG_MARK}, version {CONFIG_VERSION}", *(f"# {note}" for note in notes)]
    if unsaved:
        lines.append(f"{INCOMPLETE_MARK} {', '.join(unsaved)}")
    for section, entries in sections.items():
        lines += ["", f"[{section}]", *entries]
    return "\n".join([*lines, ""])


def _is_left_out(name: str, settings: Settings) -> bool:
    if name == "code_folders":
        return all(spec == gymnasium_ids.FACTORY for spec in named_code(settings).values())
    if name == "train.use_rnn":  # so that it goes on following rnn_name
        return settings[name] == (settings.get("rnn_name") is not None)
    is_at_default = "." not in name and name in OPTIONS and settings[name] == OPTIONS[name][0]
    return is_at_default or name in _LEFT_OUT


def _text(value: Any, may_be_any: bool) -> str | None:
    """What reads back as that value, if anything does."""
    if isinstance(value, str):
        is_word = _PLAIN_WORD.fullmatch(value) and literal(value) == value and not may_be_any
        forms = [value] if is_word else [f'"{value}"', f"'{value}'"]
    else:
        forms = [repr(value)] if isinstance(value, float) or literal(repr(value)) == value else []
    if literal(repr(value)) == value:
        forms.append(encoded(repr(value)))
    return next(filter(reads_back, forms), None)
