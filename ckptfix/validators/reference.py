"""Compare a model with its reference: the same tensors, the same settings, the same weights and the same scales."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ckptfix.context import Progress, Team
from ckptfix.findings import Finding, finding
from ckptfix.formats.floats import is_usable_scale
from ckptfix.models.architecture import Slot
from ckptfix.models.model import Model
from ckptfix.reports import Comparison, LayerComparison, MatrixComparison
from ckptfix.storage.arrays import Shape, floats, scalar
from ckptfix.storage.checkpoint import CONFIG
from ckptfix.validators.compensation import compensated_matrices
from ckptfix.validators.diagnosis import diagnose
from ckptfix.validators.difference import Difference, Tolerance, measure_all
from ckptfix.validators.lines import median
from ckptfix.validators.routers import check_router_biases, with_shifted_routers
from ckptfix.validators.side_scales import is_uninitialized
from ckptfix.validators.smoothing import (
    Smoothing,
    undo_input_factors,
    undo_norm_smoothing,
    undo_projection_smoothing,
    with_factors,
    with_rounded_offsets,
    with_whole_norms,
    without_input_factors,
)
from ckptfix.validators.structure import check_training_step

_MOST_DIFFERING = 0.25
"""Where a larger share of the names is on one side only, it is another model and not one that has lost tensors."""
_ROUNDING = 0.01
# Two calibrations of one model see other outliers, so only a large factor says anything.
MOST_BETWEEN_CALIBRATIONS, _MOST_ON_THE_SAME_WEIGHTS = 8.0, 4.0
_CALIBRATED_APART = "Input or KV scales differ from the reference's, by no more than another calibration explains."


def _shapes(side: Model, other: Model) -> dict[str, Shape]:
    """By name, less what one side may lack as a whole: MTP layers, towers, or an output head that is tied."""
    has_towers = any(slot.kind == "tower" for slot in other.architecture.matrices.values())
    is_tied = any(model.config.get("tie_word_embeddings", True) for model in (side, other))

    def counts(slot: Slot) -> bool:
        if slot.kind == "lm_head" and slot.name not in other.matrices:
            return not is_tied
        return not slot.is_mtp and (slot.kind != "tower" or has_towers)

    return {name: slot.shape for name, slot in side.architecture.all_slots.items() if counts(slot)}


def check_architecture(model: Model, reference: Model) -> Finding | None:
    """Report a reference that is another model. A few tensors that no config accounts for may be on one side only."""
    ours, theirs = _shapes(model, reference), _shapes(reference, model)
    differing = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    slots = model.architecture.all_slots | reference.architecture.all_slots

    def may_be_absent(name: str) -> bool:
        comes_from_headers = model.architecture.family.is_inferred or slots[name].kind == "tower"
        return comes_from_headers and (name in ours) != (name in theirs)

    if len(differing) <= _MOST_DIFFERING * len(theirs) and all(map(may_be_absent, differing)):
        return None
    first = differing[0]
    here, there = (list(side[first]) if first in side else "absent" for side in (ours, theirs))
    detail = f"The reference is another model: {first} is {here} here, {there} there."
    return finding("reference-mismatch", differing, detail)


def missing_beside(model: Model, reference: Model) -> Iterator[Finding]:
    """Report the tensors that only one side has, in a model whose config does not list its tensors."""
    ours, theirs = _shapes(model, reference), _shapes(reference, model)
    lost = [name for name in theirs if name not in ours]
    # Buffers that follow from the config are saved by some releases of transformers and not by others.
    names = [reference.array(name).origin for name in lost if not name.endswith(("inv_freq", "position_ids"))]
    for name, matrix in reference.matrices.items():
        if matrix.bias and name in ours and not model.matrices[name].bias:
            names.append(matrix.bias.origin)
    if names:
        yield finding("tensor-missing", names, "The reference has these tensors, and the checkpoint does not.")
    if extra := [model.array(name).origin for name in ours if name not in theirs and not name.endswith("inv_freq")]:
        fix = "Check that the reference is the model that this one was made from."
        yield finding("tensor-unexpected", extra, "The reference has no such tensors.", severity="warning", fix=fix)


def with_tied_head(model: Model, reference: Model) -> Model:
    """Give the reference its embedding as an output head, where it ties the two and the model stores both."""
    heads = [slot for slot in model.slots("lm_head") if slot.name not in reference.matrices]
    embedding = next(iter(reference.select(reference.names("embedding"))), None)
    tied = {head.name: embedding for head in heads if embedding and embedding.shape == head.shape}
    return replace(reference, matrices={**reference.matrices, **tied}) if tied else reference


def scale_ratios(model: Model, reference: Model) -> dict[str, float]:
    """Return the range of each usable input or KV scale over the reference's, by its stored name."""
    pairs: dict[str, tuple[float, float]] = {}
    for name, ours in model.matrices.items():
        theirs = reference.matrices.get(name)
        if ours.input_scale and theirs and theirs.input_scale:
            pair = ours.largest_input(), theirs.largest_input()
            if pair[0] != pair[1] or ours.input_scale.origin not in pairs:  # One tensor may hold all the experts'.
                pairs[ours.input_scale.origin] = pair
    for name, scale in model.kv_scales.items():
        if name in reference.kv_scales and not (is_uninitialized(model) or is_uninitialized(reference)):
            pair = scalar(scale), scalar(reference.kv_scales[name])
            if 1 not in pair:  # A scale of 1 is a plain cast, and no calibration.
                pairs[scale.origin] = pair
    return {name: pair[0] / pair[1] for name, pair in pairs.items() if all(map(is_usable_scale, pair))}


