"""Repairs of scales: of the faults that a validator has found, and for what Marlin and fused matrices need."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from ckptfix.context import Team
from ckptfix.formats.floats import (
    E4M3_MAX,
    E4M3_MAX_BYTE,
    E4M3_NAN,
    E4M3_VALUES,
    from_float32,
    is_usable_scale,
    look_up,
)
from ckptfix.formats.layouts import MARLIN_SMALLEST_SCALE, marlin_rescale
from ckptfix.formats.memory import contiguous
from ckptfix.formats.schemes import Nvfp4
from ckptfix.models.architecture import QKV_ROLES, TIED
from ckptfix.models.model import Matrix, Model
from ckptfix.storage.arrays import Array, Computed, constant, elementwise, scalar, with_value
from ckptfix.storage.documents import Document

_SIGN = 0x80
_CODE_SIGNS = np.uint8(0x88)


def _is_nan(scales: np.ndarray) -> np.ndarray:
    return np.asarray((scales & E4M3_NAN) == E4M3_NAN)


def with_clamped_scales(matrix: Matrix) -> Matrix:
    """Replace NaN block scales with the largest value, since a cast to E4M3 makes NaN of what is too large."""
    if not isinstance(matrix.format, Nvfp4) or matrix.scales is None:
        return matrix
    clamp = np.uint8(E4M3_MAX_BYTE)
    return replace(matrix, scales=elementwise(matrix.scales, "F8_E4M3", lambda s: np.where(_is_nan(s), clamp, s)))


def with_signs_in_codes(matrix: Matrix) -> Matrix:
    """Move the sign of each negative block scale into its codes."""
    if matrix.scales is None:
        return matrix
    width = matrix.format.group_size // 2

    def flip(codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
        return np.asarray(codes ^ (((scales >= _SIGN) & ~_is_nan(scales)) * _CODE_SIGNS).repeat(width, axis=1))

    codes = Computed("U8", matrix.codes.shape, flip, matrix.codes, matrix.scales, rowwise=True)
    return replace(matrix, codes=codes, scales=elementwise(matrix.scales, "F8_E4M3", lambda s: s & np.uint8(_SIGN - 1)))


def with_inverted_global_scale(matrix: Matrix) -> Matrix:
    """Replace the global scale with its reciprocal."""
    scale = matrix.global_scale
    return replace(matrix, global_scale=scale and with_value(scale, 1 / scalar(scale)))


def without_input_scales(model: Model, names: Iterable[str]) -> Model:
    """Leave the inputs of these matrices unquantized: drop their input scales, and any format for their inputs."""
    chosen = [name for name in names if model.matrices[name].activations]
    return model.mapped(lambda matrix: replace(matrix, input_scale=None, input_format=None), chosen)


def weight_only(model: Model) -> Model:
    """Drop NVFP4's input scales; in a model with no NVFP4, any. Beside NVFP4, FP8 needs its own to stay quantized."""
    fp4 = [name for name, matrix in model.matrices.items() if isinstance(matrix.format, Nvfp4)]
    return without_input_scales(model, fp4 or [name for name, matrix in model.matrices.items() if matrix.input_scale])


def with_largest_input_scales(model: Model, faulty: Iterable[str]) -> Model:
    """Give each faulty matrix the largest sound input scale of its kind in its layer, or none where none is sound."""
    architecture = model.architecture
    peer_sets = [group.matrices(*roles) for group in architecture.expert_groups for roles in group.projections]
    peer_sets += [[f"{prefix}.{role}" for role in QKV_ROLES] for prefix in architecture.attentions]
    scales: dict[str, Array | None] = dict.fromkeys(faulty)
    for peers in peer_sets:
        if names := [name for name in peers if name in scales]:
            stored = [matrix.input_scale for matrix in model.select(peers) if matrix.input_scale]
            values = [scalar(scale) if model.has_data else 1.0 for scale in stored]
            if largest := max(filter(is_usable_scale, values), default=0):
                scales |= dict.fromkeys(names, constant(np.array(largest, np.float32), "F32"))
    return model.with_matrices({name: replace(model.matrices[name], input_scale=scales[name]) for name in scales})


def without_kv_cache(model: Model) -> Model:
    """Return the model with no format and no scales for its KV cache, which the engine then keeps in bf16."""
    return replace(model, kv_scales={}, kv_cache=None) if model.kv_cache else model


def with_settings(model: Model, settings: Document) -> Model:
    """Return the model under settings that mean the same. The biases that they call for are zero."""
    if not settings:
        return model
    architecture = model.architecture.resized(model.config | settings)
    lacking = [name for name, own in model.matrices.items() if architecture.matrices[name].has_bias and not own.bias]

    def with_bias(matrix: Matrix) -> Matrix:
        return replace(matrix, bias=constant(from_float32(np.zeros(matrix.shape[0], np.float32), "BF16"), "BF16"))

    return replace(model, architecture=architecture).mapped(with_bias, lacking)


def _rescaled(table: np.ndarray, factor: float, matrix: Matrix) -> Matrix:
    """Block scales through `table`, which multiplies them by about `factor`, and the global scale divided by it."""
    scales, global_scale = matrix.scales, matrix.global_scale
    assert scales is not None and global_scale is not None
    divided = elementwise(global_scale, "F32", lambda value: value / np.float32(factor))
    return replace(matrix, scales=elementwise(scales, "F8_E4M3", partial(look_up, table)), global_scale=divided)


