"""Raw pointers and vector instructions, as LLVM IR. The only others are in `image_simd`.

Memory is named by a contiguous array and an offset in bytes. The precondition of each function is
that the bytes it touches, given in its docstring, lie inside the array. NUMBA_BOUNDSCHECK=1 checks
that at run time. Words and masks are int64, and byte 0 of a word is its lowest (little-endian).
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from puffer_ext.codec.runtime.jit import config

I1, I8, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
WORD = ir.VectorType(I8, 8)
LANES = ir.VectorType(I8, 16)
LINE = ir.VectorType(I8, 64)
LINE_MASK = ir.VectorType(I1, 64)
POSITIONS = ir.VectorType(I32, 8)


class Emitter:
    """An IR builder that knows how to reach into numba's arrays."""

    def __init__(self, context: Any, builder: ir.IRBuilder) -> None:
        self.context = context
        self.ir = builder
        self.triple, _, self.features = context.codegen().magic_tuple()

    def address(self, array: Any, at: ir.Value, size: Any, pointee: ir.Type = I8) -> ir.Value:
        if config.BOUNDSCHECK:
            length = self.ir.mul(array.nitems, array.itemsize)
            size = I64(size) if isinstance(size, int) else size
            for edge in (at, size, self.ir.add(at, size)):
                cgutils.do_boundscheck(self.context, self.ir, edge, self.ir.add(length, I64(1)))
        first = self.ir.bitcast(array.data, I8.as_pointer())
        return self.ir.bitcast(self.ir.gep(first, [at]), pointee.as_pointer())

    def load(self, array: Any, at: ir.Value, kind: ir.Type) -> ir.Value:
        size = self.context.get_abi_sizeof(kind)
        return self.ir.load(self.address(array, at, size, kind), align=1)

    def store(self, array: Any, at: ir.Value, value: ir.Value) -> None:
        size = self.context.get_abi_sizeof(value.type)
        self.ir.store(value, self.address(array, at, size, value.type), align=1)

    def call(self, name: str, returns: ir.Type, *arguments: ir.Value) -> ir.Value:
        kind = ir.FunctionType(returns, [argument.type for argument in arguments])
        return self.ir.call(cgutils.get_or_insert_function(self.ir.module, kind, name), arguments)

    def look_up(self, source: ir.Value, picks: ir.Value) -> ir.Value:
        """Byte i of the 16 is byte picks[i] of `source`, or zero where that is 128 or more."""
        # LLVM has no portable form of this, and does not rebuild it from single lanes.
        if "+ssse3" in self.features:
            return self.call("llvm.x86.ssse3.pshuf.b.128", LANES, source, picks)
        if self.triple.startswith(("aarch64", "arm64")):
            return self.call("llvm.aarch64.neon.tbl1.v16i8", LANES, source, picks)
        result = LANES(None)
        for lane in map(I32, range(16)):
            pick = self.ir.extract_element(picks, lane)
            byte = self.ir.extract_element(source, self.ir.and_(pick, I8(15)))
            byte = self.ir.select(self.ir.icmp_signed("<", pick, I8(0)), I8(0), byte)
            result = self.ir.insert_element(result, byte, lane)
        return result


def instruction(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Turn `emit(emitter, *arguments)` into a function for kernels, of arrays and integers."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        arguments = [
            context.make_array(kind)(context, builder, value)
            if isinstance(kind, types.Array)
            else context.cast(builder, value, kind, types.int64)
            for kind, value in zip(
                signature.args[0], cgutils.unpack_tuple(builder, values[0]), strict=True
            )
        ]
        result = emit(Emitter(context, builder), *arguments)
        return I64(0) if result is None else result

    def define(_: Any, *kinds: types.Type) -> Any:
        return types.int64(types.StarArgTuple.from_types(kinds)), generate

    define.__name__ = emit.__name__
    return intrinsic(define)


@instruction
def load_byte(e: Emitter, array: Any, at: Any) -> Any:
    """Reads 1 byte."""
    return e.ir.zext(e.load(array, at, I8), I64)


@instruction
def store_byte(e: Emitter, array: Any, at: Any, value: Any) -> None:
    """Writes 1 byte."""
    e.store(array, at, e.ir.trunc(value, I8))


@instruction
def load_word(e: Emitter, array: Any, at: Any) -> Any:
    """Reads 8 bytes."""
    return e.load(array, at, I64)


@instruction
def store_word(e: Emitter, array: Any, at: Any, value: Any) -> None:
    """Writes 8 bytes."""
    e.store(array, at, value)


@instruction
def load_position(e: Emitter, array: Any, at: Any) -> Any:
    """Reads 4 bytes, as an unsigned number."""
    return e.ir.zext(e.load(array, at, I32), I64)


@instruction
def store_position(e: Emitter, array: Any, at: Any, value: Any) -> None:
    """Writes 4 bytes."""
    e.store(array, at, e.ir.trunc(value, I32))


@instruction
def store_positions(e: Emitter, array: Any, at: Any, word: Any, offset: Any) -> None:
    """Writes 32 bytes: each byte of `word`, plus `offset`, as a 4-byte number."""
    undefined = ir.Constant(POSITIONS, ir.Undefined)
    first = e.ir.insert_element(undefined, e.ir.trunc(offset, I32), I32(0))
    offsets = e.ir.shuffle_vector(first, undefined, POSITIONS(None))
    e.store(array, at, e.ir.add(e.ir.zext(e.ir.bitcast(word, WORD), POSITIONS), offsets))


