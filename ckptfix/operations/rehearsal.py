"""Try a remedy's `convert` command on the source, writing nothing, so that only commands which work are printed."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from ckptfix.context import Context
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.fleet import Fleet
from ckptfix.engines.registry import engine_for
from ckptfix.findings import Finding, Refusal, errors
from ckptfix.mappers.reading import Reading, read_model
from ckptfix.models.model import Model
from ckptfix.operations.options import gate_up_option
from ckptfix.remedies import Command, Remedy
from ckptfix.targets.auto import choose
from ckptfix.targets.candidate import Candidate
from ckptfix.targets.conversion import Conversion
from ckptfix.targets.options import Options
from ckptfix.targets.repair import repair_source
from ckptfix.transforms.restore import restored
from ckptfix.validators.checks import FileChecks, check_files
from ckptfix.validators.reference import check_settings
from ckptfix.validators.reference_shapes import check_architecture

_MOST_RETRIES = 3
NO_CONVERSION = Remedy("No conversion mends this until the other errors are dealt with, or the deployment changes.")


def convert_command(item: Finding) -> Command | None:
    """Return the finding's command, if that converts the checkpoint at hand."""
    command = item.remedy and item.remedy.command
    return command if command and command.verb == "convert" and not command.needs_original else None


def _require_same_model(conversion: Conversion, reference: Model) -> None:
    """Refuse another model before the writing, which may take an hour. The weights are compared after it."""
    mismatch = check_architecture(conversion.model, reference)
    if differences := conversion.blocking([mismatch] if mismatch else check_settings(conversion.model, reference)):
        raise Refusal(*differences)


@dataclass(frozen=True, kw_only=True)
class Rehearsal:
    """A source that has been read and checked, and the options and deployment to convert it under."""

    reading: Reading
    checks: FileChecks
    reference: Model | None
    options: Options
    deployment: Deployment
    context: Context
    _outcomes: dict[tuple[object, ...], Candidate | Refusal] = field(default_factory=dict, init=False)

    def repaired(self) -> Conversion:
        """Make the repairs that every target needs. Raises Refusal."""
        reading, reference = self.reading, self.reference
        base = Conversion(reading, reading.model, self.options, self.deployment, self.context)
        base.apply(restored(reading.model), "restore", "Undid the padding or reordering of an earlier conversion")
        if reference:
            _require_same_model(base, reference)
        repair_source(base, self.checks, reference if reference and reference.has_data else None)
        return base

    def _options_under(self, command: Command) -> Options:
        given, options = command.values(), self.options
        pad_hidden = None if "--pad-hidden" in command.without else options.pad_hidden
        return replace(
            options,
            to=given.get("--to", ["auto" if "--to" in command.without else options.to])[0],
            gate_up=None if "--gate-up" in command.without else options.gate_up,
            source_gate_up=gate_up_option(given.get("--source-gate-up", [options.source_gate_up])[0], ""),
            pad_hidden=int(given["--pad-hidden"][0]) if "--pad-hidden" in given else pad_hidden,
            weight_only=options.weight_only or "--weight-only" in given,
            allow_lossy=options.allow_lossy or "--allow-lossy" in given,
            undo=[*(options.undo or ()), *given.get("--undo", ())] or None,
        )

    def _deployment_under(self, command: Command) -> Deployment:
        given, deployment = command.values(), self.deployment
        if "--moe-backend" in command.without:
            deployment = engine_for(deployment).without_backend(deployment)
        if versions := given.get(f"--{deployment.engine}"):
            deployment = deployment.on_engine(deployment.engine, versions[0])
        return replace(
            deployment,
            tp=int(given.get("--tp", [deployment.tp])[0]),
            no_plugin=deployment.no_plugin or "--no-plugin" in given,
        )

    def outcome(self, command: Command) -> Candidate | Refusal:
        """Return what `convert` would write with this command's options added, or why it would not."""
        options, deployment = self._options_under(command), self._deployment_under(command)
        if (key := (repr(options), deployment)) not in self._outcomes:
            changed = replace(self, options=options, deployment=deployment)
            try:
                if options.source_gate_up != self.options.source_gate_up:
                    reading = read_model(self.reading.checkpoint, options.source_gate_up)
                    changed = replace(changed, reading=reading, checks=check_files(reading, self.context))
                self._outcomes[key] = choose(changed.repaired())
            except Refusal as refusal:
                self._outcomes[key] = refusal.with_traceback(None)
        return self._outcomes[key]

    def _changes_nothing(self, command: Command, candidate: Candidate) -> bool:
        """Whether it writes the same checkpoint again, for the same deployment."""
        has_other_deployment = self._deployment_under(command) != self.deployment
        has_other_layout = candidate.stored.dialect != self.reading.model.dialect
        if candidate.conversion.steps or command.needs_reference or has_other_deployment or has_other_layout:
            return False
        return not errors([*self.checks.findings, *Fleet.judge(self.reading.model, self.deployment).verdict.findings])

    def completed(self, command: Command, retries: int = _MOST_RETRIES) -> Command | None:
        """Return the command with whatever more its refusals ask for, or None if that never mends anything."""
        outcome = self.outcome(command)
        if isinstance(outcome, Candidate):
            return None if self._changes_nothing(command, outcome) else command
        offered = filter(None, map(convert_command, errors(outcome.findings))) if retries else ()
        # More GPUs keep the weights exact, where the targets on offer would not.
        for other in sorted(offered, key=lambda other: "--tp" not in other.options):
            merged = command.merged_with(other)
            if self.outcome(merged) is not outcome:
                return self.completed(merged, retries - 1)
        return None

    def with_working_commands(self, findings: Iterable[Finding], needed: Command | None = None) -> list[Finding]:
        """Give each remedy the options that its command lacks, or take away a command that cannot work."""
        return [self._with_working_command(item, needed) for item in findings]

    def _with_working_command(self, item: Finding, needed: Command | None) -> Finding:
        if item.remedy is None or item.remedy.choices or not (command := convert_command(item)):
            return item
        if working := self.completed(needed.merged_with(command) if needed else command):
            return item.with_remedy(replace(item.remedy, command=working))
        return without_command(item)


def without_command(item: Finding) -> Finding:
    """Return the finding with a remedy that offers no conversion."""
    if item.remedy is None or not convert_command(item):
        return item
    return item.with_remedy(NO_CONVERSION if item.remedy.leads_into_command else Remedy(item.remedy.prose))
