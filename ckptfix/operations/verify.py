"""`ckptfix verify`: check the files, the engine, the reference and the tokens, and suggest one fix."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ckptfix.context import Context, working
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.fleet import Fleet, check_this_machine
from ckptfix.engines.resolution import resolve_deployment, resolve_engine
from ckptfix.findings import Finding, Refusal, errors, failures, finding, fold
from ckptfix.forward.prompts import read_prompts
from ckptfix.manifest import Manifest, read_manifest
from ckptfix.mappers.reading import Reading
from ckptfix.models.model import Model
from ckptfix.operations.fixes import FixPlanner, suggest_fix, without_command
from ckptfix.operations.forward import NO_FORWARD, ForwardRequest, check_forward
from ckptfix.operations.launching import check_served_tokenizer, flagged_tokenizer, with_launches
from ckptfix.operations.loading import (
    check_report_path,
    invocation_of,
    load,
    load_reference,
    locate_inputs,
    unjudged_models,
    with_weights,
)
from ckptfix.operations.record import converted_for, was_worked_around
from ckptfix.options import CheckOptions, ConversionOptions, VerifyOptions
from ckptfix.remedies import by_converting
from ckptfix.reports import VerifyReport
from ckptfix.reports.page import write_page
from ckptfix.storage.locating import notes_on
from ckptfix.storage.sources import Source
from ckptfix.transforms.padding import restored
from ckptfix.validators.checks import FileChecks, check_files, check_input_scales_for_kernels, check_scales_for_marlin
from ckptfix.validators.hashes import check_hashes
from ckptfix.validators.reference import ReferenceCheck, compare, summarize
from ckptfix.validators.rereadings import with_remedies
from ckptfix.validators.side_files import (
    check_hollow_reference,
    check_side_files,
    check_stop_tokens_against,
    usable_files,
)

# With these, the weights are whole, and transformers runs them correctly.
_FAULTS_ONLY_WHEN_SERVED = ("embeddings-tied", "kv-scales-uncalibrated", "fused-formats-differ", "router-quantized")


@dataclass(frozen=True, kw_only=True)
class VerifyRequest:
    """What to check, and how deeply."""

    source: Source
    reference: Source | None
    deployment: Deployment
    options: CheckOptions
    quick: bool
    takes_corrections: bool = False
    """Whether the corrected serve command is the one that will run, so that what it avoids is no fault."""


@dataclass(frozen=True)
class Checked:
    """What the checks of a checkpoint that could be read leave for the forward pass and the fix."""

    reading: Reading
    checks: FileChecks
    fleet: Fleet
    damage: list[Finding]
    """The errors that already say why tokens would come out wrong."""


def run_verify(options: VerifyOptions) -> VerifyReport:
    """Check the checkpoint `ckpt`, with the options of `ckptfix verify`.

    The forward pass runs unless `forward` is false or `quick` is true. A faulty checkpoint is a report whose `ok`
    is false. Wrong usage and a failing environment raise CkptfixError.
    """
    # The manifest may name another engine, but first the revision in the flags must be known.
    engine_flags = resolve_engine(vars(options), options.engine_flags).engine_flags
    with working(options.ckpt, options.workers) as context:
        source, reference = locate_inputs(options.ckpt, "CKPT", options, engine_flags)
        check_report_path(options.report, source, reference)
        is_asked = bool(options.given("forward", "prompts", "max_kl"))
        forward = ForwardRequest(options.device, read_prompts(options.prompts), options.max_kl, is_asked)
        manifest, _ = _manifest_of(source)
        deployment = resolve_deployment(vars(options), options.engine_flags, converted_for(manifest))
        request = VerifyRequest(
            source=source, reference=reference, deployment=deployment, options=options, quick=options.quick
        )

        report, checked = check_without_tokens(request, context)
        if checked and options.forward is False and not options.quick:
            report = replace(report, not_checked=(NO_FORWARD, *report.not_checked))
        elif checked and not options.quick:
            report = _run_tokens(report, request, checked, forward, context)

        converting = ConversionOptions(source_gate_up=options.source_gate_up, ignore=options.ignore)
        # Only the remedies that need the reference pass it on, as convert refuses a difference that it cannot fix.
        invocation = replace(invocation_of(source, None, converting, deployment), reference=report.reference)
        if checked:
            report = concluded(report, options.ignore, options.strict)
        if checked and not report.ok:
            planner = FixPlanner(checked.reading, checked.checks, None, converting, deployment, context)
            report = suggest_fix(report, checked.fleet, planner, source.place, invocation, options.strict)

        report = report.for_invocation(invocation).extended(not_checked=unjudged_models(deployment, source.name))
        if options.report is not None:
            context.team.on_rank_zero(partial(write_page, report, Path(options.report), options.command("verify")))
        return report


def check_without_tokens(request: VerifyRequest, context: Context) -> tuple[VerifyReport, Checked | None]:
    """Run every check but the forward pass. For a checkpoint that cannot be read, the report is final."""
    reference = request.reference.name if request.reference else None
    report = VerifyReport(ok=False, checkpoint=request.source.name, reference=reference, deployment=request.deployment)
    source = request.source if request.quick else request.source.download()
    manifest, unreadable = _manifest_of(request.source)
    report = report.extended([*unreadable, *notes_on(request.source, request.reference)])
    try:
        return _check_model(report, request, source, manifest, context)
    except Refusal as refusal:
        if manifest:
            report = report.extended(check_hashes(source, manifest, None, request.quick, context))
        # --ignore does not apply here: it must not pass a checkpoint that was never checked.
        report = _stopped(report, refusal)
        return replace(report, findings=fold(map(without_command, report.findings))), None


def _check_model(
    report: VerifyReport, request: VerifyRequest, source: Source, manifest: Manifest | None, context: Context
) -> tuple[VerifyReport, Checked]:
    """Raises Refusal for a checkpoint that cannot be read."""
    deployment = request.deployment
    reading = load(source, request.options.source_gate_up, headers_only=request.quick)
    model = reading.model
    findings: list[Finding] = []
    if manifest:
        findings += check_hashes(source, manifest, model, request.quick, context)
        findings += manifest.result.guessed_repairs

    fleet = Fleet.judge(model, deployment, request.options.ignore)
    fleet = fleet.corrected(lambda card: request.takes_corrections or was_worked_around(manifest, card))
    compared = _against_reference(request, reading, context)
    checks = check_files(reading, context, _known_finite(model, compared))

    findings += _as_served(checks.findings, fleet, request.takes_corrections)
    findings += fleet.findings_to_report()
    findings += _check_given_order(reading, deployment)
    findings += check_input_scales_for_kernels(model, fleet)
    findings += check_scales_for_marlin(model, fleet, context.team)
    findings += check_side_files(reading.checkpoint.config, usable_files(source), source, request.reference)
    findings += check_served_tokenizer(reading, source, deployment, request.quick)
    findings += check_this_machine(fleet)
    findings += compared.findings

    not_checked = []
    if request.quick:
        not_checked.append("scales, values and hashes: only headers and configs were read")
    if not deployment.has_engine:
        not_checked.append("any engine: --vllm none judges the files alone")
    report = replace(report, kernel=fleet.verdict.kernel, comparison=summarize(compared.differences))
    report = report.extended(findings, [*not_checked, *fleet.verdict.not_checked, *compared.not_checked])
    damage = [*checks.damage, *errors(compared.findings)]
    return with_launches(report, fleet, source.place), Checked(reading, checks, fleet, damage)


def _against_reference(request: VerifyRequest, reading: Reading, context: Context) -> ReferenceCheck:
    if request.reference is None:
        return ReferenceCheck([], not_checked=["the weights themselves: pass --reference to compare them"])
    model = restored(reading.model)
    stop_tokens = check_stop_tokens_against(reading.checkpoint.documents, model.architecture.family, request.reference)
    if with_weights(request.reference) is None:
        findings = [*check_hollow_reference(request.reference), *stop_tokens]
        return ReferenceCheck(findings, not_checked=["the weights themselves: the reference has only side files"])
    try:
        reference = load_reference(request.reference, headers_only=request.quick)
    except Refusal as refusal:
        unread = list(map(without_command, refusal.findings))
        return ReferenceCheck(unread, not_checked=["weights against the reference: it cannot be read"])
    result = compare(model, reference, context.team, context.progress, request.options.min_cosine)
    return replace(result, findings=[*with_remedies(result, reading, reference), *stop_tokens])


def _known_finite(model: Model, compared: ReferenceCheck) -> set[str]:
    """A tensor that matches its reference holds no NaN, so gigabytes of embeddings need not be read twice."""
    slots = model.architecture.all_slots
    return {item.slot.name for item in compared.differences if item.passes and slots.get(item.slot.name) == item.slot}


def _check_given_order(reading: Reading, deployment: Deployment) -> list[Finding]:
    if not (reading.overrules_engine and deployment.has_engine):
        return []
    detail = f"Gate and up are {reading.gate_up}, as --source-gate-up says, and the engine would read them otherwise."
    fix = by_converting("Run:", source_gate_up=reading.gate_up)
    return [finding("gate-up-misordered", "--source-gate-up", detail, fix=fix)]


def _as_served(findings: list[Finding], fleet: Fleet, takes_corrections: bool) -> Iterator[Finding]:
    """Weigh the faults of the files by what they do on this deployment."""
    harmless = fleet.overruled_by_commands() if takes_corrections else fleet.verdict.overruled_codes
    has_engine = fleet.asked.has_engine
    fatal = set(fleet.engine.fatal_codes(fleet.asked) if has_engine else ())
    for item in findings:
        if item.code in fatal:
            yield replace(item, severity="error")
        elif item.code in harmless:
            fix = "Nothing to do: it does no harm under this engine and these flags."
            yield replace(item, severity="info").with_remedy(fix)
        elif item.code in _FAULTS_ONLY_WHEN_SERVED and not has_engine:
            yield replace(item, severity="warning")
        elif item.code != "json-encoding" or has_engine:
            yield item


def _run_tokens(
    report: VerifyReport, request: VerifyRequest, checked: Checked, forward: ForwardRequest, context: Context
) -> VerifyReport:
    if not forward.is_asked and failures(checked.damage, request.options.ignore):
        return report.extended(not_checked=["the forward pass: it would only show the faults above again"])
    places = (flagged_tokenizer(report.deployment), request.source, request.reference)
    sources: list[Source] = [source.download() for source in places if source]
    is_compared = with_weights(request.reference) and forward.takes_reference(request.options.min_cosine)
    try:
        reference = load_reference(sources[-1]) if is_compared else None
        result = check_forward(checked.reading, reference, sources, forward, checked.fleet.verdict, context)
    except Refusal as refusal:
        return _stopped(report, refusal)
    return result.added_to(report)


def concluded(report: VerifyReport, ignored: Collection[str], strict: bool = False) -> VerifyReport:
    """Return the report with its verdict, as a whole and for each GPU."""
    report = report.ignoring(ignored)
    has_sound_files = all(item.rule for item in errors(report.findings))
    fleet = report.fleet
    if not has_sound_files:  # No evidence about the engine says so, unless that finds a fault too.
        fleet = tuple(launch if launch.ok is False else replace(launch, ok=False, basis=None) for launch in fleet)
    return replace(report, ok=not failures(report.findings, strict=strict), fleet=fleet)


def _stopped(report: VerifyReport, refusal: Refusal) -> VerifyReport:
    return report.extended(refusal.findings, ["everything past the faults above, which stop the reading"])


def _manifest_of(source: Source) -> tuple[Manifest | None, tuple[Finding, ...]]:
    """Read the manifest if there is one, or else say why it cannot be read."""
    try:
        return read_manifest(source), ()
    except Refusal as refusal:
        return None, refusal.findings
