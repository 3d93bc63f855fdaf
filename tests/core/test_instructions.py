"""The kernels must still become the instructions that they were written for, on any x86 host."""

import os
import subprocess
import sys

import pytest

ASSEMBLY = """
import numba
from puffer_ext.codec.delta import chunks
from puffer_ext.codec.pixel import frames
from puffer_ext.codec.runtime import jit
for kernel in {kernels}:
    compiled = numba.njit(**jit._OPTIONS)(kernel._function)
    compiled.compile(kernel._signature)
    print(compiled.inspect_asm(compiled.signatures[0]))
"""
AVX2 = "+ssse3,+avx2,+popcnt"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "cpu", "features", "expected"),
    [
        ("portable", "haswell", AVX2, ["vpshufb", "vpmovmskb"]),
        ("wide", "icelake-server", f"{AVX2},+avx512vbmi2", ["vpcompressb", "vpexpandb"]),
    ],
)
@pytest.mark.parametrize(
    "kernels", ["chunks._measure, chunks._count", "frames._encode, frames._check"]
)
def test_vector_instructions_are_used(kernels, path, cpu, features, expected):
    settings = {"PUFFER_EXT_SIMD": path, "NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    run = subprocess.run(
        [sys.executable, "-c", ASSEMBLY.format(kernels=kernels)],
        env={**os.environ, **settings},
        capture_output=True,
        text=True,
    )
    assert [name for name in expected if name in run.stdout] == expected, run.stderr
