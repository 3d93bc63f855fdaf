"""Second stages: general-purpose compressors that run over a chunk's records.

Sealed bytes are a string of packets, each holding whole records:

    | body size: u32 | original size: u32 | body |

The numbers are little-endian. Where they are equal, the body is the records themselves.
"""

import struct
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from puffer_ext.codec.compressors.libraries import COMPRESSORS
from puffer_ext.errors import DamagedDataError

_HEADER = struct.Struct("<II")


@dataclass(frozen=True)
class Stage:
    name: str
    level: int

    @property
    def has_levels(self) -> bool:
        return bool(COMPRESSORS[self.name].levels)

    def seal(self, data: memoryview) -> bytes:
        """One packet."""
        body = COMPRESSORS[self.name].compress(data, self.level)
        if len(body) >= len(data):
            body = bytes(data)
        return _HEADER.pack(len(body), len(data)) + body

    def seal_each(self, data: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A packet for each of the pieces that lie end to end in `data`, and the packets' sizes."""
        ends = [0, *np.cumsum(sizes, dtype=np.int64).tolist()]
        packets = [self.seal(data.data[start:end]) for start, end in pairwise(ends)]
        return np.frombuffer(b"".join(packets), np.uint8), np.array([*map(len, packets)], np.int64)

    def unseal(self, packets: memoryview, limit: int) -> bytes:
        """The records in a string of packets, which may not come to more than `limit` bytes."""
        pieces, at, end = [], 0, len(packets)
        while at < end:
            if at + _HEADER.size > end:
                raise self._damaged("its header is cut off")
            stored, size = _HEADER.unpack_from(packets, at)
            at += _HEADER.size + stored
            limit -= size
            if at > end or stored > size or limit < 0:
                raise self._damaged(f"it claims to hold {size} bytes in {stored}")
            body = packets[at - stored : at]
            pieces.append(bytes(body) if stored == size else self._decompress(body, size))
        return b"".join(pieces)

    def _decompress(self, body: memoryview, size: int) -> bytes:
        try:
            data = COMPRESSORS[self.name].decompress(body, size)
        except (MemoryError, ImportError):
            raise
        except Exception as error:  # each library has error classes of its own
            raise self._damaged(str(error)) from error
        if len(data) != size:
            raise self._damaged(f"it holds {len(data)} bytes, not {size}")
        return data

    def _damaged(self, reason: str) -> DamagedDataError:
        return DamagedDataError(f"A stored {self.name} packet is damaged: {reason}.")
