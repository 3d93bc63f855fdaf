"""Run-length coding of bytes.

A token is a number, 7 bits a byte with the low bits first, and then bytes. The number is
2 * length + 1 before one byte to repeat, and 2 * length before that many literal bytes.
"""

import numpy as np

from puffer_ext.codec.delta.records import Bytes
from puffer_ext.codec.runtime.jit import BYTES, INPUT, inline, kernel

_SHORTEST_RUN = 4


def compress(data: memoryview) -> bytes:
    # A run pays for its own token, and for one byte of the literal token before it.
    out = np.empty(len(data) + len(data) // 32 + 16, np.uint8)
    return out[: _compress(np.frombuffer(data, np.uint8), out)].tobytes()


def decompress(data: memoryview, size: int) -> bytes:
    out = np.empty(size, np.uint8)
    if _decompress(np.frombuffer(data, np.uint8), out) != size:
        raise ValueError("the runs do not add up")
    return out.tobytes()


@inline
def _put_token(out: Bytes, to: int, number: int, data: Bytes, start: int, end: int) -> int:
    while number >= 128:
        out[to] = number & 127 | 128
        number >>= 7
        to += 1
    out[to] = number
    for i in range(end - start):
        out[to + 1 + i] = data[start + i]
    return to + 1 + end - start


@kernel(INPUT, BYTES)
def _compress(data: Bytes, out: Bytes) -> int:
    to = literal = at = 0
    while at < len(data):
        end = at + 1
        while end < len(data) and data[end] == data[at]:
            end += 1
        if end - at >= _SHORTEST_RUN:
            if literal < at:
                to = _put_token(out, to, 2 * (at - literal), data, literal, at)
            to = _put_token(out, to, 2 * (end - at) + 1, data, at, at + 1)
            literal = end
        at = end
    if literal < at:
        to = _put_token(out, to, 2 * (at - literal), data, literal, at)
    return to


@kernel(INPUT, BYTES)
def _decompress(data: Bytes, out: Bytes) -> int:
    """Returns the bytes written, or -1."""
    to = at = 0
    while at < len(data):
        number = shift = 0
        more = True
        while more:
            if at == len(data) or shift > 35:
                return -1
            number |= int(data[at] & 127) << shift
            more = data[at] >= 128
            shift += 7
            at += 1
        length, stride = number >> 1, 1 - (number & 1)
        used = length if stride else 1
        if length > len(out) - to or used > len(data) - at:
            return -1
        for i in range(length):
            out[to + i] = data[at + i * stride]
        to += length
        at += used
    return to
