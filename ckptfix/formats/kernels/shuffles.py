"""Kernels that move codes without changing them: transposition, word packing and Marlin's tiles."""

import numpy as np

from ckptfix.formats.kernels.compiler import part
from ckptfix.formats.kernels.vectors import array_at, tile_transposer

_transpose_bytes = tile_transposer(1)
_transpose_halves = tile_transposer(2)
_transpose_words = tile_transposer(4)
_BAND = 64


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


@part
def _riffle_nibbles(word: int) -> int:
    """Nibbles 0..7 to the order 0, 2, 4, 6, 1, 3, 5, 7."""
    swap = (word ^ (word >> 4)) & 0x00F000F0
    word ^= swap | (swap << 4)
    swap = (word ^ (word >> 8)) & 0x0000FF00
    return word ^ (swap | (swap << 8))


@part
def _unriffle_nibbles(word: int) -> int:
    swap = (word ^ (word >> 8)) & 0x0000FF00
    word ^= swap | (swap << 8)
    swap = (word ^ (word >> 4)) & 0x00F000F0
    return word ^ (swap | (swap << 4))


def marlin_tiles(plain: int, tiled: int, inputs: int, outputs: int, inverse: int) -> None:
    """Between bytes [in/2, out] and Marlin's words [in/16, 2 * out], in tiles of 16 inputs by 64 outputs.

    A word holds two pairs of inputs, eight apart, for two outputs, eight apart.
    """
    lines = array_at(plain, (inputs // 2, outputs), np.uint8)
    tiles = array_at(tiled, (inputs // 16, 2 * outputs), np.int32)
    for band in range(tiles.shape[0]):
        words = tiles[band]
        for pair in range(4):
            near, far = lines[8 * band + pair], lines[8 * band + pair + 4]
            for block in range(lines.shape[1] // 16):
                for lane in range(8):
                    left = np.uint64(16 * block + lane)
                    right = left + np.uint64(8)
                    at = np.uint64(128 * (block >> 2) + 16 * lane + 4 * pair + (block & 3))
                    if inverse:
                        word = _unriffle_nibbles(np.int64(words[at]) & 0xFFFFFFFF)
                        near[left], far[left], near[right], far[right] = word, word >> 8, word >> 16, word >> 24
                    else:
                        low = np.int64(near[left]) | np.int64(far[left]) << 8
                        high = np.int64(near[right]) | np.int64(far[right]) << 8
                        words[at] = _riffle_nibbles(low | high << 16)
