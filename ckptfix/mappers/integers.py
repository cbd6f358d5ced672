"""Integer weights in any dialect: what their values must satisfy, and reading those that are stored unpacked."""

import math
from functools import partial

import numpy as np

from ckptfix.formats.memory import pack, unpack
from ckptfix.formats.schemes import Integer
from ckptfix.mappers.reader import Reader, wrong_shape
from ckptfix.models.matrix import Matrix
from ckptfix.models.slots import Slot
from ckptfix.storage.arrays import Array, Computed, Repeated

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


def _pack_signed(bits: int, values: np.ndarray) -> np.ndarray:
    return pack(values.view(np.uint8) + np.uint8(1 << (bits - 1)), bits)


def read_signed(reader: Reader, slot: Slot) -> Matrix:
    """Read weights that are stored as I8, with a scale for each row or each group. Some hold only 4 bits."""
    name, (rows, columns) = f"{slot.name}.weight", slot.shape
    values, label = reader.take(name, slot.shape, ("I8",)), reader.label(slot)
    bits = 4 if label and label.format == "int4" else 8
    if bits == 4 and reader.has_data and (values[:BAND].read().view(np.uint8) + np.uint8(8) > 15).any():
        bits = 8
    if columns * bits % 32:
        raise wrong_shape(values, f"{columns} inputs, which do not fill whole words")
    codes = Computed("I32", (rows, columns * bits // 32), partial(_pack_signed, bits), values, rowwise=True)
    stored = reader.peek(f"{name}_scale")
    if math.prod(stored.shape) == 1:
        scales: Array = Repeated(reader.take(f"{name}_scale", stored.shape).reshaped((1, 1)), rows, rows)
    elif stored.shape == (rows,):
        scales = reader.take(f"{name}_scale", (rows,)).reshaped((rows, 1))
    else:
        scales = reader.take(f"{name}_scale", (rows, columns // reader.group_size(f"{name}_scale", -1, columns)))
    return Matrix(Integer(bits, columns // scales.shape[1]), codes, scales, bias=reader.bias(slot))
