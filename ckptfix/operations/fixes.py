"""Plan a remedy's command before it is printed, and find the one command that a failed `verify` ends with."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from ckptfix.codes import CODES
from ckptfix.context import Context
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.fleet import Fleet
from ckptfix.engines.registry import engine_for
from ckptfix.findings import Finding, Refusal, errors, failures, fold
from ckptfix.mappers.reading import Reading, read_model
from ckptfix.models.model import Model
from ckptfix.operations.launching import with_launches
from ckptfix.options import RECORDED, ConversionOptions
from ckptfix.remedies import Command, Invocation, Remedy
from ckptfix.reports import SuggestedFix, VerifyReport
from ckptfix.storage.sources import Place
from ckptfix.targets.auto import choose
from ckptfix.targets.candidate import Candidate
from ckptfix.targets.repair import start_conversion
from ckptfix.validators.checks import FileChecks, check_files

_MOST_RETRIES = 3
_CONVERT = Command("convert")
_NO_CONVERSION = Remedy("No conversion fixes this until the other errors are dealt with, or the deployment changes.")


def convert_command(item: Finding) -> Command | None:
    """Return the finding's command, if that converts the checkpoint at hand."""
    command = item.how_to_fix.command
    return command if command and command.verb == "convert" and not command.needs_original else None


def without_command(item: Finding) -> Finding:
    """Return the finding with a remedy that offers no conversion."""
    if not convert_command(item):
        return item
    return item.with_remedy(_NO_CONVERSION if item.how_to_fix.leads_into_command else item.how_to_fix.prose)


@dataclass
class FixPlanner:
    """Plans conversions of a source that has been read and checked, under other options. It writes nothing."""

    reading: Reading
    checks: FileChecks
    reference: Model | None
    options: ConversionOptions
    deployment: Deployment
    context: Context
    _outcomes: dict[tuple[str, Deployment], Candidate | Refusal] = field(default_factory=dict)

    def _options_under(self, command: Command) -> ConversionOptions:
        changed = command.applied_to({"undo": self.options.undo, "restore": self.options.restore})
        defaults = ConversionOptions()
        return replace(
            self.options, **{name: changed[name] or getattr(defaults, name) for name in RECORDED if name in changed}
        )

    def _deployment_under(self, command: Command) -> Deployment:
        deployment = self.deployment
        for name, value in command.changes.items():
            if name == "moe_backend":
                deployment = engine_for(deployment).command_line.without_backend(deployment)
            elif name in (deployment.engine, "tp", "no_plugin"):
                deployment = replace(deployment, **{name: value})
        return deployment

    def outcome(self, command: Command) -> Candidate | Refusal:
        """Return what `convert` would write with this command's changes, or why it would not."""
        options = self._options_under(command)
        deployment = self._deployment_under(command)
        key = (repr(options), deployment)
        if key not in self._outcomes:
            reading, checks = self.reading, self.checks
            try:
                if options.source_gate_up != self.options.source_gate_up:
                    reading = read_model(reading.checkpoint, options.source_gate_up)
                    checks = check_files(reading, self.context)
                repaired = start_conversion(reading, checks, self.reference, options, deployment, self.context)
                self._outcomes[key] = choose(repaired)
            except Refusal as refusal:
                self._outcomes[key] = refusal.with_traceback(None)
        return self._outcomes[key]

    def _changes_nothing(self, command: Command, candidate: Candidate) -> bool:
        """Whether it writes the same checkpoint again, for the same deployment."""
        has_other_deployment = self._deployment_under(command) != self.deployment
        has_other_layout = candidate.stored.dialect != self.reading.model.dialect
        has_other_order = candidate.conversion.source.gate_up != self.reading.gate_up
        if candidate.conversion.steps or command.needs_reference:
            return False
        if has_other_deployment or has_other_layout or has_other_order:
            return False
        return not errors([*self.checks.findings, *Fleet.judge(self.reading.model, self.deployment).verdict.findings])

    def completed(self, command: Command, retries: int = _MOST_RETRIES) -> Command | None:
        """Return the command with whatever more its refusals ask for, or None if that never fixes anything."""
        outcome = self.outcome(command)
        if isinstance(outcome, Candidate):
            return None if self._changes_nothing(command, outcome) else command
        if not retries:
            return None
        offered = filter(None, map(convert_command, errors(outcome.findings)))
        # More GPUs keep the weights exact, where the targets on offer would not.
        for other in sorted(offered, key=lambda other: "tp" not in other.changes):
            merged = command.merged_with(other)
            if self.outcome(merged) is not outcome:
                return self.completed(merged, retries - 1)
        return None

    def with_working_commands(self, findings: Iterable[Finding], needed: Command = _CONVERT) -> Iterator[Finding]:
        """Give each remedy the options that its command lacks, or take away a command that cannot work."""
        for item in findings:
            command = convert_command(item)
            if command is None or item.how_to_fix.choices:
                yield item
            elif working := self.completed(needed.merged_with(command)):
                yield item.with_remedy(replace(item.how_to_fix, command=working))
            else:
                yield without_command(item)


