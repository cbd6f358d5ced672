"""The one remedy that a failed `verify` ends with: a corrected serve command, or else one conversion."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from ckptfix.codes import CODES
from ckptfix.engines.fleet import Fleet
from ckptfix.findings import Finding, Refusal, errors, failures, fold
from ckptfix.operations.launching import with_launches
from ckptfix.operations.rehearsal import Rehearsal, convert_command, without_command
from ckptfix.remedies import Command, Invocation
from ckptfix.reports import Mending, VerifyReport
from ckptfix.storage.sources import Place
from ckptfix.targets.candidate import Candidate

_CONVERT = Command("convert")


def _failing(findings: Sequence[Finding], fleet: Fleet, strict: bool) -> list[Finding]:
    return [item for item in failures(findings, fleet.ignored, strict) if item.code != "flag-corrected"]


def _left_by_flags(report: VerifyReport, fleet: Fleet, strict: bool) -> list[Finding]:
    """Return the failures that the fleet's corrected commands would still have."""
    overruled = fleet.overruled_by_commands()
    of_files = [item for item in report.findings if item.rule is None and item.code not in overruled]
    return _failing([*of_files, *fleet.corrected().verdict.findings], fleet, strict)


def _asked_tp(findings: Sequence[Finding]) -> int | None:
    commands = (item.remedy.command for item in findings if item.remedy and item.remedy.command)
    return max((int(tp) for command in commands for tp in command.values().get("--tp", ())), default=None)


def _by_flags(report: VerifyReport, fleet: Fleet, place: Place, strict: bool) -> VerifyReport | None:
    """Here even the backend and the TP degree that the user named may change."""
    deployment = fleet.asked.with_origin("moe_backend", "engine flags")
    if tp := _asked_tp(report.findings):
        deployment = fleet.engine.with_tp(deployment, tp)
    changed = Fleet.judge(fleet.model, deployment, fleet.ignored)
    if not deployment.has_engine or not changed.verdict.is_supported or _left_by_flags(report, changed, strict):
        return None
    served = with_launches(report, changed, place)
    launches = tuple(replace(new, ok=old.ok) for old, new in zip(report.fleet, served.fleet, strict=True))
    first = next((launch for launch in launches if launch.ok is False), launches[0])
    remedy = Mending(command=first.serve, env=first.serve_env)
    return replace(report, serve=served.serve, serve_env=served.serve_env, fleet=launches, remedy=remedy)


def _with_targets_that_fit(item: Finding, rehearsal: Rehearsal) -> Finding:
    if item.code != "weights-do-not-fit" or item.remedy is None:
        return item
    outcome = rehearsal.outcome(_CONVERT)
    if isinstance(outcome, Candidate):
        return item.with_remedy(item.remedy.after(f"Converted to {outcome.conversion.target}, they fit."))
    choices = [choice for other in outcome.findings if other.remedy for choice in other.remedy.choices]
    return item.with_remedy(item.remedy.after(f"Converted, these fit: {'; '.join(choices)}.")) if choices else item


def _is_mended(item: Finding) -> bool:
    """Any fault of the engine is, as the output has none."""
    is_repaired = item.severity == "error" and CODES[item.code].repair != "none"
    return bool(convert_command(item)) or is_repaired or (item.rule is not None and item.severity == "error")


def _by_converting(
    report: VerifyReport, left: list[Finding], rehearsal: Rehearsal, invocation: Invocation
) -> VerifyReport:
    unmended = tuple(dict.fromkeys(item.code for item in left if not _is_mended(item)))
    commands = [command for item in left if (command := convert_command(item))]
    if tp := _asked_tp(left):
        commands.append(Command("convert", ("--tp", str(tp))))
    # With a reference, convert compares the weights too, and refuses what it could not mend.
    if not unmended and any(command.needs_reference for item in report.findings if (command := convert_command(item))):
        commands.append(Command("convert", needs_reference=True))
    needed = rehearsal.completed(reduce(Command.merged_with, commands, _CONVERT))
    if needed is None or not any(map(_is_mended, left)):
        return replace(report, findings=tuple(map(without_command, report.findings)))
    candidate = rehearsal.outcome(needed)
    assert not isinstance(candidate, Refusal)
    conversion = candidate.conversion
    growth = [item for item in conversion.notes if item.code == "output-much-larger" and item.severity == "warning"]
    findings = [*report.findings, *(replace(item, severity="info") for item in growth)]
    remedy = Mending(
        command=needed.arguments(invocation),
        target=conversion.target,
        fidelity=conversion.fidelity,
        output_bytes=candidate.size,
        unmended=unmended,
    )
    return replace(report, findings=fold(rehearsal.with_working_commands(findings, needed)), remedy=remedy)


def with_one_remedy(
    report: VerifyReport, fleet: Fleet, rehearsal: Rehearsal, place: Place, invocation: Invocation, strict: bool
) -> VerifyReport:
    """Return the failed report with its remedy, and with only such commands in its findings as would work."""
    if any(
        item.remedy and item.remedy.command and item.remedy.command.needs_original for item in errors(report.findings)
    ):
        return replace(report, findings=tuple(map(without_command, report.findings)))  # convert refuses damage.
    report = replace(report, findings=tuple(_with_targets_that_fit(item, rehearsal) for item in report.findings))
    by_flags = _by_flags(report, fleet, place, strict)
    if by_flags is not None:
        return replace(by_flags, findings=tuple(rehearsal.with_working_commands(by_flags.findings)))
    return _by_converting(report, _left_by_flags(report, fleet, strict), rehearsal, invocation)
