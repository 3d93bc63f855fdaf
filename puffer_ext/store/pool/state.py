"""A pool as plain arrays, and back. docs/format.md specifies them."""

import math

import numpy as np

from puffer_ext.codec.compressors.stages import Stage
from puffer_ext.codec.delta.records import LINE
from puffer_ext.codec.pixel.canvas import Geometry
from puffer_ext.codec.pixel.frames import listed_lines
from puffer_ext.codec.planes import Interleaving
from puffer_ext.store.checks import Arrays, Json, checked_array, codec_names, read_codecs, require
from puffer_ext.store.framing import Framing
from puffer_ext.store.policy import Codec, Encoding
from puffer_ext.store.pool import tables as t
from puffer_ext.store.pool.packets import Packets
from puffer_ext.store.pool.pool import FramePool
from puffer_ext.store.stacks import Stack

_PLAIN = {"raw": t.RAW, "pixels": t.PIXELS, "alias": t.ALIAS}
_STAGED = {"pixels": t.PIXELS_PACKET, "raw": t.RAW_PACKET, "interleaved": t.INTERLEAVED_PACKET}
_COLUMNS = 4  # codec, older, base, size
_OPENED_AT_ONCE_BYTES = 1 << 24


def export(pool: FramePool, slots: np.ndarray) -> tuple[Json, Arrays]:
    entries, coded = pool.entries, pool.encoding.codec is Codec.PIXELS
    ids = np.flatnonzero(entries[:, t.USERS]).astype(np.int64)
    numbers = np.zeros(len(entries), np.int32)
    numbers[ids] = np.arange(1, len(ids) + 1)
    data, sizes = pool.read_entries(ids)
    frames = np.zeros((len(ids) + 1, _COLUMNS), np.int32)
    frames[1:, 1], frames[1:, 3] = numbers[entries[ids, t.OLDER]], sizes
    if coded:  # a kind's number is its place among the names
        frames[1:, 0] = t.kinds_of(entries, ids)
        frames[1:, 2] = numbers[entries[ids, t.BASE]]
    description = {
        "layout": "frames",
        "stack": [pool.stack.frames, pool.stack.pixels],
        "interleaving": [*pool.framing.order],
        "geometry": [*pool.framing.geometry[1:]],
        "codecs": [*codec_names(_PLAIN, _STAGED, pool.stage)] if coded else ["raw"],
    }
    return description, {"bytes": data, "frames": frames, "slots": numbers[pool.newest(slots)]}


def restore(
    description: Json,
    arrays: Arrays,
    stack: Stack,
    size: int,
    sizes: tuple[int, int],
    slots: np.ndarray,
) -> FramePool:
    """`size` is that of an observation, and `sizes` are the pool's slots and streams."""
    framing = _read_framing(description, stack, size)
    kinds, stage = read_codecs(description["codecs"], _PLAIN, _STAGED)
    frames = checked_array(arrays, "frames", np.int32, None, _COLUMNS).astype(np.int64)
    data = checked_array(arrays, "bytes", np.uint8, None)
    newest = checked_array(arrays, "slots", np.int32, len(slots))
    require(len(frames) and not frames[0].any(), "its first frame is not the blank one")
    require(frames >= 0, "a frame has a negative field")
    codec, older, base, length = frames.T
    require((older < len(frames)) & (base < len(frames)), "a frame points outside the table")
    require((newest >= 0) & (newest < len(frames)), "an observation points outside the table")
    require(length.sum() == len(data), "the bytes are not as long as their frames")
    kind, starts = np.append(t.RAW, kinds[codec[1:]]), np.cumsum(length) - length
    _check_bases(kind, base, length)
    lines = _listed_lines(kind, starts, length, data, framing.geometry, stage)

    entries = np.zeros((len(frames), t.CODED_COLUMNS), np.int32)
    entries[:, t.OLDER], entries[:, t.BASE] = older, base
    entries[:, t.FORM] = forms = kind | lines << t.KIND_BITS
    entries[:, t.USERS] = t.count_users(entries, newest, stack.frames, newest[:0])
    entries[entries[:, t.USERS] == 0] = 0  # what only the writer still needed
    encoding = Encoding(Codec.PIXELS if (kinds != t.RAW).any() else Codec.FRAMES, stage)
    pool = FramePool(*sizes, framing, encoding)
    pool.adopt_tables(entries, slots, newest)
    ids = np.flatnonzero(entries[:, t.USERS]).astype(np.int64)
    pool.replace_entries(ids, forms[ids], data, starts[ids], length[ids])
    return pool


def _read_framing(description: Json, stack: Stack, size: int) -> Framing:
    width, order, image = size // stack.frames, description["interleaving"], description["geometry"]
    for numbers in (order, image):
        require(type(numbers) is list and [*map(type, numbers)] == [int] * 3, "it has no geometry")
    require(min(order) > 0 and size % math.prod(order) == 0, "its channels do not fit")
    fits = width >= LINE and min(image[:2]) > 0 and image[2] >= 0 and max(image) <= size
    require(fits, "its geometry does not fit")
    return Framing(stack, Interleaving(*order), Geometry(width, *image))


def _check_bases(kind: np.ndarray, base: np.ndarray, length: np.ndarray) -> None:
    require(base[(kind == t.RAW) | (kind >= t.RAW_PACKET)] == 0, "a raw frame has a base")
    require(kind[base] != t.ALIAS, "a base is an alias")
    require(((base > 0) & (length == 0))[kind == t.ALIAS], "an alias is wrong")
    reached = base[kind != t.ALIAS]
    for _ in range(t.MOST_CHAIN - 1):
        reached = base[reached[reached > 0]]
    require(reached == 0, "a chain of frames is too long")


def _listed_lines(
    kind: np.ndarray,
    starts: np.ndarray,
    length: np.ndarray,
    data: np.ndarray,
    geometry: Geometry,
    stage: Stage | None,
) -> np.ndarray:
    """Decode every frame, and return the lines that each one's record lists."""
    width, spans = geometry.width, np.column_stack([starts, starts + length])
    require(length[1:][kind[1:] == t.RAW] == width, "a frame has the wrong size")
    lines = np.zeros(len(kind), np.int64)
    if (plain := kind == t.PIXELS).any():
        lines[plain] = listed_lines(data, spans[plain], geometry)
    packets = np.flatnonzero(kind >= t.PIXELS_PACKET)
    for part in np.array_split(packets, 1 + len(packets) * width // _OPENED_AT_ONCE_BYTES):
        if stage and len(part):
            sealed = [data.data[at:end] for at, end in spans[part].tolist()]
            opened, edges = Packets(stage, geometry).open(kind[part], sealed)
            records = kind[part] == t.PIXELS_PACKET
            own = np.column_stack([edges[:-1], edges[1:]])[records]
            lines[part[records]] = listed_lines(opened, own, geometry)
    require(lines >= 0, "a frame does not decode")
    return lines
