"""Kernels that move codes without changing them: transposition, word packing and Marlin's tiles."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ckptfix.formats.kernels.vectors import array_at, load, riffle, store, tile_transposer

_transpose_bytes = tile_transposer(1)
_transpose_halves = tile_transposer(2)
_transpose_words = tile_transposer(4)
_BAND = 256
_BYTES = ir.VectorType(ir.IntType(8), 16)
_LANE_BYTES = 64


def transpose(
    source: int, source_pitch: int, target: int, target_pitch: int, rows: int, columns: int, size: int
) -> None:
    """Transpose `rows` x `columns` items of `size` bytes; both counts are multiples of 16 / size."""
    side = 16 // size
    for band in range(0, rows, _BAND):
        for column in range(0, columns, side):
            for row in range(band, min(band + _BAND, rows), side):
                read = source + row * source_pitch + column * size
                write = target + column * target_pitch + row * size
                if size == 1:
                    _transpose_bytes(read, source_pitch, write, target_pitch)
                elif size == 2:
                    _transpose_halves(read, source_pitch, write, target_pitch)
                else:
                    _transpose_words(read, source_pitch, write, target_pitch)


def join_byte_lines(source: int, target: int, n: int, m: int) -> None:
    """Join bytes [4n, m] into words [n, m]."""
    lines, words = array_at(source, (4 * n, m), np.uint8), array_at(target, (n, m), np.int32)
    for line in range(words.shape[0]):
        a, b, c, d = lines[4 * line], lines[4 * line + 1], lines[4 * line + 2], lines[4 * line + 3]
        joined = words[line]
        for i in range(joined.size):
            joined[i] = np.uint32(a[i]) | np.uint32(b[i]) << 8 | np.uint32(c[i]) << 16 | np.uint32(d[i]) << 24


def split_word_lines(source: int, target: int, n: int, m: int) -> None:
    """Split words [n, m] into bytes [4n, m]."""
    words, lines = array_at(source, (n, m), np.int32), array_at(target, (4 * n, m), np.uint8)
    for line in range(lines.shape[0]):
        joined, split, shift = words[line // 4], lines[line], np.uint32(8 * (line % 4))
        for i in range(split.size):
            split[i] = np.uint8(np.uint32(joined[i]) >> shift)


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


def move_marlin_tiles(plain: int, tiled: int, inputs: int, outputs: int, inverse: int) -> None:
    """Move 4-bit codes between bytes [in/2, out] and Marlin's words [in/16, 2 * out], in tiles of 16 by 64.

    In a tile, a pair of lines of bytes, four apart, gives four words to each of eight lanes. A word holds the codes of
    two outputs, eight apart, in one block of 16: first the lines' low nibbles, then their high ones.
    """
    for band in range(0, inputs // 2 * outputs, 8 * outputs):
        for first_output in range(0, outputs, 64):
            for pair in range(4):
                near, words = plain + band + pair * outputs + first_output, tiled + band + 8 * first_output + 16 * pair
                if inverse:
                    _from_words(near, near + 4 * outputs, words)
                else:
                    _to_words(near, near + 4 * outputs, words)
