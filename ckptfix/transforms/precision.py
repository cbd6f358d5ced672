"""Changes of format that round or lose: dequantizing, requantizing, and narrowing scales to bf16."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from ckptfix.formats import quantize
from ckptfix.formats.floats import from_float32
from ckptfix.formats.packed import Packed, decode, widen_scales
from ckptfix.formats.rounding import round_to
from ckptfix.formats.schemes import Dense, Fp8, Integer, Mxfp4, Mxfp8, Nvfp4, ScaledFp4, ceil_div
from ckptfix.models.matrix import Matrix
from ckptfix.models.model import Model
from ckptfix.storage.arrays import Array, Computed, Shape
from ckptfix.storage.numeric import cast

# So many weights at a time stay in the cache between the decoding and the search.
_WEIGHTS_AT_ONCE = 1 << 20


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


class _Derived(Array):
    """An array that depends, row by row, on a whole matrix."""

    __slots__ = ("function", "matrix")

    def __init__(self, dtype: str, shape: Shape, function: Callable[[Packed], np.ndarray], matrix: Matrix) -> None:
        self.dtype, self.shape, self.function, self.matrix = dtype, shape, function, matrix

    @property
    def inputs(self) -> list[Array]:
        return [self.matrix.codes]

    def read(self) -> np.ndarray:
        return self.function(self.matrix.load())


def _by_bands(function: Callable[[np.ndarray], np.ndarray], matrix: Packed) -> np.ndarray:
    rows, columns = matrix.shape
    step = max(64, _WEIGHTS_AT_ONCE // columns // 64 * 64)
    bands = (decode(matrix.rows(slice(start, start + step)), by_column=True) for start in range(0, rows, step))
    return np.concatenate([function(band).T for band in bands], axis=1).T


def requantized(scheme: Mxfp4 | Integer, matrix: Matrix) -> Matrix:
    """Quantize a matrix anew, with the scales that give the least squared error."""
    (rows, columns), is_fp4 = matrix.shape, isinstance(scheme, Mxfp4)
    code_type, scale_type = ("U8", "F8_E8M0") if is_fp4 else ("I32", "BF16")
    best_codes = partial(_by_bands, partial(quantize.best_codes, scheme=scheme))
    best_scales = partial(_by_bands, lambda values: from_float32(quantize.best_scales(values, scheme), scale_type))
    codes = _Derived(code_type, (rows, columns // scheme.codes_per_word), best_codes, matrix)
    scales = _Derived(scale_type, (rows, ceil_div(columns, scheme.group_size)), best_scales, matrix)
    return matrix.reformatted(scheme, codes, scales)


def can_quantize_like(neighbour: Matrix) -> bool:
    """Whether `quantized_like` has this matrix's format."""
    return neighbour.format == Fp8() or isinstance(neighbour.format, Integer | Nvfp4 | Mxfp4)


def quantized_like(neighbour: Matrix, matrix: Matrix) -> Matrix:
    """Round `matrix` to its neighbour's format."""
    scheme, (rows, columns) = neighbour.format, matrix.shape
    if isinstance(scheme, Mxfp4):
        return requantized(scheme, matrix)
    assert isinstance(scheme, Integer | Nvfp4 | Fp8)
    scale_dtype = neighbour.scales.dtype if neighbour.scales else "F32"
    groups = (rows, ceil_div(columns, scheme.group_size or 1))

    def part(name: str, dtype: str, shape: Shape) -> Array:
        return _Derived(
            dtype, shape, lambda packed: getattr(round_to(decode(packed), scheme, scale_dtype), name), matrix
        )

    codes = part("codes", neighbour.codes.dtype, (rows, columns // scheme.codes_per_word))
    return replace(
        matrix.reformatted(scheme, codes, neighbour.scales and part("scales", scale_dtype, groups)),
        zeros=neighbour.zeros and part("zeros", "U8", groups),
        global_scale=neighbour.global_scale and part("global_scale", "F32", ()),
    )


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
