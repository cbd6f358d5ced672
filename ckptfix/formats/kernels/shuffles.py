"""Kernels that move codes without changing them: transposition and word packing."""

import numpy as np

from ckptfix.formats.kernels.vectors import array_at, tile_transposer

_transpose_bytes = tile_transposer(1)
_transpose_halves = tile_transposer(2)
_transpose_words = tile_transposer(4)
_BAND = 256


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
