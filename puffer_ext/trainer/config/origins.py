"""What `load_env` and `load_policy` built things from, so that a loop of the user's own leaves a
run that remembers its settings too.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from puffer_ext.trainer.config.code import code_folders
from puffer_ext.trainer.config.remembered import remember
from puffer_ext.trainer.config.unstored import BUILT_FROM

T = TypeVar("T")

_built_from: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


def noted(built: T, args: Mapping[str, Any]) -> T:
    """`args` counts as it is now, since the user may go on to change it."""
    with suppress(TypeError):  # a class of the user's own may have no hash
        _built_from[built] = {k: dict(v) if isinstance(v, dict) else v for k, v in args.items()}
    return built


def traced(
    args: Mapping[str, Any], env_name: str, built: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """Return `args` with the settings that the caller's `built` vecenv or policy came from, and
    the names of those that came from none.
    """
    args, objects = dict(args), []
    for name, own in built.items():
        found = args_of(own)
        is_by_name = name == "vecenv" and not found.get("env_factory")
        if not found or (is_by_name and found["built_as"] != env_name):
            objects.append(name)
        else:
            args |= {key: found[key] for key in BUILT_FROM[name] if key in found}
            args["code_folders"] = [*map(str, code_folders(found) + code_folders(args))]
    return args, objects


def remember_loop(trainer: Any, policy: Any, is_ours: bool) -> dict[str, Any] | None:
    """As `remember`, or None if neither the envs nor the policy came from settings."""
    if not (args := args_of(trainer.vecenv) | args_of(policy)):
        return None
    args |= {"train": trainer.config, "sweep": {}}
    built = {"vecenv": trainer.vecenv, "policy": policy}
    args, objects = traced(args, trainer.config["env"], built)
    own = type(trainer)
    if own.__module__ == "__main__" or "<" in own.__qualname__:
        objects.append("trainer_class")
    elif not is_ours:
        args["trainer_class"] = own
    return remember(args, objects)


def args_of(built: Any) -> dict[str, Any]:
    with suppress(TypeError):
        return _built_from.get(built, {})
    return {}
