"""The innermost loop of a comparison, which decodes the common formats in registers as it adds them up."""

from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ckptfix.formats.kernels import LANES
from ckptfix.formats.kernels.vectors import load, shuffle, splat, stepped

# A run is a stretch of one line, as (encoding, values, scales, shift). The encodings are:
FLOATS = 0  # float32 values.
HALVES = 1  # bfloat16 values.
BYTES = 2  # Signed bytes that hold twice the code, with a scale for each.
GROUPED_BYTES = 3  # The same, with a scale for each 2^shift.
NIBBLES = 4  # 32-bit words, with a symmetric int4 code at bit `shift` and a scale for each.
_I32, _F32 = ir.IntType(32), ir.FloatType()


def _pointer(builder: Any, base: Any, index: Any, vector: Any) -> Any:
    """Unlike a sum of addresses, an index lets all the runs share one counter."""
    element = builder.gep(builder.inttoptr(base, vector.element.as_pointer()), [index], inbounds=True)
    return builder.bitcast(element, vector.as_pointer())


def _read(builder: Any, encoding: int, run: list[Any], place: Any, width: int) -> Any:
    """So many values of a run, from `place` on."""
    (_, values, scales, shift), floats = run, ir.VectorType(_F32, width)

    def integers(bits: int) -> Any:
        return builder.load(_pointer(builder, values, place, ir.VectorType(ir.IntType(bits), width)), align=1)

    def each(value: Any) -> Any:
        return splat(builder, value, width)

    if encoding == FLOATS:
        return builder.bitcast(integers(32), floats)
    if encoding == HALVES:
        widened = builder.zext(integers(16), ir.VectorType(_I32, width))
        return builder.bitcast(builder.shl(widened, each(_I32(16))), floats)
    if encoding == GROUPED_BYTES:
        scale = each(load(builder, stepped(builder, (scales, builder.lshr(place, shift)), 4), _F32))
    else:
        scale = builder.load(_pointer(builder, scales, place, floats), align=1)
    if encoding == NIBBLES:
        codes = builder.and_(builder.lshr(integers(32), each(builder.trunc(shift, _I32))), each(_I32(15)))
        return builder.fmul(builder.sitofp(builder.sub(codes, each(_I32(8))), floats), scale)
    return builder.fmul(builder.sitofp(integers(8), floats), builder.fmul(scale, each(_F32(0.5))))


def _read_two(builder: Any, encoding: int, runs: list[list[Any]], place: Any, width: int) -> list[Any]:
    first, second = runs
    if encoding == BYTES:  # Two columns that share a byte share their scales too.
        second = [*second[:2], *first[2:]]
    return [_read(builder, encoding, run, place, width) for run in (first, second)]


def _prefetch(builder: Any, address: Any) -> None:
    """Start fetching into the second-level cache. A bad address is ignored."""
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.inttoptr(address, cgutils.voidptr_t), _I32(0), _I32(2), _I32(1)])


def _add_terms(builder: Any, pairs: list[tuple[Any, Any]], along: list[Any], across: list[Any], place: Any) -> None:
    """`pairs` has (theirs, miss) for each line."""
    floats = pairs[0][0].type
    kind = ir.FunctionType(floats, [floats] * 3)
    multiply_add = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{floats.count}f32")
    for term, (first, second) in enumerate(((0, 0), (1, 1), (1, 0))):
        address = _pointer(builder, stepped(builder, across, term), place, floats)
        total = builder.load(address, align=1)
        for line, pair in enumerate(pairs):
            own = along[3 * line + term]
            builder.store(builder.call(multiply_add, [pair[first], pair[second], builder.load(own)]), own)
            total = builder.call(multiply_add, [pair[first], pair[second], total])
        builder.store(total, address, align=1)


def _lane_sum(builder: Any, vector: Any) -> Any:
    while (half := vector.type.count // 2) > 0:
        low, high = (shuffle(builder, vector, vector, list(range(start, start + half))) for start in (0, half))
        vector = builder.fadd(low, high)
    return builder.extract_element(vector, _I32(0))


def _add_part(builder: Any, width: int, part: Any, arguments: Any) -> list[Any]:
    """Emit the loop over one part of every vector of LANES places, and return its six sums for each lane."""

    def unpacked(nested: Any) -> list[Any]:
        return [cgutils.unpack_tuple(builder, inner) for inner in cgutils.unpack_tuple(builder, nested)]

    # Each turn of the loop takes LANES places, which is what one prefetch is good for.
    parts = LANES // width
    turns = builder.udiv(arguments[0], part.type(parts))
    sides, streams = [unpacked(side) for side in arguments[1:3]], unpacked(arguments[4])
    totals = cgutils.unpack_tuple(builder, arguments[3])
    along = [cgutils.alloca_once_value(builder, ir.VectorType(_F32, width)(None)) for _ in range(6)]
    first_place, turns_done = builder.mul(part, part.type(width)), builder.mul(part, turns)
    # A loop for each pair, so that none has a branch in it.
    for encodings in product(range(NIBBLES + 1), repeat=2):
        cases = list(zip(encodings, sides, strict=True))
        matches = [builder.icmp_signed("==", runs[0][0], runs[0][0].type(encoding)) for encoding, runs in cases]
        with builder.if_then(builder.and_(*matches)), cgutils.for_range(builder, turns) as loop:
            for stream in streams:
                _prefetch(builder, stepped(builder, stream, builder.add(turns_done, loop.index)))
            for offset in range(0, parts * LANES, LANES):
                place = builder.add(stepped(builder, (first_place, loop.index), parts * LANES), part.type(offset))
                mine, wanted = (_read_two(builder, encoding, runs, place, width) for encoding, runs in cases)
                pairs = [(right, builder.fsub(value, right)) for value, right in zip(mine, wanted, strict=True)]
                _add_terms(builder, pairs, along, totals, place)
    return [builder.load(sums) for sums in along]


def two_line_adder(width: int) -> Any:
    """Return the operation for a CPU whose registers hold `width` floats. Its results do not depend on that."""

    @intrinsic
    def add_up_two_lines(context: Any, vectors: Any, ours: Any, theirs: Any, across: Any, ahead: Any) -> Any:
        """Sum theirs², miss² and miss x theirs for each of two lines, as six floats. Here miss = ours - theirs.

        Each side is two runs of one encoding, `vectors` x LANES long. The same three terms are added to the rows of
        `across`, an address and a pitch. Meanwhile each address and step in `ahead` is prefetched, which hides the
        wait for memory behind the arithmetic.
        """

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            totals = [cgutils.alloca_once_value(builder, ir.VectorType(_F32, width)(None)) for _ in range(6)]
            with cgutils.for_range(builder, arguments[0].type(LANES // width)) as parts:
                for total, sums in zip(totals, _add_part(builder, width, parts.index, arguments), strict=True):
                    builder.store(builder.fadd(builder.load(total), sums), total)
            results = [_lane_sum(builder, builder.load(total)) for total in totals]
            return context.make_tuple(builder, signature.return_type, results)

        return types.UniTuple(types.float32, 6)(vectors, ours, theirs, across, ahead), generate

    return add_up_two_lines
