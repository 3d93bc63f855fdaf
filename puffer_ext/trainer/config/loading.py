"""`load_config`: upstream's defaults, then the user's file, then the user's flags."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from puffer_ext.errors import UsageError, suggestion
from puffer_ext.trainer.config.files import (
    Entry,
    find_config,
    read_config,
    upstream_envs,
    upstream_settings,
)
from puffer_ext.trainer.config.flags import HELP_FLAGS, check_leftovers, flag, scan_flags
from puffer_ext.trainer.config.values import (
    CHOICES,
    KEYWORD_SECTIONS,
    OPTIONS,
    RANGE_KEYS,
    AtMost,
    parse_value,
)
from puffer_ext.trainer.vec.sizes import cores_per_rank, serial_size

Settings = dict[str, Any]  # by dotted name

_SECTIONS = ("base", "vec", *KEYWORD_SECTIONS, "train", "sweep")


def load_config(env_name: str, argv: Sequence[str] | None = None) -> dict[str, Any]:
    """Return the nested settings for an env, in the shape that upstream's `load_config` gives.

    `argv` holds flags, as on the command line. Without it, the program's arguments are its own:
    only those that spell a setting with its section, as `--train.seed 1` does, are read.
    """
    flags, leftovers = scan_flags(sys.argv[1:] if argv is None else argv)
    if argv is None:
        flags, leftovers = [entry for entry in flags if "." in entry.name], []
    file_name = _last(flags, "config")
    path = find_config(file_name) if file_name else None
    from_file = list(read_config(path)) if path else []

    general = upstream_settings() | {name: default for name, (default, _) in OPTIONS.items()}
    defaults = general | _env_defaults(env_name, [*from_file, *flags])
    if argv is None:
        known = {_fold(name) for name in defaults}
        flags = [entry for entry in flags if _fold(entry.name) in known]

    # Kinds come from default.ini where it has the setting: an env's file may say 0 for a float.
    kinds = defaults | general
    given = _parse(from_file, kinds, is_file=True) | _parse(flags, kinds, is_file=False)
    _check_env_name(env_name, given)
    settings = _fit_defaults(defaults, given) | given
    settings["config"] = str(path.absolute()) if path else None
    settings.setdefault("train.use_rnn", settings["rnn_name"] is not None)
    check_leftovers(env_name, settings, leftovers)
    if path and not from_file:
        print(f"{path} holds no settings.", file=sys.stderr)
    _note_surprises(settings, given)
    return _nest(settings | {"train.env": env_name})


def load_command(command: str, argv: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """Return the env name and the config of `puffer-ext COMMAND ENV [flags]`."""
    if argv and not argv[0].startswith("-"):
        return argv[0], load_config(argv[0], argv[1:])
    if any(word in HELP_FLAGS for word in argv):
        load_config("default", ["--help"])
    raise UsageError(f"Name an env first, as in `puffer-ext {command} puffer_breakout [flags]`.")


def _fold(name: str) -> str:
    return name.lower().replace("-", "_")


def _last(entries: Iterable[Entry], name: str) -> str | None:
    """Return a [base] setting that is needed before the others can be understood."""
    found = [entry for entry in entries if _fold(entry.name) == name]
    return _parse(found[-1:], {name: None}, is_file=False).get(name)


def _env_defaults(env_name: str, entries: list[Entry]) -> Settings:
    # The user's own env takes nothing from a PufferLib env that happens to share its name.
    if _last(entries, "env_factory"):
        minibatch = AtMost(upstream_settings()["train.minibatch_size"])
        return {"env_name": env_name, "train.minibatch_size": minibatch}
    if env_name in upstream_envs():
        return upstream_settings(env_name)
    if env_name == "default":
        return {}
    if _last(entries, "package"):
        return {"env_name": env_name}
    raise UsageError(
        f"Unknown env {env_name!r}.{suggestion(env_name.lower(), upstream_envs())} For an env of "
        "your own, give `--env-factory module:function`, or set env_factory in a --config file."
    )


def _check_env_name(env_name: str, given: Settings) -> None:
    names = (given.get("env_name") or env_name).split()
    if env_name not in names and names != env_name.split():
        raise UsageError(
            f"The config is for {' '.join(names)}, not {env_name!r}. "
            "Name that env, or remove env_name from the config."
        )


def _parse(entries: Iterable[Entry], kinds: Settings, is_file: bool) -> Settings:
    spellings = {_fold(name): name for name in kinds}
    values: Settings = {}
    for entry in entries:
        name = spellings.get(_fold(entry.name)) or _new_name(entry, kinds, is_file)
        kind, text = kinds.get(name), entry.text
        if not text and not is_file:
            if not isinstance(kind, bool):
                raise UsageError(f"{entry.origin} needs a value.")
            text = "true"
        try:
            value = parse_value(name, text, kind)
        except UsageError as error:
            where = f"{entry.origin}: {name}" if is_file else entry.origin
            raise UsageError(f"{where} cannot be {text[:80]!r}: {error}") from None
        if is_file and values.get(name, value) != value:
            raise UsageError(f"{entry.origin}: {name} is already {values[name]!r}. Keep one.")
        values[name] = value
    return values


def _new_name(entry: Entry, known: Settings, is_file: bool) -> str:
    """Return the name of a setting that has no default, if one may be added under that name."""
    name = _fold(entry.name)
    section, *rest = name.split(".")
    if section in KEYWORD_SECTIONS and len(rest) == 1 and rest[0].isidentifier():
        return f"{section}.{entry.name.partition('.')[2].replace('-', '_')}"
    if section == "sweep" and len(rest) == 3 and rest[2] in RANGE_KEYS:
        swept = f"{rest[0]}.{rest[1]}"
        if swept in known or rest[0] in KEYWORD_SECTIONS:
            return name
        raise UsageError(
            f"{entry.origin}: there is no setting {swept!r} to sweep.{suggestion(swept, known)}"
        )
    if is_file and rest and section not in _SECTIONS:
        raise UsageError(
            f"{entry.origin}: unknown section [{section}].{suggestion(section, _SECTIONS)}"
        )
    spell = str if is_file else flag
    # The right key in the wrong section is likelier than a typo.
    key = name.rpartition(".")[2]
    misplaced = [other for other in known if other.endswith(f".{key}") and other != "vec.seed"]
    nearest = suggestion(spell(name), map(spell, misplaced)) or suggestion(
        spell(name), map(spell, known)
    )
    problem = (
        f"{entry.origin}: unknown setting {name!r}" if is_file else f"Unknown flag {entry.origin}"
    )
    raise UsageError(f"{problem}.{nearest}")


def _fit_defaults(defaults: Settings, given: Settings) -> Settings:
    """Adapt the defaults to this machine, and to the values that the user gave."""
    fitted = dict(defaults)
    del fitted["train.use_rnn"]
    if fitted["train.device"] == "cuda" and not torch.cuda.is_available():
        fitted["train.device"] = "cpu"

    # Some of upstream's own files have these two slips.
    methods = {method.lower(): method for method in CHOICES["sweep.method"]}
    fitted["sweep.method"] = methods.get(fitted["sweep.method"].lower(), fitted["sweep.method"])
    if "sweep.train.batch_size.min" in fitted:
        fitted.setdefault("sweep.train.batch_size.distribution", "uniform_pow2")

    envs = (defaults | given)["vec.num_envs"]
    batch, workers = fitted["vec.batch_size"], fitted["vec.num_workers"]
    if batch != "auto" and (envs % batch or "vec.num_workers" in given):
        fitted["vec.batch_size"] = "auto"
    resized = given.keys() & {"vec.num_envs", "vec.batch_size"}
    if workers != "auto" and (resized or workers > cores_per_rank()):
        fitted["vec.num_workers"] = "auto"

    # A sweep leaves a value that the user gave alone, unless the user gave its range too.
    # Nor can the number of envs vary under a split of them that the user gave.
    split = {given.get(name, "auto") for name in ("vec.batch_size", "vec.num_workers")}
    for name in [*given, *["vec.num_envs"] * (split != {"auto"})]:
        keys = {f"sweep.{name}.{key}" for key in RANGE_KEYS}
        if not keys & given.keys():
            fitted = {other: value for other, value in fitted.items() if other not in keys}
    return fitted


def _note_surprises(settings: Settings, given: Settings) -> None:
    """Say where upstream's rules, which are kept, set aside a value that the user gave."""
    if "vec.seed" in given:
        print("vec.seed has no effect in PufferLib; train.seed seeds the envs.", file=sys.stderr)
    envs = given.get("vec.num_envs", 1)
    if settings["vec.backend"] == "Serial" and settings["vec.batch_size"] == "auto" and envs > 1:
        print(
            f"The Serial backend runs one batch of envs, here {serial_size(envs, 'auto')}. "
            f"For all {envs}, set vec.batch_size to {envs}.",
            file=sys.stderr,
        )


def _nest(settings: Settings) -> dict[str, Any]:
    args: dict[str, Any] = {section: {} for section in KEYWORD_SECTIONS}
    for name, value in settings.items():
        *sections, key = name.split(".")
        level = args
        for section in sections:
            if not isinstance(level.get(section), dict):
                level[section] = {}
            level = level[section]
        level[key] = value
    return args
