"""A run's config.ini, from which `train --config` repeats the run."""

import re
import warnings
from collections import defaultdict
from typing import Any

from puffer_ext.atomic import atomic_write
from puffer_ext.runs.names import CONFIG_NAME
from puffer_ext.trainer.config import gymnasium_ids
from puffer_ext.trainer.config.files import reads_back, upstream_settings
from puffer_ext.trainer.config.remembered import named_code
from puffer_ext.trainer.config.values import OPTIONS, RUN_SECTIONS, Settings, literal
from puffer_ext.trainer.vec.sizes import cores

VERSION = 1

# The new run has its own recording. vec.seed has no effect, and env_name stands for train.env.
_LEFT_OUT = {"record", "vec.seed", "train.env", "max_suggestion_cost"}
_PLAIN_WORD = re.compile(r"[A-Za-z_][\w./:+-]*")


def write_config(trainer: Any) -> None:
    path, stored = trainer.run_dir / CONFIG_NAME, trainer._remembered
    settings = stored["values"] | stored.get("first_weights", {})
    settings |= {"env_name": trainer.config["env"], "train.data_dir": str(path.parent.parent)}
    settings.setdefault("train.minibatch_size", trainer.config["minibatch_size"])
    # "auto" follows the machine's cores, and the number of workers decides the envs' seeds.
    workers = getattr(trainer.vecenv, "num_workers", None)
    if workers and settings.get("vec.num_workers") == "auto":
        settings["vec.num_workers"] = workers
        settings["vec.overwork"] = workers > cores() or settings.get("vec.overwork", False)
    try:
        with atomic_write(path) as file:
            file.write(config_text(settings, stored["unsaved"], trainer._ranks.size).encode())
    except OSError as error:  # not worth the run
        warnings.warn(str(error), stacklevel=1)


def config_text(settings: Settings, unsaved: list[str], ranks: int) -> str:
    sections: dict[str, list[str]] = defaultdict(list, {"base": []})
    unsaved, kinds = list(unsaved), upstream_settings()
    for name, value in settings.items():
        section, _, key = name.rpartition(".")
        if _is_left_out(name, settings) or section not in ("", *RUN_SECTIONS):
            continue
        if isinstance(kinds.get(name), bool):  # upstream takes the text "false" for true
            value = bool(value)
        if (text := _text(value, may_be_any=section in ("env", "policy", "rnn"))) is None:
            unsaved.append(name)
        else:
            sections[section or "base"].append(f"{key} = {text}")
    start = f"torchrun --standalone --nproc-per-node={ranks} -m puffer_ext.pufferl"
    lines = [
        f"# puffer-ext run config, version {VERSION}. To repeat the run:",
        f"#   {start if ranks > 1 else 'puffer-ext'} train --config {CONFIG_NAME}",
    ]
    if unsaved:
        lines.append(f"# It also had Python objects that no file can hold: {', '.join(unsaved)}")
    for section, entries in sections.items():
        lines += ["", f"[{section}]", *entries]
    return "\n".join([*lines, ""])


def _is_left_out(name: str, settings: Settings) -> bool:
    if name == "code_folders":
        return all(spec == gymnasium_ids.FACTORY for spec in named_code(settings).values())
    is_at_default = "." not in name and name in OPTIONS and settings[name] == OPTIONS[name][0]
    return is_at_default or name in _LEFT_OUT


def _text(value: Any, may_be_any: bool) -> str | None:
    """What reads back as that value, if anything does."""
    if isinstance(value, str):
        is_word = _PLAIN_WORD.fullmatch(value) and literal(value) == value and not may_be_any
        forms = [value] if is_word else [f'"{value}"', f"'{value}'"]
    else:
        forms = [repr(value)] if isinstance(value, float) or literal(repr(value)) == value else []
    return next(filter(reads_back, forms), None)
