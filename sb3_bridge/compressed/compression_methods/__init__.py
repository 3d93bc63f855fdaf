"""sb3-extra-buffers has these names both here and one module further down."""

from sb3_bridge.compressed.compression_methods.compression_methods import (
    has_igzip,
    has_lz4,
    has_numba,
    has_zstd,
)

__all__ = ["has_igzip", "has_lz4", "has_numba", "has_zstd"]
