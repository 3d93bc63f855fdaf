"""Proving the kernels on a device, before they are trusted with observations of some size."""

import warnings
from functools import cache

import numpy as np
import torch

from puffer_ext.device.launch import KernelError, require_kernels
from puffer_ext.device.storage.log import TileLog
from puffer_ext.engines.base import Grid
from puffer_ext.engines.encoding import DELTA
from puffer_ext.engines.rows import RowType
from puffer_ext.engines.stacks import FLAT, Stack

_STREAMS, _LEAST_STEPS, _MOST_STEPS, _TESTED_BYTES = 2, 4, 14, 1 << 25
_warned: set[torch.device] = set()


def passes(device: torch.device, size: int, stack: Stack | None) -> bool:
    """Whether rows of that size can be stored there, coded with that stack or else dense."""
    reason = _failure(device, size, stack)
    if reason and device not in _warned:
        _warned.add(device)
        instead = "on the host" if stack in (None, FLAT) else "without sharing their stacked frames"
        warnings.warn(
            f"puffer-ext cannot store observations on {device}: {reason}. They are stored "
            f"{instead}, with the same result. Set storage to 'host' to silence this.",
            stacklevel=2,
        )
    return not reason


@cache
def _failure(device: torch.device, size: int, stack: Stack | None) -> str:
    try:
        if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
            raise KernelError("this machine has no such device")
        require_kernels(device)
        if stack:
            _round_trip(device, size, stack)
    except KernelError as error:
        return str(error)
    return ""


def _round_trip(device: torch.device, size: int, stack: Stack) -> None:
    rows = _observations(size, stack)
    grid, row = Grid(len(rows) // _STREAMS, 1, _STREAMS), RowType((size,), np.uint8)
    log = TileLog(grid, row, DELTA._replace(stack=stack), device)
    for part in (range(_STREAMS), range(_STREAMS, len(rows))):
        log.write(part, row.rows([rows[part]], len(part)))
    slots = np.arange(len(rows), dtype=np.int64).reshape(-1, _STREAMS).T
    batch = log.gather(log.uploader.send(slots)).numpy(force=True)
    if wrong := np.count_nonzero(batch != rows[slots]):
        raise KernelError(f"{wrong:,} of the {rows.nbytes:,} bytes of a self-test came back wrong")


def _observations(size: int, stack: Stack) -> np.ndarray:
    """Stacks that fill up, drift for longer than a chain, stand still and turn to noise."""
    steps = max(_LEAST_STEPS, min(_TESTED_BYTES // (_STREAMS * size), _MOST_STEPS))
    random, depth = np.random.default_rng(0), stack.frames
    noise = random.integers(0, 256, (steps + depth - 1, _STREAMS, size // depth), np.uint8)
    frames = np.bitwise_xor.accumulate(noise * (noise < 3))
    frames[: depth - 1], frames[depth - 1 :, 1] = 0, frames[depth - 1 :, 1] ^ noise[0, 1]
    frames[-1, 0] = noise[-1, 0]
    stacks = np.stack([frames[at : at + steps] for at in range(depth)], axis=2)
    stacks[-2] = stacks[-3]
    by_pixel = stacks.reshape(steps * _STREAMS, depth, stack.pixels, -1).swapaxes(1, 2)
    return by_pixel.reshape(-1, size)
