"""The general-purpose compressors, under one interface. Each library loads on first use."""

import threading
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from puffer_ext.codec.compressors import rle
from puffer_ext.forking import unforked


@cache
def _library(name: str) -> Any:
    with unforked:
        return import_module(name)


@dataclass(frozen=True)
class Compressor:
    compress: Callable[[memoryview, int], bytes]  # (data, level)
    decompress: Callable[[memoryview, int], bytes]  # (data, size); never makes much more than size
    levels: range = range(0)
    default_level: int = 0


class _Zstd(threading.local):
    """Contexts are slow to make and cannot be shared between threads."""

    def __init__(self) -> None:
        self._compressors: dict[int, Any] = {}
        self._decompressor: Any = None

    def compress(self, data: memoryview, level: int) -> bytes:
        if level not in self._compressors:
            self._compressors[level] = _library("zstandard").ZstdCompressor(level=level)
        return self._compressors[level].compress(data)

    def decompress(self, data: memoryview, size: int) -> bytes:
        zstandard = _library("zstandard")
        if zstandard.frame_content_size(data) != size:
            raise ValueError("the frame and the packet disagree on its size")
        if self._decompressor is None:
            self._decompressor = zstandard.ZstdDecompressor()
        return self._decompressor.decompress(data)


def _lz4_frame(data: memoryview, level: int) -> bytes:
    return _library("lz4.frame").compress(data, level, store_size=False)


def _undo_lz4_frame(data: memoryview, size: int) -> bytes:
    return _library("lz4.frame").LZ4FrameDecompressor().decompress(bytes(data), size + 1)


def _lz4_block(data: memoryview, level: int) -> bytes:
    compress = _library("lz4.block").compress
    if level > 0:
        return compress(data, "high_compression", compression=level, store_size=False)
    return compress(data, "fast", acceleration=max(1, -level), store_size=False)


def _undo_lz4_block(data: memoryview, size: int) -> bytes:
    return _library("lz4.block").decompress(data, size)


@cache
def has_isal() -> bool:
    return find_spec("isal") is not None


def _isal() -> Any:
    """isal writes and reads zlib's format, so either library opens what the other stored."""
    return _library("isal.isal_zlib") if has_isal() else zlib


def _deflate(library: Callable[[], Any], levels: range, default_level: int) -> Compressor:
    return Compressor(
        lambda data, level: library().compress(data, level),
        lambda data, size: library().decompressobj().decompress(data, size + 1),
        levels,
        default_level,
    )


_zstd = _Zstd()
_RLE = Compressor(lambda data, _: rle.compress(data), rle.decompress)

COMPRESSORS = {
    "zstd": Compressor(_zstd.compress, _zstd.decompress, range(-100, 23), 3),
    "lz4-frame": Compressor(_lz4_frame, _undo_lz4_frame, range(-65537, 17)),
    "lz4-block": Compressor(_lz4_block, _undo_lz4_block, range(-65537, 13)),
    "gzip": _deflate(lambda: zlib, range(10), 6),
    "igzip": _deflate(_isal, range(4), 2),
    "rle": _RLE,
    "rle-jit": _RLE,
    "rle-old": _RLE,
}
