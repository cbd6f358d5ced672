"""Change a matrix's format and keep its values, exactly or but for rounding: regroup, widen, cast and dequantize."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ckptfix.formats.floats import E8M0_ONE, FP4_VALUES, from_float32, is_column_major, look_up
from ckptfix.formats.memory import contiguous, pack, unpack
from ckptfix.formats.packed import widen_scales
from ckptfix.formats.schemes import Dense, Integer, Mxfp4, Mxfp8, Nvfp4, ScaledFp4, ceil_div
from ckptfix.models.model import Matrix, Model
from ckptfix.storage.arrays import Array, Computed, cast, constant

_HIGHEST, _LOWEST = 8, -9
_LOWEST_NORMAL = -6
_BLOCK_BYTES = Mxfp4.group_size // 2
# Keeps the global scale, and its reciprocal, within float32.
_LOWEST_TOP = 16


def can_regroup(matrix: Matrix, size: int) -> bool:
    """Whether each group of this size lies within one of the matrix's groups."""
    own = matrix.format.group_size
    return matrix.group_of_column is None and own > 0 and (own % size == 0 or own >= matrix.shape[1])


def _take_groups(source: np.ndarray, values: np.ndarray) -> np.ndarray:
    return values.T.take(source, axis=0).T if is_column_major(values) else values.take(source, axis=1)


def regrouped(matrix: Matrix, size: int) -> Matrix:
    """Repeat each scale and zero point for the smaller groups that it covers."""
    scheme = matrix.format
    rows, columns = matrix.shape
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
    scheme = matrix.format
    rows, columns = matrix.shape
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


def is_exact_in_bf16(matrix: Matrix) -> bool:
    """Whether bf16 holds every value of this matrix."""
    return matrix.format in (Dense("BF16"), Dense("F8_E5M2"), Mxfp4(), Mxfp8()) and matrix.input_factors is None


def dequantized(model: Model, names: Iterable[str]) -> Model:
    """Decode these matrices to bf16, in the memory order in which they will be written."""

    def decoded(matrix: Matrix, by_column: bool = False) -> Matrix:
        return matrix.reformatted(Dense("BF16"), matrix.decoded("BF16", by_column))

    names = [name for name in names if model.matrices[name].format != Dense("BF16")]
    if model.architecture.family.stacks_experts:
        experts = [name for name in names if model.architecture.matrices[name].kind == "experts"]
        names = [name for name in names if model.architecture.matrices[name].kind != "experts"]
        model = model.mapped_fused(partial(decoded, by_column=True), experts)
    return model.mapped(decoded, names)


def with_bf16_biases(model: Model, names: Iterable[str]) -> Model:
    """Round the biases of these matrices to bf16."""
    wide = [name for name in names if (bias := model.matrices[name].bias) and bias.dtype != "BF16"]
    return model.mapped(lambda matrix: replace(matrix, bias=matrix.bias and cast(matrix.bias, "BF16")), wide)


def with_bf16_scales(model: Model, names: Iterable[str]) -> Model:
    """Round the float16 and float32 scales of these matrices to bf16."""
    wide = [name for name in names if (scales := model.matrices[name].scales) and scales.dtype in ("F16", "F32")]
    return model.mapped(lambda matrix: replace(matrix, scales=matrix.scales and cast(matrix.scales, "BF16")), wide)


def with_bf16_tensors(model: Model) -> Model:
    """Round everything dense to bf16, less the towers and what the family keeps in float32 on purpose."""

    def stays(kind: str, array: Array) -> bool:
        wide = array.dtype == "F32" and kind in model.architecture.family.float32_kinds
        return wide or kind == "tower" or array.dtype not in ("F16", "F32", "F8_E5M2")

    dense = [slot for slot in model.slots() if model.matrices[slot.name].is_dense]
    names = [slot.name for slot in dense if not stays(slot.kind, model.matrices[slot.name].codes)]
    biased = [slot.name for slot in model.slots() if slot.kind != "tower"]
    model = with_bf16_biases(dequantized(model, names), biased)
    slots = model.architecture.tensors
    narrowed = {name: cast(own, "BF16") for name, own in model.tensors.items() if not stays(slots[name].kind, own)}
    return replace(model, tensors={**model.tensors, **narrowed}) if narrowed else model