def check_scales(model: Model, reference: Model, differences: list[Difference]) -> Iterator[Finding]:
    """Report input and KV scales that differ: at all in one calibration, or by more than two calibrations do."""
    ratios = scale_ratios(model, reference)
    values = np.array(list(ratios.values()))
    errors = np.array([item.relative_error for item in differences if item.is_matrix])
    has_one_ratio = bool(ratios) and np.isclose(values, median(values), rtol=1e-4).mean() >= 0.5
    has_same_weights = median(errors) < _ROUNDING
    differing = {name: max(ratio, 1 / ratio) for name, ratio in ratios.items() if abs(ratio - 1) > _ROUNDING}
    most = _MOST_ON_THE_SAME_WEIGHTS if has_same_weights else MOST_BETWEEN_CALIBRATIONS
    if has_one_ratio and has_same_weights:
        yield from (finding("scales-differ", name) for name in differing)
    elif far := [name for name, factor in differing.items() if factor > most]:
        detail = f"Input or KV scales are over {most:g} times the reference's, or under 1/{most:g} of them."
        yield finding("scales-differ", far, f"{detail} Two calibrations of one model do not differ so much.")
    elif has_same_weights and differing:
        fix = "If it was calibrated again, nothing: the forward pass holds them to real activations."
        yield finding("scales-differ", differing, _CALIBRATED_APART, severity="warning", fix=fix)
    if model.kv_cache == "fp8" and not model.kv_scales and not is_uninitialized(reference):
        lost = [scale.origin for scale in reference.kv_scales.values() if scalar(scale) != 1]
        detail = "The reference has calibrated KV scales, and this FP8 cache has none, which means scales of 1."
        fix = "Export it again with its scales, unless the forward pass finds that 1 suits the keys and values."
        yield from (finding("scales-differ", name, detail, severity="warning", fix=fix) for name in lost)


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
    if smoothing.readers:
        yield finding("smoothing-undone", [model.array(name).origin for name in smoothing.readers])
    if smoothing.inexact:
        detail = "Factors were moved from up to down across an activation that does not carry them over unchanged."
        yield finding("weights-undecided", [model.array(name).origin for name in smoothing.inexact], detail)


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


def as_donor(model: Model, reference: Model, team: Team, progress: Progress) -> Model:
    """Return the reference with matrices that can take the place of the model's, whose smoothing they must share."""
    reference = with_tied_head(model, reference)
    if not (model.has_data and reference.has_data):
        return reference
    ours, theirs = with_whole_norms(model), with_whole_norms(with_rounded_offsets(model, reference))
    factors = {name: matrix.input_factors for name, matrix in model.matrices.items() if matrix.input_factors}
    if not (factors or undo_norm_smoothing(ours, theirs).readers):  # No producer smooths only the projections.
        return reference
    smoothed = measure_against(ours, theirs, team, progress)[1].reference
    whole = {name: with_factors(smoothed.matrices[name], columns=floats(own)) for name, own in factors.items()}
    return smoothed.with_matrices(whole)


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
    reference = with_whole_norms(with_rounded_offsets(model, with_shifted_routers(model, reference)))
    model = with_whole_norms(model)
    differences, smoothing = measure_against(model, reference, team, progress, min_cosine)
    causes = diagnose(without_input_factors(model), smoothing, differences, team)
    differences = [replace(item, has_cause=True) if item.slot.name in causes else item for item in differences]
    findings += causes.values()
    findings += [finding("weights-undecided", item.stored_name) for item in differences if item.is_undecided]
    findings += _smoothing_findings(model, smoothing)
    if min_cosine is None:  # That is for a model which was trained further on purpose.
        suspects = {item.slot.name for item in differences if item.is_compensated and item.passes}
        findings += check_training_step(without_input_factors(model), smoothing.reference, suspects, team)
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
