"""FP8 and integer weights, which several dialects store alike."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ckptfix.findings import finding
from ckptfix.formats.floats import FLOATS
from ckptfix.formats.memory import pack, unpack
from ckptfix.formats.schemes import FP8_BY_BLOCK, FP8_BY_CHANNEL, Fp8, Integer, Mxfp4, Mxfp8, Nvfp4, ceil_div
from ckptfix.mappers.reader import Reader, wrong_shape
from ckptfix.models.architecture import Slot
from ckptfix.models.model import Matrix
from ckptfix.storage.arrays import Array, Computed, Repeated, Shape, relabelled

StoredShape = Callable[[Fp8, Shape], Shape]
"""From a format and its scales' [row blocks, groups] to the shape in which a dialect stores them."""
BAND = 64
"""So many rows show which way a matrix leans."""
NVFP4_BY_GROUP_SIZE = {size: Nvfp4(size) for size in (16, 32)}


def grid_of(scheme: Fp8, rows: int, columns: int) -> Shape:
    """Return how many scales a matrix has down and across."""
    return (1, 1) if scheme.scaling == "tensor" else (ceil_div(rows, scheme.block_rows), scheme.groups(columns))


def as_grid(scheme: Fp8, grid: Shape) -> Shape:
    """Store the scales as the matrix that they are."""
    return grid


def _squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def with_scales(scheme: Fp8, codes: Array, grid: Array) -> Matrix:
    """Return a matrix by channel or by block, whose scales are [row blocks, groups]."""
    return Matrix(scheme, codes, Repeated(grid, scheme.block_rows, codes.shape[0]) if scheme.block_rows > 1 else grid)


def _read_scaled(reader: Reader, slot: Slot, codes: Array, name: str, stored_shape: StoredShape) -> Matrix:
    stored = reader.peek(name)
    rows, columns = slot.shape
    label = reader.label(slot)
    if stored.dtype in ("U8", "F8_E8M0") or (label and label.format == Mxfp8.name and len(stored.shape) == 2):
        groups = Mxfp8().groups(columns)
        if stored.shape == (rows, groups) or stored.dtype == "U8":
            return Matrix(Mxfp8(), codes, reader.e8m0_scales(name, (rows, groups)))
    # A matrix of one block has one scale, so the label comes first.
    schemes = [Fp8(), FP8_BY_CHANNEL, FP8_BY_BLOCK]
    if label and label.fp8:
        schemes.insert(0, label.fp8)
    fitting = (item for item in schemes if _squeezed(grid_of(item, rows, columns)) == _squeezed(stored.shape))
    scheme = next(fitting, None)
    if scheme is None:
        blocks = list(grid_of(FP8_BY_BLOCK, rows, columns))
        raise wrong_shape(stored, f"one scale, one for each of {rows} rows, or {blocks} for blocks of 128")
    if scheme.scaling == "tensor":
        is_own_dtype = stored_shape is as_grid
        return Matrix(scheme, codes, global_scale=reader.float_scalar(name) if is_own_dtype else reader.scalars(name))
    grid = grid_of(scheme, rows, columns)
    scales = reader.take(name, stored.shape, (*FLOATS, "F8_E8M0"))
    wanted = stored_shape(scheme, grid)
    if stored.shape != wanted and math.prod(grid) > 1:
        detail = f"FP8 scales are stored as {list(stored.shape)}, where this layout has {list(wanted)}."
        reader.findings.append(finding("scale-encoding", stored.origin, detail))
        reader.claimed[name] = scales.reshaped(wanted)
    return with_scales(scheme, codes, scales.reshaped(grid))


def read_fp8(reader: Reader, slot: Slot, scale_suffix: str, stored_shape: StoredShape = as_grid) -> Matrix:
    """Read the weights, scales and bias of one E4M3 linear layer."""
    codes = reader.take(f"{slot.name}.weight", slot.shape, ("F8_E4M3",))
    matrix = _read_scaled(reader, slot, codes, f"{slot.name}.{scale_suffix}", stored_shape)
    return replace(matrix, bias=reader.bias(slot))


