"""Compressed storage for TorchRL's replay buffers. See docs/torchrl.md."""

from importlib.util import find_spec

if find_spec("torchrl") is None:
    raise ModuleNotFoundError(
        "puffer_ext.torchrl needs TorchRL. Install it with `pip install torchrl`.", name="torchrl"
    )

from puffer_ext.torchrl.storage import CompressedStorage

__all__ = ["CompressedStorage"]
