"""Arrays that stay in a file, and whose bytes are checked each time that they are read.

    | a span's bytes | the XXH3-64 of each block of them |

The span's own checksum is that of this list, and the file's index holds it. Spans are read and
never mapped: a mapping shows bytes that have changed since they were checked, and kills the process
if the file is cut short. Processes share the page cache either way.

Pickles name `OpenFile` and `Span` by module and name, so none of those may change.
"""

import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from xxhash import xxh3_64, xxh3_64_digest, xxh3_64_intdigest

from puffer_ext.engines.pieces import PIECE_BYTES, blocks
from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.forking import cached_property

BLOCK_BYTES, _SUM_BYTES = 1 << 14, 8


class _Descriptor:
    """Threads and forked processes may read it side by side."""

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        self._lock = threading.Lock()
        weakref.finalize(self, os.close, self.number).atexit = False

    def read(self, start: int, size: int) -> bytes:
        if hasattr(os, "pread"):
            return os.pread(self.number, size, start)
        with self._lock:  # Windows, which has no fork
            os.lseek(self.number, start, os.SEEK_SET)
            return os.read(self.number, size)


_descriptors: weakref.WeakValueDictionary[Any, _Descriptor] = weakref.WeakValueDictionary()


class OpenFile:
    """It pickles as its path and its first bytes, in which is a checksum that covers all others."""

    def __init__(self, path: str, preamble: bytes) -> None:
        self.path, self._preamble = path, preamble

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenFile, (self.path, self._preamble)

    @cached_property
    def descriptor(self) -> _Descriptor:
        """Not opened while it is unpickled, where a worker's error would not reach its parent."""
        self._require_same(opened := _Descriptor(self.path))
        status = os.fstat(opened.number)
        return _descriptors.setdefault((self.path, status.st_dev, status.st_ino), opened)

    def _require_same(self, descriptor: _Descriptor) -> None:
        if not self._preamble.startswith(descriptor.read(0, len(self._preamble))):
            raise UsageError("it has been replaced since it was opened. Load it again.")

    def damage(self, fault: str) -> DamagedDataError:
        """The error for that fault, unless another file has been copied over this one."""
        self._require_same(self.descriptor)
        return DamagedDataError(fault)

    def close(self) -> None:
        vars(self).pop("descriptor", None)

    def read(self, start: int, size: int) -> bytes:
        if len(data := self.descriptor.read(start, size)) != size:
            raise self.damage("it has been cut short since it was opened")
        return data


@dataclass
class Span:
    file: OpenFile
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype
    checksum: int
    has_sums: bool = True  # Version 1 has none, and its checksum is that of all the bytes.

    def __post_init__(self) -> None:
        self._size = math.prod(self.shape) * self.dtype.itemsize

    def __reduce__(self) -> tuple[Any, ...]:
        return Span, tuple(getattr(self, field.name) for field in fields(self))

    def __len__(self) -> int:
        return self.shape[0]

    @cached_property
    def _sums(self) -> bytes:
        if self.has_sums:
            sums = self.file.read(self.start + self._size, sums_size(self._size))
            found = xxh3_64_intdigest(sums)
        else:
            every, checksum = [], xxh3_64()
            for piece in blocks(self._size, PIECE_BYTES):
                data = self.file.read(self.start + piece.start, piece.stop - piece.start)
                checksum.update(data)
                every.append(_sums_of(data))
            sums, found = b"".join(every), checksum.intdigest()
        if found != self.checksum:
            raise self._mismatch()
        return sums

    def _mismatch(self) -> DamagedDataError:
        return self.file.damage(f"the array at byte {self.start:,} does not match its checksum")

    def read(self, start: int, stop: int) -> memoryview:
        """Those bytes."""
        first = start - start % BLOCK_BYTES
        end = min(self._size, stop + -stop % BLOCK_BYTES)
        expected = self._sums[sums_size(first) : sums_size(end)]
        data = self.file.read(self.start + first, end - first)
        if _sums_of(data) != expected:
            raise self._mismatch()
        return memoryview(data)[start - first : stop - first]

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(len(self))
        size = math.prod(self.shape[1:]) * self.dtype.itemsize
        data = bytearray(self.read(start * size, stop * size))
        return np.ndarray((stop - start, *self.shape[1:]), self.dtype, data)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, bytearray(self.read(0, self._size)))

    def gather(self, start: int, rows: range | np.ndarray, out: np.ndarray) -> None:
        """Fill `out` with those rows of a matrix of bytes that begins at `start`."""
        width = out.shape[1]

        def matrix(first: int, stop: int) -> np.ndarray:
            data = self.read(start + first * width, start + stop * width)
            return np.ndarray((stop - first, width), np.uint8, data)

        if isinstance(rows, range):
            for block in blocks(len(rows), 1 + PIECE_BYTES // width):
                out[block] = matrix(rows.start + block.start, rows.start + block.stop)
            return
        # Rows that lie close together are read together, a piece at most.
        order = rows.argsort()
        places = rows[order] * width
        is_apart = (np.diff(places) > width + BLOCK_BYTES) | (np.diff(places // PIECE_BYTES) > 0)
        for group in np.split(order, np.flatnonzero(is_apart) + 1):
            own = rows[group]
            out[group] = matrix(own.item(0), own.item(-1) + 1)[own - own[0]]


def sums_size(size: Any) -> Any:
    """The bytes that the checksums of so many bytes take."""
    return (size + BLOCK_BYTES - 1) // BLOCK_BYTES * _SUM_BYTES


def _sums_of(data: bytes) -> bytes:
    view, starts = memoryview(data), range(0, len(data), BLOCK_BYTES)
    return b"".join([xxh3_64_digest(view[at : at + BLOCK_BYTES]) for at in starts])


def write_span(
    append: Callable[[bytes], Any], pieces: Iterable[np.ndarray], advance: Callable[[int], Any]
) -> tuple[int, int]:
    """Returns its size and its checksum."""
    sums, rest, size = bytearray(), b"", 0
    for piece in pieces:
        flat = np.ascontiguousarray(piece).reshape(-1).view(np.uint8)
        for part in blocks(len(flat), PIECE_BYTES):
            # Copied first, so that the sums are of what is written, whatever other threads do.
            data = b"".join([rest, flat[part].data])
            whole = len(data) - len(data) % BLOCK_BYTES
            sums += _sums_of(data[:whole])
            append(data[len(rest) :])
            rest = data[whole:]
            advance(part.stop - part.start)
        size += len(flat)
    sums += _sums_of(rest)
    append(bytes(sums))
    return size, xxh3_64_intdigest(sums)
