"""Second stages: general-purpose compressors that run over a chunk's records.

Sealed bytes are a string of packets, each holding whole records:

    | body size: u32 | original size: u32 | body |

The numbers are little-endian. Where they are equal, the body is the records themselves.
"""

import struct
import threading
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import lz4.block
import lz4.frame
import zstandard

from puffer_ext.codec import rle
from puffer_ext.errors import DamagedDataError

_HEADER = struct.Struct("<II")


@dataclass(frozen=True)
class Compressor:
    compress: Callable[[memoryview, int], bytes]  # (data, level)
    decompress: Callable[[memoryview, int], bytes]  # (data, size); never makes much more than size
    levels: range = range(0)
    default_level: int = 0


@dataclass(frozen=True)
class Stage:
    name: str
    level: int

    def seal(self, data: memoryview) -> bytes:
        """One packet."""
        body = COMPRESSORS[self.name].compress(data, self.level)
        if len(body) >= len(data):
            body = bytes(data)
        return _HEADER.pack(len(body), len(data)) + body

    def unseal(self, packets: memoryview, limit: int) -> bytes:
        """The records in a string of packets, which may not come to more than `limit` bytes."""
        pieces = []
        at = 0
        while at < len(packets):
            if at + _HEADER.size > len(packets):
                raise self._damaged("its header is cut off")
            stored, size = _HEADER.unpack_from(packets, at)
            at += _HEADER.size + stored
            limit -= size
            if at > len(packets) or stored > size or limit < 0:
                raise self._damaged(f"it claims to hold {size} bytes in {stored}")
            body = packets[at - stored : at]
            pieces.append(bytes(body) if stored == size else self._decompress(body, size))
        return b"".join(pieces)

    def _decompress(self, body: memoryview, size: int) -> bytes:
        try:
            data = COMPRESSORS[self.name].decompress(body, size)
        except MemoryError:
            raise
        except Exception as error:  # each library has error classes of its own
            raise self._damaged(str(error)) from error
        if len(data) != size:
            raise self._damaged(f"it holds {len(data)} bytes, not {size}")
        return data

    def _damaged(self, reason: str) -> DamagedDataError:
        return DamagedDataError(f"A stored {self.name} packet is damaged: {reason}.")


class _ZstdContexts(threading.local):
    """Contexts are slow to make and cannot be shared between threads."""

    def __init__(self) -> None:
        self.compressors: dict[int, zstandard.ZstdCompressor] = {}
        self.decompressor = zstandard.ZstdDecompressor()

    def compress(self, data: memoryview, level: int) -> bytes:
        if level not in self.compressors:
            self.compressors[level] = zstandard.ZstdCompressor(level=level)
        return self.compressors[level].compress(data)

    def decompress(self, data: memoryview, size: int) -> bytes:
        if zstandard.frame_content_size(data) != size:
            raise ValueError("the frame and the packet disagree on its size")
        return self.decompressor.decompress(data)


def _lz4_block(data: memoryview, level: int) -> bytes:
    if level > 0:
        return lz4.block.compress(data, "high_compression", compression=level, store_size=False)
    return lz4.block.compress(data, "fast", acceleration=max(1, -level), store_size=False)


def has_isal() -> bool:
    return find_spec("isal") is not None


# isal writes and reads zlib's format, so either library opens what the other stored.
_igzip: Any = import_module("isal.isal_zlib") if has_isal() else zlib
_zstd = _ZstdContexts()
_RLE = Compressor(lambda data, _: rle.compress(data), rle.decompress)

COMPRESSORS = {
    "zstd": Compressor(_zstd.compress, _zstd.decompress, range(-100, 23), 3),
    "lz4-frame": Compressor(
        lambda data, level: lz4.frame.compress(data, level, store_size=False),
        lambda data, size: lz4.frame.LZ4FrameDecompressor().decompress(bytes(data), size + 1),
        range(-65537, 17),
    ),
    "lz4-block": Compressor(_lz4_block, lz4.block.decompress, range(-65537, 13)),
    "gzip": Compressor(
        zlib.compress,
        lambda data, size: zlib.decompressobj().decompress(data, size + 1),
        range(10),
        6,
    ),
    "igzip": Compressor(
        _igzip.compress,
        lambda data, size: _igzip.decompressobj().decompress(data, size + 1),
        range(4),
        2,
    ),
    "rle": _RLE,
    "rle-jit": _RLE,
    "rle-old": _RLE,
}
