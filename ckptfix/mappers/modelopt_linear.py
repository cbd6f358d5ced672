"""One of ModelOpt's linear layers, in each of its formats. The weights are [out, in]."""

from dataclasses import replace

import numpy as np

from ckptfix.formats.floats import FLOATS
from ckptfix.formats.memory import pack
from ckptfix.formats.schemes import Fp8, Integer, Mxfp4, Mxfp8, Nvfp4
from ckptfix.mappers import dense
from ckptfix.mappers.fp8_scales import read_fp8, stored_scales
from ckptfix.mappers.fused import (
    prefixed,
    present,
)
from ckptfix.mappers.integers import read_signed
from ckptfix.mappers.reader import Reader, unsupported
from ckptfix.models.matrix import Matrix
from ckptfix.models.slots import Slot
from ckptfix.storage.arrays import Array, Computed, Shape
from ckptfix.storage.numeric import relabelled

GROUP_SIZES = (16, 32)
_NVFP4 = {size: Nvfp4(size) for size in GROUP_SIZES}


def is_mxfp4(reader: Reader, scale_name: str) -> bool:
    """Whether FP4 codes with these scales are MXFP4, and not NVFP4."""
    return f"{scale_name}_2" not in reader and reader.peek(scale_name).dtype != "F8_E4M3"


def _fp8_scale_shape(scheme: Fp8, grid: Shape) -> Shape:
    return grid[:1] if scheme.scaling == "channel" else (grid[0], 1, grid[1], 1)


def _is_int4(reader: Reader, module: str, codes: Array) -> bool:
    """Its bytes hold two rows where FP4's hold two columns, so it has twice as many rows of scales as of codes."""
    scales = reader.unclaimed.get(f"{module}.weight_scale")
    return scales is not None and scales.dtype in FLOATS and scales.shape[:1] == (2 * codes.shape[0],)


def matrix_shape(reader: Reader, module: str, codes: Array) -> Shape:
    """Return a module's [out, in]."""
    rows, columns = codes.shape
    if codes.dtype != "U8":
        return rows, columns
    return (2 * rows, columns) if _is_int4(reader, module, codes) else (rows, 2 * columns)


def _pack_row_pairs(stored: np.ndarray) -> np.ndarray:
    unsigned = stored ^ np.uint8(0x88)
    return pack(np.stack([unsigned & 15, unsigned >> 4], axis=1).reshape(-1, stored.shape[1]), 4)


def _read_int4(reader: Reader, slot: Slot) -> Matrix:
    weight, (rows, columns) = f"{slot.name}.weight", slot.shape
    stored = reader.take(weight, (reader.packed_length(weight, rows, 2), columns), ("U8",))
    if columns % 8:
        raise unsupported(stored.origin, f"4-bit integers with {columns} inputs, not a multiple of 8, are not read.")
    size = reader.group_size(f"{weight}_scale", -1, columns)
    reader.pass_over(f"{weight}_scale_2")  # W4A8's kernels round the decoded weights to FP8 with it.
    codes = Computed("I32", (rows, columns // 8), _pack_row_pairs, stored)
    return Matrix(
        Integer(4, size), codes, reader.take(f"{weight}_scale", (rows, columns // size)), bias=reader.bias(slot)
    )


def _read_fp4(reader: Reader, slot: Slot) -> Matrix:
    weight, scale, (rows, columns) = f"{slot.name}.weight", f"{slot.name}.weight_scale", slot.shape
    codes = reader.take(weight, (rows, reader.packed_length(weight, columns, 2)), ("U8",))
    if is_mxfp4(reader, scale):
        groups = reader.packed_length(scale, columns, Mxfp4.group_size)
        return Matrix(Mxfp4(), codes, reader.e8m0_scales(scale, (rows, groups)), bias=reader.bias(slot))
    size = reader.group_size(scale, -1, columns, GROUP_SIZES)
    scales = reader.e4m3_scales(scale, (rows, columns // size))
    return Matrix(_NVFP4[size], codes, scales, global_scale=reader.scalars(f"{scale}_2"), bias=reader.bias(slot))


def read_matrix(reader: Reader, slot: Slot) -> Matrix:
    """Read one linear layer, in whichever format its tensors show."""
    codes = reader.peek(f"{slot.name}.weight")
    if codes.dtype == "F8_E4M3":
        matrix = read_fp8(reader, slot, "weight_scale", _fp8_scale_shape)
    elif codes.dtype == "I8":
        matrix = read_signed(reader, slot)
    elif codes.dtype != "U8":
        return dense.read_matrix(reader, slot)
    elif codes.shape[1:] == slot.shape[1:]:
        matrix = _read_int4(reader, slot)
    else:
        matrix = _read_fp4(reader, slot)
    if input_scale := reader.optional_scalars(f"{slot.name}.input_scale"):
        matrix = replace(matrix, input_scale=input_scale)
    if (factors := f"{slot.name}.pre_quant_scale") in reader:
        matrix = replace(matrix, input_factors=reader.take(factors, slot.shape[1:]))
    return matrix


def write_matrix(name: str, matrix: Matrix) -> dict[str, Array]:
    """Return the tensors of one linear layer in FP4 or FP8."""
    if isinstance(matrix.format, Fp8 | Mxfp8):
        scales = present(weight_scale=stored_scales(matrix, _fp8_scale_shape))
    elif isinstance(matrix.format, Mxfp4):
        scales = present(weight_scale=matrix.scales and relabelled(matrix.scales, "U8"))
    else:
        scales = present(weight_scale=matrix.scales, weight_scale_2=matrix.global_scale)
    inputs = present(input_scale=matrix.input_scale, pre_quant_scale=matrix.input_factors)
    return prefixed(f"{name}.", present(weight=matrix.codes, **inputs, bias=matrix.bias) | scales)
