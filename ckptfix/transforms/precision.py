"""Changes of format that round or lose: dequantizing, and narrowing scales to bf16."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from ckptfix.formats.packed import widen_scales
from ckptfix.formats.schemes import Dense, Mxfp4, Mxfp8, ScaledFp4
from ckptfix.models.matrix import Matrix
from ckptfix.models.model import Model
from ckptfix.storage.arrays import Array, Computed
from ckptfix.storage.numeric import cast


def is_exact_in_bf16(matrix: Matrix) -> bool:
    """Whether bf16 holds every value of this matrix."""
    return matrix.format in (Dense("BF16"), Dense("F8_E5M2"), Mxfp4(), Mxfp8()) and matrix.input_factors is None


def _dequantized(matrix: Matrix, by_column: bool) -> Matrix:
    return matrix.reformatted(Dense("BF16"), matrix.decoded("BF16", by_column))


def dequantized(model: Model, names: Iterable[str]) -> Model:
    """Decode these matrices to bf16, in the memory order in which they will be written."""
    slots = [model.architecture.matrices[name] for name in names if model.matrices[name].format != Dense("BF16")]
    transposed = {slot.name for slot in slots if slot.kind == "experts" and model.architecture.family.stacks_experts}
    model = model.mapped_fused(
        partial(_dequantized, by_column=True), [slot.name for slot in slots if slot.name in transposed]
    )
    return model.mapped(
        partial(_dequantized, by_column=False), [slot.name for slot in slots if slot.name not in transposed]
    )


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
    model, slots = with_bf16_biases(dequantized(model, names), biased), model.architecture.tensors
    narrowed = {
        name: cast(array, "BF16") for name, array in model.tensors.items() if not stays(slots[name].kind, array)
    }
    return replace(model, tensors={**model.tensors, **narrowed}) if narrowed else model


def with_folded_scales(matrix: Matrix) -> Matrix:
    """Keep the FP4 codes, and multiply the block scale and any global scale into one bf16."""
    scales, rows = matrix.scales, matrix.shape[0]
    if scales is None or isinstance(matrix.format, ScaledFp4):
        return matrix
    factor = matrix.global_scale

    def fold(stored: np.ndarray, *global_scale: np.ndarray) -> np.ndarray:
        factors = np.broadcast_to(global_scale[0].reshape(-1, 1), (rows, 1)) if global_scale else None
        return widen_scales(stored, scales.dtype, factors, "BF16")

    folded = Computed("BF16", scales.shape, fold, scales, *filter(None, [factor]))
    # MXFP4's noise is above plain FP4's, so it is remembered.
    earlier_formats = matrix.history if isinstance(matrix.format, Mxfp4) else matrix.earlier_formats
    return Matrix(
        ScaledFp4(matrix.format.group_size), matrix.codes, folded, bias=matrix.bias, earlier_formats=earlier_formats
    )