def _left_by_flags(report: VerifyReport, fleet: Fleet, strict: bool) -> list[Finding]:
    """Return the failures that the fleet's corrected commands would still have."""
    harmless = fleet.overruled_by_commands()
    of_files = [item for item in report.findings if item.rule is None and item.code not in harmless]
    left = failures([*of_files, *fleet.corrected().findings_to_report()], fleet.ignored, strict)
    return [item for item in left if item.code != "flag-corrected"]


def _asked_tp(findings: Sequence[Finding]) -> int:
    commands = filter(None, (item.how_to_fix.command for item in findings))
    return max((command.changes.get("tp", 0) for command in commands), default=0)


def _by_flags(report: VerifyReport, fleet: Fleet, place: Place, strict: bool) -> VerifyReport | None:
    """Here even the backend and the TP degree that the user named may change."""
    deployment = fleet.asked.with_origin("moe_backend", "engine flags")
    if tp := _asked_tp(report.findings):
        deployment = fleet.engine.command_line.with_tp(deployment, tp)
    changed = Fleet.judge(fleet.model, deployment, fleet.ignored)
    if not deployment.has_engine or not changed.verdict.is_supported or _left_by_flags(report, changed, strict):
        return None
    served = with_launches(report, changed, place)
    launches = tuple(
        replace(new, ok=old.ok, basis=old.basis) for old, new in zip(report.fleet, served.fleet, strict=True)
    )
    first = next((launch for launch in launches if launch.ok is False), launches[0])
    remedy = SuggestedFix(command=first.serve, env=first.serve_env)
    return replace(report, serve=served.serve, serve_env=served.serve_env, fleet=launches, remedy=remedy)


def _with_targets_that_fit(item: Finding, planner: FixPlanner) -> Finding:
    if item.code != "weights-do-not-fit":
        return item
    outcome = planner.outcome(_CONVERT)
    if isinstance(outcome, Candidate):
        return item.with_remedy(item.how_to_fix.after(f"Converted to {outcome.conversion.target}, they fit."))
    if choices := [choice for other in outcome.findings for choice in other.how_to_fix.choices]:
        return item.with_remedy(item.how_to_fix.after(f"Converted, these fit: {'; '.join(choices)}."))
    return item


def _is_fixed_by_converting(item: Finding) -> bool:
    """Any fault of the engine is, as the output has none."""
    if convert_command(item):
        return True
    return item.severity == "error" and (item.rule is not None or CODES[item.code].repair != "none")


def _by_converting(
    report: VerifyReport, left: list[Finding], planner: FixPlanner, invocation: Invocation
) -> VerifyReport:
    unfixed = tuple(dict.fromkeys(item.code for item in left if not _is_fixed_by_converting(item)))
    commands = list(filter(None, map(convert_command, left)))
    if tp := _asked_tp(left):
        commands.append(Command("convert", {"tp": tp}))
    # With a reference, convert compares the weights too, and refuses what it could not fix.
    if not unfixed and any(command.needs_reference for command in filter(None, map(convert_command, report.findings))):
        commands.append(Command("convert", needs_reference=True))
    needed = planner.completed(reduce(Command.merged_with, commands, _CONVERT))
    if needed is None or not any(map(_is_fixed_by_converting, left)):
        return replace(report, findings=tuple(map(without_command, report.findings)))

    candidate = planner.outcome(needed)
    assert isinstance(candidate, Candidate)
    conversion = candidate.conversion
    growth = [item for item in conversion.notes if item.code == "output-much-larger" and item.severity == "warning"]
    findings = [*report.findings, *(replace(item, severity="info") for item in growth)]
    fix = SuggestedFix(
        command=needed.arguments(invocation),
        target=conversion.target,
        fidelity=conversion.fidelity,
        output_bytes=candidate.size,
        unmended=unfixed,
    )
    return replace(report, findings=fold(planner.with_working_commands(findings, needed)), remedy=fix)


def suggest_fix(
    report: VerifyReport, fleet: Fleet, planner: FixPlanner, place: Place, invocation: Invocation, strict: bool
) -> VerifyReport:
    """Return the failed report with a corrected serve command, or else one conversion, and no command that fails."""
    commands = filter(None, (item.how_to_fix.command for item in errors(report.findings)))
    if any(command.needs_original for command in commands):  # convert refuses a damaged output.
        return replace(report, findings=tuple(map(without_command, report.findings)))
    report = replace(report, findings=tuple(_with_targets_that_fit(item, planner) for item in report.findings))
    by_flags = _by_flags(report, fleet, place, strict)
    if by_flags is not None:
        return replace(by_flags, findings=tuple(planner.with_working_commands(by_flags.findings)))
    return _by_converting(report, _left_by_flags(report, fleet, strict), planner, invocation)
