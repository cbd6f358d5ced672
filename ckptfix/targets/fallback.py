"""Say when an output is much larger than its source: why, and which release of the engine would keep it small."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ckptfix.engines.deployment import spell_release
from ckptfix.engines.fleet import Fleet
from ckptfix.findings import Finding, errors, finding
from ckptfix.remedies import Remedy, by_converting
from ckptfix.targets.candidate import Candidate
from ckptfix.targets.conversion import Conversion
from ckptfix.units import format_bytes

_MUCH_LARGER = 1.5
_WIDER_WEIGHTS = 1.25


@dataclass(frozen=True)
class PassedOver:
    """A target that `auto` tried and did not take."""

    target: str
    reason: str
    candidate: Candidate | None = None
    """Its plan, where only the engine's verdict stood against it."""


def upgrade_that_helps(base: Conversion, passed_over: Sequence[PassedOver]) -> Remedy | None:
    """Return the remedy that names the first later release on which one of these targets would serve."""
    if not base.deployment.has_engine:
        return None
    candidates = [item.candidate for item in passed_over if item.candidate]
    later = [release for release in base.engine.releases if release > base.engine.nearest_release(base.deployment)]
    for release in later:
        version = f"{spell_release(release)}.0"
        deployment = base.deployment.on_engine(base.engine.name, version)
        for candidate in candidates:
            if not errors(Fleet.judge(candidate.stored, deployment).corrected().verdict.findings):
                kept = f"as {candidate.conversion.target}, in {format_bytes(candidate.size)}"
                engine = deployment.engine_title
                prose = f"From {engine} {version}, the quantized weights are kept {kept}. Upgrade {engine}, and run:"
                return by_converting(prose, **{base.engine.name: version}, to=None)
    return None


def check_growth(candidate: Candidate, base: Conversion, passed_over: Sequence[PassedOver]) -> Iterator[Finding]:
    """Report an output that is much larger. It is only a note where the user named the target, or padding did it."""
    source, target = base.source, candidate.conversion.target
    before = sum(array.nbytes for array in source.checkpoint.tensors.values())
    if (growth := candidate.size / max(before, 1)) < _MUCH_LARGER:
        return
    sizes = f"As {target}, the weights take {format_bytes(candidate.size)}, and the source's {format_bytes(before)}."
    is_padding = growth < _WIDER_WEIGHTS * candidate.stored.weight_count / source.model.weight_count
    if is_padding or target == base.options.to:
        cause = "That is padding, which the kernels need" if is_padding else "That is the target that was asked for"
        yield finding("output-much-larger", "--to", sizes, severity="info", fix=f"{cause}.")
        return
    reasons = [f"Not {item.target}: {item.reason.rstrip('.')}." for item in passed_over]
    fix = upgrade_that_helps(base, passed_over)
    if not reasons:
        reasons = ["No smaller target holds these weights exactly on this deployment."]
        fix = Remedy("Nothing to do, if that size will do.")
    yield finding("output-much-larger", "--to", " ".join([sizes, *reasons]), fix=fix)
