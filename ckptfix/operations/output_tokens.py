"""Run tokens through a conversion's output, and refuse one that they show to be wrong."""

from dataclasses import replace
from pathlib import Path

from ckptfix.context import Context
from ckptfix.engines.fleet import Fleet
from ckptfix.findings import Finding, Refusal, failures, finding
from ckptfix.mappers.reading import Reading
from ckptfix.operations.forward import ForwardCheck, ForwardOptions, check_forward, settled
from ckptfix.operations.loading import load, load_reference, with_weights
from ckptfix.operations.request import ConvertRequest
from ckptfix.reports import ConvertReport
from ckptfix.storage.sources import Folder, Source
from ckptfix.targets.options import Options

_NONSENSE = ("forward-garbage", "forward-not-finite", "forward-diverges", "perplexity-high")


def original_reading(source: Source, options: Options) -> Reading | None:
    """Return the source as a remedy's options would meet it; None once --undo has changed it."""
    return None if options.undo else load(source, options.source_gate_up)


def _run(request: ConvertRequest, folder: Path, options: ForwardOptions, context: Context) -> ForwardCheck:
    output, weights = Folder(folder), with_weights(request.reference)
    reading = load(output)
    verdict = Fleet.judge(reading.model, request.deployment).corrected().verdict
    reference = load_reference(weights) if weights else None
    original = original_reading(request.source, request.options)
    return check_forward(reading, reference, [output], options, verdict, context, original)


def _against_inversion(report: ConvertReport, result: ForwardCheck) -> list[Finding]:
    """The reciprocal of a scale may fit its neighbours by chance."""
    inverted = [name for item in report.findings if item.code == "scale-inverted" for name in item.where]
    if not (inverted and any(item.code in _NONSENSE for item in result.findings)):
        return []
    detail = "A global scale is far out of line, and the model makes no sense with its reciprocal either."
    return [finding("scale-implausible", inverted, detail)]


def with_tokens_run(request: ConvertRequest, report: ConvertReport, folder: Path, context: Context) -> ConvertReport:
    """Run the forward pass if it is asked for, or if this run has inverted a scale. Raises Refusal if it fails."""
    has_inverted = any(step.name == "scale-inverted" for step in report.steps) and not report.current
    if request.forward is None and not (has_inverted and request.tries_inversions):
        return report
    result = _run(request, folder, request.forward or ForwardOptions(), context)
    found = [*_against_inversion(report, result), *result.findings]
    if failures(found, request.options.ignore):
        raise Refusal(*found)
    report = replace(report, findings=settled(report.findings, result), forward=result.summary)
    return report.extended(found, result.not_checked)
