"""Show upstream's code an object with a few attributes changed, leaving the object as it is."""

from typing import Any


class Overlay:
    """Has the attributes given to it, and for all others those of `base`."""

    def __init__(self, base: Any, **changed: Any) -> None:
        self._base = base
        vars(self).update(changed)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)
