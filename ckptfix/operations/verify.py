"""`ckptfix.verify`: say whether a checkpoint will serve correctly on a deployment, and why not."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from ckptfix.engines.deployment import Deployment, resolve_deployment
from ckptfix.engines.verdict import Verdict, judge, serve_command
from ckptfix.findings import Finding, Refusal, errors, finding, fold, usage_error
from ckptfix.mappers.reading import Reading
from ckptfix.models.matrix import GateUp
from ckptfix.models.model import Model
from ckptfix.operations.checks import check_against_kernel, check_files
from ckptfix.operations.context import Context, working
from ckptfix.operations.forward import ForwardOptions, check_forward, forward_options
from ckptfix.operations.loading import gate_up_option, load, load_reference
from ckptfix.operations.options import check_min_cosine, parse_ignore
from ckptfix.operations.remedies import with_remedies
from ckptfix.reports import VerifyReport
from ckptfix.reports.comparison import summarize
from ckptfix.storage.documents import Document, section, texts
from ckptfix.storage.locating import locate
from ckptfix.storage.manifest import Manifest, read_manifest
from ckptfix.storage.sources import Folder, PathLike, Source
from ckptfix.transforms.restore import restored
from ckptfix.validators.hashes import check_hashes
from ckptfix.validators.reference import ReferenceCheck, compare
from ckptfix.validators.side_files import check_side_files, check_stop_tokens_against, usable_files

# With these, the weights are whole, and transformers runs them correctly.
_FAULTS_ONLY_WHEN_SERVED = ("embeddings-tied", "kv-scales-uncalibrated")
_REMEDIES_FOR_THE_ORIGINAL = ("hash-mismatch", "side-file-changed", "padding-not-zero")


@dataclass(frozen=True)
class _Request:
    source: Source
    reference: Source | None
    gate_up: GateUp | None
    quick: bool
    min_cosine: float | None
    forward: ForwardOptions | None


def _against_reference(request: _Request, reading: Reading, context: Context) -> ReferenceCheck:
    if request.reference is None:
        return ReferenceCheck([], not_checked=["the weights themselves: pass --reference to compare them"])
    model = restored(reading.model)
    try:
        reference = load_reference(request.reference, headers_only=request.quick)
    except Refusal as refusal:
        return ReferenceCheck(list(refusal.findings), not_checked=["weights against the reference: it cannot be read"])
    result = compare(model, reference, context.team, context.progress, request.min_cosine)
    stop_tokens = check_stop_tokens_against(reading.checkpoint.documents, request.reference)
    return replace(result, findings=[*with_remedies(result, reading, reference), *stop_tokens])


def _check_given_order(reading: Reading, deployment: Deployment) -> list[Finding]:
    detail = f"Gate and up are {reading.gate_up}, as --source-gate-up says, and vLLM would read them otherwise."
    fix = f"Run: ckptfix convert SRC DST --source-gate-up {reading.gate_up}"
    misread = reading.overrules_engine and deployment.vllm is not None
    return [finding("gate-up-misordered", "--source-gate-up", detail, fix=fix)] if misread else []


def _known_finite(model: Model, compared: ReferenceCheck) -> set[str]:
    """A tensor that matches its reference holds no NaN, so gigabytes of embeddings need not be read twice."""
    slots = {**model.architecture.tensors, **model.architecture.matrices}
    return {item.slot.name for item in compared.differences if item.passes and slots.get(item.slot.name) == item.slot}


def _decided(item: Finding) -> Finding:
    """What the weights alone left open, once the forward pass has found no fault."""
    if item.code != "weights-undecided":
        return item
    return replace(item, severity="info", fix="Nothing to do: the forward pass found these layers' outputs sound.")


def _with_forward(
    report: VerifyReport, request: _Request, reading: Reading, verdict: Verdict, context: Context
) -> VerifyReport:
    if request.forward is None:
        return report
    sources: list[Source] = [source.download() for source in (request.source, request.reference) if source]
    reference = load_reference(sources[1]) if request.reference else None
    result = check_forward(reading, reference, sources, request.forward, report.deployment, verdict, context)
    if result.summary and result.summary.logits and not errors(result.findings):
        report = replace(report, findings=tuple(map(_decided, report.findings)))
    return _extended(replace(report, forward=result.summary), result.findings, result.not_checked)


def _extended(report: VerifyReport, findings: Iterable[Finding] = (), not_checked: Iterable[str] = ()) -> VerifyReport:
    return replace(report, findings=(*report.findings, *findings), not_checked=(*report.not_checked, *not_checked))


def _check(report: VerifyReport, request: _Request, manifest: Manifest | None, context: Context) -> VerifyReport:
    source, deployment = request.source if request.quick else request.source.download(), report.deployment
    if manifest:
        report = _extended(report, check_hashes(source, manifest, request.quick, context.team, context.progress))
    try:
        reading = load(source, request.gate_up, headers_only=request.quick)
        model, verdict = reading.model, judge(reading.model, deployment)
        compared = _against_reference(request, reading, context)
        findings = [*check_files(reading, context, _known_finite(model, compared)).findings, *verdict.findings]
        if deployment.vllm is None:
            findings = [replace(f, severity="warning") if f.code in _FAULTS_ONLY_WHEN_SERVED else f for f in findings]
        findings += _check_given_order(reading, deployment)
        findings += check_against_kernel(model, verdict, context)
        findings += check_side_files(model.config, usable_files(source), source)
        serve = serve_command(source.name, model, verdict.avoiding or deployment)
        report = _extended(replace(report, kernel=verdict.kernel, serve=serve), findings)
        if request.quick:
            report = _extended(
                report, not_checked=["scales, values and hashes: --quick reads headers and configs only"]
            )
        if request.forward is None and any(matrix.input_scale for matrix in model.matrices.values()):
            report = _extended(report, not_checked=["whether the input scales fit real inputs: pass --forward"])
        if deployment.vllm is None:
            report = _extended(report, not_checked=["any engine: --vllm none judges the files alone"])
        report = replace(report, comparison=summarize(compared.differences))
        report = _extended(report, compared.findings, compared.not_checked)
        return _with_forward(report, request, reading, verdict, context)
    except Refusal as refusal:
        return _extended(report, refusal.findings, ["everything past the faults above, which stop the reading"])


def _converted_for(manifest: Manifest | None) -> Document:
    """What `convert` only guessed is left open, so that the real GPU and vLLM are judged where they are present."""
    result = manifest.result if manifest else {}
    settings, guessed = section(result, "deployment"), texts(result.get("guessed"))
    return {name: value for name, value in settings.items() if name not in guessed or value is None}


def _runnable(item: Finding, report: VerifyReport, gate_up: GateUp | None) -> Finding:
    """The remedy with this checkpoint and the deployment flags given, so that it can be pasted."""
    if item.code in _REMEDIES_FOR_THE_ORIGINAL:
        return item
    given = {
        name: value for name, value in report.deployment.settings().items() if report.deployment.origins[name] == "flag"
    }
    flags = "".join(
        f" {option}" + ("" if value is True else f" {value}")
        for name, value in (given | {"source_gate_up": gate_up}).items()
        if value and (option := f"--{name.replace('_', '-')}") not in item.fix
    )
    return replace(
        item, fix=item.fix.replace("convert SRC DST", f"convert {shlex.quote(report.checkpoint)} DST{flags}")
    )


def _concluded(report: VerifyReport, ignore: list[str], strict: bool, gate_up: GateUp | None) -> VerifyReport:
    # Ignoring a fault that stopped the reading must not pass a checkpoint that was never checked.
    was_read = bool(report.serve)
    report = report.ignoring(ignore) if was_read else report
    findings = fold(report.findings)
    failing = [item for item in findings if item.severity != "info"] if strict else errors(findings)
    findings = tuple(_runnable(item, report, gate_up) for item in findings)
    return replace(report, ok=was_read and not failing, findings=findings)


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
        request = _Request(source, other, order, quick, min_cosine, options)
        try:
            manifest, unreadable = read_manifest(source), ()
        except Refusal as refusal:
            manifest, unreadable = None, refusal.findings  # type: ignore[assignment]
        deployment = resolve_deployment(flags, _converted_for(manifest))
        result = VerifyReport(
            ok=False,
            findings=unreadable,
            checkpoint=source.name,
            reference=other.name if other else None,
            deployment=deployment,
        )
        result = _concluded(_check(result, request, manifest, context), ignored, strict, request.gate_up)
        if report is not None:
            from ckptfix.reports.page import write_page

            context.team.lead(lambda: write_page(result, Path(report)))
        return result


def _check_report_path(path: Path, *sources: Source | None) -> None:
    files = {
        s.path(file).resolve()
        for s in sources
        if isinstance(s, Folder)
        for file in s.sizes
        if not file.endswith(".html")
    }
    path.parent.stat()  # A missing folder is said now, and not after minutes of checking.
    if path.is_dir() or path.resolve() in files:
        raise usage_error("--report", "--report names a folder, or a file of the checkpoint.", "Name a new .html file.")
