"""The few operations that numba cannot express or will not vectorize, as portable LLVM vector code."""

from typing import Any

from llvmlite import ir
from numba import carray, types
from numba.core import cgutils
from numba.extending import intrinsic

from ckptfix.formats.kernels.compiler import part

LANES = 8
_I32 = ir.IntType(32)


def _load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def _store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(lanes)), lanes))


def _splat(builder: Any, value: Any) -> Any:
    vector = builder.insert_element(ir.Constant(ir.VectorType(value.type, LANES), None), value, _I32(0))
    return _shuffle(builder, vector, vector, [0] * LANES)


@intrinsic
def _pointer(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), generate


@part
def array_at(address: int, length: int, dtype: Any) -> Any:
    """A contiguous array over raw memory. One compiled loop then serves every pitch, read-only or not."""
    return carray(_pointer(address), length, dtype)


@intrinsic
def float_from_bits(context: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], ir.FloatType())

    return types.float32(types.int32), generate


@intrinsic
def bits_of_float(context: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], _I32)

    return types.int32(types.float32), generate


@intrinsic
def shift_and_scale(context: Any, address: Any, zero: Any, scale: Any) -> Any:
    """Replace LANES floats by (value - zero) * scale."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values = _load(builder, arguments[0], ir.VectorType(ir.FloatType(), LANES))
        shifted = builder.fsub(values, _splat(builder, arguments[1]))
        _store(builder, arguments[0], builder.fmul(shifted, _splat(builder, arguments[2])))

    return types.void(types.int64, types.float32, types.float32), generate


def tile_transposer(itemsize: int) -> Any:
    """An operation that transposes a square tile whose rows are 16 bytes long."""
    side = 16 // itemsize
    low = [lane + offset for lane in range(side // 2) for offset in (0, side)]
    high = [lane + side // 2 for lane in low]

    @intrinsic
    def transpose_tile(context: Any, source: Any, source_pitch: Any, target: Any, target_pitch: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            def row_address(start: Any, pitch: Any, row: int) -> Any:
                return builder.add(start, builder.mul(pitch, pitch.type(row)))

            kind = ir.VectorType(ir.IntType(8 * itemsize), side)
            rows = [_load(builder, row_address(arguments[0], arguments[1], row), kind) for row in range(side)]
            # Riffling the upper half of the rows into the lower half, log2(side) times, is a transposition.
            for _ in range(side.bit_length() - 1):
                pairs = zip(rows[: side // 2], rows[side // 2 :], strict=True)
                rows = [_shuffle(builder, upper, lower, lanes) for upper, lower in pairs for lanes in (low, high)]
            for row, value in enumerate(rows):
                _store(builder, row_address(arguments[2], arguments[3], row), value)

        return types.void(types.int64, types.int64, types.int64, types.int64), generate

    return transpose_tile
