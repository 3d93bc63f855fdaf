"""Compile for a GPU that is not there, and print each binary's kernel, target and size.

The arguments come from the real launch code, and go through the binder that a launch uses.
"""

import json
import re
import sys

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from puffer_ext.device import launch, work
from puffer_ext.device.storage.log import TileLog
from puffer_ext.engines.base import Grid
from puffer_ext.engines.encoding import DELTA
from puffer_ext.engines.rows import RowType
from puffer_ext.engines.stacks import Stack


def access_sizes(operation, ptx):
    found = re.findall(rf"\b{operation}\.global\S*?(?:\.v(\d))?\.[bus](\d+)\s", ptx)
    return {int(lanes or 1) * int(bits) // 8 for lanes, bits in found}


class Compiling:
    """Stands in for a kernel, and compiles where that would launch."""

    def __init__(self, kernel, architectures):
        self.kernel, self.architectures = kernel, architectures

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *args, **kwargs):
        kernel = self.kernel
        assert "enable_fp_fusion" in kwargs, "Triton 3.9 would warn"
        for architecture in self.architectures:
            target = GPUTarget("cuda", architecture, 32)
            backend = make_backend(target)
            bind = create_function_from_signature(kernel.signature, kernel.params, backend)
            options, *source = kernel._pack_args(backend, kwargs, *bind(*args, **kwargs))
            binary = triton.compile(ASTSource(kernel, *source), target, vars(options))
            cubin = binary.asm["cubin"]
            assert (
                cubin.startswith(b"\x7fELF") and f".target sm_{architecture}" in binary.asm["ptx"]
            )
            if binary.name in ("decode_blocks", "decode_tiles"):
                # A misaligned access would end the process on a GPU, and the interpreter has none.
                stores = access_sizes("st", binary.asm["ptx"])
                assert stores and all(kwargs["WIDTH"] % size == 0 for size in stores), stores
            if binary.name in ("index_records", "decode_blocks"):
                assert access_sizes("ld", binary.asm["ptx"]) == {1, 8}, "data is read by the byte"
            print(json.dumps([binary.name, architecture, kwargs["WIDTH"], binary.hash]))


def launch_all(width, count):
    cpu, data = torch.device("cpu"), torch.zeros(64, dtype=torch.uint8)
    jobs = torch.zeros(count, 6, dtype=torch.int64)
    work.decode_into(data, work.Work(data, jobs, width, count, count - 1))

    stack = {68: Stack(1), 7056: Stack(4, 7056)}.get(width, Stack(3))
    row = RowType((width * stack.frames,), np.uint8)
    log = TileLog(Grid(9, 1, count), row, DELTA._replace(stack=stack), cpu)
    log.write(range(count - 1, 2 * count - 1), row.rows([0], count))
    log.gather(torch.zeros(2, count, dtype=torch.int64), paired=count > 1)


if __name__ == "__main__":
    find, architectures = launch._kernel, json.loads(f"[{sys.argv[1]}]")
    launch._kernel = lambda name: Compiling(find(name), architectures)
    launch.require_kernels = lambda _: None
    for width in map(int, sys.argv[2:]):
        for count in (1, 64):
            launch_all(width, count)
