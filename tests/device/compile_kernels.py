"""Compile for a GPU that is not there, and print each binary's kernel, target and size.

The arguments come from the real launch code, and go through the binder that a launch uses.
"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from puffer_ext.device import kernels, launch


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
            if binary.name == "decode_blocks":
                # A misaligned access would end the process on a GPU, and the interpreter has none.
                stores = access_sizes("st", binary.asm["ptx"])
                assert stores and all(kwargs["WIDTH"] % size == 0 for size in stores), stores
            assert access_sizes("ld", binary.asm["ptx"]) == {1, 8}, "data is read by the byte"
            print(json.dumps([binary.name, architecture, kwargs["WIDTH"], binary.hash]))


class OnCuda(torch.Tensor):
    is_cuda = True


if __name__ == "__main__":
    for name in ("index_records", "decode_blocks"):
        setattr(kernels, name, Compiling(getattr(kernels, name), (80, 90)))
    for width in map(int, sys.argv[1:]):
        for count, records, job_rows in ((1, 1, 0), (512, 63, 64)):
            data = torch.zeros(64, dtype=torch.uint8)
            work = launch.Work(
                data, torch.zeros(count, 6, dtype=torch.int64), width, records, job_rows
            )
            launch._launch(data.as_subclass(OnCuda), work)
