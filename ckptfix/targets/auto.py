"""Choose the target: take the first candidate that serves, or refuse with the options that would."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckptfix.engines.fleet import Fleet
from ckptfix.findings import Finding, Refusal, errors, finding
from ckptfix.remedies import Command, Keywords, Remedy, as_flags, by_converting, flag_name
from ckptfix.targets import TARGETS
from ckptfix.targets.candidate import Candidate, plan, preferences, serving
from ckptfix.targets.conversion import Conversion, Unsuitable
from ckptfix.units import format_bytes
from ckptfix.validators.experts import check_unquantized, partly_dense_groups

NO_TARGET = Remedy("No target serves on this deployment; change it.")
_MUCH_LARGER = 1.5
_WIDER_WEIGHTS = 1.25
_REQUANTIZING = tuple(name for name, target in TARGETS.items() if target.can_requantize)


@dataclass(frozen=True)
class Offer:
    """Options, and the output that they give."""

    options: Keywords
    outcome: str

    def __str__(self) -> str:
        return f"{' '.join(as_flags(self.options))} ({self.outcome})"


def with_options(base: Conversion, **changes: Any) -> Conversion:
    """Return the conversion as it would start under other options."""
    return replace(base, options=replace(base.options, **changes))


def _offer(candidate: Candidate, **added: bool) -> Offer:
    conversion = candidate.conversion
    return Offer({"to": conversion.target, **added}, f"{format_bytes(candidate.size)}, {conversion.fidelity}")


def offers(base: Conversion, targets: tuple[str, ...]) -> list[Offer]:
    """Offer the targets that serve. One that needs consent is planned with it, as that can change the output."""
    found = []
    for candidate in serving(base, targets):
        if candidate.conversion.guesses and not base.options.allow_lossy:
            allowed = serving(with_options(base, allow_lossy=True), (candidate.conversion.target,))
            found += [_offer(item, allow_lossy=True) for item in allowed]
        else:
            found.append(_offer(candidate))
    return found


def _all_offers(base: Conversion, first: tuple[str, ...], failed: Container[str] = ()) -> list[Offer]:
    targets = tuple(dict.fromkeys((*first, *preferences(base), *TARGETS)))
    found = offers(base, tuple(target for target in targets if target not in failed))
    if not base.options.weight_only and any(matrix.input_scale for matrix in base.model.matrices.values()):
        for candidate in serving(with_options(base, weight_only=True), targets[:1]):
            if not candidate.conversion.guesses and _offer(candidate) not in found:
                found.insert(0, _offer(candidate, weight_only=True))
    if partly_dense_groups(base.model) and not base.options.allow_lossy:
        missing = tuple(target for target in first if all(offer.options["to"] != target for offer in found))
        found += [_offer(item, allow_lossy=True) for item in serving(with_options(base, allow_lossy=True), missing)]
    return found


def what_works(base: Conversion, first: tuple[str, ...] = (), failed: Container[str] = ()) -> Remedy:
    """List the options that give an output which serves, starting with the `first` targets that do.

    The `failed` targets are known not to serve under the present options. A plan takes seconds, for a large model.
    """
    without = ["gate_up"] if base.options.gate_up else []
    base = with_options(base, gate_up=None)
    found = _all_offers(base, first, () if without else failed)
    if not found and base.deployment.moe_backend:
        found = _all_offers(replace(base, deployment=base.engine.command_line.without_backend(base.deployment)), first)
        without.append("moe_backend")
    if not found and (padding := base.options.given("pad_hidden", "pad_intermediate")):
        found = _all_offers(with_options(base, **dict.fromkeys(padding)), first)
        without = [name for name in without if name != "moe_backend"] + list(padding)
    if not found:
        return NO_TARGET
    prose = f"Without {' or '.join(map(flag_name, without))}, these work:" if without else "These work:"
    command = Command("convert", {**found[0].options, **dict.fromkeys(without)})
    return Remedy(prose, command, choices=tuple(map(str, found)))


@dataclass(frozen=True)
class PassedOver:
    """A target that `auto` tried and did not take."""

    target: str
    reason: str
    candidate: Candidate | None = None
    """Its plan, where only the engine's verdict stood against it."""


