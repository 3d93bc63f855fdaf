"""Running the kernels: the same code serves CUDA and Triton's interpreter."""

import contextlib
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch

from puffer_ext.codec.delta.chunks import COUNT, SKIP
from puffer_ext.codec.delta.records import LINE

_BLOCK_LINES = 8
_MOST_SPAN = 32


class DeviceDecodeError(Exception):
    """The kernels cannot be used. The message says why."""


@dataclass(frozen=True)
class Work:
    """A `Packed` on the device. Job j's rows lie `j * job_rows` further on than its DEST says."""

    data: torch.Tensor
    jobs: torch.Tensor
    width: int
    most_records: int
    job_rows: int = 0


def most_records(jobs: np.ndarray) -> int:
    """The most records that any of the jobs applies, and at least 1."""
    return int((jobs[:, SKIP] + jobs[:, COUNT]).max(initial=2)) - 1


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@cache
def kernel_options(width: int, interpreted: bool) -> tuple[dict[str, int], dict[str, int]]:
    """The compile-time settings of `index_records` and `decode_blocks` for rows of this width."""
    lines = -(-width // LINE)
    blocks = -(-lines // _BLOCK_LINES)
    # Bits are counted by products that overflow on purpose, which TRITON_DEBUG=1 would trap.
    shared = {"WIDTH": width, "LINES": lines, "BLOCKS": blocks, "sanitize_overflow": False}
    span = min(_MOST_SPAN, _power_of_two(blocks))
    words = 8 * min(_BLOCK_LINES, _power_of_two(lines))
    # A GPU hides latency with many small programs. The interpreter's cost is by the program.
    jobs, tasks = (16, 256) if interpreted else (1, 64 // words)
    return (
        shared | {"JOBS": jobs, "SPAN": span, "num_warps": max(1, span // 8)},
        shared | {"TASKS": tasks, "WORDS": words, "num_warps": 4},
    )


@cache
def _load_kernels() -> tuple[Any, bool]:
    """The kernels' module, and whether the interpreter runs them."""
    try:
        triton = import_module("triton")
    except ImportError as error:
        raise DeviceDecodeError(
            f"Triton cannot be imported ({error}); install it with `pip install triton`"
        ) from error
    return import_module("puffer_ext.device.kernels"), triton.knobs.runtime.interpret


def decode_into(out: torch.Tensor, work: Work) -> None:
    """Queue the jobs on the current stream of `out`'s device. `out` holds whole rows of bytes."""
    try:
        # Triton launches on the current device, whichever one its arguments are on.
        with torch.cuda.device(out.device) if out.is_cuda else contextlib.nullcontext():
            _launch(out, work)
    except (DeviceDecodeError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # from Triton, ptxas, the C compiler or the driver
        raise DeviceDecodeError(
            f"Triton failed to compile or launch the kernels ({type(error).__name__}: {error})"
        ) from error


def _launch(out: torch.Tensor, work: Work) -> None:
    kernels, interpreted = _load_kernels()
    if not (out.is_cuda or (interpreted and out.is_cpu)):
        raise DeviceDecodeError("the kernels need a CUDA device, or a CPU and TRITON_INTERPRET=1")
    indexing, decoding = kernel_options(work.width, interpreted)
    count, blocks = len(work.jobs), indexing["BLOCKS"]
    index = work.jobs.new_empty(count * work.most_records * (1 + 3 * blocks))
    kernels.index_records[(-(-count // indexing["JOBS"]),)](
        work.data, work.jobs, index, count, work.most_records, **indexing
    )
    kernels.decode_blocks[(-(-count * blocks // decoding["TASKS"]),)](
        work.data, work.jobs, index, out, count, work.most_records, work.job_rows, **decoding
    )
