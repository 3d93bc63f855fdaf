"""Experience as files: saved arrays, replay buffers and recordings. See docs/files.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from puffer_ext.forking import unforked

if TYPE_CHECKING:
    from puffer_ext.files.recording import Recording, Transitions

__all__ = ["Recording", "Transitions"]


def __getattr__(name: str) -> Any:
    """Recordings need gymnasium, which the files of arrays do not."""
    if name in __all__:
        with unforked:
            return getattr(import_module("puffer_ext.files.recording"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
