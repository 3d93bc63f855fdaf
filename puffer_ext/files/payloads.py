"""A file of ours inside a pickle, with no copy of it in memory on either side.

A small one is plain bytes. A large one is written to a temporary file while the buffer is locked,
and is pickled from there as calls that each add a piece to a temporary file on the other side.
Pickle keeps every object but a number until it ends. So a piece is an int, in a list that is
emptied once it has served. Older pickles have bytearrays instead.

Saved pickles call `begin`, `add` and `finish` by module and name, so none of these may change.
"""

import io
import pickletools
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO, SupportsIndex

from puffer_ext.errors import DamagedDataError
from puffer_ext.files import container
from puffer_ext.memory import limits
from puffer_ext.memory.mappings import scratch_file

MOST_PLAIN_BYTES = 1 << 23
_PIECE_BYTES = 1 << 20
_END = b"\x01"  # of an int, whose leading zeros would be lost
_LAST = "the payload ends here"

FOLDER: ContextVar[Path | None] = ContextVar("folder", default=None)
"""The `storage_dir` for what is being unpickled, which takes the temporary file too."""

Payload = bytes | BinaryIO
"""As it is unpickled."""


class Call:
    """Is unpickled as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function, self.arguments = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


@contextmanager
def unpickling_into(folder: Path | None) -> Iterator[None]:
    """Give the buffers that are unpickled in the block that `storage_dir`."""
    token = FOLDER.set(folder)
    try:
        yield
    finally:
        FOLDER.reset(token)


def dump(contents: container.Contents, label: str, folder: Path | None = None) -> Any:
    """Return what pickles as those contents' payload. A temporary file goes in `folder`."""
    if (size := sum(map(container.nbytes, contents.arrays.values()))) > MOST_PLAIN_BYTES:
        for place in dict.fromkeys((folder, None)):
            with suppress(OSError):  # there is no room there
                return _Spooled.of(contents, label, place)
        _require_memory(size)
    file = io.BytesIO()
    container.write(file, contents, label)
    return file.getvalue()


def _require_memory(size: int) -> None:
    if size + limits.RESERVE > (room := limits.headroom()).size:
        raise MemoryError(
            f"This pickle takes {limits.size_text(size)} more, for which no disk "
            f"has room, and {room}. Set TMPDIR to a disk that has, or use buffer.save and load."
        )


def opened(payload: Any) -> BinaryIO:
    """Take a payload, or what `dump` returned. Close the result."""
    if isinstance(payload, _Spooled):
        return payload.file
    return io.BytesIO(payload) if isinstance(payload, bytes) else payload


def find_in_pickle(pickled: BinaryIO) -> BinaryIO:
    """Return a pickle's first payload. The pickle is read to its end, but is not run."""
    target, is_whole = begin(), False
    try:
        for _, value, _ in pickletools.genops(pickled):
            is_long = type(value) is int and value.bit_length() > 64
            if not is_whole and (is_long or type(value) in (bytes, bytearray)):
                is_whole = type(value) is bytes
                add(target, [value])
            is_whole = is_whole or value == _LAST
    except (ValueError, MemoryError, OverflowError) as error:
        target.file.close()
        raise DamagedDataError(f"the pickle is cut off or garbled ({error!s:.200})") from error
    return target.file


class _Spooled:
    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self._lent: list[Any] = []

    @classmethod
    def of(cls, contents: container.Contents, label: str, folder: Path | None) -> "_Spooled":
        spooled = cls(io.BufferedRandom(scratch_file(folder)))
        container.write(spooled.file, contents, label)
        spooled.file.flush()
        return spooled

    def __del__(self) -> None:
        with suppress(OSError):  # closing flushes, which a full disk refuses again
            self.file.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Spooled":
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        target, size = Call(begin), self.file.seek(0, io.SEEK_END)
        starts = range(0, max(size - 8, 1), _PIECE_BYTES)  # no piece could pass for a small int
        spans = zip(starts, [*starts[1:], size], strict=True)
        return finish, (target, [_Piece(self, target, *span) for span in spans], _LAST)

    def read(self, start: int, stop: int, protocol: int) -> list[Any]:
        """A list that holds those bytes. The list before it has been pickled by now."""
        self._lent.clear()
        self.file.seek(start)
        data = self.file.read(stop - start)
        self._lent = [int.from_bytes(data + _END, "little") if protocol >= 2 else data]
        return self._lent


class _Piece:
    """Is read only when its turn to be pickled has come."""

    def __init__(self, source: _Spooled, target: Call, start: int, stop: int) -> None:
        self._source, self._target, self._span = source, target, (start, stop)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return add, (self._target, self._source.read(*self._span, int(protocol)))


class _Target:
    """Collects pieces in a temporary file, or in memory once there is no room for that."""

    def __init__(self) -> None:
        self.file: BinaryIO = io.BytesIO()
        self._room = MOST_PLAIN_BYTES  # that it may take in memory before it asks
        with suppress(OSError):
            self.file = scratch_file(FOLDER.get())

    def write(self, piece: bytes | bytearray) -> None:
        written = 0
        if isinstance(self.file, io.BytesIO) and self.file.tell() >= self._room:
            _require_memory(MOST_PLAIN_BYTES)
            self._room = self.file.tell() + MOST_PLAIN_BYTES
        with suppress(OSError):
            written = self.file.write(piece)
        if written < len(piece):
            with self.file as full:
                _require_memory(full.tell())
                full.seek(0)
                self.file = io.BytesIO()
                shutil.copyfileobj(full, self.file)
            self.file.write(piece[written:])


def begin() -> _Target:
    return _Target()


def add(target: _Target, holder: list[Any]) -> None:
    piece = holder.pop()
    if isinstance(piece, int):
        piece = abs(piece).to_bytes((piece.bit_length() + 7) // 8, "little")[: -len(_END)]
    target.write(piece)
    if isinstance(piece, bytearray):
        piece.clear()


def finish(target: _Target, added: list[None], last: str) -> BinaryIO:
    return target.file
