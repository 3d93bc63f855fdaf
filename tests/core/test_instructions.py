"""The portable IR must still become the instructions that it was written for, on any host."""

from types import SimpleNamespace

import numba
import pytest
from llvmlite import binding, ir
from numba.core.registry import cpu_target

from puffer_ext.codec import simd


def assembly(instruction, arguments, triple, cpu):
    """Compile one instruction. In `arguments`, "a" is an array and "i" an integer."""
    module = ir.Module()
    module.triple = triple
    kinds = [simd.I8.as_pointer() if kind == "a" else simd.I64 for kind in arguments]
    function = ir.Function(module, ir.FunctionType(simd.I64, kinds), "probe")
    builder = ir.IRBuilder(function.append_basic_block())
    values = [
        SimpleNamespace(data=value) if kind == "a" else value
        for kind, value in zip(arguments, function.args, strict=True)
    ]
    result = instruction.emit(simd.Emitter(cpu_target.target_context, builder), *values)
    builder.ret(simd.I64(0) if result is None else result)
    machine = binding.Target.from_triple(triple).create_target_machine(cpu=cpu, opt=3)
    return machine.emit_assembly(binding.parse_assembly(str(module)))


@pytest.mark.parametrize(
    ("instruction", "arguments", "cpu", "expected"),
    [
        (simd.shuffle, "ii", "haswell", "vpshufb"),
        (simd.differing_bytes, "aiai", "haswell", "vpmovmskb"),
        (simd.compress_line, "aiaii", "icelake-server", "vpcompressb"),
        (simd.expand_line, "aiaii", "icelake-server", "vpexpandb"),
    ],
)
def test_vector_instructions_are_used(instruction, arguments, cpu, expected, monkeypatch):
    monkeypatch.setattr(numba.config, "BOUNDSCHECK", None)
    assert expected in assembly(instruction, arguments, "x86_64-unknown-linux-gnu", cpu)
