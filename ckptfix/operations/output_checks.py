"""Check a conversion's written files: reopen them, measure them, and run tokens through them."""

from dataclasses import replace
from pathlib import Path

from safetensors import safe_open

from ckptfix.context import Context
from ckptfix.engines.fleet import Fleet
from ckptfix.findings import Refusal, errors, failures, finding
from ckptfix.models.model import Model
from ckptfix.operations.forward import ForwardRequest, check_forward, original_reading
from ckptfix.operations.loading import load, load_reference, with_weights
from ckptfix.operations.planning import ConversionPlan
from ckptfix.operations.request import ConvertRequest
from ckptfix.options import ConversionOptions
from ckptfix.reports import ConvertReport
from ckptfix.storage.sources import Folder
from ckptfix.transforms.padding import restored
from ckptfix.validators.difference import measure_all
from ckptfix.validators.reference import ReferenceCheck, compare

_NONSENSE = ("forward-garbage", "forward-not-finite", "forward-diverges", "perplexity-high")


def reopen(folder: Path, plan: ConversionPlan) -> None:
    """Reopen each written shard with safetensors, the parser that engines use."""
    planned, found = plan.candidate.checkpoint.tensors, 0
    for file in plan.files:
        if file.name.endswith(".safetensors"):
            with safe_open(folder / file.name, framework="numpy") as shard:
                found += sum(map(planned.__contains__, shard.keys()))
    if found != len(planned):
        raise RuntimeError("the written shards do not hold the planned tensors")


def added_error(folder: Path, plan: ConversionPlan, context: Context) -> float | None:
    """Return the largest relative error that a lossy step added to a matrix. Raises Refusal if one is ruined."""
    conversion = plan.candidate.conversion
    if conversion.fidelity != "lossy":
        return None
    differences = measure_all(restored(load(Folder(folder)).model), plan.baseline, context.team, context.progress)
    if ruined := [item.stored_name for item in differences if item.relative_error > 1]:
        raise Refusal(finding("weights-differ", ruined, "The written weights are far from the source's."))
    # Only quantized matrices go through lossy steps; what the others gain is rounding, and reported as that.
    quantized = {name for name, matrix in conversion.model.matrices.items() if not matrix.is_dense}
    return max((item.relative_error for item in differences if item.slot.name in quantized), default=0.0)


def compare_output(
    folder: Path, reference: Model | None, options: ConversionOptions, context: Context
) -> ReferenceCheck:
    """Compare written files with the reference. Raises Refusal for an error that --ignore does not name."""
    if reference is None:
        return ReferenceCheck([])
    written = restored(load(Folder(folder)).model)
    result = compare(written, reference, context.team, context.progress, options.min_cosine)
    heeded = [item for item in result.findings if not item.named_in(options.ignore)]
    if errors(heeded):
        raise Refusal(*heeded)
    return result


def run_tokens(request: ConvertRequest, report: ConvertReport, folder: Path, context: Context) -> ConvertReport:
    """Run the forward pass if it is asked for, or if this run has inverted a scale. Raises Refusal if it fails."""
    has_inverted = any(step.name == "scale-inverted" for step in report.steps) and not report.current
    if not (request.forward or (has_inverted and request.tries_inversions)):
        return report
    output = Folder(folder)
    reading = load(output)
    verdict = Fleet.judge(reading.model, request.deployment).corrected().verdict
    weights = with_weights(request.reference)
    reference = load_reference(weights) if weights else None
    original = original_reading(request.source, request.options)
    forward = ForwardRequest(request.options.device, request.prompts, is_asked=request.forward, is_brief=True)
    result = check_forward(reading, reference, [output], forward, verdict, context, original)

    # The reciprocal of a scale may fit its neighbours by chance.
    inverted = [name for item in report.findings if item.code == "scale-inverted" for name in item.where]
    if inverted and any(item.code in _NONSENSE for item in result.findings):
        detail = "A global scale is far out of line, and the model makes no sense with its reciprocal either."
        result = replace(result, findings=[finding("scale-implausible", inverted, detail), *result.findings])
    if failures(result.findings, request.options.ignore):
        raise Refusal(*result.findings)
    return result.added_to(report)
