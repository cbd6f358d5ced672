"""Move a factor between NVFP4's block scales and its global scale: for Marlin, and for matrices that are fused."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from ckptfix.formats.floats import E4M3_MAX, E4M3_VALUES, from_float32, look_up
from ckptfix.formats.layouts import MARLIN_SMALLEST_SCALE, marlin_rescale
from ckptfix.formats.memory import contiguous
from ckptfix.formats.schemes import Nvfp4
from ckptfix.models.matrix import Matrix
from ckptfix.models.model import Model
from ckptfix.storage.arrays import Array
from ckptfix.storage.numeric import elementwise, scalar, with_value
from ckptfix.workers import Team


def _scale_sources(matrices: Sequence[Matrix]) -> list[Array]:
    return list(dict.fromkeys(source for matrix in matrices if matrix.scales for source in matrix.scales.sources()))


def _rescaled(table: np.ndarray, factor: float, matrix: Matrix) -> Matrix:
    """Block scales through `table`, which multiplies them by about `factor`, and the global scale divided by it."""
    scales, global_scale = matrix.scales, matrix.global_scale
    assert scales is not None and global_scale is not None
    divided = elementwise(global_scale, "F32", lambda value: value / np.float32(factor))
    return replace(matrix, scales=elementwise(scales, "F8_E4M3", partial(look_up, table)), global_scale=divided)


def _lost_blocks(matrix: Matrix, lost: np.ndarray) -> int:
    """How many blocks that hold any weight have one of the `lost` scales."""
    assert matrix.scales is not None
    flushed = look_up(lost, matrix.scales.read())
    if not flushed.any():
        return 0
    blocks = contiguous(matrix.codes.read()).reshape(*flushed.shape, -1)[flushed]
    return int(np.count_nonzero((blocks & 0x77).any(axis=1))) * (matrix.format.group_size // 16)


def _marlin_factor(matrices: Sequence[Matrix]) -> tuple[float, list[int]]:
    largest, smallest = 0, 0xFF
    for source in _scale_sources(matrices):
        stored = source.read()
        # Taking one away wraps the zeros round, out of the minimum's way.
        largest, smallest = max(largest, int(stored.max())), min(smallest, int((stored - np.uint8(1)).min()) + 1)
    factor = marlin_rescale(float(E4M3_VALUES[largest]))
    lost = (E4M3_VALUES > 0) & (E4M3_VALUES * factor < MARLIN_SMALLEST_SCALE)
    return factor, [_lost_blocks(matrix, lost) if lost[smallest] else 0 for matrix in matrices]


def for_marlin(model: Model, team: Team) -> tuple[Model, dict[str, int]]:
    """Give NVFP4 experts the scales that Marlin really uses, and count the blocks lost from each stored tensor.

    Marlin lifts the scales of a layer's projection by a power of two, then sets those still too small to zero.
    """
    sets = [
        expert_group.matrices(*roles)
        for expert_group in model.architecture.expert_groups
        for roles in (expert_group.input_roles, expert_group.roles[-1:])
        if model.has_data
        and all(isinstance(model.matrices[name].format, Nvfp4) for name in expert_group.matrices(*roles))
    ]
    outcomes = team.map(lambda names: _marlin_factor([model.matrices[name] for name in names]), sets)
    changes: dict[str, Matrix] = {}
    lost: dict[str, int] = {}
    for names, (factor, counts) in zip(sets, outcomes, strict=True):
        for name, count in zip(names, counts, strict=True):
            if count and (scales := model.matrices[name].scales):
                lost[scales.origin] = lost.get(scales.origin, 0) + count
        if factor != 1:
            table = from_float32(E4M3_VALUES * np.float32(factor), "F8_E4M3")
            changes |= {name: _rescaled(table, factor, model.matrices[name]) for name in names}
    return model.with_matrices(changes), lost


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
