"""Masks, and the bytes that they pick. Tensors are (tasks, n), and pointers (tasks, 1)."""

import triton
import triton.language as tl


@triton.jit
def bits_in_byte(byte: tl.tensor) -> tl.tensor:
    nibbles = ((byte * 0x08040201) >> 3) & 0x11111111
    return ((nibbles * 0x11111111) >> 28) & 15


@triton.jit
def count_bits(masks: tl.tensor) -> tl.tensor:
    return tl.sum(bits_in_byte(masks), 1, keep_dims=True)


@triton.jit
def sum_before(counts: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Triton 3.6 cannot compile a scan that is shorter than what it gives one thread."""
    if counts.shape[AXIS] == 1:
        return counts * 0
    elif AXIS == 1 and counts.shape[1] <= 16:
        place = tl.arange(0, counts.shape[1])
        return tl.sum(tl.where(place[None, None, :] < place[None, :, None], counts[:, None], 0), 2)
    else:
        return tl.cumsum(counts, AXIS) - counts


@triton.jit
def masks_of(values: tl.tensor) -> tl.tensor:
    """For each eight values, a byte that says which of them are not zero."""
    eights = tl.reshape(values, (values.shape[0], values.shape[1] // 8, 8))
    return tl.sum((eights != 0).to(tl.int32) << tl.arange(0, 8)[None, None, :], 2)


@triton.jit
def _picked(masks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For each bit of the masks: whether it is set, and how many are set before it."""
    bit, counts = tl.arange(0, 8)[None, None, :], bits_in_byte(masks)
    each, before = masks[:, :, None], sum_before(counts, 1)[:, :, None]
    return (each >> bit) & 1 != 0, before + bits_in_byte(each & ((1 << bit) - 1))


@triton.jit
def expand(source: tl.tensor, masks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A value for each bit: the next byte if it is set, and else 0. Also where those bytes end."""
    is_set, place = _picked(masks)
    values = tl.load(source[:, :, None] + place, is_set, other=0).to(tl.int32)
    return tl.reshape(values, (masks.shape[0], 8 * masks.shape[1])), source + count_bits(masks)


@triton.jit
def compress(target: tl.tensor, values: tl.tensor, masks: tl.tensor) -> tl.tensor:
    """The inverse of `expand`."""
    is_set, place = _picked(masks)
    eights = tl.reshape(values, (masks.shape[0], masks.shape[1], 8))
    tl.store(target[:, :, None] + place, eights.to(tl.uint8), is_set)
    return target + count_bits(masks)
