"""Lossless compression of reinforcement-learning experience.

No framework is imported here: importing pufferlib has side effects that SB3 users must not get.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from puffer_ext.forking import unforked

if TYPE_CHECKING:
    from puffer_ext.arrays import zeros, zeros_pair, zeros_segments
    from puffer_ext.arrays.episodes import compress, concatenate
    from puffer_ext.arrays.loading import load
    from puffer_ext.arrays.saving import save

__all__ = ["compress", "concatenate", "load", "save", "zeros", "zeros_pair", "zeros_segments"]
_MODULES = {
    "compress": "arrays.episodes",
    "concatenate": "arrays.episodes",
    "load": "arrays.loading",
    "save": "arrays.saving",
}
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """The arrays need numba, which takes a second to import."""
    if name in __all__:
        with unforked:
            module = import_module(f"puffer_ext.{_MODULES.get(name, 'arrays')}")
        return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
