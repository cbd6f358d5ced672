"""Compare a model with its reference: the same architecture, the same settings, and the same weights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ckptfix.context import Progress
from ckptfix.findings import Finding, finding
from ckptfix.models.model import Model
from ckptfix.reports import Comparison, LayerComparison, MatrixComparison
from ckptfix.storage.checkpoint import CONFIG
from ckptfix.validators.compensation import compensated_matrices
from ckptfix.validators.diagnosis import diagnose
from ckptfix.validators.difference import Difference, Tolerance, measure_all
from ckptfix.validators.reference_scales import check_router_biases, check_scales
from ckptfix.validators.reference_shapes import check_architecture, missing_beside, with_tied_head
from ckptfix.validators.smoothing import (
    Smoothing,
    undo_input_factors,
    undo_norm_smoothing,
    undo_projection_smoothing,
    without_input_factors,
)
from ckptfix.workers import Team


@dataclass(frozen=True)
class ReferenceCheck:
    """What a comparison with a reference found."""

    findings: list[Finding]
    differences: list[Difference] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    causes: dict[str, str] = field(default_factory=dict)
    """The finding's code for each matrix or tensor that failed, by the model's name for it."""


def is_same_setting(ours: Any, theirs: Any) -> bool:
    """Whether two values of a setting give the same output."""
    if isinstance(ours, int | float) and isinstance(theirs, int | float):
        return ours == theirs or (max(abs(ours), abs(theirs)) < 1e300 and math.isclose(ours, theirs, rel_tol=1e-6))
    return bool(ours == theirs)


def check_settings(model: Model, reference: Model) -> Iterator[Finding]:
    """Report each setting that changes the output and differs from the reference's."""
    ours, theirs = model.architecture.settings, reference.architecture.settings
    for key, value in ours.items():
        if not is_same_setting(value, theirs.get(key, value)):
            detail = f"{key} is {str(value)[:60]}, and the reference's is {str(theirs[key])[:60]}."
            yield finding("setting-differs", (CONFIG, key), detail)


def _smoothing_findings(model: Model, smoothing: Smoothing) -> Iterator[Finding]:
    def stored_name(name: str) -> str:
        return (model.tensors[name] if name in model.tensors else model.matrices[name].codes).origin

    if smoothing.readers:
        yield finding("smoothing-undone", map(stored_name, smoothing.readers))
    if smoothing.inexact:
        detail = "Factors were moved from up to down across an activation that does not carry them over unchanged."
        yield finding("weights-undecided", map(stored_name, smoothing.inexact), detail)


def measure_against(
    model: Model, reference: Model, team: Team, progress: Progress, min_cosine: float | None = None
) -> tuple[list[Difference], Smoothing]:
    """Undo any smoothing, and measure what differences are left, with the limits that suit how each matrix was made."""
    model, reference = undo_input_factors(model, reference)
    norms = undo_norm_smoothing(model, reference)
    tolerance = Tolerance(min_cosine, compensated_matrices(model, norms.reference, team))
    differences = measure_all(model, norms.reference, team, progress, tolerance)
    projections = undo_projection_smoothing(model, norms.reference, differences, team)
    if projections.readers:
        moved = {name for source, readers in projections.readers.items() for name in (source, *readers)}
        again = measure_all(model, projections.reference, team, progress, tolerance, only=moved)
        differences = list({item.slot.name: item for item in (*differences, *again)}.values())
    return differences, replace(projections, readers=norms.readers | projections.readers)


def compare(
    model: Model, reference: Model, team: Team, progress: Progress, min_cosine: float | None = None
) -> ReferenceCheck:
    """Compare a model with its reference. Both must be restored to their original sizes and order."""
    if mismatch := check_architecture(model, reference):
        return ReferenceCheck([mismatch], not_checked=["weights against the reference: it is another model"])
    findings = [*check_settings(model, reference), *missing_beside(model, reference)]
    reference = with_tied_head(model, reference)
    if not (model.has_data and reference.has_data):
        return ReferenceCheck(findings, not_checked=["weights against the reference: only headers were read"])
    differences, smoothing = measure_against(model, reference, team, progress, min_cosine)
    causes = diagnose(without_input_factors(model), smoothing, differences, team)
    differences = [replace(item, has_cause=True) if item.slot.name in causes else item for item in differences]
    findings += causes.values()
    findings += [finding("weights-undecided", item.stored_name) for item in differences if item.is_undecided]
    findings += _smoothing_findings(model, smoothing)
    findings += [*check_scales(model, reference, differences), *check_router_biases(model, reference)]
    alone = [name for name in model.matrices if name not in reference.matrices]
    not_checked = [f"{len(alone)} matrices that the reference lacks, such as {alone[0]}"] if alone else []
    return ReferenceCheck(findings, differences, not_checked, {name: item.code for name, item in causes.items()})


def _badness(item: MatrixComparison) -> tuple[bool, float]:
    return not item.ok, item.relative_error


def _public(item: Difference) -> MatrixComparison:
    figures = (item.cosine, item.norm_ratio, item.relative_error, item.limit)
    return MatrixComparison(item.slot.name, item.slot.layer, item.slot.expert, *figures, item.passes, item.worst_rows)


def summarize(differences: list[Difference]) -> Comparison | None:
    """Turn the measured differences into the report's comparison."""
    matrices = [_public(item) for item in differences if item.is_matrix]
    if not matrices:
        return None
    by_layer: dict[str, list[MatrixComparison]] = {}
    for item in matrices + [_public(item) for item in differences if not item.is_matrix and not item.passes]:
        by_layer.setdefault(item.layer or item.name, []).append(item)
    layers = [
        LayerComparison(layer, len(items), sum(not item.ok for item in items), max(items, key=_badness))
        for layer, items in by_layer.items()
    ]
    layers.sort(key=lambda layer: _badness(layer.worst), reverse=True)
    return Comparison(
        matrices=len(matrices),
        other_tensors=len(differences) - len(matrices),
        min_cosine=min(item.cosine for item in matrices),
        max_relative_error=max(item.relative_error for item in matrices),
        worst=layers[0].worst.name,
        layers=tuple(layers),
        details=tuple(matrices),
    )
