"""What each setting may hold, and how text from a file or a flag becomes its value.

A setting is named by its dotted path, as in "train.seed"; those of `[base]` have no prefix.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from puffer_ext.codec import parse_method
from puffer_ext.errors import UsageError, suggestion
from puffer_ext.runs.ini import literal
from puffer_ext.runs.masking import SECRET
from puffer_ext.runs.names import decoded

Settings = dict[str, Any]  # by dotted name

# Settings that are in none of upstream's .ini files: name -> (default, help).
OPTIONS: dict[str, tuple[Any, str]] = {
    "config": (None, "An .ini file, or the name of a shipped config. Flags override it."),
    "env_factory": (None, "module:attribute of a function that returns your env"),
    "policy_class": (None, "module:attribute of your policy's class"),
    "trainer_class": (None, "module:attribute of your subclass of PuffeRL"),
    "code_folders": (None, "A list of more folders in which those modules may lie"),
    "run_name": (None, "The name of the run's folder, in place of a number"),
    "resume": (None, "A run folder or a sweep's results to go on with, or 'latest'"),
    "record": (None, "A folder to record the experience in"),
    "episodes": (100, "The least number of episodes that eval scores"),
    "deterministic": (False, "Have eval take the most likely action, and not a sample"),
    "json": (False, "Print eval's result as one JSON object"),
    "max_steps": (100_000, "The most steps that each env takes in eval"),
    "max_runs": (200, "The number of trials in a sweep"),
    "load_model_path": (None, "A model file to start from, or 'latest' for this env's newest"),
    "load_id": (None, "A wandb run whose model to start from"),
    "render_mode": ("auto", "'auto' shows the env if there is a screen; 'None' never does"),
    "save_frames": (0, "The number of frames that eval saves as a GIF"),
    "gif_path": ("eval.gif", "Where to save the GIF"),
    "fps": (15.0, "Frames a second, on screen and in the GIF"),
    "tensorboard": (False, "Write the logs for TensorBoard too, in the run's folder"),
    "wandb": (False, "Log to wandb"),
    "wandb_project": ("pufferlib", ""),
    "wandb_group": ("debug", ""),
    "local_rank": (0, "Set by some torch launchers"),
    "tag": (None, "A tag for the wandb run"),
    "sweep.only": (None, "The settings to vary, with commas between them, in place of all"),
    "vec.overwork": (False, "Allow more workers than cores"),
    "train.compression": ("auto", "How observations are stored: auto, delta, none, zstd3, ..."),
    "train.rewards": ("clamp", "scale them by the largest so far, or clamp them to -1..1"),
    "train.truncations": ("ignore", "bootstrap where a time limit ends an episode, or ignore"),
    "train.decode": ("auto", "Where batches are decoded"),
    "train.final_eval_epochs": (32, "Rollouts that score the policy after training"),
    "train.use_rnn": (False, "Keep recurrent state. It follows rnn_name unless you set it."),
}

# Keyword arguments of the env and the policy, whose signatures decide what is valid.
KEYWORD_SECTIONS = ("env", "policy", "rnn")
RUN_SECTIONS = ("vec", *KEYWORD_SECTIONS, "train")

RANGE_KEYS = ("distribution", "min", "max", "mean", "scale")

CHOICES = {
    "render_mode": ("auto", "human", "ansi", "rgb_array", "raylib", "None"),
    "vec.backend": ("Serial", "Multiprocessing", "PufferEnv", "Ray"),
    "train.optimizer": ("adam", "muon"),
    "train.precision": ("float32", "bfloat16"),
    "train.rewards": ("scale", "clamp"),
    "train.truncations": ("bootstrap", "ignore"),
    "train.decode": ("auto", "host", "device"),
    "sweep.method": ("Protein", "ParetoGenetic", "Random"),
    "sweep.goal": ("maximize", "minimize"),
}
_DISTRIBUTIONS = ("uniform", "int_uniform", "uniform_pow2", "log_normal", "logit_normal")

_MAY_BE_AUTO = ("vec.num_workers", "vec.batch_size", "train.batch_size", "train.bptt_horizon")
_MAY_BE_ZERO = (
    "sweep.downsample",
    "save_frames",
    "local_rank",
    "vec.seed",
    "train.seed",
    "train.final_eval_epochs",
)
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_QUOTES = ('""', "''", "\u201c\u201d", "\u2018\u2019")


class AtMost(int):
    """A default size that may shrink to fit. A number that the user puts in its place may not."""


def forks_sections(args: Mapping[str, Any]) -> dict[str, Any]:
    """The sections that only a fork's configs have, such as PufferDrive's [eval]."""
    others = (name for name in args if name not in (*RUN_SECTIONS, "sweep"))
    return {name: args[name] for name in others if isinstance(args[name], Mapping)}


def listed_names(names: str | Sequence[str] | None) -> list[str]:
    """Read a list of settings, which in a file or a flag has commas or spaces between them."""
    text = names if isinstance(names, str) else " ".join(names or ())
    return text.replace(",", " ").replace("-", "_").split()


def parse_value(name: str, text: str, default: Any, is_own: bool = False) -> Any:
    """Return `text` as a value of the kind that `default` is, or raise UsageError with why not.

    `is_own` marks a setting that only the user's trainer knows.
    """
    text = text.strip()
    bare = text[1:-1] if len(text) > 1 and text[0] + text[-1] in _QUOTES else text
    section, _, key = name.rpartition(".")
    if bare == SECRET:
        return bare
    if source := decoded(text):
        return literal(source)
    if name in CHOICES:
        return _choice(bare, CHOICES[name])
    if name == "train.compression":
        return str(parse_method(bare))
    if name == "run_name" and text != "None":  # a run may well be called "none"
        return bare
    if name == "code_folders":
        folders = literal(text)
        return [*map(str, folders)] if isinstance(folders, list | tuple) else [bare]
    if section.startswith("sweep."):
        if key == "distribution":
            return _choice(bare, _DISTRIBUTIONS)
        return bare.lower() if key == "scale" and bare.lower() in ("auto", "time") else _real(bare)
    if isinstance(default, bool):
        return _boolean(bare)
    if is_own or section.partition(".")[0] not in ("", "vec", "train", "sweep"):
        return _keyword(text, bare, default)
    if name == "vec.batch_size" and bare.lower() == "all":
        return "all"
    if name in _MAY_BE_AUTO:
        return "auto" if bare.lower() == "auto" else _whole(bare, least=1)
    if name == "train.update_epochs":  # a fraction learns from part of the batch
        return _real(bare)
    if isinstance(default, int):
        return _whole(bare, least=0 if name in _MAY_BE_ZERO else 1)
    if isinstance(default, float):
        return float(_real(bare))
    if default is None and bare.lower() in ("none", "null", ""):
        return None
    if not bare:
        raise UsageError("a value is needed.")
    return bare.lower() if name == "train.device" else bare


def _choice(text: str, choices: tuple[str, ...]) -> str:
    for choice in choices:
        if choice.lower() == text.lower():
            return choice
    raise UsageError(f"expected one of {', '.join(choices)}.{suggestion(text, choices)}")


def _boolean(text: str) -> bool:
    try:
        return {**BOOLEANS, "1": True, "0": False}[text.lower()]
    except KeyError:
        raise UsageError("expected true or false.") from None


def _number(text: str) -> int | float | None:
    """Return an int wherever the text spells one, as "1e6" does; None if it is no number."""
    text = text.replace("\u2212", "-")
    try:
        return int(text)
    except ValueError:
        pass
    try:
        value = float(text)
    except ValueError:
        return None
    return int(value) if "e" in text.lower() and value.is_integer() and value < 2**53 else value


def _real(text: str) -> int | float:
    value = _number(text)
    if value is None or abs(value) > 1e308 or math.isnan(value):
        raise UsageError("expected a number, written like 0.5, 1e6 or 1_000_000.")
    return value


def _whole(text: str, least: int) -> int:
    value = _real(text)
    if value != int(value) or not least <= value < 2**63:
        raise UsageError(f"expected a whole number from {least} up, and below 2**63.")
    return int(value)


def _keyword(text: str, bare: str, default: Any) -> Any:
    """Read an argument of the env or policy, which may be any literal and may have no default."""
    if isinstance(default, str):
        return None if text == "None" else bare
    if isinstance(default, int | float) and not text.startswith(("[", "(", "None")):
        value = _real(bare)
        return type(default)(value) if value == int(value) else value
    if bare != text:
        return bare
    if re.fullmatch(r"[-+]?[\d.]+(,\d+)+(\.\d+)?", text):
        raise UsageError("write a number like 0.5 or 1_000, or a list like [1, 2].")
    if text.lower() in BOOLEANS:
        return BOOLEANS[text.lower()]
    number = _number(text)
    return literal(text) if number is None else number