def with_folded_scales(matrix: Matrix) -> Matrix:
    """Keep the FP4 codes, and multiply the block scale and any global scale into one bf16."""
    scales = matrix.scales
    if scales is None or isinstance(matrix.format, ScaledFp4):
        return matrix

    def fold(stored: np.ndarray, *global_scale: np.ndarray) -> np.ndarray:
        factors = np.broadcast_to(global_scale[0].reshape(-1, 1), (scales.shape[0], 1)) if global_scale else None
        return widen_scales(stored, scales.dtype, factors, "BF16")

    folded = Computed("BF16", scales.shape, fold, scales, *filter(None, [matrix.global_scale]))
    # MXFP4's noise is above plain FP4's, so it is remembered.
    earlier_formats = matrix.history if isinstance(matrix.format, Mxfp4) else matrix.earlier_formats
    scheme = ScaledFp4(matrix.format.group_size)
    return Matrix(scheme, matrix.codes, folded, bias=matrix.bias, earlier_formats=earlier_formats)


class ExponentRange(NamedTuple):
    """The stored exponents of the blocks that hold any weight.

    E4M3 holds the 18 powers of two from 2^-9 to 2^8. Matrices whose exponents span no more keep every value as NVFP4.
    """

    lowest: int = E8M0_ONE
    highest: int = E8M0_ONE

    @property
    def fits(self) -> bool:
        """Whether NVFP4 holds them all."""
        return self.highest - self.lowest <= _HIGHEST - _LOWEST


def _range_of(matrix: Matrix, skips_empty_blocks: bool) -> tuple[int, int]:
    assert matrix.scales is not None
    exponents = matrix.scales.read()
    if skips_empty_blocks:
        blocks = contiguous(matrix.codes.read()).reshape(*exponents.shape, _BLOCK_BYTES)
        exponents = exponents[(blocks & 0x77).any(axis=2)]
    return int(exponents.min(initial=255)), int(exponents.max(initial=_LOWEST_TOP))


def exponent_range(matrices: Sequence[Matrix]) -> ExponentRange:
    """Measure matrices that must share a global scale. A block of zeros may have any exponent, and does not count."""
    for skips_empty_blocks in (False, True):  # The second pass reads the codes too, and few matrices need it.
        lowest, highest = zip(*(_range_of(matrix, skips_empty_blocks) for matrix in matrices), strict=True)
        if max(highest) - min(lowest) <= _HIGHEST - _LOWEST_NORMAL:
            break
    return ExponentRange(min(lowest), max(highest))


def _shrinking_table() -> np.ndarray:
    """[shift, byte]: the two codes nearest to those of the byte, once their values are halved `shift` times."""
    sizes = np.array(FP4_VALUES[:8])
    nearest = np.array([np.abs(sizes[:, None] / 2**shift - sizes).argmin(axis=1) for shift in range(6)])
    codes = np.concatenate([nearest, nearest + 8], axis=1)
    return np.asarray(codes[:, None, :] | codes[:, :, None] << 4, np.uint8).reshape(len(codes), 256)


def _rounded_codes(top: int, codes: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    table = _shrinking_table()
    shifts = (top - (_HIGHEST - _LOWEST) - exponents.astype(np.int16)).clip(0, len(table) - 1).astype(np.uint8)
    return np.asarray(table[shifts.repeat(_BLOCK_BYTES, axis=1), codes])


def as_nvfp4(exponents: ExponentRange, matrix: Matrix) -> Matrix:
    """Cast a matrix whose exponents lie in this range. Blocks below what NVFP4 holds are rounded to its least scale."""
    assert matrix.scales is not None
    powers = (np.arange(256) - exponents.highest + _HIGHEST).clip(_LOWEST, _HIGHEST)
    table = from_float32(np.exp2(powers).astype(np.float32), "F8_E4M3")
    rows, groups = matrix.scales.shape

    def block_scales(stored: np.ndarray) -> np.ndarray:
        return look_up(table, stored).repeat(2, axis=1)

    scales = Computed("F8_E4M3", (rows, 2 * groups), block_scales, matrix.scales, rowwise=True)
    codes = matrix.codes
    if not exponents.fits:
        rounded = partial(_rounded_codes, exponents.highest)
        codes = Computed("U8", codes.shape, rounded, codes, matrix.scales, rowwise=True)
    global_scale = constant(np.array(2.0 ** (exponents.highest - E8M0_ONE - _HIGHEST), np.float32), "F32")
    return replace(matrix.reformatted(Nvfp4(), codes, scales), global_scale=global_scale)