def stored_scales(matrix: Matrix, stored_shape: StoredShape = as_grid) -> Array:
    """Return the scales of an FP8, MXFP8 or MXFP4 matrix as a dialect stores them."""
    scheme, scales = matrix.format, matrix.scales
    if scales is None:
        assert matrix.global_scale is not None
        return matrix.global_scale
    if not isinstance(scheme, Fp8):
        return relabelled(scales, "U8")
    grid = scales.base if isinstance(scales, Repeated) else scales[:: scheme.block_rows]
    return grid.reshaped(stored_shape(scheme, grid.shape))


def is_mxfp4(reader: Reader, scale: str, global_scale: str) -> bool:
    """Whether FP4 codes are MXFP4, and not NVFP4, given the names that their scales would have."""
    return global_scale not in reader and reader.peek(scale).dtype != "F8_E4M3"


def read_fp4(reader: Reader, slot: Slot, weight: str, global_scale: str) -> tuple[Mxfp4 | Nvfp4, Array, Array]:
    """Read the format, codes and block scales of one linear layer. NVFP4's global scale is left for the dialect."""
    rows, columns = slot.shape
    scale = f"{slot.name}.weight_scale"
    codes = reader.take(weight, (rows, reader.packed_length(weight, columns, 2)), ("U8",))
    if is_mxfp4(reader, scale, global_scale):
        groups = reader.packed_length(scale, columns, Mxfp4.group_size)
        return Mxfp4(), codes, reader.e8m0_scales(scale, (rows, groups))
    size = reader.group_size(scale, -1, columns, NVFP4_BY_GROUP_SIZE)
    return NVFP4_BY_GROUP_SIZE[size], codes, reader.e4m3_scales(scale, (rows, columns // size))


def is_act_order(order: Array, indices: np.ndarray, group_size: int) -> bool:
    """Act-order only shuffles the columns' groups. Indices that are anything else are damaged."""
    in_order = np.arange(indices.size) // group_size
    if np.array_equal(indices, in_order):
        return False
    if not np.array_equal(np.sort(indices), in_order):
        raise wrong_shape(order, f"an index that puts {group_size} columns in each group")
    return True


def check_zero_points(reader: Reader, matrix: Matrix, zeros: np.ndarray, name: str) -> None:
    """Report zero points far from the codes' mean. For trained weights, the gap is a small part of one step."""
    scheme = matrix.format
    assert isinstance(scheme, Integer)
    codes = unpack(matrix.codes[:BAND].read(), scheme.bits)
    group = matrix.group_of_column.read() if matrix.group_of_column else np.arange(codes.shape[1]) // scheme.group_size
    mean_zero = zeros[:BAND].mean(axis=0) @ np.bincount(group, minlength=zeros.shape[1]) / group.size
    # Zero points that are all alike were not fitted to their groups, so they get less room.
    room = 0.7 if (zeros == zeros.flat[0]).all() else 2
    if abs(codes.mean() - mean_zero) >= room * scheme.midpoint / 8:
        reader.findings.append(finding("zero-point-implausible", name))


def _pack_signed(bits: int, values: np.ndarray) -> np.ndarray:
    return pack(values.view(np.uint8) + np.uint8(1 << (bits - 1)), bits)


def read_signed(reader: Reader, slot: Slot) -> Matrix:
    """Read weights that are stored as I8, with a scale for each row or each group. Some hold only 4 bits."""
    scale = f"{slot.name}.weight_scale"
    rows, columns = slot.shape
    values = reader.take(f"{slot.name}.weight", slot.shape, ("I8",))
    label = reader.label(slot)
    bits = 4 if label and label.format == "int4" else 8
    if bits == 4 and reader.has_data and (values[:BAND].read().view(np.uint8) + np.uint8(8) > 15).any():
        bits = 8
    if columns * bits % 32:
        raise wrong_shape(values, f"{columns} inputs, which do not fill whole words")
    codes = Computed("I32", (rows, columns * bits // 32), partial(_pack_signed, bits), values, rowwise=True)
    stored = reader.peek(scale)
    if math.prod(stored.shape) == 1:
        scales: Array = Repeated(reader.take(scale, stored.shape).reshaped((1, 1)), rows, rows)
    elif stored.shape == (rows,):
        scales = reader.take(scale, (rows,)).reshaped((rows, 1))
    else:
        scales = reader.take(scale, (rows, columns // reader.group_size(scale, -1, columns)))
    return Matrix(Integer(bits, columns // scales.shape[1]), codes, scales, bias=reader.bias(slot))
