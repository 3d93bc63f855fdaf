"""`load_config`: upstream's defaults, then what a run remembers, the user's file and the flags."""

import sys
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import gymnasium
import torch

from puffer_ext.errors import DamagedDataError, UsageError, suggestion
from puffer_ext.runs.ini import Entry
from puffer_ext.runs.masking import masked
from puffer_ext.runs.names import STATE_NAME
from puffer_ext.tables import say
from puffer_ext.trainer.checkpoint import folders
from puffer_ext.trainer.config import gymnasium_ids
from puffer_ext.trainer.config.files import (
    find_config,
    read_config,
    upstream_envs,
    upstream_settings,
)
from puffer_ext.trainer.config.flags import HELP_FLAGS, scan_flags
from puffer_ext.trainer.config.help import help_text
from puffer_ext.trainer.config.parsing import fold, last, parse
from puffer_ext.trainer.config.remembered import Remembered
from puffer_ext.trainer.config.tuned import tuned_defaults
from puffer_ext.trainer.config.unstored import with_stand_ins
from puffer_ext.trainer.config.values import (
    CHOICES,
    KEYWORD_SECTIONS,
    OPTIONS,
    RANGE_KEYS,
    AtMost,
    Settings,
    listed_names,
)
from puffer_ext.trainer.envs import is_emulated
from puffer_ext.trainer.processes import launch_rank
from puffer_ext.trainer.sweep import results
from puffer_ext.trainer.vec.sizes import cores_per_rank, serial_size


def load_config(env_name: str, argv: Sequence[str] | None = None) -> dict[str, Any]:
    """Gather an env's settings: PufferLib's defaults, then a `--config` file, and then the flags.

    Args:
        env_name: One of PufferLib's envs, a Gymnasium id, or a label for an `--env-factory`.
        argv: Flags, as on the command line. `["--resume", folder]` gives a run's settings. Without
            it, only those of the program's arguments are read that name a setting with its section,
            as `--train.seed 1` does.

    Returns:
        Nested dicts, in the shape that PufferLib's `load_config` gives.

    Raises:
        UsageError: The env, a key or a value is unknown.
    """
    return load_settings("train", env_name, argv, tuned=False)


