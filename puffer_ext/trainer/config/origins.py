"""What `load_env` and `load_policy` built things from, so that a loop of the user's own leaves a
run that remembers its settings too.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from puffer_ext.trainer.config.remembered import remember

T = TypeVar("T")

_ENVS_OWN = "env", "vec", "env_factory", "package"
_built_from: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


def noted(built: T, args: Mapping[str, Any]) -> T:
    """`args` counts as it is now, since the user may go on to change it."""
    with suppress(TypeError):  # a class of the user's own may have no hash
        _built_from[built] = {k: dict(v) if isinstance(v, dict) else v for k, v in args.items()}
    return built


def remember_loop(trainer: Any, policy: Any, is_ours: bool) -> dict[str, Any] | None:
    """As `remember`, or None if neither the envs nor the policy came from settings."""
    found = {"vecenv": _args_of(trainer.vecenv), "policy": _args_of(policy)}
    if not any(found.values()):
        return None
    args: dict[str, Any] = (
        found["vecenv"] | found["policy"] | {"train": trainer.config, "sweep": {}}
    )
    args |= {name: found["vecenv"][name] for name in _ENVS_OWN if name in found["vecenv"]}
    objects = [name for name in found if not found[name]]
    own = type(trainer)
    if own.__module__ == "__main__" or "<" in own.__qualname__:
        objects.append("trainer_class")
    elif not is_ours:
        args["trainer_class"] = own
    return remember(args, objects)


def _args_of(built: Any) -> dict[str, Any]:
    with suppress(TypeError):
        return _built_from.get(built, {})
    return {}
