"""Choose the target: take the first candidate that serves, or refuse with the options that would."""

from collections.abc import Sequence
from dataclasses import replace

from ckptfix.findings import Finding, Refusal, errors, finding
from ckptfix.remedies import Remedy, by_converting
from ckptfix.targets import TARGETS
from ckptfix.targets.candidate import Candidate, plan, preferences, serving
from ckptfix.targets.conversion import Conversion, Unsuitable
from ckptfix.targets.dense_experts import partly_dense_groups
from ckptfix.targets.fallback import PassedOver, check_growth, upgrade_that_helps
from ckptfix.targets.offers import NO_TARGET, offers, what_works, with_options
from ckptfix.units import format_bytes
from ckptfix.validators.experts import check_unquantized

_REQUANTIZING = tuple(name for name, target in TARGETS.items() if target.can_requantize)


def _unsuitable(detail: str, fix: Remedy, *faults: Finding) -> Refusal:
    return Refusal(finding("target-unsuitable", "--to", detail, fix=fix), *faults)


def _lacks_only_memory(candidate: Candidate) -> bool:
    return all(item.code == "weights-do-not-fit" for item in errors(candidate.verdict.findings))


def _first_that_serves(base: Conversion) -> tuple[Candidate, list[PassedOver]]:
    """Where none serves, return the one that more memory would mend, or else the plainest."""
    passed_over = []
    for target in preferences(base):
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
        else:
            # Bad input scales have a far smaller remedy than the next target, so the user is asked.
            return candidate, passed_over
    if not (faulty := [item.candidate for item in passed_over if item.candidate]):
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
    detail = f"As {candidate.conversion.target}, the model would not serve correctly on this deployment."
    if base.options.to == "auto":
        detail = (
            f"No exact target would serve on this deployment. These are the faults as {candidate.conversion.target}."
        )
    failed = [candidate.conversion.target, *(item.target for item in passed_over if item.candidate)]
    return _unsuitable(detail, NO_TARGET if candidate.no_target_fits else what_works(base, failed=failed), *faults)


def choose(base: Conversion) -> Candidate:
    """Plan the target asked for, or the best one. Raises Refusal, with the targets that work, where that does not."""
    target = base.options.to
    try:
        candidate, passed_over = _first_that_serves(base) if target == "auto" else (plan(base, target), [])
    except Unsuitable as reason:
        raise _unsuitable(f"--to {target} cannot be made from this source: {reason}.", what_works(base)) from None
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
