"""The one file format: a safetensors file whose header and arrays all carry checksums.

    u64 header length | {"__metadata__":{"puffer-ext":"<checksum>", ... } | arrays, back to back

The header's checksum covers every byte after it up to the first array. The header holds each
array's checksum. The layout is streamed here because the safetensors package maps or copies a
whole file, reports no progress, and cannot say where a file was cut.
"""

import json
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from puffer_ext.atomic import StrPath
from puffer_ext.engines.checks import require_version
from puffer_ext.engines.pieces import Pieces, Sliceable, pieces_of, whole
from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.files import checks
from puffer_ext.files.checks import Json
from puffer_ext.files.progress import progress

VERSION = 1
MAGIC = b'{"__metadata__":{"puffer-ext":"'
PICKLE_STARTS = (b"\x80\x04\x95", b"\x80\x05\x95")
DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"U{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
}
DTYPES_BY_NAME = {dtype.name: dtype for dtype in DTYPES.values()}
_DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}
_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 16
PREAMBLE_BYTES = _LENGTH_BYTES + len(MAGIC) + _CHECKSUM_BYTES
# Small enough that a piece is still in the CPU's cache when it is summed.
_PIECE_BYTES = 2**20
_STREAMS_HEADER_BYTES = 1024

Append = Callable[[bytes], None]


class Contents(NamedTuple):
    kind: str
    meta: Json
    arrays: dict[str, Any]  # NumPy's, or for large files ones that come in pieces.


class Entry(NamedTuple):
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    start: int
    stop: int
    checksum: str


@dataclass(frozen=True)
class Header:
    kind: str
    meta: Json
    entries: list[Entry]  # In file order.


def write(file: BinaryIO, contents: Contents, label: str) -> None:
    """Fill an empty file. The header is written again at the end, with the checksums."""
    # Widest items first, so that every array starts at a multiple of its item size.
    arrays = dict(sorted(contents.arrays.items(), key=lambda item: -item[1].dtype.itemsize))
    contents, checksums = (
        contents._replace(arrays=arrays),
        dict.fromkeys(arrays, "0" * _CHECKSUM_BYTES),
    )
    file.write(_encode_header(contents, checksums))
    with progress(label, sum(map(nbytes, arrays.values())), "B") as bar:
        for name, array in arrays.items():
            checksum, written = xxhash.xxh3_64(), 0
            for piece in pieces_of(array):
                # Copied first, so that the sum is of what is written, whatever other threads do.
                data = piece.tobytes() if isinstance(array, np.ndarray) else _bytes_of(piece)
                checksum.update(data)
                file.write(data)
                bar.update(len(data))
                written += len(data)
            assert written == nbytes(array), f"{name} is not as long as its shape"
            checksums[name] = checksum.hexdigest()
    file.seek(0)
    file.write(_encode_header(contents, checksums))


def write_streams(
    file: BinaryIO, kind: str, meta: Json, streams: dict[str, Callable[[Append], Any]]
) -> None:
    """`write` for a few arrays of bytes whose sizes are not known. Each function appends one."""
    arrays, checksums, checksum = {}, {}, xxhash.xxh3_64()

    def append(data: bytes) -> None:
        checksum.update(data)
        file.write(data)

    file.write(bytes(_LENGTH_BYTES + _STREAMS_HEADER_BYTES))
    for name, fill in streams.items():
        start = file.tell()
        checksum.reset()
        fill(append)
        arrays[name] = Pieces((file.tell() - start,), np.dtype(np.uint8), list)
        checksums[name] = checksum.hexdigest()
    file.seek(0)
    file.write(_encode_header(Contents(kind, meta, arrays), checksums, _STREAMS_HEADER_BYTES))


def nbytes(array: Sliceable | Pieces) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def begins_here(file: Any) -> bool:
    """Whether an open file that may be of any kind is one of ours. It stays where it is."""
    if not file.seekable():
        return False
    start = file.tell()
    preamble = file.read(PREAMBLE_BYTES)
    file.seek(start)
    return preamble.startswith(MAGIC, _LENGTH_BYTES)


@contextmanager
def opened(path: StrPath) -> Iterator[BinaryIO]:
    """Open `path` for reading, and name it in every error raised inside the block."""
    with checks.naming(path):
        if os.path.exists(path) and not os.path.isfile(path):  # Opening a pipe would wait for ever.
            raise UsageError("it is a folder or a device, not a file.")
        with open(path, "rb") as file:
            yield file


