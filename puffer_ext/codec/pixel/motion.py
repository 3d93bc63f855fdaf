"""Finding how far a picture has scrolled. It guides the encoder, and is no part of the format."""

from puffer_ext.codec.delta.records import LINE, Bytes
from puffer_ext.codec.pixel.canvas import MOST_MOVE, Canvas
from puffer_ext.codec.runtime import simd
from puffer_ext.codec.runtime.jit import inline, out_of_line

_REACH = 16  # pixels each way
_SAMPLED_LINES = 12
_LEAST_LINES = 8


@inline
def _mismatches(space: Bytes, canvas: Canvas, listed: int, move: int) -> int:
    total, step = 0, max(1, listed // _SAMPLED_LINES)
    for i in range(step >> 1, listed, step):
        at = simd.load_position(space, canvas.lines + 4 * i) * LINE
        differing = simd.differing_bytes(space, canvas.frame + at, space, canvas.base + at + move)
        total += simd.popcount(differing)
    return total


@out_of_line
def find_move(space: Bytes, canvas: Canvas, listed: int) -> int:
    """Where in the base some of the changed lines match best: across, down, and across again."""
    if listed < _LEAST_LINES:
        return 0
    best, least = 0, _mismatches(space, canvas, listed, 0)
    enough = least - (least >> 3)
    for turn in range(3):
        centre, step = best, canvas.row if turn == 1 else canvas.pixel
        for pixels in range(-_REACH, _REACH + 1):
            move = max(-MOST_MOVE, min(centre + pixels * step, MOST_MOVE))
            found = _mismatches(space, canvas, listed, move)
            if found < least:
                best, least = move, found
        if turn and best == centre:
            break
    return best if least < enough else 0
