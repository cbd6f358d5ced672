"""The few operations that numba cannot express or will not vectorize, as portable LLVM vector code."""

from typing import Any

from llvmlite import ir
from numba import carray, types
from numba.core import cgutils
from numba.extending import intrinsic

from ckptfix.formats.kernels import LANES
from ckptfix.formats.kernels.compiler import part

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
def array_at(address: int, shape: Any, dtype: Any) -> Any:
    """A contiguous array over raw memory."""
    return carray(_pointer(address), shape, dtype)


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
def widen_and_scale(context: Any, source: Any, target: Any, zero: Any, scale: Any) -> Any:
    """From LANES signed bytes to as many floats, each (byte - zero) * scale."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        octets = _load(builder, arguments[0], ir.VectorType(ir.IntType(8), LANES))
        values = builder.sitofp(octets, ir.VectorType(ir.FloatType(), LANES))
        shifted = builder.fsub(values, _splat(builder, arguments[2]))
        _store(builder, arguments[1], builder.fmul(shifted, _splat(builder, arguments[3])))

    return types.void(types.int64, types.int64, types.float32, types.float32), generate


def _prefetch(builder: Any, address: Any) -> None:
    """Start fetching into the second-level cache. A bad address is ignored."""
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.inttoptr(address, cgutils.voidptr_t), _I32(0), _I32(2), _I32(1)])


def _stepped(builder: Any, run: Any, times: Any) -> Any:
    start, step = run
    return builder.add(start, builder.mul(step, step.type(times) if isinstance(times, int) else times))


@intrinsic
def add_up_two_lines(context: Any, vectors: Any, values: Any, across: Any, ahead: Any) -> Any:
    """With miss = ours - theirs: the sums of theirs², miss² and miss x theirs for each of two lines, as six floats.

    `values` is the address and pitch of our two lines and then theirs, each `vectors` x LANES floats. The same three
    terms are added to the rows of `across`, also an address and a pitch. Meanwhile each address and step in `ahead`
    is prefetched, which hides the wait for memory behind the arithmetic.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.VectorType(ir.FloatType(), LANES)
        lines, totals, streams = (cgutils.unpack_tuple(builder, argument) for argument in arguments[1:])
        sums = [cgutils.alloca_once_value(builder, ir.Constant(kind, None)) for _ in range(6)]

        def add_product(total: Any, first: Any, second: Any) -> Any:
            return builder.fadd(total, builder.fmul(first, second, flags=["contract"]), flags=["contract"])

        with cgutils.for_range(builder, arguments[0]) as loop:
            offset = builder.mul(loop.index, loop.index.type(4 * LANES))
            for stream in streams:
                _prefetch(builder, _stepped(builder, cgutils.unpack_tuple(builder, stream), loop.index))
            loaded = [_load(builder, builder.add(_stepped(builder, lines, row), offset), kind) for row in range(4)]
            pairs = [(theirs, builder.fsub(ours, theirs)) for ours, theirs in zip(loaded[:2], loaded[2:], strict=True)]
            for term, (first, second) in enumerate(((0, 0), (1, 1), (1, 0))):
                address = builder.add(_stepped(builder, totals, term), offset)
                total = _load(builder, address, kind)
                for line, pair in enumerate(pairs):
                    own = sums[3 * line + term]
                    builder.store(add_product(builder.load(own), pair[first], pair[second]), own)
                    total = add_product(total, pair[first], pair[second])
                _store(builder, address, total)
        return context.make_tuple(builder, signature.return_type, [_lane_sum(builder, builder.load(s)) for s in sums])

    return types.UniTuple(types.float32, 6)(vectors, values, across, ahead), generate


def _lane_sum(builder: Any, vector: Any) -> Any:
    while (half := vector.type.count // 2) > 0:
        low, high = (_shuffle(builder, vector, vector, list(range(start, start + half))) for start in (0, half))
        vector = builder.fadd(low, high)
    return builder.extract_element(vector, _I32(0))


def tile_transposer(itemsize: int) -> Any:
    """An operation that transposes a square tile whose rows are 16 bytes long."""
    side = 16 // itemsize
    low = [lane + offset for lane in range(side // 2) for offset in (0, side)]
    high = [lane + side // 2 for lane in low]

    @intrinsic
    def transpose_tile(context: Any, source: Any, source_pitch: Any, target: Any, target_pitch: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            kind = ir.VectorType(ir.IntType(8 * itemsize), side)
            rows = [_load(builder, _stepped(builder, arguments[:2], row), kind) for row in range(side)]
            # Riffling the upper half of the rows into the lower half, log2(side) times, is a transposition.
            for _ in range(side.bit_length() - 1):
                pairs = zip(rows[: side // 2], rows[side // 2 :], strict=True)
                rows = [_shuffle(builder, upper, lower, lanes) for upper, lower in pairs for lanes in (low, high)]
            for row, value in enumerate(rows):
                _store(builder, _stepped(builder, arguments[2:], row), value)

        return types.void(types.int64, types.int64, types.int64, types.int64), generate

    return transpose_tile