def load_command(command: str, argv: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """Return the env name and the config of `puffer-ext COMMAND [ENV or RUN_DIR] [flags]`."""
    flags, words = scan_flags(argv)
    name = words.pop(0) if words and not words[0].startswith("-") else None
    if name is None and any(word in HELP_FLAGS for word in words):
        name = "default"
    args = _load(command, name, flags, words, tuned=command != "eval")
    return args["train"]["env"], args


def load_settings(
    command: str, name: str, argv: Sequence[str] | None = None, *, tuned: bool
) -> dict[str, Any]:
    """`load_config` for one command. For eval, `name` may be a run folder.

    With `tuned`, a Gymnasium or PettingZoo env gets our defaults in place of PufferLib's.
    """
    if argv is not None:
        return _load(command, name, *scan_flags(argv), tuned)
    known = {fold(key) for key in _general_defaults() | upstream_settings(_if_upstreams(name))}
    flags = scan_flags(sys.argv[1:])[0]
    dotted = [entry for entry in flags if "." in entry.name and fold(entry.name) in known]
    return _load(command, name, dotted, [], tuned)


def _load(
    command: str, name: str | None, flags: list[Entry], words: list[str], tuned: bool
) -> dict[str, Any]:
    file_name = last(flags, "config")
    path = find_config(file_name) if file_name else None
    from_file, is_of_a_run, unsaved = read_config(path) if path else ([], False, [])
    entries = [*from_file, *flags]
    run = _recall(command, name, entries)
    env_name, stored = (run.env, run.on_this_machine()) if run else (name or _one_env(entries), {})
    if env_name is None:
        raise UsageError(
            f"Name an env first, as in `puffer-ext {command} puffer_breakout [flags]`."
        )

    general = _general_defaults()
    defaults = general | _env_defaults(env_name, entries, run)
    if ranges := {key: stored.pop(key) for key in list(stored) if key.startswith("sweep.")}:
        defaults = {key: defaults[key] for key in defaults if not key.startswith("sweep.")} | ranges
    # Kinds come from default.ini where it has the setting: an env's file may say 0 for a float.
    subclassed = bool(last(entries, "trainer_class") or (run and run.values.get("trainer_class")))
    kinds = dict.fromkeys(stored) | defaults | general
    written = parse(from_file, kinds, True, subclassed)
    typed = parse(flags, dict.fromkeys(written) | kinds, False, subclassed)
    given = _layered(with_stand_ins(written, unsaved, typed, general, subclassed), typed)
    _check_env_name(env_name, given)
    if run:
        run.check_code(defaults, given)
        stored = with_stand_ins(stored, run.unsaved, given, general, subclassed)
    chosen = _layered(stored, given) | {"config": str(path.absolute()) if path else None}
    if tuned and not (run or is_of_a_run) and is_emulated(_nest(_layered(defaults, chosen))):
        defaults = tuned_defaults(defaults, given)
    settings = _layered(_fit_defaults(defaults, given), chosen)
    settings.setdefault("train.use_rnn", settings["rnn_name"] is not None)
    _check_leftovers(command, settings, words)
    if path and not from_file:
        say(f"{path} holds no settings.", file=sys.stderr)
    _note_surprises(settings, given)
    if launch_rank() == 0:
        _note_trainers_own([name for name in given if name not in defaults], defaults)
        if run:
            run.announce(given)
    # PufferLib's own functions, and their copies in forks, read args["neptune"].
    return _nest(settings | {"train.env": env_name, "neptune": False})


def _layered(lower: Settings, upper: Settings) -> Settings:
    """As `lower | upper`, but a dict under "env.maps" also replaces "env.maps.size"."""
    replaced = tuple(f"{name}." for name in upper if "." in name)
    return {name: lower[name] for name in lower if not name.startswith(replaced)} | upper


def _one_env(entries: list[Entry]) -> str | None:
    """Return the env that a config names. PufferLib's own may list several."""
    name = last(entries, "env_name")
    return name if name and (len(name.split()) == 1 or last(entries, "env_factory")) else None


def _general_defaults() -> Settings:
    return upstream_settings() | {name: default for name, (default, _) in OPTIONS.items()}


def _if_upstreams(name: str) -> str | None:
    return name if name in upstream_envs() else None


def _recall(command: str, name: str | None, entries: list[Entry]) -> Remembered | None:
    """Return what the run or sweep that the command names has stored, if it names one."""
    is_env = name is not None and _is_env(name, entries)
    data_dir = last(entries, "train.data_dir") or upstream_settings()["train.data_dir"]
    if command == "eval":
        return None if name is None or is_env else _recall_for_eval(name, data_dir)
    if not (resume := last(entries, "resume")):
        return None
    try:
        if command == "sweep":
            run = results.recall(results.find(resume, data_dir, name))
        else:
            run = Remembered.of_run(folders.find_run(resume, data_dir, name, quiet=True))
    except (UsageError, DamagedDataError, OSError):
        if not is_env:
            raise
        return None  # the command will say so, unless the run lies on another rank's machine
    if name is None and not run.complete:
        raise UsageError(
            f"{run.source} does not hold all of its settings. Repeat the command that began it, "
            f"`puffer-ext {command} {run.env} [flags]`, and add --resume."
        )
    return run if name in (None, run.env) else None


def _recall_for_eval(name: str, data_dir: str) -> Remembered | None:
    path = Path(name).expanduser()
    if path.suffix == ".pt" and not path.is_dir():
        if not (path.is_file() and (run_dir := folders.run_of_weights(path))):
            raise UsageError(
                f"{name} is not a model file in or beside a run folder. Name its env, and then "
                f"give `--load-model-path {name}`."
            )
        return Remembered.of_run(run_dir).for_eval(path.absolute())
    is_run = name == "latest" or path.exists() or folders.is_run_name(name, data_dir)
    if not (is_run or ("/" in name and "-v" not in name)):
        return None  # more likely a misspelt env, such as ALE/Pnog-v5, than a folder
    return Remembered.of_run(folders.find_run(name, data_dir, None)).for_eval()


def _is_env(name: str, entries: list[Entry]) -> bool:
    is_label = last(entries, "env_factory") or last(entries, "package")
    is_path = "/" in name or name.endswith(".pt")
    if is_label and not (is_path and Path(name).expanduser().exists()):
        return True
    return name == "default" or name in upstream_envs() or bool(gymnasium_ids.full_id(name))


def _env_defaults(env_name: str, entries: list[Entry], run: Remembered | None) -> Settings:
    own = {
        "env_name": env_name,
        "train.minibatch_size": AtMost(upstream_settings()["train.minibatch_size"]),
    }
    # The user's own env takes nothing from a PufferLib env that happens to share its name.
    if last(entries, "env_factory") or (run and run.values.get("env_factory")):
        return own
    if env_name in upstream_envs():
        return upstream_settings(env_name)
    if env_name == "default":
        return {}
    if last(entries, "package") or (run and run.values.get("package")):
        return {"env_name": env_name}
    if full_id := gymnasium_ids.full_id(env_name):
        return own | {"env_factory": gymnasium_ids.FACTORY, "env.id": full_id}
    if run and "vecenv" in run.unsaved:
        return own
    if (Path(env_name).expanduser() / STATE_NAME).is_file():
        raise UsageError(f"{env_name} is a run folder. To go on with it, put --resume before it.")
    hint = suggestion(env_name, gymnasium.registry) if "-v" in env_name else ""
    raise UsageError(
        f"Unknown env {env_name!r}.{hint or suggestion(env_name.lower(), upstream_envs())} "
        "`puffer-ext envs` lists the names. For an env of your own, give `--env-factory "
        "module:function`, or set env_factory in a --config file."
    )


def _check_leftovers(command: str, settings: Settings, words: list[str]) -> None:
    """Print the help and exit if `words` ask for it, and refuse any other stray word."""
    if any(word in HELP_FLAGS for word in words):
        say(help_text(command, masked(settings), everything="--help-all" in words))
        raise SystemExit(0)
    if stray := [word for word in words if word != "--"]:
        raise UsageError(
            f"unrecognized arguments: {' '.join(stray)}. Flags are written like `--train.seed 1`; "
            "see --help."
        )


def _check_env_name(env_name: str, given: Settings) -> None:
    names = (given.get("env_name") or env_name).split()
    if env_name not in names and names != env_name.split():
        raise UsageError(
            f"The config is for {' '.join(names)}, not {env_name!r}. "
            "Name that env, or remove env_name from the config."
        )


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
    if isinstance(batch, int) and (envs % batch or "vec.num_workers" in given):
        fitted["vec.batch_size"] = "auto"
    resized = given.keys() & {"vec.num_envs", "vec.batch_size"}
    if workers != "auto" and (resized or workers > cores_per_rank()):
        fitted["vec.num_workers"] = "auto"

    # A sweep leaves a value that the user gave alone, unless the user asked for it too.
    # Nor can the number of envs vary under a split of them that the user gave.
    held = list(given)
    if any(isinstance(given.get(name), int) for name in ("vec.batch_size", "vec.num_workers")):
        held.append("vec.num_envs")
    asked_for = listed_names(given.get("sweep.only"))
    for name in held:
        keys = {f"sweep.{name}.{key}" for key in RANGE_KEYS}
        if not keys & given.keys() and name not in asked_for:
            fitted = {other: value for other, value in fitted.items() if other not in keys}
    return fitted


def _note_surprises(settings: Settings, given: Settings) -> None:
    """Say where upstream's rules, which are kept, set aside a value that the user gave."""
    if "vec.seed" in given:
        say("vec.seed has no effect in PufferLib; train.seed seeds the envs.", file=sys.stderr)
    is_serial = settings["vec.backend"] == "Serial"
    if is_serial and "vec.num_workers" in given and "vec.backend" not in given:
        say("vec.num_workers needs `--vec.backend Multiprocessing`.", file=sys.stderr)
    envs = given.get("vec.num_envs", 1)
    if is_serial and settings["vec.batch_size"] == "auto" and envs > 1:
        say(
            f"The Serial backend runs one batch of envs, here {serial_size(envs, 'auto')}. "
            f"For all {envs}, set vec.batch_size to {envs}.",
            file=sys.stderr,
        )


def _note_trainers_own(new: list[str], known: Settings) -> None:
    """List the keys that only the user's trainer can know, since any typo becomes one."""
    if own := [name for name in new if name.startswith("train.")]:
        say(f"These settings are left to your trainer: {', '.join(own)}.", file=sys.stderr)
    keys = [name.removeprefix("train.") for name in known if name.startswith("train.")]
    for name in own:
        if near := get_close_matches(name.removeprefix("train."), keys, n=1, cutoff=0.8):
            hint = f"Did you mean 'train.{near[0]}'?"
            say(f"Warning: {name} is left to your trainer. {hint}", file=sys.stderr)


def _nest(settings: Settings) -> dict[str, Any]:
    args: dict[str, Any] = {section: {} for section in KEYWORD_SECTIONS}
    for name, value in settings.items():
        *sections, key = name.split(".")
        level = args
        for section in sections:
            inner = level.get(section)
            level[section] = dict(inner) if isinstance(inner, dict) else {}
            level = level[section]
        level[key] = value
    return args