@instruction
def copy(e: Emitter, target: Any, to: Any, source: Any, at: Any, size: Any) -> None:
    """Reads and writes `size` bytes, which must not overlap."""
    cgutils.raw_memcpy(e.ir, e.address(target, to, size), e.address(source, at, size), size, 1)


@instruction
def fill_zeros(e: Emitter, target: Any, to: Any, size: Any) -> None:
    """Writes `size` bytes."""
    cgutils.memset(e.ir, e.address(target, to, size), size, 0)


@instruction
def copy_line(e: Emitter, target: Any, to: Any, source: Any, at: Any) -> None:
    """Reads and writes 64 bytes."""
    e.store(target, to, e.load(source, at, LINE))


@instruction
def differing_bytes(e: Emitter, left: Any, left_at: Any, right: Any, right_at: Any) -> Any:
    """Reads 64 bytes of each array. Bit i is set where byte i differs."""
    lines = e.load(left, left_at, LINE), e.load(right, right_at, LINE)
    return e.ir.bitcast(e.ir.icmp_unsigned("!=", *lines), I64)


@instruction
def compress_line(e: Emitter, target: Any, to: Any, source: Any, at: Any, mask: Any) -> None:
    """Reads and writes 64 bytes, moving those that `mask` picks to the front."""
    # Compressing in a register, as the form that writes to memory is microcoded on Zen 4.
    line, picks = e.load(source, at, LINE), e.ir.bitcast(mask, LINE_MASK)
    name = "llvm.experimental.vector.compress.v64i8"
    e.store(target, to, e.call(name, LINE, line, picks, LINE(None)))


@instruction
def expand_line(e: Emitter, target: Any, to: Any, source: Any, at: Any, mask: Any) -> None:
    """Reads one byte for each bit of `mask`, and spreads them over 64 bytes of `target`."""
    packed = e.address(source, at, e.ir.ctpop(mask))
    picks, old = e.ir.bitcast(mask, LINE_MASK), e.load(target, to, LINE)
    e.store(target, to, e.call("llvm.masked.expandload.v64i8", LINE, packed, picks, old))


@instruction
def shuffle(e: Emitter, word: Any, order: Any) -> Any:
    """Byte i of the result is byte order[i] of `word`. Each byte of `order` is below 8."""
    pair = ir.VectorType(I64, 2)
    source, picks = (
        e.ir.bitcast(e.ir.insert_element(pair(None), value, I32(0)), LANES)
        for value in (word, order)
    )
    return e.ir.extract_element(e.ir.bitcast(e.look_up(source, picks), pair), I32(0))


@instruction
def nonzero_bytes(e: Emitter, word: Any) -> Any:
    """Bit i is set where byte i of `word` is not zero."""
    flags = e.ir.icmp_unsigned("!=", e.ir.bitcast(word, WORD), WORD(None))
    return e.ir.zext(e.ir.bitcast(flags, I8), I64)


@instruction
def popcount(e: Emitter, word: Any) -> Any:
    return e.ir.ctpop(word)


@instruction
def prefetch(e: Emitter, array: Any, at: Any) -> None:
    """Touches nothing: any offset is allowed."""
    address = e.ir.gep(e.ir.bitcast(array.data, I8.as_pointer()), [at])
    e.call("llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))


@instruction
def fetch_add(e: Emitter, array: Any, at: Any, amount: Any) -> Any:
    """Atomically adds to 8 aligned bytes, and returns what they held."""
    return e.ir.atomic_rmw("add", e.address(array, at, 8, I64), amount, "monotonic")


@instruction
def compare_swap(e: Emitter, array: Any, at: Any, expected: Any, value: Any) -> Any:
    """Atomically sets 8 aligned bytes if they hold `expected`, and returns what they held."""
    outcome = e.ir.cmpxchg(e.address(array, at, 8, I64), expected, value, "monotonic")
    return e.ir.extract_value(outcome, 0)


def _bits_of(_: Any, number: Any) -> Any:
    """The unsigned integer that has the bits of a number of any type."""
    kind = types.Integer.from_bitwidth(number.bitwidth, signed=False)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.bitcast(values[0], ir.IntType(number.bitwidth))

    return kind(number), generate


bits_of: Any = intrinsic(_bits_of)


def on_each_thread(function: Any) -> Callable[..., Any]:
    """Make `launch(address, threads, arguments)`, which calls `function(*arguments)` on each.

    The address is that of GOMP_parallel. `function` must not raise.
    """

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        address, threads, arguments = values
        compiled = function.overloads[tuple(signature.args[2])]
        context.add_linking_libs([compiled.library])
        frame = cgutils.alloca_once_value(builder, arguments)
        module, nothing = builder.module, ir.VoidType()
        entry = ir.Function(
            module, ir.FunctionType(nothing, [frame.type]), module.get_unique_name("thread_entry")
        )
        entry.linkage = "internal"
        inside = ir.IRBuilder(entry.append_basic_block())
        unpacked = cgutils.unpack_tuple(inside, inside.load(entry.args[0]))
        context.call_internal_no_propagate(inside, compiled.fndesc, compiled.signature, unpacked)
        inside.ret_void()
        launcher = ir.FunctionType(nothing, [entry.type, frame.type, I32, I32]).as_pointer()
        builder.call(
            builder.inttoptr(address, launcher), [entry, frame, builder.trunc(threads, I32), I32(0)]
        )
        return I64(0)

    def launch(_: Any, address: types.Type, threads: types.Type, arguments: Any) -> Any:
        function.compile(tuple(arguments))
        return types.int64(types.int64, types.int64, arguments), generate

    return intrinsic(launch)
