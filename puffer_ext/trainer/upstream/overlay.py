"""Show upstream's code an object or its module with a few names changed, changing neither."""

from types import FunctionType
from typing import Any

from puffer_ext.trainer.upstream.library import PufferLibUnavailableError


class Overlay:
    """Has the attributes given to it, and for all others those of `base`."""

    def __init__(self, base: Any, **changed: Any) -> None:
        self._base = base
        vars(self).update(changed)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)


def rebound(function: Any, **changed: Any) -> Any:
    """Return a copy of `function` that sees these values in place of its module's."""
    if missing := sorted(changed.keys() - function.__globals__.keys()):
        raise PufferLibUnavailableError(
            f"{function.__module__} has no {', '.join(missing)}, so this is not a PufferLib that "
            "puffer-ext can train with. Run `puffer-ext setup` to install one that is."
        )
    names = function.__globals__ | changed
    return FunctionType(
        function.__code__, names, function.__name__, function.__defaults__, function.__closure__
    )
