"""Batches that the host has packed, as work for the kernels."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

from puffer_ext.codec.delta.chunks import COUNT, SKIP
from puffer_ext.codec.delta.records import LINE
from puffer_ext.device.launch import is_interpreted, launch, power_of_two

_BLOCK_LINES = 8
_MOST_SPAN = 32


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


@cache
def kernel_options(width: int, interpreted: bool) -> tuple[dict[str, int], dict[str, int]]:
    """The compile-time settings of `index_records` and `decode_blocks` for rows of this width."""
    lines = -(-width // LINE)
    blocks = -(-lines // _BLOCK_LINES)
    shared = {"WIDTH": width, "LINES": lines, "BLOCKS": blocks}
    span = min(_MOST_SPAN, power_of_two(blocks))
    words = 8 * min(_BLOCK_LINES, power_of_two(lines))
    jobs, tasks = (16, 256) if interpreted else (1, 64 // words)
    return (
        shared | {"TASKS": jobs, "SPAN": span, "num_warps": max(1, span // 8)},
        shared | {"TASKS": tasks, "WORDS": words, "num_warps": 4},
    )


def decode_into(out: torch.Tensor, work: Work) -> None:
    """Queue the jobs. `out` holds whole rows of bytes."""
    indexing, decoding = kernel_options(work.width, is_interpreted())
    count, blocks = len(work.jobs), indexing["BLOCKS"]
    index = work.jobs.new_empty(count * work.most_records * (1 + 3 * blocks))
    tables, sizes = (work.data, work.jobs, index), (count, work.most_records)
    launch("index_records", count, indexing, *tables, *sizes)
    launch("decode_blocks", count * blocks, decoding, *tables, out, *sizes, work.job_rows)