def read_header(file: BinaryIO, kind: str | None = None) -> Header:
    """Check the header and the file's length, and leave `file` at the first array."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    table = checks.parse_json(_read_header_bytes(file, size), "its header")
    metadata = checks.field(table, "__metadata__", dict)
    require_version(checks.field(metadata, "version", str), str(VERSION), "it has")
    found = checks.field(metadata, "kind", str)
    if kind is not None and found != kind:
        raise UsageError(f"it holds a {found!r:.60}, not a {kind!r}.")
    meta = checks.parse_json(checks.field(metadata, "meta", str), "its description")
    checksums = checks.parse_json(checks.field(metadata, "checksums", str), "its checksum list")
    entries = [_entry(name, table[name], checksums) for name in table if name != "__metadata__"]
    entries.sort(key=lambda entry: (entry.start, entry.stop))
    _check_coverage(entries, file.tell(), size)
    return Header(found, meta, entries)


def read(file: BinaryIO, kind: str, label: str) -> Contents:
    _, meta, arrays = verify(file, kind, label)
    return Contents(kind, meta, {name: whole(array) for name, array in arrays.items()})


def verify(file: BinaryIO, kind: str, label: str) -> Contents:
    """Check every byte, and return arrays that are read from the open file as they are sliced."""
    header, arrays = read_header(file, kind), {}
    first, piece = file.tell(), np.empty(_PIECE_BYTES, np.uint8)
    with progress(label, sum(entry.stop - entry.start for entry in header.entries), "B") as bar:
        for entry in header.entries:
            checksum = xxhash.xxh3_64()
            for at in range(entry.start, entry.stop, _PIECE_BYTES):
                data = _read_into(file, first + at, piece[: entry.stop - at])
                checksum.update(data.data)
                bar.update(len(data))
            if checksum.hexdigest() != entry.checksum:
                raise DamagedDataError(f"the array {entry.name!r} does not match its checksum")
            arrays[entry.name] = (
                _InFile(file, first + entry.start, entry.shape, entry.dtype)
                if entry.shape
                else _read_into(file, first + entry.start, np.empty((), entry.dtype))
            )
    return Contents(kind, header.meta, arrays)


@dataclass(frozen=True)
class _InFile:
    file: BinaryIO
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        at = self.offset + start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return _read_into(self.file, at, np.empty((stop - start, *self.shape[1:]), self.dtype))


def _read_into(file: Any, at: int, array: np.ndarray) -> np.ndarray:
    file.seek(at)
    if file.readinto(_bytes_of(array)) != array.nbytes:
        raise DamagedDataError("it was cut off while it was being read")
    return array


def _bytes_of(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _encode_header(contents: Contents, checksums: dict[str, str], least_bytes: int = 0) -> bytes:
    table: Json = {
        "__metadata__": {
            "puffer-ext": "0" * _CHECKSUM_BYTES,
            "version": str(VERSION),
            "kind": contents.kind,
            "meta": json.dumps(contents.meta),
            "checksums": json.dumps(checksums),
        }
    }
    offset = 0
    for name, array in contents.arrays.items():
        table[name] = {
            "dtype": _DTYPE_CODES[array.dtype],
            "shape": array.shape,
            "data_offsets": (offset, offset + nbytes(array)),
        }
        offset += nbytes(array)
    text = json.dumps(table, separators=(",", ":")).encode().ljust(least_bytes)
    text += b" " * (-len(text) % 8)
    if len(text) > checks.MAX_HEADER_BYTES:
        raise UsageError(
            f"The file's header would take {len(text)} bytes, past the limit of "
            f"{checks.MAX_HEADER_BYTES}. Give large Box spaces one low and one high value."
        )
    covered = text[len(MAGIC) + _CHECKSUM_BYTES :]
    checksum = xxhash.xxh3_64_hexdigest(covered).encode()
    return len(text).to_bytes(_LENGTH_BYTES, "little") + MAGIC + checksum + covered


def _read_header_bytes(file: BinaryIO, size: int) -> bytes:
    preamble = file.read(PREAMBLE_BYTES)
    if not MAGIC.startswith(preamble[_LENGTH_BYTES : _LENGTH_BYTES + len(MAGIC)]):
        if preamble.startswith(PICKLE_STARTS):
            raise UsageError("it is a pickle. A model's load_replay_buffer opens a pickled buffer.")
        raise DamagedDataError("it does not start as a puffer-ext file does")
    if len(preamble) < PREAMBLE_BYTES:
        raise DamagedDataError(f"it is cut off after {size} bytes")
    length = int.from_bytes(preamble[:_LENGTH_BYTES], "little")
    end = _LENGTH_BYTES + length
    if end < PREAMBLE_BYTES or length > checks.MAX_HEADER_BYTES:
        raise DamagedDataError(
            f"its header claims {length} bytes, outside the limits "
            f"{PREAMBLE_BYTES - _LENGTH_BYTES} to {checks.MAX_HEADER_BYTES}"
        )
    if end > size:
        raise DamagedDataError(f"it is cut off after {size} bytes, inside a header of {length}")
    covered = file.read(end - PREAMBLE_BYTES)
    if xxhash.xxh3_64_hexdigest(covered).encode() != preamble[-_CHECKSUM_BYTES:]:
        raise DamagedDataError("its header does not match its checksum")
    return preamble[_LENGTH_BYTES:] + covered


def _entry(name: str, description: object, checksums: object) -> Entry:
    dtype = DTYPES[checks.choice(description, "dtype", DTYPES)]
    shape = checks.shape(description, max_items=2**56)
    offsets = checks.field(description, "data_offsets", list)
    if [type(offset) for offset in offsets] != [int, int] or offsets[1] - offsets[0] != math.prod(
        shape
    ) * dtype.itemsize:
        raise DamagedDataError(f"the offsets of the array {name!r:.60} do not fit its shape")
    return Entry(name, dtype, shape, offsets[0], offsets[1], checks.field(checksums, name, str))


def _check_coverage(entries: list[Entry], data_start: int, size: int) -> None:
    """Every byte belongs to one array, so none escapes a checksum and no claim exceeds the file."""
    covered = 0
    for entry in entries:
        if entry.start != covered:
            raise DamagedDataError(f"the array {entry.name!r:.60} does not follow the one before")
        covered = entry.stop
    expected = data_start + covered
    if size < expected:
        raise DamagedDataError(f"it is cut off after {size} of {expected} bytes")
    if size > expected:
        raise DamagedDataError(f"it has {size - expected} extra bytes after its end")
