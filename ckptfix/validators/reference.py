"""Compare a model with its reference: the same architecture, the same settings, and the same weights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ckptfix.findings import Finding, finding
from ckptfix.models.model import Model
from ckptfix.progress import Progress
from ckptfix.storage.checkpoint import CONFIG
from ckptfix.validators.diagnosis import diagnose
from ckptfix.validators.difference import Difference, measure_all
from ckptfix.workers import Team


@dataclass(frozen=True)
class ReferenceCheck:
    findings: list[Finding]
    differences: list[Difference] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)


def check_architecture(model: Model, reference: Model) -> Finding | None:
    """MTP layers may be on one side only."""

    def shapes(side: Model) -> dict[str, tuple[int, ...]]:
        slots = {**side.architecture.tensors, **side.architecture.matrices}
        return {name: slot.shape for name, slot in slots.items() if not slot.is_draft}

    ours, theirs = shapes(model), shapes(reference)
    differing = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    if not differing:
        return None
    first = differing[0]
    here, there = (list(side[first]) if first in side else "absent" for side in (ours, theirs))
    return finding(
        "reference-mismatch", differing, f"The reference is another model: {first} is {here} here, {there} there."
    )


def _same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, int | float) and isinstance(theirs, int | float):
        return ours == theirs or (max(abs(ours), abs(theirs)) < 1e300 and math.isclose(ours, theirs, rel_tol=1e-6))
    return bool(ours == theirs)


def check_settings(model: Model, reference: Model) -> Iterator[Finding]:
    ours, theirs = (side.architecture.family.behaviour(side.config) for side in (model, reference))
    for key, value in ours.items():
        if not _same(value, theirs[key]):
            detail = f"{key} is {str(value)[:60]}, and the reference's is {str(theirs[key])[:60]}."
            yield finding("setting-differs", (CONFIG, key), detail)


def compare(
    model: Model, reference: Model, team: Team, progress: Progress, min_cosine: float | None = None
) -> ReferenceCheck:
    """Both models must be restored to their original sizes and order."""
    if mismatch := check_architecture(model, reference):
        return ReferenceCheck([mismatch], not_checked=["weights against the reference: it is another model"])
    findings = list(check_settings(model, reference))
    if not (model.has_data and reference.has_data):
        return ReferenceCheck(findings, not_checked=["weights against the reference: only headers were read"])
    differences = measure_all(model, reference, team, progress, min_cosine)
    alone = [name for name in model.matrices if name not in reference.matrices]
    not_checked = [f"{len(alone)} matrices that the reference lacks, such as {alone[0]}"] if alone else []
    return ReferenceCheck([*findings, *diagnose(model, reference, differences, team)], differences, not_checked)