@dataclass(frozen=True)
class Flushed:
    """The blocks of weights that Marlin sets to zero."""

    blocks: dict[str, int]
    """How many, by stored tensor."""
    error: float
    """The largest loss of any matrix, relative to the usual weights of its layer's experts."""

    def describe(self) -> str:
        return f"{sum(self.blocks.values()):,} block scales are too small for Marlin, which sets them to zero"


def _lost_scales(matrix: Matrix, lost: np.ndarray) -> np.ndarray:
    """The scale of each 16 weights that are not all zero and have one of the `lost` scales."""
    assert matrix.scales is not None
    scales = matrix.scales.read()
    flushed = look_up(lost, scales)
    if not flushed.any():
        return np.empty(0, np.float32)
    blocks = contiguous(matrix.codes.read()).reshape(*flushed.shape, -1)[flushed]
    holding_weights = scales[flushed][(blocks & 0x77).any(axis=1)]
    return look_up(E4M3_VALUES, holding_weights).repeat(matrix.format.group_size // 16)


def _usual_scale(sources: Iterable[Array]) -> float:
    """The upper quartile, which neither outliers nor dead units move."""
    counts = sum(np.bincount(source.read()[::7].ravel(), minlength=256) for source in sources)
    at_most = np.cumsum(np.asarray(counts)[1:E4M3_NAN])
    return float(E4M3_VALUES[1 + np.searchsorted(at_most, 0.75 * at_most[-1])])


def _marlin_factor(matrices: Sequence[Matrix]) -> tuple[float, Flushed]:
    scales = [matrix.scales for matrix in matrices if matrix.scales]
    sources = dict.fromkeys(source for array in scales for source in array.sources())
    largest, smallest = 0, 0xFF
    for source in sources:
        stored = source.read()
        # Taking one away wraps the zeros round, out of the minimum's way.
        largest = max(largest, int(stored.max()))
        smallest = min(smallest, int((stored - np.uint8(1)).min()) + 1)
    factor = marlin_rescale(float(E4M3_VALUES[largest]))
    lost = (E4M3_VALUES > 0) & (E4M3_VALUES * factor < MARLIN_SMALLEST_SCALE)
    if not lost[smallest]:
        return factor, Flushed({}, 0.0)
    blocks: Counter[str] = Counter()
    worst = 0.0
    for matrix, array in zip(matrices, scales, strict=True):
        gone = _lost_scales(matrix, lost)
        blocks[array.origin] += len(gone)
        worst = max(worst, math.sqrt(np.square(gone).sum() * 16 / math.prod(matrix.shape)))
    return factor, Flushed(+blocks, worst / _usual_scale(sources))


def for_marlin(model: Model, team: Team) -> tuple[Model, Flushed]:
    """Give NVFP4 experts the scales that Marlin really uses, and say what that loses.

    Marlin lifts the scales of a layer's projection by a power of two, then sets those still too small to zero.
    """
    if not model.has_data:
        return model, Flushed({}, 0.0)
    sets = [group.matrices(*roles) for group in model.architecture.expert_groups for roles in group.projections]
    sets = [names for names in sets if all(isinstance(matrix.format, Nvfp4) for matrix in model.select(names))]
    outcomes = team.map(lambda names: _marlin_factor(model.select(names)), sets)
    changes: dict[str, Matrix] = {}
    blocks: Counter[str] = Counter()
    for names, (factor, flushed) in zip(sets, outcomes, strict=True):
        blocks.update(flushed.blocks)
        if factor != 1:
            table = from_float32(E4M3_VALUES * np.float32(factor), "F8_E4M3")
            changes |= {name: _rescaled(table, factor, model.matrices[name]) for name in names}
    return model.with_matrices(changes), Flushed(blocks, max((own.error for _, own in outcomes), default=0.0))


def with_shared_global_scale(matrices: Sequence[Matrix]) -> tuple[list[Matrix], bool]:
    """Give NVFP4 matrices one global scale, and say whether every block scale took up the change exactly."""
    scales = [scalar(matrix.global_scale) for matrix in matrices if matrix.global_scale]

    @cache
    def values_used(index: int) -> np.ndarray:
        stored = matrices[index].scales
        return E4M3_VALUES[np.unique(stored.read())] if stored else E4M3_VALUES

    def is_exact(shared: float) -> bool:
        moved = [values_used(index).astype(np.float64) * (own / shared) for index, own in enumerate(scales)]
        return all(np.array_equal(E4M3_VALUES[from_float32(v.astype(np.float32), "F8_E4M3")], v) for v in moved)

    exact = next(filter(is_exact, sorted(set(scales))), None)
    largest_weight = max(float(values_used(index).max()) * own for index, own in enumerate(scales))
    shared = exact or float(np.float32(largest_weight / E4M3_MAX))

    def moved(matrix: Matrix, own: float) -> Matrix:
        if own == shared or matrix.global_scale is None:
            return matrix
        table = from_float32(E4M3_VALUES * np.float32(own / shared), "F8_E4M3")
        return replace(_rescaled(table, own / shared, matrix), global_scale=with_value(matrix.global_scale, shared))

    return list(map(moved, matrices, scales)), exact is not None


def untied(model: Model) -> Model:
    """Return the model under a config that gives it a head of its own, in any wrapper too."""
    architecture = replace(model.architecture, config={**model.config, TIED: False})
    if wrapper := architecture.wrapper:
        architecture.wrapper = replace(wrapper, config={**wrapper.config, TIED: False})
    return replace(model, architecture=architecture)