def upgrade_that_helps(base: Conversion, passed_over: Sequence[PassedOver]) -> Remedy | None:
    """Return the fix that names the first later release on which one of these targets would serve."""
    if not base.deployment.has_engine:
        return None
    candidates = [item.candidate for item in passed_over if item.candidate]
    for version in base.engine.versions_after(base.deployment):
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
    target = candidate.conversion.target
    before = sum(array.nbytes for array in base.source.checkpoint.tensors.values())
    growth = candidate.size / max(before, 1)
    if growth < _MUCH_LARGER:
        return
    sizes = f"As {target}, the weights take {format_bytes(candidate.size)}, and the source's {format_bytes(before)}."
    is_padding = growth < _WIDER_WEIGHTS * candidate.stored.weight_count / base.source.model.weight_count
    if is_padding or target == base.options.to:
        cause = "That is padding, which the kernels need" if is_padding else "That is the target that was asked for"
        yield finding("output-much-larger", "--to", sizes, severity="info", fix=f"{cause}.")
        return
    reasons = [f"Not {item.target}: {item.reason.rstrip('.')}." for item in passed_over]
    fix = upgrade_that_helps(base, passed_over)
    if not reasons:
        reasons = ["No smaller target holds these weights exactly on this deployment."]
        fix = Remedy("Nothing to do, if that size is acceptable.")
    yield finding("output-much-larger", "--to", " ".join([sizes, *reasons]), fix=fix)


def _unsuitable(detail: str, fix: Remedy, *faults: Finding) -> Refusal:
    return Refusal(finding("target-unsuitable", "--to", detail, fix=fix), *faults)


def _lacks_only_memory(candidate: Candidate) -> bool:
    return all(item.code == "weights-do-not-fit" for item in errors(candidate.verdict.findings))


def _first_that_serves(base: Conversion) -> tuple[Candidate, list[PassedOver]]:
    """Where none serves, return the one that more memory would fix, or else the plainest."""
    passed_over: list[PassedOver] = []
    not_judged = None
    for target in preferences(base):
        if not_judged and target == "bf16":
            break
        try:
            candidate = plan(base, target)
        except Unsuitable as reason:
            passed_over.append(PassedOver(target, str(reason)))
            continue
        if candidate.requantizes:
            passed_over.append(PassedOver(target, "it would be lossy"))
        elif _lacks_only_memory(candidate) and candidate.no_target_fits:
            return candidate, passed_over
        elif faults := [item for item in errors(candidate.verdict.findings) if not _is_overruled(base, item)]:
            passed_over.append(PassedOver(target, faults[0].message, candidate))
        elif lost := base.blocking(candidate.lost_at_load):
            passed_over.append(PassedOver(target, lost[0].message))
        elif candidate.verdict.lacks_layout:  # A later target may keep the weights as small, with evidence for it.
            not_judged = not_judged or (candidate, [*passed_over])
        else:
            # Bad input scales have a far smaller fix than the next target, so the user is asked.
            return candidate, passed_over
    if not_judged:
        return not_judged
    faulty = [item.candidate for item in passed_over if item.candidate]
    if not faulty:
        reasons = "; ".join(f"not {item.target}: {item.reason}" for item in passed_over)
        raise _unsuitable(f"No target fits these options: {reasons}.", what_works(base))
    if base.options.allow_lossy and (lossy := serving(base, _REQUANTIZING)):
        return lossy[0], passed_over
    nearest = next(filter(_lacks_only_memory, faulty), faulty[-1])
    return nearest, passed_over[: [item.candidate for item in passed_over].index(nearest)]


def _is_overruled(base: Conversion, item: Finding) -> bool:
    """A user who ignores the estimate of memory wants the best target, and not the last one."""
    return item.code == "weights-do-not-fit" and not base.not_ignored([item])


