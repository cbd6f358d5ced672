"""The kernel that moves 4-bit codes into Marlin's tiles of 16 inputs by 64 outputs, and back.

In a tile, a pair of lines of bytes, four apart, gives four words to each of eight lanes. A word holds the codes of two
outputs, eight apart, in one block of 16: first the lines' low nibbles, then their high ones.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ckptfix.formats.kernels.vectors import load, riffle, store

_BYTES = ir.VectorType(ir.IntType(8), 16)
_LANE_BYTES = 64


def _cross_nibbles(builder: Any, rows: list[Any]) -> list[Any]:
    """Of each two vectors, make one of their low nibbles and one of their high ones. Done twice, it changes nothing."""
    four, low, high = (_BYTES([value] * 16) for value in (4, 0x0F, 0xF0))
    crossed = []
    for near, far in zip(rows[::2], rows[1::2], strict=True):
        crossed.append(builder.or_(builder.and_(near, low), builder.shl(far, four)))
        crossed.append(builder.or_(builder.lshr(near, four), builder.and_(far, high)))
    return crossed


def _pair_mover(inverse: bool) -> Any:
    @intrinsic
    def move_pair(context: Any, near: Any, far: Any, words: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, given: Any) -> None:
            blocks = [builder.add(line, line.type(16 * block)) for block in range(4) for line in given[:2]]
            lanes = [builder.add(given[2], given[2].type(_LANE_BYTES * lane)) for lane in range(8)]
            if inverse:
                rows = riffle(builder, [load(builder, place, _BYTES) for place in lanes], (4, 2, 1))
                moved = zip(blocks, _cross_nibbles(builder, rows), strict=True)
            else:
                rows = _cross_nibbles(builder, [load(builder, place, _BYTES) for place in blocks])
                moved = zip(lanes[::2] + lanes[1::2], riffle(builder, rows, (4, 2, 1, 4)), strict=True)
            for place, row in moved:
                store(builder, place, row)

        return types.void(types.int64, types.int64, types.int64), generate

    return move_pair


_to_words, _from_words = _pair_mover(inverse=False), _pair_mover(inverse=True)


def move_tiles(plain: int, tiled: int, inputs: int, outputs: int, inverse: int) -> None:
    """Between bytes [in/2, out] and Marlin's words [in/16, 2 * out]."""
    for band in range(0, inputs // 2 * outputs, 8 * outputs):
        for first_output in range(0, outputs, 64):
            for pair in range(4):
                near, words = plain + band + pair * outputs + first_output, tiled + band + 8 * first_output + 16 * pair
                if inverse:
                    _from_words(near, near + 4 * outputs, words)
                else:
                    _to_words(near, near + 4 * outputs, words)
