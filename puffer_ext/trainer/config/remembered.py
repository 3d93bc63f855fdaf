"""The settings that a run or a sweep stores, so that going on with it needs nothing else."""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from puffer_ext.runs.masking import masked
from puffer_ext.runs.names import RETIRED_SETTINGS, STATE_NAME
from puffer_ext.tables import say
from puffer_ext.trainer.checkpoint import folders
from puffer_ext.trainer.checkpoint.plain import plain
from puffer_ext.trainer.config.code import code_folders
from puffer_ext.trainer.config.trust import check_modules, trusted_folders
from puffer_ext.trainer.config.values import RUN_SECTIONS, AtMost, Settings
from puffer_ext.trainer.vec.sizes import cores

_CODE = ("env_factory", "policy_class", "trainer_class", "policy_name", "rnn_name")
# These belong to one command, and not to the run.
_FORGOTTEN = {
    *("built_as", "config", "deterministic", "json", "local_rank", "resume", "run_dir", "run_name"),
    *RETIRED_SETTINGS,
}
_FIRST_WEIGHTS = ("load_id", "load_model_path")
_NOT_FOR_EVAL = ("gif_path", "load_id", "record", "tensorboard", "trainer_class", "wandb")


def remember(
    args: Mapping[str, Any], objects: Iterable[str] = (), is_sweep: bool = False
) -> dict[str, Any]:
    """Return what to store. `objects` names what the caller built in place of `args`."""
    settings = {
        name: name_of(value) if name in _CODE and callable(value) else value
        for name, value in _flat(args).items()
        if name not in _FORGOTTEN
    }
    shrinkable = [name for name, value in settings.items() if isinstance(value, AtMost)]
    settings |= {name: int(settings[name]) for name in shrinkable}
    for name in ("record", "load_model_path"):
        if settings.get(name) not in (None, "", "latest"):
            settings[name] = os.path.abspath(os.path.expanduser(settings[name]))
    settings.pop("train.data_dir", None)
    # The relative ones still lead there when the project has been moved.
    places = [os.path.abspath(folder) for folder in code_folders(args)]
    nearby = [os.path.relpath(place) for place in places if Path(place).is_relative_to(Path.cwd())]
    settings["code_folders"] = list(dict.fromkeys([*nearby, *places]))
    values = masked(plain(settings))
    unsaved = [*objects, *sorted(settings.keys() - values.keys())]
    # A resumed run does not start from them again, but each later trial of a sweep does.
    first_weights = {name: values.pop(name, None) for name in _FIRST_WEIGHTS if not is_sweep}
    stored = {"values": values, "unsaved": unsaved, "first_weights": first_weights}
    return stored | {"shrinkable": shrinkable} if shrinkable else stored


class Remembered(NamedTuple):
    """What a run or a sweep at `source` stored."""

    source: Path
    env: str
    values: Settings
    unsaved: list[str]
    complete: bool  # false for an earlier release's, or if the user built both envs and policy

    @classmethod
    def of(cls, source: Path, env: str, stored: Mapping[str, Any]) -> "Remembered":
        """From what `remember` returned."""
        values = {name: own for name, own in stored["values"].items() if name not in _FORGOTTEN}
        values |= {name: AtMost(values[name]) for name in stored.get("shrinkable", ())}
        values["code_folders"] = trusted_folders(values.get("code_folders") or [], source.resolve())
        return cls(source, env, values, stored["unsaved"], True)

    @classmethod
    def of_run(cls, run_dir: Path) -> "Remembered":
        state = folders.read(run_dir)
        if stored := state.get("config"):
            return cls.of(run_dir, state["env"], stored)
        matched = state["settings"] | state["settings"].get("keywords", {})
        values = {name: value for name, value in matched.items() if "." in name}
        return cls(run_dir, state["env"], values, folders.unsaved_in(state), False)

    def for_eval(self, model: Path | None = None) -> "Remembered":
        values = {name: value for name, value in self.values.items() if name not in _NOT_FOR_EVAL}
        weights = {"load_model_path": str(model or self.source / STATE_NAME)}
        values |= weights | {"train.data_dir": str(self.source.parent)}
        unsaved = [
            name for name in self.unsaved if not name.startswith(("trainer_class", "train."))
        ]
        return self._replace(values=values, unsaved=unsaved)

    def on_this_machine(self) -> Settings:
        """Return the values, less those that ask for hardware that is not here."""
        values = dict(self.values)
        device, workers = values.get("train.device", "cpu"), values.get("vec.num_workers")
        gpu = re.fullmatch(r"cuda:?(\d*)|(\d+)", str(device))
        if gpu and int(gpu[1] or gpu[2] or 0) >= torch.cuda.device_count():
            del values["train.device"]
        if isinstance(workers, int) and workers > cores() and not values.get("vec.overwork"):
            values["vec.num_workers"] = "auto"
        return values

    def check_code(self, defaults: Settings, given: Settings) -> None:
        """`defaults` count too, as the stored name of the env may be `module:Name-v0`."""
        if "code_folders" not in given:  # else the user has said where it may lie
            code = self._replace(values=defaults | self.values)._code(given)
            check_modules(code, self.values.get("code_folders", []), self.source.resolve())

    def _code(self, given: Settings) -> Settings:
        return named_code({name: own for name, own in self.values.items() if name not in given})

    def announce(self, given: Settings) -> None:
        """Say whose code is about to be imported, since a run may be a stranger's."""
        named = [f"{name} {spec!r}" for name, spec in self._code(given).items()]
        imports = f", which import {', '.join(named)}" if named else ""
        text = f"Using the settings of {self.source}{imports}."
        if not self.complete:
            text = (
                f"{self.source} does not hold all of its settings{imports}. For the rest, using "
                f"the defaults of {self.env} and the flags that were given."
            )
        say(text, file=sys.stderr)


def named_code(settings: Settings) -> Settings:
    """Return those that name a module."""
    names = [name for name in settings if name.lower() in (*_CODE, "env.id")]
    return {name: str(settings[name]) for name in names if ":" in str(settings[name])}


def _flat(args: Mapping[str, Any], prefix: str = "") -> Settings:
    settings: Settings = {}
    for key, value in args.items():
        # An argument of the env or the policy may be any dict, so it is kept whole.
        if isinstance(value, Mapping) and prefix.partition(".")[0] not in RUN_SECTIONS:
            settings |= _flat(value, f"{prefix}{key}.")
        else:
            settings[f"{prefix}{key}"] = value
    return settings


def name_of(code: Any) -> str:
    return f"{getattr(code, '__module__', '')}:{getattr(code, '__qualname__', '<object>')}"
