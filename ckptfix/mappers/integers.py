"""What the values of packed integers must satisfy, in whichever dialect they come."""

import numpy as np

from ckptfix.formats.memory import unpack
from ckptfix.formats.schemes import Integer
from ckptfix.mappers.reader import wrong_shape
from ckptfix.models.matrix import Matrix
from ckptfix.storage.arrays import Array

BAND = 64
"""So many rows show which way a matrix leans."""


def is_act_order(order: Array, indices: np.ndarray, group_size: int) -> bool:
    """Act-order only shuffles the columns' groups. Indices that are anything else are damaged."""
    in_order = np.arange(indices.size) // group_size
    if np.array_equal(indices, in_order):
        return False
    if not np.array_equal(np.sort(indices), in_order):
        raise wrong_shape(order, f"an index that puts {group_size} columns in each group")
    return True


def _mean_step(matrix: Matrix, zeros: np.ndarray) -> float:
    """The mean of code minus zero point over a band of rows. For trained weights it is a small part of one step."""
    scheme = matrix.format
    assert isinstance(scheme, Integer)
    codes, band = unpack(matrix.codes[:BAND].read(), scheme.bits), zeros[:BAND]
    group = matrix.group_of_column.read() if matrix.group_of_column else np.arange(codes.shape[1]) // scheme.group_size
    return float(codes.mean() - band.mean(axis=0) @ np.bincount(group, minlength=band.shape[1]) / group.size)


def zero_points_fit(matrix: Matrix, zeros: np.ndarray) -> bool:
    """Zero points that are all alike were not fitted to their groups, so they get less room."""
    assert isinstance(matrix.format, Integer)
    room = 0.7 if (zeros == zeros.flat[0]).all() else 2
    return abs(_mean_step(matrix, zeros)) < room * matrix.format.midpoint / 8
