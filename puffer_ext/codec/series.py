"""A series of frames that is written once, as one chunk that stands alone.

| kind: u8, plus 0x80 if a packet follows | the body, or one packet of it |

RAW       the frames
SHUFFLED  byte 0 of every number in them, then byte 1, and so on
DELTAS    a delta record for each frame, the first against zeros, and then 64 bytes of padding
PIXELS    for each frame a size (u32) and a pixel record, the first against zeros. A size of the
          frame's width stands for the frame itself. Frames are in planes here.
"""

from typing import Any, NamedTuple

import numpy as np

from puffer_ext.codec.compressors.stages import Stage
from puffer_ext.codec.delta import records
from puffer_ext.codec.delta.records import DAMAGED, LINE, PADDING, Bytes
from puffer_ext.codec.delta.workspace import RECORD, ROW, WORK, WORKSPACE, workspace
from puffer_ext.codec.pixel import records as pixel_records
from puffer_ext.codec.pixel.canvas import CANVAS, Canvas, Geometry, canvas_for, space_for
from puffer_ext.codec.pixel.frames import encoded
from puffer_ext.codec.planes import Interleaving, from_planes, to_planes
from puffer_ext.codec.runtime import simd
from puffer_ext.codec.runtime.jit import BYTES, INPUT, INT, INTS, kernel
from puffer_ext.errors import DamagedDataError

RAW, SHUFFLED, DELTAS, PIXELS = range(4)
_SEALED, _BYTE = 0x80, np.dtype(np.uint8)
_LEAST_GAIN = 0.97  # a packet that keeps more of its body is not worth opening


class Body(NamedTuple):
    data: bytes | memoryview
    lines: int = 0  # that its pixel records list


class Series(NamedTuple):
    """How to code frames of one kind."""

    geometry: Geometry
    order: Interleaving  # of a frame's channels
    cell: int  # the bytes in a number
    stage: Stage | None

    def body(self, kind: int, frames: np.ndarray) -> Body:
        """Of contiguous (count, width) bytes."""
        width = self.geometry.width
        if kind == RAW:
            return Body(frames.reshape(-1).data)
        if kind == SHUFFLED:
            return Body(frames.reshape(-1, self.cell).T.tobytes())
        if kind == DELTAS:
            out = np.empty(len(frames) * (width + 1) + PADDING, np.uint8)
            size = _encode_deltas(frames.reshape(-1), width, out, workspace(width))
            out[size : size + PADDING] = 0
            return Body(out[: size + PADDING].data)
        pieces, lines, base = list[bytes](), 0, None
        for frame in to_planes(frames, self.order):
            record, listed = encoded(frame, base, self.geometry)
            kept = record if len(record) < width else frame
            pieces += len(kept).to_bytes(4, "little"), kept.tobytes()
            lines, base = lines + listed, frame
        return Body(b"".join(pieces), lines)

    def chunk(self, kind: int, body: Body, seals: bool) -> bytes:
        packet = self.stage.seal(memoryview(body.data)) if self.stage and seals else None
        if packet and len(packet) < _LEAST_GAIN * len(body.data):
            return bytes([kind | _SEALED]) + packet
        return bytes([kind]) + body.data

    def decode(
        self, chunk: memoryview, count: int, first: int, picks: np.ndarray, out: np.ndarray
    ) -> None:
        """Fill the rows of `out` with some of its `count` frames: those from `first` on, or if
        there are `picks`, which ascend, `first` plus each. The chunk may hold anything.
        """
        width, kind = self.geometry.width, chunk[0] & ~_SEALED
        body: Any = chunk[1:]
        if kind != chunk[0] and self.stage:
            body = self.stage.unseal(body, count * (width + 4) + PADDING)
        data, is_whole = np.frombuffer(body, _BYTE), len(body) == count * width
        if kind == DELTAS and width >= LINE:
            where = first, picks, out.ravel(), workspace(width)
            is_whole = _decode_deltas.unchecked(data, width, *where)
        elif kind == PIXELS and width >= LINE:
            canvas = canvas_for(self.geometry)
            where = first, picks, out.ravel(), space_for(canvas)[0]
            is_whole = _decode_pixels.unchecked(data, canvas, *where)
            from_planes(out, self.order)
        elif kind in (RAW, SHUFFLED) and is_whole:
            rows = first + picks if len(picks) else slice(first, first + len(out))
            if kind == RAW:
                out[:] = data.reshape(count, width)[rows]
            else:
                for byte, plane in enumerate(data.reshape(self.cell, count, -1)):
                    out[:, byte :: self.cell] = plane[rows]
        else:
            is_whole = False
        if not is_whole:
            raise DamagedDataError(f"A chunk does not decode to {count} frames of {width} bytes.")


@kernel(INPUT, INT, BYTES, WORKSPACE)
def _encode_deltas(frames: Bytes, width: int, out: Bytes, space: np.ndarray) -> int:
    zeros, record, work = space[0, ROW], space[0, RECORD], space[0, WORK]
    simd.fill_zeros(zeros, 0, width)
    size = records.encode(frames, 0, zeros, 0, width, width, record, work)[0]
    simd.copy(out, 0, record, 0, size)
    for at in range(width, len(frames), width):
        own = records.encode(frames, at, frames, at - width, width, width, record, work)[0]
        simd.copy(out, size, record, 0, own)
        size += own
    return size


@kernel(INPUT, INT, INT, INTS, BYTES, WORKSPACE)
def _decode_deltas(
    data: Bytes, width: int, first: int, picks: np.ndarray, out: Bytes, space: np.ndarray
) -> bool:
    row, work = space[0, ROW], space[0, WORK]
    simd.fill_zeros(row, 0, width)
    at = reached = 0
    for place in range(len(out) // width):
        while reached <= first + (picks[place] if len(picks) else place):
            at = records.apply(data, at, len(data) - PADDING, row, width, work)
            reached += 1
            if at == DAMAGED:
                return False
        simd.copy(out, place * width, row, 0, width)
    return True


@kernel(INPUT, CANVAS, INT, INTS, BYTES, BYTES)
def _decode_pixels(
    data: Bytes, canvas: Canvas, first: int, picks: np.ndarray, out: Bytes, space: Bytes
) -> bool:
    width = canvas.width
    simd.fill_zeros(space, canvas.frame, width)
    simd.fill_zeros(space, canvas.base, width)
    at = reached = 0
    for place in range(len(out) // width):
        while reached <= first + (picks[place] if len(picks) else place):
            size = simd.load_position(data, at) if at + 4 <= len(data) else -1
            at += 4
            if not 0 <= size <= min(width, len(data) - at):
                return False
            if size == width:
                simd.copy(space, canvas.frame, data, at, width)
                simd.copy(space, canvas.base, data, at, width)
            else:
                simd.copy(space, canvas.record, data, at, size)
                if pixel_records.apply(space, canvas, size) == DAMAGED:
                    return False
            at, reached = at + size, reached + 1
        simd.copy(out, place * width, space, canvas.frame, width)
    return True
