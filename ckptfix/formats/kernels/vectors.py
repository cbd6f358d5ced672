"""The few operations that numba cannot express or will not vectorize, as portable LLVM vector code."""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import carray, types
from numba.core import cgutils
from numba.extending import intrinsic

from ckptfix.formats.kernels import LANES
from ckptfix.formats.kernels.compiler import part

_I32 = ir.IntType(32)


def load(builder: Any, address: Any, kind: Any) -> Any:
    """Emit a load from an address that need not be aligned."""
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def store(builder: Any, address: Any, value: Any) -> None:
    """Emit a store to an address that need not be aligned."""
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    """Emit a choice of these lanes from two vectors."""
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(lanes)), lanes))


def splat(builder: Any, value: Any, lanes: int = LANES) -> Any:
    """Emit a vector with this value in every lane."""
    vector = builder.insert_element(ir.Constant(ir.VectorType(value.type, lanes), None), value, _I32(0))
    return shuffle(builder, vector, vector, [0] * lanes)


@intrinsic
def _pointer(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), generate


@part
def array_at(address: int, shape: Any, dtype: Any) -> Any:
    """Return a contiguous array over raw memory."""
    return carray(_pointer(address), shape, dtype)


@intrinsic
def call_kernel(context: Any, address: Any, arguments: Any) -> Any:
    """Call another kernel by its address."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> None:
        values = cgutils.unpack_tuple(builder, given[1])
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(given[0], kind.as_pointer()), values)

    return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), generate


@intrinsic
def float_from_bits(context: Any, bits: Any) -> Any:
    """Read 32 bits as a float."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], ir.FloatType())

    return types.float32(types.int32), generate


@intrinsic
def bits_of_float(context: Any, value: Any) -> Any:
    """Read a float as its 32 bits."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], _I32)

    return types.int32(types.float32), generate


@intrinsic
def widen_and_scale(context: Any, source: Any, target: Any, zero: Any, scale: Any) -> Any:
    """Widen LANES signed bytes to as many floats, each (byte - zero) * scale."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        octets = load(builder, arguments[0], ir.VectorType(ir.IntType(8), LANES))
        values = builder.sitofp(octets, ir.VectorType(ir.FloatType(), LANES))
        shifted = builder.fsub(values, splat(builder, arguments[2]))
        store(builder, arguments[1], builder.fmul(shifted, splat(builder, arguments[3])))

    return types.void(types.int64, types.int64, types.float32, types.float32), generate


def stepped(builder: Any, run: Any, times: Any) -> Any:
    """Emit start + step x times, for a run of (start, step)."""
    start, step = run
    return builder.add(start, builder.mul(step, step.type(times) if isinstance(times, int) else times))


def riffle(builder: Any, rows: list[Any], bits: Iterable[int]) -> list[Any]:
    """For each of these bits in turn, interleave the vectors whose numbers differ in that bit alone.

    That makes it the lowest bit of an item's place in its vector, and puts the highest bit of that place in its stead.
    """
    count = rows[0].type.count
    low = [lane + offset for lane in range(count // 2) for offset in (0, count)]
    high = [lane + count // 2 for lane in low]
    for bit in bits:
        rows = [shuffle(builder, rows[i & ~bit], rows[i | bit], high if i & bit else low) for i in range(len(rows))]
    return rows


def tile_transposer(itemsize: int) -> Any:
    """Return an operation that transposes a square tile whose rows are 16 bytes long."""
    side = 16 // itemsize

    @intrinsic
    def transpose_tile(context: Any, source: Any, source_pitch: Any, target: Any, target_pitch: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            kind = ir.VectorType(ir.IntType(8 * itemsize), side)
            rows = [load(builder, stepped(builder, arguments[:2], row), kind) for row in range(side)]
            for row, value in enumerate(riffle(builder, rows, (bit for bit in (8, 4, 2, 1) if bit < side))):
                store(builder, stepped(builder, arguments[2:], row), value)

        return types.void(types.int64, types.int64, types.int64, types.int64), generate

    return transpose_tile
