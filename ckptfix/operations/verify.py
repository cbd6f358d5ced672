"""`ckptfix.verify`: say whether a checkpoint will serve correctly on a deployment, and why not."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ckptfix.context import Context, working
from ckptfix.engines.deployment import Deployment, resolve_deployment
from ckptfix.engines.interface import Verdict
from ckptfix.engines.registry import engine_for
from ckptfix.findings import Finding, Refusal, errors, finding, fold, usage_error
from ckptfix.mappers.reading import Reading
from ckptfix.models.matrix import GateUp
from ckptfix.models.model import Model
from ckptfix.operations.forward import ForwardOptions, check_forward, forward_options
from ckptfix.operations.loading import load, load_reference
from ckptfix.operations.options import check_min_cosine, gate_up_option, parse_ignore
from ckptfix.remedies import Invocation, by_converting, flags_of
from ckptfix.reports import VerifyReport
from ckptfix.reports.comparison import summarize
from ckptfix.storage.documents import Document, section, texts
from ckptfix.storage.locating import locate
from ckptfix.storage.manifest import Manifest, read_manifest
from ckptfix.storage.sources import Folder, PathLike, Source
from ckptfix.transforms.restore import restored
from ckptfix.validators.checks import check_against_kernel, check_files
from ckptfix.validators.hashes import check_hashes
from ckptfix.validators.reference import ReferenceCheck, compare
from ckptfix.validators.rereadings import with_remedies
from ckptfix.validators.side_files import check_side_files, check_stop_tokens_against, usable_files

# With these, the weights are whole, and transformers runs them correctly.
_FAULTS_ONLY_WHEN_SERVED = ("embeddings-tied", "kv-scales-uncalibrated")


@dataclass(frozen=True, kw_only=True)
class _VerifyRequest:
    source: Source
    reference: Source | None
    gate_up: GateUp | None
    quick: bool
    min_cosine: float | None
    forward: ForwardOptions | None
    ignore: list[str]
    strict: bool


def _against_reference(request: _VerifyRequest, reading: Reading, context: Context) -> ReferenceCheck:
    if request.reference is None:
        return ReferenceCheck([], not_checked=["the weights themselves: pass --reference to compare them"])
    model = restored(reading.model)
    try:
        reference = load_reference(request.reference, headers_only=request.quick)
    except Refusal as refusal:
        return ReferenceCheck(list(refusal.findings), not_checked=["weights against the reference: it cannot be read"])
    result = compare(model, reference, context.team, context.progress, request.min_cosine)
    stop_tokens = check_stop_tokens_against(reading.checkpoint.documents, model.architecture.family, request.reference)
    return replace(result, findings=[*with_remedies(result, reading, reference), *stop_tokens])


def _check_given_order(reading: Reading, deployment: Deployment) -> list[Finding]:
    if not (reading.overrules_engine and deployment.has_engine):
        return []
    detail = f"Gate and up are {reading.gate_up}, as --source-gate-up says, and vLLM would read them otherwise."
    fix = by_converting("Run:", "--source-gate-up", reading.gate_up)
    return [finding("gate-up-misordered", "--source-gate-up", detail, fix=fix)]


def _known_finite(model: Model, compared: ReferenceCheck) -> set[str]:
    """A tensor that matches its reference holds no NaN, so gigabytes of embeddings need not be read twice."""
    slots = {**model.architecture.tensors, **model.architecture.matrices}
    return {item.slot.name for item in compared.differences if item.passes and slots.get(item.slot.name) == item.slot}


def _decided(item: Finding) -> Finding:
    """Settle what the weights alone left open, once the forward pass has found no fault."""
    if item.code != "weights-undecided":
        return item
    return replace(item, severity="info").with_remedy(
        "Nothing to do: the forward pass found these layers' outputs sound."
    )


def _with_forward(
    report: VerifyReport, request: _VerifyRequest, reading: Reading, verdict: Verdict, context: Context
) -> VerifyReport:
    if request.forward is None:
        return report
    sources: list[Source] = [source.download() for source in (request.source, request.reference) if source]
    reference = load_reference(sources[1]) if request.reference else None
    result = check_forward(reading, reference, sources, request.forward, verdict, context)
    if result.summary and result.summary.logits and not errors(result.findings):
        report = replace(report, findings=tuple(map(_decided, report.findings)))
    return _extended(replace(report, forward=result.summary), result.findings, result.not_checked)


def _extended(report: VerifyReport, findings: Iterable[Finding] = (), not_checked: Iterable[str] = ()) -> VerifyReport:
    return replace(report, findings=(*report.findings, *findings), not_checked=(*report.not_checked, *not_checked))


def _as_without_engine(item: Finding) -> Finding:
    return replace(item, severity="warning") if item.code in _FAULTS_ONLY_WHEN_SERVED else item


def _not_checked(request: _VerifyRequest, model: Model, deployment: Deployment, verdict: Verdict) -> Iterator[str]:
    if request.quick:
        yield "scales, values and hashes: --quick reads headers and configs only"
    if request.forward is None and any(matrix.input_scale for matrix in model.matrices.values()):
        yield "whether the input scales fit real inputs: pass --forward"
    if not deployment.has_engine:
        yield "any engine: --vllm none judges the files alone"
    yield from verdict.not_checked


def _check_model(
    report: VerifyReport, request: _VerifyRequest, source: Source, context: Context
) -> tuple[VerifyReport, Reading, Verdict]:
    """Run every check but the forward pass. Raises Refusal for a checkpoint that cannot be read."""
    deployment, engine = report.deployment, engine_for(report.deployment)
    reading = load(source, request.gate_up, headers_only=request.quick)
    model, verdict = reading.model, engine.judge(reading.model, deployment)
    compared = _against_reference(request, reading, context)
    findings = [*check_files(reading, context, _known_finite(model, compared)).findings, *verdict.findings]
    if not deployment.has_engine:
        findings = list(map(_as_without_engine, findings))
    findings += _check_given_order(reading, deployment)
    findings += check_against_kernel(model, verdict, context)
    findings += check_side_files(reading.checkpoint.config, usable_files(source), source)
    report = replace(report, kernel=verdict.kernel, comparison=summarize(compared.differences))
    if verdict.is_supported:
        flags = engine.serve_flags(model, verdict.workaround or deployment)
        report = replace(report, serve=engine.serve_command(source.name, flags))
    report = _extended(report, findings, _not_checked(request, model, deployment, verdict))
    return _extended(report, compared.findings, compared.not_checked), reading, verdict


def _stopped(report: VerifyReport, refusal: Refusal) -> VerifyReport:
    return _extended(report, refusal.findings, ["everything past the faults above, which stop the reading"])


def _check(report: VerifyReport, request: _VerifyRequest, manifest: Manifest | None, context: Context) -> VerifyReport:
    source = request.source if request.quick else request.source.download()
    if manifest:
        report = _extended(report, check_hashes(source, manifest, request.quick, context.team, context.progress))
    try:
        report, reading, verdict = _check_model(report, request, source, context)
    except Refusal as refusal:
        # --ignore does not apply here: it must not pass a checkpoint that was never checked.
        report = _stopped(report, refusal)
        return replace(report, ok=False, findings=fold(report.findings))
    try:
        report = _with_forward(report, request, reading, verdict, context)
    except Refusal as refusal:
        report = _stopped(report, refusal)
    report = report.ignoring(request.ignore)
    failing = ("error", "warning") if request.strict else ("error",)
    findings = fold(report.findings)
    return replace(report, ok=not any(item.severity in failing for item in findings), findings=findings)


def _manifest_of(source: Source) -> tuple[Manifest | None, tuple[Finding, ...]]:
    """Read the manifest if there is one, or else say why it cannot be read."""
    try:
        return read_manifest(source), ()
    except Refusal as refusal:
        return None, refusal.findings


def _converted_for(manifest: Manifest | None) -> Document:
    """What `convert` only guessed is left open, so that the real GPU and vLLM are judged where they are present."""
    result = manifest.result if manifest else {}
    settings, guessed = section(result, "deployment"), texts(result.get("guessed"))
    return {name: value for name, value in settings.items() if name not in guessed or value is None}


def verify(
    ckpt: PathLike,
    *,
    reference: PathLike | None = None,
    vllm: str | None = None,
    gpu: str | None = None,
    tp: int | None = None,
    dp: int | None = None,
    ep: bool | None = None,
    moe_backend: str | None = None,
    no_plugin: bool | None = None,
    source_gate_up: str | None = None,
    quick: bool = False,
    forward: bool = False,
    device: str | None = None,
    prompts: PathLike | None = None,
    min_cosine: float | None = None,
    max_kl: float | None = None,
    strict: bool = False,
    ignore: Iterable[str] = (),
    workers: int | None = None,
    report: PathLike | None = None,
) -> VerifyReport:
    """Check the checkpoint `ckpt`, with the options of `ckptfix verify`.

    A faulty checkpoint is a report whose `ok` is false. Wrong usage and a failing environment raise CkptfixError.
    """
    flags = {"vllm": vllm, "gpu": gpu, "tp": tp, "dp": dp, "ep": ep, "moe_backend": moe_backend, "no_plugin": no_plugin}
    ignored = parse_ignore(ignore)
    check_min_cosine(min_cosine, reference is not None)
    with working(ckpt, workers) as context:
        source, other = locate(ckpt), None if reference is None else locate(reference, "REF")
        if report is not None:
            _check_report_path(Path(report), source, other)
        order = gate_up_option(source_gate_up, "--source-gate-up")
        options = forward_options(
            forward=forward, quick=quick, device=device, prompts=prompts, max_kl=max_kl, has_reference=other is not None
        )
        request = _VerifyRequest(
            source=source,
            reference=other,
            gate_up=order,
            quick=quick,
            min_cosine=min_cosine,
            forward=options,
            ignore=ignored,
            strict=strict,
        )
        manifest, unreadable = _manifest_of(source)
        deployment = resolve_deployment(flags, _converted_for(manifest))
        result = VerifyReport(
            ok=False,
            findings=unreadable,
            checkpoint=source.name,
            reference=other.name if other else None,
            deployment=deployment,
        )
        shared_flags = {**deployment.flags(), **flags_of(source_gate_up=order)}
        invocation = Invocation(source=source.name, reference=result.reference, shared_flags=shared_flags)
        result = _check(result, request, manifest, context).for_invocation(invocation)
        if report is not None:
            from ckptfix.reports.page import write_page

            context.team.lead(lambda: write_page(result, Path(report)))
        return result


def _check_report_path(path: Path, *sources: Source | None) -> None:
    folders = [source for source in sources if isinstance(source, Folder)]
    files = {folder.path(file).resolve() for folder in folders for file in folder.sizes if not file.endswith(".html")}
    path.parent.stat()  # A missing folder is said now, and not after minutes of checking.
    if path.is_dir() or path.resolve() in files:
        raise usage_error("--report", "--report names a folder, or a file of the checkpoint.", "Name a new .html file.")
