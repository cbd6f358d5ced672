"""Exact changes of format: smaller groups, and wider or explicit zero points."""

from dataclasses import replace
from functools import partial

import numpy as np

from ckptfix.formats.floats import is_column_major
from ckptfix.formats.memory import contiguous, pack, unpack
from ckptfix.formats.schemes import Integer, Nvfp4, ScaledFp4, ceil_div
from ckptfix.models.matrix import Matrix
from ckptfix.storage.arrays import Array, Computed, constant


def can_regroup(matrix: Matrix, size: int) -> bool:
    """Whether each group of this size lies within one of the matrix's groups."""
    own = matrix.format.group_size
    return matrix.group_of_column is None and own > 0 and (own % size == 0 or own >= matrix.shape[1])


def _take_groups(source: np.ndarray, values: np.ndarray) -> np.ndarray:
    return values.T.take(source, axis=0).T if is_column_major(values) else values.take(source, axis=1)


def regrouped(matrix: Matrix, size: int) -> Matrix:
    """Repeat each scale and zero point for the smaller groups that it covers."""
    scheme, (rows, columns) = matrix.format, matrix.shape
    if scheme.group_size == size:
        return matrix
    assert isinstance(scheme, Integer | Nvfp4 | ScaledFp4) and can_regroup(matrix, size)
    source = np.arange(ceil_div(columns, size)) * size // scheme.group_size

    def repeated(part: Array | None) -> Array | None:
        return part and Computed(part.dtype, (rows, source.size), partial(_take_groups, source), part, rowwise=True)

    smaller = replace(scheme, group_size=size)
    return replace(matrix, format=smaller, scales=repeated(matrix.scales), zeros=repeated(matrix.zeros))


def can_widen(matrix: Matrix) -> bool:
    """Whether symmetric int8 holds this matrix exactly."""
    scheme = matrix.format
    return isinstance(scheme, Integer) and (scheme.bits == 4 or scheme.symmetric) and matrix.group_of_column is None


def _widen(size: int, words: np.ndarray, zeros: np.ndarray | None = None) -> np.ndarray:
    codes = unpack(words, 4)
    if zeros is None:
        codes += np.uint8(128 - 8)
    else:
        codes += (np.uint8(128) - contiguous(zeros)).repeat(size, axis=1)[:, : codes.shape[1]]
    return pack(codes, 8)


def widened(matrix: Matrix) -> Matrix:
    """Rewrite 4-bit integers as symmetric int8, which holds every difference of a code and its zero point."""
    scheme, (rows, columns) = matrix.format, matrix.shape
    assert isinstance(scheme, Integer) and can_widen(matrix)
    if scheme.bits == 8:
        return matrix
    inputs = [matrix.codes, *filter(None, [matrix.zeros])]
    codes = Computed("I32", (rows, columns // 4), partial(_widen, scheme.group_size), *inputs, rowwise=True)
    return matrix.reformatted(Integer(8, scheme.group_size), codes, matrix.scales)


def with_zero_points(matrix: Matrix) -> Matrix:
    """Put a symmetric matrix in asymmetric form, to sit beside asymmetric ones."""
    scheme = matrix.format
    if not isinstance(scheme, Integer) or not scheme.symmetric or matrix.scales is None:
        return matrix
    zeros = constant(np.broadcast_to(np.uint8(scheme.midpoint), matrix.scales.shape), "U8")
    return replace(matrix, format=replace(scheme, symmetric=False), zeros=zeros)
