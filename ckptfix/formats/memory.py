"""Rearrange arrays in memory. Arrays keep the order they were stored in until something needs the other."""

import numpy as np

from ckptfix.formats import kernels
from ckptfix.formats.floats import is_column_major

# Below this many items numpy is quicker than loading a kernel.
_SMALL = 1 << 17


def contiguous(values: np.ndarray) -> np.ndarray:
    """Return the same values in row-major order; a copy only if they are not."""
    size = values.itemsize
    if values.size < _SMALL or size > 4 or not is_column_major(values) or values.strides[0] != size:
        return np.asarray(values, order="C")
    return transposed_in_memory(values)


def transposed_in_memory(values: np.ndarray) -> np.ndarray:
    """Copy a matrix whose columns are contiguous into row-major order."""
    if not kernels.available("shuffles.transpose", values.size):
        return np.asarray(values, order="C")
    size = values.itemsize
    result = np.empty(values.shape, values.dtype)
    rows, columns = (length - length % (16 // size) for length in values.shape)
    kernels.run("shuffles.transpose", values, values.strides[1], result, result.strides[0], columns, rows, size)
    result[rows:] = values[rows:]
    result[:, columns:] = values[:, columns:]
    return result


def empty_like(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return an empty array of this shape, with the other's dtype and memory order."""
    return np.empty(shape, values.dtype, order="F" if is_column_major(values) else "C")


def bytes_to_words(codes: np.ndarray) -> np.ndarray:
    """Join U8 [out, 4n] into I32 [out, n]."""
    if not (is_column_major(codes) and kernels.available("shuffles.join_byte_lines", codes.size)):
        return contiguous(codes).view(np.int32)
    words = np.empty((codes.shape[1] // 4, codes.shape[0]), np.int32)
    kernels.run("shuffles.join_byte_lines", contiguous(codes.T), words, *words.shape)
    return words.T


def words_to_bytes(words: np.ndarray) -> np.ndarray:
    """Split I32 [out, n] into U8 [out, 4n]."""
    if not (is_column_major(words) and kernels.available("shuffles.split_word_lines", words.nbytes)):
        return contiguous(words).view(np.uint8)
    lines = np.empty((words.shape[1] * 4, words.shape[0]), np.uint8)
    kernels.run("shuffles.split_word_lines", contiguous(words.T), lines, *words.T.shape)
    return lines.T


def unpack(words: np.ndarray, bits: int) -> np.ndarray:
    """Split words [out, n] into one byte for each code."""
    packed = contiguous(words).view(np.uint8)
    if bits == 8:
        return packed
    wide = packed.astype("<u2")
    nibbles: np.ndarray = ((wide | (wide << 4)) & 0x0F0F).view(np.uint8)
    return nibbles


def pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """Pack one byte for each code into I32 words [out, n]."""
    codes = contiguous(codes)
    if bits == 4:
        pairs = codes.view("<u2")
        codes = (pairs | (pairs >> 4)).astype(np.uint8)
    return codes.view(np.int32)
