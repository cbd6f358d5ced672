"""`ckptfix.verify`: say whether a checkpoint will serve correctly on a deployment, and why not."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ckptfix.context import Context, working
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.fleet import Fleet
from ckptfix.engines.interface import Verdict
from ckptfix.engines.registry import engine_for
from ckptfix.engines.resolution import resolve_deployment, resolve_engine
from ckptfix.engines.this_machine import check_this_machine
from ckptfix.findings import Finding, Refusal, errors, failures, finding, fold, usage_error
from ckptfix.mappers.reading import Reading
from ckptfix.models.matrix import GateUp
from ckptfix.models.model import Model
from ckptfix.operations.forward import NO_FORWARD, ForwardOptions, check_forward, forward_options, settled
from ckptfix.operations.launching import with_launches
from ckptfix.operations.loading import load, load_reference, with_weights
from ckptfix.operations.mending import with_one_remedy
from ckptfix.operations.options import (
    as_words,
    check_min_cosine,
    check_report_path,
    gate_up_option,
    invocation_of,
    parse_ignore,
    unjudged_models,
)
from ckptfix.operations.record import converted_for, was_worked_around
from ckptfix.operations.rehearsal import Rehearsal, without_command
from ckptfix.operations.served_tokenizer import check_served_tokenizer, flagged_tokenizer
from ckptfix.operations.stored_findings import guessed_repairs
from ckptfix.remedies import by_converting
from ckptfix.reports import VerifyReport
from ckptfix.reports.comparison import summarize
from ckptfix.reports.page import write_page
from ckptfix.storage.locating import locate, notes_on
from ckptfix.storage.manifest import Manifest, read_manifest
from ckptfix.storage.sources import PathLike, Source
from ckptfix.targets.options import Options
from ckptfix.transforms.restore import restored
from ckptfix.validators.checks import FileChecks, check_against_kernels, check_files
from ckptfix.validators.hashes import check_hashes, with_edited_settings
from ckptfix.validators.reference import ReferenceCheck, compare
from ckptfix.validators.rereadings import as_compared, with_remedies
from ckptfix.validators.side_files import (
    check_hollow_reference,
    check_side_files,
    check_stop_tokens_against,
    usable_files,
)

# With these, the weights are whole, and transformers runs them correctly.
_FAULTS_ONLY_WHEN_SERVED = ("embeddings-tied", "kv-scales-uncalibrated")


@dataclass(frozen=True, kw_only=True)
class VerifyRequest:
    """What to check, and how deeply."""

    source: Source
    reference: Source | None
    gate_up: GateUp | None
    quick: bool
    min_cosine: float | None
    forward: ForwardOptions | None = None
    ignore: list[str]
    strict: bool = False
    takes_corrections: bool = False
    """Whether the corrected serve command is the one that will run, so that what it mends is no fault."""


@dataclass(frozen=True)
class Checked:
    """What the checks of a checkpoint that could be read have left for its remedy."""

    reading: Reading
    checks: FileChecks
    fleet: Fleet
    damage: list[Finding]
    """The errors that already say why tokens would come out wrong."""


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
    result = compare(model, reference, context.team, context.progress, request.min_cosine)
    return replace(result, findings=[*with_remedies(result, reading, reference), *stop_tokens])


def _check_given_order(reading: Reading, deployment: Deployment) -> list[Finding]:
    if not (reading.overrules_engine and deployment.has_engine):
        return []
    detail = f"Gate and up are {reading.gate_up}, as --source-gate-up says, and the engine would read them otherwise."
    fix = by_converting("Run:", "--source-gate-up", reading.gate_up)
    return [finding("gate-up-misordered", "--source-gate-up", detail, fix=fix)]


def _known_finite(model: Model, compared: ReferenceCheck) -> set[str]:
    """A tensor that matches its reference holds no NaN, so gigabytes of embeddings need not be read twice."""
    slots = {**model.architecture.tensors, **model.architecture.matrices}
    return {item.slot.name for item in compared.differences if item.passes and slots.get(item.slot.name) == item.slot}


def _with_forward(report: VerifyReport, request: VerifyRequest, checked: Checked, context: Context) -> VerifyReport:
    options = request.forward
    if options is None:
        return report
    if not options.is_asked and failures(checked.damage, request.ignore):
        return report.extended(not_checked=["the forward pass: it would only show the faults above again"])
    places = (flagged_tokenizer(report.deployment), request.source, request.reference)
    sources: list[Source] = [source.download() for source in places if source]
    is_compared = with_weights(request.reference) and options.takes_reference(request.min_cosine)
    reference = load_reference(sources[-1]) if is_compared else None
    result = check_forward(checked.reading, reference, sources, options, checked.fleet.verdict, context)
    report = replace(report, findings=settled(report.findings, result), forward=result.summary)
    return report.extended(result.findings, result.not_checked)


def _as_without_engine(item: Finding) -> Finding:
    return replace(item, severity="warning") if item.code in _FAULTS_ONLY_WHEN_SERVED else item


def _not_checked(request: VerifyRequest, deployment: Deployment, verdict: Verdict) -> Iterator[str]:
    if request.quick:
        yield "scales, values and hashes: --quick reads headers and configs only"
    elif request.forward is None:
        yield NO_FORWARD
    if not deployment.has_engine:
        yield "any engine: --vllm none judges the files alone"
    yield from verdict.not_checked


def _as_overruled(item: Finding) -> Finding:
    return replace(item, severity="info").with_remedy(
        "Nothing to do: it does no harm under this engine and these flags."
    )


def _file_findings(request: VerifyRequest, checks: FileChecks, fleet: Fleet, is_compared: bool) -> Iterator[Finding]:
    overruled = fleet.overruled_by_commands() if request.takes_corrections else fleet.verdict.overruled_codes
    for item in checks.findings:
        if item.code == "json-encoding" and not fleet.asked.has_engine:
            continue
        if not fleet.asked.has_engine:
            item = _as_without_engine(item)
        if is_compared:
            item = as_compared(item)
        yield _as_overruled(item) if item.code in overruled else item


def _check_model(
    report: VerifyReport, request: VerifyRequest, source: Source, manifest: Manifest | None, context: Context
) -> tuple[VerifyReport, Checked]:
    """Run every check but the forward pass. Raises Refusal for a checkpoint that cannot be read."""
    deployment = report.deployment
    reading = load(source, request.gate_up, headers_only=request.quick)
    model = reading.model
    if manifest:
        recorded = [*with_edited_settings(report.findings, model, manifest), *guessed_repairs(manifest)]
        report = replace(report, findings=tuple(recorded))
    fleet = Fleet.judge(model, deployment, request.ignore)
    fleet = fleet.corrected(lambda card: request.takes_corrections or was_worked_around(manifest, card))
    compared = _against_reference(request, reading, context)
    checks = check_files(reading, context, _known_finite(model, compared))
    findings = [*_file_findings(request, checks, fleet, bool(compared.differences)), *fleet.verdict.findings]
    findings += _check_given_order(reading, deployment)
    findings += check_against_kernels(model, fleet, context)
    findings += check_side_files(reading.checkpoint.config, usable_files(source), source, request.reference)
    findings += check_served_tokenizer(reading, source, deployment, request.quick)
    findings += check_this_machine(fleet)
    report = replace(report, kernel=fleet.verdict.kernel, comparison=summarize(compared.differences))
    report = report.extended(findings, _not_checked(request, deployment, fleet.verdict))
    report = with_launches(report.extended(compared.findings, compared.not_checked), fleet, source.place)
    return report, Checked(reading, checks, fleet, [*checks.damage, *errors(compared.findings)])


def _stopped(report: VerifyReport, refusal: Refusal) -> VerifyReport:
    return report.extended(refusal.findings, ["everything past the faults above, which stop the reading"])


def check(request: VerifyRequest, deployment: Deployment, context: Context) -> tuple[VerifyReport, Checked | None]:
    """Run the checks. The second value is None for a checkpoint that could not be read."""
    reference = request.reference.name if request.reference else None
    report = VerifyReport(ok=False, checkpoint=request.source.name, reference=reference, deployment=deployment)
    source = request.source if request.quick else request.source.download()
    manifest, unreadable = _manifest_of(request.source)
    report = report.extended([*unreadable, *notes_on(request.source, request.reference)])
    if manifest:
        report = report.extended(check_hashes(source, manifest, request.quick, context.team, context.progress))
    try:
        report, checked = _check_model(report, request, source, manifest, context)
    except Refusal as refusal:
        # --ignore does not apply here: it must not pass a checkpoint that was never checked.
        report = _stopped(report, refusal)
        return replace(report, ok=False, findings=fold(map(without_command, report.findings))), None
    try:
        report = _with_forward(report, request, checked, context)
    except Refusal as refusal:
        report = _stopped(report, refusal)
    report = report.ignoring(request.ignore)
    has_sound_files = all(item.rule for item in errors(report.findings))
    fleet = tuple(replace(launch, ok=has_sound_files and launch.ok) for launch in report.fleet)
    ok = not failures(report.findings, strict=request.strict)
    return replace(report, ok=ok, findings=fold(report.findings), fleet=fleet), checked


def _manifest_of(source: Source) -> tuple[Manifest | None, tuple[Finding, ...]]:
    """Read the manifest if there is one, or else say why it cannot be read."""
    try:
        return read_manifest(source), ()
    except Refusal as refusal:
        return None, refusal.findings


def _with_remedies(request: VerifyRequest, deployment: Deployment, context: Context) -> VerifyReport:
    report, checked = check(request, deployment, context)
    options = Options(source_gate_up=request.gate_up, ignore=request.ignore or None)
    # Only the remedies that need the reference pass it on, as convert refuses a difference that it cannot mend.
    invocation = replace(invocation_of(request.source, None, options, deployment), reference=report.reference)
    if checked and not report.ok:
        rehearsal = Rehearsal(
            reading=checked.reading,
            checks=checked.checks,
            reference=None,
            options=options,
            deployment=deployment,
            context=context,
        )
        report = with_one_remedy(report, checked.fleet, rehearsal, request.source.place, invocation, request.strict)
    return report.for_invocation(invocation)


def verify(
    ckpt: PathLike,
    *,
    reference: PathLike | None = None,
    vllm: str | None = None,
    sglang: str | None = None,
    gpu: str | None = None,
    tp: int | None = None,
    dp: int | None = None,
    ep: bool | None = None,
    moe_backend: str | None = None,
    no_plugin: bool | None = None,
    source_gate_up: str | None = None,
    quick: bool = False,
    forward: bool | None = None,
    device: str | None = None,
    prompts: PathLike | None = None,
    min_cosine: float | None = None,
    max_kl: float | None = None,
    strict: bool = False,
    ignore: Iterable[str] = (),
    workers: int | None = None,
    report: PathLike | None = None,
    gpu_memory: str | int | None = None,
    engine_flags: str | Iterable[str] = (),
) -> VerifyReport:
    """Check the checkpoint `ckpt`, with the options of `ckptfix verify`.

    The forward pass runs unless `forward` is false or `quick` is true. A faulty checkpoint is a report whose `ok`
    is false. Wrong usage and a failing environment raise CkptfixError.
    """
    settings = {"vllm": vllm, "sglang": sglang, "gpu": gpu, "gpu_memory": gpu_memory, "tp": tp, "dp": dp, "ep": ep}
    settings |= {"moe_backend": moe_backend, "no_plugin": no_plugin}
    ignored = parse_ignore(ignore)
    words = as_words(engine_flags)
    named = resolve_engine(settings, words)  # The manifest may name another, but first its revision must be known.
    with working(ckpt, workers) as context:
        source = locate(ckpt, revision=engine_for(named).revision(named.engine_flags))
        other = None if reference is None else locate(reference, "REF")
        has_reference = with_weights(other) is not None
        check_min_cosine(min_cosine, has_reference)
        if quick and min_cosine is not None:
            raise usage_error(
                "--min-cosine", "--min-cosine needs the weights, which --quick leaves out.", "Leave one out."
            )
        check_report_path(report, source, other)
        order = gate_up_option(source_gate_up, "--source-gate-up")
        options = forward_options(
            forward=forward, quick=quick, device=device, prompts=prompts, max_kl=max_kl, has_reference=has_reference
        )
        request = VerifyRequest(
            source=source,
            reference=other,
            gate_up=order,
            quick=quick,
            min_cosine=min_cosine,
            forward=options,
            ignore=ignored,
            strict=strict,
        )
        recorded = converted_for(_manifest_of(source)[0])
        result = _with_remedies(request, resolve_deployment(settings, words, recorded), context)
        result = result.extended(not_checked=unjudged_models(result.deployment, source.name))
        if report is not None:
            context.team.lead(lambda: write_page(result, Path(report)))
        return result