def _warn_of_dense_experts(base: Conversion, candidate: Candidate) -> None:
    """Give the size of the exact output, beside that of the one that --allow-lossy would give."""
    (found,) = check_unquantized(base.model)
    lossy = with_options(base, allow_lossy=True)
    targets = preferences(base) if base.options.to == "auto" else (base.options.to,)
    smaller = [item for item in serving(lossy, targets) if item.size < candidate.size and not item.requantizes]
    sizes = f"To keep them exact, the output is {format_bytes(candidate.size)}"
    remedy = Remedy("Nothing smaller serves here.")
    if smaller:
        sizes += f"; with them quantized it would be {format_bytes(smaller[0].size)}"
        remedy = by_converting("To quantize just those experts, pass --allow-lossy.", allow_lossy=True)
    candidate.conversion.notes.append(replace(found, message=f"{found.message} {sizes}.").with_remedy(remedy))


def offer_smaller_targets(base: Conversion, candidate: Candidate) -> None:
    """Note the lossy targets that serve, where `auto` fell back to bf16."""
    if (base.options.to, candidate.conversion.target) != ("auto", "bf16"):
        return
    smallest_first = sorted(serving(base, _REQUANTIZING), key=lambda item: item.size)
    if smaller := offers(base, tuple(item.conversion.target for item in smallest_first)):
        detail = f"Smaller outputs exist: {'; '.join(map(str, smaller))}."
        candidate.conversion.notes.append(finding("smaller-targets", "--to", detail))


def _for_convert(fault: Finding) -> Finding:
    """The fault is in an output that was not written, so there is nothing to verify."""
    remedy = fault.how_to_fix
    if remedy.command is None or remedy.command.verb == "convert":
        return fault
    return fault.with_remedy(replace(remedy, command=replace(remedy.command, verb="convert")))


def _would_not_serve(base: Conversion, candidate: Candidate, passed_over: Sequence[PassedOver]) -> Refusal:
    faults = list(map(_for_convert, candidate.faults))
    if upgrade_that_helps(base, passed_over):
        faults += check_growth(candidate, base, passed_over)
    target = candidate.conversion.target
    detail = f"As {target}, the model would not serve correctly on this deployment."
    if base.options.to == "auto":
        detail = f"No exact target would serve on this deployment. These are the faults as {target}."
    failed = [target, *(item.target for item in passed_over if item.candidate)]
    return _unsuitable(detail, NO_TARGET if candidate.no_target_fits else what_works(base, failed=failed), *faults)


def choose(base: Conversion) -> Candidate:
    """Plan the target asked for, or the best one. Raises Refusal, with the targets that work, where that does not."""
    target = base.options.to
    try:
        candidate, passed_over = _first_that_serves(base) if target == "auto" else (plan(base, target), [])
    except Unsuitable as reason:
        fix = what_works(base, first=(target,))
        raise _unsuitable(f"--to {target} cannot be made from this source: {reason}.", fix) from None
    keeps_dense_experts = bool(partly_dense_groups(base.model)) and not base.options.allow_lossy
    if not base.engine.supports(base.family):
        candidate.conversion.notes += check_unquantized(candidate.conversion.model)
        keeps_dense_experts = False
    if keeps_dense_experts and target == "auto" and not candidate.faults:
        # With dense experts in most layers, padding can make the quantized target the larger one.
        candidate = min([candidate, *serving(base, ("bf16",))], key=lambda item: item.size)
    if keeps_dense_experts and (target == "auto" or TARGETS[target].keeps_codes):
        _warn_of_dense_experts(base, candidate)
    if base.blocking(candidate.faults):
        raise _would_not_serve(base, candidate, passed_over)
    if candidate.conversion.guesses and not base.options.allow_lossy:
        faults = (replace(item, severity="error") for item in candidate.conversion.guesses)
        fix = what_works(base, first=(candidate.conversion.target,))
        raise Refusal(finding("lossy-refused", "--allow-lossy", fix=fix), *faults)
    candidate.conversion.notes += check_growth(candidate, base, passed_over)
    return candidate
