"""Judge how large the weights are that a matrix's scales imply: by itself, and beside the matrices like it.

One outlier sets a matrix's largest weight, and in a pretrained model that may be 500 times its neighbours'. So the
largest, which the scales give for nothing, only picks the suspects. A wrong scale moves the typical weight too, and
that decides. docs/limits.md has the measurements.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import inf
from statistics import median_low

import numpy as np

from ckptfix.findings import Finding, finding
from ckptfix.models.model import Matrix, Model
from ckptfix.storage.arrays import scalar

# The largest weight of a trained matrix lies well within the first two, and nearly always within the third.
ABSURDLY_LARGE, ABSURDLY_SMALL, _ORDINARY = 3e4, 1e-12, (1e-4, 64.0)
MOST_OVER_NEIGHBOURS, MOST_UNDER_NEIGHBOURS = 30, 100
_FITS_NEIGHBOURS, _SLACK_FOR_OTHER_ROLES = 6, 8
_FEWEST_LAYERS, _NEIGHBOURS_READ, _ROWS_READ = 3, 7, 32


def _is_sound(largest_weight: float) -> bool:
    return ABSURDLY_SMALL < largest_weight < ABSURDLY_LARGE


def typical_weight(matrix: Matrix) -> float:
    """Return the size that a tenth of some rows' weights exceed, which neither outliers nor dead units move."""
    with np.errstate(all="ignore"):
        sizes = np.abs(matrix.first_rows(_ROWS_READ))
        return float(np.quantile(sizes[sizes > 0], 0.9, method="lower")) if (sizes > 0).any() else 0.0


@dataclass(frozen=True)
class _Neighbours:
    """The middling matrix of one role in each layer, in the order of their largest weights."""

    matrices: list[Matrix]
    largest: float
    slack: float
    """How many times further a sound matrix may be from them: other roles' weights say less."""

    @cached_property
    def typical(self) -> float:
        start = max(0, (len(self.matrices) - _NEIGHBOURS_READ) // 2)
        return median_low(map(typical_weight, self.matrices[start : start + _NEIGHBOURS_READ]))


def _neighbours(model: Model, largest_weights: Mapping[str, float]) -> dict[tuple[str, str], _Neighbours]:
    """By kind and role. A role that few layers have, or that is out of line in all of them, is held against all."""
    layers: dict[tuple[str, str], dict[str | None, list[str]]] = {}
    for name, largest in largest_weights.items():
        slot = model.architecture.matrices[name]
        by_layer = layers.setdefault((slot.kind, slot.role), {})
        if _is_sound(largest):
            by_layer.setdefault(slot.layer, []).append(name)

    def in_order(names: list[str]) -> list[str]:
        return sorted(names, key=largest_weights.__getitem__)

    def middling(names: list[str]) -> str:
        return in_order(names)[(len(names) - 1) // 2]

    by_role = {role: list(map(middling, by_layer.values())) for role, by_layer in layers.items()}
    everywhere = [name for names in by_role.values() for name in names]

    def can_judge_itself(names: list[str]) -> bool:
        if len(names) < _FEWEST_LAYERS:
            return False
        ratio = largest_weights[middling(names)] / largest_weights[middling(everywhere)]
        return 1 / MOST_UNDER_NEIGHBOURS < ratio < MOST_OVER_NEIGHBOURS * _SLACK_FOR_OTHER_ROLES

    def neighbours(names: list[str], slack: float) -> _Neighbours:
        return _Neighbours(model.select(in_order(names)), largest_weights[middling(names)], slack)

    if not everywhere:
        return {}
    all_roles = neighbours(everywhere, _SLACK_FOR_OTHER_ROLES)
    return {role: neighbours(names, 1) if can_judge_itself(names) else all_roles for role, names in by_role.items()}


def _is_inverted(matrix: Matrix, largest_weight: float, neighbours: _Neighbours | None) -> bool:
    """Whether the reciprocal of its global scale gives weights like its neighbours'."""
    if matrix.global_scale is None:
        return False
    factor = scalar(matrix.global_scale) ** -2
    if neighbours is None:
        return _ORDINARY[0] < largest_weight * factor < _ORDINARY[1]
    usual = neighbours.typical
    return usual / _FITS_NEIGHBOURS < typical_weight(matrix) * factor < usual * _FITS_NEIGHBOURS


def _ratio(matrix: Matrix, largest_weight: float, neighbours: _Neighbours | None) -> float:
    """Return how many times its neighbours' its weights are: by the largest or the typical one, whichever is nearer."""
    if neighbours is None:
        return 1.0
    by_largest = largest_weight / neighbours.largest
    if 1 / MOST_UNDER_NEIGHBOURS < by_largest < MOST_OVER_NEIGHBOURS or not 0 < neighbours.typical < inf:
        return 1.0
    by_typical = typical_weight(matrix) / neighbours.typical
    if by_largest > 1:
        return max(1, min(by_largest, by_typical) / neighbours.slack)
    return min(1, max(by_largest, by_typical) * neighbours.slack)


def check_magnitudes(model: Model, largest_weights: Mapping[str, float]) -> Iterator[tuple[str, Finding]]:
    """Report implausible scales, given the largest weight that each quantized matrix's scales allow."""
    by_role = _neighbours(model, largest_weights)
    small: dict[str, str] = {}
    for name, largest_weight in largest_weights.items():
        matrix, slot = model.matrices[name], model.architecture.matrices[name]
        stored = matrix.global_scale or matrix.scales
        neighbours = by_role.get((slot.kind, slot.role))
        if stored is None or largest_weight == 0:
            continue
        ratio = _ratio(matrix, largest_weight, neighbours)
        if not _is_sound(largest_weight) or ratio >= MOST_OVER_NEIGHBOURS:
            if _is_inverted(matrix, largest_weight, neighbours):
                yield name, finding("scale-inverted", stored.origin)
            else:
                detail = f"The scales imply weights over {MOST_OVER_NEIGHBOURS} times those of the matrices like it."
                yield name, finding("scale-implausible", stored.origin, detail if ratio > 1 else None)
        elif ratio <= 1 / MOST_UNDER_NEIGHBOURS:
            small[name] = stored.origin
    yield from _too_small(model, small)


def _too_small(model: Model, scales: dict[str, str]) -> Iterator[tuple[str, Finding]]:
    """Training may leave an expert dead, but not one projection of all a layer's experts."""
    detail = f"The scales imply weights under 1/{MOST_UNDER_NEIGHBOURS} of those of the matrices like it."
    for name, stored in scales.items():
        slot = model.architecture.matrices[name]
        is_routed = slot.expert is not None
        alike = model.architecture.expert_group(slot.module).matrices(slot.role) if is_routed else [name]
        is_error = all(other in scales for other in alike) and model.matrices[name].global_scale is not None
        yield name, finding("scale-implausible", stored, detail, severity="error" if is_error else "warning")
